//! Native FLAC streams.

mod batch;
mod checksum;
mod header;
mod layout;
mod predict;
mod reader;
mod subframe;

use self::batch::Batch;
use self::header::Header;
use self::layout::{Ends, Layout};
use self::predict::NARROW_BITS;
use self::reader::Reader;
use super::sink::Sink;
use super::{Effort, check_rate};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::source::Source;

/// A span that starts within so many samples is reached sooner by reading up to it.
const NEAR_START: u64 = 1 << 15;

/// A reader at the first frame, and that frame's header.
fn open(source: Source<'_>) -> Result<(Reader<'_>, Header)> {
    let mut reader = Reader::open(source)?;
    let no_sound = || Error::NotAudio("the file has a header but no samples".into());
    let first = reader.header()?.ok_or_else(no_sound)?;
    check_rate(first.rate).map(|()| (reader, first))
}

/// `source` starts after any leading ID3v2 tags.
pub(super) fn decode(source: Source<'_>, sink: &mut Sink<'_>) -> Result<()> {
    let (mut reader, first) = open(source)?;
    let wanted = sink.start(first.rate)?;
    if sink.expect(reader.cursor.stream.samples).is_err() {
        sink.expect(info(source, Effort::Exact)?.num_samples)?;
    }
    if wanted.start > NEAR_START {
        let layout =
            source.index(|| Layout::read(&mut reader, first, || sink.check_cancelled()))?;
        reader.cursor = layout.before(&mut reader, wanted.start)?;
    }
    let (mut narrow, mut wide) = (Batch::<i32>::default(), Batch::<i64>::default());
    while reader.cursor.position < wanted.end.max(wanted.start.saturating_add(1))
        && let Some(header) = reader.header()?
    {
        sink.check_cancelled()?;
        if reader.cursor.position <= wanted.start {
            sink.seek(reader.cursor.position as i64);
        }
        if reader.cursor.position + header.samples as u64 <= wanted.start {
            reader.skip(header)?;
        } else if header.bits <= NARROW_BITS {
            wide.flush(sink)?;
            reader.read(header, narrow.room(&header))?;
            narrow.keep(header, sink)?;
        } else {
            narrow.flush(sink)?;
            reader.read(header, wide.room(&header))?;
            wide.keep(header, sink)?;
        }
    }
    narrow.flush(sink)?;
    wide.flush(sink)?;
    sink.seek(reader.cursor.position as i64);
    reader.warning.into_iter().for_each(|warning| sink.warn(warning));
    Ok(())
}

/// The last frame's number gives the exact length, so any effort is enough.
pub(super) fn info(source: Source<'_>, _: Effort) -> Result<Info> {
    let (mut reader, first) = open(source)?;
    let info = |len| Info::new(("flac", "flac"), first.rate, first.channels, len);
    let layout = source.index(|| Layout::read(&mut reader, first, || Ok(())))?;
    if let Layout::Ordered(Ends { is_whole: true, end, .. }) = *layout {
        return Ok(info(end.1));
    }
    reader.cursor = layout.before(&mut reader, u64::MAX)?;
    while let Some(header) = reader.header()? {
        reader.skip(header)?;
    }
    Ok(info(reader.cursor.position))
}
