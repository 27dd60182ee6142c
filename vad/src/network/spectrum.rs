//! The magnitudes of each step's four frames, with a step in each lane.
//!
//! The stored convolution is a windowed Fourier transform, so an FFT does its work. Two frames
//! share one, as its real and imaginary parts.

use std::f64::consts::TAU;

use fearless_simd::prelude::*;

use super::vector::{Aligned, Pair, load, transpose};
use crate::activity::STEP;

/// A step is heard after so many samples of the one before it.
pub(crate) const CONTEXT: usize = 64;
pub(super) const FRAMES: usize = 4;
pub(super) const BINS: usize = POINTS / 2 + 1;
const POINTS: usize = 256;
const HOP: usize = 128;
const HEARD: usize = CONTEXT + STEP;
/// The last frame runs past the step's end, where the samples are reflected.
const PADDED: usize = POINTS + (FRAMES - 1) * HOP;
/// Other samples count as 0. Smaller ones would slow the arithmetic, and larger ones overflow it.
const AUDIBLE: [f32; 2] = [1e-12, 1e9];

pub(super) struct Spectrum {
    /// It is halved, since each frame's spectrum is half a sum of two points.
    window: [f32; POINTS],
    roots: [[f32; 2]; POINTS],
}

pub(super) struct Scratch {
    samples: Aligned,
    points: Aligned,
}

impl Scratch {
    pub(super) fn new(lanes: usize) -> Self {
        Self { samples: Aligned::zeros(PADDED * lanes), points: Aligned::zeros(POINTS * 2 * lanes) }
    }
}

impl Spectrum {
    /// `basis` is the stored convolution, whose first row is the window itself.
    pub(super) fn new(basis: &[f32]) -> Self {
        let root = |index: usize| {
            let (sin, cos) = (-TAU * index as f64 / POINTS as f64).sin_cos();
            [cos as f32, sin as f32]
        };
        let window = std::array::from_fn(|index| basis[index] / 2.0);
        Self { window, roots: std::array::from_fn(root) }
    }

    /// Fills one `side` of `magnitudes`, frame by frame, and returns each step's mean square.
    ///
    /// `audio` is the context and then `L` steps.
    #[inline(always)]
    pub(super) fn apply<S: Simd, const L: usize>(
        &self,
        simd: S,
        audio: &[f32],
        scratch: &mut Scratch,
        magnitudes: &mut [Pair<L>],
        side: usize,
    ) -> S::f32s {
        let samples = &mut scratch.samples.as_chunks_mut::<L>().0[..PADDED];
        let power = gather(simd, audio, samples);
        let points = &mut scratch.points.pairs_mut::<L>()[..POINTS];
        for (half, magnitudes) in magnitudes.chunks_exact_mut(2 * BINS).enumerate() {
            let frames = &samples[half * 2 * HOP..][..HOP + POINTS];
            for (index, [re, im]) in points.iter_mut().enumerate() {
                (load(simd, &frames[index]) * self.window[index]).store_slice(re);
                (load(simd, &frames[HOP + index]) * self.window[index]).store_slice(im);
            }
            self.pass::<S, L, 64>(simd, points);
            self.pass::<S, L, 16>(simd, points);
            self.pass::<S, L, 4>(simd, points);
            self.pass::<S, L, 1>(simd, points);
            for bin in 0..BINS {
                let [re, im] = load_point(simd, &points[position(bin)]);
                let [mirror_re, mirror_im] = load_point(simd, &points[position(POINTS - bin)]);
                let first = magnitude::<S>(re + mirror_re, im - mirror_im);
                let second = magnitude::<S>(im + mirror_im, re - mirror_re);
                first.store_slice(&mut magnitudes[bin][side]);
                second.store_slice(&mut magnitudes[BINS + bin][side]);
            }
        }
        power
    }

    /// One radix-4 pass of a decimation in frequency.
    #[inline(always)]
    fn pass<S: Simd, const L: usize, const STRIDE: usize>(&self, simd: S, points: &mut [Pair<L>]) {
        for block in points.chunks_exact_mut(4 * STRIDE) {
            for index in 0..STRIDE {
                let [a_re, a_im] = load_point(simd, &block[index]);
                let [b_re, b_im] = load_point(simd, &block[index + STRIDE]);
                let [c_re, c_im] = load_point(simd, &block[index + 2 * STRIDE]);
                let [d_re, d_im] = load_point(simd, &block[index + 3 * STRIDE]);
                let (even_sum, even_gap) = ([a_re + c_re, a_im + c_im], [a_re - c_re, a_im - c_im]);
                let (odd_sum, odd_gap) = ([b_re + d_re, b_im + d_im], [b_re - d_re, b_im - d_im]);
                let results = [
                    [even_sum[0] + odd_sum[0], even_sum[1] + odd_sum[1]],
                    [even_gap[0] + odd_gap[1], even_gap[1] - odd_gap[0]],
                    [even_sum[0] - odd_sum[0], even_sum[1] - odd_sum[1]],
                    [even_gap[0] - odd_gap[1], even_gap[1] + odd_gap[0]],
                ];
                for (quarter, &[mut re, mut im]) in results.iter().enumerate() {
                    if quarter > 0 && STRIDE > 1 {
                        let [cos, sin] = self.roots[quarter * index * (POINTS / 4 / STRIDE)];
                        (re, im) = (re.mul_sub(cos, im * sin), re.mul_add(sin, im * cos));
                    }
                    let [re_slot, im_slot] = &mut block[index + quarter * STRIDE];
                    re.store_slice(re_slot);
                    im.store_slice(im_slot);
                }
            }
        }
    }
}

/// Puts each step of `audio` in its lane of `samples`, and returns their mean squares.
#[inline(always)]
fn gather<S: Simd, const L: usize>(simd: S, audio: &[f32], samples: &mut [[f32; L]]) -> S::f32s {
    let zero = S::f32s::splat(simd, 0.0);
    let mut energy = zero;
    for (index, square) in samples[..HEARD].as_chunks_mut::<L>().0.iter_mut().enumerate() {
        let mut rows = [zero; L];
        for (lane, row) in rows.iter_mut().enumerate() {
            let values = S::f32s::from_slice(simd, &audio[lane * STEP + index * L..][..L]);
            let is_audible = values.abs().simd_gt(AUDIBLE[0]) & values.abs().simd_lt(AUDIBLE[1]);
            *row = is_audible.select(values, zero);
        }
        let mut sum = zero;
        for (slot, &values) in square.iter_mut().zip(&transpose::<S, L>(rows)) {
            values.store_slice(slot);
            sum = values.mul_add(values, sum);
        }
        if index * L >= CONTEXT {
            energy += sum;
        }
    }
    for past in 0..PADDED - HEARD {
        samples[HEARD + past] = samples[HEARD - 2 - past];
    }
    energy * (1.0 / STEP as f32)
}

#[inline(always)]
fn load_point<S: Simd, const L: usize>(simd: S, [re, im]: &Pair<L>) -> [S::f32s; 2] {
    [load(simd, re), load(simd, im)]
}

#[inline(always)]
fn magnitude<S: Simd>(re: S::f32s, im: S::f32s) -> S::f32s {
    re.mul_add(re, im * im).sqrt()
}

/// Where the FFT leaves a bin: at its number, with the base-4 digits reversed.
#[inline(always)]
fn position(bin: usize) -> usize {
    (bin & 3) << 6 | (bin & 12) << 2 | (bin >> 2) & 12 | (bin >> 6) & 3
}
