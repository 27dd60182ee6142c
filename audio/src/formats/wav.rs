//! Uncompressed WAV, read in place. Packet by packet, it would cost more than the features do.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::{
    check_finite, check_length, check_rate, chosen_channels, clamp_span, cut_short, span_samples,
};
use crate::decoder::Request;
use crate::error::{Error, Result};
use crate::info::Info;

const TAG_PCM: u16 = 0x0001;
const TAG_FLOAT: u16 = 0x0003;
const TAG_A_LAW: u16 = 0x0006;
const TAG_MU_LAW: u16 = 0x0007;
const TAG_GSM: u16 = 0x0031;
const TAG_EXTENSIBLE: u16 = 0xfffe;
/// Writers that can't seek back leave a size just under 2 or 4 GiB.
const PLACEHOLDER_SIZES: [Range<u64>; 2] = [0x7fff_0000..0x8000_0001, 0xffff_0000..0x1_0000_0000];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Encoding {
    U8,
    I16,
    I24,
    I32,
    F32,
    F64,
    ALaw,
    MuLaw,
}

#[derive(Debug, Clone, Copy)]
struct Format {
    encoding: Encoding,
    channels: usize,
    rate: u32,
    frame_bytes: usize,
}

/// Where a WAV file's interleaved samples lie, and in what form.
pub(super) struct Pcm {
    format: Format,
    data: Range<usize>,
}

impl Pcm {
    /// `bytes` is the file, or its start. Returns `None` for other formats, and for WAV files that
    /// need a codec.
    pub(super) fn parse(bytes: &[u8], file_len: usize) -> Result<Option<Self>> {
        let is_riff = bytes.starts_with(b"RIFF") || bytes.starts_with(b"RF64");
        if !is_riff || bytes.get(8..12) != Some(b"WAVE") {
            return Ok(None);
        }
        let (mut format, mut size_64, mut rest) = (None, None, &bytes[12..]);
        while let Some((id, size, body)) = chunk(rest) {
            match id {
                b"fmt " => match Format::parse(body.get(..size).unwrap_or(body))? {
                    Some(parsed) => format = Some(parsed),
                    None => return Ok(None),
                },
                b"ds64" => size_64 = field(body, 8).map(u64::from_le_bytes),
                // An empty data chunk is told from an unfinished one by what follows it.
                b"data" if body.len() < 8 && bytes.len() < file_len => break,
                b"data" => {
                    let missing = || Error::Corrupt("the WAV file has no format chunk".into());
                    let format = format.ok_or_else(missing)?;
                    let declared =
                        size_64.filter(|_| size == u32::MAX as usize).unwrap_or(size as u64);
                    let data = sample_bytes(
                        body,
                        bytes.len() - body.len()..file_len,
                        declared,
                        format.frame_bytes,
                    )?;
                    return Ok(Some(Self { format, data }));
                }
                _ => {}
            }
            rest = body.get(size.saturating_add(size % 2)..).unwrap_or_default();
        }
        Err(Error::Truncated("the WAV file ends before its samples start".into()))
    }

    pub(super) fn info(&self) -> Info {
        let Format { encoding, channels, rate, frame_bytes } = self.format;
        let codec = match encoding {
            Encoding::ALaw => "alaw",
            Encoding::MuLaw => "mulaw",
            _ => "pcm",
        };
        Info::new(("wav", codec), rate, channels, (self.data.len() / frame_bytes) as u64)
    }

    /// Float files are left out, because a NaN can still fail them.
    pub(super) fn certain_length(&self, request: &Request<'_>) -> Option<(usize, u32)> {
        let (data, _) = self.select(request).ok().filter(|_| !self.format.is_float())?;
        Some((data.len() / self.format.frame_bytes, self.format.rate))
    }

    pub(super) fn decode(
        &self,
        bytes: &[u8],
        request: &Request<'_>,
        out: &mut Vec<f32>,
    ) -> Result<u32> {
        const FULL_SCALE: f32 = 1.0 / (1u32 << 31) as f32;
        let (data, chosen) = self.select(request)?;
        let (data, layout) = (&bytes[data], (self.format.channels, chosen));
        dispatch!(Level::new(), _ => match self.format.encoding {
            Encoding::U8 => mix(data, layout, out, |[byte]| (f32::from(byte) - 128.0) / 128.0),
            Encoding::I16 => mix(data, layout, out, |b| f32::from(i16::from_le_bytes(b)) / 32768.0),
            Encoding::I24 => mix(data, layout, out, |[a, b, c]| i32::from_le_bytes([0, a, b, c]) as f32 * FULL_SCALE),
            Encoding::I32 => mix(data, layout, out, |b| i32::from_le_bytes(b) as f32 * FULL_SCALE),
            Encoding::ALaw => mix(data, layout, out, a_law),
            Encoding::MuLaw => mix(data, layout, out, mu_law),
            Encoding::F32 => mix(data, layout, out, f32::from_le_bytes),
            Encoding::F64 => mix(data, layout, out, |b| f64::from_le_bytes(b) as f32),
        });
        if self.format.is_float() {
            check_finite(out)?;
        }
        Ok(self.format.rate)
    }

