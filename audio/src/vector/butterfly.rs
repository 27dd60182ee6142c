//! Discrete Fourier transforms of a few points, in registers.

use std::f32::consts::FRAC_1_SQRT_2;

use fearless_simd::Simd;

use super::lanes::Complex;

/// `roots[n]` is `exp(-2πin/RADIX)`. The radix is 2, 4, 8 or odd.
#[inline(always)]
pub(super) fn butterfly<S: Simd, const RADIX: usize>(
    mut x: [Complex<S>; RADIX],
    roots: &[[f32; 2]; RADIX],
) -> [Complex<S>; RADIX] {
    match &mut x[..] {
        [a, b] => (*a, *b) = (a.plus(*b), a.minus(*b)),
        [a, b, c, d] => [*a, *b, *c, *d] = four([*a, *b, *c, *d]),
        [a, b, c, d, e, f, g, h] => {
            let (even, odd) = (four([*a, *c, *e, *g]), four([*b, *d, *f, *h]));
            // Eighth turns, less their common factor √½.
            let (first, third) = (odd[1].minus_plus_i(odd[1]).0, odd[3].minus_plus_i(odd[3]).1);
            (*a, *e) = (even[0].plus(odd[0]), even[0].minus(odd[0]));
            (*b, *f) = (
                even[1].plus_scaled(first, FRAC_1_SQRT_2),
                even[1].plus_scaled(first, -FRAC_1_SQRT_2),
            );
            (*c, *g) = even[2].minus_plus_i(odd[2]);
            (*d, *h) = (
                even[3].plus_scaled(third, -FRAC_1_SQRT_2),
                even[3].plus_scaled(third, FRAC_1_SQRT_2),
            );
        }
        [a, b, c, d, e, f, g, h, i] => {
            let thirds = [roots[0], roots[3 % RADIX], roots[6 % RADIX]];
            let (p, q) = (odd([*a, *d, *g], &thirds), odd([*b, *e, *h], &thirds));
            let r = odd([*c, *f, *i], &thirds);
            let [once, twice, four_times] = [roots[1], roots[2 % RADIX], roots[4 % RADIX]];
            [*a, *d, *g] = odd([p[0], q[0], r[0]], &thirds);
            [*b, *e, *h] = odd([p[1], q[1].rotated(once), r[1].rotated(twice)], &thirds);
            [*c, *f, *i] = odd([p[2], q[2].rotated(twice), r[2].rotated(four_times)], &thirds);
        }
        _ => return odd(x, roots),
    }
    x
}

#[inline(always)]
fn four<S: Simd>([a, b, c, d]: [Complex<S>; 4]) -> [Complex<S>; 4] {
    let (even, odd) = (a.plus(c), b.plus(d));
    let (first, third) = a.minus(c).minus_plus_i(b.minus(d));
    [even.plus(odd), first, even.minus(odd), third]
}

/// Points `n` and `RADIX - n` meet conjugate roots, so their sum and difference halve the work.
#[inline(always)]
fn odd<S: Simd, const RADIX: usize>(
    x: [Complex<S>; RADIX],
    roots: &[[f32; 2]; RADIX],
) -> [Complex<S>; RADIX] {
    let (mut sums, mut gaps, mut y) = (x, x, x);
    for n in 1..RADIX.div_ceil(2) {
        (sums[n], gaps[n]) = (x[n].plus(x[RADIX - n]), x[n].minus(x[RADIX - n]));
        y[0] = y[0].plus(sums[n]);
    }
    for k in 1..RADIX.div_ceil(2) {
        let (mut cosines, mut sines) =
            (x[0].plus_scaled(sums[1], roots[k][0]), gaps[1].scaled(roots[k][1]));
        for n in 2..RADIX.div_ceil(2) {
            let [cos, sin] = roots[n * k % RADIX];
            (cosines, sines) = (cosines.plus_scaled(sums[n], cos), sines.plus_scaled(gaps[n], sin));
        }
        (y[RADIX - k], y[k]) = cosines.minus_plus_i(sines);
    }
    y
}
