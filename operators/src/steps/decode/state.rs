//! How far one row has got on its way through Decode, and what it holds meanwhile.

use pipeline_audio::{AudioFormat, Shape};
use pipeline_datasets::storage::Recording;
use pipeline_runtime::backlog::Permit;
use pipeline_runtime::buffers::Pooled;

use crate::steps::row_source::Stored;

/// What decoding has found out about a row.
#[derive(Clone, Default)]
pub(super) struct Measures {
    pub(super) frames: usize,
    pub(super) sample_rate: u32,
    pub(super) num_samples: usize,
    /// The length of each voice, if the row has several.
    pub(super) voice_lengths: Vec<usize>,
    pub(super) warning: Option<String>,
    /// The number of the row's file in the writer's spool, if it went there and not into its batch.
    pub(super) encoded_file: Option<u64>,
}

impl Measures {
    pub(super) fn of_stream(shape: Shape, warning: Option<String>) -> Self {
        let Shape { frames, sample_rate, num_samples, .. } = shape;
        Self { frames, sample_rate, num_samples, warning, ..Self::default() }
    }
}

impl From<Stored> for Measures {
    fn from(Stored { frames, sample_rate, num_samples, .. }: Stored) -> Self {
        Self { frames, sample_rate, num_samples, ..Self::default() }
    }
}

/// A file, ready for the decoder.
pub(super) enum Audio {
    Held(Pooled<u8>),
    Ranged(Box<Recording>),
}

/// A long row that has been measured, and waits for room.
pub(super) struct LongRow {
    pub(super) shape: Shape,
    /// The file is opened again if it was not kept here.
    pub(super) audio: Option<Audio>,
    /// The size of the object to fetch before it is decoded, or 0.
    pub(super) object_bytes: usize,
    /// The kind of file that it goes to, in place of its batch.
    pub(super) format: Option<AudioFormat>,
    /// Whether `shape` comes from decoding it.
    pub(super) is_reshaped: bool,
}

pub(super) enum RowState {
    Unread,
    /// Only decoding will tell its length.
    Undecoded {
        audio: Audio,
        /// The row's voices after its first, each with its location.
        more_voices: Vec<(String, Audio)>,
        _permit: Permit,
    },
    /// Its header gave its length. Unless `bytes` holds the file, that waits in the page cache.
    Sized {
        frames: usize,
        bytes: Option<Pooled<u8>>,
    },
    /// It is to be streamed, once there is room for its output.
    Long(Box<LongRow>),
    /// Its features wait in a shard, which is local unless they are long.
    Stored(Stored),
    Decoded(Pooled<f32>, Measures),
    Written(Measures),
    /// It may name a voice, and names none.
    Absent,
    Failed(String),
}

impl RowState {
    pub(super) fn frames(&self) -> usize {
        match self {
            Self::Sized { frames, .. } | Self::Stored(Stored { frames, .. }) => *frames,
            Self::Long(long) => long.shape.frames,
            Self::Decoded(_, measures) | Self::Written(measures) => measures.frames,
            Self::Unread | Self::Undecoded { .. } | Self::Absent | Self::Failed(_) => 0,
        }
    }

    /// The kind of file that it is to be streamed into, if it won't lie in its batch.
    pub(super) fn format_apart(&self) -> Option<AudioFormat> {
        match self {
            Self::Long(long) => long.format,
            _ => None,
        }
    }

    pub(super) fn frames_in_batch(&self) -> usize {
        match self {
            Self::Long(long) if long.format.is_some() => 0,
            Self::Decoded(_, measures) if measures.encoded_file.is_some() => 0,
            _ => self.frames(),
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        match self {
            Self::Sized { bytes: Some(bytes), .. } => bytes.len(),
            Self::Decoded(values, _) => size_of_val(&values[..]),
            Self::Long(long) => match &long.audio {
                Some(Audio::Held(bytes)) => bytes.len(),
                _ => 0,
            },
            _ => 0,
        }
    }
}
