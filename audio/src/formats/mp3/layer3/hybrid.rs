//! Spectra to subband samples: alias reduction and the inverse MDCT, with a granule in each lane.

use std::array::from_fn;
use std::f64::consts::PI;

use fearless_simd::prelude::*;

use super::synthesis::{SLOTS, SUBBANDS, delayed, for_each_slot};
use super::{LINES, Shape};
use crate::forks::PerProcess;
use crate::vector::lanes::{Complex, load};

/// The subbands that stay long in a mixed block.
const MIXED_SUBBANDS: usize = 2;

struct Tables {
    /// The cosine and sine of each of alias reduction's rotations.
    alias: [[f32; 2]; 8],
    /// By block type, with the signs that unfolding needs. That of short blocks is all zeros.
    long_windows: [[f32; 36]; 4],
    short_window: [f32; 12],
    /// The turns before and after the FFT inside a DCT-IV.
    long_turns: [[[f32; 2]; 9]; 2],
    short_turns: [[[f32; 2]; 3]; 2],
    ninths: [[f32; 2]; 5],
}

static TABLES: PerProcess<Tables> = PerProcess::new(|| {
    fn turn(angle: f64) -> [f32; 2] {
        [angle.cos() as f32, -angle.sin() as f32]
    }
    fn turns<const HALF: usize>() -> [[[f32; 2]; HALF]; 2] {
        [0.25, 0.0].map(|shift| from_fn(|n| turn(PI * (n as f64 + shift) / (2 * HALF) as f64)))
    }
    let sine = |at: usize, len: usize| (PI * (at as f64 + 0.5) / len as f64).sin() as f32;
    let start = |at| match at {
        ..18 => sine(at, 36),
        18..24 => 1.0,
        24..30 => sine(at - 18, 12),
        _ => 0.0,
    };
    let long = |kind: usize, at| [sine(at, 36), start(at), 0.0, start(35 - at)][kind];
    Tables {
        alias: [-0.6, -0.535, -0.33, -0.185, -0.095, -0.041, -0.0142, -0.0037]
            .map(|slope: f64| [1.0, slope].map(|side| (side / slope.hypot(1.0)) as f32)),
        long_windows: from_fn(|kind| from_fn(|at| long(kind, at) * unfolded(at, 18).1)),
        short_window: from_fn(|at| sine(at, 12) * unfolded(at, 6).1),
        long_turns: turns(),
        short_turns: turns(),
        ninths: from_fn(|n| turn(2.0 * PI * n as f64 / 9.0)),
    }
});

/// Which output of [`dct_4`] on `len` lines is the inverse MDCT's sample `at`, and with what sign.
#[inline(always)]
const fn unfolded(at: usize, len: usize) -> (usize, f32) {
    let (index, sign) = match at + len / 2 {
        shifted if shifted < len => (shifted, 1.0),
        shifted if shifted < 2 * len => (2 * len - 1 - shifted, -1.0),
        shifted => (shifted - 2 * len, -1.0),
    };
    (index, if index % 2 == 1 { -sign } else { sign })
}

#[inline(always)]
fn fft_3<S: Simd>([a, b, c]: [Complex<S>; 3]) -> [Complex<S>; 3] {
    let sum = b.plus(c);
    let (first, second) = a.plus_scaled(sum, -0.5).minus_plus_i(b.minus(c).scaled(0.866_025_4));
    [a.plus(sum), first, second]
}

#[inline(always)]
fn fft_9<S: Simd>(x: [Complex<S>; 9], ninths: &[[f32; 2]; 5]) -> [Complex<S>; 9] {
    let (a, b, c) =
        (fft_3([x[0], x[3], x[6]]), fft_3([x[1], x[4], x[7]]), fft_3([x[2], x[5], x[8]]));
    let p = fft_3([a[0], b[0], c[0]]);
    let q = fft_3([a[1], b[1].rotated(ninths[1]), c[1].rotated(ninths[2])]);
    let r = fft_3([a[2], b[2].rotated(ninths[2]), c[2].rotated(ninths[4])]);
    [p[0], q[0], r[0], p[1], q[1], r[1], p[2], q[2], r[2]]
}

/// A DCT-IV by an FFT of half its length. The odd outputs come negated.
#[inline(always)]
fn dct_4<S: Simd, const LEN: usize, const HALF: usize>(
    mut values: [S::f32s; LEN],
    [before, after]: &[[[f32; 2]; HALF]; 2],
    fft: impl Fn([Complex<S>; HALF]) -> [Complex<S>; HALF],
) -> [S::f32s; LEN] {
    let mut points = [Complex { re: values[0], im: values[0] }; HALF];
    for n in 0..HALF {
        points[n] = Complex { re: values[2 * n], im: values[LEN - 1 - 2 * n] }.rotated(before[n]);
    }
    let points = fft(points);
    for k in 0..HALF {
        let point = if k == 0 { points[0] } else { points[k].rotated(after[k]) };
        (values[2 * k], values[LEN - 1 - 2 * k]) = (point.re, point.im);
    }
    values
}

