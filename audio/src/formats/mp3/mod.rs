//! Native MPEG audio streams: MP3, and layers I and II.

mod header;
mod layer3;
mod part;
mod scan;
mod seek;
mod summary;
mod timeline;

use self::part::Part;
use self::scan::{Frame, Scanner};
use self::summary::Summary;
use self::timeline::Cursor;
use super::sink::Sink;
use super::{Effort, chosen_channels};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::source::Source;

/// A sample depends on its own granule and on the two before.
const LEAD_IN: i64 = 2 * layer3::LINES as i64;
/// How many frames an estimate of the length rests on.
const SAMPLED_FRAMES: usize = 256;

/// What a file's first frames say.
#[derive(Clone, Copy)]
struct Opening {
    summary: Summary,
    summary_offset: u64,
    /// The first frame with sound, and the place after it.
    first: Frame,
    cursor: Cursor,
}

impl Opening {
    fn read(scan: &mut Scanner<'_>) -> Result<Self> {
        let frame = match scan.next(None)? {
            (_, Some(frame)) => frame,
            (gap, _) if gap.is_cut => {
                return Err(Error::Truncated("the file ends inside its first MP3 frame".into()));
            }
            _ => return Err(Error::NotAudio("not audio: it holds no MP3 frames".into())),
        };
        let summary = Summary::parse(frame.header, scan.bytes(&frame)?).unwrap_or_default();
        let mut cursor = Cursor::default();
        let no_sound = || Error::NotAudio("the file has a header but no samples".into());
        let first = cursor.step(scan)?.0.ok_or_else(no_sound)?.frame;
        Ok(Self { summary, summary_offset: frame.offset, first, cursor })
    }

    /// The summary's length, if an encoder that counts exactly wrote it for just these bytes.
    fn proven_length(&self, scan: &mut Scanner<'_>) -> Result<Option<u64>> {
        let Summary { frames: Some(frames), bytes: Some(bytes), trim: Some(trim), .. } =
            self.summary
        else {
            return Ok(None);
        };
        let samples = i64::from(frames) * self.first.header.samples() as i64 - trim.0 - trim.1;
        let fits = self.summary_offset + u64::from(bytes) == scan.audio_end()?;
        // No frame is shorter than its side information.
        Ok(u64::try_from(samples).ok().filter(|_| fits && frames < bytes / 13))
    }
}

/// `source` starts after any leading ID3v2 tags.
pub(super) fn decode(source: Source<'_>, sink: &mut Sink<'_>) -> Result<()> {
    let scan = &mut Scanner::new(source);
    let opening = Opening::read(scan)?;
    let (channel, channels) = (sink.channel(), opening.first.header.channels());
    chosen_channels(channel, channels)?;
    let wanted = sink.start(opening.first.header.rate())?;
    sink.expect(opening.proven_length(scan)?.unwrap_or(0))?;
    let [start, end] = [wanted.start, wanted.end].map(|at| at.min(i64::MAX as u64) as i64);
    let mut cursor = seek::before(scan, &opening, start - LEAD_IN, || sink.check_cancelled())?;
    let mut part: Option<Part> = None;
    while cursor.passed() < end.max(start.saturating_add(1)) {
        sink.check_cancelled()?;
        let (step, warning) = cursor.step(scan)?;
        if let Some(warning) = warning.filter(|_| cursor.passed() >= start) {
            sink.warn(warning);
        }
        let Some(step) = step else { break };
        sink.project(step.frame.offset, source.len())?;
        if let Some(ended) = part.take_if(|_| step.opens_part) {
            ended.finish(sink)?;
        }
        let (header, frame) = (step.frame.header, scan.bytes(&step.frame)?);
        let part = part.get_or_insert_with(|| Part::new(header, channel, channels));
        if cursor.position <= start - LEAD_IN {
            part.pass(header, frame);
        } else {
            part.decode((&step, &cursor), frame, sink)?;
        }
    }
    part.map_or(Ok(()), |part| part.finish(sink))?;
    sink.seek(cursor.passed());
    Ok(())
}

pub(super) fn info(source: Source<'_>, effort: Effort) -> Result<Info> {
    let scan = &mut Scanner::new(source);
    let opening @ Opening { summary, first, .. } = Opening::read(scan)?;
    let codec = ["mp1", "mp2", "mp3"][first.header.layer() - 1];
    let info = |len| Info::new(("mp3", codec), first.header.rate(), first.header.channels(), len);
    if let Some(len) = opening.proven_length(scan)? {
        return Ok(info(len));
    }
    let stream_len = scan.audio_end()?.saturating_sub(opening.summary_offset);
    // A file that seems to be cut short is walked, so that the fault is named.
    if effort == Effort::Exact || summary.bytes.is_some_and(|bytes| u64::from(bytes) > stream_len) {
        let mut cursor = seek::before(scan, &opening, i64::MAX, || Ok(()))?;
        while cursor.step(scan)?.0.is_some() {}
        return Ok(info(cursor.passed() as u64));
    }
    let mut cursor = opening.cursor;
    for _ in 0..SAMPLED_FRAMES {
        if cursor.step(scan)?.0.is_none() {
            return Ok(info(cursor.passed() as u64));
        }
    }
    let (samples, bytes) = match summary.frames.zip(summary.bytes) {
        Some((frames, bytes)) => (f64::from(frames) * first.header.samples() as f64, bytes.into()),
        None => (cursor.passed() as f64, cursor.last.unwrap_or(first).end() - first.offset),
    };
    Ok(Info { is_exact: false, ..info((samples * stream_len as f64 / bytes as f64) as u64) })
}
