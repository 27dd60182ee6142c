//! Audio8's sizes, from `config.json`.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::options::within;
use crate::weights::is_plain_name;

pub(super) const FRAME_SAMPLES: i64 = 2048;
const MAX_WIDTH: i64 = 1 << 14;

/// No published checkpoint sets these otherwise.
const FIXED: [(&str, bool); 5] = [
    ("attention_o_bias", false),
    ("attention_qk_norm", false),
    ("fast_attention_o_bias", false),
    ("fast_attention_qk_norm", false),
    ("norm_fastlayer_input", true),
];

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    pub(super) dim: i64,
    n_layer: i64,
    n_head: i64,
    n_local_heads: i64,
    head_dim: i64,
    intermediate_size: i64,
    attention_qkv_bias: bool,
    fast_dim: i64,
    n_fast_layer: i64,
    fast_n_head: i64,
    fast_n_local_heads: i64,
    fast_head_dim: i64,
    fast_intermediate_size: i64,
    fast_attention_qkv_bias: bool,
    norm_eps: f64,
    rope_base: f64,
    pub(super) max_seq_len: i64,
    pub(super) vocab_size: i64,
    pub(super) codebook_size: i64,
    pub(super) num_codebooks: i64,
    pub(super) semantic_begin_id: i64,
    semantic_end_id: i64,
    pub(super) eos_token_id: i64,
    pub(super) ras_temperature: f64,
    pub(super) ras_top_p: f64,
    pub(super) ras_window_size: i64,
    pub(super) codec_filename: String,
    codec_frame_size: i64,
    pub(super) codec_sample_rate: u32,
    pub(super) codec_latent_dim: i64,
    pub(super) codec_decoder_dim: i64,
    pub(super) codec_encoder_dim: i64,
    codec_encoder_n_layer: i64,
    pub(super) codec_residual_codebook_size: i64,
    codec_post_n_layer: i64,
    pub(super) codec_post_n_head: i64,
    pub(super) codec_post_n_local_heads: i64,
    pub(super) codec_post_intermediate_size: i64,
    codec_pre_n_layer: i64,
    codec_pre_n_head: i64,
    codec_pre_intermediate_size: i64,
}

/// The published model's.
impl Default for Config {
    fn default() -> Self {
        Self {
            dim: 896,
            n_layer: 24,
            n_head: 14,
            n_local_heads: 2,
            head_dim: 64,
            intermediate_size: 4864,
            attention_qkv_bias: true,
            fast_dim: 896,
            n_fast_layer: 4,
            fast_n_head: 14,
            fast_n_local_heads: 2,
            fast_head_dim: 64,
            fast_intermediate_size: 4864,
            fast_attention_qkv_bias: false,
            norm_eps: 1e-6,
            rope_base: 1e6,
            max_seq_len: 2048,
            vocab_size: 155_776,
            codebook_size: 4096,
            num_codebooks: 10,
            semantic_begin_id: 151_678,
            semantic_end_id: 155_773,
            eos_token_id: 151_645,
            ras_temperature: 1.0,
            ras_top_p: 0.9,
            ras_window_size: 10,
            codec_filename: "codec.pth".into(),
            codec_frame_size: FRAME_SAMPLES,
            codec_sample_rate: 44_100,
            codec_latent_dim: 1024,
            codec_decoder_dim: 1536,
            codec_encoder_dim: 64,
            codec_encoder_n_layer: 4,
            codec_residual_codebook_size: 1024,
            codec_post_n_layer: 8,
            codec_post_n_head: 16,
            codec_post_n_local_heads: 8,
            codec_post_intermediate_size: 1216,
            codec_pre_n_layer: 8,
            codec_pre_n_head: 16,
            codec_pre_intermediate_size: 3072,
        }
    }
}

/// One of the five transformers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stack {
    pub(super) width: i64,
    pub(super) layers: i64,
    /// Query heads, key heads, and their width.
    pub(super) heads: [i64; 3],
    pub(super) hidden: i64,
    pub(super) has_bias: bool,
    pub(super) epsilon: f64,
    pub(super) rope_base: f64,
    pub(super) positions: i64,
    /// The codec's have one, and a scale on each branch.
    pub(super) window: Option<i64>,
}

impl Config {
    pub(super) fn read(json: &Value) -> Result<Self> {
        if let Some((name, value)) = FIXED.into_iter().find(|&(name, value)| json[name] == !value) {
            bail!("{name} must be {value}");
        }
        let config = Self::deserialize(json)?;
        config.validate().map(|()| config)
    }

