//! Whisper's sizes.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::options::within;

/// The encoder's positions, each two frames of 10 ms.
pub(super) const POSITIONS: i64 = 1500;
pub(super) const WINDOW_FRAMES: i64 = 2 * POSITIONS;

/// `config.json`.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct Config {
    pub(super) d_model: i64,
    pub(super) encoder_layers: i64,
    pub(super) encoder_attention_heads: i64,
    pub(super) encoder_ffn_dim: i64,
    pub(super) decoder_layers: i64,
    pub(super) decoder_attention_heads: i64,
    pub(super) decoder_ffn_dim: i64,
    pub(super) num_mel_bins: i64,
    pub(super) vocab_size: i64,
    pub(super) max_target_positions: i64,
    max_source_positions: i64,
    activation_function: Option<String>,
    pub(super) tie_word_embeddings: Option<bool>,
    /// How many positions are smoothed together when words are timed.
    pub(super) median_filter_width: Option<i64>,
}

impl Config {
    /// One of OpenAI's models, such as `openai/whisper-small`.
    pub(super) fn published(id: &str) -> Option<Self> {
        let size = id.strip_prefix("openai/whisper-")?;
        let (width, layers) = match size.trim_end_matches(".en") {
            "tiny" => (384, 4),
            "base" => (512, 6),
            "small" => (768, 12),
            "medium" => (1024, 24),
            "large" | "large-v2" | "large-v3" | "large-v3-turbo" => (1280, 32),
            _ => return None,
        };
        let is_v3 = size.contains("v3");
        Some(Self {
            d_model: width,
            encoder_layers: layers,
            encoder_attention_heads: width / 64,
            encoder_ffn_dim: 4 * width,
            decoder_layers: if size.ends_with("turbo") { 4 } else { layers },
            decoder_attention_heads: width / 64,
            decoder_ffn_dim: 4 * width,
            num_mel_bins: if is_v3 { 128 } else { 80 },
            vocab_size: 51865 + i64::from(is_v3) - i64::from(size.ends_with(".en")),
            max_target_positions: 448,
            max_source_positions: POSITIONS,
            activation_function: None,
            tie_word_embeddings: None,
            median_filter_width: None,
        })
    }

    /// Whether it has the shape of large-v3-turbo, which was never trained to translate.
    pub(super) fn is_turbo(&self) -> bool {
        (self.d_model, self.encoder_layers, self.decoder_layers) == (1280, 32, 4)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let ranges = [
            ("d_model", self.d_model, 1..=1 << 14),
            ("encoder_layers", self.encoder_layers, 1..=1024),
            ("decoder_layers", self.decoder_layers, 1..=1024),
            ("encoder_attention_heads", self.encoder_attention_heads, 1..=self.d_model),
            ("decoder_attention_heads", self.decoder_attention_heads, 1..=self.d_model),
            ("encoder_ffn_dim", self.encoder_ffn_dim, 1..=1 << 16),
            ("decoder_ffn_dim", self.decoder_ffn_dim, 1..=1 << 16),
            ("num_mel_bins", self.num_mel_bins, 1..=1024),
            ("vocab_size", self.vocab_size, 1..=1 << 20),
            ("max_target_positions", self.max_target_positions, 8..=1 << 14),
            ("max_source_positions", self.max_source_positions, POSITIONS..=POSITIONS),
            ("median_filter_width", self.median_filter_width.unwrap_or(1), 1..=99),
        ];
        for (name, value, range) in ranges {
            within(name, value, range)?;
        }
        let heads = [self.encoder_attention_heads, self.decoder_attention_heads];
        ensure!(
            heads.iter().all(|heads| self.d_model % heads == 0),
            "the heads don't divide d_model"
        );
        let activation = self.activation_function.as_deref().unwrap_or("gelu");
        ensure!(activation == "gelu", "the activation must be gelu, not {activation}");
        Ok(())
    }
}
