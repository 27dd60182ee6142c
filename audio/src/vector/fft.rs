//! A complex FFT in each lane, in place, by decimation in frequency.
//!
//! The results stay in digit-reversed order; [`Fft::position`] says where.

use std::f64::consts::TAU;
use std::ops::Range;

use fearless_simd::prelude::*;

use super::butterfly::butterfly;
use super::lanes::{Complex, Point};

/// Larger radices first, since each pass is a trip through memory.
const RADICES: [usize; 6] = [8, 4, 2, 3, 5, 7];
/// Most of a first-level cache.
const CACHED_BYTES: usize = 20 << 10;

/// Calls `$function::<S, L, RADIX>` for a radix that is known only at run time.
macro_rules! with_radix {
    ($radix:expr, $object:expr, $function:ident $arguments:tt) => {
        match $radix {
            2 => $object.$function::<S, L, 2> $arguments,
            3 => $object.$function::<S, L, 3> $arguments,
            4 => $object.$function::<S, L, 4> $arguments,
            5 => $object.$function::<S, L, 5> $arguments,
            7 => $object.$function::<S, L, 7> $arguments,
            _ => $object.$function::<S, L, 8> $arguments,
        }
    };
}
pub(super) use with_radix;

/// `exp(-2πi·turns)`.
pub(crate) fn unit(turns: f64) -> [f32; 2] {
    let (sin, cos) = (-TAU * turns).sin_cos();
    [cos as f32, sin as f32]
}

/// One pass: blocks of `radix × stride` points, each split into `radix` smaller transforms.
pub(super) struct Pass {
    pub(super) radix: usize,
    pub(super) stride: usize,
    roots: Vec<[f32; 2]>,
    /// `radix` factors for each step along the stride, or none if all would be 1.
    twiddles: Vec<[f32; 2]>,
}

pub(crate) struct Fft {
    pub(super) passes: Vec<Pass>,
    positions: Vec<u32>,
}

impl Fft {
    /// Returns `None` if `points` has a prime factor above 7.
    pub(crate) fn new(points: usize) -> Option<Self> {
        Some(Self::of_axes(&[radices(points, &RADICES)?]))
    }

    /// Good's algorithm, which needs no twiddle factors between the powers of different primes.
    /// It takes its input in an order of its own, so it comes with the place of each sample.
    pub(crate) fn prime_factor(points: usize) -> Option<(Self, Vec<u32>)> {
        let lengths = [3, 2, 7, 5].map(|prime| power_within(points, prime));
        if lengths.iter().product::<usize>() != points {
            return None;
        }
        let axis = |length: &usize| match length {
            // A pass of 2 would do little for its trip through memory.
            16 => Some(vec![4, 4]),
            128 => Some(vec![8, 4, 4]),
            _ => radices(*length, &[9, 8, 4, 2, 3, 5, 7]),
        };
        let fft = Self::of_axes(&lengths.iter().map(axis).collect::<Option<Vec<_>>>()?);
        let mut places = vec![0; points];
        for place in 0..points {
            let along = |(rest, sample): (usize, usize), length: &usize| {
                (rest / length, sample + rest % length * (points / length))
            };
            places[lengths.iter().rev().fold((place, 0), along).1 % points] = place as u32;
        }
        Some((fft, places))
    }

    /// A transform along each axis of an array, given their radices. Their lengths are coprime.
    fn of_axes(axes: &[Vec<usize>]) -> Self {
        let points: usize = axes.iter().flatten().product();
        let (mut block, mut passes, mut positions) = (points, Vec::new(), vec![0; points]);
        for radices in axes {
            let length: usize = radices.iter().product();
            let (inner, mut done) = (block / length, 1);
            for &radix in radices {
                let stride = block / radix;
                let roots = (0..radix).map(|n| unit(n as f64 / radix as f64)).collect();
                let twiddle = |n: usize| {
                    unit((n / radix / inner * (n % radix)) as f64 / (block / inner) as f64)
                };
                let twiddles = (0..block).filter(|_| stride > inner).map(twiddle).collect();
                for (frequency, position) in positions.iter_mut().enumerate() {
                    *position += (frequency % length / done % radix * stride) as u32;
                }
                passes.push(Pass { radix, stride, roots, twiddles });
                (block, done) = (stride, done * radix);
            }
        }
        Self { passes, positions }
    }

    /// The smallest transform of `points` or more that is a multiple of 8.
    pub(crate) fn at_least(points: usize) -> Self {
        let mut sizes = (points.next_multiple_of(8)..).step_by(8);
        sizes.find_map(Self::new).expect("powers of two never run out")
    }

    /// Where the transform leaves each frequency.
    #[inline(always)]
    pub(crate) fn positions(&self) -> &[u32] {
        &self.positions
    }

    pub(crate) fn points(&self) -> usize {
        self.positions.len()
    }

    /// Where the transform leaves a frequency. Frequencies wrap around.
    pub(crate) fn position(&self, frequency: usize) -> usize {
        self.positions[frequency % self.points()] as usize
    }

    pub(crate) fn transform<S: Simd, const L: usize>(&self, simd: S, points: &mut [Point<L>]) {
        self.run_passes(simd, &mut points[..self.points()], 0..self.passes.len());
    }

