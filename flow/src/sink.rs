//! Where a flow's rows end.

use std::path::PathBuf;

use pipeline_audio::{AudioFormat, Features};
use pipeline_datasets::output::{Export, SubtitleFormat};
use serde::{Deserialize, Serialize};

/// The end of a flow.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sink {
    /// A job's folder, in which every row is written exactly once.
    Shards(Box<Output>),
    /// Padded batches of features, in the source's order, for a training loop.
    Batches {
        /// The rows in a batch, unless the source lists its batches.
        batch_size: usize,
    },
    /// The rows that a job would write, in the source's order.
    Table(Box<TableSink>),
    /// Each row as soon as it is done.
    Rows,
    /// The audio of the last model, a chunk at a time as it is made. With a listed order, the rows of
    /// each group start together, and the groups are dealt out to the model's workers.
    Chunks,
}

/// What a table has besides its rows' columns and any media that a model made.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableSink {
    /// These features of each row's latest audio.
    pub features: Option<Features>,
}

/// What a job writes. The fields are flags of `pipeline run`, which `docs/jobs.md` describes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Output {
    /// A folder, or an `s3://` URL.
    pub folder: PathBuf,
    /// `None` is the input's own if a job wrote it, a waveform for audio files, and otherwise Kaldi's.
    pub features: Option<Features>,
    /// The rate in `features` is only a default, so audio that a model or a job made keeps its own.
    pub keeps_model_rate: bool,
    /// The short way to give the flow a last step that is a [`StepSpec::Where`](crate::StepSpec::Where).
    pub filter: Option<String>,
    /// The kind of dataset.
    pub format: Format,
    /// Writes audio files instead of features. The formats that always do default to WAV.
    pub audio_format: Option<AudioFormat>,
    /// Puts the audio, pictures or videos in the Parquet rows, as Hugging Face datasets reads them.
    pub embed_media: bool,
    /// Input rows in a shard. `None` chooses by the input's size.
    pub shard_rows: Option<usize>,
}

impl Output {
    /// Parquet shards in `folder`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            features: None,
            keeps_model_rate: false,
            filter: None,
            format: Format::Parquet,
            audio_format: None,
            embed_media: false,
            shard_rows: None,
        }
    }

    /// Whether anything is asked for that is made of the rows' audio.
    pub fn asks_for_audio(&self) -> bool {
        self.features.is_some()
            || self.audio_format.is_some()
            || self.embed_media
            || self.format != Format::Parquet
    }
}

/// What a job writes. Every format has a Parquet row for each row, failed ones included.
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
    /// Parquet shards, and a SubRip file for each recording.
    Srt,
    /// Parquet shards, and a WebVTT file for each recording.
    Vtt,
}

impl Format {
    /// The manifest that is written for another tool, if there is one.
    pub fn export(self) -> Option<Export> {
        match self {
            Self::Parquet | Self::WebDataset => None,
            Self::Nemo => Some(Export::Nemo),
            Self::Lhotse => Some(Export::Lhotse),
            Self::Srt => Some(Export::Subtitles(SubtitleFormat::Srt)),
            Self::Vtt => Some(Export::Subtitles(SubtitleFormat::Vtt)),
        }
    }

    /// Whether it always has audio files.
    pub fn has_audio_files(self) -> bool {
        self.export().is_some_and(Export::lists_audio)
    }

    /// Whether it has a subtitle file for each recording.
    pub fn has_subtitles(self) -> bool {
        matches!(self, Self::Srt | Self::Vtt)
    }
}
