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
    /// `radix` factors for each step along the stride.
    twiddles: Vec<[f32; 2]>,
}

pub(crate) struct Fft {
    pub(super) passes: Vec<Pass>,
    positions: Vec<u32>,
}

impl Fft {
    /// Returns `None` if `points` has a prime factor above 7.
    pub(crate) fn new(points: usize) -> Option<Self> {
        let (mut block, mut passes) = (points, Vec::new());
        while block > 1 {
            let radix = RADICES.into_iter().find(|&radix| block.is_multiple_of(radix))?;
            let roots = (0..radix).map(|n| unit(n as f64 / radix as f64)).collect();
            let twiddles =
                (0..block).map(|n| unit((n / radix * (n % radix)) as f64 / block as f64)).collect();
            block /= radix;
            passes.push(Pass { radix, stride: block, roots, twiddles });
        }
        let digit = |(rest, at): (usize, usize), pass: &Pass| {
            (rest / pass.radix, at + rest % pass.radix * pass.stride)
        };
        let positions = (0..points)
            .map(|frequency| passes.iter().fold((frequency, 0), digit).1 as u32)
            .collect();
        Some(Self { passes, positions })
    }

    /// The smallest transform of `points` or more that is a multiple of 8.
    pub(crate) fn at_least(points: usize) -> Self {
        let is_smooth = |size: &usize| {
            let divided = |mut rest: usize, radix: usize| {
                while rest.is_multiple_of(radix) {
                    rest /= radix;
                }
                rest
            };
            RADICES.into_iter().fold(*size, divided) == 1
        };
        let mut sizes = (points.next_multiple_of(8)..).step_by(8).filter(is_smooth);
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

impl Pass {
    /// Not inlined, so that each instruction set has one copy of the butterflies.
    #[inline(never)]
    fn run<S: Simd, const L: usize>(&self, simd: S, points: &mut [Point<L>]) {
        simd.vectorize(
            #[inline(always)]
            || with_radix!(self.radix, self, run_radix(simd, points)),
        );
    }

    #[inline(always)]
    fn run_radix<S: Simd, const L: usize, const RADIX: usize>(
        &self,
        simd: S,
        points: &mut [Point<L>],
    ) {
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
        // Slices of one known length let the compiler drop the loop's bounds checks.
        let mut rows = [(); RADIX].map(|()| <&mut [Point<L>]>::default());
        let mut rest = block;
        for row in &mut rows {
            let whole;
            (whole, rest) = rest.split_at_mut(pitch);
            *row = &mut whole[..self.stride];
        }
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
