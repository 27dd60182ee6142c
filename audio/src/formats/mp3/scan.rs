//! Finds MPEG audio frames among tags, padding and junk.

use super::header::Header;
use crate::error::Result;
use crate::formats::trailers::{TAG_HEAD, audio_end, tag_len};
use crate::source::{Source, Window};

/// The longest frame, at 640 kbit/s in the free format, and the header after it.
const MAX_FRAME: usize = 5761 + 4;
/// How many frames in a row prove that a header amid junk is one.
const RUN: usize = 8;
/// A file with more junk than this before any frame isn't MP3.
const MAX_LEADING_JUNK: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) header: Header,
    pub(super) offset: u64,
    pub(super) len: usize,
}

impl Frame {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.len as u64
    }

    /// The frame that `bytes` starts with, if it could follow this one. It may be cut short.
    #[inline]
    fn followed_by(&self, bytes: &[u8]) -> Option<Self> {
        let header = Header::parse(bytes).filter(|header| header.is_like(self.header))?;
        let unpadded = match (header.bit_rate(), self.header.bit_rate()) {
            (0, 0) => self.len - self.header.padding(),
            (0, _) => return None,
            _ => header.unpadded_len(),
        };
        Some(Self { header, offset: self.end(), len: unpadded + header.padding() })
    }
}

/// What lies between two frames, or after the last.
#[derive(Clone, Copy, Default)]
pub(super) struct Gap {
    pub(super) has_tag: bool,
    /// The bytes that are neither tags nor zeros.
    pub(super) junk: u64,
    /// Whether the file ends inside a frame.
    pub(super) is_cut: bool,
}

pub(super) struct Scanner<'a> {
    pub(super) source: Source<'a>,
    window: Window<'a>,
    audio_end: Option<u64>,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(source: Source<'a>) -> Self {
        Self { source, window: source.window(), audio_end: None }
    }

    pub(super) fn bytes(&mut self, frame: &Frame) -> Result<&[u8]> {
        self.window.get(frame.offset, frame.len)
    }

    pub(super) fn audio_end(&mut self) -> Result<u64> {
        let end = self.audio_end.map_or_else(|| audio_end(self.source), Ok)?;
        Ok(*self.audio_end.insert(end))
    }

    /// The whole frame after `last`, or the first.
    #[inline]
    pub(super) fn next(&mut self, last: Option<&Frame>) -> Result<(Gap, Option<Frame>)> {
        let offset = last.map_or(0, Frame::end);
        let head = self.window.at(offset, 4)?;
        let (mut gap, frame) = match last.and_then(|last| last.followed_by(head)) {
            Some(frame) => (Gap::default(), Some(frame)),
            None => {
                self.search(offset, if last.is_some() { u64::MAX } else { MAX_LEADING_JUNK })?
            }
        };
        gap.is_cut = frame.is_some_and(|frame| frame.end() > self.source.len());
        Ok((gap, frame.filter(|_| !gap.is_cut)))
    }

    fn search(&mut self, mut offset: u64, most_junk: u64) -> Result<(Gap, Option<Frame>)> {
        let mut gap = Gap::default();
        while offset < self.source.len() && gap.junk <= most_junk {
            if let Some(frame) = self.run_at(offset, gap.junk == 0)? {
                return Ok((gap, Some(frame)));
            }
            if offset >= self.audio_end()? {
                break;
            }
            let bytes = self.window.at(offset, TAG_HEAD)?;
            // Three letters turn up in junk by chance.
            if let Some(len) = tag_len(bytes).filter(|_| gap.junk == 0 || bytes[0] != b'T') {
                (offset, gap.has_tag) = (offset + len, true);
                continue;
            }
            let could_start = |byte: &u8| matches!(byte, 0xff | b'I' | b'A' | b'T');
            let passed = &bytes[..1 + bytes[1..].iter().take_while(|b| !could_start(b)).count()];
            gap.junk += passed.iter().filter(|&&byte| byte != 0).count() as u64;
            offset += passed.len() as u64;
        }
        Ok((gap, None))
    }

    /// The frame at `offset`, if others follow it. Fewer are needed where one `is_expected`.
    pub(super) fn run_at(&mut self, offset: u64, is_expected: bool) -> Result<Option<Frame>> {
        let bytes = self.window.get(offset, MAX_FRAME)?;
        let Some(header) = Header::parse(bytes) else { return Ok(None) };
        let frame = |len| Frame { header, offset, len };
        if header.bit_rate() > 0 {
            let frame = frame(header.unpadded_len() + header.padding());
            return Ok(self.is_run(frame, is_expected)?.then_some(frame));
        }
        // Quiet PCM is full of what look like free-format headers of layers I and II.
        if header.layer() != 3 {
            return Ok(None);
        }
        let is_next = |&len: &usize| {
            Header::parse(&bytes[len..]).is_some_and(|h| h.is_like(header) && h.bit_rate() == 0)
        };
        let shortest = header.len() + header.side_len() + 2;
        let lens: Vec<usize> = (shortest..bytes.len()).filter(is_next).take(4).collect();
        for frame in lens.into_iter().map(frame) {
            if self.is_run(frame, false)? {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    fn is_run(&mut self, first: Frame, is_expected: bool) -> Result<bool> {
        let mut frame = first;
        for count in 1..if is_expected { 3 } else { RUN } {
            // Reading from the first frame keeps the window from moving past it.
            let ahead = (frame.end() - first.offset) as usize;
            let bytes = self.window.at(first.offset, ahead + TAG_HEAD)?;
            let after = bytes.get(ahead..).unwrap_or_default();
            let Some(next) = frame.followed_by(after) else {
                let is_last = tag_len(after).is_some() || frame.end() >= self.audio_end()?;
                return Ok(is_last && (is_expected || count > 2));
            };
            frame = next;
        }
        Ok(true)
    }
}
