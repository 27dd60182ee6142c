//! The power spectra of `L` real frames at once, one in each lane, so that no butterfly shuffles.
//!
//! A frame of `2n` samples is read as `n` complex points and transformed in place by decimation
//! in frequency. The results stay in digit-reversed order; [`Fft::slot_of_bin`] says where.

use std::f64::consts::TAU;

use fearless_simd::prelude::*;

use super::lanes::{Complex, Point, load};

/// One pass: blocks of `radix × stride` points, each split into `radix` smaller transforms.
struct Pass {
    radix: usize,
    stride: usize,
    /// `radix` twiddle factors for each step along the stride.
    twiddles: Vec<[f32; 2]>,
}

/// The two points that yield bins `k` and `n - k`, and `exp(-iπk/n)`.
struct BinPair {
    low: u32,
    high: u32,
    twiddle: [f32; 2],
}

pub(super) struct Fft {
    passes: Vec<Pass>,
    /// Where the passes leave each frequency.
    positions: Vec<usize>,
    pairs: Vec<BinPair>,
}

/// What is done to the samples as the first pass reads them: `(sample - offset) × window`.
pub(super) struct Taper<'a, S: Simd> {
    pub(super) offset: S::f32s,
    /// As long as the FFT, with zeros after the frame.
    pub(super) window: &'a [[f32; 2]],
}

fn unit(turns: f64) -> [f32; 2] {
    let (sin, cos) = (-TAU * turns).sin_cos();
    [cos as f32, sin as f32]
}

impl Fft {
    /// Returns `None` unless `size` is a multiple of 8 with no prime factor above 5.
    pub(super) fn new(size: usize) -> Option<Self> {
        if !size.is_multiple_of(8) {
            return None;
        }
        let (points, mut passes) = (size / 2, Vec::new());
        let mut block = points;
        while block > 1 {
            let radix = [4, 2, 3, 5].into_iter().find(|&radix| block.is_multiple_of(radix))?;
            let stride = block / radix;
            let twiddles =
                (0..block).map(|i| unit((i / radix * (i % radix)) as f64 / block as f64)).collect();
            passes.push(Pass { radix, stride, twiddles });
            block = stride;
        }
        let position = |frequency: usize| {
            let digit = |(rest, at): (usize, usize), pass: &Pass| {
                (rest / pass.radix, at + rest % pass.radix * pass.stride)
            };
            passes.iter().fold((frequency, 0), digit).1
        };
        let positions: Vec<usize> = (0..points).map(position).collect();
        let pair = |k: usize| BinPair {
            low: positions[k] as u32,
            high: positions[points - k] as u32,
            twiddle: unit(k as f64 / size as f64),
        };
        Some(Self { pairs: (1..=points / 2).map(pair).collect(), passes, positions })
    }

    /// Which vector of the buffer holds a bin's power afterwards.
    pub(super) fn slot_of_bin(&self, bin: usize) -> usize {
        // The Nyquist bin shares the first point with bin 0.
        self.positions.get(bin).map_or(1, |position| 2 * position)
    }

    /// Replaces samples by four times the power of their tapered spectrum.
    #[inline(always)]
    pub(super) fn power<S: Simd, const L: usize>(
        &self,
        simd: S,
        points: &mut [Point<L>],
        taper: &Taper<'_, S>,
    ) {
        self.passes[0].run_first(simd, points, taper);
        for pass in &self.passes[1..] {
            match pass.radix {
                2 => pass.run::<S, L, 2>(simd, points),
                3 => pass.run::<S, L, 3>(simd, points),
                4 => pass.run::<S, L, 4>(simd, points),
                _ => pass.run::<S, L, 5>(simd, points),
            }
        }
        self.untangle(simd, points);
    }

    /// Separates the transforms of the even and odd samples, and joins them into the real one.
    #[inline(always)]
    fn untangle<S: Simd, const L: usize>(&self, simd: S, points: &mut [Point<L>]) {
        let first = Complex::load(simd, &points[0]);
        let (zero, nyquist) = ((first.re + first.im) * 2.0, (first.re - first.im) * 2.0);
        Complex::<S> { re: zero * zero, im: nyquist * nyquist }.store(&mut points[0]);
        for pair in &self.pairs {
            let low = Complex::load(simd, &points[pair.low as usize]);
            let high = Complex::load(simd, &points[pair.high as usize]);
            let even = Complex::<S> { re: low.re + high.re, im: low.im - high.im };
            let odd = Complex { re: low.im + high.im, im: high.re - low.re }.rotated(pair.twiddle);
            even.plus(odd).power().store_slice(&mut points[pair.low as usize][0]);
            even.minus(odd).power().store_slice(&mut points[pair.high as usize][0]);
        }
    }
}

