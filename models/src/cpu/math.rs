//! Functions of whole vectors, as exact as libtorch's.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use fearless_simd::prelude::*;

/// For arguments up to 0. Below -87 it gives next to nothing, and not zero.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let x = x.max(-87.0);
    let power = (x * LOG2_E).round_ties_even();
    let rest = power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], x));
    let mut series = S::f32s::splat(simd, 1.0 / 720.0);
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, term);
    }
    let bits = (power.to_int::<S::i32s>() + 127) << 23;
    series * bits.bitcast::<S::f32s>()
}

/// With erf as in Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
#[inline(always)]
pub(super) fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let size = x.abs() * FRAC_1_SQRT_2;
    let t = S::f32s::splat(simd, 1.0) / size.mul_add(0.327_591_1, 1.0);
    let mut series = S::f32s::splat(simd, 1.061_405_4);
    for term in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, term);
    }
    // The floor keeps products of the tail from becoming subnormal, which is slow.
    let tail = series * t * exp(simd, (-size * size).max(-40.0));
    x.max(0.0) - x.abs() * 0.5 * tail
}
