//! A place in a container, with its time: which of each packet's samples are the recording's.

use std::ops::Range;
use std::sync::Arc;

use super::{Demuxer, Input, MAX_PACKET_BYTES, Packet, Trim};
use crate::error::{Error, Result};
use crate::formats::codec::{MAX_PACKET_FRAMES, Stream};
use crate::formats::sink::rate_changed;

#[derive(Clone)]
pub(super) struct Cursor<D> {
    pub(super) demuxer: D,
    /// The recording's samples so far.
    pub(super) position: u64,
    /// Its packets so far.
    pub(super) steps: u64,
    stream: Arc<Stream>,
    within: WithinStream,
}

#[derive(Clone, Default)]
struct WithinStream {
    packets: u64,
    decoded: u64,
    /// From [`Trim::After`].
    end: Option<u64>,
    last_block: u64,
}

pub(super) struct Step {
    pub(super) packet: Packet,
    /// Within its stream.
    pub(super) number: u64,
    /// Its stream's samples before it, kept or not.
    decoded: u64,
    pub(super) frames: usize,
    pub(super) kept: Range<usize>,
    /// That of the first sample kept.
    pub(super) position: u64,
    /// The delay that is left at the packet's start.
    lead: u64,
}

impl Step {
    pub(super) fn is_needed(&self, stream: &Stream, position: u64) -> bool {
        let distance = position.saturating_sub(self.position).saturating_add(self.lead);
        stream.is_needed(self.decoded, self.frames as u64, distance)
    }
}

impl<D: Demuxer> Cursor<D> {
    pub(super) fn new(demuxer: D) -> Self {
        let stream = Arc::clone(demuxer.stream());
        Self { demuxer, position: 0, steps: 0, stream, within: WithinStream::default() }
    }

    pub(super) fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// Whether the sample at `position` needs no packet before this place.
    pub(super) fn is_well_before(&self, position: u64) -> bool {
        let distance = position.saturating_sub(self.position);
        !self.stream.is_needed(self.within.decoded, MAX_PACKET_FRAMES, distance)
    }

    pub(super) fn step(&mut self, input: &mut Input<'_>) -> Result<Option<Step>> {
        if self.stream.end.is_some_and(|end| self.within.decoded >= end) {
            return Ok(None);
        }
        let Some(packet) = self.next_packet(input)? else { return Ok(None) };
        let (stream, within) = (&self.stream, &mut self.within);
        let head = input.bytes(&packet, stream.telling_bytes())?;
        let frames = stream.frames(head, packet.len, &mut within.last_block)?;
        let (front, back) = match packet.trim {
            Trim::Ends(front, back) => (front, back),
            _ => (0, 0),
        };
        let lead = stream.delay.saturating_sub(within.decoded).max(front);
        let left = stream.end.or(within.end).unwrap_or(u64::MAX).saturating_sub(within.decoded);
        let end = frames.saturating_sub(back).min(left);
        let kept = lead.min(end) as usize..end as usize;
        let (number, decoded, position) = (within.packets, within.decoded, self.position);
        within.packets += 1;
        within.decoded += frames;
        self.steps += 1;
        self.position += kept.len() as u64;
        Ok(Some(Step { packet, number, decoded, frames: frames as usize, kept, position, lead }))
    }

    /// The next that isn't empty.
    fn next_packet(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        while let Some(packet) = self.demuxer.next(input)? {
            let stream = self.demuxer.stream();
            if !Arc::ptr_eq(stream, &self.stream) {
                if stream.rate != self.stream.rate {
                    return Err(rate_changed(self.stream.rate, stream.rate));
                }
                (self.stream, self.within) = (Arc::clone(stream), WithinStream::default());
            }
            if let Trim::After(left) = packet.trim {
                self.within.end = left.map(|left| self.within.decoded.saturating_add(left));
            }
            let end = packet.offset.saturating_add(packet.len as u64);
            if !packet.is_joined && end > input.source.len() {
                return Err(Error::Truncated("the file ends in the middle of its audio".into()));
            }
            match packet.len {
                0 => {}
                1..=MAX_PACKET_BYTES => return Ok(Some(packet)),
                len => return Err(Error::Corrupt(format!("a packet claims {len} bytes"))),
            }
        }
        Ok(None)
    }
}
