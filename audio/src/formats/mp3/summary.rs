//! The frame without sound in which an encoder describes the rest: Xing, Info or VBRI.

use super::header::Header;

/// The standard's filter banks delay the sound by this many samples.
const DECODER_DELAY: i64 = 529;
const VBRI_AT: usize = 36;

#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    /// How many follow. An encoder that wrote to a pipe couldn't say.
    pub(super) frames: Option<u32>,
    /// Their length, with this frame's.
    pub(super) bytes: Option<u32>,
    /// The decoded samples at the start and at the end that are no part of the recording.
    pub(super) trim: Option<(i64, i64)>,
    pub(super) is_constant_rate: bool,
}

impl Summary {
    /// For a frame that follows others. Sound can hold the same four letters by chance, but it
    /// has side information.
    #[inline]
    pub(super) fn parse_later(header: Header, frame: &[u8]) -> Option<Self> {
        let side = frame.get(header.len()..4 + header.side_len())?;
        side.iter().all(|&byte| byte == 0).then(|| Self::parse(header, frame))?
    }

    pub(super) fn parse(header: Header, frame: &[u8]) -> Option<Self> {
        if header.layer() != 3 {
            return None;
        }
        let number = |at| Some(u32::from_be_bytes(*frame.get(at..)?.first_chunk()?));
        let has = |at, magic: &[u8; 4]| number(at) == Some(u32::from_be_bytes(*magic));
        let count = |at| number(at).filter(|&count| count > 0);
        if has(VBRI_AT, b"VBRI") {
            let (bytes, frames) = (count(VBRI_AT + 10), count(VBRI_AT + 14));
            return Some(Self { frames, bytes, ..Self::default() });
        }
        // LAME doesn't move it to make room for a checksum.
        let starts = [4, header.len()].map(|len| len + header.side_len());
        let start = starts.into_iter().find(|&at| has(at, b"Xing") || has(at, b"Info"))?;
        let (flags, mut at) = (number(start + 4)?, start + 8);
        let [frames, bytes, ..] = [(1, 4), (2, 4), (4, 100), (8, 4)].map(|(flag, len)| {
            (flags & flag != 0).then(|| at += len).and_then(|()| count(at - len))
        });
        let is_gapless = [b"LAME", b"Lavf", b"Lavc", b"L3.9"].iter().any(|name| has(at, name));
        let trim = number(at + 20).filter(|_| is_gapless).map(|both| {
            let (delay, padding) = (i64::from(both >> 12 & 0xfff), i64::from(both & 0xfff));
            (delay + DECODER_DELAY, (padding - DECODER_DELAY).max(0))
        });
        Some(Self { frames, bytes, trim, is_constant_rate: has(start, b"Info") })
    }
}
