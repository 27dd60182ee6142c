//! ADTS: AAC packets, each behind a small header.

use std::sync::Arc;

use super::{Demuxer, Input, Packet};
use crate::error::{Error, Result};
use crate::formats::codec::{Stream, aac};
use crate::formats::fields::be;
use crate::formats::trailers::{TAG_HEAD, audio_end, is_trailer, tag_len};

const HEADER_BYTES: usize = 7;
/// Three of the longest frames fit in this.
const RUN_BYTES: usize = 24 << 10;

#[derive(Clone)]
pub(crate) struct Adts {
    offset: u64,
    /// Where any tags at the end start.
    end: u64,
    config: [u8; 2],
    stream: Arc<Stream>,
}

struct Header {
    config: [u8; 2],
    header_len: u64,
    frame_len: u64,
    has_several_packets: bool,
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let bits = be(bytes, 0, HEADER_BYTES).ok().filter(|bits| bits >> 40 & 0xfff6 == 0xfff0)?;
        let header = Self {
            config: aac::config((bits >> 38 & 3) + 1, bits >> 34 & 15, bits >> 30 & 7),
            header_len: if bits >> 40 & 1 == 1 { 7 } else { 9 },
            frame_len: bits >> 13 & 0x1fff,
            has_several_packets: bits & 3 != 0,
        };
        (header.frame_len > header.header_len).then_some(header)
    }
}

/// Where the first of three frames in a row starts. A captured stream starts inside one.
pub(crate) fn find_start(bytes: &[u8]) -> Option<usize> {
    let next = |at: usize| Some(at + Header::parse(bytes.get(at..)?)?.frame_len as usize);
    (0..bytes.len()).find(|&at| next(at).and_then(next).and_then(next).is_some())
}

impl Adts {
    /// Ends the stream at bytes that are no frame, unless that would lose frames after them.
    fn finish(&self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        if is_trailer(input.source, self.offset)? {
            return Ok(None);
        }
        let is_short = self.end.saturating_sub(self.offset) < HEADER_BYTES as u64;
        if is_short && input.window.get(self.offset, 1)? == [0xff] {
            return input.cut();
        }
        for offset in (self.offset..self.end).step_by(RUN_BYTES) {
            if find_start(input.window.get(offset, 2 * RUN_BYTES)?).is_some() {
                return Err(Error::Corrupt(format!("no ADTS frame at byte {}", self.offset)));
            }
        }
        input.warning = Some("bytes after the last ADTS frame were left out");
        Ok(None)
    }
}

impl Demuxer for Adts {
    const NAME: &'static str = "adts";

    fn open(input: &mut Input<'_>) -> Result<Self> {
        let damaged = || Error::Corrupt("the first ADTS header is damaged".into());
        let config = Header::parse(input.window.get(0, HEADER_BYTES)?).ok_or_else(damaged)?.config;
        Ok(Self {
            offset: 0,
            end: audio_end(input.source)?,
            config,
            stream: aac::stream(&config)?.into(),
        })
    }

    fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        let header = loop {
            let left = self.end.saturating_sub(self.offset).min(TAG_HEAD as u64) as usize;
            let bytes = input.window.get(self.offset, left)?;
            match (Header::parse(bytes), tag_len(bytes)) {
                (Some(header), _) => break header,
                // Joined files and broadcasts have tags between their frames.
                (_, Some(len)) => self.offset += len,
                _ => return self.finish(input),
            }
        };
        if self.offset + header.frame_len > self.end {
            return input.cut();
        }
        if header.has_several_packets {
            return Err(Error::Unsupported("ADTS with several AAC packets in a frame".into()));
        }
        if header.config != self.config {
            (self.config, self.stream) = (header.config, aac::stream(&header.config)?.into());
        }
        let start = self.offset + header.header_len;
        self.offset += header.frame_len;
        Ok(Some(Packet::at(start, self.offset - start)))
    }
}
