//! The decoder-only transformer of most language models: RMS norms, rotary positions and SwiGLU.

use tch::Tensor;

use super::causal_attention::{Grouped, Places, Site};
use super::{Linear, Residual, RmsNorm, SwiGlu, pad_heads};
use crate::backend::{Backend, Frozen};
use crate::kernels::causal_attention;
use crate::kernels::thin_product::Ending;
use crate::probe;
use crate::weights::Weights;

/// One layer's tensors, however a checkpoint names them.
pub(crate) struct Parts {
    pub(crate) norms: [RmsNorm; 2],
    /// The heads of the queries, the keys and the values, whose neighbouring values turn together.
    pub(crate) project: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) out: Tensor,
    pub(crate) mlp: SwiGlu,
    /// What each of the two branches is multiplied by, in f32.
    pub(crate) scales: Option<[Tensor; 2]>,
}

struct Block {
    norms: [RmsNorm; 2],
    project: Linear,
    out: Linear,
    mlp: SwiGlu,
    scales: Option<[Frozen; 2]>,
}

pub(crate) struct Transformer {
    pub(crate) backend: Backend,
    heads: Grouped,
    blocks: Vec<Block>,
    /// For the caller to apply, since it can often be fused with what comes next.
    pub(crate) norm: RmsNorm,
    pub(crate) turns: Frozen,
}

impl Transformer {
    pub(crate) fn new(
        weights: &Weights<'_>,
        heads: Grouped,
        layers: impl Iterator<Item = Parts>,
        norm: RmsNorm,
        turns: impl FnOnce() -> Tensor,
    ) -> Self {
        let pad = |rows: &Tensor| pad_heads(rows, heads.width, heads.pitch);
        let block = |Parts { norms, project, bias, out, mlp, scales }| {
            let bias = weights.derive(|| bias.map(|bias| pad(&bias.unsqueeze(1)).squeeze_dim(1)));
            Block {
                norms,
                project: Linear::unpacked(
                    weights,
                    weights.derive(|| pad(&project)),
                    bias.unwrap_or_default(),
                ),
                out: Linear::unbiased(weights, || pad(&out.tr()).tr().contiguous()),
                mlp,
                scales: scales.map(|scales| scales.map(Frozen::from)),
            }
        };
        let (backend, blocks) = (weights.backend, layers.map(block).collect());
        let turns = weights.derive(|| turns().to(backend.device())).into();
        Self { backend, heads, blocks, norm, turns }
    }

    /// Whether our attention kernels run.
    pub(crate) fn is_fused(&self) -> bool {
        let Grouped { count, key_count, width, .. } = self.heads;
        self.backend.fused().and(causal_attention::pitch(count, key_count, width)).is_some()
    }

    /// Layers × entries × keys and values.
    pub(crate) fn cache(&self, entries: i64) -> Tensor {
        self.backend.empty(&[self.blocks.len() as i64, entries, self.heads.entry_width()])
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        self.blocks.len()
            * self.heads.entry_width() as usize
            * self.backend.kind.elt_size_in_bytes()
    }

    /// Of the weights that a step reads.
    pub(crate) fn bytes(&self) -> usize {
        self.blocks.iter().map(|it| it.project.bytes() + it.out.bytes() + it.mlp.bytes()).sum()
    }

    /// It writes to `input`. The result has not had the last norm.
    pub(crate) fn forward(&self, input: Tensor, cache: &Tensor, places: &Places) -> Residual {
        let (backend, mut residual) = (self.backend, Residual::new(self.backend, input));
        for (layer, Block { norms, project, out, mlp, scales }) in (0..).zip(&self.blocks) {
            let scale = |branch: usize| scales.as_ref().map(|scales| &*scales[branch]);
            let site =
                Site { heads: self.heads, entries: &cache.get(layer), places, turns: &self.turns };
            let queries = norms[0]
                .plain()
                .thin(&residual, project, Ending::Stores(&site))
                .unwrap_or_else(|| {
                    let normed = probe::noted("attention_norm", norms[0].of_total(&mut residual));
                    site.store(backend, &project.forward(&normed))
                });
            let mixed = site.attend(backend, &queries);
            probe::note("attention", || out.forward(&mixed));
            residual.add_product(out, &mixed, scale(0));
            mlp.add_to(&mut residual, norms[1].plain(), scale(1));
            probe::note("block", || residual.value());
        }
        residual
    }
}