    pub(super) fn slow(&self) -> Stack {
        Stack {
            width: self.dim,
            layers: self.n_layer,
            heads: [self.n_head, self.n_local_heads, self.head_dim],
            hidden: self.intermediate_size,
            has_bias: self.attention_qkv_bias,
            epsilon: self.norm_eps,
            rope_base: self.rope_base,
            positions: self.max_seq_len,
            window: None,
        }
    }

    pub(super) fn fast(&self) -> Stack {
        Stack {
            layers: self.n_fast_layer,
            heads: [self.fast_n_head, self.fast_n_local_heads, self.fast_head_dim],
            hidden: self.fast_intermediate_size,
            has_bias: self.fast_attention_qkv_bias,
            positions: self.num_codebooks,
            ..self.slow()
        }
    }

    /// After the quantizer.
    pub(super) fn post(&self) -> Stack {
        Stack {
            width: self.codec_latent_dim,
            layers: self.codec_post_n_layer,
            heads: [self.codec_post_n_head, self.codec_post_n_local_heads, 64],
            hidden: self.codec_post_intermediate_size,
            has_bias: false,
            epsilon: 1e-5,
            rope_base: 1e4,
            positions: self.max_seq_len,
            window: Some(128),
        }
    }

    /// Before the quantizer.
    pub(super) fn pre(&self) -> Stack {
        Stack {
            layers: self.codec_pre_n_layer,
            heads: [self.codec_pre_n_head, self.codec_pre_n_head, 64],
            hidden: self.codec_pre_intermediate_size,
            ..self.post()
        }
    }

    /// In the codec's encoder, at four steps to a frame.
    pub(super) fn inner(&self) -> Stack {
        let width = 16 * self.codec_encoder_dim;
        Stack {
            width,
            layers: self.codec_encoder_n_layer,
            heads: [width / 64, width / 64, 64],
            hidden: 3 * width,
            positions: 4 * self.max_seq_len,
            window: Some(512),
            ..self.post()
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        within("fast_dim", self.fast_dim, self.dim..=self.dim)?;
        within("max_seq_len", self.max_seq_len, 32..=1 << 15)?;
        within("codec_encoder_dim", self.codec_encoder_dim, 4..=1024)?;
        within("codec_decoder_dim", self.codec_decoder_dim, 16..=MAX_WIDTH)?;
        let stacks = [self.slow(), self.fast(), self.post(), self.pre(), self.inner()];
        for (name, stack) in ["slow", "fast", "post", "pre", "encoder"].into_iter().zip(stacks) {
            let Stack { width, layers, heads: [heads, key_heads, head_width], hidden, .. } = stack;
            for size in [width, layers, heads, key_heads, head_width, hidden / 8] {
                ensure!(
                    (1..=MAX_WIDTH).contains(&size),
                    "a size of the {name} transformer is out of range"
                );
            }
            ensure!(
                width % 8 == 0 && heads % key_heads == 0 && head_width % 2 == 0,
                "the {name} transformer's sizes don't divide evenly"
            );
        }
        let vocabulary = within("vocab_size", self.vocab_size, 2..=1 << 22)?;
        let size = within("codebook_size", self.codebook_size, 1..=vocabulary.min(1 << 16))?;
        let first = within("semantic_begin_id", self.semantic_begin_id, 0..=vocabulary - size)?;
        within("semantic_end_id", self.semantic_end_id, first + size - 1..=first + size - 1)?;
        within("eos_token_id", self.eos_token_id, 0..=vocabulary - 1)?;
        within("num_codebooks", self.num_codebooks, 2..=64)?;
        within("codec_residual_codebook_size", self.codec_residual_codebook_size, 1..=size)?;
        within("codec_frame_size", self.codec_frame_size, FRAME_SAMPLES..=FRAME_SAMPLES)?;
        within("codec_sample_rate", self.codec_sample_rate, 8_000..=192_000)?;
        within("norm_eps", self.norm_eps, 1e-12..=1.0)?;
        within("rope_base", self.rope_base, 1.0..=1e12)?;
        within("ras_temperature", self.ras_temperature, 1e-5..=100.0)?;
        within("ras_top_p", self.ras_top_p, 0.0..=1.0)?;
        within("ras_window_size", self.ras_window_size, 0..=1024)?;
        ensure!(is_plain_name(&self.codec_filename), "codec_filename is no file beside it");
        Ok(())
    }
}
