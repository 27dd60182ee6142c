//! A convolution of kernel 3 over each step's frames, and its ReLU, with a step in each lane.

use fearless_simd::prelude::*;

use super::tensors::Tensors;
use super::vector::{Aligned, Pair, add_products, load};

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
                let floor = if tap + 1 == taps.end { 0.0 } else { f32::NEG_INFINITY };
                for (group, tile) in output.as_chunks_mut::<R>().0.iter_mut().enumerate() {
                    let mut sums = [[S::f32s::splat(simd, 0.0); 2]; R];
                    for row in 0..R {
                        sums[row] = if tap == taps.start {
                            [S::f32s::splat(simd, self.bias[group * R + row]); 2]
                        } else {
                            [load(simd, &tile[row][0]), load(simd, &tile[row][1])]
                        };
                    }
                    let weights = &weights[(tap * groups + group) * self.inputs..][..self.inputs];
                    let sums = add_products(simd, sums, weights.iter(), heard);
                    for row in 0..R {
                        sums[row][0].max(floor).store_slice(&mut tile[row][0]);
                        sums[row][1].max(floor).store_slice(&mut tile[row][1]);
                    }
                }
            }
        }
        output
    }
}