    /// Each block goes through all its passes before the next is touched, to stay in cache.
    pub(super) fn run_passes<S: Simd, const L: usize>(
        &self,
        simd: S,
        points: &mut [Point<L>],
        passes: Range<usize>,
    ) {
        let Some(first) = self.passes[passes.clone()].first() else { return };
        let size = first.radix * first.stride;
        if size * size_of::<Point<L>>() > CACHED_BYTES {
            for block in points.chunks_exact_mut(size) {
                first.run(simd, block);
                self.run_passes(simd, block, passes.start + 1..passes.end);
            }
            return;
        }
        for blocks in points.chunks_mut(CACHED_BYTES / size_of::<Point<L>>() / size * size) {
            for pass in &self.passes[passes.clone()] {
                pass.run(simd, blocks);
            }
        }
    }
}

/// Splits `points` into `choices`, the earlier ones first.
fn radices(mut points: usize, choices: &[usize]) -> Option<Vec<usize>> {
    let mut radices = Vec::new();
    while points > 1 {
        let radix = *choices.iter().find(|&&radix| points.is_multiple_of(radix))?;
        radices.push(radix);
        points /= radix;
    }
    Some(radices)
}

/// The greatest power of `prime` that divides `number`.
fn power_within(number: usize, prime: usize) -> usize {
    match number.is_multiple_of(prime) {
        true => prime * power_within(number / prime, prime),
        false => 1,
    }
}

impl Pass {
    /// Not inlined, so that each instruction set has one copy of the butterflies.
    #[inline(never)]
    fn run<S: Simd, const L: usize>(&self, simd: S, points: &mut [Point<L>]) {
        simd.vectorize(
            #[inline(always)]
            || match self.radix {
                9 => self.run_radix::<S, L, 9>(simd, points),
                radix => with_radix!(radix, self, run_radix(simd, points)),
            },
        );
    }

    #[inline(always)]
    fn run_radix<S: Simd, const L: usize, const RADIX: usize>(
        &self,
        simd: S,
        points: &mut [Point<L>],
    ) {
        if self.stride > 1 && self.twiddles.is_empty() {
            for block in points.chunks_exact_mut(RADIX * self.stride) {
                let rows = self.rows::<L, RADIX>(block, self.stride);
                #[expect(clippy::needless_range_loop, reason = "it steps along every row")]
                for step in 0..self.stride {
                    let mut x = [Complex::load(simd, &rows[0][step]); RADIX];
                    for row in 1..RADIX {
                        x[row] = Complex::load(simd, &rows[row][step]);
                    }
                    let y = butterfly(x, self.roots());
                    for row in 0..RADIX {
                        y[row].store(&mut rows[row][step]);
                    }
                }
            }
            return;
        }
        if self.stride > 1 {
            for block in points.chunks_exact_mut(RADIX * self.stride) {
                self.run_block::<S, L, RADIX>(
                    block,
                    self.stride,
                    #[inline(always)]
                    |point, _, _| Complex::load(simd, point),
                );
            }
            return;
        }
        for block in points.as_chunks_mut::<RADIX>().0 {
            let y = self.finish_block(simd, block);
            for row in 0..RADIX {
                y[row].store(&mut block[row]);
            }
        }
    }

    /// Transforms one block, whose rows are `pitch` apart.
    /// `read` is given each point, with its row and its step along the stride.
    #[inline(always)]
    pub(super) fn run_block<S: Simd, const L: usize, const RADIX: usize>(
        &self,
        block: &mut [Point<L>],
        pitch: usize,
        read: impl Fn(&Point<L>, usize, usize) -> Complex<S>,
    ) {
        let rows = self.rows::<L, RADIX>(block, pitch);
        let (roots, twiddles) =
            (self.roots(), &self.twiddles.as_chunks::<RADIX>().0[..self.stride]);
        for (step, twiddles) in twiddles.iter().enumerate() {
            let mut x = [read(&rows[0][step], 0, step); RADIX];
            for row in 1..RADIX {
                x[row] = read(&rows[row][step], row, step);
            }
            let y = butterfly(x, roots);
            y[0].store(&mut rows[0][step]);
            for row in 1..RADIX {
                y[row].rotated(twiddles[row]).store(&mut rows[row][step]);
            }
        }
    }

    /// Slices of one known length let the compiler drop a loop's bounds checks.
    #[inline(always)]
    fn rows<'a, const L: usize, const RADIX: usize>(
        &self,
        block: &'a mut [Point<L>],
        pitch: usize,
    ) -> [&'a mut [Point<L>]; RADIX] {
        let mut rows = [(); RADIX].map(|()| <&mut [Point<L>]>::default());
        let mut rest = block;
        for row in &mut rows {
            let whole;
            (whole, rest) = rest.split_at_mut(pitch);
            *row = &mut whole[..self.stride];
        }
        rows
    }

    /// The transform of one of the last pass's blocks, which needs no twiddle factors.
    #[inline(always)]
    pub(super) fn finish_block<S: Simd, const L: usize, const RADIX: usize>(
        &self,
        simd: S,
        block: &[Point<L>; RADIX],
    ) -> [Complex<S>; RADIX] {
        let mut x = [Complex::load(simd, &block[0]); RADIX];
        for row in 1..RADIX {
            x[row] = Complex::load(simd, &block[row]);
        }
        butterfly(x, self.roots())
    }

    #[inline(always)]
    fn roots<const RADIX: usize>(&self) -> &[[f32; 2]; RADIX] {
        &self.roots.as_chunks().0[0]
    }
}