impl Pass {
    /// The first pass always has radix 4. Tapering here saves a trip through the buffer.
    #[inline(always)]
    fn run_first<S: Simd, const L: usize>(
        &self,
        simd: S,
        points: &mut [Point<L>],
        taper: &Taper<'_, S>,
    ) {
        let stride = self.stride;
        let mut rows = split::<_, 4>(points, stride);
        let windows: [_; 4] = std::array::from_fn(|row| &taper.window[row * stride..][..stride]);
        let twiddles = &self.twiddles.as_chunks::<4>().0[..stride];
        for step in 0..stride {
            let mut x = [Complex::<S> { re: taper.offset, im: taper.offset }; 4];
            for row in 0..4 {
                let ([even, odd], [even_weight, odd_weight]) =
                    (&rows[row][step], windows[row][step]);
                x[row].re = (load(simd, even) - taper.offset) * even_weight;
                x[row].im = (load(simd, odd) - taper.offset) * odd_weight;
            }
            store_rotated(butterfly(x), &twiddles[step], &mut rows, step);
        }
    }

    #[inline(always)]
    fn run<S: Simd, const L: usize, const RADIX: usize>(&self, simd: S, points: &mut [Point<L>]) {
        let stride = self.stride;
        if stride == 1 {
            for block in points.as_chunks_mut::<RADIX>().0 {
                let mut x = [Complex::load(simd, &block[0]); RADIX];
                for row in 1..RADIX {
                    x[row] = Complex::load(simd, &block[row]);
                }
                for (y, point) in butterfly(x).into_iter().zip(block) {
                    y.store(point);
                }
            }
            return;
        }
        let twiddles = &self.twiddles.as_chunks::<RADIX>().0[..stride];
        for block in points.chunks_exact_mut(RADIX * stride) {
            let mut rows = split::<_, RADIX>(block, stride);
            for (step, twiddles) in twiddles.iter().enumerate() {
                let mut x = [Complex::load(simd, &rows[0][step]); RADIX];
                for row in 1..RADIX {
                    x[row] = Complex::load(simd, &rows[row][step]);
                }
                store_rotated(butterfly(x), twiddles, &mut rows, step);
            }
        }
    }
}

/// `N` slices that the compiler knows to be `len` long, so it drops the loops' bounds checks.
#[inline(always)]
fn split<T, const N: usize>(mut items: &mut [T], len: usize) -> [&mut [T]; N] {
    let mut parts = [(); N].map(|()| <&mut [T]>::default());
    for part in &mut parts {
        (*part, items) = items.split_at_mut(len);
    }
    parts
}

#[inline(always)]
fn store_rotated<S: Simd, const L: usize, const RADIX: usize>(
    y: [Complex<S>; RADIX],
    twiddles: &[[f32; 2]; RADIX],
    rows: &mut [&mut [Point<L>]; RADIX],
    step: usize,
) {
    y[0].store(&mut rows[0][step]);
    for row in 1..RADIX {
        y[row].rotated(twiddles[row]).store(&mut rows[row][step]);
    }
}

/// The discrete Fourier transform of 2, 3, 4 or 5 points.
#[inline(always)]
fn butterfly<S: Simd, const RADIX: usize>(mut x: [Complex<S>; RADIX]) -> [Complex<S>; RADIX] {
    const SIN_THIRD: f32 = 0.866_025_4;
    const COS_FIFTHS: [f32; 2] = [0.309_017, -0.809_017];
    const SIN_FIFTHS: [f32; 2] = [0.951_056_54, 0.587_785_24];
    match &mut x[..] {
        [a, b] => (*a, *b) = (a.plus(*b), a.minus(*b)),
        [a, b, c] => {
            let sum = b.plus(*c);
            (*b, *c) = a.plus_scaled(sum, -0.5).minus_plus_i(b.minus(*c).scaled(SIN_THIRD));
            *a = a.plus(sum);
        }
        [a, b, c, d] => {
            let (even, odd) = (a.plus(*c), b.plus(*d));
            (*b, *d) = a.minus(*c).minus_plus_i(b.minus(*d));
            (*a, *c) = (even.plus(odd), even.minus(odd));
        }
        [a, b, c, d, e] => {
            let ([cos1, cos2], [sin1, sin2]) = (COS_FIFTHS, SIN_FIFTHS);
            let (outer, inner) = (b.plus(*e), c.plus(*d));
            let (outer_gap, inner_gap) = (b.minus(*e), c.minus(*d));
            (*b, *e) = (a.plus_scaled(outer, cos1).plus_scaled(inner, cos2))
                .minus_plus_i(outer_gap.scaled(sin1).plus_scaled(inner_gap, sin2));
            (*c, *d) = (a.plus_scaled(outer, cos2).plus_scaled(inner, cos1))
                .minus_plus_i(outer_gap.scaled(sin2).plus_scaled(inner_gap, -sin1));
            *a = a.plus(outer).plus(inner);
        }
        _ => unreachable!("no pass has radix {RADIX}"),
    }
    x
}
