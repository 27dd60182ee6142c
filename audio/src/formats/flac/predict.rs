//! Residuals to samples. Each depends on the last, so up to 16 bits the SIMD lanes take a subframe
//! each. Deeper audio needs 64-bit sums, and is done one subframe at a time.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::subframe::{MAX_ORDER, Subframe};
use crate::vector::lanes::transpose;
use crate::vector::{self, Kernel};

/// The deepest audio that is held as `i32`.
pub(super) const NARROW_BITS: u32 = 16;

pub(super) trait Sample: Copy + Default + Into<i64> {
    fn wrap(value: i64) -> Self;
    fn to_f32(self) -> f32;
    fn restore(level: Level, subframes: &mut [Subframe<Self>]);
}

impl Sample for i32 {
    #[inline(always)]
    fn wrap(value: i64) -> Self {
        value as Self
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self as f32
    }

    fn restore(level: Level, subframes: &mut [Subframe<Self>]) {
        vector::run(level, InLanes(subframes));
    }
}

impl Sample for i64 {
    #[inline(always)]
    fn wrap(value: i64) -> Self {
        value
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self as i32 as f32
    }

    fn restore(_: Level, subframes: &mut [Subframe<Self>]) {
        for subframe in subframes {
            match subframe.order {
                0 => {}
                1..=4 => restore_alone::<4>(subframe),
                5..=8 => restore_alone::<8>(subframe),
                9..=12 => restore_alone::<12>(subframe),
                _ => restore_alone::<MAX_ORDER>(subframe),
            }
        }
    }
}

/// The prediction of the sample that follows `past`.
#[inline(always)]
fn predict<T: Sample>(past: &[T], weights: &[i32], shift: u32) -> i64 {
    let terms = past.iter().rev().zip(weights).rev();
    terms.fold(0_i64, |sum, (&x, &w)| sum.wrapping_add(x.into().wrapping_mul(w.into()))) >> shift
}

fn restore_alone<const ORDER: usize>(subframe: &mut Subframe<i64>) {
    let (values, shift) = (&mut subframe.values[..subframe.len], subframe.shift);
    let weights = &subframe.weights[..ORDER];
    for at in subframe.order..ORDER.min(values.len()) {
        values[at] = values[at].wrapping_add(predict(&values[..at], weights, shift));
    }
    for at in ORDER..values.len() {
        values[at] = values[at].wrapping_add(predict(&values[at - ORDER..at], weights, shift));
    }
}

struct InLanes<'a>(&'a mut [Subframe<i32>]);

impl Kernel for InLanes<'_> {
    #[inline(always)]
    fn run<S: Simd, const L: usize>(self, simd: S) {
        for group in self.0.chunks_mut(L) {
            match group.iter().map(|subframe| subframe.order).max().unwrap_or(0) {
                0 => {}
                1..=8 => restore_together::<S, L, 8>(simd, group),
                9..=12 => restore_together::<S, L, 12>(simd, group),
                _ => restore_together::<S, L, MAX_ORDER>(simd, group),
            }
        }
    }
}

/// Sums may wrap, and yet the result is exact: the residual is added before the shift, and a sample
/// of 17 bits, shifted by at most 15, fits in 32.
#[inline(always)]
fn restore_together<S: Simd, const L: usize, const ORDER: usize>(
    simd: S,
    group: &mut [Subframe<i32>],
) {
    let len = group.iter().map(|subframe| subframe.len).max().unwrap_or(0);
    let zero = S::i32s::splat(simd, 0);
    let (mut weights, mut shift) = ([zero; ORDER], zero);
    for (lane, subframe) in group.iter_mut().enumerate() {
        subframe.reserve(len);
        // The first samples become residuals too, so that every lane can start from silence.
        for at in (0..subframe.order).rev() {
            let predicted = predict(&subframe.values[..at], &subframe.weights, subframe.shift);
            subframe.values[at] = subframe.values[at].wrapping_sub(predicted as i32);
        }
        weights.iter_mut().zip(subframe.weights).for_each(|(lanes, weight)| lanes[lane] = weight);
        shift[lane] = subframe.shift as i32;
    }
    let blocks = len.div_ceil(L);
    let mut rows = group.iter_mut().map(|row| &mut row.values.as_chunks_mut::<L>().0[..blocks]);
    let rows: [_; L] = std::array::from_fn(|_| rows.next().unwrap_or_default());
    // The latest first.
    let mut past = [zero; ORDER];
    for block in 0..blocks {
        let mut square = [zero.bitcast(); L];
        for lane in 0..L {
            if let Some(values) = rows[lane].get(block) {
                square[lane] = S::i32s::from_slice(simd, values).bitcast();
            }
        }
        square = transpose::<S, L>(square);
        let mut samples = [zero; L];
        for at in 0..L {
            let mut sum = square[at].bitcast::<S::i32s>() << shift;
            for age in (0..ORDER).rev() {
                sum += weights[age] * if age < at { samples[at - 1 - age] } else { past[age - at] };
            }
            samples[at] = sum >> shift;
            square[at] = samples[at].bitcast();
        }
        for age in (0..ORDER).rev() {
            past[age] = if age < L { samples[L - 1 - age] } else { past[age - L] };
        }
        square = transpose::<S, L>(square);
        for lane in 0..L {
            if let Some(values) = rows[lane].get_mut(block) {
                square[lane].bitcast::<S::i32s>().store_slice(values);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn every_instruction_set_restores_the_loudest_samples() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut signed = |bits: u32| random.next_u32() as i32 >> (32 - bits);
        let (mut subframes, mut expected) = (Vec::new(), Vec::new());
        for order in 0..=MAX_ORDER {
            let samples: Vec<i32> = (0..100 - order).map(|_| signed(NARROW_BITS + 1)).collect();
            let weights = std::array::from_fn(|age| if age < order { signed(15) } else { 0 });
            let (mut values, len, shift) = (samples.clone(), samples.len(), 15 - order as u32 % 4);
            for at in order..len {
                values[at] -= predict(&samples[..at], &weights, shift) as i32;
            }
            subframes.push(Subframe { values, len, order, weights, shift, wasted: 0 });
            expected.push(samples);
        }
        for level in vector::levels() {
            let mut restored = subframes.clone();
            i32::restore(level, &mut restored);
            for (subframe, expected) in restored.iter().zip(&expected) {
                assert_eq!(subframe.values[..subframe.len], expected[..], "{level:?}");
            }
        }
    }
}
