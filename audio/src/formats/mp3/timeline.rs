//! Gives each frame its place in the recording, from headers alone.
//!
//! A file is one part, or several joined end to end. A part that opens with a [`Summary`] loses its
//! own delay and padding, so joined files give their recordings back to back.

use super::scan::{Frame, Gap, Scanner};
use super::summary::Summary;
use crate::error::{Error, Result};
use crate::formats::cut_short;
use crate::formats::sink::rate_changed;

/// The place between two frames. A walk can be taken up again from a copy.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub(super) last: Option<Frame>,
    /// That of the next decoded sample, which is kept only if it lies within the part.
    pub(super) position: i64,
    pub(super) part_start: i64,
    /// Known once the padding is near.
    pub(super) part_end: Option<i64>,
    /// The frames that the part's summary still promises, and the padding among their samples.
    promised: Option<(u32, i64)>,
    /// About how many bytes have gone into layer III's reservoir.
    pub(super) stored: u64,
}

/// A frame with sound.
pub(super) struct Step {
    pub(super) frame: Frame,
    pub(super) position: i64,
    pub(super) opens_part: bool,
}

impl Cursor {
    /// How many samples of the recording lie before it.
    pub(super) fn passed(&self) -> i64 {
        self.position.min(self.part_end.unwrap_or(i64::MAX)).max(self.part_start)
    }

    /// Moves over `count` frames of the same part, of which `last` is the last.
    pub(super) fn advance(&mut self, count: u32, last: Frame) {
        self.last = Some(last);
        self.position += i64::from(count) * last.header.samples() as i64;
        self.stored += last.len.saturating_sub(last.header.len() + last.header.side_len()) as u64;
        self.promised = self.promised.map(|(left, padding)| (left.saturating_sub(count), padding));
    }

    /// The next frame, if there is one, and anything odd before it that the samples survive.
    pub(super) fn step(
        &mut self,
        scan: &mut Scanner<'_>,
    ) -> Result<(Option<Step>, Option<String>)> {
        let (mut opens_part, mut warning) = (self.last.is_none(), None);
        loop {
            let (gap, frame) = scan.next(self.last.as_ref())?;
            let Some(frame) = frame else { return Ok((None, self.finish(gap)?)) };
            let (header, bytes) = (frame.header, scan.bytes(&frame)?);
            let parse = if self.last.is_some() { Summary::parse_later } else { Summary::parse };
            let summary = parse(header, bytes);
            if let Some(last) = self.last {
                if last.header.rate() != header.rate() {
                    return Err(rate_changed(last.header.rate(), header.rate()));
                }
                let between = frame.offset - last.end();
                if gap.junk > 0 || between > 0 && !gap.has_tag {
                    // Data that starts in earlier frames shows that this is no file's start.
                    let reach = bytes.get(header.len()).filter(|_| header.layer() == 3);
                    let fault = format!("{between} bytes between MP3 frames are not audio");
                    if summary.is_none() && !gap.has_tag && reach.is_some_and(|&reach| reach > 0) {
                        return Err(Error::Corrupt(self.located(&fault)));
                    }
                    warning = Some(self.located(&fault));
                }
            } else if gap.junk > 0 {
                warning = Some(format!("the first {} bytes are not MP3 audio", frame.offset));
            }
            let is_spent = self.promised.is_some_and(|(left, _)| left == 0);
            let is_other_layer = self.last.is_some_and(|last| !header.is_like(last.header));
            if summary.is_some() || is_spent || is_other_layer {
                opens_part = true;
                warning = self.shortfall().map(|cut| cut.to_string()).or(warning);
                self.open_part(frame, summary);
            }
            if summary.is_none() {
                self.find_part_end(scan, frame)?;
                let step = Step { frame, position: self.position, opens_part };
                self.advance(1, frame);
                return Ok((Some(step), warning));
            }
        }
    }

    fn located(&self, fault: &str) -> String {
        let rate = self.last.map_or(1, |last| last.header.rate());
        format!("{fault}, at {:.2} s", self.passed() as f64 / f64::from(rate))
    }

    fn open_part(&mut self, frame: Frame, summary: Option<Summary>) {
        let Summary { frames, trim, .. } = summary.unwrap_or_default();
        let (start, (delay, padding)) = (self.passed(), trim.unwrap_or_default());
        (self.last, self.position, self.part_start) = (Some(frame), start - delay, start);
        (self.part_end, self.promised) = (None, frames.map(|frames| (frames, padding)));
    }

    /// Where `frame` reaches the padding, looks whether the part ends as its summary says. If the
    /// stream runs straight on, the summary is stale, and nothing is cut.
    fn find_part_end(&mut self, scan: &mut Scanner<'_>, frame: Frame) -> Result<()> {
        let Some((left, padding)) = self.promised else { return Ok(()) };
        let samples = frame.header.samples() as i64;
        if self.part_end.is_some() || (i64::from(left) - 1) * samples > padding {
            return Ok(());
        }
        let mut last = frame;
        for _ in 0..left {
            match scan.next(Some(&last))? {
                (_, Some(next))
                    if next.offset == last.end()
                        && Summary::parse_later(next.header, scan.bytes(&next)?).is_none() =>
                {
                    last = next;
                }
                _ => {
                    self.part_end = Some(self.position + i64::from(left) * samples - padding);
                    return Ok(());
                }
            }
        }
        self.promised = None;
        Ok(())
    }

    /// Encoders disagree on whether a summary counts its own frame, so one may be missing.
    fn shortfall(&self) -> Option<Error> {
        let ((left, padding), last) = self.promised.filter(|(left, _)| *left > 1).zip(self.last)?;
        let end = self.position + i64::from(left) * last.header.samples() as i64 - padding;
        Some(cut_short(self.passed() as u64, end.max(0) as u64))
    }

    fn finish(&self, gap: Gap) -> Result<Option<String>> {
        if let Some(cut) = self.shortfall() {
            // A piece that was copied out of a longer file may keep its summary, but ends cleanly.
            let ends_cleanly = !gap.is_cut && gap.junk == 0 && self.passed() > 0;
            return if ends_cleanly { Ok(Some(cut.to_string())) } else { Err(cut) };
        }
        let is_short = self.part_end.is_some_and(|end| end > self.position);
        Ok(match self.promised {
            Some((0, _)) => None,
            _ if gap.is_cut || is_short => Some("truncated: the last MP3 frame is lost".into()),
            _ if gap.junk > 0 => Some(self.located("what follows the last MP3 frame is not audio")),
            _ => None,
        })
    }
}
