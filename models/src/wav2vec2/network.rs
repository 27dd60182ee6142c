//! wav2vec2 with its CTC head: from clips to each frame's log-probabilities.

use tch::{Kind, Tensor};

use super::config::Config;
use super::extractor::Extractor;
use super::pack::Pack;
use super::positions::Positions;
use crate::backend::Backend;
use crate::kernels;
use crate::layers::span_attention::{Heads, Spans};
use crate::layers::{FeedForward, LayerNorm, Linear, Residual, attention};
use crate::weights::Weights;

struct Layer {
    attention_norm: LayerNorm,
    /// Queries, keys and values in one.
    project: Linear,
    out: Linear,
    feed_forward: FeedForward,
}

impl Layer {
    fn new(layer: &Weights<'_>, config: &Config) -> Self {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let attention = layer.under("attention");
        let joined = |name: &str, shape: &[i64]| {
            let parts =
                ["q", "k", "v"].map(|it| attention.get(&format!("{it}_proj.{name}"), shape));
            attention.derive(|| Tensor::cat(&parts, 0))
        };
        Self {
            attention_norm: LayerNorm::new(&layer.under("layer_norm"), width),
            project: Linear::of(layer, joined("weight", &[width, width]), joined("bias", &[width])),
            out: Linear::new(&attention.under("out_proj"), width, width),
            feed_forward: FeedForward {
                norm: LayerNorm::new(&layer.under("final_layer_norm"), width),
                up: Linear::new(&layer.under("feed_forward.intermediate_dense"), width, hidden),
                down: Linear::new(&layer.under("feed_forward.output_dense"), hidden, width),
            },
        }
    }
}

/// The clips of one pass, each of which attends only to itself.
struct Clips {
    backend: Backend,
    lengths: Vec<i64>,
    spans: Spans,
}

impl Clips {
    /// Our kernels come first, since cuDNN would make a plan for each new length.
    fn attend(&self, projected: &Tensor) -> Tensor {
        if self.backend.simd().is_none() {
            return kernels::span_attention::attend(
                self.backend,
                &self.spans,
                projected,
                None,
                None,
            )
            .unwrap_or_else(|| self.spans.attend_within(projected, None));
        }
        let attend = |clip: &Tensor| {
            attention::full(self.backend, clip, clip.size()[0], self.spans.heads.count)
        };
        let each = projected.split_with_sizes(&self.lengths, 0);
        Tensor::cat(&each.iter().map(attend).collect::<Vec<_>>(), 0)
    }
}

pub(super) struct Network {
    backend: Backend,
    extractor: Extractor,
    frame_norm: LayerNorm,
    projection: Linear,
    positions: Positions,
    layers: Vec<Layer>,
    /// It follows the layers if they are stable, and otherwise comes before them.
    norm: LayerNorm,
    /// Whether each norm comes before its part of a layer, and not after the addition.
    is_stable: bool,
    heads: Heads,
    head: Linear,
}

impl Network {
    pub(super) fn new(all: &Weights<'_>, config: &Config) -> Self {
        let weights = all.under("wav2vec2");
        // Only training masks frames.
        weights.ignore("masked_spec_embed");
        let (projection, encoder) = (weights.under("feature_projection"), weights.under("encoder"));
        let (channels, width) = (config.conv_dim[config.conv_dim.len() - 1], config.hidden_size);
        let layer = |index| Layer::new(&encoder.under("layers").under(index), config);
        let pitch = width / config.num_attention_heads;
        Self {
            backend: all.backend,
            extractor: Extractor::new(&weights.under("feature_extractor"), config),
            frame_norm: LayerNorm::new(&projection.under("layer_norm"), channels),
            projection: Linear::new(&projection.under("projection"), channels, width),
            positions: Positions::new(&encoder.under("pos_conv_embed.conv"), config),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            norm: LayerNorm::new(&encoder.under("layer_norm"), width),
            is_stable: config.do_stable_layer_norm,
            heads: Heads { count: width / pitch, pitch, scale: (pitch as f64).powf(-0.5) },
            head: Linear::new(&all.under("lm_head"), width, config.vocab_size),
        }
    }

    /// The clips' frames, one after another × tokens, in f32. Nothing here waits for the device.
    pub(super) fn log_probabilities(&self, pack: &Pack) -> Tensor {
        let backend = self.backend;
        let lengths: Vec<i64> = pack.places.iter().map(|place| place.frames).collect();
        let spans = Spans::new(backend, self.heads, lengths.iter().map(|&length| (length, None)));
        let clips = Clips { backend, lengths, spans };

        let frames = Residual::new(backend, self.extractor.forward(pack)).normed(&self.frame_norm);
        let mut hidden = self.projection.forward(&frames);
        let positions = self.positions.forward(&hidden, &clips.lengths);
        hidden += positions;
        let hidden = match self.is_stable {
            true => self.with_norms_before(hidden, &clips),
            false => self.with_norms_after(hidden, &clips),
        };
        self.head.forward(&hidden).log_softmax(1, Kind::Float)
    }

    fn with_norms_before(&self, hidden: Tensor, clips: &Clips) -> Tensor {
        let mut residual = Residual::new(self.backend, hidden);
        for Layer { attention_norm, project, out, feed_forward } in &self.layers {
            let mixed = clips.attend(&residual.project(attention_norm, project));
            residual.add(out, &mixed);
            feed_forward.add_to(&mut residual);
        }
        residual.normed(&self.norm)
    }

    fn with_norms_after(&self, hidden: Tensor, clips: &Clips) -> Tensor {
        let add_and_norm = |total: Tensor, linear: &Linear, input: &Tensor, norm: &LayerNorm| {
            let mut residual = Residual::new(self.backend, total);
            residual.add(linear, input);
            residual.normed(norm)
        };
        let mut hidden = Residual::new(self.backend, hidden).normed(&self.norm);
        for Layer { attention_norm, project, out, feed_forward } in &self.layers {
            let mixed = clips.attend(&project.forward(&hidden));
            hidden = add_and_norm(hidden, out, &mixed, attention_norm);
            let wide = feed_forward.up.forward_with_gelu(&hidden);
            hidden = add_and_norm(hidden, &feed_forward.down, &wide, &feed_forward.norm);
        }
        hidden
    }
}
