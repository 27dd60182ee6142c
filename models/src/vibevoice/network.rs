//! All of VibeVoice's parts, under the names that its checkpoints use.

use tch::{Kind, Tensor};

use super::codec::Codec;
use super::config::{Config, Language};
use super::head::Head;
use super::settings::Settings;
use super::solver::Schedule;
use crate::backend::{Backend, Frozen};
use crate::layers::causal::{Parts, Transformer};
use crate::layers::causal_attention::Grouped;
use crate::layers::{Linear, Residual, RmsNorm, SwiGlu, rotary};
use crate::probe;
use crate::weights::Weights;

pub(super) const SCALE: &str = "model.speech_scaling_factor";
/// -25 dBFS.
const LOUDNESS: f64 = 0.056_234_132_519_034_91;
/// How much of `fix_std` a voice's noise has been scaled down by.
const NOISE_DIVISOR: f64 = 0.8;

/// From a latent to the language model's input.
pub(super) struct Connector {
    backend: Backend,
    first: Linear,
    norm: RmsNorm,
    second: Linear,
}

impl Connector {
    fn new(weights: &Weights<'_>, inputs: i64, width: i64) -> Self {
        Self {
            backend: weights.backend,
            first: Linear::biased(&weights.under("fc1"), inputs, width),
            norm: RmsNorm::new(&weights.under("norm"), width, 1e-6),
            second: Linear::biased(&weights.under("fc2"), width, width),
        }
    }

    pub(super) fn forward(&self, latents: &Tensor) -> Tensor {
        let hidden = self.first.forward_few(&latents.to_kind(self.backend.kind).contiguous());
        self.norm.project(&mut Residual::new(self.backend, hidden), &self.second)
    }
}

pub(super) struct Network {
    pub(super) embeddings: Frozen,
    /// Their rows for the four tokens that can be chosen.
    pub(super) choices: Frozen,
    pub(super) language: Transformer,
    pub(super) head: Head,
    pub(super) acoustic: Connector,
    pub(super) semantic: Connector,
    pub(super) voice_encoder: Codec,
    pub(super) decoder: Codec,
    pub(super) listener: Codec,
    /// From the codec's latents to the model's: the bias is added, and then the scale applied.
    pub(super) bias: Frozen,
    pub(super) scale: Frozen,
    voice_spread: f64,
}

/// Qwen2.
fn language(weights: &Weights<'_>, config: &Config) -> Transformer {
    let Language { hidden_size: width, rms_norm_eps: epsilon, .. } = config.language;
    let heads = Grouped::new(weights.backend, config.heads(), None);
    let layer = |index| {
        let weights = weights.under("layers").under(index);
        let projections = [("q", heads.count), ("k", heads.key_count), ("v", heads.key_count)];
        let joined = |part: &str, inputs: &[i64]| {
            let [query, key, value] = projections.map(|(name, count)| {
                weights.get(
                    &format!("self_attn.{name}_proj.{part}"),
                    &[&[count * heads.width], inputs].concat(),
                )
            });
            // It turns each value with the one half a head on. These rows make them neighbours.
            let paired = |rows: Tensor| {
                rows.unflatten(0, [-1, 2, heads.width / 2]).transpose(1, 2).flatten(0, 2)
            };
            weights.derive(|| Tensor::cat(&[paired(query), paired(key), value], 0))
        };
        let names = ["gate_proj", "up_proj", "down_proj"];
        Parts {
            norms: ["input_layernorm", "post_attention_layernorm"]
                .map(|it| RmsNorm::new(&weights.under(it), width, epsilon)),
            project: joined("weight", &[width]),
            bias: Some(joined("bias", &[])),
            out: weights.get("self_attn.o_proj.weight", &[width, width]),
            mlp: SwiGlu::named(
                &weights.under("mlp"),
                names,
                width,
                config.language.intermediate_size,
            ),
            scales: None,
        }
    };
    let (layers, norm) = (
        0..config.language.num_hidden_layers,
        RmsNorm::new(&weights.under("norm"), width, epsilon),
    );
    let Language { rope_theta, max_position_embeddings: positions, .. } = config.language;
    Transformer::new(weights, heads, layers.map(layer), norm, || {
        rotary::turns(rope_theta, [heads.width, heads.pitch], positions)
    })
}

impl Network {
    pub(super) fn new(
        all: &Weights<'_>,
        config: &Config,
        settings: &Settings,
        choices: [i64; 4],
    ) -> Self {
        all.ignore("lm_head.weight");
        let (weights, width) = (all.under("model"), config.language.hidden_size);
        let embeddings =
            weights.get("language_model.embed_tokens.weight", &[config.language.vocab_size, width]);
        let schedule = Schedule::new(config.head.ddpm_num_steps, settings.solver_steps);
        let told = if settings.rounds_timesteps { Kind::BFloat16 } else { Kind::Float };
        let timesteps = Tensor::from_slice(&schedule.timesteps).to_kind(told);
        Self {
            choices: weights
                .derive(|| embeddings.index_select(0, &weights.backend.upload_slice(&choices)))
                .into(),
            embeddings: embeddings.into(),
            language: language(&weights.under("language_model"), config),
            head: Head::new(
                &weights.under("prediction_head"),
                config,
                &schedule,
                &timesteps,
                settings.guidance,
            ),
            acoustic: Connector::new(
                &weights.under("acoustic_connector"),
                config.acoustic.vae_dim,
                width,
            ),
            semantic: Connector::new(
                &weights.under("semantic_connector"),
                config.semantic.vae_dim,
                width,
            ),
            voice_encoder: Codec::encoder(
                &weights.under("acoustic_tokenizer.encoder"),
                &config.acoustic,
            ),
            decoder: Codec::decoder(&weights.under("acoustic_tokenizer.decoder"), &config.acoustic),
            listener: Codec::encoder(
                &weights.under("semantic_tokenizer.encoder"),
                &config.semantic,
            ),
            bias: weights.exact().get("speech_bias_factor", &[]).into(),
            scale: all.exact().get(SCALE, &[]).into(),
            voice_spread: config.acoustic.fix_std / NOISE_DIVISOR,
        }
    }

    /// Of the weights that a frame reads.
    pub(super) fn frame_bytes(&self) -> usize {
        self.language.bytes() + self.head.bytes() + self.decoder.bytes() + self.listener.bytes()
    }

    /// A voice's mean latent, once it has been brought to the usual loudness.
    pub(super) fn encode_voice(&self, samples: &Tensor) -> Tensor {
        let even = samples * (LOUDNESS / (samples.square().mean(None).sqrt() + 1e-6));
        let peak = even.abs().max();
        let even =
            probe::noted("normalized", even / (&peak + 1e-6).where_scalarother(&peak.gt(1), 1));
        probe::noted("voice_mean", self.voice_encoder.whole(&even.unsqueeze(1)))
    }

    /// `noise` is a normal number for each value, times one for the whole voice.
    pub(super) fn embed_voice(&self, mean: &Tensor, noise: &Tensor) -> Tensor {
        let latents = (mean + noise * self.voice_spread + &*self.bias) * &*self.scale;
        self.acoustic.forward(&probe::noted("voice_feat", latents))
    }
}
