//! VibeVoice's sizes, from `config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::options::within;

const MAX_WIDTH: i64 = 1 << 14;

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct Config {
    #[serde(rename = "decoder_config")]
    pub(super) language: Language,
    #[serde(rename = "acoustic_tokenizer_config")]
    pub(super) acoustic: Codec,
    #[serde(rename = "semantic_tokenizer_config")]
    pub(super) semantic: Codec,
    #[serde(rename = "diffusion_head_config")]
    pub(super) head: Head,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct Language {
    pub(super) hidden_size: i64,
    pub(super) num_hidden_layers: i64,
    pub(super) num_attention_heads: i64,
    pub(super) num_key_value_heads: i64,
    pub(super) intermediate_size: i64,
    pub(super) vocab_size: i64,
    pub(super) rope_theta: f64,
    pub(super) rms_norm_eps: f64,
    pub(super) max_position_embeddings: i64,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct Codec {
    pub(super) vae_dim: i64,
    pub(super) encoder_n_filters: i64,
    /// From the latent's side on, like the decoder's.
    pub(super) encoder_ratios: Vec<i64>,
    encoder_depths: String,
    decoder_n_filters: Option<i64>,
    decoder_ratios: Option<Vec<i64>>,
    decoder_depths: Option<String>,
    pub(super) layernorm_eps: f64,
    pub(super) fix_std: f64,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct Head {
    hidden_size: i64,
    pub(super) head_layers: i64,
    head_ffn_ratio: f64,
    latent_size: i64,
    pub(super) rms_norm_eps: f64,
    pub(super) ddpm_num_steps: i64,
    pub(super) ddpm_num_inference_steps: i64,
}

impl Head {
    pub(super) fn hidden(&self) -> i64 {
        (self.hidden_size as f64 * self.head_ffn_ratio) as i64
    }
}

fn depths(text: &str) -> Vec<i64> {
    text.split('-').map(|depth| depth.parse().unwrap_or(-1)).collect()
}

impl Codec {
    /// Each stage's blocks, from the samples' side on.
    pub(super) fn encoder_depths(&self) -> Vec<i64> {
        depths(&self.encoder_depths)
    }

    /// From the latent's side on.
    pub(super) fn decoder_depths(&self) -> Vec<i64> {
        self.decoder_depths
            .as_deref()
            .map_or_else(|| self.encoder_depths().into_iter().rev().collect(), depths)
    }

    pub(super) fn decoder_ratios(&self) -> &[i64] {
        self.decoder_ratios.as_ref().unwrap_or(&self.encoder_ratios)
    }

    pub(super) fn decoder_filters(&self) -> i64 {
        self.decoder_n_filters.unwrap_or(self.encoder_n_filters)
    }

    fn validate(&self) -> Result<()> {
        let halves = [
            (&self.encoder_ratios[..], self.encoder_depths(), self.encoder_n_filters),
            (self.decoder_ratios(), self.decoder_depths(), self.decoder_filters()),
        ];
        for (ratios, depths, filters) in halves {
            let stages = within("the number of ratios", ratios.len(), 1..=8)?;
            within("the number of depths", depths.len(), stages + 1..=stages + 1)?;
            within("the filters", filters, 2..=MAX_WIDTH >> stages)?;
            ratios.iter().try_for_each(|&ratio| within("a ratio", ratio, 1..=64).map(drop))?;
            depths.iter().try_for_each(|&depth| within("a depth", depth, 0..=64).map(drop))?;
        }
        within("vae_dim", self.vae_dim, 2..=MAX_WIDTH)?;
        within("layernorm_eps", self.layernorm_eps, 1e-12..=1.0)?;
        within("fix_std", self.fix_std, 0.0..=100.0).map(drop)
    }
}

impl Config {
    pub(super) fn published() -> Self {
        let semantic = Codec {
            vae_dim: 128,
            encoder_n_filters: 32,
            encoder_ratios: vec![8, 5, 5, 4, 2, 2],
            encoder_depths: "3-3-3-3-3-3-8".into(),
            decoder_n_filters: None,
            decoder_ratios: None,
            decoder_depths: None,
            layernorm_eps: 1e-5,
            fix_std: 0.0,
        };
        Self {
            language: Language {
                hidden_size: 1536,
                num_hidden_layers: 28,
                num_attention_heads: 12,
                num_key_value_heads: 2,
                intermediate_size: 8960,
                vocab_size: 151_936,
                rope_theta: 1e6,
                rms_norm_eps: 1e-6,
                max_position_embeddings: 65_536,
            },
            acoustic: Codec {
                vae_dim: 64,
                decoder_n_filters: Some(32),
                decoder_ratios: Some(semantic.encoder_ratios.clone()),
                fix_std: 0.5,
                ..semantic.clone()
            },
            semantic,
            head: Head {
                hidden_size: 1536,
                head_layers: 4,
                head_ffn_ratio: 3.0,
                latent_size: 64,
                rms_norm_eps: 1e-5,
                ddpm_num_steps: 1000,
                ddpm_num_inference_steps: 20,
            },
        }
    }

    pub(super) fn read(json: &Value) -> Result<Self> {
        let codec = json!({"causal": true, "conv_norm": "none", "conv_bias": true, "pad_mode": "constant",
            "layernorm": "RMSNorm", "mixer_layer": "depthwise_conv", "disable_last_norm": true});
        let only = [
            ("acoustic_tokenizer_config", &codec),
            ("acoustic_tokenizer_config", &json!({"std_dist_type": "gaussian"})),
            ("semantic_tokenizer_config", &codec),
            ("semantic_tokenizer_config", &json!({"std_dist_type": "none"})),
            (
                "diffusion_head_config",
                &json!({"prediction_type": "v_prediction", "ddpm_beta_schedule": "cosine"}),
            ),
            ("decoder_config", &json!({"tie_word_embeddings": true, "rope_scaling": null})),
        ];
        for (section, switches) in only {
            for (name, wanted) in switches.as_object().into_iter().flatten() {
                if let Some(given) = json[section].get(name).filter(|&given| given != wanted) {
                    bail!("{section}.{name} must be {wanted}, not {given}");
                }
            }
        }
        let config = Self::deserialize(json)?;
        config.validate().map(|()| config)
    }

    /// Samples in a frame.
    pub(super) fn hop(&self) -> i64 {
        self.acoustic.encoder_ratios.iter().product()
    }

    /// Query heads, key heads, and their width.
    pub(super) fn heads(&self) -> [i64; 3] {
        let Language { hidden_size, num_attention_heads: heads, num_key_value_heads, .. } =
            self.language;
        [heads, num_key_value_heads, hidden_size / heads]
    }

    fn validate(&self) -> Result<()> {
        let Self { language, acoustic, semantic, head } = self;
        acoustic.validate().context("acoustic_tokenizer_config")?;
        semantic.validate().context("semantic_tokenizer_config")?;
        let hop = within("the product of the ratios", self.hop(), 2..=1 << 15)?;
        let others = [acoustic.decoder_ratios(), &semantic.encoder_ratios];
        ensure!(
            others.iter().all(|it| it.iter().product::<i64>() == hop),
            "the codecs' frames differ in length"
        );

        let width = within("hidden_size", language.hidden_size, 2..=MAX_WIDTH)?;
        let heads = within("num_attention_heads", language.num_attention_heads, 1..=width)?;
        let key_heads = within("num_key_value_heads", language.num_key_value_heads, 1..=heads)?;
        ensure!(
            width % (2 * heads) == 0 && heads % key_heads == 0,
            "the heads don't divide evenly"
        );
        within("num_hidden_layers", language.num_hidden_layers, 1..=256)?;
        within("intermediate_size", language.intermediate_size, 1..=8 * MAX_WIDTH)?;
        within("vocab_size", language.vocab_size, 4..=1 << 22)?;
        within("rope_theta", language.rope_theta, 1.0..=1e12)?;
        within("max_position_embeddings", language.max_position_embeddings, 64..=1 << 18)?;
        within("rms_norm_eps", language.rms_norm_eps.min(head.rms_norm_eps), 1e-12..=1.0)?;
        within("the head's hidden_size", head.hidden_size, width..=width)?;
        within("latent_size", head.latent_size, acoustic.vae_dim..=acoustic.vae_dim)?;
        within("head_layers", head.head_layers, 1..=256)?;
        within("the head's hidden width", head.hidden(), 1..=8 * MAX_WIDTH)?;
        within("ddpm_num_steps", head.ddpm_num_steps, 2..=100_000).map(drop)
    }
}
