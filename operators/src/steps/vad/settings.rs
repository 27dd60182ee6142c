//! The settings of `vad`, and the utterances that they make of what was heard.

use std::fmt;
use std::ops::Range;

use pipeline_vad::{Activity, Limits, Rules, SAMPLE_RATE};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Finds the utterances in a recording. The defaults are Silero's, and `docs/vad.md` has their meanings.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Vad {
    min_seconds: f64,
    max_seconds: Option<f64>,
    max_pause_seconds: f64,
    threshold: f64,
    min_speech_seconds: f64,
    min_silence_seconds: f64,
    pad_seconds: f64,
    /// With none, the channels are averaged.
    pub(super) channel: Option<usize>,
}

impl Default for Vad {
    fn default() -> Self {
        let rules = Rules::default();
        Self {
            min_seconds: 0.0,
            max_seconds: None,
            max_pause_seconds: 2.0,
            threshold: rules.threshold,
            min_speech_seconds: seconds(rules.min_speech),
            min_silence_seconds: seconds(rules.min_silence),
            pad_seconds: seconds(rules.pad),
            channel: None,
        }
    }
}

impl Vad {
    pub(super) fn check(&self) -> Result<()> {
        let refuse = |cause: String| Err(Error::Settings(format!("vad: {cause}")));
        let lengths = [
            ("min-seconds", self.min_seconds),
            ("max-pause-seconds", self.max_pause_seconds),
            ("min-speech-seconds", self.min_speech_seconds),
            ("min-silence-seconds", self.min_silence_seconds),
            ("pad-seconds", self.pad_seconds),
        ];
        if let Some((name, value)) = lengths.iter().find(|(_, value)| *value < 0.0) {
            return refuse(format!("{name} must be 0 or more, not {value}"));
        }
        if self.threshold <= 0.0 || self.threshold >= 1.0 {
            return refuse(format!("threshold must be between 0 and 1, not {}", self.threshold));
        }
        let Limits { min, max, .. } = self.limits();
        if max.saturating_sub(min) < Limits::NARROWEST {
            return refuse(format!(
                "max-seconds must be {} or more above min-seconds, so that there is a place to cut; \
                 for pieces of one length, use --segment",
                seconds(Limits::NARROWEST)
            ));
        }
        Ok(())
    }

    fn limits(&self) -> Limits {
        Limits {
            min: samples(self.min_seconds),
            max: self.max_seconds.map_or(usize::MAX, samples),
            max_pause: samples(self.max_pause_seconds),
        }
    }

    /// The utterances, in seconds from the start of what was heard.
    pub fn utterances(&self, activity: &Activity) -> Vec<Range<f64>> {
        let rules = Rules {
            threshold: self.threshold,
            min_speech: samples(self.min_speech_seconds),
            min_silence: samples(self.min_silence_seconds),
            pad: samples(self.pad_seconds),
        };
        let pieces = activity.cut(&activity.spans(&rules), &self.limits());
        pieces.into_iter().map(|piece| seconds(piece.start)..seconds(piece.end)).collect()
    }

    /// Each utterance's offset in its file and its duration, if the hearing began at `offset`.
    pub fn places(&self, activity: &Activity, offset: f64) -> Vec<(f64, f64)> {
        // They are rounded as a job's parts are.
        let rounded = |seconds: f64| (seconds * 1e9).round() / 1e9;
        let place =
            |span: Range<f64>| (rounded(offset + span.start), rounded(span.end - span.start));
        self.utterances(activity).into_iter().map(place).collect()
    }
}

fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}

fn samples(seconds: f64) -> usize {
    (seconds * SAMPLE_RATE as f64).round() as usize
}

/// The settings that are not at their defaults.
impl fmt::Display for Vad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [own, usual] = [self, &Self::default()].map(|vad| serde_json::json!(vad));
        let changed = own.as_object().into_iter().flatten().filter(|(key, it)| usual[key] != **it);
        let changed = Vec::from_iter(changed.map(|(key, value)| format!("{key}={value}")));
        write!(f, "settings=[{}]", changed.join(", "))
    }
}
