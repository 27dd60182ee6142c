//! Transposes for AVX2, where a perfect shuffle takes two instructions, one of them slow.
//!
//! These move values across a vector's halves once, or leave that to the loads.

use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx2, f32x4, f32x8, kernel};

pub(super) type Square = [f32x8<Avx2>; 8];

kernel!(
    #[inline(always)]
    pub(super) fn load_transposed(avx2: Avx2, rows: [&[f32; 8]; 8]) -> Square {
        let mut halves = [f32x8::splat(avx2, 0.0); 8];
        for (n, halves) in halves.iter_mut().enumerate() {
            let columns = n / 4 * 4..n / 4 * 4 + 4;
            let low = f32x4::from_slice(avx2, &rows[n % 4][columns.clone()]);
            *halves = low.combine(f32x4::from_slice(avx2, &rows[n % 4 + 4][columns]));
        }
        transpose_quarters(avx2, halves)
    }
);

kernel!(
    #[inline(always)]
    pub(super) fn transpose(avx2: Avx2, rows: Square) -> Square {
        let mut halves = rows;
        for n in 0..4 {
            let (top, bottom) = (rows[n].into(), rows[n + 4].into());
            halves[n] = _mm256_permute2f128_ps::<0x20>(top, bottom).simd_into(avx2);
            halves[n + 4] = _mm256_permute2f128_ps::<0x31>(top, bottom).simd_into(avx2);
        }
        transpose_quarters(avx2, halves)
    }
);

kernel!(
    /// Transposes each quarter of the square where it is.
    #[inline(always)]
    fn transpose_quarters(avx2: Avx2, rows: Square) -> Square {
        let mut out = rows;
        for n in [0, 4] {
            let (a, b, c, d) =
                (rows[n].into(), rows[n + 1].into(), rows[n + 2].into(), rows[n + 3].into());
            let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            out[n] = _mm256_shuffle_ps::<0x44>(ab, cd).simd_into(avx2);
            out[n + 1] = _mm256_shuffle_ps::<0xEE>(ab, cd).simd_into(avx2);
            let (ab, cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            out[n + 2] = _mm256_shuffle_ps::<0x44>(ab, cd).simd_into(avx2);
            out[n + 3] = _mm256_shuffle_ps::<0xEE>(ab, cd).simd_into(avx2);
        }
        out
    }
);
