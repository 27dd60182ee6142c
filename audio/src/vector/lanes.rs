//! Arithmetic on vectors in which each lane belongs to a different frame.

use fearless_simd::prelude::*;

/// A complex number in each lane: the real parts, then the imaginary parts.
pub(crate) type Point<const L: usize> = [[f32; L]; 2];

#[inline(always)]
pub(crate) fn load<S: Simd, const L: usize>(simd: S, lanes: &[f32; L]) -> S::f32s {
    S::f32s::from_slice(simd, lanes)
}

/// Starts loading `values` into the cache, where the instruction set has a way to.
#[inline(always)]
pub(crate) fn prefetch<S: Simd>(simd: S, values: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = simd.level().as_sse2() {
        fearless_simd::kernel!(
            #[inline(always)]
            fn prefetch_lines(_sse2: Sse2, values: &[f32]) {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                for line in values.chunks(16) {
                    _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
                }
            }
        );
        prefetch_lines(sse2, values);
    }
    _ = (simd, values);
}

/// A complex number in each lane, in registers.
#[derive(Clone, Copy)]
pub(crate) struct Complex<S: Simd> {
    pub(crate) re: S::f32s,
    pub(crate) im: S::f32s,
}

impl<S: Simd> Complex<S> {
    #[inline(always)]
    pub(crate) fn load<const L: usize>(simd: S, [re, im]: &Point<L>) -> Self {
        Self { re: load(simd, re), im: load(simd, im) }
    }

    #[inline(always)]
    pub(crate) fn store<const L: usize>(self, [re, im]: &mut Point<L>) {
        self.re.store_slice(re);
        self.im.store_slice(im);
    }

    #[inline(always)]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }

    #[inline(always)]
    pub(crate) fn minus(self, other: Self) -> Self {
        Self { re: self.re - other.re, im: self.im - other.im }
    }

    /// `self - i·other` and `self + i·other`.
    #[inline(always)]
    pub(crate) fn minus_plus_i(self, other: Self) -> (Self, Self) {
        (
            Self { re: self.re + other.im, im: self.im - other.re },
            Self { re: self.re - other.im, im: self.im + other.re },
        )
    }

    #[inline(always)]
    pub(crate) fn scaled(self, factor: f32) -> Self {
        Self { re: self.re * factor, im: self.im * factor }
    }

    /// `self + factor·other`.
    #[inline(always)]
    pub(crate) fn plus_scaled(self, other: Self, factor: f32) -> Self {
        Self { re: other.re.mul_add(factor, self.re), im: other.im.mul_add(factor, self.im) }
    }

    /// The product with one complex number in all lanes.
    #[inline(always)]
    pub(crate) fn rotated(self, [re, im]: [f32; 2]) -> Self {
        Self { re: self.re.mul_sub(re, self.im * im), im: self.re.mul_add(im, self.im * re) }
    }

    #[inline(always)]
    pub(crate) fn power(self) -> S::f32s {
        self.re.mul_add(self.re, self.im * self.im)
    }
}

/// `L` samples of each lane from `start`, as one vector for each sample.
#[inline(always)]
pub(crate) fn load_transposed<S: Simd, const L: usize>(
    simd: S,
    lanes: &[&[f32]; L],
    start: usize,
) -> [S::f32s; L] {
    let mut rows = [S::f32s::splat(simd, 0.0); L];
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2().filter(|_| L == 8) {
        let mut sources = [&[0.0; 8]; 8];
        for (source, lane) in sources.iter_mut().zip(lanes) {
            *source = &lane[start..start + 8].as_chunks().0[0];
        }
        for (row, column) in rows.iter_mut().zip(&super::avx2::load_transposed(avx2, sources)) {
            *row = S::f32s::from_slice(simd, column.as_slice());
        }
        return rows;
    }
    for (row, lane) in rows.iter_mut().zip(lanes) {
        *row = S::f32s::from_slice(simd, &lane[start..start + L]);
    }
    transpose::<S, L>(rows)
}

/// Writes each lane's first `count` values `stride` further into `out`, for as far as it goes.
#[inline(always)]
pub(crate) fn store_transposed<S: Simd, const L: usize>(
    values: [S::f32s; L],
    count: usize,
    out: &mut [f32],
    stride: usize,
) {
    for (row, values) in out.chunks_mut(stride).zip(&transpose::<S, L>(values)) {
        if count == L {
            values.store_slice(&mut row[..L]);
        } else {
            row[..count].copy_from_slice(&values.as_slice()[..count]);
        }
    }
}

/// Transposes a square of values, by `log2(L)` perfect shuffles.
#[inline(always)]
pub(crate) fn transpose<S: Simd, const L: usize>(rows: [S::f32s; L]) -> [S::f32s; L] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = rows[0].token().level().as_avx2().filter(|_| L == 8) {
        let (mut out, mut square) = (rows, [fearless_simd::f32x8::splat(avx2, 0.0); 8]);
        for (slot, row) in square.iter_mut().zip(&rows) {
            *slot = fearless_simd::f32x8::from_slice(avx2, row.as_slice());
        }
        for (row, column) in out.iter_mut().zip(&super::avx2::transpose(avx2, square)) {
            *row = S::f32s::from_slice(row.token(), column.as_slice());
        }
        return out;
    }
    // Spelt out, because the compiler would keep a loop, and with it the rows in memory.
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

/// The natural log of positive, normal numbers, to within two units in the last place.
#[inline(always)]
pub(crate) fn ln<S: Simd>(x: S::f32s) -> S::f32s {
    // x = m·2^e with m in [√½, √2), so that s stays below 0.172 and the series is short.
    let bits: S::i32s = x.bitcast();
    let exponent = (bits - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa: S::f32s = (bits - (exponent << 23)).bitcast();
    // ln m = 2·atanh s = 2(s + s³/3 + s⁵/5 + …)
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let s2 = s * s;
    let series = s2.mul_add(2.0 / 7.0, 2.0 / 5.0).mul_add(s2, 2.0 / 3.0).mul_add(s2, 2.0);
    exponent.to_float::<S::f32s>().mul_add(std::f32::consts::LN_2, s * series)
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    fn ln_of<S: Simd>(simd: S, x: f32) -> f32 {
        ln::<S>(S::f32s::splat(simd, x))[0]
    }

    #[test]
    fn the_log_is_accurate_over_the_whole_range() {
        for bits in (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(9973) {
            let x = f32::from_bits(bits);
            let exact = f64::from(x).ln();
            let error = (f64::from(dispatch!(Level::new(), simd => ln_of(simd, x))) - exact).abs();
            assert!(
                error <= 2.0 * f64::from(f32::EPSILON) * exact.abs(),
                "ln({x}) is off by {error}"
            );
        }
    }
}
