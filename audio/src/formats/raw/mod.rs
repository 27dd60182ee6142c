//! Files that are a header and then samples, or blocks of them, at places that can be worked out.

mod adpcm;
pub(super) mod aiff;
pub(super) mod au;
pub(super) mod caf;
mod extent;
mod ima4;
pub(super) mod sphere;
pub(super) mod wav;

use std::ops::Range;

use self::adpcm::Adpcm;
use self::extent::Extent;
use super::codec::pcm::Encoding;
use super::sink::Sink;
use super::{check_channels, check_rate, clamp_span, cut_short};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::source::Source;

/// Real files have a handful before their samples.
const MAX_CHUNKS: usize = 4096;

#[derive(Debug, Clone, Copy)]
enum Coding {
    Pcm(Encoding),
    Adpcm(Adpcm),
}

#[derive(Debug, Clone, Copy)]
struct Format {
    coding: Coding,
    channels: usize,
    rate: u32,
}

impl Format {
    fn new(coding: Coding, channels: u64, rate: u64) -> Result<Self> {
        let rate = rate.min(u32::MAX.into()) as u32;
        let channels = check_channels(channels)?;
        check_rate(rate)?;
        Ok(Self { coding, channels, rate })
    }

    fn frames_in(&self, bytes: u64) -> u64 {
        match self.coding {
            Coding::Pcm(encoding) => bytes / (self.channels * encoding.width()) as u64,
            Coding::Adpcm(adpcm) => adpcm.frames_in(bytes),
        }
    }

    /// The `declared` bytes at the start of `rest`, which ends with the file.
    fn declared_part(&self, rest: Range<u64>, declared: u64) -> Result<Range<u64>> {
        let present = rest.end.saturating_sub(rest.start);
        match self.frames_in(declared) > self.frames_in(present) {
            true => Err(cut_short(self.frames_in(present), self.frames_in(declared))),
            false => Ok(rest.start..rest.start + declared.min(present)),
        }
    }
}

/// Where a file's interleaved samples lie, and in what form.
pub(super) struct Raw {
    container: &'static str,
    format: Format,
    data: Range<u64>,
    frames: u64,
    warning: Option<String>,
}

impl Raw {
    fn new(container: &'static str, format: Format, data: Range<u64>) -> Self {
        let frames = format.frames_in(data.end.saturating_sub(data.start));
        Self { container, format, data, frames, warning: None }
    }

    fn of_extent(container: &'static str, format: Format, (data, warning): Extent) -> Self {
        Self { warning, ..Self::new(container, format, data) }
    }

    pub(super) fn info(&self) -> Info {
        let codec = match self.format.coding {
            Coding::Pcm(encoding) => encoding.name(),
            Coding::Adpcm(adpcm) => adpcm.name(),
        };
        Info::new((self.container, codec), self.format.rate, self.format.channels, self.frames)
    }

    /// Whether any bytes at all are valid samples. A NaN can still fail a float file.
    pub(super) fn always_decodes(&self) -> bool {
        !matches!(self.format.coding, Coding::Pcm(Encoding::Float(..)) | Coding::Adpcm(_))
    }

    pub(super) fn decode(&self, source: Source<'_>, sink: &mut Sink<'_>) -> Result<()> {
        let Format { coding, channels, rate } = self.format;
        let span = clamp_span(sink.start(rate)?, self.frames, rate)?;
        sink.expect(self.frames)?;
        let data = source.slice(self.data.clone());
        match coding {
            Coding::Adpcm(adpcm) => adpcm.decode(data, rate, span, sink)?,
            Coding::Pcm(encoding) => {
                let frame_bytes = (channels * encoding.width()) as u64;
                let data = data.slice(span.start * frame_bytes..span.end * frame_bytes);
                let (mut window, mut offset) = (data.window(), 0);
                sink.seek(span.start as i64);
                let block_bytes = sink.block_frames().saturating_mul(frame_bytes).min(data.len());
                let read_bytes = data.read_bytes().max(frame_bytes as usize);
                while offset < data.len() {
                    sink.check_cancelled()?;
                    let is_held = window.holds(offset, frame_bytes);
                    let bytes = window.at(offset, if is_held { 1 } else { read_bytes })?;
                    let bytes = &bytes[..bytes.len().min(block_bytes as usize)];
                    encoding.push(bytes, channels, sink)?;
                    offset += bytes.len() as u64 / frame_bytes * frame_bytes;
                }
            }
        }
        sink.end_at(self.frames);
        self.warning.iter().for_each(|warning| sink.warn(warning));
        Ok(())
    }
}

/// Writers that can't seek back leave a size just under 2 or 4 GiB, or the most that 64 bits hold.
fn is_placeholder(size: u64) -> bool {
    matches!(size, 0x7eff_0000..=0x8000_0000 | 0xffff_0000..=0xffff_ffff | 0x7fff_ffff_0000_0000..)
}

fn ends_early(format: &str) -> Error {
    Error::Truncated(format!("the {format} file ends before its samples start"))
}
