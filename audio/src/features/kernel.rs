//! The vector kernel: a recipe for one frame in each SIMD lane.
//!
//! ```text
//! samples ─ transpose in ─ power spectrum ─ mel filters ─ log ─ transpose out ─ features
//! ```
//!
//! Each lane walks along its own stretch of consecutive frames. Frames overlap, so at each step
//! only one hop of new samples has to be transposed, pre-emphasised and summed.

use std::ops::Range;

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::mel::MelBank;
use super::recipe::Recipe;
use crate::framing::{Framing, Position};
use crate::vector::any_power::AnyPowerSpectrum;
use crate::vector::lanes::{ln, load, load_transposed, prefetch, store_transposed};
use crate::vector::power::PowerSpectrum;
use crate::vector::{self, Kernel, Scratch};

/// Frames in a lane's stretch. Longer ones share more, but their samples fall out of cache.
pub(super) const STRETCH: usize = 16;

/// One bin of the spectrum. It lies under two triangles at most: a band's and the next band's.
struct Tap {
    slot: u32,
    weights: [f32; 2],
}

enum Spectrum {
    Usual(PowerSpectrum),
    Any(AnyPowerSpectrum),
}

pub(super) struct VectorKernel {
    level: Level,
    spectrum: Spectrum,
    /// For each band, the bins that no earlier band covers.
    filters: Vec<Vec<Tap>>,
    signal: Scratch,
    sums: Scratch,
    power: Scratch,
    edge_stretches: Scratch,
}

impl VectorKernel {
    pub(super) fn new(recipe: &Recipe, level: Level) -> Self {
        let (size, window) = (recipe.fft_size, &recipe.window);
        let (vectors, filters, spectrum) = match PowerSpectrum::new(size, window) {
            Some(it) => (it.vectors(), taps(&recipe.mel, |bin| it.slot(bin)), Spectrum::Usual(it)),
            None => {
                let it = AnyPowerSpectrum::new(size, window);
                (it.vectors(), taps(&recipe.mel, |bin| bin), Spectrum::Any(it))
            }
        };
        let stretch = STRETCH * recipe.framing.hop + size;
        Self {
            level,
            spectrum,
            filters,
            power: Scratch::new(vectors),
            signal: Scratch::new(stretch),
            sums: Scratch::new(2 * stretch.div_ceil(recipe.framing.hop)),
            edge_stretches: Scratch::new(stretch),
        }
    }

    pub(super) fn run(
        &mut self,
        recipe: &Recipe,
        samples: &[f32],
        position: Position,
        out: &mut [f32],
    ) {
        let framing = recipe.framing.at(position);
        vector::run(self.level, Clip { kernel: self, recipe, framing, samples, out });
    }
}

fn taps(mel: &MelBank, slot: impl Fn(usize) -> usize) -> Vec<Vec<Tap>> {
    let mut filters: Vec<Vec<Tap>> = mel.iter().map(|_| Vec::new()).collect();
    let mut first_cover = std::collections::HashMap::new();
    for (band, weights) in mel.iter().enumerate() {
        for &(bin, weight) in weights {
            let (owner, index) = match first_cover.get(&bin) {
                Some(&(owner, index)) if owner + 1 == band => (owner, index),
                _ => {
                    filters[band].push(Tap { slot: slot(bin) as u32, weights: [0.0; 2] });
                    first_cover.insert(bin, (band, filters[band].len() - 1));
                    (band, filters[band].len() - 1)
                }
            };
            filters[owner][index].weights[band - owner] = weight;
        }
    }
    filters
}

