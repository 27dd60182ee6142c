//! The diffusion transformer, which gives a latent's velocity.

use tch::Tensor;

use super::blocks::Block;
use super::config::Config;
use crate::backend::{Backend, Frozen};
use crate::kernels::pointwise::Affine;
use crate::layers::joint_attention::{Heads, Keys};
use crate::layers::{Linear, Residual, RmsNorm};
use crate::probe;
use crate::weights::Weights;

pub(super) struct Dit {
    backend: Backend,
    pub(super) heads: Heads,
    turns: Frozen,
    widen: Linear,
    blocks: Vec<Block>,
    norm: RmsNorm,
    narrow: Linear,
}

impl Dit {
    pub(super) fn new(weights: &Weights<'_>, config: &Config, frames: i64) -> Self {
        let (backend, stack, epsilon) = (weights.backend, config.dit(), config.norm_eps);
        let heads = Heads::new(backend, stack.width, stack.heads, epsilon);
        let heads = Heads { rotated: heads.count / 2, ..heads };
        let block = |index| Block::new(&weights.under("blocks").under(index), stack, heads);
        Self {
            backend,
            heads,
            turns: weights.derive(|| heads.turns(backend, frames)).into(),
            widen: Linear::new(&weights.under("in_proj"), config.latent_dim, stack.width),
            blocks: (0..stack.layers).map(block).collect(),
            norm: RmsNorm::new(&weights.under("out_norm"), stack.width, epsilon),
            narrow: Linear::new(&weights.under("out_proj"), stack.width, config.latent_dim),
        }
    }

    /// Layers × heads × their width.
    pub(super) fn key_gains(&self) -> Tensor {
        Tensor::stack(&Vec::from_iter(self.blocks.iter().map(|it| it.attention.key_gains())), 0)
    }

    /// `latents` is sequences × frames × width, and `modulation` is one time's.
    pub(super) fn forward(
        &self,
        latents: &Tensor,
        modulation: &Tensor,
        context: &Tensor,
        spans: &Tensor,
    ) -> Tensor {
        let input = latents.flatten(0, 1).to_kind(self.backend.kind);
        let mut residual =
            Residual::new(self.backend, probe::noted("in_proj", self.widen.forward(&input)));
        for (layer, block) in (0..).zip(&self.blocks) {
            let mut add = |site, work: &dyn Fn(&Tensor) -> Tensor| {
                let parts = modulation.get(layer).get(site);
                let [shift, scale, gate] = [0, 1, 2].map(|part| parts.get(part));
                let normed = residual.rms_normed(
                    Affine { scale: &scale, shift: Some(&shift), modulation: None },
                    self.heads.epsilon,
                );
                residual.add_gated(work(&probe::noted("modulated", normed)), Some(gate));
            };
            let keys = Keys { spans, context: Some((context, layer)) };
            add(0, &|normed| block.attend(normed, &self.turns, keys));
            add(1, &|normed| block.mlp(normed));
            probe::note("block", || residual.value());
        }
        self.narrow.forward(&self.norm.of_total(&mut residual)).view_as(latents)
    }
}
