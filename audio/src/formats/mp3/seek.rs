//! Finds a frame from which a span can be decoded. Frames bear no times, so they are counted:
//! by arithmetic at a constant bit rate, and otherwise once for each recording.

use std::sync::Mutex;

use super::Opening;
use super::layer3::MAX_REACH;
use super::scan::Scanner;
use super::timeline::Cursor;
use crate::error::Result;
use crate::indexes::{Index, lock};

/// The frames from one mark to the next: 1.7 s at 44.1 kHz, and 2 MB of marks for 10 hours.
const STRIDE: usize = 64;
/// More frames than any padding fills.
const PADDING_FRAMES: u32 = 16;

struct Marks {
    cursors: Mutex<Vec<Cursor>>,
    file_len: u64,
}

impl Index for Marks {
    fn bytes(&self) -> usize {
        // That of a frame at 64 kbit/s.
        const FRAME_LEN: usize = 200;
        self.file_len as usize / (STRIDE * FRAME_LEN) * size_of::<Cursor>()
    }
}

/// A cursor far enough before `position` for the reservoir to have filled by then.
pub(super) fn before(
    scan: &mut Scanner<'_>,
    opening: &Opening,
    position: i64,
    check_cancelled: impl Fn() -> Result<()>,
) -> Result<Cursor> {
    if position < (STRIDE * opening.first.header.samples()) as i64 {
        return Ok(Cursor::default());
    }
    if let Some(cursor) = by_arithmetic(scan, opening, position)? {
        return Ok(cursor);
    }
    let (cursors, file_len) = (Mutex::new(vec![Cursor::default()]), scan.source.len());
    let marks = scan.source.index(|| Ok(Marks { cursors, file_len }))?;
    let mut marks = lock(&marks.cursors);
    let mut cursor = marks[marks.len() - 1];
    'walk: while cursor.passed() <= position {
        check_cancelled()?;
        for _ in 0..STRIDE {
            // A fault is left for the decoder to meet, if its span reaches that far.
            if !matches!(cursor.step(scan), Ok((Some(_), _))) {
                break 'walk;
            }
        }
        marks.push(cursor);
    }
    let near = marks[marks.partition_point(|mark| mark.passed() <= position) - 1];
    let filled = marks.partition_point(|mark| mark.stored + MAX_REACH as u64 <= near.stored);
    Ok(marks[filled.saturating_sub(1)])
}

fn by_arithmetic(
    scan: &mut Scanner<'_>,
    opening: &Opening,
    position: i64,
) -> Result<Option<Cursor>> {
    let (Opening { first, summary, mut cursor, .. }, header) = (*opening, opening.first.header);
    let Some(frames) = summary.frames.filter(|_| summary.is_constant_rate) else { return Ok(None) };
    // Padding keeps each frame within a byte of where the bit rate puts it.
    let offset_of = |index: u32| {
        let bits = u64::from(index) * (header.samples() * header.bit_rate()) as u64;
        first.offset + bits / (8 * u64::from(header.rate()))
    };
    if opening.proven_length(scan)?.is_none() || offset_of(frames).abs_diff(scan.audio_end()?) > 2 {
        return Ok(None);
    }
    let payload = header.unpadded_len().saturating_sub(header.len() + header.side_len()).max(1);
    let index = (position / header.samples() as i64).min(frames.into()) as u32;
    let index = index.saturating_sub(PADDING_FRAMES + (MAX_REACH / payload) as u32);
    for offset in offset_of(index).saturating_sub(1)..=offset_of(index) + 2 {
        if let Some(frame) = scan.run_at(offset, false)?
            && frame.header.is_like(header)
            && frame.header.bit_rate() == header.bit_rate()
        {
            cursor.advance(index, frame);
            return Ok(Some(cursor));
        }
    }
    Ok(None)
}
