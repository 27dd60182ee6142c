//! The encoder of umT5. Prompts go through it end to end, with no padding.

use tch::{Device, Kind, Tensor};

use super::config::TextConfig;
use super::prompt::MAX_TOKENS;
use crate::backend::{Backend, Frozen};
use crate::kernels::span_attention::HEAD_STEP;
use crate::layers::span_attention::{Heads, Spans};
use crate::layers::{Linear, Residual, RmsNorm, SwiGlu, pad_heads, round_up};
use crate::weights::Weights;

struct Block {
    attention_norm: RmsNorm,
    projections: Linear,
    /// Each head's logit for each distance.
    distances: Frozen,
    out: Linear,
    feed_forward_norm: RmsNorm,
    feed_forward: SwiGlu,
}

pub(super) struct TextEncoder {
    backend: Backend,
    heads: Heads,
    embedding: Frozen,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

/// For every distance from a query to a key. In f32, as in training, since some lie on a boundary.
pub(super) fn buckets(config: &TextConfig) -> Tensor {
    let distances = Tensor::arange_start(1 - MAX_TOKENS, MAX_TOKENS, (Kind::Int64, Device::Cpu));
    let (sizes, half) = (distances.abs(), config.relative_attention_num_buckets / 2);
    let (exact, farthest) = (half / 2, config.relative_attention_max_distance as f64);
    let share =
        (sizes.clamp_min(1).to_kind(Kind::Float) / exact).log() / (farthest / exact as f64).ln();
    let far = ((share * (half - exact)).to_kind(Kind::Int64) + exact).clamp_max(half - 1);
    sizes.where_self(&sizes.lt(exact), &far) + distances.gt(0) * half
}

impl TextEncoder {
    pub(super) fn new(weights: &Weights<'_>, config: &TextConfig) -> Self {
        // Its activations can overflow f16.
        let kind =
            if weights.backend.kind == Kind::Half { Kind::BFloat16 } else { weights.backend.kind };
        let backend = Backend { kind, ..weights.backend };
        let (weights, &TextConfig { d_model: width, d_kv, num_heads: count, .. }) =
            (weights.on(backend), config);
        let pitch = backend.fused().map_or(d_kv, |_| round_up(d_kv, HEAD_STEP));
        let norm = |weights: Weights<'_>| RmsNorm::new(&weights, width, config.layer_norm_epsilon);
        let block = |index| {
            let [first, second] =
                [0, 1].map(|part| weights.under(format!("encoder.block.{index}.layer.{part}")));
            let attention = first.under("SelfAttention");
            let parts = ["q", "k", "v"]
                .map(|name| attention.under(name).get("weight", &[count * d_kv, width]));
            let out = attention.under("o").get("weight", &[width, count * d_kv]);
            let logits = (attention.exact().under("relative_attention_bias"))
                .get("weight", &[config.relative_attention_num_buckets, count]);
            let distances =
                || logits.tr().index_select(1, &backend.upload(&buckets(config))).contiguous();
            let names = ["wi_0", "wi_1", "wo"];
            Block {
                attention_norm: norm(first.under("layer_norm")),
                projections: Linear::unbiased(&weights, || {
                    pad_heads(&Tensor::cat(&parts, 0), d_kv, pitch)
                }),
                distances: weights.derive(distances).into(),
                out: Linear::unbiased(&weights, || {
                    pad_heads(&out.tr(), d_kv, pitch).tr().contiguous()
                }),
                feed_forward_norm: norm(second.under("layer_norm")),
                feed_forward: SwiGlu::named(
                    &second.under("DenseReluDense"),
                    names,
                    width,
                    config.d_ff,
                )
                .with_gelu(),
            }
        };

        Self {
            backend,
            heads: Heads { count, pitch, scale: 1.0 },
            embedding: weights.get("shared.weight", &[config.vocab_size, width]).into(),
            blocks: (0..config.num_layers).map(block).collect(),
            norm: norm(weights.under("encoder.final_layer_norm")),
        }
    }

    /// A row for each id.
    pub(super) fn encode(&self, prompts: &[&[i64]]) -> Tensor {
        let lengths = prompts.iter().map(|ids| (ids.len() as i64, None));
        let spans = Spans::new(self.backend, self.heads, lengths);
        let embedded =
            self.embedding.index_select(0, &self.backend.upload_slice(&prompts.concat()));
        let mut residual = Residual::new(self.backend, embedded);
        for block in &self.blocks {
            let projected = block.attention_norm.project(&mut residual, &block.projections);
            residual.add_product(
                &block.out,
                &spans.attend_within(&projected, Some(&block.distances)),
                None,
            );
            block.feed_forward.add_to(&mut residual, block.feed_forward_norm.plain(), None);
        }
        self.norm.of_total(&mut residual)
    }
}
