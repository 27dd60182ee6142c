//! Opus, always decoded at 48 kHz.

use super::libopus::{self, MultistreamDecoder};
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
    libopus::packet_frames(head, RATE as i32)
}

/// How much is decoded before the sample at `position`. A decoder that starts mid-stream only
/// converges on the true samples: the standard's 80 ms suit the ear, and a second makes the music
/// mode exact. The speech mode can stay slightly off until a pause, so near the start all is decoded.
pub(super) fn pre_roll(position: u64) -> u64 {
    if position < 20 * RATE { u64::MAX } else { RATE }
}

pub(super) struct Decoder {
    decoder: MultistreamDecoder,
    channels: usize,
    gain: f32,
    samples: Vec<f32>,
}

impl Decoder {
    pub(super) fn new(head: &Head) -> Result<Self> {
        let decoder = MultistreamDecoder::new(RATE as i32, head.streams, head.pairs, &head.map)
            .ok_or_else(|| damaged("the channel map is wrong"))?;
        Ok(Self { decoder, channels: head.map.len(), gain: head.gain, samples: Vec::new() })
    }

    /// The packet's `frames`, interleaved.
    pub(super) fn decode(&mut self, packet: &[u8], frames: usize) -> Result<&[f32]> {
        self.samples.resize(frames * self.channels, 0.0);
        if self.decoder.decode(packet, &mut self.samples) != Some(frames) {
            return Err(damaged("a packet is damaged"));
        }
        if self.gain != 1.0 {
            self.samples.iter_mut().for_each(|sample| *sample *= self.gain);
        }
        Ok(&self.samples)
    }
}

fn damaged(cause: &str) -> Error {
    Error::Corrupt(format!("Opus: {cause}"))
}
