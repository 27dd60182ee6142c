//! What a reader will make of its rows' audio. That decides whether a job's features can stand for it.

use pipeline_audio::{FeatureKind, Features};
use serde::{Deserialize, Serialize};

/// A job's stored features are read if they meet all of this. Otherwise its audio is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    /// All the features that will be taken from the audio.
    pub features: Vec<Features>,
    /// Whether samples will be taken, at any rate.
    pub waveform: bool,
    /// Whether only audio files will do, as for cutting.
    pub files: bool,
    /// Whether rows of stored features must say where their audio is, for a job to record.
    pub origins: bool,
}

impl Needs {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether `stored` features are those that are `wanted`, but for padding.
    pub fn can_stand_for(stored: &Features, wanted: &Features) -> bool {
        let mut wanted = wanted.clone();
        wanted.is_padded = stored.is_padded;
        // The built-in Whisper takes any length, and pads a short clip to a window itself.
        if let (FeatureKind::WhisperMel(wanted), FeatureKind::WhisperMel(stored)) =
            (&mut wanted.kind, &stored.kind)
        {
            wanted.is_one_window |= stored.is_one_window;
        }
        wanted == *stored
    }

    pub(super) fn are_met_by(&self, stored: &Features) -> bool {
        let is_stored = |wanted| Self::can_stand_for(stored, wanted);
        let lacks_waveform = self.waveform && stored.kind != FeatureKind::Waveform;
        !self.files && !lacks_waveform && self.features.iter().all(is_stored)
    }
}
