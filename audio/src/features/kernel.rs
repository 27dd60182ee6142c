//! The vector kernel: a recipe for one frame in each SIMD lane.
//!
//! ```text
//! frames ─ transpose in ─ power spectrum ─ mel filters ─ log ─ transpose out ─ features
//! ```

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::recipe::Recipe;
use crate::vector::lanes::{ln, load, load_transposed, prefetch, store_transposed};
use crate::vector::power::PowerSpectrum;
use crate::vector::{self, Kernel, Scratch};

/// One weight of a mel filter, and the vector that it multiplies.
struct Tap {
    slot: u32,
    weight: f32,
}

pub(super) struct VectorKernel {
    level: Level,
    spectrum: PowerSpectrum,
    filters: Vec<Vec<Tap>>,
    work: Scratch,
    edge_frames: Scratch,
}

impl VectorKernel {
    /// Returns `None` for FFT sizes that [`PowerSpectrum`] lacks.
    pub(super) fn new(recipe: &Recipe, level: Level) -> Option<Self> {
        let spectrum = PowerSpectrum::new(recipe.fft_size, &recipe.window)?;
        let tap = |&(bin, weight): &(usize, f32)| Tap { slot: spectrum.slot(bin) as u32, weight };
        let filters = recipe.mel.iter().map(|taps| taps.iter().map(tap).collect()).collect();
        let (work, edge_frames) =
            (Scratch::new(recipe.fft_size), Scratch::new(recipe.framing.length));
        Some(Self { level, spectrum, filters, work, edge_frames })
    }

    pub(super) fn run(&mut self, recipe: &Recipe, samples: &[f32], out: &mut [f32]) {
        vector::run(self.level, Clip { kernel: self, recipe, samples, out });
    }
}

struct Clip<'a> {
    kernel: &'a mut VectorKernel,
    recipe: &'a Recipe,
    samples: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Clip<'_> {
    #[inline(always)]
    fn run<S: Simd, const L: usize>(self, simd: S) {
        let Self { kernel, recipe, samples, out } = self;
        let (bands, work) = (kernel.filters.len(), kernel.work.vectors::<L>());
        for (group, out) in out.chunks_mut(L * bands).enumerate() {
            let indices = group * L..group * L + out.len() / bands;
            let frames = recipe.framing.lanes(samples, indices, kernel.edge_frames.vectors());
            let mean = transpose_in(simd, &frames, recipe, work, out);
            work[recipe.framing.length..recipe.fft_size].fill([0.0; L]);
            kernel.spectrum.compute(simd, work, mean * (1.0 - recipe.frame_emphasis));
            log_mel_out(simd, work, &kernel.filters, recipe, out);
        }
    }
}

/// Fills `work` with the pre-emphasised frames, and returns the means that they had before.
///
/// Meanwhile it prefetches `out`. A batch is too large for the cache, and waiting for it when the
/// results are stored would add a sixth to the kernel's time.
#[inline(always)]
fn transpose_in<S: Simd, const L: usize>(
    simd: S,
    frames: &[&[[f32; L]]; L],
    recipe: &Recipe,
    work: &mut [[f32; L]],
    out: &[f32],
) -> S::f32s {
    let (length, tiles) = (recipe.framing.length, frames[0].len());
    let zero = S::f32s::splat(simd, 0.0);
    let mut uncached = out.chunks(out.len().div_ceil(tiles).next_multiple_of(L));
    let (mut previous, mut total) = (zero, zero);
    for (tile, columns) in work.as_chunks_mut::<L>().0[..tiles].iter_mut().enumerate() {
        prefetch(simd, uncached.next().unwrap_or_default());
        let mut samples = load_transposed(simd, frames, tile);
        if tile == 0 {
            previous = samples[0];
        }
        for n in 0..L {
            previous.mul_add(-recipe.frame_emphasis, samples[n]).store_slice(&mut columns[n]);
            previous = samples[n];
        }
        // The last tile can run past the frame.
        let inside = length - tile * L;
        if inside < L {
            for (n, sample) in samples.iter_mut().enumerate() {
                *sample *= f32::from(n < inside);
            }
        }
        let mut sum = samples[0];
        for &sample in &samples[1..] {
            sum += sample;
        }
        total += sum;
    }
    total / length as f32
}

/// Filters the power spectra, takes logs, and writes the frames that `out` has room for.
#[inline(always)]
fn log_mel_out<S: Simd, const L: usize>(
    simd: S,
    power: &[[f32; L]],
    filters: &[Vec<Tap>],
    recipe: &Recipe,
    out: &mut [f32],
) {
    let offset = S::f32s::splat(simd, recipe.log_offset);
    for (tile, tile_filters) in filters.chunks(L).enumerate() {
        let mut bands = [offset; L];
        for (band, taps) in bands.iter_mut().zip(tile_filters) {
            let mut energy = offset;
            for tap in taps {
                energy = load(simd, &power[tap.slot as usize]).mul_add(tap.weight, energy);
            }
            *band = energy;
        }
        for band in &mut bands {
            *band = ln::<S>(band.max(recipe.log_floor));
        }
        store_transposed::<S, L>(bands, out, filters.len(), tile);
    }
}
