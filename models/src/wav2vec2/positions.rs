//! The wide convolution in groups that tells frames where they are.
//!
//! It is one matrix product for each group. A row of that product gives a block of frames and not
//! one, so that the rows, which overlap, take a fraction of the memory to write out.

use tch::Tensor;

use super::config::Config;
use crate::backend::{Backend, Frozen};
use crate::layers::{gelu, round_up};
use crate::weights::Weights;

/// The frames in a block. The weights are held once for each of them.
const CPU_BLOCK: i64 = 4;
const GPU_BLOCK: i64 = 8;

pub(super) struct Positions {
    backend: Backend,
    /// Groups × the frames that a block sees, side by side × the block's frames, side by side.
    matrices: Frozen,
    bias: Frozen,
    groups: i64,
    taps: i64,
}

impl Positions {
    pub(super) fn new(weights: &Weights<'_>, config: &Config) -> Self {
        let (backend, width) = (weights.backend, config.hidden_size);
        let (groups, taps) = (config.num_conv_pos_embedding_groups, config.num_conv_pos_embeddings);
        let (channels, block) = (width / groups, Self::block(backend));
        // Its weight norm has a size for each tap, where most have one for each output.
        let size = weights.exact().get("weight_g", &[1, 1, taps]);
        let direction = weights.exact().get("weight_v", &[width, channels, taps]);
        let matrices = weights.derive(|| {
            let kernel = size / direction.norm_scalaropt_dim(2, [0, 1], true) * &direction;
            let by_tap =
                kernel.to_kind(backend.kind).unflatten(0, [groups, -1]).permute([0, 3, 2, 1]);
            let shifted = |by| by_tap.constant_pad_nd([0, 0, 0, 0, by, block - 1 - by]);
            let each: Vec<Tensor> = (0..block).map(shifted).collect();
            Tensor::cat(&each, 3).contiguous().flatten(1, 2)
        });
        let bias = weights.get("bias", &[width]).into();
        Self { backend, matrices: matrices.into(), bias, groups, taps }
    }

    pub(super) fn block(backend: Backend) -> i64 {
        backend.gpu.map_or(CPU_BLOCK, |_| GPU_BLOCK)
    }

    /// `frames` holds clips of these lengths, one after another.
    pub(super) fn forward(&self, frames: &Tensor, lengths: &[i64]) -> Tensor {
        let (backend, block, padding) = (self.backend, Self::block(self.backend), self.taps / 2);
        // Zeros part the clips, so that no block sees two of them.
        let mut places = Vec::new();
        let mut end = 0;
        for (index, &length) in lengths.iter().enumerate() {
            let start = if index == 0 { 0 } else { end + round_up(padding, block) };
            places.extend(start..start + length);
            end = start + round_up(length, block);
        }
        let places = backend.upload_slice(&places);
        let by_group = frames.unflatten(1, [self.groups, -1]).transpose(0, 1);
        let channels = by_group.size()[2];
        let spread = backend.zeros(&[self.groups, end + self.taps, channels]);
        _ = spread.narrow(1, padding, end).index_copy_(1, &places, &by_group);

        let seen = (self.taps + block - 1) * channels;
        let rows = spread.flatten(1, 2).unfold(1, seen, block * channels).narrow(1, 0, end / block);
        let product = rows.contiguous().bmm(&self.matrices).view([self.groups, end, channels]);
        let mut out = product.transpose(0, 1).index_select(0, &places).contiguous().flatten(1, 2);
        out += &*self.bias;
        gelu(backend, out)
    }
}
