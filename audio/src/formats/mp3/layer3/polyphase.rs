//! Subband samples to sound: the polyphase filter bank, with a granule in each lane.

use std::array::from_fn;
use std::f64::consts::PI;

use fearless_simd::prelude::*;

use super::synthesis::{SLOTS, SUBBANDS, delayed, for_each_slot};
use super::tables::PROTOTYPE;
use crate::forks::PerProcess;
use crate::vector::lanes::load;

const TAPS: usize = 16;
/// Outputs `j` and `32 - j` of a slot weigh the same inputs, so they are worked out together.
const PAIRS: usize = SUBBANDS / 2 + 1;
/// The slots whose sums are kept in registers at once, two for each.
const BLOCK: usize = 6;

/// The last slots of the previous granule, for the even and the odd taps of each pair.
pub(super) type History = [[[f32; TAPS - 1]; 2]; PAIRS];

struct Tables {
    /// From `len / 2` on, what a DCT of length `len` scales its differences by.
    secants: [f32; SUBBANDS],
    /// By pair and tap, with the signs of the DCT's symmetries.
    window: [[[f32; 2]; TAPS]; PAIRS],
}

static TABLES: PerProcess<Tables> = PerProcess::new(|| {
    let secant = |index: usize| {
        let half = 1 << index.max(1).ilog2();
        (0.5 / (PI * ((index % half) as f64 + 0.5) / (2 * half) as f64).cos()) as f32
    };
    let weight = |output: usize, tap: usize| {
        let at = output + SUBBANDS * tap;
        let symmetry = if tap % 2 == 1 { -1 } else { (16 - output as i32).signum() };
        (PROTOTYPE[at.min(512 - at)] * [1, -1][at / 64 % 2] * symmetry) as f32 / 65_536.0
    };
    Tables {
        secants: from_fn(secant),
        window: from_fn(|j| from_fn(|tap| [weight(j, tap), weight(SUBBANDS - j, tap)])),
    }
});

/// Lee's DCT-II, from two of half the length.
macro_rules! dct {
    ($name:ident, $len:literal, $half:ident) => {
        #[inline(always)]
        fn $name<S: Simd>(mut x: [S::f32s; $len], secants: &[f32; SUBBANDS]) -> [S::f32s; $len] {
            const HALF: usize = $len / 2;
            let (mut sums, mut differences) = ([x[0]; HALF], [x[0]; HALF]);
            for n in 0..HALF {
                sums[n] = x[n] + x[$len - 1 - n];
                differences[n] = (x[n] - x[$len - 1 - n]) * secants[HALF + n];
            }
            let (even, odd) = ($half::<S>(sums, secants), $half::<S>(differences, secants));
            for k in 0..HALF {
                x[2 * k] = even[k];
                x[2 * k + 1] = if k + 1 < HALF { odd[k] + odd[k + 1] } else { odd[k] };
            }
            x
        }
    };
}

#[inline(always)]
fn dct_1<S: Simd>(x: [S::f32s; 1], _: &[f32; SUBBANDS]) -> [S::f32s; 1] {
    x
}
dct!(dct_2, 2, dct_1);
dct!(dct_4, 4, dct_2);
dct!(dct_8, 8, dct_4);
dct!(dct_16, 16, dct_8);
dct!(dct_32, 32, dct_16);

/// Writes each granule's samples to `out`, by slot. `subbands` is used up.
#[inline(always)]
pub(super) fn synthesise<S: Simd, const L: usize>(
    simd: S,
    subbands: &mut [[[f32; L]; SLOTS]; SUBBANDS],
    history: &mut History,
    out: &mut [[[f32; L]; SUBBANDS]; SLOTS],
) {
    let (tables, zero) = (&*TABLES, S::f32s::splat(simd, 0.0));
    for slot in 0..SLOTS {
        let mut values = [zero; SUBBANDS];
        for (value, subband) in values.iter_mut().zip(&*subbands) {
            *value = load(simd, &subband[slot]);
        }
        let values = dct_32::<S>(values, &tables.secants);
        for (value, subband) in values.iter().zip(&mut *subbands) {
            value.store_slice(&mut subband[slot]);
        }
    }
    let mut inputs = [[zero; TAPS - 1 + SLOTS]; 2];
    for (j, (window, history)) in tables.window.iter().zip(history).enumerate() {
        // Row 32 would be zeros, and has weights of zero.
        for (parity, row) in [(16 + j) % SUBBANDS, 16 - j].into_iter().enumerate() {
            for_each_slot!(|slot| {
                let value = load(simd, &subbands[row][slot]);
                inputs[parity][TAPS - 1 + slot] = value;
                if let Some(past) = slot.checked_sub(SLOTS - (TAPS - 1)) {
                    inputs[parity][past] = delayed::<S, L>(simd, value, &mut history[parity][past]);
                }
            });
        }
        for (block, out) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            let mut sums = [[zero; 2]; BLOCK];
            for (step, taps) in window.as_chunks::<2>().0.iter().enumerate() {
                for (parity, &[first, second]) in taps.iter().enumerate() {
                    let oldest = BLOCK * block + TAPS - 1 - (2 * step + parity);
                    for (sums, input) in sums.iter_mut().zip(&inputs[parity][oldest..][..BLOCK]) {
                        *sums = [input.mul_add(first, sums[0]), input.mul_add(second, sums[1])];
                    }
                }
            }
            for (out, [first, second]) in out.iter_mut().zip(sums) {
                // There is no output 32, and output 0 overwrites it.
                second.store_slice(&mut out[(SUBBANDS - j) % SUBBANDS]);
                first.store_slice(&mut out[j]);
            }
        }
    }
}
