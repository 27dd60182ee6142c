//! Opus, always decoded at 48 kHz.

use std::fmt::Display;

use opus_pure::{OpusDecoder, Repacketizer, packet};

use super::{Codec, Stream};
use crate::error::{Error, Result};
use crate::formats::fields::{be, bytes_at, le};

const RATE: u64 = 48_000;
/// In a channel map, a channel with no sound.
const SILENT: u8 = 255;
/// For 3 to 8 channels, which of Vorbis's order is at each place of WAV's.
pub(super) const WAV_ORDER: [&[usize]; 6] = [
    &[0, 2, 1],
    &[0, 1, 2, 3],
    &[0, 2, 1, 3, 4],
    &[0, 2, 1, 5, 3, 4],
    &[0, 2, 1, 6, 5, 3, 4],
    &[0, 2, 1, 7, 5, 6, 3, 4],
];

#[derive(Debug, Clone)]
pub(crate) struct Head {
    gain: f32,
    streams: u8,
    /// So many of the first streams have two channels.
    pairs: u8,
    /// For each channel, which of the streams' channels it is.
    map: Vec<u8>,
}

/// From an `OpusHead` packet.
pub(crate) fn stream(packet: &[u8]) -> Result<Stream> {
    parse(packet.get(8..).unwrap_or_default(), le)
}

/// From MP4's `dOps` box, which has the same fields the other way round.
pub(crate) fn mp4_stream(body: &[u8]) -> Result<Stream> {
    parse(body, be)
}

/// For a container that holds no header.
pub(crate) fn plain_stream(channels: u64) -> Result<Stream> {
    parse(&[1, channels.min(255) as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0], le)
}

fn parse(head: &[u8], number: fn(&[u8], usize, usize) -> Result<u64>) -> Result<Stream> {
    let (family, channels) = (bytes_at(head, 10, 1)?[0], head[1]);
    let (streams, pairs, mut map) = match family {
        0 => (1, u8::from(channels == 2), (0..channels).collect()),
        1 | 2 | 255 => {
            let map = bytes_at(head, 13, channels.into())?.to_vec();
            (head[11], head[12], map)
        }
        _ => return Err(Error::Unsupported(format!("Opus with channel mapping family {family}"))),
    };
    let is_there = |&index: &u8| index == SILENT || index < streams.saturating_add(pairs);
    if streams < pairs.max(1) || !map.iter().all(is_there) {
        return Err(damaged("the channel map is wrong"));
    }
    if let (1, 3..=8) = (family, channels) {
        map = WAV_ORDER[map.len() - 3].iter().map(|&place| map[place]).collect();
    }
    let decibels = f64::from(number(head, 8, 2)? as i16) / 256.0;
    let gain = 10f64.powf(decibels / 20.0) as f32;
    let codec = Codec::Opus(Head { gain, streams, pairs, map });
    Ok(Stream { delay: number(head, 2, 2)?, ..Stream::new(codec, RATE, channels.into())? })
}

pub(super) fn frames(head: &[u8]) -> Option<u64> {
    packet::samples_48k(head).ok().map(|frames| frames as u64)
}

/// How much is decoded before the sample at `position`. A decoder that starts mid-stream only
/// converges on the true samples: the standard's 80 ms suit the ear, and a second makes the music
/// mode exact. The speech mode can stay slightly off until a pause, so near the start all is decoded.
pub(super) fn pre_roll(position: u64) -> u64 {
    if position < 20 * RATE { u64::MAX } else { RATE }
}

pub(super) struct Decoder {
    head: Head,
    streams: Vec<StreamDecoder>,
    samples: Vec<f32>,
    stream_samples: Vec<f32>,
    stream_packet: Vec<u8>,
}

impl Decoder {
    pub(super) fn new(head: &Head) -> Result<Self> {
        let new = |stream| StreamDecoder::new(1 + usize::from(stream < head.pairs));
        let streams = (0..head.streams).map(new).collect::<Result<_>>()?;
        let (samples, stream_samples, stream_packet) = Default::default();
        Ok(Self { head: head.clone(), streams, samples, stream_samples, stream_packet })
    }