struct Clip<'a> {
    kernel: &'a mut VectorKernel,
    recipe: &'a Recipe,
    framing: Framing,
    samples: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Clip<'_> {
    #[inline(always)]
    fn run<S: Simd, const L: usize>(self, simd: S) {
        let Self { kernel, recipe, framing, samples, out } = self;
        let bands = kernel.filters.len();
        let (signal, sums) = (kernel.signal.vectors::<L>(), kernel.sums.vectors::<L>());
        let (power, zero) = (kernel.power.vectors::<L>(), S::f32s::splat(simd, 0.0));
        // Cut at every frame's start and end, the signal is two pieces to a hop.
        let cut =
            |piece: usize| piece / 2 * framing.hop + piece % 2 * (framing.length % framing.hop);
        let frame_pieces = 2 * (framing.length / framing.hop) + 1;
        // A frame's first sample is emphasised against itself, which matters if the window keeps it.
        let restarts_emphasis = recipe.frame_emphasis != 0.0 && recipe.window[0] != 0.0;

        for (group, out) in out.chunks_mut(L * STRETCH * bands).enumerate() {
            let (first, frames) = (group * L * STRETCH, out.len() / bands);
            let steps = frames.div_ceil(L);
            let lanes = framing.lanes::<L>(
                samples,
                first..first + frames,
                steps,
                &mut kernel.edge_stretches,
            );
            let (mut previous, mut pieces) = (zero, 0);
            for step in 0..steps {
                let out = &mut out[step * bands..];
                while pieces < 2 * step + frame_pieces {
                    let piece = cut(pieces)..cut(pieces + 1);
                    transpose_in(simd, &lanes, piece, recipe.frame_emphasis, &mut previous, signal)
                        .store_slice(&mut sums[pieces]);
                    pieces += 1;
                }
                let mut sum = zero;
                for piece in &sums[2 * step..pieces] {
                    sum += load(simd, piece);
                }
                let removed = if recipe.removes_mean { 1.0 - recipe.frame_emphasis } else { 0.0 };
                let offset = sum / framing.length as f32 * removed;
                let frame = &mut signal[step * framing.hop..];
                if restarts_emphasis {
                    for (first, lane) in frame[0].iter_mut().zip(&lanes) {
                        *first = lane[step * framing.hop] * (1.0 - recipe.frame_emphasis);
                    }
                }
                // A batch is too large for the cache, and waiting for it would add a sixth.
                let mut rows = out.chunks(steps * bands);
                match &kernel.spectrum {
                    Spectrum::Usual(spectrum) => spectrum.compute(
                        simd,
                        frame,
                        offset,
                        power,
                        #[inline(always)]
                        || {
                            for row in rows.by_ref().take(L.div_ceil(PowerSpectrum::PAUSES)) {
                                prefetch(simd, &row[..bands]);
                            }
                        },
                    ),
                    Spectrum::Any(spectrum) => spectrum.compute(simd, frame, offset, power),
                }
                log_mel_out(simd, power, &kernel.filters, recipe, out, steps * bands);
            }
        }
    }
}

/// Pre-emphasises a piece of each lane into `signal`, and returns its sum before that.
#[inline(always)]
fn transpose_in<S: Simd, const L: usize>(
    simd: S,
    lanes: &[&[f32]; L],
    piece: Range<usize>,
    emphasis: f32,
    previous: &mut S::f32s,
    signal: &mut [[f32; L]],
) -> S::f32s {
    let mut sum = S::f32s::splat(simd, 0.0);
    let (tiles, rest) = signal[piece.clone()].as_chunks_mut::<L>();
    for (tile, columns) in tiles.iter_mut().enumerate() {
        let samples = load_transposed(simd, lanes, piece.start + tile * L);
        for n in 0..L {
            previous.mul_add(-emphasis, samples[n]).store_slice(&mut columns[n]);
            (*previous, sum) = (samples[n], sum + samples[n]);
        }
    }
    if !rest.is_empty() {
        let samples = load_transposed(simd, lanes, piece.end - rest.len());
        for (sample, column) in samples.into_iter().zip(rest) {
            previous.mul_add(-emphasis, sample).store_slice(column);
            (*previous, sum) = (sample, sum + sample);
        }
    }
    sum
}

/// Filters the power spectra, takes logs, and writes each lane's frame `stride` further into `out`.
#[inline(always)]
fn log_mel_out<S: Simd, const L: usize>(
    simd: S,
    power: &[[f32; L]],
    filters: &[Vec<Tap>],
    recipe: &Recipe,
    out: &mut [f32],
    stride: usize,
) {
    let offset = S::f32s::splat(simd, recipe.log_offset);
    let mut next = offset;
    for (tile, tile_filters) in filters.chunks(L).enumerate() {
        let mut bands = [offset; L];
        for (band, taps) in bands.iter_mut().zip(tile_filters) {
            let mut energy = std::mem::replace(&mut next, offset);
            for tap in taps {
                let bin = load(simd, &power[tap.slot as usize]);
                (energy, next) =
                    (bin.mul_add(tap.weights[0], energy), bin.mul_add(tap.weights[1], next));
            }
            *band = energy;
        }
        if let Some(floor) = recipe.log_floor {
            for band in &mut bands {
                *band = ln::<S>(band.max(floor));
            }
        }
        store_transposed::<S, L>(bands, tile_filters.len(), &mut out[tile * L..], stride);
    }
}
