use tch::{Device, Kind};

use super::*;
use crate::layers::attention::{plain_full, plain_memory};

/// Runs `case` on every instruction set that this processor has. It gives our result and libtorch's.
fn compare(case: impl Fn(Level, &mut dyn FnMut(i64) -> i64) -> (Tensor, Tensor)) {
    let mut levels = vec![Level::new(), Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(Level::new().as_avx2().map(Level::Avx2));
    let mut state = 1u64;
    let mut up_to = |most: i64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        1 + (state >> 33) as i64 % most
    };
    for level in levels.into_iter().cycle().take(60) {
        let (actual, expected) = case(level, &mut up_to);
        let error = (&actual - &expected).abs().max() / expected.abs().max();
        assert!(error.double_value(&[]) < 5e-5, "{level:?}, {:?}: off by {error}", actual.size());
    }
}

/// Spread evenly over ±`size`, and the same each time.
fn numbers(shape: &[i64], size: f64) -> Tensor {
    let count = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    (((count + size).sin() * 43758.5453).frac() * size).to_kind(Kind::Float).view(shape)
}

#[test]
fn linear_layers_match_libtorch() {
    compare(|level, up_to| {
        let (rows, inputs, outputs, gelu) = (up_to(120), up_to(90), 64 * up_to(14), up_to(2) == 1);
        let (input, weight, bias) = (
            numbers(&[rows, inputs], 3.0),
            numbers(&[outputs, inputs], 0.5),
            numbers(&[outputs], 1.0),
        );
        let expected = input.linear(&weight, Some(&bias));
        (
            linear(level, &input, [&pack(&weight), &bias], gelu),
            if gelu { expected.gelu("none") } else { expected },
        )
    });
}

#[test]
fn full_attention_matches_libtorch() {
    compare(|level, up_to| {
        let (length, heads) = (up_to(150), up_to(3));
        let projected = numbers(&[up_to(2) * length, 3 * heads * up_to(70)], 3.0);
        (attention::full(level, &projected, length, heads), plain_full(&projected, length, heads))
    });
}

#[test]
fn attention_over_memory_matches_libtorch() {
    compare(|level, up_to| {
        let (rows, width) = (up_to(4), 64 * up_to(3));
        let (queries, memory) =
            (numbers(&[up_to(20), rows, width], 0.5), numbers(&[rows, up_to(200), width], 2.0));
        let is_live = Tensor::arange(rows, (Kind::Int64, Device::Cpu)).ne(1);
        let expected = plain_memory(&queries, &memory) * is_live.unsqueeze(1);
        (attention::over_memory(level, &queries, &memory, &is_live), expected)
    });
}
