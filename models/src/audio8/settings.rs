//! What the user asks of Audio8. The defaults are the checkpoint's.

use anyhow::{Result, ensure};
use pipeline_stage::protocol::Values;
use serde::Deserialize;

use super::config::Config;
use super::mode::Mode;
use super::sampler::{Filter, Sampling};
use crate::backend::Backend;
use crate::options::{Options, within};
use crate::voices::VoiceCache;

const COLDEST: f64 = 1e-5;

/// `generation_config.json`.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Generation {
    do_sample: bool,
    temperature: f64,
    top_p: f64,
    top_k: i64,
    max_new_tokens: i64,
}

impl Default for Generation {
    fn default() -> Self {
        Self { do_sample: true, temperature: 0.7, top_p: 0.9, top_k: 50, max_new_tokens: 512 }
    }
}

impl Generation {
    /// transformers writes null for what is not set.
    pub(super) fn read(mut json: Values) -> Result<Self> {
        json.retain(|_, value| !value.is_null());
        Ok(serde_json::from_value(json.into())?)
    }
}

pub(super) struct Settings {
    pub(super) mode: Mode,
    pub(super) sampling: Sampling,
    /// The most frames.
    pub(super) limit: i64,
    /// Whether the user gave `--max-new`.
    pub(super) is_limit_users: bool,
    pub(super) is_forced: bool,
    /// What is said in a voice whose row doesn't tell.
    pub(super) voice_text: String,
    pub(super) streams_audio: bool,
    pub(super) is_continuous: bool,
    pub(super) keeps_voices: bool,
    pub(super) is_timed: bool,
}

impl Settings {
    pub(super) fn new(
        options: &Options,
        config: &Config,
        usual: &Generation,
        backend: Backend,
    ) -> Result<Self> {
        let mode = options.get("mode")?.unwrap_or(Mode::best(backend));
        ensure!(
            mode.runs_on(backend),
            "that mode needs a GPU, and for fused kernels half precision on Ampere or later"
        );
        let temperature = options.get("temperature")?.unwrap_or(if usual.do_sample {
            usual.temperature
        } else {
            0.0
        });
        let temperature = within("temperature", temperature, 0.0..=100.0)?;
        let top_p = within("top_p", options.get("top_p")?.unwrap_or(usual.top_p), 0.0..=1.0)?;
        let top_k = within("top_k", options.get("top_k")?.unwrap_or(usual.top_k), 1..=1 << 22)?;
        let frames = |name| options.within(name, 1..=config.max_seq_len - 1);
        let (forced, most) = (frames("forced_length")?, frames("max_new_tokens")?);
        Ok(Self {
            mode,
            sampling: Sampling {
                usual: Filter { temperature: temperature.max(COLDEST), top_p },
                on_repeat: Filter { temperature: config.ras_temperature, top_p: config.ras_top_p },
                top_k: if temperature == 0.0 { 1 } else { top_k },
                window: config.ras_window_size,
            },
            limit: forced.or(most).unwrap_or(usual.max_new_tokens.clamp(1, config.max_seq_len - 1)),
            is_limit_users: most.is_some(),
            is_forced: forced.is_some(),
            voice_text: options.get("voice_text")?.unwrap_or_default(),
            streams_audio: options.get("stream")?.unwrap_or(false),
            is_continuous: options.get("continuous")?.unwrap_or(true),
            keeps_voices: VoiceCache::is_wanted(options)?,
            is_timed: options.get("timing")?.unwrap_or(false),
        })
    }
}