/// What differs from lane to lane. A transform that a lane doesn't use is weighted by zero, which
/// leaves its result exactly as it would be with other neighbours.
struct Weights<const L: usize> {
    alias: [[[f32; L]; 2]; 8],
    long: [[f32; L]; 36],
    short: Option<[f32; L]>,
}

impl<const L: usize> Weights<L> {
    #[inline(always)]
    fn new(tables: &Tables, window: [u8; L]) -> Self {
        let is_short = window.map(|window| window == Shape::SHORT);
        let short = is_short.map(|is_short| f32::from(u8::from(is_short)));
        let mut weights = Self {
            alias: [[[0.0; L]; 2]; 8],
            long: [[0.0; L]; 36],
            short: is_short.contains(&true).then_some(short),
        };
        for (rotation, [cos, sin]) in weights.alias.iter_mut().zip(tables.alias) {
            for lane in 0..L {
                rotation[0][lane] = if is_short[lane] { 1.0 } else { cos };
                rotation[1][lane] = if is_short[lane] { 0.0 } else { sin };
            }
        }
        for (lane, window) in window.into_iter().enumerate() {
            let values = tables.long_windows[usize::from(window & 3)];
            weights.long.iter_mut().zip(values).for_each(|(lanes, value)| lanes[lane] = value);
        }
        weights
    }
}

/// Replaces each subband's 18 lines with its 18 samples. `overlap` carries over between calls.
#[inline(always)]
pub(super) fn transform<S: Simd, const L: usize>(
    simd: S,
    shapes: &[Shape],
    subbands: &mut [[[f32; L]; SLOTS]; SUBBANDS],
    overlap: &mut [f32; LINES],
) {
    let tables = &*TABLES;
    let high = Weights::<L>::new(tables, from_fn(|lane| shapes[lane].window));
    let mixed = shapes.iter().any(|shape| shape.is_mixed).then(|| {
        Weights::new(tables, from_fn(|lane| shapes[lane].window * u8::from(!shapes[lane].is_mixed)))
    });
    let weights = |subband| mixed.as_ref().filter(|_| subband < MIXED_SUBBANDS).unwrap_or(&high);
    let zero = S::f32s::splat(simd, 0.0);
    for (subband, overlap) in overlap.as_chunks_mut::<SLOTS>().0.iter_mut().enumerate() {
        if let [below, above, ..] = &mut subbands[subband..] {
            for (line, [cos, sin]) in weights(subband + 1).alias.iter().enumerate() {
                let (low, high) = (load(simd, &below[SLOTS - 1 - line]), load(simd, &above[line]));
                let (cos, sin) = (load(simd, cos), load(simd, sin));
                low.mul_sub(cos, high * sin).store_slice(&mut below[SLOTS - 1 - line]);
                high.mul_add(cos, low * sin).store_slice(&mut above[line]);
            }
        }
        let (lines, weights) = (&mut subbands[subband], weights(subband));
        let (mut spectrum, mut samples) = ([zero; SLOTS], [zero; 2 * SLOTS]);
        for line in 0..SLOTS {
            spectrum[line] = load(simd, &lines[line]);
        }
        let folded = dct_4::<S, 18, 9>(
            spectrum,
            &tables.long_turns,
            #[inline(always)]
            |points| fft_9(points, &tables.ninths),
        );
        for_each_slot!(|slot| {
            for at in [slot, SLOTS + slot] {
                samples[at] = folded[unfolded(at, SLOTS).0] * load(simd, &weights.long[at]);
            }
        });
        if let Some(short) = &weights.short {
            for window in 0..3 {
                let mut spectrum = [zero; 6];
                for k in 0..6 {
                    spectrum[k] = load(simd, &lines[3 * k + window]) * load(simd, short);
                }
                let folded = dct_4::<S, 6, 3>(spectrum, &tables.short_turns, fft_3);
                for at in 0..12 {
                    let sample = &mut samples[6 + 6 * window + at];
                    *sample = folded[unfolded(at, 6).0].mul_add(tables.short_window[at], *sample);
                }
            }
        }
        // Odd subbands are mirrored in frequency.
        let odd_sign = if subband % 2 == 1 { -1.0 } else { 1.0 };
        for_each_slot!(|slot| {
            let overlap = delayed::<S, L>(simd, samples[SLOTS + slot], &mut overlap[slot]);
            let sum = samples[slot] + overlap;
            (if slot % 2 == 1 { sum * odd_sign } else { sum }).store_slice(&mut lines[slot]);
        });
    }
}
