//! Matroska and WebM. Elements are met in the order they lie in, so those of unknown size, as a
//! browser records them, need no special care.

mod ebml;
mod track;

use std::ops::Range;
use std::sync::Arc;

use self::ebml::{Header, LONGEST_HEADER, float, integer, number, take_xiph_size};
use super::{Demuxer, Input, MAX_PACKET_BYTES, Packet, Trim};
use crate::error::{Error, Result};
use crate::formats::codec::Stream;
use crate::formats::fields::{be, rescale};
use crate::formats::trailers::is_trailer;

const FILE_HEADER: u64 = 0x1a45_dfa3;
const SEGMENT: u64 = 0x1853_8067;
const INFO: u64 = 0x1549_a966;
const TICK: u64 = 0x2a_d7b1;
const DURATION: u64 = 0x4489;
const TRACKS: u64 = 0x1654_ae6b;
const CLUSTER: u64 = 0x1f43_b675;
const SIMPLE_BLOCK: u64 = 0xa3;
const BLOCK_GROUP: u64 = 0xa0;
const BLOCK: u64 = 0xa1;
const DISCARD_PADDING: u64 = 0x75a2;
/// The rest of what a segment or a cluster may hold. Anything else there is damage, and to skip
/// it would lose audio in silence.
const PASSED_OVER: [u64; 12] = [
    FILE_HEADER,
    0x114d_9b74,
    0x1c53_bb6b,
    0x1941_a469,
    0x1043_a770,
    0x1254_c367,
    0xe7,
    0x5854,
    0xa7,
    0xab,
    0xec,
    0xbf,
];

#[derive(Clone)]
pub(crate) struct Matroska {
    elements: Elements,
    track: u64,
    stream: Arc<Stream>,
    /// In seconds.
    duration: Option<f64>,
    /// The sizes of the block's remaining packets, last first, and where the next one lies.
    laced: Vec<u64>,
    laced_offset: u64,
    /// For the block's last packet.
    trim: Trim,
}

/// A place among the elements of segments and clusters.
#[derive(Clone, Default)]
struct Elements {
    offset: u64,
    segment_end: Option<u64>,
    /// 0 if it is unknown.
    cluster_end: u64,
}

impl Elements {
    /// The next that holds tracks, facts or a block: its id and its body.
    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<(u64, Range<u64>)>> {
        let len = input.source.len();
        loop {
            let bytes = input.window.get(self.offset, LONGEST_HEADER)?;
            let header = Header::parse(bytes);
            let is_past_segment = self.segment_end.is_some_and(|end| self.offset >= end);
            let starts_file =
                header.as_ref().is_some_and(|it| [FILE_HEADER, SEGMENT].contains(&it.id));
            if bytes.is_empty() || is_past_segment && !starts_file {
                return Ok(None);
            }
            let is_cut = bytes.len() < LONGEST_HEADER;
            // No element starts as a tag, padding or a line end does.
            let may_end = self.segment_end.is_none() && self.offset >= self.cluster_end;
            if may_end && b"\0\r\nAIT".contains(&bytes[0]) && is_trailer(input.source, self.offset)?
            {
                return Ok(None);
            }
            let Some(header) = header else {
                return if is_cut { input.cut() } else { Err(damaged_at(self.offset)) };
            };
            let start = self.offset + header.len as u64;
            let end = header.size.map(|size| start + size);
            let is_wanted = [INFO, TRACKS, SIMPLE_BLOCK, BLOCK_GROUP].contains(&header.id);
            self.offset = match (header.id, end) {
                (SEGMENT, Some(end)) if end > len => {
                    let cause =
                        format!("the header promises {end} bytes, and the file holds {len}");
                    return Err(Error::Truncated(cause));
                }
                (SEGMENT, _) => {
                    self.segment_end = end.filter(|&end| end > start);
                    start
                }
                (CLUSTER, _) => {
                    self.cluster_end = end.unwrap_or(0);
                    if end.is_some_and(|end| end > len) {
                        input.cut::<()>()?;
                    }
                    start
                }
                (id, Some(end)) if is_wanted || PASSED_OVER.contains(&id) => match end > len {
                    false => end,
                    true if self.segment_end.is_none() => return input.cut(),
                    true => return Err(damaged_at(self.offset)),
                },
                _ => return Err(damaged_at(self.offset)),
            };
            if is_wanted {
                return Ok(Some((header.id, start..self.offset)));
            }
        }
    }
}

fn damaged_at(offset: u64) -> Error {
    Error::Corrupt(format!("Matroska data is damaged at byte {offset}"))
}

fn body<'a>(input: &'a mut Input<'_>, range: Range<u64>) -> Result<&'a [u8]> {
    input.window.get(range.start, (range.end - range.start).min(MAX_PACKET_BYTES as u64) as usize)
}