    /// The packet's `frames`, interleaved.
    pub(super) fn decode(&mut self, mut packet: &[u8], frames: usize) -> Result<&[f32]> {
        let (Head { gain, map, .. }, last) = (&self.head, self.streams.len() - 1);
        self.samples.resize(frames * map.len(), 0.0);
        let mut first_channel = 0;
        for (number, stream) in self.streams.iter_mut().enumerate() {
            let mut own = packet;
            if number < last {
                let rest = take_delimited(packet, &mut self.stream_packet);
                packet = rest.ok_or_else(|| damaged("a packet lacks some of its streams"))?;
                own = &self.stream_packet;
            }
            let width = stream.decoder.channels();
            self.stream_samples.resize(frames * width, 0.0);
            stream.decode(own, &mut self.stream_samples)?;
            for (channel, &index) in map.iter().enumerate().filter(|(_, index)| **index != SILENT) {
                if let Some(side) =
                    usize::from(index).checked_sub(first_channel).filter(|&it| it < width)
                {
                    let from = self.stream_samples.chunks_exact(width);
                    let to = self.samples.chunks_exact_mut(map.len());
                    to.zip(from).for_each(|(to, from)| to[channel] = from[side] * gain);
                }
            }
            first_channel += width;
        }
        Ok(&self.samples)
    }
}

/// Gives its decoder one of a packet's parts (the standard's frames) at a time. A part of at most
/// a byte is a pause or a loss to conceal (RFC 6716, 3.2.1), which `opus-pure` would take for sound.
struct StreamDecoder {
    decoder: OpusDecoder,
    parts: Repacketizer,
    part: Vec<u8>,
}

impl StreamDecoder {
    fn new(channels: usize) -> Result<Self> {
        let decoder = OpusDecoder::new(RATE as i32, channels).map_err(damaged)?;
        Ok(Self { decoder, parts: Repacketizer::new(), part: Vec::new() })
    }

    fn decode(&mut self, packet: &[u8], out: &mut [f32]) -> Result<()> {
        self.parts.clear();
        self.parts.cat(packet).map_err(damaged)?;
        let frames = packet::samples_per_frame(packet, RATE as i32).map_err(damaged)?;
        let part_len = frames * self.decoder.channels();
        if part_len * self.parts.nb_frames() != out.len() {
            return Err(damaged("a packet is not as long as it says"));
        }
        for (number, out) in out.chunks_exact_mut(part_len).enumerate() {
            self.part.clear();
            self.parts.out_range_into(number, number + 1, &mut self.part).map_err(damaged)?;
            // It now has a header of one byte.
            let part = if self.part.len() > 2 { &self.part[..] } else { &[] };
            self.decoder.decode(part, frames, out).map_err(damaged)?;
        }
        Ok(())
    }
}

/// Copies the first stream's packet to `out`, and returns the rest. Such a packet is an ordinary
/// one with one more length at the end of its header (RFC 6716, appendix B).
fn take_delimited<'a>(packets: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let byte = |rest: &mut &[u8]| rest.split_off_first().map(|&byte| usize::from(byte));
    let length = |rest: &mut &[u8]| match byte(rest)? {
        first @ 252.. => Some(first + 4 * byte(rest)?),
        first => Some(first),
    };
    let (mut rest, mut body) = (packets, 0);
    // How many frames have lengths of their own, and how many share the extra one.
    let (listed, sharing) = match byte(&mut rest)? & 3 {
        0 => (0, 1),
        1 => (0, 2),
        2 => (1, 1),
        _ => {
            let flags = byte(&mut rest)?;
            let mut has_padding = flags & 0x40 != 0;
            while has_padding {
                let padding = byte(&mut rest)?;
                (body, has_padding) = (body + padding.min(254), padding == 255);
            }
            if flags & 0x80 == 0 { (0, flags & 0x3f) } else { ((flags & 0x3f).checked_sub(1)?, 1) }
        }
    };
    for _ in 0..listed {
        body += length(&mut rest)?;
    }
    packets[..packets.len() - rest.len()].clone_into(out);
    body += sharing * length(&mut rest)?;
    out.extend(rest.split_off(..body)?);
    Some(rest)
}

fn damaged(cause: impl Display) -> Error {
    Error::Corrupt(format!("Opus: {cause}"))
}
