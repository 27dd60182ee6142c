//! Walks a FLAC file's frames, checking that each is whole and that none is missing.

use fearless_simd::{Level, dispatch};

use super::checksum::is_frame_intact;
use super::header::{Header, MAGIC, MAX_HEADER, Stream};
use super::predict::Sample;
use super::subframe::Subframe;
use crate::error::{Error, Result};
use crate::formats::bits::Bits;
use crate::formats::cut_short;
use crate::formats::sink::rate_changed;
use crate::formats::trailers::{TAG_HEAD, audio_end, tag_len};
use crate::source::{Source, Window};

/// STREAMINFO has 24 bits for a frame's length.
const MAX_FRAME: usize = 1 << 24;
/// A search gives up after so many headers that turn out to open no frame.
const MOST_FALSE_HEADERS: usize = 16;

/// The place between two frames. A walk can be taken up again from a copy.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) offset: u64,
    pub(super) position: u64,
    /// Joined files hold one stream after another.
    pub(super) stream: Stream,
    stream_start: u64,
    pub(super) last: Option<Header>,
}

pub(super) struct Reader<'a> {
    pub(super) source: Source<'a>,
    window: Window<'a>,
    pub(super) cursor: Cursor,
    rate: Option<u32>,
    /// Something odd that the samples survive.
    pub(super) warning: Option<String>,
    unkept: Vec<Subframe<i32>>,
}

impl<'a> Reader<'a> {
    pub(super) fn open(source: Source<'a>) -> Result<Self> {
        let mut window = source.window();
        let stream = Stream::read(&mut window, 0)?;
        let cursor =
            Cursor { offset: stream.first_frame, position: 0, stream, stream_start: 0, last: None };
        Ok(Self { source, window, cursor, rate: None, warning: None, unkept: Vec::new() })
    }

    /// The header of the frame at the cursor, which [`Self::read`] then passes.
    pub(super) fn header(&mut self) -> Result<Option<Header>> {
        loop {
            let Cursor { offset, position, stream, last, .. } = self.cursor;
            let head = self.window.get(offset, TAG_HEAD)?;
            if let Some(header) = Header::parse(head, &stream) {
                let rate = *self.rate.get_or_insert(header.rate);
                return match last {
                    _ if rate != header.rate => Err(rate_changed(rate, header.rate)),
                    Some(last) if !header.follows(&last) => Err(self.damaged()),
                    _ => Ok(Some(header)),
                };
            }
            if let Some(len) = tag_len(head) {
                self.cursor.offset += len;
            } else if head.starts_with(MAGIC) {
                self.check_length(true)?;
                let stream = Stream::read(&mut self.window, offset)?;
                let offset = stream.first_frame;
                self.cursor =
                    Cursor { offset, position, stream, stream_start: position, last: None };
            } else {
                let is_cut = head.first() == Some(&0xff) && head.len() < MAX_HEADER;
                return self.finish(is_cut).map(|()| None);
            }
        }
    }

    /// Reads the frame's channels, and moves past it.
    pub(super) fn read<T: Sample>(
        &mut self,
        header: Header,
        into: &mut [Subframe<T>],
    ) -> Result<()> {
        let end = self.frame_end(self.cursor.offset, &header, into)?;
        self.pass(header, end)
    }

    /// Moves past the frame. Only reading it tells where it ends.
    pub(super) fn skip(&mut self, header: Header) -> Result<()> {
        let end = self.unkept_frame_end(self.cursor.offset, &header)?;
        self.pass(header, end)
    }

    fn pass(&mut self, header: Header, end: Option<u64>) -> Result<()> {
        match end {
            None => return Err(self.damaged()),
            Some(end) if end > self.source.len() => {
                return self.finish(true).and(Err(self.damaged()));
            }
            Some(end) => self.cursor.offset = end,
        }
        self.cursor.position += header.samples as u64;
        self.cursor.last = Some(header);
        Ok(())
    }

    pub(super) fn header_at(&mut self, offset: u64) -> Result<Option<Header>> {
        Ok(Header::parse(self.window.get(offset, MAX_HEADER)?, &self.cursor.stream))
    }

