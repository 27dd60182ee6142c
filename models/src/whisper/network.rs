//! Whisper's encoder and decoder.

use tch::{Kind, Tensor};

use super::config::{Config, POSITIONS};
use crate::backend::{Backend, Frozen};
use crate::generate::Sequences;
use crate::layers::attention::{self, Cache};
use crate::layers::{FeedForward, LayerNorm, Linear, Residual, windows};
use crate::weights::Weights;

/// There are fast kernels only for aligned sizes, and the vocabulary's is odd.
const LOGIT_ALIGNMENT: i64 = 64;

struct SelfAttention {
    norm: LayerNorm,
    /// Queries, keys and values in one.
    project: Linear,
    out: Linear,
}

impl SelfAttention {
    fn new(layer: &Weights<'_>, width: i64) -> Self {
        let weights = layer.under("self_attn");
        let matrices =
            ["q", "k", "v"].map(|it| weights.get(&format!("{it}_proj.weight"), &[width, width]));
        let [query, value] = ["q", "v"].map(|it| weights.get(&format!("{it}_proj.bias"), &[width]));
        Self {
            norm: LayerNorm::new(&layer.under("self_attn_layer_norm"), width),
            project: Linear::of(
                &weights,
                weights.derive(|| Tensor::cat(&matrices, 0)),
                weights.derive(|| Tensor::cat(&[&query, &query.zeros_like(), &value], 0)),
            ),
            out: Linear::new(&weights.under("out_proj"), width, width),
        }
    }

    fn add_to(&self, residual: &mut Residual, attend: impl FnOnce(&Tensor) -> Tensor) {
        let mixed = attend(&residual.project(&self.norm, &self.project));
        residual.add(&self.out, &mixed);
    }
}

/// See [`attention::over_memory`].
struct CrossAttention {
    norm: LayerNorm,
    query: Linear,
    /// Heads × head width × width, with the scores' scale in it.
    keys: Frozen,
    values: Frozen,
    /// Attention weights add up to 1, so the values' bias is a part of this one's.
    out: Linear,
}

impl CrossAttention {
    fn new(layer: &Weights<'_>, width: i64, heads: i64) -> Self {
        let weights = layer.under("encoder_attn");
        let [keys, values, out] =
            ["k", "v", "out"].map(|it| weights.get(&format!("{it}_proj.weight"), &[width, width]));
        let [value_bias, out_bias] =
            ["v", "out"].map(|it| weights.get(&format!("{it}_proj.bias"), &[width]));
        let bias = weights.derive(|| {
            let exact = |tensor: &Tensor| tensor.to_kind(Kind::Float);
            (exact(&out).mv(&exact(&value_bias)) + exact(&out_bias)).to_kind(out.kind())
        });
        let scale = ((width / heads) as f64).sqrt();
        Self {
            norm: LayerNorm::new(&layer.under("encoder_attn_layer_norm"), width),
            query: Linear::new(&weights.under("q_proj"), width, width),
            keys: weights.derive(|| keys.view([heads, -1, width]) / scale).into(),
            values: weights.derive(|| values.view([heads, -1, width])).into(),
            out: Linear::of(&weights, out, bias),
        }
    }
}

fn feed_forward(layer: &Weights<'_>, width: i64, hidden: i64) -> FeedForward {
    FeedForward {
        norm: LayerNorm::new(&layer.under("final_layer_norm"), width),
        up: Linear::new(&layer.under("fc1"), width, hidden),
        down: Linear::new(&layer.under("fc2"), hidden, width),
    }
}

/// A convolution three frames wide, as a product with those frames side by side.
fn convolution(weights: &Weights<'_>, inputs: i64, outputs: i64) -> Linear {
    let kernel = weights.get("weight", &[outputs, inputs, 3]);
    let matrix = weights.derive(|| kernel.transpose(1, 2).reshape([outputs, -1]));
    Linear::of(weights, matrix, weights.get("bias", &[outputs]))
}

fn convolve(convolution: &Linear, frames: &Tensor, stride: i64) -> Tensor {
    let rows = windows(frames, 3, stride, 1).contiguous().flatten(0, 1);
    convolution.forward_with_gelu(&rows).unflatten(0, [frames.size()[0], -1])
}

pub(super) struct Encoder {
    backend: Backend,
    convolutions: [Linear; 2],
    positions: Frozen,
    layers: Vec<(SelfAttention, FeedForward)>,
    norm: LayerNorm,
    heads: i64,
}

impl Encoder {
    fn new(weights: &Weights<'_>, config: &Config) -> Self {
        let width = config.d_model;
        let layer = |index| {
            let layer = weights.under("layers").under(index);
            (SelfAttention::new(&layer, width), feed_forward(&layer, width, config.encoder_ffn_dim))
        };
        Self {
            backend: weights.backend,
            convolutions: [("conv1", config.num_mel_bins), ("conv2", width)]
                .map(|(name, inputs)| convolution(&weights.under(name), inputs, width)),
            positions: weights.get("embed_positions.weight", &[POSITIONS, width]).into(),
            layers: (0..config.encoder_layers).map(layer).collect(),
            norm: LayerNorm::new(&weights.under("layer_norm"), width),
            heads: config.encoder_attention_heads,
        }
    }

