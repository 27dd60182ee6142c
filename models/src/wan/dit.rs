//! The diffusion transformer. It takes and gives a latent as patches: rows, columns, channels.

use tch::Tensor;

use super::conditions::{TextSide, TimeSide};
use super::config::DitConfig;
use crate::backend::{Backend, Frozen};
use crate::kernels::video;
use crate::layers::span_attention::{Heads, Spans};
use crate::layers::{Linear, Residual, rms, rotary};
use crate::probe;
use crate::weights::{Heartbeat, Weights};

pub(super) const PATCH_EMBEDDING: &str = "patch_embedding.weight";

struct Attention {
    projection: Linear,
    /// A row for the queries, and one for the keys if it projects them.
    gains: Frozen,
    out: Linear,
}

impl Attention {
    fn new(weights: &Weights<'_>, width: i64, parts: &[&str]) -> Self {
        let normed = parts.iter().take(2);
        let gains: Vec<_> = normed
            .map(|part| weights.exact().get(&format!("norm_{part}.weight"), &[width]))
            .collect();
        let parts: Vec<_> = parts.iter().map(|part| weights.under(format!("to_{part}"))).collect();
        Self {
            projection: Linear::joined(&parts, width, width),
            gains: weights.derive(|| Tensor::stack(&gains, 0)).into(),
            out: Linear::biased(&weights.under("to_out.0"), width, width),
        }
    }

    fn project(&self, dit: &Dit, input: &Tensor, turns: Option<&Tensor>) -> Tensor {
        let projected = self.projection.forward_few(input);
        video::norm_and_turn(dit.backend, &projected, &self.gains, turns, dit.epsilon)
            .unwrap_or_else(|| {
                let (parts, width) = (self.gains.size()[0], dit.heads.width());
                let mut own = projected.narrow(1, 0, parts * width).unflatten(1, [parts, width]);
                let normed = rms(&own, width, dit.epsilon) * &*self.gains;
                if let Some(turns) = turns {
                    let heads = normed.view([
                        -1,
                        turns.size()[0],
                        parts * dit.heads.count,
                        dit.heads.pitch,
                    ]);
                    rotary::rotate(&heads, &turns.unsqueeze(1));
                }
                own.copy_(&normed);
            });
        projected
    }
}

struct Block {
    within: Attention,
    /// The scale and the shift before the attention to the prompt.
    norm: [Frozen; 2],
    across: Attention,
    up: Linear,
    down: Linear,
}

pub(super) struct Dit {
    backend: Backend,
    pub(super) heads: Heads,
    epsilon: f64,
    pub(super) text: TextSide,
    time: TimeSide,
    embedding: Linear,
    blocks: Vec<Block>,
    head: Linear,
}

impl Dit {
    pub(super) fn new(weights: &Weights<'_>, config: &DitConfig) -> Self {
        let (width, hidden, pitch) = (config.width(), config.ffn_dim, config.attention_head_dim);
        let block = |index| {
            let weights = weights.under(format!("blocks.{index}"));
            let norm = |name| {
                let values = weights.exact().under("norm2").get(name, &[width]);
                weights.derive(|| values.unsqueeze(0)).into()
            };
            Block {
                within: Attention::new(&weights.under("attn1"), width, &["q", "k", "v"]),
                norm: ["weight", "bias"].map(norm),
                across: Attention::new(&weights.under("attn2"), width, &["q"]),
                up: Linear::biased(&weights.under("ffn.net.0.proj"), width, hidden),
                down: Linear::biased(&weights.under("ffn.net.2"), hidden, width),
            }
        };
        let patches = weights
            .get(PATCH_EMBEDDING, &[&[width, config.in_channels], &config.patch_size[..]].concat());
        let patches = weights.derive(|| patches.movedim(1, -1).flatten(1, -1).contiguous());
        Self {
            backend: weights.backend,
            heads: Heads {
                count: config.num_attention_heads,
                pitch,
                scale: (pitch as f64).powf(-0.5),
            },
            epsilon: config.eps,
            text: TextSide::new(weights, config),
            time: TimeSide::new(weights, config),
            embedding: Linear::unpacked(
                weights,
                patches,
                weights.get("patch_embedding.bias", &[width]),
            ),
            blocks: (0..config.num_layers).map(block).collect(),
            head: Linear::biased(&weights.under("proj_out"), width, config.patch_values()),
        }
    }

    /// `latents` is sequences × tokens × values, and there is one time for all or one for each.
    /// The spans are those for attending `within` a sequence, and `across` to its prompt.
    pub(super) fn velocity(
        &self,
        [latents, times, turns]: [&Tensor; 3],
        [within, across]: [&Spans; 2],
        heartbeat: &Heartbeat,
    ) -> Tensor {
        let (length, [blocks, head]) = (latents.size()[1], self.time.modulation(times));
        let tokens = self.embedding.forward_few(&latents.to_kind(self.backend.kind).flatten(0, 1));
        let mut residual = Residual::new(self.backend, tokens);
        for (layer, block) in (0..).zip(&self.blocks) {
            heartbeat();
            let [shift, scale, gate, later_shift, later_scale, later_gate] =
                blocks.select(1, layer).unbind(1).try_into().expect("a block has six rows");
            let input = residual.modulated([&scale, &shift], length, self.epsilon);
            probe::note("tokens", || residual.value().unflatten(0, [-1, length]));
            let mixed =
                within.attend_within(&block.within.project(self, &input, Some(turns)), None);
            residual.add_gated(block.within.out.forward_few(&mixed), Some(gate));

            let input = residual.modulated([&block.norm[0], &block.norm[1]], length, self.epsilon);
            let mixed = across.attend(&block.across.project(self, &input, None), layer);
            residual.add_gated(block.across.out.forward_few(&mixed), None);

            let input = residual.modulated([&later_scale, &later_shift], length, self.epsilon);
            let hidden = block.up.forward_with_tanh_gelu(&input);
            residual.add_gated(block.down.forward_few(&hidden), Some(later_gate));
        }
        let input =
            residual.modulated([&head.select(1, 1), &head.select(1, 0)], length, self.epsilon);
        self.head.forward_few(&input).to_kind(latents.kind()).view_as(latents)
    }
}

/// From items × frames × height × width × channels.
pub(super) fn to_patches(latents: &Tensor, config: &DitConfig) -> Tensor {
    let [_, tall, wide] = config.patch_size;
    let split = latents.unflatten(3, [-1, wide]).unflatten(2, [-1, tall]);
    split.transpose(3, 4).reshape([latents.size()[0], -1, config.patch_values()])
}

pub(super) fn from_patches(
    latents: &Tensor,
    config: &DitConfig,
    [frames, rows, columns]: [i64; 3],
) -> Tensor {
    let [_, tall, wide] = config.patch_size;
    let split = latents.reshape([-1, frames, rows, columns, tall, wide, config.in_channels]);
    split.transpose(3, 4).flatten(4, 5).flatten(2, 3)
}