impl Matroska {
    fn read_group(&mut self, input: &mut Input<'_>, group: Range<u64>) -> Result<()> {
        let mut offset = group.start;
        while offset < group.end {
            let header = Header::parse(input.window.get(offset, LONGEST_HEADER)?);
            let element = header.and_then(|header| {
                let start = offset + header.len as u64;
                Some((header.id, start..start + header.size?)).filter(|it| it.1.end <= group.end)
            });
            let (id, range) = element.ok_or_else(|| damaged_at(offset))?;
            offset = range.end;
            match (id, (range.end - range.start) as usize) {
                (BLOCK, _) => self.read_block(input, range)?,
                (DISCARD_PADDING, len @ 1..=8) => {
                    let unused = 64 - 8 * len;
                    let nanos = (be(body(input, range)?, 0, len)? << unused) as i64 >> unused;
                    let frames = rescale(nanos.unsigned_abs(), 1_000_000_000, self.stream.rate);
                    self.trim =
                        if nanos < 0 { Trim::Ends(frames, 0) } else { Trim::Ends(0, frames) };
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn read_block(&mut self, input: &mut Input<'_>, block: Range<u64>) -> Result<()> {
        let damaged = || damaged_at(block.start);
        let (track, len) = number(input.window.get(block.start, 8)?).ok_or_else(damaged)?;
        if track == self.track {
            // A timestamp of two bytes follows the track's number.
            let bytes = body(input, block.clone())?.get(len + 2..).ok_or_else(damaged)?;
            let total = unlace(bytes, &mut self.laced).ok_or_else(damaged)?;
            self.laced_offset = block.end - total;
        }
        Ok(())
    }
}

/// From a block's flags on, puts its packets' sizes in `sizes`, last first, and returns their sum.
fn unlace(block: &[u8], sizes: &mut Vec<u64>) -> Option<u64> {
    let (flags, mut rest) = block.split_first()?;
    let lacing = flags >> 1 & 3;
    let others = if lacing == 0 { 0 } else { *rest.split_off_first()? };
    sizes.clear();
    for _ in 0..others {
        let size = match lacing {
            1 => take_xiph_size(&mut rest)?,
            2 => rest.len() as u64 / (u64::from(others) + 1),
            _ => {
                let (value, len) = number(rest)?;
                rest = &rest[len..];
                // After the first, each is a difference, offset by half its range.
                let bias = (1 << (7 * len - 1)) - 1;
                sizes.last().map_or(Some(value), |last| (last + value).checked_sub(bias))?
            }
        };
        sizes.push(Some(size).filter(|&size| size <= rest.len() as u64)?);
    }
    sizes.push((rest.len() as u64).checked_sub(sizes.iter().sum())?);
    sizes.reverse();
    Some(rest.len() as u64)
}

impl Demuxer for Matroska {
    const NAME: &'static str = "matroska";

    fn open(input: &mut Input<'_>) -> Result<Self> {
        let (mut elements, mut duration) = (Elements::default(), None);
        let (track, stream) = loop {
            match elements.next(input)? {
                Some((TRACKS, range)) => break track::choose(body(input, range)?)?,
                Some((INFO, range)) => {
                    let info = body(input, range)?;
                    let tick = integer(info, TICK).unwrap_or(1_000_000) as f64 / 1e9;
                    duration = float(info, DURATION).map(|ticks| ticks * tick);
                }
                Some(_) => return Err(Error::Corrupt("the Matroska file lists no tracks".into())),
                None => return Err(Error::Truncated("the file ends within its headers".into())),
            }
        };
        let (stream, laced, trim) = (stream.into(), Vec::new(), Trim::None);
        Ok(Self { elements, track, stream, duration, laced, laced_offset: 0, trim })
    }

    fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        loop {
            if let Some(len) = self.laced.pop() {
                let trim = if self.laced.is_empty() { self.trim } else { Trim::None };
                self.laced_offset += len;
                return Ok(Some(Packet { trim, ..Packet::at(self.laced_offset - len, len) }));
            }
            self.trim = Trim::None;
            match self.elements.next(input)? {
                Some((SIMPLE_BLOCK, range)) => self.read_block(input, range)?,
                Some((BLOCK_GROUP, range)) => self.read_group(input, range)?,
                // Another recording was joined to this one.
                Some((TRACKS, range)) => {
                    let (track, stream) = track::choose(body(input, range)?)?;
                    (self.track, self.stream) = (track, stream.into());
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    fn stated_length(&self, _input: &mut Input<'_>) -> Result<Option<u64>> {
        let frames = self.duration.map(|seconds| (seconds * f64::from(self.stream.rate)) as u64);
        Ok(frames.filter(|&frames| frames > 0))
    }
}
