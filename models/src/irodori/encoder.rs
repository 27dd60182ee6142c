//! The text's and the speaker's encoders, each with what turns its result into the DiT's context.

use tch::Tensor;

use super::blocks::Block;
use super::config::{Config, Stack};
use super::dit::Dit;
use crate::backend::{Backend, Frozen};
use crate::layers::joint_attention::{Heads, Keys};
use crate::layers::{Linear, Residual, RmsNorm};
use crate::probe;
use crate::weights::Weights;

pub(super) struct Encoder {
    backend: Backend,
    heads: Heads,
    blocks: Vec<(Block, [RmsNorm; 2])>,
    norm: RmsNorm,
    turns: Frozen,
    /// The keys and values of all the DiT's layers, as one product.
    to_context: Linear,
    dit_heads: Heads,
    key_gains: Frozen,
}

impl Encoder {
    /// `name` is `text` or `speaker`.
    pub(super) fn new(
        weights: &Weights<'_>,
        (name, stack, longest): (&str, Stack, i64),
        config: &Config,
        dit: &Dit,
    ) -> Self {
        let (backend, epsilon) = (weights.backend, config.norm_eps);
        let heads = Heads::new(backend, stack.width, stack.heads, epsilon);
        let block = |index| {
            let weights = weights.under(format_args!("{name}_encoder.blocks.{index}"));
            let norm = |name| RmsNorm::new(&weights.under(name), stack.width, epsilon);
            (Block::new(&weights, stack, heads), ["attention_norm", "mlp_norm"].map(norm))
        };
        let matrix = |layer, part| {
            let name = format!("blocks.{layer}.attention.{part}_{name}.weight");
            let matrix = weights.get(&name, &[config.dit().width, stack.width]);
            weights.derive(|| dit.heads.pad(&matrix))
        };
        let matrices: Vec<Tensor> =
            (0..config.dit().layers).flat_map(|it| [matrix(it, "wk"), matrix(it, "wv")]).collect();
        Self {
            backend,
            heads,
            blocks: (0..stack.layers).map(block).collect(),
            norm: RmsNorm::new(&weights.under(format_args!("{name}_norm")), stack.width, epsilon),
            turns: weights.derive(|| heads.turns(backend, longest)).into(),
            to_context: Linear::unbiased(weights, || Tensor::cat(&matrices, 0)),
            dit_heads: dit.heads,
            key_gains: weights.derive(|| dit.key_gains()).into(),
        }
    }

    pub(super) fn is_fused(&self) -> bool {
        self.heads.are_fused(self.backend)
    }

    /// A row of context for each row of `input`, which it writes to. Padding affects no other row.
    pub(super) fn forward(&self, input: Tensor, spans: &Tensor) -> Tensor {
        let mut residual = Residual::new(self.backend, input);
        for (block, [before_attention, before_mlp]) in &self.blocks {
            let (normed, keys) =
                (before_attention.of_total(&mut residual), Keys { spans, context: None });
            residual.add_gated(block.attend(&normed, &self.turns, keys), None);
            let normed = before_mlp.of_total(&mut residual);
            residual.add_gated(block.mlp(&normed), None);
            probe::note("block", || residual.value());
        }
        let encoded = probe::noted("encoded", self.norm.of_total(&mut residual));
        let Heads { count, pitch, .. } = self.dit_heads;
        let context = self.to_context.forward(&encoded).unflatten(1, [-1, 2, count * pitch]);
        let mut keys = context.select(2, 0).unflatten(2, [count, pitch]);
        keys.copy_(&self.dit_heads.normed(&keys, &self.key_gains));
        context
    }
}
