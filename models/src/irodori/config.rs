//! The sizes of the model, from its checkpoint's header, and of its codec, from that one's.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::options::within;

/// Later checkpoints have this latent, with other text rules and an extra speaker token.
const V2_LATENT_DIM: i64 = 32;
const MAX_WIDTH: i64 = 1 << 14;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    pub(super) latent_dim: i64,
    latent_patch_size: i64,
    model_dim: i64,
    num_layers: i64,
    num_heads: i64,
    mlp_ratio: f64,
    text_mlp_ratio: Option<f64>,
    speaker_mlp_ratio: Option<f64>,
    pub(super) text_vocab_size: i64,
    pub(super) text_tokenizer_repo: String,
    pub(super) text_add_bos: bool,
    text_dim: i64,
    text_layers: i64,
    text_heads: i64,
    speaker_dim: i64,
    speaker_layers: i64,
    speaker_heads: i64,
    speaker_patch_size: i64,
    pub(super) timestep_embed_dim: i64,
    pub(super) adaln_rank: i64,
    pub(super) norm_eps: f64,
    pub(super) max_text_len: i64,
    /// The frames that it was trained on.
    pub(super) fixed_target_latent_steps: Option<i64>,
}

/// What a header that leaves a key out means by it.
impl Default for Config {
    fn default() -> Self {
        Self {
            latent_dim: 128,
            latent_patch_size: 1,
            model_dim: 1280,
            num_layers: 12,
            num_heads: 20,
            mlp_ratio: 2.875,
            text_mlp_ratio: None,
            speaker_mlp_ratio: None,
            text_vocab_size: 99_574,
            text_tokenizer_repo: "llm-jp/llm-jp-3-150m".into(),
            text_add_bos: true,
            text_dim: 512,
            text_layers: 10,
            text_heads: 8,
            speaker_dim: 768,
            speaker_layers: 8,
            speaker_heads: 12,
            speaker_patch_size: 1,
            timestep_embed_dim: 512,
            adaln_rank: 192,
            norm_eps: 1e-5,
            max_text_len: 256,
            fixed_target_latent_steps: None,
        }
    }
}

/// One of the three transformers.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub(super) width: i64,
    pub(super) layers: i64,
    pub(super) heads: i64,
    pub(super) hidden: i64,
}

impl Config {
    pub(super) fn published() -> Self {
        Self {
            text_mlp_ratio: Some(2.6),
            speaker_mlp_ratio: Some(2.6),
            fixed_target_latent_steps: Some(750),
            ..Self::default()
        }
    }

    pub(super) fn read(metadata: &Value) -> Result<Self> {
        let json = metadata["config_json"]
            .as_str()
            .context("its header has no config_json, which Irodori's converter writes")?;
        let config: Self = serde_json::from_str(json).context("config_json")?;
        config.validate().context("config_json")?;
        Ok(config)
    }

    fn stack(&self, [width, layers, heads]: [i64; 3], ratio: Option<f64>) -> Stack {
        let hidden = (width as f64 * ratio.unwrap_or(self.mlp_ratio)) as i64;
        Stack { width, layers, heads, hidden }
    }

    pub(super) fn dit(&self) -> Stack {
        self.stack([self.model_dim, self.num_layers, self.num_heads], None)
    }

    pub(super) fn text(&self) -> Stack {
        self.stack([self.text_dim, self.text_layers, self.text_heads], self.text_mlp_ratio)
    }

    pub(super) fn speaker(&self) -> Stack {
        let sizes = [self.speaker_dim, self.speaker_layers, self.speaker_heads];
        self.stack(sizes, self.speaker_mlp_ratio)
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            self.latent_dim != V2_LATENT_DIM,
            "this is Irodori v2 or later, and only the first release is built in"
        );
        for (name, Stack { width, layers, heads, hidden }) in [
            ("DiT", self.dit()),
            ("text encoder", self.text()),
            ("speaker encoder", self.speaker()),
        ] {
            within(&format!("the {name}'s width"), width, 1..=MAX_WIDTH)?;
            within(&format!("the {name}'s layers"), layers, 1..=256)?;
            within(&format!("the {name}'s heads"), heads, 1..=width)?;
            within(&format!("the {name}'s hidden width"), hidden, 1..=8 * MAX_WIDTH)?;
            ensure!(width % (2 * heads) == 0, "the {name}'s heads must have an even width");
        }
        within("latent_patch_size", self.latent_patch_size, 1..=1)?;
        within("speaker_patch_size", self.speaker_patch_size, 1..=1)?;
        within("latent_dim", self.latent_dim, 1..=MAX_WIDTH)?;
        within("text_vocab_size", self.text_vocab_size, 1..=1 << 22)?;
        within("timestep_embed_dim", self.timestep_embed_dim, 2..=MAX_WIDTH)?;
        ensure!(self.timestep_embed_dim % 2 == 0, "timestep_embed_dim must be even");
        within("adaln_rank", self.adaln_rank, 1..=MAX_WIDTH)?;
        within("norm_eps", self.norm_eps, 1e-12..=1.0)?;
        within("max_text_len", self.max_text_len, 1..=1 << 13).map(drop)
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct CodecConfig {
    pub(super) encoder_dim: i64,
    pub(super) encoder_rates: Vec<i64>,
    /// The width between the latent and the stages.
    #[serde(rename = "latent_dim")]
    inner_dim: Option<i64>,
    pub(super) decoder_dim: i64,
    pub(super) decoder_rates: Vec<i64>,
    /// The model's `latent_dim`.
    pub(super) codebook_dim: i64,
    pub(super) sample_rate: u32,
}

impl CodecConfig {
    pub(super) fn published() -> Self {
        Self {
            encoder_dim: 64,
            encoder_rates: vec![2, 8, 10, 12],
            inner_dim: Some(1024),
            decoder_dim: 1536,
            decoder_rates: vec![12, 10, 8, 2],
            codebook_dim: 128,
            sample_rate: 48_000,
        }
    }

    pub(super) fn read(metadata: &Value) -> Result<Self> {
        let config =
            Self::deserialize(&metadata["kwargs"]).context("its metadata is not DACVAE's")?;
        for rates in [&config.encoder_rates, &config.decoder_rates] {
            within("the number of rates", rates.len(), 1..=8)?;
            let is_sound = |rate: &i64| (2..=32).contains(rate) && rate % 2 == 0;
            ensure!(rates.iter().all(is_sound), "its rates must be even and at most 32");
        }
        let hop = within("the product of its rates", config.hop(), 2..=1 << 14)?;
        ensure!(
            config.decoder_rates.iter().product::<i64>() == hop,
            "its two sets of rates differ"
        );
        within("encoder_dim", config.encoder_dim, 1..=1024)?;
        within("decoder_dim", config.decoder_dim, 1 << config.decoder_rates.len()..=MAX_WIDTH)?;
        within("latent_dim", config.inner_dim(), 1..=MAX_WIDTH)?;
        within("sample_rate", config.sample_rate, 8_000..=192_000)?;
        Ok(config)
    }

    pub(super) fn inner_dim(&self) -> i64 {
        self.inner_dim.unwrap_or(self.encoder_dim << self.encoder_rates.len())
    }

    /// Samples in a frame.
    pub(super) fn hop(&self) -> i64 {
        self.encoder_rates.iter().product()
    }
}
