//! Silero's network: a spectrum, four convolutions and an LSTM, on the processor's vectors.
//!
//! Up to the LSTM, steps don't depend on each other, so each has a lane of its own, and `2 * L`
//! are encoded at once. `L` is the instruction set's lane count, and `R` the rows of a tile that
//! fits its registers. Functions are `inline(always)` because code gets an instruction set only by
//! being inlined into the function that dispatched.

mod conv;
mod lstm;
mod spectrum;
mod tensors;
#[cfg(test)]
mod tests;
mod vector;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use self::conv::Conv;
pub(crate) use self::lstm::State;
use self::lstm::{GATES, Lstm};
pub(crate) use self::spectrum::CONTEXT;
use self::spectrum::{BINS, FRAMES, Scratch, Spectrum};
pub(crate) use self::tensors::Tensors;
use self::vector::Aligned;
use crate::activity::STEP;

/// The convolutions' names and strides.
const CONVS: [(&str, usize); 4] = [("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1)];

pub(crate) struct Network {
    level: Level,
    spectrum: Spectrum,
    convs: [Conv; 4],
    lstm: Lstm,
}

/// Some steps, ready for the LSTM.
pub(crate) struct Encoded {
    gates: Aligned,
    pub(crate) powers: Vec<f32>,
}

const fn tile_rows(lanes: usize) -> usize {
    if lanes == 16 { 8 } else { 4 }
}

fn lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

impl Network {
    /// Lays the weights out for one instruction set.
    pub(crate) fn new(tensors: &Tensors, level: Level) -> Self {
        let lanes = dispatch!(level, simd => lanes(simd));
        Self {
            level,
            spectrum: Spectrum::new(tensors.get("stft_conv.weight")),
            convs: CONVS.map(|(name, stride)| Conv::new(tensors, name, stride, tile_rows(lanes))),
            lstm: Lstm::new(tensors, lanes),
        }
    }

    /// `before` is the [`CONTEXT`] samples before `samples`, or none at a recording's start.
    pub(crate) fn encode(&self, before: &[f32], samples: &[f32]) -> Encoded {
        #[inline(always)]
        fn run<S: Simd>(simd: S, network: &Network, before: &[f32], samples: &[f32]) -> Encoded {
            if const { S::f32s::LEN == 16 } {
                network.encode_on::<S, 16, { tile_rows(16) }>(simd, before, samples)
            } else if const { S::f32s::LEN == 8 } {
                network.encode_on::<S, 8, { tile_rows(8) }>(simd, before, samples)
            } else {
                network.encode_on::<S, 4, { tile_rows(4) }>(simd, before, samples)
            }
        }
        dispatch!(self.level, simd => run(simd, self, before, samples))
    }

    /// Takes `state` through the steps, and adds the probability of each.
    pub(crate) fn recur(&self, steps: &Encoded, state: &mut State, probabilities: &mut Vec<f32>) {
        #[inline(always)]
        fn run<S: Simd>(
            simd: S,
            lstm: &Lstm,
            gates: &[f32],
            state: &mut State,
            out: &mut Vec<f32>,
        ) {
            if const { S::f32s::LEN == 16 } {
                lstm.recur::<S, 16>(simd, gates, state, out);
            } else if const { S::f32s::LEN == 8 } {
                lstm.recur::<S, 8>(simd, gates, state, out);
            } else {
                lstm.recur::<S, 4>(simd, gates, state, out);
            }
        }
        let gates = &steps.gates[..steps.powers.len() * GATES];
        dispatch!(self.level, simd => run(simd, &self.lstm, gates, state, probabilities));
    }

    #[inline(always)]
    fn encode_on<S: Simd, const L: usize, const R: usize>(
        &self,
        simd: S,
        before: &[f32],
        samples: &[f32],
    ) -> Encoded {
        let steps = samples.len().div_ceil(STEP);
        let mut gates = Aligned::zeros(steps.next_multiple_of(2 * L) * GATES);
        let mut powers = Vec::with_capacity(steps + 2 * L);
        let mut scratch = Scratch::new(L);
        let mut front = Aligned::zeros(FRAMES * BINS * 2 * L);
        let mut back = Aligned::zeros(FRAMES * BINS * 2 * L);
        let (front, back) = (front.pairs_mut::<L>(), back.pairs_mut::<L>());
        let mut edge = Vec::new();
        for (index, gates) in gates.pairs_mut::<L>().chunks_exact_mut(GATES).enumerate() {
            for side in 0..2 {
                let start = (2 * index + side) * L * STEP;
                let audio = with_context(before, samples, start, L * STEP, &mut edge);
                let power = self.spectrum.apply(simd, audio, &mut scratch, front, side);
                powers.extend_from_slice(power.as_slice());
            }
            let mut len = front.len();
            for [first, second] in self.convs.as_chunks().0 {
                let between = first.apply::<S, L, R>(simd, &front[..len], back);
                len = second.apply::<S, L, R>(simd, between, front).len();
            }
            self.lstm.project::<S, L, R>(simd, &front[..len], gates);
        }
        powers.truncate(steps);
        Encoded { gates, powers }
    }
}

/// `len` of `samples` from `start`, after their context. At either end, `edge` fills up with zeros.
fn with_context<'a>(
    before: &[f32],
    samples: &'a [f32],
    start: usize,
    len: usize,
    edge: &'a mut Vec<f32>,
) -> &'a [f32] {
    if let Some(inside) = start.checked_sub(CONTEXT).and_then(|at| samples.get(at..start + len)) {
        return inside;
    }
    edge.clear();
    if start == 0 {
        edge.resize(CONTEXT - before.len(), 0.0);
        edge.extend(before);
    }
    let end = samples.len().min(start + len);
    edge.extend(&samples[start.saturating_sub(CONTEXT).min(end)..end]);
    edge.resize(CONTEXT + len, 0.0);
    edge
}
