//! What a file holds, with as little decoding as gives the exact answer.

use crate::decoder::Span;
use crate::error::Result;
use crate::formats;

/// A recording's format and length.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Info {
    /// `pcm`, `flac`, `mp3`, `vorbis`, `aac` and the like.
    pub codec: &'static str,
    /// In Hz.
    pub sample_rate: u32,
    /// How many channels there are.
    pub channels: usize,
    /// In each channel.
    pub num_samples: u64,
}

impl Info {
    /// From the start of a file, if its header gives the length: PCM WAV and most FLAC.
    /// It doesn't prove that the rest can be decoded.
    pub fn from_head(head: &[u8], file_len: usize) -> Option<Self> {
        formats::info_from_head(head, file_len)
    }

    /// From a whole file, whose samples are counted.
    ///
    /// # Errors
    /// As for decoding it.
    pub fn from_file(bytes: &[u8]) -> Result<Self> {
        formats::info(bytes)
    }

    /// That of a part of the recording.
    ///
    /// # Errors
    /// If the span starts past its end.
    pub fn within(self, span: Span) -> Result<Self> {
        Ok(Self {
            num_samples: formats::span_length(span, self.num_samples, self.sample_rate)?,
            ..self
        })
    }
}
