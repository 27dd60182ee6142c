//! How far one row has got on its way through Decode, and what it holds meanwhile.

use pipeline_audio::AudioFormat;

use super::long::LongRow;
use crate::steps::row_source::Stored;
use pipeline_datasets::storage::Recording;
use pipeline_runtime::backlog::Place;
use pipeline_runtime::buffers::Pooled;

#[derive(Clone, Default)]
pub(super) struct Measures {
    pub(super) frames: usize,
    pub(super) sample_rate: u32,
    pub(super) num_samples: usize,
    /// Empty unless it has several.
    pub(super) voice_lengths: Vec<usize>,
    pub(super) warning: Option<String>,
    /// Its number in the writer's spool, if it went there and not into its batch.
    pub(super) encoded_file: Option<u64>,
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

pub(super) enum RowState {
    Unread,
    /// Only decoding will tell its length.
    Undecoded {
        audio: Audio,
        /// Each with its location.
        more_voices: Vec<(String, Audio)>,
        _place: Place,
    },
    /// With no `bytes`, they wait in the page cache.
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
    /// It has no voice.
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
