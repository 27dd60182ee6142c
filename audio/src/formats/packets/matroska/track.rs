//! Which of a Matroska file's tracks is the audio, and what it holds.

use super::ebml::{child, children, float, integer, take_xiph_size};
use crate::error::{Error, Result};
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::codec::{Codec, Stream, aac, opus, vorbis};
use crate::formats::fields::{quoted, rescale};
use crate::formats::packets::no_audio;

const ENTRY: u64 = 0xae;
const NUMBER: u64 = 0xd7;
const TYPE: u64 = 0x83;
const IS_DEFAULT: u64 = 0x88;
const CODEC: u64 = 0x86;
const CODEC_SETUP: u64 = 0x63a2;
const CODEC_DELAY: u64 = 0x56aa;
const ENCODINGS: u64 = 0x6d80;
const AUDIO: u64 = 0xe1;
const RATE: u64 = 0xb5;
const OUTPUT_RATE: u64 = 0x78b5;
const CHANNELS: u64 = 0x9f;
const BITS: u64 = 0x6264;

/// The number and stream of the default audio track, or else of the first.
pub(super) fn choose(tracks: &[u8]) -> Result<(u64, Stream)> {
    let audio = children(tracks, ENTRY).filter(|track| integer(track, TYPE) == Some(2));
    let track = audio.min_by_key(|track| integer(track, IS_DEFAULT) == Some(0));
    let track = track.ok_or_else(no_audio)?;
    let mut stream = stream(track)?;
    // These two say their delay themselves.
    if !matches!(stream.codec, Codec::Opus(_) | Codec::Vorbis(_)) {
        stream.delay =
            rescale(integer(track, CODEC_DELAY).unwrap_or(0), 1_000_000_000, stream.rate);
    }
    Ok((integer(track, NUMBER).unwrap_or(0), stream))
}

fn stream(track: &[u8]) -> Result<Stream> {
    let unsupported = |name: &str| Err(Error::Unsupported(name.into()));
    if child(track, ENCODINGS).is_some() {
        return unsupported("a Matroska track that is encrypted, or has its headers stripped");
    }
    let [codec, setup, audio] =
        [CODEC, CODEC_SETUP, AUDIO].map(|id| child(track, id).unwrap_or_default());
    let rate = float(audio, RATE).unwrap_or(8000.0).round() as u64;
    let (channels, bits) =
        (integer(audio, CHANNELS).unwrap_or(1), integer(audio, BITS).unwrap_or(16));
    let plain = |codec| Stream::new(codec, rate, channels);
    match codec.split(|&byte| byte == 0).next().unwrap_or_default() {
        b"A_OPUS" if setup.is_empty() => opus::plain_stream(channels),
        b"A_OPUS" => opus::stream(setup),
        b"A_VORBIS" => {
            let damaged = || Error::Corrupt("the Vorbis headers are damaged".into());
            let (identification, setup) = vorbis_headers(setup).ok_or_else(damaged)?;
            vorbis::stream(identification, setup)
        }
        b"A_FLAC" => Stream::flac(setup),
        b"A_ALAC" => Stream::alac(setup),
        b"A_MPEG/L1" => plain(Codec::Mpeg("mp1")),
        b"A_MPEG/L2" => plain(Codec::Mpeg("mp2")),
        b"A_MPEG/L3" => plain(Codec::Mpeg("mp3")),
        b"A_PCM/INT/LIT" | b"A_PCM/INT/BIG" if bits == 8 => plain(Codec::Pcm(Encoding::U8)),
        b"A_PCM/INT/LIT" => plain(Codec::Pcm(Encoding::integer(bits, Order::Little)?)),
        b"A_PCM/INT/BIG" => plain(Codec::Pcm(Encoding::integer(bits, Order::Big)?)),
        b"A_PCM/FLOAT/IEEE" => plain(Codec::Pcm(Encoding::float(bits, Order::Little)?)),
        b"A_AAC" if float(audio, OUTPUT_RATE).is_some_and(|it| it > 1.5 * rate as f64) => {
            Err(aac::he_aac())
        }
        b"A_AAC" => aac::stream(setup),
        b"A_AAC/MPEG2/LC" | b"A_AAC/MPEG4/LC" => {
            let index = aac::RATES.iter().position(|&it| it == rate).unwrap_or(13);
            aac::stream(&aac::config(2, index as u64, channels))
        }
        b"A_AAC/MPEG2/LC/SBR" | b"A_AAC/MPEG4/LC/SBR" => Err(aac::he_aac()),
        b"A_AC3" => unsupported("AC-3"),
        b"A_EAC3" => unsupported("E-AC-3"),
        b"A_DTS" => unsupported("DTS"),
        b"A_TRUEHD" => unsupported("Dolby TrueHD"),
        b"A_WAVPACK4" => unsupported("WavPack"),
        other => unsupported(&format!("the codec {}", quoted(other))),
    }
}

/// The first and last of the three.
fn vorbis_headers(setup: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut rest = setup.strip_prefix(&[2])?;
    let (first, second) = (take_xiph_size(&mut rest)?, take_xiph_size(&mut rest)?);
    Some((rest.get(..first as usize)?, rest.get((first + second) as usize..)?))
}
