//! The transformer blocks that the encoders and the DiT are made of.

use tch::Tensor;

use super::config::Stack;
use crate::layers::SwiGlu;
use crate::layers::joint_attention::{Heads, JointAttention, Keys};
use crate::probe;
use crate::weights::Weights;

/// A block without its norms.
pub(super) struct Block {
    pub(super) attention: JointAttention,
    mlp: SwiGlu,
}

impl Block {
    pub(super) fn new(weights: &Weights<'_>, stack: Stack, heads: Heads) -> Self {
        Self {
            attention: JointAttention::new(&weights.under("attention"), heads),
            mlp: SwiGlu::new(&weights.under("mlp"), stack.width, stack.hidden),
        }
    }

    pub(super) fn attend(&self, normed: &Tensor, turns: &Tensor, keys: Keys<'_>) -> Tensor {
        probe::noted("attention", self.attention.forward(normed, turns, keys))
    }

    pub(super) fn mlp(&self, normed: &Tensor) -> Tensor {
        probe::noted("mlp", self.mlp.forward(normed))
    }
}
