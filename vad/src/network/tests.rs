//! Holds the kernels, on random weights, to the network written plainly in double precision.

use std::f64::consts::TAU;

use fearless_simd::Level;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::{CONTEXT, CONVS, Network, State, Tensors};
use crate::activity::STEP;

fn noise(random: &mut ChaCha8Rng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| random.next_u32() as i32 as f32 / 2f32.powi(31) * size).collect()
}

fn random_tensors(random: &mut ChaCha8Rng) -> Tensors {
    let sizes = [
        ("conv1.weight", 128 * 129 * 3, 0.05),
        ("conv2.weight", 64 * 128 * 3, 0.1),
        ("conv3.weight", 64 * 64 * 3, 0.2),
        ("conv4.weight", 128 * 64 * 3, 0.2),
        ("conv1.bias", 128, 0.5),
        ("conv2.bias", 64, 0.5),
        ("conv3.bias", 64, 0.5),
        ("conv4.bias", 128, 0.5),
        ("lstm_cell.weight_ih", 512 * 128, 0.2),
        ("lstm_cell.weight_hh", 512 * 128, 0.2),
        ("lstm_cell.bias_ih", 512, 0.5),
        ("lstm_cell.bias_hh", 512, 0.5),
        ("final_conv.weight", 128, 1.0),
        ("final_conv.bias", 1, 0.5),
    ];
    let mut tensors = Vec::from(sizes.map(|(name, len, size)| (name, noise(random, len, size))));
    let basis = |index: usize| {
        let (row, turn) = (index / 256, TAU * (index % 256) as f64 / 256.0);
        let wave =
            if row < 129 { (turn * row as f64).cos() } else { -(turn * (row - 129) as f64).sin() };
        (wave * (0.5 - 0.5 * turn.cos())) as f32
    };
    tensors.push(("stft_conv.weight", (0..258 * 256).map(basis).collect()));
    Tensors(tensors.into_iter().map(|(name, values)| (name.into(), values)).collect())
}

