//! A track's sample description, which says what codec its packets are in.

use super::boxes::{boxes, find};
use crate::error::{Error, Result};
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::codec::{Codec, Stream, aac, opus, refuse_tag};
use crate::formats::fields::{be, bytes_at, quoted};

/// From the body of `stsd`, and the ticks in a second of the track.
pub(super) fn stream(descriptions: &[u8], time_scale: u64) -> Result<Stream> {
    let lacks =
        |kind: &[u8]| Error::Corrupt(format!("the MP4 track lacks its {} box", quoted(kind)));
    let first = boxes(descriptions.get(8..).unwrap_or_default()).next();
    let (kind, entry) = first.ok_or_else(|| lacks(b"stsd"))?;
    let field = |at, len| be(entry, at, len);
    let (mut channels, mut bits, mut rate) = (field(16, 2)?, field(18, 2)?, field(24, 2)?);
    // Only QuickTime's versions add fields.
    let (version, mut flags) = (if descriptions[0] == 0 { field(8, 2)? } else { 0 }, 0);
    if version == 2 {
        rate = f64::from_bits(field(32, 8)?).round() as u64;
        (channels, bits, flags) = (field(40, 4)?, field(48, 4)?, field(52, 4)?);
    } else if rate == 0 || rate == time_scale % (1 << 16) {
        // The field has no room for a rate above 65,535 Hz.
        rate = time_scale;
    }
    let extras = entry.get([28, 44, 64][version.min(2) as usize]..).unwrap_or_default();
    let extra = |kind: &[u8; 4]| {
        find(extras, &[kind]).or_else(|| find(extras, &[b"wave", kind])).ok_or_else(|| lacks(kind))
    };
    let after_version = |kind| extra(kind).map(|body| body.get(4..).unwrap_or_default());
    let plain = |codec| Stream::new(codec, rate, channels);
    let order = |is_little| if is_little { Order::Little } else { Order::Big };
    match &kind {
        b"mp4a" => match aac::descriptors(after_version(b"esds")?)? {
            (0x40 | 0x66..=0x68, config) => {
                let stream = aac::stream(config)?;
                if rate == 2 * u64::from(stream.rate) { Err(aac::he_aac()) } else { Ok(stream) }
            }
            (0x69 | 0x6b, _) => plain(Codec::Mpeg("mp3")),
            (0xa5, _) => Err(refuse_tag(*b"ac-3")),
            (0xa9, _) => Err(refuse_tag(*b"dtsc")),
            (0xdd, _) => Err(Error::Unsupported("Vorbis in MP4".into())),
            (other, _) => Err(Error::Unsupported(format!("the MP4 object type {other:#04x}"))),
        },
        b"alac" => Stream::alac(after_version(b"alac")?),
        b"fLaC" => Stream::flac(after_version(b"dfLa")?),
        b"Opus" => opus::mp4_stream(extra(b"dOps")?),
        b".mp2" => plain(Codec::Mpeg("mp2")),
        b".mp3" | b"ms\0\x55" => plain(Codec::Mpeg("mp3")),
        b"lpcm" => plain(Codec::Pcm(match (flags & 1, flags & 4, bits) {
            (1, ..) => Encoding::float(bits, order(flags & 2 == 0))?,
            (_, 0, 8) => Encoding::U8,
            _ => Encoding::integer(bits, order(flags & 2 == 0))?,
        })),
        b"ipcm" | b"fpcm" => {
            let setup = bytes_at(after_version(b"pcmC")?, 0, 2)?;
            let encoding = if &kind == b"ipcm" { Encoding::integer } else { Encoding::float };
            plain(Codec::Pcm(encoding(setup[1].into(), order(setup[0] & 1 == 1))?))
        }
        _ => {
            let is_little = extra(b"enda").is_ok_and(|body| body.ends_with(&[1]));
            let encoding = Encoding::of_apple_tag(kind, bits).ok_or_else(|| refuse_tag(kind))?;
            plain(Codec::Pcm(match encoding? {
                Encoding::Integer(width, _) if is_little => Encoding::Integer(width, Order::Little),
                Encoding::Float(width, _) if is_little => Encoding::Float(width, Order::Little),
                encoding => encoding,
            }))
        }
    }
}
