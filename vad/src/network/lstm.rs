//! The LSTM and the probability that is read from it, with a unit in each lane.
//!
//! Gates are stored by group of `L` units: the four gates of one group, and then the next group's.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;

use super::tensors::Tensors;
use super::vector::{Aligned, Pair, load, products};

pub(super) const UNITS: usize = 128;
/// The input, forget, cell and output gates of all the units.
pub(super) const GATES: usize = 4 * UNITS;

/// What the LSTM remembers of a recording so far.
pub(crate) struct State {
    hidden: [f32; UNITS],
    cell: [f32; UNITS],
}

impl Default for State {
    fn default() -> Self {
        Self { hidden: [0.0; UNITS], cell: [0.0; UNITS] }
    }
}

pub(super) struct Lstm {
    /// By pair of vectors of gates, and then by input.
    input_weights: Aligned,
    /// By group of units, and then by input.
    hidden_weights: Aligned,
    bias: Aligned,
    output_weights: Aligned,
    output_bias: f32,
}

impl Lstm {
    pub(super) fn new(tensors: &Tensors, lanes: usize) -> Self {
        let stored_gate =
            |gate: usize| gate / lanes % 4 * UNITS + gate / (4 * lanes) * lanes + gate % lanes;
        let in_panels = |name: &str, width: usize| {
            let stored = tensors.get(name);
            Aligned::from_fn(GATES * UNITS, |index| {
                let gate = index / (UNITS * width) * width + index % width;
                stored[stored_gate(gate) * UNITS + index / width % UNITS]
            })
        };
        let biases = ["lstm_cell.bias_ih", "lstm_cell.bias_hh"].map(|name| tensors.get(name));
        let bias = |gate: usize| biases.iter().map(|bias| bias[stored_gate(gate)]).sum();
        let output_weights = tensors.get("final_conv.weight");
        Self {
            input_weights: in_panels("lstm_cell.weight_ih", 2 * lanes),
            hidden_weights: in_panels("lstm_cell.weight_hh", 4 * lanes),
            bias: Aligned::from_fn(GATES, bias),
            output_weights: Aligned::from_fn(UNITS, |unit| output_weights[unit]),
            output_bias: tensors.get("final_conv.bias")[0],
        }
    }

    /// Writes what `features`, with a step in each lane, add to the gates, step after step.
    #[inline(always)]
    pub(super) fn project<S: Simd, const L: usize, const R: usize>(
        &self,
        simd: S,
        features: &[Pair<L>],
        gates: &mut [Pair<L>],
    ) {
        let panels = self.input_weights.pairs::<L>().chunks_exact(UNITS);
        for (panel, (weights, [left, right])) in panels.zip(self.bias.pairs::<L>()).enumerate() {
            let bias = [load(simd, left), load(simd, right)];
            for group in 0..2 * L / R {
                let steps = features.iter().map(|pair| &pair.as_flattened().as_chunks().0[group]);
                let sums = products::<S, L, R>(simd, steps, weights);
                for (row, sums) in sums.iter().enumerate() {
                    let slot = &mut gates[(group * R + row) * (GATES / 2 / L) + panel];
                    (sums[0] + bias[0]).store_slice(&mut slot[0]);
                    (sums[1] + bias[1]).store_slice(&mut slot[1]);
                }
            }
        }
    }

    /// Takes `state` through the steps whose `gates` were projected.
    #[inline(always)]
    pub(super) fn recur<S: Simd, const L: usize>(
        &self,
        simd: S,
        gates: &[f32],
        state: &mut State,
        probabilities: &mut Vec<f32>,
    ) {
        let weights = self.hidden_weights.as_chunks::<L>().0.as_chunks::<4>().0;
        let zero = S::f32s::splat(simd, 0.0);
        for (step, gates) in gates.as_chunks::<GATES>().0.iter().enumerate() {
            let gates = gates.as_chunks::<L>().0.as_chunks::<4>().0;
            let before = state.hidden;
            for turn in 0..UNITS / L {
                // Reading the weights is what takes the time. Every other step goes backwards, and
                // so starts with those that the first-level cache still has.
                let group = if step % 2 == 0 { turn } else { UNITS / L - 1 - turn };
                // Two sums for each gate, so that no addition waits for the one before it.
                let mut even = [zero; 4];
                let mut odd = [zero; 4];
                let weights = weights[group * UNITS..][..UNITS].as_chunks::<2>().0;
                for (weights, hidden) in weights.iter().zip(before.as_chunks::<2>().0) {
                    for gate in 0..4 {
                        even[gate] = load(simd, &weights[0][gate]).mul_add(hidden[0], even[gate]);
                        odd[gate] = load(simd, &weights[1][gate]).mul_add(hidden[1], odd[gate]);
                    }
                }
                for gate in 0..4 {
                    even[gate] += odd[gate] + load(simd, &gates[group][gate]);
                }
                let [input, forget, candidate, output] = even;
                let slot = &mut state.cell.as_chunks_mut::<L>().0[group];
                let added = sigmoid(simd, input) * tanh(simd, candidate);
                let cell = sigmoid(simd, forget).mul_add(load(simd, slot), added);
                cell.store_slice(slot);
                let hidden = sigmoid(simd, output) * tanh(simd, cell);
                hidden.store_slice(&mut state.hidden.as_chunks_mut::<L>().0[group]);
            }
            let mut sum = zero;
            let output_weights = self.output_weights.as_chunks::<L>().0;
            for (hidden, weights) in state.hidden.as_chunks::<L>().0.iter().zip(output_weights) {
                sum = load(simd, hidden).max(0.0).mul_add(load(simd, weights), sum);
            }
            probabilities.push(1.0 / (1.0 + (-sum.reduce_sum() - self.output_bias).exp()));
        }
    }
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    S::f32s::splat(simd, 1.0) / (exp(simd, -x) + 1.0)
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let power = exp(simd, x + x);
    (power - 1.0) / (power + 1.0)
}

/// It stops at ±25, where the gates are saturated, so that no product of them is subnormal.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let x = x.max(-25.0).min(25.0);
    let power = (x * LOG2_E).round_ties_even();
    let rest = power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], x));
    let mut series = S::f32s::splat(simd, 1.0 / 5040.0);
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, term);
    }
    let bits = (power.to_int::<S::i32s>() + 127) << 23;
    series * bits.bitcast::<S::f32s>()
}