/// `matrix` has a row for each result.
fn times(matrix: &[f32], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[f32]| row.iter().zip(vector).map(|(&a, b)| f64::from(a) * b).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

fn plain_features(tensors: &Tensors, heard: &[f64]) -> Vec<f64> {
    let reflected = heard.iter().rev().skip(1).take(64);
    let padded = Vec::from_iter(heard.iter().chain(reflected).copied());
    let magnitudes = |frame: &[f64]| {
        let parts = times(tensors.get("stft_conv.weight"), frame);
        Vec::from_iter((0..129).map(|bin| parts[bin].hypot(parts[129 + bin])))
    };
    let mut frames = Vec::from_iter(padded.windows(256).step_by(128).map(magnitudes));
    for (name, stride) in CONVS {
        let padding = vec![vec![0.0; frames[0].len()]];
        let convolve = |taps: &[Vec<f64>]| {
            let inputs =
                (0..taps[0].len()).flat_map(|input| taps.iter().map(move |tap| tap[input]));
            let sums = times(tensors.get(&format!("{name}.weight")), &Vec::from_iter(inputs));
            let biased = sums.iter().zip(tensors.get(&format!("{name}.bias")));
            Vec::from_iter(biased.map(|(sum, &bias)| (sum + f64::from(bias)).max(0.0)))
        };
        let padded = [padding.clone(), frames, padding].concat();
        frames = padded.windows(3).step_by(stride).map(convolve).collect();
    }
    frames.concat()
}

fn plain_probabilities(tensors: &Tensors, samples: &[f32]) -> Vec<f64> {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let mut audio = vec![0.0; CONTEXT];
    audio.extend(samples.iter().copied().map(f64::from));
    audio.resize(CONTEXT + samples.len().next_multiple_of(STEP), 0.0);
    let mut hidden = vec![0.0; 128];
    let mut cell = vec![0.0; 128];
    let step = |heard: &[f64]| {
        let own = times(tensors.get("lstm_cell.weight_ih"), &plain_features(tensors, heard));
        let earlier = times(tensors.get("lstm_cell.weight_hh"), &hidden);
        let gate = |index: usize| {
            let bias = |name| f64::from(tensors.get(name)[index]);
            own[index] + earlier[index] + bias("lstm_cell.bias_ih") + bias("lstm_cell.bias_hh")
        };
        for unit in 0..128 {
            let added = sigmoid(gate(unit)) * gate(256 + unit).tanh();
            cell[unit] = sigmoid(gate(128 + unit)) * cell[unit] + added;
            hidden[unit] = sigmoid(gate(384 + unit)) * cell[unit].tanh();
        }
        let active = Vec::from_iter(hidden.iter().map(|value| value.max(0.0)));
        let bias = f64::from(tensors.get("final_conv.bias")[0]);
        sigmoid(times(tensors.get("final_conv.weight"), &active)[0] + bias)
    };
    audio.windows(CONTEXT + STEP).step_by(STEP).map(step).collect()
}

/// Takes `samples` in blocks of so many steps.
fn probabilities(network: &Network, samples: &[f32], steps: usize) -> Vec<f32> {
    let mut state = State::default();
    let mut probabilities = Vec::new();
    for (index, block) in samples.chunks(steps * STEP).enumerate() {
        let start = index * steps * STEP;
        let encoded = network.encode(&samples[start.saturating_sub(CONTEXT)..start], block);
        network.recur(&encoded, &mut state, &mut probabilities);
    }
    probabilities
}

fn levels() -> Vec<Level> {
    let best = Level::new();
    let mut levels = vec![Level::fallback(), best];
    #[cfg(target_arch = "x86_64")]
    levels
        .extend(best.as_avx2().map(Level::Avx2).into_iter().chain(best.as_sse2().map(Level::Sse2)));
    levels
}

#[test]
fn every_instruction_set_agrees_with_the_plain_network() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let tensors = random_tensors(&mut random);
    let networks = Vec::from_iter(levels().into_iter().map(|level| Network::new(&tensors, level)));
    for len in [0, 1, 63, STEP, 8 * STEP + 1, 16 * STEP - 1, 32 * STEP, 70 * STEP + 100] {
        let samples = noise(&mut random, len, 0.5);
        let expected = plain_probabilities(&tensors, &samples);
        for network in &networks {
            let found = probabilities(network, &samples, 1000);
            assert_eq!(found.len(), len.div_ceil(STEP));
            for (found, expected) in found.iter().zip(&expected) {
                let error = (f64::from(*found) - expected).abs();
                assert!(error < 1e-5, "{len} samples on {:?}: off by {error}", network.level);
            }
        }
    }
}

#[test]
fn blocks_of_any_length_give_the_same_bits() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let network = Network::new(&random_tensors(&mut random), Level::new());
    let samples = noise(&mut random, 100 * STEP + 7, 0.5);
    let whole = probabilities(&network, &samples, 1000);
    for steps in [1, 5, 16, 33] {
        assert_eq!(probabilities(&network, &samples, steps), whole, "{steps} steps");
    }
    for (power, step) in network.encode(&[], &samples).powers.iter().zip(samples.chunks(STEP)) {
        let expected = step.iter().map(|sample| sample * sample).sum::<f32>() / STEP as f32;
        assert!((power - expected).abs() < 1e-5 * expected);
    }
}

#[test]
fn absurd_samples_count_as_silence() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let network = Network::new(&random_tensors(&mut random), Level::new());
    let mut samples = noise(&mut random, 10 * STEP, 0.5);
    samples[600..604].fill(0.0);
    let expected = probabilities(&network, &samples, 1000);
    samples[600..604].copy_from_slice(&[f32::NAN, f32::INFINITY, -1e30, 1e-40]);
    assert_eq!(probabilities(&network, &samples, 1000), expected);
}
