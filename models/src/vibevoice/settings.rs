//! What the user asks of VibeVoice. The defaults are upstream's.

use anyhow::Result;
use tch::Kind;

use super::config::Config;
use super::{RATE, VOICE_SAMPLES};
use crate::backend::Backend;
use crate::options::{Options, within};
use crate::voices::{VoiceCache, VoiceLimit};

const MAX_SOLVER_STEPS: i64 = 200;

pub(super) struct Settings {
    pub(super) solver_steps: i64,
    pub(super) guidance: f64,
    /// It was trained in bf16, with its timesteps rounded to that.
    pub(super) rounds_timesteps: bool,
    /// A row may take this many steps for each token of its prompt.
    pub(super) length_factor: f64,
    pub(super) is_length_factor_users: bool,
    pub(super) most_steps: Option<i64>,
    pub(super) forced_frames: Option<i64>,
    pub(super) voice_limit: VoiceLimit,
    pub(super) keeps_voices: bool,
    pub(super) is_timed: bool,
}

impl Settings {
    pub(super) fn new(options: &Options, config: &Config, backend: Backend) -> Result<Self> {
        let steps = options.get("ddpm_steps")?.unwrap_or(config.head.ddpm_num_inference_steps);
        let length = |name| options.within(name, 1..=config.language.max_position_embeddings - 1);
        let length_factor = options.within("length_factor", 0.01..=100.0)?;
        // It always streams.
        options.get::<bool>("stream")?;
        Ok(Self {
            solver_steps: within(
                "ddpm_steps",
                steps,
                1..=MAX_SOLVER_STEPS.min(config.head.ddpm_num_steps - 1),
            )?,
            guidance: options.within("cfg_scale", 0.0..=100.0)?.unwrap_or(1.3),
            rounds_timesteps: backend.kind == Kind::BFloat16,
            length_factor: length_factor.unwrap_or(2.0),
            is_length_factor_users: length_factor.is_some(),
            most_steps: length("max_new_tokens")?,
            forced_frames: length("forced_length")?,
            voice_limit: VoiceLimit { samples: VOICE_SAMPLES, sample_rate: RATE },
            keeps_voices: VoiceCache::is_wanted(options)?,
            is_timed: options.get("timing")?.unwrap_or(false),
        })
    }
}
