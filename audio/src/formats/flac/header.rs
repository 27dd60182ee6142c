//! A FLAC stream's metadata, and the header of each frame, as RFC 9639 defines them.

use super::checksum::is_header_intact;
use crate::error::{Error, Result};
use crate::formats::bits::Bits;
use crate::source::Window;

pub(super) const MAGIC: &[u8] = b"fLaC";
pub(super) const MAX_HEADER: usize = 16;
const RATES: [u32; 11] =
    [88_200, 176_400, 192_000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000];

/// What STREAMINFO says. Frames say most of it again, and they are believed first.
#[derive(Clone, Copy, Default)]
pub(super) struct Stream {
    rate: u32,
    bits: u32,
    /// 0 if the encoder couldn't say.
    pub(super) samples: u64,
    pub(super) first_frame: u64,
}

impl Stream {
    /// Reads the metadata that follows the signature at `offset`.
    pub(super) fn read(window: &mut Window<'_>, offset: u64) -> Result<Self> {
        let mut stream = Self { first_frame: offset + MAGIC.len() as u64, ..Self::default() };
        loop {
            let block = window.get(stream.first_frame, 4 + 18)?;
            let bits = &mut Bits::new(block);
            let (is_last, kind, len) = (bits.flag(), bits.take(7), bits.take(24));
            if bits.is_past_end() {
                return Err(Error::Truncated("the file ends inside its FLAC metadata".into()));
            }
            match (kind, len) {
                // Some writers don't mark the last block.
                (127, _) => return Ok(stream),
                (0, 34..) => {
                    bits.skip(80);
                    stream.rate = bits.take(20);
                    stream.bits = (bits.take(8) & 31) + 1;
                    stream.samples = u64::from(bits.take(4)) << 32 | u64::from(bits.take(32));
                }
                (0, _) => return Err(Error::Corrupt("the FLAC metadata is damaged".into())),
                _ => {}
            }
            stream.first_frame += 4 + u64::from(len);
            if is_last {
                return Ok(stream);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stereo {
    Independent,
    LeftSide,
    SideRight,
    MidSide,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) len: usize,
    /// That of the frame, or of its first sample.
    pub(super) number: u64,
    pub(super) samples: usize,
    pub(super) rate: u32,
    pub(super) channels: usize,
    pub(super) stereo: Stereo,
    pub(super) bits: u32,
}

impl Header {
    pub(super) fn parse(bytes: &[u8], stream: &Stream) -> Option<Self> {
        let bits = &mut Bits::new(bytes);
        if bits.take(16) >> 1 != 0x7ffc {
            return None;
        }
        let [size, rate, layout, depth] = [4, 4, 4, 4].map(|count| bits.take(count) as usize);
        // The number is coded as UTF-8 is.
        let ones = bits.peek().leading_ones();
        if ones == 1 || ones > 7 {
            return None;
        }
        bits.skip(ones + 1);
        let lead = u64::from(bits.take(7 - ones));
        let number = (1..ones).fold(lead, |number, _| number << 6 | u64::from(bits.take(8) & 63));
        let samples = match size {
            0 => return None,
            1 => 192,
            2..=5 => 144 << size,
            6 => bits.take(8) as usize + 1,
            7 => bits.take(16) as usize + 1,
            _ => 1 << size,
        };
        let rate = match rate {
            0 => stream.rate,
            12 => bits.take(8) * 1000,
            13 => bits.take(16),
            14 => bits.take(16) * 10,
            _ => *RATES.get(rate - 1)?,
        };
        let (channels, stereo) = match layout {
            0..8 => (layout + 1, Stereo::Independent),
            _ => (2, *[Stereo::LeftSide, Stereo::SideRight, Stereo::MidSide].get(layout - 8)?),
        };
        let len = bits.position / 8 + 1;
        let bits = [stream.bits, 8, 12, 0, 16, 20, 24, 32][depth / 2];
        let is_valid = depth % 2 == 0 && bits > 0 && is_header_intact(bytes.get(..len)?);
        is_valid.then_some(Self { len, number, samples, rate, channels, stereo, bits })
    }

    /// Whether this frame comes next. Old encoders number samples without saying so.
    pub(super) fn follows(&self, last: &Self) -> bool {
        self.number == last.number + 1 || self.number == last.number + last.samples as u64
    }

    /// The depth of a channel as it is coded. A difference takes one more bit.
    pub(super) fn coded_bits(&self, channel: usize) -> u32 {
        let is_side = matches!(
            (self.stereo, channel),
            (Stereo::SideRight, 0) | (Stereo::LeftSide | Stereo::MidSide, 1)
        );
        self.bits + u32::from(is_side)
    }
}