    /// The requested span's bytes, and the channels to average.
    fn select(&self, request: &Request<'_>) -> Result<(Range<usize>, Range<usize>)> {
        let Format { channels, rate, frame_bytes, .. } = self.format;
        let total = (self.data.len() / frame_bytes) as u64;
        let span = clamp_span(span_samples(request.span, rate)?, total, rate)?;
        check_length(span.end - span.start)?;
        let offset = |sample: u64| self.data.start + sample as usize * frame_bytes;
        let data = offset(span.start)..offset(span.end);
        Ok((data, chosen_channels(request.features.channel, channels)?))
    }
}

impl Format {
    fn parse(chunk: &[u8]) -> Result<Option<Self>> {
        let short = || Error::Truncated("the WAV format chunk is incomplete".into());
        let word = |offset| field(chunk, offset).map(u16::from_le_bytes).ok_or_else(short);
        let tag = match word(0)? {
            TAG_EXTENSIBLE => word(24)?,
            tag => tag,
        };
        let (channels, bits) = (usize::from(word(2)?), word(14)?);
        let rate = field(chunk, 4).map(u32::from_le_bytes).ok_or_else(short)?;
        if channels == 0 {
            return Err(Error::Corrupt("the WAV header says there are 0 channels".into()));
        }
        check_rate(rate)?;
        // The block size is often wrong, so it is believed only for 24 bits stored in 32.
        let in_32_bits = bits == 24 && usize::from(word(12)?) == 4 * channels;
        let width = match tag {
            TAG_A_LAW | TAG_MU_LAW => 1,
            _ if in_32_bits => 4,
            _ => usize::from(bits.div_ceil(8)),
        };
        let encoding = match (tag, width) {
            (TAG_PCM, 1) => Encoding::U8,
            (TAG_PCM, 2) => Encoding::I16,
            (TAG_PCM, 3) => Encoding::I24,
            (TAG_PCM, 4) if !in_32_bits => Encoding::I32,
            (TAG_A_LAW, _) => Encoding::ALaw,
            (TAG_MU_LAW, _) => Encoding::MuLaw,
            (TAG_FLOAT, 4) => Encoding::F32,
            (TAG_FLOAT, 8) => Encoding::F64,
            (TAG_PCM | TAG_FLOAT, _) => {
                return Err(Error::Unsupported(format!(
                    "WAV with {bits}-bit samples in {width} bytes"
                )));
            }
            (TAG_GSM, _) => return Err(Error::Unsupported("GSM 6.10".into())),
            _ => return Ok(None),
        };
        Ok(Some(Self { encoding, channels, rate, frame_bytes: channels * width }))
    }

    fn is_float(&self) -> bool {
        matches!(self.encoding, Encoding::F32 | Encoding::F64)
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// A chunk's id, its declared size, and everything after its header.
fn chunk(bytes: &[u8]) -> Option<(&[u8; 4], usize, &[u8])> {
    let size = u32::from_le_bytes(field(bytes, 4)?);
    Some((bytes.first_chunk()?, size as usize, &bytes[8..]))
}

/// The samples within `rest` of the file, which starts with `body`. It allows for the sizes that
/// unfinished and piped files declare.
fn sample_bytes(
    body: &[u8],
    rest: Range<usize>,
    declared: u64,
    frame_bytes: usize,
) -> Result<Range<usize>> {
    if declared == 0 {
        let is_chunk = |(id, size, _): (&[u8; 4], usize, _)| {
            id.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b' ') && size < rest.len()
        };
        return Ok(if chunk(body).is_some_and(is_chunk) { 0..0 } else { rest });
    }
    let is_placeholder = PLACEHOLDER_SIZES.iter().any(|sizes| sizes.contains(&declared));
    let counts_header = [0, 8].contains(&(rest.end as u64).wrapping_sub(declared));
    if declared <= rest.len() as u64 {
        Ok(rest.start..rest.start + declared as usize)
    } else if is_placeholder || counts_header {
        Ok(rest)
    } else {
        Err(cut_short((rest.len() / frame_bytes) as u64, declared / frame_bytes as u64))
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
#[inline(always)]
fn mix<const WIDTH: usize>(
    data: &[u8],
    (channels, chosen): (usize, Range<usize>),
    out: &mut Vec<f32>,
    convert: impl Fn([u8; WIDTH]) -> f32,
) {
    let samples = data.as_chunks::<WIDTH>().0;
    let stereo = samples.as_chunks::<2>().0;
    // Mono and stereo get loops of a fixed shape, which the compiler vectorises.
    match (channels, chosen.len()) {
        (1, _) => out.extend(samples.iter().map(|&sample| convert(sample))),
        (2, 2) => {
            out.extend(stereo.iter().map(|&[left, right]| (convert(left) + convert(right)) / 2.0))
        }
        (_, count) => out.extend(samples.chunks_exact(channels).map(|frame| {
            frame[chosen.clone()].iter().map(|&sample| convert(sample)).sum::<f32>() / count as f32
        })),
    }
}
