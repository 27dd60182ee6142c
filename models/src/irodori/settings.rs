//! What the user asks of Irodori. The defaults are upstream's.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

use super::config::CodecConfig;
use super::network::VOICE_FRAMES;
use crate::options::Options;
use crate::voices::VoiceLimit;

/// Ten times what it was trained on.
const MAX_SECONDS: f64 = 300.0;
const MAX_SCALE: f64 = 100.0;

/// How a guided step treats the text and the speaker.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// It drops each by itself.
    Independent,
    /// It drops both together.
    Joint,
    /// It drops one, and the next step the other.
    Alternating,
}

/// Multiplies the speaker's keys and values in the first layers and steps.
#[derive(Debug, Clone, Copy)]
pub(super) struct SpeakerBoost {
    pub(super) scale: f64,
    pub(super) from_t: f32,
    pub(super) layers: i64,
}

#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub(super) steps: usize,
    pub(super) samples: i64,
    pub(super) frames: i64,
    /// Whether the user gave `--seconds`.
    pub(super) is_length_users: bool,
    pub(super) is_forced: bool,
    pub(super) trims: bool,
    pub(super) voice_limit: VoiceLimit,
    /// The text's and the speaker's. Zero is off.
    pub(super) guidance: [f64; 2],
    pub(super) mode: Mode,
    pub(super) guided: RangeInclusive<f32>,
    pub(super) truncation: f64,
    /// `k` and `sigma`.
    pub(super) rescale: Option<(f64, f64)>,
    pub(super) boost: Option<SpeakerBoost>,
}

impl Settings {
    pub(super) fn new(options: &Options, codec: &CodecConfig) -> Result<Self> {
        let (rate, hop) = (f64::from(codec.sample_rate), codec.hop());
        let seconds = options.within("seconds", 0.001..=MAX_SECONDS)?;
        let forced = options.within("forced_length", 1..=(MAX_SECONDS * rate) as i64 / hop)?;
        let samples = forced.map_or((seconds.unwrap_or(30.0) * rate) as i64, |frames| frames * hop);

        let mode = match options.get::<String>("guidance_mode")?.as_deref() {
            None | Some("independent") => Mode::Independent,
            Some("joint") => Mode::Joint,
            Some("alternating") => Mode::Alternating,
            Some(other) => {
                bail!("guidance_mode must be independent, joint or alternating, not {other:?}")
            }
        };
        let text = options.within("text_guidance", 0.0..=MAX_SCALE)?.unwrap_or(3.0);
        let speaker = options.within("speaker_guidance", 0.0..=MAX_SCALE)?;
        let speaker = speaker.unwrap_or(if mode == Mode::Joint { text } else { 5.0 });
        ensure!(
            mode != Mode::Joint || text == speaker || text.min(speaker) == 0.0,
            "joint guidance has one scale, and text_guidance is {text} and speaker_guidance {speaker}"
        );
        let time = |name, default| options.within(name, 0.0..=1.0).map(|it| it.unwrap_or(default));
        let guided = time("guidance_min_t", 0.5)?..=time("guidance_max_t", 1.0)?;
        ensure!(!guided.is_empty(), "guidance_min_t is above guidance_max_t");

        let positive = |name| options.within(name, 0.001..=MAX_SCALE);
        let (k, sigma) = (positive("rescale_k")?, positive("rescale_sigma")?);
        ensure!(k.is_some() == sigma.is_some(), "rescale_k and rescale_sigma go together");
        let from_t = time("speaker_kv_min_t", 0.9)?;
        let layers = options.within("speaker_kv_max_layers", 0..=1024)?.unwrap_or(i64::MAX);
        Ok(Self {
            steps: options.within("steps", 1..=1000)?.unwrap_or(40),
            samples,
            frames: (samples + hop - 1) / hop,
            is_length_users: seconds.is_some(),
            is_forced: forced.is_some(),
            voice_limit: VoiceLimit {
                samples: (VOICE_FRAMES * hop) as usize,
                sample_rate: codec.sample_rate,
            },
            trims: options.get("trim_tail")?.unwrap_or(true) && forced.is_none(),
            guidance: [text, speaker],
            mode,
            guided,
            truncation: positive("truncation_factor")?.unwrap_or(1.0),
            rescale: k.zip(sigma),
            boost: positive("speaker_kv_scale")?.map(|scale| SpeakerBoost {
                scale,
                from_t,
                layers,
            }),
        })
    }

    /// Where each step starts, and then where the last one ends. At 1 there is only noise.
    pub(super) fn times(&self) -> Vec<f32> {
        let time = |step| (1.0 - step as f64 / self.steps as f64) as f32 * 0.999;
        (0..=self.steps).map(time).collect()
    }
}
