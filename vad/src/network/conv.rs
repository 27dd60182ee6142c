//! A convolution of kernel 3 over each step's frames, and its ReLU, with a step in each lane.

use fearless_simd::prelude::*;

use super::tensors::Tensors;
use super::vector::{Aligned, Pair, load, products};

const TAPS: usize = 3;

pub(super) struct Conv {
    /// By tap, then group of outputs, then input, then output in its group.
    weights: Aligned,
    bias: Vec<f32>,
    inputs: usize,
    stride: usize,
}

impl Conv {
    /// A tile takes `rows` outputs at once.
    pub(super) fn new(tensors: &Tensors, name: &str, stride: usize, rows: usize) -> Self {
        let stored = tensors.get(&format!("{name}.weight"));
        let bias = tensors.get(&format!("{name}.bias")).to_vec();
        let per_tap = stored.len() / TAPS;
        let inputs = per_tap / bias.len();
        let weights = Aligned::from_fn(stored.len(), |index| {
            let (tap, index) = (index / per_tap, index % per_tap);
            let output = index / (inputs * rows) * rows + index % rows;
            let input = index / rows % inputs;
            stored[(output * inputs + input) * TAPS + tap]
        });
        Self { weights, bias, inputs, stride }
    }

    /// Both sides hold one frame after another. Returns the part of `output` that it filled.
    #[inline(always)]
    pub(super) fn apply<'a, S: Simd, const L: usize, const R: usize>(
        &self,
        simd: S,
        input: &[Pair<L>],
        output: &'a mut [Pair<L>],
    ) -> &'a [Pair<L>] {
        let frames = input.len() / self.inputs;
        let output = &mut output[..frames.div_ceil(self.stride) * self.bias.len()];
        let weights = self.weights.as_chunks::<R>().0;
        let groups = self.bias.len() / R;
        for (frame, output) in output.chunks_exact_mut(self.bias.len()).enumerate() {
            // Taps that would fall on the padding are left out.
            let centre = frame * self.stride;
            let taps = usize::from(centre == 0)..TAPS.min(frames + 1 - centre);
            // A tap at a time, so that its frame stays in the first-level cache.
            for tap in taps.clone() {
                let heard = &input[(centre + tap - 1) * self.inputs..][..self.inputs];
                for (group, tile) in output.as_chunks_mut::<R>().0.iter_mut().enumerate() {
                    let weights = &weights[(tap * groups + group) * self.inputs..][..self.inputs];
                    let sums = products::<S, L, R>(simd, weights.iter(), heard);
                    for row in 0..R {
                        for side in 0..2 {
                            let mut sum = sums[row][side];
                            if tap > taps.start {
                                sum += load(simd, &tile[row][side]);
                            }
                            // The bias comes last, or quiet audio would be lost in its rounding.
                            if tap + 1 == taps.end {
                                sum = (sum + self.bias[group * R + row]).max(0.0);
                            }
                            sum.store_slice(&mut tile[row][side]);
                        }
                    }
                }
            }
        }
        output
    }
}
