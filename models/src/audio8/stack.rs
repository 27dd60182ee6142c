//! Audio8's transformers, under the names that its checkpoints use.

use tch::{Kind, Tensor};

use super::config::Stack;
use crate::layers::causal::{Parts, Transformer};
use crate::layers::causal_attention::Grouped;
use crate::layers::{RmsNorm, SwiGlu, rotary};
use crate::weights::Weights;

/// `prefix` comes before `layers` and `norm`.
pub(super) fn transformer(weights: &Weights<'_>, prefix: &str, stack: Stack) -> Transformer {
    let Stack { width, heads: [count, key_count, head_width], epsilon, .. } = stack;
    let (heads, projected) = (
        Grouped::new(weights.backend, stack.heads, stack.window),
        (count + 2 * key_count) * head_width,
    );
    let layer = |index| {
        let weights = weights.under(format_args!("{prefix}layers.{index}"));
        let scale = |name| weights.exact().get(&format!("{name}_layer_scale.gamma"), &[width]);
        Parts {
            norms: ["attention_norm", "ffn_norm"]
                .map(|it| RmsNorm::new(&weights.under(it), width, epsilon)),
            project: weights.get("attention.wqkv.weight", &[projected, width]),
            bias: stack.has_bias.then(|| weights.get("attention.wqkv.bias", &[projected])),
            out: weights.get("attention.wo.weight", &[width, count * head_width]),
            mlp: SwiGlu::new(&weights.under("feed_forward"), width, stack.hidden),
            scales: stack.window.map(|_| ["attention", "ffn"].map(scale)),
        }
    };
    let norm = RmsNorm::new(&weights.under(format_args!("{prefix}norm")), width, epsilon);
    Transformer::new(weights, heads, (0..stack.layers).map(layer), norm, || {
        turns(stack, heads.pitch)
    })
}

/// It was trained with these rounded to bf16, in any precision.
pub(super) fn turns(stack: Stack, pitch: i64) -> Tensor {
    let exact = rotary::turns(stack.rope_base, [stack.heads[2], pitch], stack.positions);
    exact.to_kind(Kind::BFloat16).to_kind(Kind::Float)
}
