//! Uncompressed samples, converted in place. Through a general codec, that would cost more than
//! the features do.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use crate::error::{Error, Result};
use crate::formats::sink::Sink;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Little,
    Big,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    U8,
    /// Of so many bytes. Fewer valid bits sit at the top, and so need no care.
    Integer(usize, Order),
    Float(usize, Order),
    ALaw,
    MuLaw,
}

impl Encoding {
    pub(crate) fn integer(bits: u64, order: Order) -> Result<Self> {
        match bits.div_ceil(8) {
            width @ (1..=4 | 8) => Ok(Self::Integer(width as usize, order)),
            _ => Err(Error::Unsupported(format!("{bits}-bit integer samples"))),
        }
    }

    pub(crate) fn float(bits: u64, order: Order) -> Result<Self> {
        match bits {
            32 | 64 => Ok(Self::Float(bits as usize / 8, order)),
            _ => Err(Error::Unsupported(format!("{bits}-bit float samples"))),
        }
    }

    /// By the four letters that AIFF-C, CAF and QuickTime share.
    pub(crate) fn of_apple_tag(mut tag: [u8; 4], bits: u64) -> Option<Result<Self>> {
        tag.make_ascii_lowercase();
        Some(match &tag {
            b"none" | b"twos" => Self::integer(bits, Order::Big),
            b"sowt" => Self::integer(bits, Order::Little),
            b"raw " => Ok(Self::U8),
            b"in24" => Self::integer(24, Order::Big),
            b"in32" => Self::integer(32, Order::Big),
            b"42ni" | b"42n1" => Self::integer(24, Order::Little),
            b"23ni" => Self::integer(32, Order::Little),
            b"fl32" => Self::float(32, Order::Big),
            b"fl64" => Self::float(64, Order::Big),
            b"alaw" => Ok(Self::ALaw),
            b"ulaw" => Ok(Self::MuLaw),
            _ => return None,
        })
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ALaw => "alaw",
            Self::MuLaw => "mulaw",
            _ => "pcm",
        }
    }

    pub(crate) fn width(self) -> usize {
        match self {
            Self::Integer(width, _) | Self::Float(width, _) => width,
            Self::U8 | Self::ALaw | Self::MuLaw => 1,
        }
    }

    /// Pushes the whole frames in `data`.
    pub(crate) fn push(self, data: &[u8], channels: usize, sink: &mut Sink<'_>) -> Result<()> {
        let frame_bytes = channels * self.width();
        let append = |frames: Range<usize>, chosen, out: &mut Vec<f32>| {
            let data = &data[frames.start * frame_bytes..frames.end * frame_bytes];
            self.convert(data, (channels, chosen), out);
        };
        let shape = (data.len() / frame_bytes, channels);
        match self {
            Self::Float(..) => sink.push_floats(shape, append),
            _ => sink.push(shape, append),
        }
    }

    #[rustfmt::skip]
    fn convert(self, data: &[u8], layout: (usize, Range<usize>), out: &mut Vec<f32>) {
        use Encoding::{ALaw, Float, Integer, MuLaw, U8};
        use Order::{Big, Little};
        let short = |sample: i16| f32::from(sample) / 32768.0;
        let long = |sample: i32| sample as f32 * (1.0 / (1u32 << 31) as f32);
        let longest = |sample: i64| sample as f32 * (1.0 / (1u64 << 63) as f32);
        match self {
            U8 => mix(data, layout, out, |[byte]| (f32::from(byte) - 128.0) / 128.0),
            ALaw => mix(data, layout, out, a_law),
            MuLaw => mix(data, layout, out, mu_law),
            Integer(1, _) => mix(data, layout, out, |[byte]| f32::from(byte as i8) / 128.0),
            Integer(2, Little) => mix(data, layout, out, |b| short(i16::from_le_bytes(b))),
            Integer(2, Big) => mix(data, layout, out, |b| short(i16::from_be_bytes(b))),
            Integer(3, Little) => mix(data, layout, out, |[a, b, c]| long(i32::from_le_bytes([0, a, b, c]))),
            Integer(3, Big) => mix(data, layout, out, |[a, b, c]| long(i32::from_be_bytes([a, b, c, 0]))),
            Integer(4, Little) => mix(data, layout, out, |b| long(i32::from_le_bytes(b))),
            Integer(4, Big) => mix(data, layout, out, |b| long(i32::from_be_bytes(b))),
            Integer(_, Little) => mix(data, layout, out, |b| longest(i64::from_le_bytes(b))),
            Integer(_, Big) => mix(data, layout, out, |b| longest(i64::from_be_bytes(b))),
            Float(4, Little) => mix(data, layout, out, f32::from_le_bytes),
            Float(4, Big) => mix(data, layout, out, f32::from_be_bytes),
            Float(_, Little) => mix(data, layout, out, |b| f64::from_le_bytes(b) as f32),
            Float(_, Big) => mix(data, layout, out, |b| f64::from_be_bytes(b) as f32),
        }
    }
}

/// G.711 codes are a sign, a 3-bit exponent and a 4-bit mantissa. A-law flips every other bit.
fn a_law([byte]: [u8; 1]) -> f32 {
    let code = i32::from(byte ^ 0x55);
    let (exponent, step) = (code >> 4 & 7, (code & 15) * 16 + 8);
    let level = if exponent == 0 { step } else { (step + 256) << (exponent - 1) };
    (if code & 0x80 == 0 { -level } else { level }) as f32 / 32768.0
}

/// µ-law flips every bit, and offsets its levels by 132.
fn mu_law([byte]: [u8; 1]) -> f32 {
    let code = i32::from(!byte);
    let level = (((code & 15) * 8 + 132) << (code >> 4 & 7)) - 132;
    (if code & 0x80 == 0 { level } else { -level }) as f32 / 32768.0
}

/// Appends the mean of the `chosen` channels of each frame.
fn mix<const WIDTH: usize>(
    data: &[u8],
    (channels, chosen): (usize, Range<usize>),
    out: &mut Vec<f32>,
    convert: impl Fn([u8; WIDTH]) -> f32,
) {
    let samples = data.as_chunks::<WIDTH>().0;
    let stereo = samples.as_chunks::<2>().0;
    // Mono and stereo get loops of a fixed shape, which the compiler vectorises.
    dispatch!(Level::new(), _ => match (channels, chosen.len()) {
        (1, _) => out.extend(samples.iter().map(|&sample| convert(sample))),
        (2, 2) => {
            out.extend(stereo.iter().map(|&[left, right]| (convert(left) + convert(right)) / 2.0))
        }
        (_, count) => out.extend(samples.chunks_exact(channels).map(|frame| {
            frame[chosen.clone()].iter().map(|&sample| convert(sample)).sum::<f32>() / count as f32
        })),
    })
}
