//! The settings that decide a job's result. They are stored, and a resumed job must match them.

use pipeline_audio::{AudioFormat, Channel, FeatureKind, Features};
use pipeline_datasets::output::Export;
use serde::{Deserialize, Serialize};

use super::Job;
use crate::error::{Error, Result};

/// What a job writes. Every format has a Parquet row for each input row, failed ones included.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// Parquet shards.
    Parquet,
    /// Tar shards.
    WebDataset,
    /// Audio files and a NeMo manifest.
    Nemo,
    /// Audio files and a lhotse cut set.
    Lhotse,
}

impl Format {
    pub(super) fn export(self) -> Option<Export> {
        match self {
            Self::Parquet | Self::WebDataset => None,
            Self::Nemo => Some(Export::Nemo),
            Self::Lhotse => Some(Export::Lhotse),
        }
    }
}

/// A field that is added needs a default under which older jobs resume.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(super) features: Features,
    pub(super) format: Format,
    pub(super) audio_format: Option<AudioFormat>,
    #[serde(rename = "where")]
    pub(super) filter: Option<String>,
    audio_column: Option<String>,
    text_column: Option<String>,
    id_column: Option<String>,
}

/// The features to use: those `stored` in an input if there are any, which `asked` must then equal.
pub(crate) fn stored_features(
    stored: Option<&serde_json::Value>,
    asked: Option<Features>,
) -> Result<Option<Features>> {
    let Some(stored) = stored else { return Ok(asked) };
    let stored = Features::deserialize(stored)
        .map_err(|error| Error::Settings(format!("the input's features are unknown: {error}")))?;
    match asked.filter(|asked| *asked != stored) {
        Some(asked) => Err(Error::Settings(format!(
            "the input holds features already ({stored}), so it can't give others ({asked})"
        ))),
        None => Ok(Some(stored)),
    }
}

impl Settings {
    pub(super) fn of(job: &Job, stored: Option<&serde_json::Value>) -> Result<Self> {
        let audio_format = job.audio_format.or(job.format.export().map(|_| AudioFormat::Wav));
        let features = stored_features(stored, job.features.clone())?.unwrap_or_else(
            if audio_format.is_some() { Features::waveform } else { Features::kaldi },
        );
        features.validate().map_err(|error| Error::Settings(error.to_string()))?;
        if audio_format.is_some() && features.kind != FeatureKind::Waveform {
            return Err(Error::Settings(format!("audio files hold a waveform, not {features}")));
        }
        Ok(Self {
            features,
            format: job.format,
            audio_format,
            filter: job.filter.as_deref().map(|filter| filter.trim().into()),
            audio_column: job.columns.audio.clone(),
            text_column: job.columns.text.clone(),
            id_column: job.columns.id.clone(),
        })
    }

    pub(super) fn has_tars(&self) -> bool {
        self.format == Format::WebDataset
    }

    /// Whether audio files lie loose in the folder.
    pub(super) fn has_media(&self) -> bool {
        self.audio_format.is_some() && !self.has_tars()
    }

    /// Each flag that differs from `earlier`, with both values. Empty only if they are equal.
    pub(super) fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let pairs = earlier.flags().into_iter().zip(self.flags());
        let mut changes: Vec<_> = pairs
            .filter(|(was, is)| was != is)
            .map(|((flag, was), (_, is))| format!("{flag} was {was}, and is now {is}"))
            .collect();
        if changes.is_empty() && self != earlier {
            let (was, is) = (&earlier.features.kind, &self.features.kind);
            changes.push(format!("the features were {was:?}, and are now {is:?}"));
        }
        changes
    }

    fn flags(&self) -> [(&'static str, String); 11] {
        fn shown(value: impl Serialize) -> String {
            let value = serde_json::json!(value);
            if value.is_null() { "not given".into() } else { value.to_string() }
        }
        let features = &self.features;
        let preset = features.to_string().split([' ', ',']).next().map(String::from);
        let channel = match features.channel {
            Channel::Index(index) => index.to_string(),
            _ => "mean".into(),
        };
        [
            ("--features", shown(preset)),
            ("--feature-dim", shown(features.dim())),
            ("--sample-rate", features.sample_rate.map_or("native".into(), shown)),
            ("--channel", channel),
            ("--max-length", shown(features.max_length)),
            ("--format", shown(self.format)),
            ("--audio-format", shown(self.audio_format)),
            ("--where", shown(&self.filter)),
            ("--audio-column", shown(&self.audio_column)),
            ("--text-column", shown(&self.text_column)),
            ("--id-column", shown(&self.id_column)),
        ]
    }
}
