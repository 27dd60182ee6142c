//! The power spectrum of a real frame in each lane.
//!
//! A frame of `2n` samples is transformed as `n` complex points. Tapering is part of the FFT's
//! first pass, and untangling the result is part of its last, which saves two trips through memory.

use fearless_simd::prelude::*;

use super::fft::{Fft, unit, with_radix};
use super::lanes::{Complex, Point};

const FIRST_RADIX: usize = 8;

pub(crate) struct PowerSpectrum {
    fft: Fft,
    /// The distance between the first pass's rows. Its stride would put them all in one cache set.
    pitch: usize,
    /// The window, padded with zeros, in the order that the first pass reads samples.
    weights: Vec<[[f32; 2]; FIRST_RADIX]>,
    /// The last pass's blocks, in the pairs that hold bins `k` and `n - k`.
    pairs: Vec<(u32, u32)>,
    /// `exp(-iπk/n)` for each bin `k` in each pair's first block.
    twiddles: Vec<[f32; 2]>,
}

impl PowerSpectrum {
    pub(crate) const PAUSES: usize = FIRST_RADIX;

    /// Returns `None` unless `size` is a multiple of 16, above 16, with no prime factor above 7.
    pub(crate) fn new(size: usize, window: &[f32]) -> Option<Self> {
        let fits = size > 2 * FIRST_RADIX && size.is_multiple_of(2 * FIRST_RADIX);
        let fft = Fft::new(size / 2).filter(|_| fits)?;
        let radix = fft.passes.last()?.radix;
        let blocks = fft.points() / radix;
        let pitch = fft.passes[0].stride + radix;
        let block_of = |frequency: usize| (position(&fft, pitch, frequency) / radix) as u32;
        let pairs = (0..=blocks / 2).map(|k| (block_of(k), block_of(blocks - k))).collect();
        let bins = (0..=blocks / 2).flat_map(|k| (0..radix).map(move |row| k + row * blocks));
        let twiddles = bins.map(|bin| unit(bin as f64 / size as f64)).collect();
        // Untangling doubles the spectrum.
        let weight = |sample: usize| window.get(sample).map_or(0.0, |weight| weight / 2.0);
        let stride = fft.passes[0].stride;
        let step = |step| {
            std::array::from_fn(|row| [0, 1].map(|part| weight(2 * (row * stride + step) + part)))
        };
        Some(Self { weights: (0..stride).map(step).collect(), fft, pitch, pairs, twiddles })
    }

    /// The length of the buffer that it computes in.
    #[inline(always)]
    pub(crate) fn vectors(&self) -> usize {
        2 * FIRST_RADIX * self.pitch
    }

    /// Which vector of the buffer holds a bin's power afterwards.
    pub(crate) fn slot(&self, bin: usize) -> usize {
        // The Nyquist bin shares the first point with bin 0.
        2 * position(&self.fft, self.pitch, bin) + usize::from(bin == self.fft.points())
    }

    /// Leaves the power spectrum of `(samples - offset) × window` in `out`.
    /// Samples between the window's end and the FFT's can be anything finite.
    /// `meanwhile` is called [`Self::PAUSES`] times along the way, for work that should be spread out.
    #[inline(always)]
    pub(crate) fn compute<S: Simd, const L: usize>(
        &self,
        simd: S,
        samples: &[[f32; L]],
        offset: S::f32s,
        out: &mut [[f32; L]],
        mut meanwhile: impl FnMut(),
    ) {
        let points = out[..self.vectors()].as_chunks_mut().0;
        let (first, last) = (&self.fft.passes[0], self.fft.passes.len() - 1);
        let mut rows: [&[Point<L>]; FIRST_RADIX] = [&[]; FIRST_RADIX];
        for (row, samples_in_row) in rows.iter_mut().enumerate() {
            *samples_in_row = &samples.as_chunks().0[row * first.stride..][..first.stride];
        }
        let weights = &self.weights[..first.stride];
        first.run_block::<S, L, FIRST_RADIX>(
            points,
            self.pitch,
            #[inline(always)]
            |_, row, step| {
                let (Complex { re, im }, [even, odd]) =
                    (Complex::load(simd, &rows[row][step]), weights[step][row]);
                Complex { re: (re - offset) * even, im: (im - offset) * odd }
            },
        );
        for row in points.chunks_exact_mut(self.pitch) {
            meanwhile();
            self.fft.run_passes(simd, &mut row[..first.stride], 1..last);
        }
        with_radix!(self.fft.passes[last].radix, self, finish(simd, points));
    }

    #[inline(always)]
    fn finish<S: Simd, const L: usize, const RADIX: usize>(
        &self,
        simd: S,
        points: &mut [Point<L>],
    ) {
        let pass = &self.fft.passes[self.fft.passes.len() - 1];
        let (blocks, twiddles) =
            (points.as_chunks_mut::<RADIX>().0, self.twiddles.as_chunks::<RADIX>().0);

        // The first block mirrors onto itself, one row along.
        let y = pass.finish_block(simd, &blocks[0]);
        for row in 0..RADIX {
            let (power, mirrored) = untangle(y[row], y[(RADIX - row) % RADIX], twiddles[0][row]);
            Complex::<S> { re: power, im: mirrored }.store(&mut blocks[0][row]);
        }
        for (&(low, high), twiddles) in self.pairs.iter().zip(twiddles).skip(1) {
            let (low, high) = (low as usize, high as usize);
            let (lows, highs) =
                (pass.finish_block(simd, &blocks[low]), pass.finish_block(simd, &blocks[high]));
            for row in 0..RADIX {
                let (power, mirrored) = untangle(lows[row], highs[RADIX - 1 - row], twiddles[row]);
                power.store_slice(&mut blocks[low][row][0]);
                mirrored.store_slice(&mut blocks[high][RADIX - 1 - row][0]);
            }
        }
    }
}

fn position(fft: &Fft, pitch: usize, frequency: usize) -> usize {
    let (packed, stride) = (fft.position(frequency), fft.passes[0].stride);
    packed / stride * pitch + packed % stride
}

/// The powers of bins `k` and `n - k`, from those points of the complex transform.
#[inline(always)]
pub(super) fn untangle<S: Simd>(
    low: Complex<S>,
    high: Complex<S>,
    twiddle: [f32; 2],
) -> (S::f32s, S::f32s) {
    let even = Complex::<S> { re: low.re + high.re, im: low.im - high.im };
    let (odd, [cos, sin]) = (Complex::<S> { re: low.im + high.im, im: high.re - low.re }, twiddle);
    // even ± twiddle·odd, as fused multiply-adds, since the butterflies keep the adders busy.
    let sum = Complex::<S> {
        re: odd.re.mul_add(cos, odd.im.mul_add(-sin, even.re)),
        im: odd.re.mul_add(sin, odd.im.mul_add(cos, even.im)),
    };
    let gap = Complex::<S> { re: even.re.mul_sub(2.0, sum.re), im: even.im.mul_sub(2.0, sum.im) };
    (sum.power(), gap.power())
}
