//! What the kernels share: aligned memory, and the tile of a matrix product.

use std::ops::{Deref, DerefMut};

use fearless_simd::prelude::*;

const CACHE_LINE: usize = 64;

/// Two vectors, side by side.
pub(super) type Pair<const L: usize> = [[f32; L]; 2];

/// Floats that start on a cache line, so that no vector of them lies across two.
pub(super) struct Aligned {
    values: Vec<f32>,
    start: usize,
}

impl Aligned {
    pub(super) fn zeros(len: usize) -> Self {
        let mut values = vec![0.0; len + CACHE_LINE / size_of::<f32>()];
        let start = values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        values.truncate(start + len);
        Self { values, start }
    }

    pub(super) fn from_fn(len: usize, value: impl Fn(usize) -> f32) -> Self {
        let mut aligned = Self::zeros(len);
        aligned.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(index));
        aligned
    }

    #[inline(always)]
    pub(super) fn pairs<const L: usize>(&self) -> &[Pair<L>] {
        self.as_chunks().0.as_chunks().0
    }

    #[inline(always)]
    pub(super) fn pairs_mut<const L: usize>(&mut self) -> &mut [Pair<L>] {
        self.as_chunks_mut().0.as_chunks_mut().0
    }
}

impl Deref for Aligned {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}

#[inline(always)]
pub(super) fn load<S: Simd, const L: usize>(simd: S, lanes: &[f32; L]) -> S::f32s {
    S::f32s::from_slice(simd, lanes)
}

/// The sum of the outer products of each of `scalars` and its pair of `vectors`.
#[inline(always)]
pub(super) fn products<'a, S: Simd, const L: usize, const R: usize>(
    simd: S,
    scalars: impl Iterator<Item = &'a [f32; R]>,
    vectors: &[Pair<L>],
) -> [[S::f32s; 2]; R] {
    let mut sums = [[S::f32s::splat(simd, 0.0); 2]; R];
    for (scalars, [left, right]) in scalars.zip(vectors) {
        let (left, right) = (load(simd, left), load(simd, right));
        for row in 0..R {
            let scalar = S::f32s::splat(simd, scalars[row]);
            sums[row][0] = left.mul_add(scalar, sums[row][0]);
            sums[row][1] = right.mul_add(scalar, sums[row][1]);
        }
    }
    sums
}

/// Transposes a square of values, by `log2(L)` perfect shuffles.
#[inline(always)]
pub(super) fn transpose<S: Simd, const L: usize>(rows: [S::f32s; L]) -> [S::f32s; L] {
    let rows = shuffle::<S, L>(shuffle::<S, L>(rows));
    let rows = if L >= 8 { shuffle::<S, L>(rows) } else { rows };
    if L >= 16 { shuffle::<S, L>(rows) } else { rows }
}

#[inline(always)]
fn shuffle<S: Simd, const L: usize>(rows: [S::f32s; L]) -> [S::f32s; L] {
    let mut out = rows;
    for row in 0..L / 2 {
        (out[2 * row], out[2 * row + 1]) = rows[row].interleave(rows[row + L / 2]);
    }
    out
}
