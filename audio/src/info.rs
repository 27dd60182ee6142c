//! What a file holds, with as little decoding as gives the exact answer.

use crate::decoder::Span;
use crate::error::Result;
use crate::formats::{self, Effort};
use crate::source::Source;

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
    /// `wav`, `flac`, `mp3`, `ogg`, `mp4`, `matroska` and the like.
    pub container: &'static str,
    /// Whether `num_samples` is what decoding gives. If not, it is an estimate.
    pub is_exact: bool,
}

impl Info {
    /// One whose length is exact.
    pub(crate) fn new(
        (container, codec): (&'static str, &'static str),
        sample_rate: u32,
        channels: usize,
        num_samples: u64,
    ) -> Self {
        Self { codec, sample_rate, channels, num_samples, container, is_exact: true }
    }

    /// From a file's headers, with little read whatever its size. The length may be an estimate.
    ///
    /// # Errors
    /// If the headers show that it can't be decoded.
    pub fn probe(source: Source<'_>) -> Result<Self> {
        formats::info(source, Effort::Headers)
    }

    /// With the exact length: from the headers if they prove it, and else by counting frames.
    ///
    /// # Errors
    /// If what is read shows that it can't be decoded.
    pub fn count(source: Source<'_>) -> Result<Self> {
        formats::info(source, Effort::Exact)
    }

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
        Self::count(Source::of_bytes(bytes))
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
