//! AAC: its configuration, and telling AAC-LC from the kinds that we can't decode.

use symphonia::core::codecs::audio::well_known::CODEC_ID_AAC;

use super::general::General;
use super::{Codec, Stream};
use crate::error::{Error, Result};
use crate::formats::fields::{be, bytes_at};

pub(crate) const FRAMES: u64 = 1024;
pub(crate) const RATES: [u64; 13] =
    [96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350];

/// Noise-like bands are filled from a random generator, whose state depends on every packet
/// before. Restarting the decoder at fixed packets makes a span equal to that part of the whole.
/// The first restart is late, so that a short clip has the very noise that ffmpeg gives it.
const FIRST_RESTART: u64 = 1024;
const RESTART_EVERY: u64 = 256;

pub(super) fn restarts_at(number: u64) -> bool {
    number >= FIRST_RESTART && number.is_multiple_of(RESTART_EVERY)
}

pub(super) fn is_needed(number: u64, distance: u64) -> bool {
    let wanted = number + distance / FRAMES;
    wanted < FIRST_RESTART || number + 1 >= wanted - wanted % RESTART_EVERY
}

pub(crate) fn he_aac() -> Error {
    Error::Unsupported("HE-AAC (AAC with SBR)".into())
}

/// From an AudioSpecificConfig.
pub(crate) fn stream(config: &[u8]) -> Result<Stream> {
    bytes_at(config, 0, 2)?;
    let mut at = 0;
    let mut take = |len| {
        at += len;
        bits(config, at - len, len)
    };
    let unsupported = |name: &str| Err(Error::Unsupported(name.into()));
    match take(5) {
        2 => {}
        5 | 29 => return Err(he_aac()),
        1 => return unsupported("AAC Main"),
        4 => return unsupported("AAC-LTP"),
        23 => return unsupported("AAC-LD"),
        31 if take(6) == 10 => return unsupported("xHE-AAC (USAC)"),
        31 => return unsupported("AAC-ELD, or another extension of MPEG-4 audio"),
        kind => return unsupported(&format!("MPEG-4 audio of object type {kind}")),
    }
    let rate = match take(4) {
        15 => take(24),
        index => RATES.get(index as usize).copied().unwrap_or(0),
    };
    let channels = match take(4) {
        0 => return unsupported("AAC with a custom layout of channels"),
        count @ 1..=2 => count,
        count @ 3..=6 => return unsupported(&format!("AAC with {count} channels")),
        _ => return unsupported("AAC with more than 6 channels"),
    };
    match take(3) {
        4.. => return unsupported("AAC with frames of 960 samples"),
        0 if (take(11), take(5), take(1)) == (0x2b7, 5, 1) => return Err(he_aac()),
        _ => {}
    }
    Stream::new(Codec::Aac(config.into()), rate, channels)
}

/// The AudioSpecificConfig of a stream whose container spells out its fields.
pub(crate) fn config(object_type: u64, rate_index: u64, channels: u64) -> [u8; 2] {
    ((object_type << 11 | rate_index << 7 | channels.min(15) << 3) as u16).to_be_bytes()
}

/// The object type and the codec's own set-up, from MPEG-4's nested descriptors.
pub(crate) fn descriptors(mut rest: &[u8]) -> Result<(u64, &[u8])> {
    let mut object_type = 0;
    while let [kind, after @ ..] = rest {
        let width = 1 + after.iter().take(3).take_while(|&&byte| byte >= 0x80).count();
        let len = bytes_at(after, 0, width)?.iter().fold(0, |n, b| n << 7 | usize::from(b & 0x7f));
        let body = &after[width..];
        let skipped = match kind {
            3 => {
                let flags = be(body, 2, 1)? as usize;
                let at = 3 + 2 * (flags >> 7);
                let url = if flags & 0x40 == 0 { 0 } else { 1 + be(body, at, 1)? as usize };
                at + url + 2 * (flags >> 5 & 1)
            }
            4 => {
                object_type = be(body, 0, 1)?;
                13
            }
            5 => return Ok((object_type, bytes_at(body, 0, len)?)),
            _ => len,
        };
        rest = body.get(skipped..).unwrap_or_default();
    }
    Ok((object_type, &[]))
}

/// Whether a stream that calls itself AAC-LC might be the half-rate core of HE-AAC.
pub(crate) fn may_hide_sbr(stream: &Stream) -> bool {
    matches!(stream.codec, Codec::Aac(_)) && stream.rate <= 24_000
}

/// Fails if the stream's first `packets` carry SBR, which the decoder would pass over in silence.
pub(crate) fn refuse_hidden_sbr(stream: &Stream, packets: &[Vec<u8>]) -> Result<()> {
    let Codec::Aac(config) = &stream.codec else { return Ok(()) };
    let is_most = |count: usize| count >= 2 && 2 * count > packets.len();
    let suspects: Vec<Vec<u8>> = packets.iter().filter_map(|it| without_sbr(it)).collect();
    if !is_most(suspects.len()) {
        return Ok(());
    }
    // Had the bits matched by chance, the cut would have taken part of the audio.
    let mut decoder = General::from_setup(CODEC_ID_AAC, config)?;
    let confirmed = suspects.iter().filter(|packet| decoder.decode(packet, 0).is_ok()).count();
    if is_most(confirmed) { Err(he_aac()) } else { Ok(()) }
}

/// The packet cut before what looks like a fill element of SBR data. Those come after the
/// channels, so they are sought backwards from the end mark, through any other fill elements.
fn without_sbr(packet: &[u8]) -> Option<Vec<u8>> {
    const FILL: u64 = 6;
    const MOST_ELEMENTS: usize = 8;
    let last = packet.iter().rposition(|&byte| byte != 0)?;
    let mut ends = vec![(8 * last + 8 - packet[last].trailing_zeros() as usize).checked_sub(3)?];
    for _ in 0..MOST_ELEMENTS {
        let end = ends.pop()?;
        for len in 0..270 {
            let (header, header_bits) = match len as u64 {
                len @ ..15 => (FILL << 4 | len, 7),
                len => (FILL << 12 | 15 << 8 | (len - 14), 15),
            };
            let Some(start) = end.checked_sub(header_bits + 8 * len) else { break };
            if bits(packet, start, header_bits) != header {
                continue;
            }
            if len >= 2 && matches!(bits(packet, start + header_bits, 4), 13 | 14) {
                let mut cut = packet[..(start + 3).div_ceil(8)].to_vec();
                cut[(start + 2) / 8] |= 0x80 >> ((start + 2) % 8);
                return Some(cut);
            }
            ends.push(start);
        }
    }
    None
}

/// Bits past the end are 0.
fn bits(bytes: &[u8], at: usize, len: usize) -> u64 {
    let bit = |at: usize| bytes.get(at / 8).map_or(0, |byte| byte >> (7 - at % 8) & 1);
    (at..at + len).fold(0, |value, at| value << 1 | u64::from(bit(at)))
}
