//! Signal processing on 4, 8 or 16 frames at a time, one in each SIMD lane.
//!
//! Frames are transposed in, so that a vector holds the same sample of each. An FFT then needs no
//! shuffles, and lanes never meet: a frame's result doesn't depend on its neighbours.
//!
//! `L` is always the instruction set's own lane count. Functions are `inline(always)` because code
//! gets an instruction set only by being inlined into the function that dispatched.

pub(crate) mod any_power;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod butterfly;
pub(crate) mod fft;
pub(crate) mod lanes;
pub(crate) mod power;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

pub(crate) const MAX_LANES: usize = 16;
const CACHE_LINE: usize = 64;

/// Work that is written once, for any instruction set and its lane count.
pub(crate) trait Kernel {
    fn run<S: Simd, const L: usize>(self, simd: S);
}

pub(crate) fn run(level: Level, kernel: impl Kernel) {
    #[inline(always)]
    fn with_lanes<S: Simd>(simd: S, kernel: impl Kernel) {
        if const { S::f32s::LEN == 16 } {
            kernel.run::<S, 16>(simd);
        } else if const { S::f32s::LEN == 8 } {
            kernel.run::<S, 8>(simd);
        } else {
            kernel.run::<S, 4>(simd);
        }
    }
    dispatch!(level, simd => with_lanes(simd, kernel));
}

/// Room for one frame in each lane, on any instruction set.
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// It holds `len` vectors, and a square of them more.
    pub(crate) fn new(len: usize) -> Self {
        Self(vec![0.0; (len + 2 * MAX_LANES) * MAX_LANES])
    }

    #[inline(always)]
    pub(crate) fn vectors<const L: usize>(&mut self) -> &mut [[f32; L]] {
        let to_boundary = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        self.0[to_boundary..].as_chunks_mut().0
    }
}

/// Every instruction set that this processor has.
#[cfg(test)]
pub(crate) fn levels() -> Vec<Level> {
    let best = Level::new();
    let mut levels = vec![Level::fallback(), best];
    #[cfg(target_arch = "x86_64")]
    levels.extend(
        [
            best.as_avx2().map(Level::Avx2),
            best.as_sse4_2().map(Level::Sse4_2),
            best.as_sse2().map(Level::Sse2),
        ]
        .into_iter()
        .flatten(),
    );
    levels.dedup_by_key(|level| format!("{level:?}"));
    println!("comparing {levels:?}");
    levels
}
