//! The path of a long clip: decode, resample and extract, a block at a time.
//!
//! Only the output is ever whole. Its size is learnt first, so that the caller can make room for
//! it or refuse the clip. The values are those of [`Decoder::load`], bit for bit.

use std::time::{Duration, Instant};

use crate::decoder::{Decoder, Request};
use crate::error::Result;
use crate::features::{Collector, FrameStream, frame_count};
use crate::formats::{self, Consumer, check_length, rescale};
use crate::resample::ResampleStream;
use crate::source::Source;

/// The size of a clip's features.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// The number of feature frames: at least 1, and at most `max_length`.
    pub frames: usize,
    /// The number of samples after resampling, before `max_length` is applied.
    pub num_samples: usize,
    /// The rate after resampling.
    pub sample_rate: u32,
    played_rate: u32,
}

impl Shape {
    /// What a request will give, from headers or by counting packets. A damaged file may then
    /// decode to another length: see [`Outcome::Reshaped`].
    ///
    /// # Errors
    /// If that shows that the clip can't give features.
    pub fn of(source: Source<'_>, request: &Request<'_>) -> Result<Self> {
        request.features.validate()?;
        let (length, native_rate) =
            formats::expected_length(source, request.span).or_else(|_| {
                // Only decoding tells whether the fault lies in what is wanted.
                let (decoded, length) = formats::stream(source, request, &mut |_| Ok(()))?;
                Result::Ok((length, decoded.rate))
            })?;
        if !request.may_stop_early() {
            check_length(length)?;
        }
        Self::new(request, length, native_rate)
    }

    fn new(request: &Request<'_>, length: u64, native_rate: u32) -> Result<Self> {
        let sample_rate = request.features.sample_rate.unwrap_or(native_rate);
        let played_rate = request.played_rate(native_rate);
        let num_samples = rescale(length, played_rate.into(), sample_rate) as usize;
        let frames = frame_count(request.features, sample_rate, num_samples)?;
        Ok(Self { frames, num_samples, sample_rate, played_rate })
    }
}

/// How streaming a clip ended.
#[derive(Debug)]
#[must_use]
pub enum Outcome {
    /// The output is complete.
    Done(Streamed),
    /// The file's headers were wrong, and the output is void. Stream it again with this shape.
    Reshaped(Shape),
}

/// What streaming a clip found, apart from its features.
#[derive(Debug)]
#[non_exhaustive]
pub struct Streamed {
    /// What was wrong with the file, if it could be decoded all the same.
    pub warning: Option<String>,
    /// The wall time spent decoding.
    pub decode_time: Duration,
    /// The wall time spent resampling.
    pub resample_time: Duration,
}

impl Decoder {
    /// Computes a clip's features into `out`, holding about a megabyte besides.
    ///
    /// # Errors
    /// As for [`Self::load_from`].
    ///
    /// # Panics
    /// If `out` does not hold exactly the shape's frames × dim values.
    pub fn stream(
        &mut self,
        source: Source<'_>,
        request: &Request<'_>,
        shape: Shape,
        out: &mut [f32],
    ) -> Result<Outcome> {
        let features = request.features;
        assert_eq!(
            out.len(),
            shape.frames * features.dim(),
            "the output must hold frames × dim values"
        );
        let mut collector = Collector::new(features, out);
        loop {
            let outcome =
                self.stream_frames(source, request, shape, &mut |values| collector.push(values))?;
            if let Outcome::Reshaped(_) = outcome {
                return Ok(outcome);
            }
            match collector.finish() {
                Some(next_pass) => collector = next_pass,
                None => return Ok(outcome),
            }
        }
    }

    /// Passes a clip's frames to `emit`, a block at a time. They are not scaled, cropped or padded,
    /// so this is for waveforms.
    ///
    /// # Errors
    /// As for [`Self::load_from`].
    #[doc(hidden)]
    pub fn stream_frames(
        &mut self,
        source: Source<'_>,
        request: &Request<'_>,
        shape: Shape,
        emit: &mut dyn FnMut(&[f32]),
    ) -> Result<Outcome> {
        let Shape { sample_rate, played_rate, .. } = shape;
        let mut resampler = ResampleStream::new(&mut self.resamplers, played_rate, sample_rate)?;
        let mut frames =
            FrameStream::new(self.extractors.get(&request.features.kind, sample_rate)?);
        // Each stage calls the next, so its time includes those that follow.
        let start = Instant::now();
        let mut from_resampling = Duration::ZERO;
        let mut from_extracting = Duration::ZERO;
        let extract: Consumer<'_> = &mut |samples| {
            timed(&mut from_extracting, || frames.push(samples, emit));
            Ok(())
        };
        let (decoded, length) = formats::stream(source, request, &mut |samples| {
            timed(&mut from_resampling, || resampler.push(samples, extract))
        })?;
        let decode_time = start.elapsed().saturating_sub(from_resampling);
        let found = Shape::new(request, length, decoded.rate)?;
        if found != shape {
            return Ok(Outcome::Reshaped(found));
        }
        timed(&mut from_resampling, || resampler.finish(extract))?;
        frames.finish(emit);
        let resample_time = from_resampling.saturating_sub(from_extracting);
        Ok(Outcome::Done(Streamed { warning: decoded.warning, decode_time, resample_time }))
    }
}

impl Request<'_> {
    /// Decodes the clip and keeps none of it. Returns its warning, if it has one.
    ///
    /// # Errors
    /// If it can't be decoded.
    pub fn verify(&self, source: Source<'_>) -> Result<Option<String>> {
        let (decoded, length) = formats::stream(source, self, &mut |_| Ok(()))?;
        Shape::new(self, length, decoded.rate).map(|_| decoded.warning)
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}
