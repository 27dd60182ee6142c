//! The vector kernel: a recipe for 4, 8 or 16 frames at a time, one in each SIMD lane.
//!
//! ```text
//! frames ─ transpose in ─ FFT ─ mel filters ─ log ─ transpose out ─ features
//! ```
//!
//! Between the transposes, lanes never meet. So a frame's values don't depend on its neighbours.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::fft::{Fft, Taper};
use super::lanes::{ln, load, prefetch, transpose};
use super::recipe::Recipe;

const MAX_LANES: usize = 16;
const CACHE_LINE: usize = 64;

/// One weight of a mel filter, and the vector that it multiplies.
struct Tap {
    slot: u32,
    weight: f32,
}

pub(super) struct VectorKernel {
    level: Level,
    fft: Fft,
    window: Vec<f32>,
    filters: Vec<Vec<Tap>>,
    /// Sample `n` of every lane's frame, for each `n`; then the spectra, in place.
    work: Vec<f32>,
    /// Copies of the frames that can't be read where they lie in the clip.
    edge_frames: Vec<f32>,
}

impl VectorKernel {
    /// Returns `None` for FFT sizes that [`Fft`] lacks.
    pub(super) fn new(recipe: &Recipe, level: Level) -> Option<Self> {
        let fft = Fft::new(recipe.fft_size)?;
        let mut window = recipe.window.clone();
        window.resize(recipe.fft_size, 0.0);
        // The FFT leaves four times the power.
        let tap = |&(bin, weight): &(usize, f32)| Tap {
            slot: fft.slot_of_bin(bin) as u32,
            weight: weight / 4.0,
        };
        let filters = recipe.mel.iter().map(|taps| taps.iter().map(tap).collect()).collect();
        let room = (recipe.fft_size + 2 * MAX_LANES) * MAX_LANES;
        Some(Self {
            level,
            fft,
            window,
            filters,
            work: vec![0.0; room],
            edge_frames: vec![0.0; room],
        })
    }

    pub(super) fn run(&mut self, recipe: &Recipe, samples: &[f32], out: &mut [f32]) {
        dispatch!(self.level, simd => self.run_on(simd, recipe, samples, out));
    }

    #[inline(always)]
    fn run_on<S: Simd>(&mut self, simd: S, recipe: &Recipe, samples: &[f32], out: &mut [f32]) {
        if const { S::f32s::LEN == 16 } {
            self.run_lanes::<S, 16>(simd, recipe, samples, out);
        } else if const { S::f32s::LEN == 8 } {
            self.run_lanes::<S, 8>(simd, recipe, samples, out);
        } else {
            self.run_lanes::<S, 4>(simd, recipe, samples, out);
        }
    }

    #[inline(always)]
    fn run_lanes<S: Simd, const L: usize>(
        &mut self,
        simd: S,
        recipe: &Recipe,
        samples: &[f32],
        out: &mut [f32],
    ) {
        let (framing, bands) = (recipe.framing, self.filters.len());
        let padded_length = framing.length.next_multiple_of(L);
        let misalignment = self.work.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        let work = self.work[misalignment..].as_chunks_mut::<L>().0;

        for (group, out) in out.chunks_mut(L * bands).enumerate() {
            let count = out.len() / bands;
            let mut frames = [&samples[..0]; L];
            let spare = self.edge_frames.chunks_exact_mut(padded_length);
            for (lane, copy) in spare.enumerate().take(count) {
                let index = group * L + lane;
                let start = usize::try_from(framing.start(index)).ok();
                frames[lane] =
                    match start.and_then(|start| samples.get(start..start + padded_length)) {
                        Some(frame) => frame,
                        None => {
                            framing.copy(samples, index, copy);
                            copy
                        }
                    };
            }
            let filler = frames[0];
            frames[count..].fill(filler);

            let mean = transpose_in(simd, &frames, recipe, work, out);
            let taper = Taper {
                offset: mean * (1.0 - recipe.frame_emphasis),
                window: self.window.as_chunks().0,
            };
            work[framing.length..recipe.fft_size].fill([0.0; L]);
            self.fft.power(simd, work[..recipe.fft_size].as_chunks_mut().0, &taper);
            log_mel_out(simd, work, &self.filters, recipe, out);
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
    frames: &[&[f32]; L],
    recipe: &Recipe,
    work: &mut [[f32; L]], out: &[f32]) -> S::f32s {
    let length = recipe.framing.length;
    let zero = S::f32s::splat(simd, 0.0);
    let tiles = length.div_ceil(L);
    let mut sources: [&[[f32; L]]; L] = [&[]; L];
    for (source, frame) in sources.iter_mut().zip(frames) {
        *source = &frame.as_chunks().0[..tiles];
    }
    let mut previous = S::f32s::from_fn(simd, #[inline(always)] |lane| frames[lane][0]);
let mut uncached = out.chunks(out.len().div_ceil(tiles).next_multiple_of(MAX_LANES));
    let mut total = zero;
    for (tile, columns) in work.as_chunks_mut::<L>().0[..tiles].iter_mut().enumerate() {
        prefetch(simd, uncached.next().unwrap_or_default());
let mut rows = [zero; L];
        for (row, source) in rows.iter_mut().zip(&sources) {
            *row = load(simd, &source[tile]);
        }
        let samples = transpose::<S, L>(rows);
        // The last tile can run past the frame.
        let inside = length - tile * L;
        let mut sum = zero;
        for n in 0..L {
            previous.mul_add(-recipe.frame_emphasis, samples[n]).store_slice(&mut columns[n]);
            previous = samples[n];
            if n < inside {
                sum += samples[n];
            }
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
        let frames = transpose::<S, L>(bands);
        for (frame, values) in out.chunks_exact_mut(filters.len()).zip(&frames) {
            match frame[tile * L..].first_chunk_mut::<L>() {
                Some(whole) => values.store_slice(whole),
                None => frame[tile * L..].copy_from_slice(&values.as_slice()[..tile_filters.len()]),
            }
        }
    }
}
