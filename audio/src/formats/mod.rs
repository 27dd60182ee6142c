//! A file's bytes to mono samples at the file's own rate.

mod bits;
mod codec;
mod fields;
mod flac;
mod mp3;
mod packets;
mod raw;
mod sink;
mod sniff;
mod trailers;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fearless_simd::{Level, dispatch};

pub(crate) use self::fields::rescale;
use self::packets::{adts::Adts, caf::Caf, matroska::Matroska, mp4::Mp4, ogg::Ogg};
use self::raw::Raw;
pub(crate) use self::sink::Consumer;
use self::sink::{Extent, Keeping, Sink};
use self::sniff::Kind;
use crate::decoder::{Request, Span};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::source::{Head, Source};
use crate::spec::{Channel, SAMPLE_RATES};

/// 18 hours at 16 kHz, and 4 GiB of floats.
const MAX_SAMPLES: u64 = 1 << 30;
/// Microphone arrays reach a few hundred.
const MAX_CHANNELS: u64 = 1024;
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

/// What a header of WAV or CAF turns out to hold.
enum Layout {
    Raw(Raw),
    /// In these bytes.
    Mpeg(Range<u64>),
    CafPackets,
}

/// A recognised file.
enum Reader<'a> {
    Raw(Source<'a>, Raw),
    Coded {
        source: Source<'a>,
        decode: fn(Source<'_>, &mut Sink<'_>) -> Result<()>,
        info: fn(Source<'_>, Effort) -> Result<Info>,
    },
}

impl<'a> Reader<'a> {
    fn open(source: Source<'a>) -> Result<Self> {
        let (kind, source) = sniff::recognise(source)?;
        let mpeg = |source| Self::Coded { source, decode: mp3::decode, info: mp3::info };
        let of_layout = |layout| match layout {
            Layout::Raw(raw) => Self::Raw(source, raw),
            Layout::Mpeg(range) => mpeg(source.slice(range)),
            Layout::CafPackets => Self::of_packets::<Caf>(source),
        };
        Ok(match kind {
            Kind::Wav => of_layout(raw::wav::parse(source)?),
            Kind::Caf => of_layout(raw::caf::parse(source)?),
            Kind::Aiff => Self::Raw(source, raw::aiff::parse(source)?),
            Kind::Au => Self::Raw(source, raw::au::parse(source)?),
            Kind::Sphere => Self::Raw(source, raw::sphere::parse(source)?),
            Kind::Flac => Self::Coded { source, decode: flac::decode, info: flac::info },
            Kind::Mpeg => mpeg(source),
            Kind::Adts => Self::of_packets::<Adts>(source),
            Kind::Matroska => Self::of_packets::<Matroska>(source),
            Kind::Mp4 => Self::of_packets::<Mp4>(source),
            Kind::Ogg => Self::of_packets::<Ogg>(source),
            Kind::Unknown => match mp3::info(source, Effort::Headers) {
                Ok(_) => mpeg(source),
                Err(error @ Error::Unreadable(_)) => return Err(error),
                Err(_) => return Err(sniff::not_audio(source)),
            },
        })
    }

    fn of_packets<D: packets::Demuxer>(source: Source<'a>) -> Self {
        Self::Coded { source, decode: packets::decode::<D>, info: packets::info::<D> }
    }

    fn decode(
        &self,
        request: &Request<'_>,
        extent: Extent,
        most: u64,
        out: &mut Vec<f32>,
    ) -> Result<Decoded> {
        self.fill(Sink::new(request, extent, Keeping::AtMost(most), out))
    }

    fn stream(
        &self,
        request: &Request<'_>,
        extent: Extent,
        consume: Consumer<'_>,
    ) -> Result<Decoded> {
        self.fill(Sink::new(request, extent, Keeping::Nothing(consume), &mut Vec::new()))
    }

    fn fill(&self, mut sink: Sink<'_>) -> Result<Decoded> {
        match self {
            Self::Raw(source, raw) => raw.decode(*source, &mut sink)?,
            Self::Coded { source, decode, .. } => decode(*source, &mut sink)?,
        }
        sink.finish()
    }

    fn info(&self, effort: Effort) -> Result<Info> {
        match self {
            Self::Raw(_, raw) => Ok(raw.info()),
            Self::Coded { source, info, .. } => info(*source, effort),
        }
    }

    /// Completes what is known of a span whose start was decoded. Its last sample is decoded too,
    /// which proves the header's length and shows a cut.
    fn measure(&self, request: &Request<'_>, start: &Decoded) -> Result<Decoded> {
        let total = self.info(Effort::Exact)?.num_samples;
        let span = clamp_span(span_samples(request.span, start.rate)?, total, start.rate)?;
        let end = self.stream(request, Extent::From(span.end - 1), &mut |_| Ok(()))?;
        let length = end.length.map(|last| span.end - 1 - span.start + last);
        Ok(Decoded { length, warning: start.warning.clone().or(end.warning), rate: start.rate })
    }

    /// Returns the whole span's length too, though `start` may cover only part of it.
    fn complete(&self, request: &Request<'_>, start: Decoded) -> Result<(Decoded, u64)> {
        let decoded = match start.length {
            Some(_) => start,
            // Whatever stands in the way of a short cut, the long way gives the verdict.
            None => (self.measure(request, &start))
                .or_else(|_| self.stream(request, Extent::From(0), &mut |_| Ok(())))?,
        };
        let length = decoded.length.unwrap_or_default();
        Ok((decoded, length))
    }
}

/// What decoding found, apart from the samples.
pub(crate) struct Decoded {
    pub(crate) rate: u32,
    /// The span's. It is unknown while only its start has been decoded.
    length: Option<u64>,
    pub(crate) warning: Option<String>,
}

/// Fills the empty `out` with the requested span and channel, or with as much of its start as the
/// features need, if that is `most` samples or fewer. Returns the whole span's length too.
pub(crate) fn decode(
    source: Source<'_>,
    request: &Request<'_>,
    most: u64,
    out: &mut Vec<f32>,
) -> Result<(Decoded, u64)> {
    contain_panics(|| {
        let reader = Reader::open(source)?;
        reader.complete(request, reader.decode(request, Extent::Needed, most, out)?)
    })
}

/// As [`decode`], but the samples go to `consume` a block at a time.
pub(crate) fn stream(
    source: Source<'_>,
    request: &Request<'_>,
    consume: Consumer<'_>,
) -> Result<(Decoded, u64)> {
    contain_panics(|| {
        let reader = Reader::open(source)?;
        reader.complete(request, reader.stream(request, Extent::Needed, consume)?)
    })
}

/// The span's length and the rate, as far as they can be told without decoding.
pub(crate) fn expected_length(source: Source<'_>, span: Span) -> Result<(u64, u32)> {
    let mut known = info(source, Effort::Headers)?;
    // An estimate will do for a span that ends before it.
    if !known.is_exact && span_samples(span, known.sample_rate)?.end > known.num_samples {
        known = info(source, Effort::Exact)?;
    }
    Ok((span_length(span, known.num_samples, known.sample_rate)?, known.sample_rate))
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
    sniff::by_mark(head).filter(|&kind| kind == Kind::Wav)?;
    let head = Head { bytes: head, file_len };
    let Ok(Layout::Raw(raw)) = raw::wav::parse(head.source()) else { return None };
    let info = raw.always_decodes().then(|| raw.info())?.within(request.span).ok()?;
    chosen_channels(request.channel(), info.channels).ok()?;
    Some((check_length(info.num_samples).ok()?, info.sample_rate))
}

pub(crate) fn info_from_head(head: &[u8], file_len: usize) -> Option<Info> {
    match sniff::by_mark(head)? {
        Kind::Flac => flac_info(head),
        Kind::Wav => match raw::wav::parse(Head { bytes: head, file_len }.source()).ok()? {
            Layout::Raw(raw) => Some(raw.info()),
            _ => None,
        },
        _ => None,
    }
}

/// FLAC's first block, which a piped file leaves with a length of 0.
fn flac_info(head: &[u8]) -> Option<Info> {
    let stream = codec::Stream::flac(head).ok().filter(|_| head[4] & 0x7f == 0)?;
    let length = fields::be(head, 21, 5).ok()? & ((1 << 36) - 1);
    (length > 0).then(|| Info::new(("flac", "flac"), stream.rate, stream.channels, length))
}

pub(crate) fn info(source: Source<'_>, effort: Effort) -> Result<Info> {
    contain_panics(|| Reader::open(source)?.info(effort))
}

pub(crate) fn span_length(span: Span, total: u64, rate: u32) -> Result<u64> {
    clamp_span(span_samples(span, rate)?, total, rate).map(|range| range.end - range.start)
}

pub(crate) fn check_length(samples: u64) -> Result<usize> {
    if samples > MAX_SAMPLES {
        return Err(Error::Limit(format!(
            "the clip has more than {MAX_SAMPLES} samples; read it in spans, or with --segment"
        )));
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

fn check_channels(count: u64) -> Result<usize> {
    match count {
        0 => Err(Error::Corrupt("the header says there are 0 channels".into())),
        1..=MAX_CHANNELS => Ok(count as usize),
        _ => Err(Error::Limit(format!("there are {count} channels, more than {MAX_CHANNELS}"))),
    }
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
