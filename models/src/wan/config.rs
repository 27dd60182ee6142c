//! The sizes of Wan's three networks, from their configs. A key that is left out has the value
//! that it has in the published 1.3B model.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::INDEX;
use crate::options::within;
use crate::weights::Files;

const MAX_WIDTH: i64 = 1 << 15;
const MAX_LAYERS: i64 = 256;
const SCHEDULER: &str = "scheduler/scheduler_config.json";

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Config {
    pub(super) text: TextConfig,
    pub(super) dit: DitConfig,
    pub(super) vae: VaeConfig,
    pub(super) scheduler: SchedulerConfig,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct TextConfig {
    pub(super) vocab_size: i64,
    pub(super) d_model: i64,
    pub(super) d_kv: i64,
    pub(super) d_ff: i64,
    pub(super) num_heads: i64,
    pub(super) num_layers: i64,
    pub(super) relative_attention_num_buckets: i64,
    pub(super) relative_attention_max_distance: i64,
    pub(super) layer_norm_epsilon: f64,
}

impl Default for TextConfig {
    fn default() -> Self {
        Self {
            vocab_size: 256_384,
            d_model: 4096,
            d_kv: 64,
            d_ff: 10_240,
            num_heads: 64,
            num_layers: 24,
            relative_attention_num_buckets: 32,
            relative_attention_max_distance: 128,
            layer_norm_epsilon: 1e-6,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct DitConfig {
    pub(super) num_layers: i64,
    pub(super) num_attention_heads: i64,
    pub(super) attention_head_dim: i64,
    pub(super) ffn_dim: i64,
    pub(super) freq_dim: i64,
    pub(super) text_dim: i64,
    pub(super) in_channels: i64,
    /// In frames, rows and columns.
    pub(super) patch_size: [i64; 3],
    pub(super) rope_max_seq_len: i64,
    pub(super) eps: f64,
}

impl Default for DitConfig {
    fn default() -> Self {
        Self {
            num_layers: 30,
            num_attention_heads: 12,
            attention_head_dim: 128,
            ffn_dim: 8960,
            freq_dim: 256,
            text_dim: 4096,
            in_channels: 16,
            patch_size: [1, 2, 2],
            rope_max_seq_len: 1024,
            eps: 1e-6,
        }
    }
}

impl DitConfig {
    pub(super) fn width(&self) -> i64 {
        self.num_attention_heads * self.attention_head_dim
    }

    /// The values of a latent in one token.
    pub(super) fn patch_values(&self) -> i64 {
        self.in_channels * self.patch_size.iter().product::<i64>()
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct VaeConfig {
    pub(super) base_dim: i64,
    pub(super) z_dim: i64,
    dim_mult: Vec<i64>,
    pub(super) num_res_blocks: i64,
    #[serde(rename = "temperal_downsample")]
    halves_time: Vec<bool>,
    pub(super) latents_mean: Vec<f32>,
    pub(super) latents_std: Vec<f32>,
}

impl Default for VaeConfig {
    fn default() -> Self {
        Self {
            base_dim: 96,
            z_dim: 16,
            dim_mult: vec![1, 2, 4, 4],
            num_res_blocks: 2,
            halves_time: vec![false, true, true],
            latents_mean: vec![
                -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134,
                -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
            ],
            latents_std: vec![
                2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526,
                2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916,
            ],
        }
    }
}

/// One size of frame in the decoder.
pub(super) struct Level {
    pub(super) inputs: i64,
    pub(super) channels: i64,
    /// Unless it is the last, whether it ends by doubling time as well as space.
    pub(super) doubles_time: Option<bool>,
}

impl VaeConfig {
    pub(super) fn levels(&self) -> Vec<Level> {
        let mut doubles_time = self.halves_time.iter().rev().copied();
        let mut before = None;
        let level = |times: &i64| {
            let channels = self.base_dim * times;
            let inputs = before.replace(channels / 2).unwrap_or(channels);
            Level { inputs, channels, doubles_time: doubles_time.next() }
        };
        self.dim_mult.iter().rev().map(level).collect()
    }

    /// The pixels of a side for each of the latent's.
    pub(super) fn space_factor(&self) -> i64 {
        1 << self.halves_time.len()
    }

    /// The frames for each of the latent's but its first.
    pub(super) fn time_factor(&self) -> i64 {
        1 << self.halves_time.iter().filter(|&&halves| halves).count()
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct SchedulerConfig {
    pub(super) flow_shift: f64,
}

impl Default for SchedulerConfig {
    fn default() -> Self {
        Self { flow_shift: 3.0 }
    }
}

/// The first of these settings that `config` has otherwise.
fn departure(config: &Value, expected: &Value) -> Option<String> {
    expected.as_object()?.iter().find_map(|(key, value)| {
        let own = config.get(key).filter(|own| !own.is_null() && *own != value)?;
        Some(format!("{key} is {own}, and not {value}"))
    })
}

fn part<T: DeserializeOwned>(files: &Files, name: &str, expected: &Value) -> Result<T> {
    let config: Value = files.json(name)?.with_context(|| {
        format!(
            "it has no {name}; give a whole pipeline in diffusers' layout, such as {}",
            super::MODEL_ID
        )
    })?;
    if let Some(departure) = departure(&config, expected) {
        anyhow::bail!("{name}: {departure}; only Wan 2.1's text-to-video models are built in");
    }
    serde_json::from_value(config).context(name.to_string())
}

impl Config {
    /// Also returns a warning if the model names a sampler that is not ours.
    pub(super) fn read(files: &Files) -> Result<(Self, Option<String>)> {
        let one_stage = json!({"_class_name": "WanPipeline", "boundary_ratio": null, "expand_timesteps": false});
        part::<Value>(files, INDEX, &one_stage)?;
        let text = json!({"model_type": "umt5", "feed_forward_proj": "gated-gelu"});
        let dit = json!({"image_dim": null, "added_kv_proj_dim": null, "cross_attn_norm": true, "qk_norm": "rms_norm_across_heads"});
        let vae = json!({"is_residual": false, "patch_size": null, "decoder_base_dim": null});
        let scheduler: Value = files.json(SCHEDULER)?.unwrap_or(json!({}));
        let ours = json!({
            "_class_name": "UniPCMultistepScheduler", "solver_order": 2, "solver_type": "bh2",
            "use_flow_sigmas": true, "use_dynamic_shifting": false, "num_train_timesteps": 1000,
        });
        let warning = departure(&scheduler, &ours)
            .map(|departure| format!("{SCHEDULER} is not followed: {departure}"));
        let config = Self {
            text: part(files, "text_encoder/config.json", &text)?,
            dit: part(files, "transformer/config.json", &dit)?,
            vae: part(files, "vae/config.json", &vae)?,
            scheduler: serde_json::from_value(scheduler).context(SCHEDULER)?,
        };
        config.check().context("its configs don't describe a model that we can run")?;
        Ok((config, warning))
    }

    fn check(&self) -> Result<()> {
        let Self { text, dit, vae, scheduler } = self;
        let sizes = [
            ("vocab_size", text.vocab_size, 1 << 22),
            ("d_model", text.d_model, MAX_WIDTH),
            ("d_kv", text.d_kv, 1024),
            ("d_ff", text.d_ff, 4 * MAX_WIDTH),
            ("num_heads", text.num_heads, 1024),
            ("num_layers", text.num_layers, MAX_LAYERS),
            ("num_layers", dit.num_layers, MAX_LAYERS),
            ("num_attention_heads", dit.num_attention_heads, 1024),
            ("attention_head_dim", dit.attention_head_dim, 1024),
            ("ffn_dim", dit.ffn_dim, 4 * MAX_WIDTH),
            ("freq_dim", dit.freq_dim, MAX_WIDTH),
            ("rope_max_seq_len", dit.rope_max_seq_len, 1 << 20),
            ("a patch's frames", dit.patch_size[0], 1),
            ("a patch's height", dit.patch_size[1], 8),
            ("a patch's width", dit.patch_size[2], 8),
            ("base_dim", vae.base_dim, 1024),
            ("z_dim", vae.z_dim, 1024),
            ("num_res_blocks", vae.num_res_blocks, 16),
            ("the length of dim_mult", vae.dim_mult.len() as i64, 6),
        ];
        let multiples = vae.dim_mult.iter().map(|&times| ("dim_mult", times, 32));
        for (name, size, most) in sizes.into_iter().chain(multiples) {
            within(name, size, 1..=most)?;
        }
        let buckets = within(
            "relative_attention_num_buckets",
            text.relative_attention_num_buckets,
            4..=1024,
        )?;
        within(
            "relative_attention_max_distance",
            text.relative_attention_max_distance,
            buckets / 4 + 1..=1 << 20,
        )?;
        within("flow_shift", scheduler.flow_shift, super::settings::SHIFTS)?;
        ensure!(
            dit.attention_head_dim % 2 == 0 && dit.freq_dim % 2 == 0,
            "attention_head_dim and freq_dim must be even"
        );
        let pairs = [
            ("text_dim", dit.text_dim, "d_model", text.d_model),
            ("in_channels", dit.in_channels, "z_dim", vae.z_dim),
            ("the length of latents_mean", vae.latents_mean.len() as i64, "z_dim", vae.z_dim),
            ("the length of latents_std", vae.latents_std.len() as i64, "z_dim", vae.z_dim),
            (
                "the length of temperal_downsample",
                vae.halves_time.len() as i64,
                "that of dim_mult less one",
                vae.dim_mult.len() as i64 - 1,
            ),
        ];
        for (one, size, other, wanted) in pairs {
            ensure!(size == wanted, "{one} is {size}, and {other} is {wanted}");
        }
        Ok(())
    }
}