    /// From clips × frames × bands to clips × positions × width.
    pub(super) fn forward(&self, features: &Tensor) -> Tensor {
        let [first, second] = &self.convolutions;
        let mut embedded = convolve(second, &convolve(first, features, 1), 2);
        embedded += &*self.positions;
        let mut residual = Residual::new(self.backend, embedded.flatten(0, 1));
        for (attention, feed_forward) in &self.layers {
            attention.add_to(&mut residual, |projected| {
                attention::full(self.backend, projected, POSITIONS, self.heads)
            });
            feed_forward.add_to(&mut residual);
        }
        residual.normed(&self.norm).view_as(&embedded)
    }
}

pub(super) struct Decoder {
    backend: Backend,
    embeddings: Frozen,
    positions: Frozen,
    layers: Vec<(SelfAttention, CrossAttention, FeedForward)>,
    norm: LayerNorm,
    head: Linear,
}

impl Decoder {
    fn new(all: &Weights<'_>, config: &Config) -> Self {
        let (weights, width) = (all.under("model.decoder"), config.d_model);
        let layer = |index| {
            let layer = weights.under("layers").under(index);
            (
                SelfAttention::new(&layer, width),
                CrossAttention::new(&layer, width, config.decoder_attention_heads),
                feed_forward(&layer, width, config.decoder_ffn_dim),
            )
        };
        let aligned = |name| {
            let table = all.get(name, &[config.vocab_size, width]);
            all.derive(|| {
                table.constant_pad_nd([0, 0, 0, Self::logits(config) - config.vocab_size])
            })
        };
        let embeddings = aligned("model.decoder.embed_tokens.weight");
        let head = if config.tie_word_embeddings == Some(false) {
            aligned("proj_out.weight")
        } else {
            all.ignore("proj_out.weight");
            embeddings.shallow_clone()
        };
        Self {
            backend: weights.backend,
            embeddings: embeddings.into(),
            positions: weights
                .get("embed_positions.weight", &[config.max_target_positions, width])
                .into(),
            layers: (0..config.decoder_layers).map(layer).collect(),
            norm: LayerNorm::new(&weights.under("layer_norm"), width),
            head: Linear::of(all, head, all.derive(|| all.backend.zeros(&[Self::logits(config)]))),
        }
    }

    /// How many logits a row has. Those past the vocabulary mean nothing.
    pub(super) fn logits(config: &Config) -> i64 {
        (config.vocab_size + LOGIT_ALIGNMENT - 1) / LOGIT_ALIGNMENT * LOGIT_ALIGNMENT
    }

    /// One token of each sequence. `memory` is the encoder's output for each.
    pub(super) fn forward(
        &self,
        sequences: &Sequences,
        caches: &[Cache],
        memory: &Tensor,
    ) -> Tensor {
        let Sequences { positions, is_live, .. } = sequences;
        let embedded = self.embeddings.index_select(0, &sequences.tokens_at(positions))
            + self.positions.index_select(0, positions);
        let mut residual = Residual::new(self.backend, embedded);
        for ((own, cross, feed_forward), cache) in self.layers.iter().zip(caches) {
            own.add_to(&mut residual, |projected| cache.attend(projected, sequences));
            let (query, projections) =
                (residual.project(&cross.norm, &cross.query), [&*cross.keys, &cross.values]);
            let mixed = attention::over_memory(self.backend, &query, projections, memory, is_live);
            residual.add(&cross.out, &mixed);
            feed_forward.add_to(&mut residual);
        }
        self.head.forward(&residual.normed(&self.norm))
    }

    /// Where the `wanted` heads, each a layer and a head, look for every token of one sequence.
    /// The result is heads × tokens × positions.
    pub(super) fn attention(
        &self,
        tokens: &[i64],
        memory: &Tensor,
        wanted: &[(usize, i64)],
    ) -> Tensor {
        let count = tokens.len() as i64;
        let embedded = self.embeddings.index_select(0, &self.backend.upload_slice(tokens))
            + self.positions.narrow(0, 0, count);
        let mut residual = Residual::new(self.backend, embedded);
        let depth = wanted.iter().map(|(layer, _)| layer + 1).max().unwrap_or(0);
        let mut found = Vec::new();
        for (index, (own, cross, feed_forward)) in self.layers[..depth].iter().enumerate() {
            let heads = cross.keys.size()[0];
            own.add_to(&mut residual, |projected| attention::causal(projected, heads));
            let query = residual.project(&cross.norm, &cross.query);
            let queries = query.view([count, heads, -1]).transpose(0, 1).bmm(&cross.keys);
            let weights = queries.matmul(&memory.transpose(0, 1)).softmax(-1, Kind::Float);
            let here = wanted.iter().filter(|(layer, _)| *layer == index);
            found.extend(here.map(|&(_, head)| weights.get(head).copy()));
            let recalled = weights.to_kind(memory.kind()).matmul(memory);
            let mixed = recalled.bmm(&cross.values.transpose(1, 2));
            residual.add(&cross.out, &mixed.transpose(0, 1).reshape([count, -1]).contiguous());
            feed_forward.add_to(&mut residual);
        }
        Tensor::stack(&found, 0)
    }
}

pub(super) struct Network {
    pub(super) encoder: Encoder,
    pub(super) decoder: Decoder,
}

impl Network {
    pub(super) fn new(weights: &Weights<'_>, config: &Config) -> Self {
        let encoder = Encoder::new(&weights.under("model.encoder"), config);
        Self { encoder, decoder: Decoder::new(weights, config) }
    }
}
