//! The codecs that containers carry: how each is set up, and how long a packet of it lasts.

pub(super) mod aac;
pub(super) mod decoder;
pub(super) mod general;
mod libopus;
pub(super) mod opus;
pub(super) mod pcm;
pub(super) mod vorbis;
mod vorbis_channels;

use self::pcm::Encoding;
use super::fields::{be, bytes_at, quoted};
use super::{check_channels, check_rate};
use crate::error::{Error, Result};

/// No packet of any codec decodes to more.
pub(super) const MAX_PACKET_FRAMES: u64 = 1 << 16;

#[derive(Debug)]
pub(super) enum Codec {
    /// With its AudioSpecificConfig.
    Aac(Vec<u8>),
    /// With its magic cookie.
    Alac(Vec<u8>),
    /// With its STREAMINFO.
    Flac(Vec<u8>),
    /// By its name. The frames say the rest.
    Mpeg(&'static str),
    Opus(opus::Head),
    Pcm(Encoding),
    Vorbis(vorbis::Setup),
}

/// One run of packets that a single decoder takes.
#[derive(Debug)]
pub(super) struct Stream {
    pub(super) codec: Codec,
    pub(super) rate: u32,
    pub(super) channels: usize,
    /// How many of the first decoded samples are no part of the recording.
    pub(super) delay: u64,
    /// Decoded samples from this one on are no part of it either.
    pub(super) end: Option<u64>,
}

impl Stream {
    pub(super) fn new(codec: Codec, rate: u64, channels: u64) -> Result<Self> {
        let (rate, channels) = (rate.min(u32::MAX.into()) as u32, check_channels(channels)?);
        check_rate(rate)?;
        Ok(Self { codec, rate, channels, delay: 0, end: None })
    }

    pub(super) fn alac(mut cookie: &[u8]) -> Result<Self> {
        // Older writers leave QuickTime's boxes around it.
        for wrapper in [b"frma", b"alac"] {
            if cookie.get(4..8) == Some(wrapper) {
                cookie = cookie.get(12..).unwrap_or_default();
            }
        }
        let cookie = bytes_at(cookie, 0, 24)?;
        // symphonia gets the second of a pair wrong.
        if cookie[5] == 32 && cookie[9] > 1 {
            return Err(Error::Unsupported("32-bit ALAC with several channels".into()));
        }
        Self::new(Codec::Alac(cookie.into()), be(cookie, 20, 4)?, cookie[9].into())
    }

    /// From its metadata blocks, of which STREAMINFO is the first.
    pub(super) fn flac(blocks: &[u8]) -> Result<Self> {
        let info = bytes_at(blocks.strip_prefix(b"fLaC").unwrap_or(blocks), 4, 34)?;
        let bits = be(info, 10, 3)?;
        Self::new(Codec::Flac(info.into()), bits >> 4, (bits >> 1 & 7) + 1)
    }

    pub(super) fn codec_name(&self) -> &'static str {
        match self.codec {
            Codec::Aac(_) => "aac",
            Codec::Alac(_) => "alac",
            Codec::Flac(_) => "flac",
            Codec::Mpeg(name) => name,
            Codec::Opus(_) => "opus",
            Codec::Pcm(encoding) => encoding.name(),
            Codec::Vorbis(_) => "vorbis",
        }
    }

    /// How many of a packet's first bytes [`Self::frames`] reads.
    pub(super) fn telling_bytes(&self) -> usize {
        if matches!(self.codec, Codec::Aac(_) | Codec::Pcm(_)) { 0 } else { 16 }
    }

    /// The samples in a packet of `len` bytes that starts with `head`. Vorbis carries
    /// `last_block` from one packet to the next, from 0.
    pub(super) fn frames(&self, head: &[u8], len: usize, last_block: &mut u64) -> Result<u64> {
        let frames = match &self.codec {
            Codec::Aac(_) => Some(aac::FRAMES),
            Codec::Alac(cookie) => alac_frames(head, cookie),
            Codec::Flac(_) => flac_frames(head),
            Codec::Mpeg(_) => mpeg_frames(head),
            Codec::Opus(_) => opus::frames(head),
            Codec::Pcm(encoding) => return Ok((len / (encoding.width() * self.channels)) as u64),
            Codec::Vorbis(setup) => setup.frames(head, last_block),
        };
        let damaged = || Error::Corrupt(format!("a packet of {} is damaged", self.codec_name()));
        frames.filter(|&frames| frames <= MAX_PACKET_FRAMES).ok_or_else(damaged)
    }

    /// Whether a packet of so many `frames`, which starts after so many are `decoded`, must be
    /// decoded too for the samples from `distance` after its start to be right.
    pub(super) fn is_needed(&self, decoded: u64, frames: u64, distance: u64) -> bool {
        let memory = match self.codec {
            Codec::Aac(_) => return aac::is_needed(decoded / aac::FRAMES, distance),
            Codec::Alac(_) | Codec::Flac(_) | Codec::Pcm(_) => 0,
            // At the lowest bit rates, the bit reservoir can reach back 255 short frames.
            Codec::Mpeg(_) => 256 * 576,
            Codec::Opus(_) => opus::pre_roll(decoded.saturating_add(distance)),
            Codec::Vorbis(_) => vorbis::LONGEST_BLOCK,
        };
        distance < frames.saturating_add(memory)
    }
}

/// The 20th bit says whether a count, other than the usual one, follows the 23rd.
fn alac_frames(head: &[u8], cookie: &[u8]) -> Option<u64> {
    match head.get(2)? & 0x10 {
        0 => be(cookie, 0, 4).ok(),
        _ => Some(be(head, 2, 5).ok()? >> 1 & 0xffff_ffff),
    }
}

fn flac_frames(head: &[u8]) -> Option<u64> {
    let &[0xff, 0xf8 | 0xf9, codes, _, number, ..] = head else { return None };
    let after_number = 4 + number.leading_ones().max(1) as usize;
    match codes >> 4 {
        0 => None,
        1 => Some(192),
        code @ 2..=5 => Some(144 << code),
        code @ 6..=7 => Some(be(head, after_number, usize::from(code) - 5).ok()? + 1),
        code => Some(1 << code),
    }
}

fn mpeg_frames(head: &[u8]) -> Option<u64> {
    let &[0xff, bits @ 0xe0..=0xff, ..] = head else { return None };
    match (bits >> 1 & 3, bits & 0x18 == 0x18) {
        (3, _) => Some(384),
        (2, _) | (1, true) => Some(1152),
        (1, false) => Some(576),
        _ => None,
    }
}

/// Names a codec that MP4, AIFF-C or CAF gives as four letters.
pub(super) fn refuse_tag(tag: [u8; 4]) -> Error {
    let name = match &tag {
        b"samr" | b"sawb" => "AMR",
        b"ac-3" | b"sac3" => "AC-3",
        b"ec-3" => "E-AC-3",
        b"ac-4" => "AC-4",
        b"mlpa" => "Dolby TrueHD",
        b"dtsc" | b"dtsh" | b"dtsl" | b"dtse" => "DTS",
        b"aach" | b"aacp" => "HE-AAC",
        b"GSM " | b"agsm" => "GSM 6.10",
        b"ilbc" => "iLBC",
        b"ima4" => "IMA ADPCM in a QuickTime movie",
        b"enca" | b"drms" | b"aavd" => "encrypted (DRM) audio",
        _ => return Error::Unsupported(format!("the codec {}", quoted(&tag))),
    };
    Error::Unsupported(name.into())
}
