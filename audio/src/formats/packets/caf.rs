//! CAF files whose packets are listed in a table.

use std::sync::Arc;

use super::{Demuxer, Input, MAX_PACKET_BYTES, Packet};
use crate::error::{Error, Result};
use crate::formats::codec::{Codec, Stream, aac, opus, refuse_tag};
use crate::formats::fields::{be, rescale};
use crate::formats::raw::caf::Chunks;

const TABLE_HEADER_BYTES: usize = 24;

#[derive(Clone)]
pub(crate) struct Caf {
    stream: Arc<Stream>,
    table: Arc<[u8]>,
    /// Where the next entry lies in the table.
    entry: usize,
    /// 0 if each entry gives it.
    packet_bytes: u64,
    entries_have_frames: bool,
    packets_left: u64,
    offset: u64,
}

impl Demuxer for Caf {
    const NAME: &'static str = "caf";

    fn open(input: &mut Input<'_>) -> Result<Self> {
        let chunks = Chunks::read(input.source)?;
        let (cookie, rate, channels) =
            (input.source.read(chunks.cookie)?, chunks.rate, chunks.channels);
        let mut stream = match &chunks.codec {
            b"alac" => Stream::alac(&cookie)?,
            b"aac " => aac::stream(aac::descriptors(&cookie)?.1)?,
            b"opus" if cookie.starts_with(b"OpusHead") => opus::stream(&cookie)?,
            b"opus" => opus::plain_stream(channels)?,
            b".mp2" => Stream::new(Codec::Mpeg("mp2"), rate, channels)?,
            b".mp3" => Stream::new(Codec::Mpeg("mp3"), rate, channels)?,
            _ => return Err(refuse_tag(chunks.codec)),
        };
        let table = input.source.slice(chunks.packet_table).read(0..MAX_PACKET_BYTES as u64)?;
        let packets = match chunks
            .data
            .end
            .saturating_sub(chunks.data.start)
            .checked_div(chunks.packet_bytes)
        {
            Some(packets) => packets,
            None if table.is_empty() => {
                return Err(Error::Truncated("the CAF file lacks its table of packets".into()));
            }
            None => be(&table, 0, 8)?,
        };
        if !table.is_empty() {
            let at_our_rate = |frames| rescale(frames, rate, stream.rate);
            let (valid, priming) =
                (at_our_rate(be(&table, 8, 8)?), at_our_rate(be(&table, 16, 4)?));
            // Writers that don't know the padding leave both its ends at 0.
            if priming > 0 || be(&table, 20, 4)? > 0 {
                (stream.delay, stream.end) =
                    (priming, (valid > 0).then(|| priming.saturating_add(valid)));
            }
        }
        Ok(Self {
            stream: stream.into(),
            table: table.into(),
            entry: TABLE_HEADER_BYTES,
            packet_bytes: chunks.packet_bytes,
            entries_have_frames: chunks.packet_frames == 0,
            packets_left: packets,
            offset: chunks.data.start,
        })
    }

    fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    fn next(&mut self, _input: &mut Input<'_>) -> Result<Option<Packet>> {
        let Some(left) = self.packets_left.checked_sub(1) else { return Ok(None) };
        let len = if self.packet_bytes == 0 { self.number()? } else { self.packet_bytes };
        if self.entries_have_frames && self.packet_bytes == 0 {
            self.number()?;
        }
        let packet = Packet::at(self.offset, len);
        (self.packets_left, self.offset) = (left, self.offset.saturating_add(len));
        Ok(Some(packet))
    }

    fn has_table(&self) -> bool {
        self.stream.telling_bytes() == 0
    }

    fn stated_length(&self, _input: &mut Input<'_>) -> Result<Option<u64>> {
        Ok(be(&self.table, 8, 8).ok().filter(|&frames| frames > 0))
    }

    fn shared_bytes(&self) -> usize {
        self.table.len()
    }
}

impl Caf {
    /// The table's next, in groups of 7 bits.
    fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        loop {
            let byte = be(&self.table, self.entry, 1)?;
            (self.entry, number) = (self.entry + 1, number << 7 | byte & 0x7f);
            if byte < 0x80 {
                return Ok(number);
            }
        }
    }
}
