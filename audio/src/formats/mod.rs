//! A file's bytes to mono samples at the file's own rate.

mod bits;
mod compressed;
mod flac;
mod mp3;
mod mp4;
mod sink;
mod sniff;
mod trailers;
mod wav;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fearless_simd::{Level, dispatch};

use self::sink::Sink;
use crate::decoder::{Request, Span};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::source::Source;
use crate::spec::{Channel, SAMPLE_RATES};

/// 18 hours at 16 kHz, and 4 GiB of floats.
const MAX_SAMPLES: u64 = 1 << 30;
/// Float files on a 32-bit integer scale stay below this; much more overflows a power spectrum.
const MAX_AMPLITUDE: f32 = 1e10;

/// How much may be read to learn a recording's length.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    /// A bounded amount, near the file's ends. The length may be an estimate.
    Headers,
    /// Whatever gives the length that decoding would.
    Exact,
}

/// Fills the empty `out` with the requested span and channel. Returns the rate, and any warning.
pub(crate) fn decode(
    source: Source<'_>,
    request: &Request<'_>,
    out: &mut Vec<f32>,
) -> Result<(u32, Option<String>)> {
    let bytes = source.read(0..source.len())?;
    let body = sniff::without_tags(&bytes);
    if let Some(pcm) = wav::Pcm::parse(body, body.len())? {
        return Ok((pcm.decode(body, request, out)?, None));
    }
    sniff::refuse_known_impostors(&bytes)?;
    let (source, mut sink) = (sniff::after_tags(source)?, Sink::new(request, out));
    contain_panics(|| match body {
        _ if body.starts_with(b"fLaC") => flac::decode(source, &mut sink),
        _ if sniff::is_mpeg_audio(body) => mp3::decode(source, &mut sink),
        _ => compressed::decode(source, &mut sink),
    })?;
    sink.finish()
}

/// Damaged files can trip assertions in the codecs.
fn contain_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Corrupt("the decoder gave up on it".into())))
}

/// The sample count and rate that [`decode`] is sure to give, if the header proves them.
pub(crate) fn certain_length(
    head: &[u8],
    file_len: usize,
    request: &Request<'_>,
) -> Option<(usize, u32)> {
    wav::Pcm::parse(head, file_len).ok()??.certain_length(request)
}

pub(crate) fn info_from_head(head: &[u8], file_len: usize) -> Option<Info> {
    let pcm = || wav::Pcm::parse(head, file_len).ok()?.map(|pcm| pcm.info());
    flac_info(head).or_else(pcm)
}

/// FLAC's first block holds the rate, the channels less one, the depth and the length, in 20, 3,
/// 5 and 36 bits. A piped file's length is 0.
fn flac_info(head: &[u8]) -> Option<Info> {
    let block = head
        .strip_prefix(b"fLaC")
        .filter(|block| block.first().is_some_and(|kind| kind & 0x7f == 0))?;
    let bits = u64::from_be_bytes(*block.get(14..)?.first_chunk()?);
    let (sample_rate, num_samples) = ((bits >> 44) as u32, bits & ((1 << 36) - 1));
    let info = Info::new(("flac", "flac"), sample_rate, (bits >> 41 & 7) as usize + 1, num_samples);
    (num_samples > 0 && check_rate(sample_rate).is_ok()).then_some(info)
}

pub(crate) fn info(source: Source<'_>, effort: Effort) -> Result<Info> {
    let bytes = source.read(0..source.len())?;
    let body = sniff::without_tags(&bytes);
    if let Some(pcm) = wav::Pcm::parse(body, body.len())? {
        return Ok(pcm.info());
    }
    sniff::refuse_known_impostors(&bytes)?;
    let source = sniff::after_tags(source)?;
    contain_panics(|| match body {
        _ if body.starts_with(b"fLaC") => flac::info(source, effort),
        _ if sniff::is_mpeg_audio(body) => mp3::info(source, effort),
        _ => compressed::info(source),
    })
}

pub(crate) fn span_length(span: Span, total: u64, rate: u32) -> Result<u64> {
    clamp_span(span_samples(span, rate)?, total, rate).map(|range| range.end - range.start)
}

pub(crate) fn check_length(samples: u64) -> Result<usize> {
    if samples > MAX_SAMPLES {
        return Err(Error::Limit(format!("the clip has more than {MAX_SAMPLES} samples")));
    }
    Ok(samples as usize)
}

fn check_rate(rate: u32) -> Result<()> {
    if SAMPLE_RATES.contains(&rate) {
        return Ok(());
    }
    let (low, high) = SAMPLE_RATES.into_inner();
    Err(Error::Limit(format!("the sample rate is {rate} Hz, outside {low} to {high}")))
}

fn check_finite(samples: &[f32]) -> Result<()> {
    // No early exit, so that the loop vectorises.
    if dispatch!(Level::new(), _ => samples.iter().fold(true, |sane, sample| sane & (sample.abs() <= MAX_AMPLITUDE)))
    {
        return Ok(());
    }
    Err(Error::Corrupt("some samples are NaN, infinite or absurdly large".into()))
}

/// The channels to average, out of `count`.
fn chosen_channels(channel: Channel, count: usize) -> Result<Range<usize>> {
    match channel {
        Channel::Mean => Ok(0..count),
        Channel::Index(index) if index < count => Ok(index..index + 1),
        Channel::Index(index) => Err(Error::OutOfRange(format!(
            "there is no channel {index}: the file has {count}, counted from 0"
        ))),
    }
}

/// The samples that `span` covers in a recording that never ends.
fn span_samples(span: Span, rate: u32) -> Result<Range<u64>> {
    let to_samples = |name: &str, seconds: f64| {
        if seconds.is_finite() && seconds >= 0.0 {
            Ok((seconds * f64::from(rate)).round() as u64)
        } else {
            Err(Error::OutOfRange(format!("the {name} is {seconds}; it must be 0 or more seconds")))
        }
    };
    let start = to_samples("offset", span.offset)?;
    let length = span.duration.map_or(Ok(u64::MAX), |seconds| to_samples("duration", seconds))?;
    Ok(start..start.saturating_add(length))
}

/// The part of `wanted` that exists in a recording of `total` samples.
fn clamp_span(wanted: Range<u64>, total: u64, rate: u32) -> Result<Range<u64>> {
    if total == 0 {
        return Err(Error::NotAudio("the file has a header but no samples".into()));
    }
    if wanted.start >= total {
        let seconds = |samples: u64| samples as f64 / f64::from(rate);
        return Err(Error::OutOfRange(format!(
            "the offset {:.3} s is past the end of the {:.3} s recording",
            seconds(wanted.start),
            seconds(total)
        )));
    }
    Ok(wanted.start..wanted.end.min(total))
}

fn cut_short(present: u64, declared: u64) -> Error {
    Error::Truncated(format!(
        "the header promises {declared} samples, and the file holds {present}"
    ))
}
