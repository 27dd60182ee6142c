//! Where a FLAC file's samples lie. Frames are numbered, so a few reads find any of them. Only a
//! file whose numbers are out of order, as when files are joined, is walked, and that once.

use super::header::Header;
use super::reader::{Cursor, Reader};
use crate::error::Result;
use crate::formats::trailers::audio_end;
use crate::indexes::Index;

/// Closer than this many bytes, reading on is as quick as searching.
const NEAR: u64 = 16 << 10;
/// Where order is checked, as shares of the file. They are uneven, so that they fall out of order
/// among joined files of equal length.
const CHECKS: [f64; 5] = [0.09, 0.31, 0.47, 0.66, 0.83];

/// What the first frames and the last say.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    start: Cursor,
    first: Header,
    /// The samples in each step of the frames' numbers.
    unit: u64,
    /// The offset and the position after the last whole frame.
    pub(super) end: (u64, u64),
    /// Whether only tags follow it, and any length in STREAMINFO agrees.
    pub(super) is_whole: bool,
}

impl Ends {
    /// `reader` is at the frame `first`, and stays there. `None` if no last frame is found.
    fn read(reader: &mut Reader<'_>, first: Header) -> Result<Option<Self>> {
        let (start, audio_end) = (reader.cursor, audio_end(reader.source)?);
        let Some((.., second)) = reader.find(start.offset, start.offset + 1)? else {
            return Ok(None);
        };
        let counts_frames = reader.header_at(second)?.is_none_or(|h| h.number == first.number + 1);
        let unit = if counts_frames { first.samples as u64 } else { 1 };
        let mut ends = Self { start, first, unit, end: (0, 0), is_whole: false };
        // The last frame is looked for ever further back, as far as the longest could be.
        for reach in (0..12).map(|doublings| (second - start.offset).max(1 << 10) << doublings) {
            let (mut from, mut last) = (audio_end.saturating_sub(reach).max(start.offset), None);
            while let Some((_, header, end)) = reader.find(from, audio_end)? {
                (from, last) = (end, Some(header));
            }
            if let Some(last) = last {
                ends.end = (from, ends.position(&last) + last.samples as u64);
                ends.is_whole =
                    from == audio_end && [0, ends.end.1].contains(&start.stream.samples);
                return Ok(Some(ends));
            }
        }
        Ok(None)
    }

    fn position(&self, header: &Header) -> u64 {
        header.number.saturating_sub(self.first.number) * self.unit
    }

    fn is_in_order(&self, reader: &mut Reader<'_>) -> Result<bool> {
        let (declared, mut reached) = (self.start.stream.samples, 0);
        let len = self.end.0 - self.start.offset;
        for share in CHECKS {
            let from = self.start.offset + (share * len as f64) as u64;
            if let Some((_, header)) = reader.find_header(from, self.end.0)? {
                if self.position(&header) < reached {
                    return Ok(false);
                }
                reached = self.position(&header);
            }
        }
        Ok(reached < self.end.1 && (declared == 0 || self.end.1 <= declared))
    }

    /// Guesses by proportion, and halves the range every third time in case that is far off.
    fn search(&self, reader: &mut Reader<'_>, wanted: u64) -> Result<Cursor> {
        let (mut low, mut high) = (self.start, self.end);
        for round in 1.. {
            let len = high.0.saturating_sub(low.offset);
            let share = (wanted - low.position) as f64 / (high.1 - low.position).max(1) as f64;
            let ahead = (share.min(1.0) * len as f64) as u64;
            if ahead <= NEAR {
                break;
            }
            let from = low.offset + if round % 3 == 0 { len / 2 } else { ahead - NEAR / 2 };
            let found =
                reader.find(from, high.0)?.map(|(at, header, _)| (at, self.position(&header)));
            match found {
                Some((offset, position)) if (low.position..=wanted).contains(&position) => {
                    (low.offset, low.position) = (offset, position);
                }
                _ => high = (from, found.map_or(high.1, |found| found.1.max(wanted))),
            }
        }
        Ok(low)
    }
}

pub(super) enum Layout {
    Ordered(Ends),
    /// Places that were passed on the way to the end, or to a fault.
    Walked(Vec<Cursor>),
}

impl Index for Layout {
    fn bytes(&self) -> usize {
        match self {
            Self::Ordered(_) => size_of::<Self>(),
            Self::Walked(marks) => size_of_val(&marks[..]),
        }
    }
}

impl Layout {
    /// `reader` is at the frame `first`.
    pub(super) fn read(
        reader: &mut Reader<'_>,
        first: Header,
        check_cancelled: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        if let Some(ends) = Ends::read(reader, first)?
            && ends.is_in_order(reader)?
        {
            return Ok(Self::Ordered(ends));
        }
        let mut marks = vec![reader.cursor];
        // A fault is left for the decoder to meet, if its span reaches that far.
        while let Ok(Some(header)) = reader.header()
            && reader.skip(header).is_ok()
        {
            check_cancelled()?;
            if reader.cursor.offset > marks[marks.len() - 1].offset + 8 * NEAR {
                marks.push(reader.cursor);
            }
        }
        reader.warning = None;
        Ok(Self::Walked(marks))
    }

    /// A place at or shortly before the sample `wanted`.
    pub(super) fn before(&self, reader: &mut Reader<'_>, wanted: u64) -> Result<Cursor> {
        match self {
            Self::Ordered(ends) => ends.search(reader, wanted),
            Self::Walked(marks) => Ok(marks[marks.partition_point(|m| m.position <= wanted) - 1]),
        }
    }
}