    /// The first thing between two offsets that looks like a frame's header, and its offset.
    pub(super) fn find_header(&mut self, mut from: u64, to: u64) -> Result<Option<(u64, Header)>> {
        while from < to.min(self.source.len()) {
            if let Some(header) = self.header_at(from)? {
                return Ok(Some((from, header)));
            }
            let bytes = self.window.at(from + 1, 1)?;
            from += 1 + bytes.iter().take_while(|&&byte| byte != 0xff).count() as u64;
        }
        Ok(None)
    }

    /// The first whole frame that starts between two offsets: its offset, its header and its end.
    pub(super) fn find(&mut self, mut from: u64, to: u64) -> Result<Option<(u64, Header, u64)>> {
        for _ in 0..MOST_FALSE_HEADERS {
            let Some((offset, header)) = self.find_header(from, to)? else { break };
            match self.unkept_frame_end(offset, &header)? {
                Some(end) if end <= self.source.len() => return Ok(Some((offset, header, end))),
                _ => from = offset + 1,
            }
        }
        Ok(None)
    }

    fn unkept_frame_end(&mut self, offset: u64, header: &Header) -> Result<Option<u64>> {
        let mut unkept = std::mem::take(&mut self.unkept);
        unkept.resize(header.channels, Subframe::default());
        let end = self.frame_end(offset, header, &mut unkept);
        self.unkept = unkept;
        end
    }

    /// `None` for a damaged frame. For one that is cut short, it lies past the file's end.
    fn frame_end<T: Sample>(
        &mut self,
        offset: u64,
        header: &Header,
        into: &mut [Subframe<T>],
    ) -> Result<Option<u64>> {
        // Few encoders write a frame that is longer than its plain samples.
        let mut at_least = header.samples * header.channels * (header.bits as usize + 1) / 8 + 64;
        loop {
            let bytes = self.window.at(offset, at_least)?;
            let bytes = &bytes[..bytes.len().min(MAX_FRAME)];
            let (len, is_intact) = dispatch!(Level::new(), _ => read_frame(bytes, header, into));
            if len <= bytes.len() || bytes.len() == MAX_FRAME {
                return Ok(is_intact.then_some(offset + len as u64));
            }
            if offset + bytes.len() as u64 == self.source.len() {
                return Ok(Some(offset + len as u64));
            }
            at_least = 2 * bytes.len();
        }
    }

    fn damaged(&self) -> Error {
        let seconds = self.cursor.position as f64 / f64::from(self.rate.unwrap_or(1).max(1));
        Error::Corrupt(format!("FLAC data is missing or damaged at {seconds:.2} s"))
    }

    /// A piece that was copied out of a longer file keeps that file's length, but ends cleanly.
    fn check_length(&mut self, ends_cleanly: bool) -> Result<()> {
        let Cursor { position, stream, stream_start, .. } = self.cursor;
        let (present, declared) = (position - stream_start, stream.samples);
        if present < declared {
            if !ends_cleanly || present == 0 {
                return Err(cut_short(present, declared));
            }
            self.warning = Some(cut_short(present, declared).to_string());
        }
        if present > declared && declared > 0 {
            self.warning = Some(format!("the header says {declared} samples, of {present}"));
        }
        Ok(())
    }

    /// Judges what is left where no frame follows.
    fn finish(&mut self, is_cut: bool) -> Result<()> {
        let Cursor { offset, stream, .. } = self.cursor;
        let has_rest = offset < self.source.len() && offset < audio_end(self.source)?;
        if has_rest && self.find(offset + 1, u64::MAX)?.is_some() {
            return Err(self.damaged());
        }
        self.check_length(!is_cut && !has_rest)?;
        if is_cut || stream.first_frame > self.source.len() {
            return Err(Error::Truncated("the file ends in the middle of its audio".into()));
        }
        if has_rest && stream.samples == 0 {
            self.warning = Some("what follows the last FLAC frame is not audio".into());
        }
        Ok(())
    }
}

/// How many bytes were read, and whether they are a sound frame.
#[inline(always)]
fn read_frame<T: Sample>(bytes: &[u8], header: &Header, into: &mut [Subframe<T>]) -> (usize, bool) {
    let mut bits = Bits::new(bytes);
    bits.skip(8 * header.len as u32);
    for (channel, subframe) in into.iter_mut().enumerate() {
        if subframe.read(&mut bits, header.samples, header.coded_bits(channel)).is_none() {
            return (bits.position.div_ceil(8), false);
        }
    }
    let len = bits.position.div_ceil(8) + 2;
    (len, len <= bytes.len() && is_frame_intact(&bytes[..len]))
}
