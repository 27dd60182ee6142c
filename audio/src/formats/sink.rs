//! Collects the wanted span of the wanted channels out of a format's samples.

use std::ops::Range;

use symphonia::core::audio::conv::IntoSample;
use symphonia::core::audio::sample::Sample;
use symphonia::core::audio::{Audio, AudioBuffer, GenericAudioBufferRef};

use super::{
    Decoded, check_finite, check_length, check_rate, chosen_channels, clamp_span, span_samples,
};
use crate::decoder::Request;
use crate::error::{Error, Result};
use crate::features::samples_needed;
use crate::spec::Channel;

/// Stopping early costs a seek to the end, which takes about as long as decoding this many.
const FEWEST_KEPT: usize = 1 << 15;
/// A streamed clip's samples are passed on in blocks of about this many, which stay in cache.
const BLOCK_SAMPLES: usize = 1 << 15;
/// A clip's length is projected once this fraction of what may be held has been decoded. It bounds
/// the work that is lost on a clip that turns out to be long.
const PROJECTED_AFTER: u64 = 32;

/// Takes each block of a streamed clip.
pub(crate) type Consumer<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;

/// What becomes of the samples.
pub(super) enum Keeping<'a> {
    /// They are all held. More than so many are [`Error::TooLongToHold`].
    AtMost(u64),
    /// They are passed on.
    Nothing(Consumer<'a>),
}

/// How much of the requested span is decoded.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    /// As much of its start as the features need.
    Needed,
    /// All that lies at this position or later.
    From(u64),
}

/// Positions count the recording's samples in one channel, from 0, after any encoder delay.
pub(crate) struct Sink<'a> {
    out: &'a mut Vec<f32>,
    keeping: Keeping<'a>,
    /// How many samples have left `out` for the consumer.
    passed_on: u64,
    request: &'a Request<'a>,
    extent: Extent,
    rate: Option<u32>,
    /// Whether `wanted` ends before the span does.
    is_cut: bool,
    wanted: Range<u64>,
    /// That of the next sample to be pushed. It is negative within an encoder's delay.
    position: i64,
    warnings: Vec<String>,
}

impl<'a> Sink<'a> {
    pub(super) fn new(
        request: &'a Request<'a>,
        extent: Extent,
        keeping: Keeping<'a>,
        out: &'a mut Vec<f32>,
    ) -> Self {
        Self {
            out,
            keeping,
            passed_on: 0,
            request,
            extent,
            rate: None,
            is_cut: false,
            wanted: 0..0,
            position: 0,
            warnings: Vec::new(),
        }
    }

    /// Says the rate before any samples, and again wherever it might change. Returns the wanted
    /// positions, which may lie past the recording's end.
    pub(super) fn start(&mut self, rate: u32) -> Result<Range<u64>> {
        match self.rate {
            Some(first) if first != rate => return Err(rate_changed(first, rate)),
            Some(_) => {}
            None => {
                check_rate(rate)?;
                let span = span_samples(self.request.span, rate)?;
                self.wanted = match self.extent {
                    Extent::From(start) => start.max(span.start)..span.end,
                    Extent::Needed => {
                        let needed = samples_needed(self.request, rate);
                        let most = needed.map_or(u64::MAX, |it| it.max(FEWEST_KEPT) as u64);
                        span.start..span.end.min(span.start.saturating_add(most))
                    }
                };
                (self.rate, self.is_cut) = (Some(rate), self.wanted.end < span.end);
            }
        }
        Ok(self.wanted.clone())
    }

    /// Refuses at once a recording of `total` samples if too many of them are wanted.
    pub(super) fn expect(&self, total: u64) -> Result<()> {
        self.check_count(self.wanted_of(total))
    }

    /// Gives up holding a clip that is heading for too many samples, judging by how far into a file
    /// of `len` bytes the decoder has come.
    pub(super) fn project(&self, offset: u64, len: u64) -> Result<()> {
        if let Keeping::AtMost(most) = self.keeping
            && self.out.len() as u64 > most / PROJECTED_AFTER
            && let Some(total) =
                (self.position.max(0) as u64).saturating_mul(len).checked_div(offset)
            && self.wanted_of(total) > most
        {
            return Err(Error::TooLongToHold);
        }
        Ok(())
    }

    fn wanted_of(&self, total: u64) -> u64 {
        total.min(self.wanted.end).saturating_sub(self.wanted.start)
    }

    fn check_count(&self, samples: u64) -> Result<()> {
        check_length(samples)?;
        match self.keeping {
            Keeping::AtMost(most) if samples > most => Err(Error::TooLongToHold),
            _ => Ok(()),
        }
    }

    /// The most frames that should be pushed at once.
    pub(super) fn block_frames(&self) -> u64 {
        match self.keeping {
            Keeping::AtMost(_) => u64::MAX,
            Keeping::Nothing(_) => BLOCK_SAMPLES as u64,
        }
    }

    /// Hands the samples to the consumer, if there is one and there are `fewest` or more.
    #[inline]
    fn pass_on(&mut self, fewest: usize) -> Result<()> {
        if let Keeping::Nothing(consume) = &mut self.keeping
            && self.out.len() >= fewest
        {
            self.out.chunks(2 * BLOCK_SAMPLES).try_for_each(consume)?;
            self.passed_on += self.out.len() as u64;
            self.out.clear();
        }
        Ok(())
    }

    /// For a codec that mixes its channels itself.
    pub(super) fn channel(&self) -> Channel {
        self.request.channel()
    }

    /// Says where the next sample lies: below 0 to drop a delay, or wherever a seek landed, which
    /// must not be past the next wanted sample.
    pub(super) fn seek(&mut self, position: i64) {
        self.position = position;
    }

    /// Says that the recording has `total` samples. Any after those are padding, and must have
    /// come in the last push.
    pub(super) fn end_at(&mut self, total: u64) {
        self.position = total.min(i64::MAX as u64) as i64;
        let left = total.saturating_sub(self.wanted.start).saturating_sub(self.passed_on);
        self.out.truncate(left.min(usize::MAX as u64) as usize);
    }

    /// Whether every wanted sample has been pushed.
    pub(super) fn is_full(&self) -> bool {
        self.position > 0 && self.position as u64 >= self.wanted.end
    }

    pub(super) fn check_cancelled(&self) -> Result<()> {
        self.request.check_cancelled()
    }

    /// Reports a fault that the samples survive. It reaches the row's `warning`.
    pub(super) fn warn(&mut self, warning: impl Into<String>) {
        const MOST_WARNINGS: usize = 4;
        let warning = warning.into();
        if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Takes a block of `frames` samples in each of `channels`. If some are wanted, `append` gets
    /// those frames and the channels to average, and appends one finite value for each frame.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        (frames, channels): (usize, usize),
        append: impl FnOnce(Range<usize>, Range<usize>, &mut Vec<f32>),
    ) -> Result<()> {
        self.pass_on(BLOCK_SAMPLES)?;
        let start = i128::from(self.position);
        self.position = self.position.saturating_add_unsigned(frames as u64);
        let index = |sample: u64| (i128::from(sample) - start).clamp(0, frames as i128) as usize;
        let kept = index(self.wanted.start)..index(self.wanted.end);
        if !kept.is_empty() {
            self.check_count(self.passed_on + (self.out.len() + kept.len()) as u64)?;
            append(kept, chosen_channels(self.request.channel(), channels)?, self.out);
        }
        Ok(())
    }

    /// As [`Self::push`], for values that might be NaN or infinite.
    #[inline(always)]
    pub(super) fn push_floats(
        &mut self,
        shape: (usize, usize),
        append: impl FnOnce(Range<usize>, Range<usize>, &mut Vec<f32>),
    ) -> Result<()> {
        self.pass_on(BLOCK_SAMPLES)?;
        let filled = self.out.len();
        self.push(shape, append)?;
        check_finite(&self.out[filled..])
    }

    pub(super) fn push_interleaved(&mut self, samples: &[f32], channels: usize) -> Result<()> {
        self.push_floats((samples.len() / channels, channels), |frames, chosen, out| {
            let samples = &samples[frames.start * channels..frames.end * channels];
            match (channels, chosen.len()) {
                (1, _) => out.extend_from_slice(samples),
                (2, 2) => out.extend(samples.as_chunks().0.iter().map(|[a, b]| (a + b) / 2.0)),
                (_, count) => out.extend(
                    (samples.chunks_exact(channels))
                        .map(|frame| frame[chosen.clone()].iter().sum::<f32>() / count as f32),
                ),
            }
        })
    }

    /// Takes what one of symphonia's codecs decoded.
    pub(super) fn push_planar(&mut self, buffer: &GenericAudioBufferRef<'_>) -> Result<()> {
        self.push_part(buffer, 0..buffer.frames())
    }

    pub(super) fn push_part(
        &mut self,
        buffer: &GenericAudioBufferRef<'_>,
        part: Range<usize>,
    ) -> Result<()> {
        use GenericAudioBufferRef::{F32, F64, S8, S16, S24, S32, U8, U16, U24, U32};
        let within = |frames: Range<usize>| part.start + frames.start..part.start + frames.end;
        self.push_floats((part.len(), buffer.num_planes()), |frames, chosen, out| match buffer {
            U8(buffer) => mix(buffer, within(frames), chosen, out),
            U16(buffer) => mix(buffer, within(frames), chosen, out),
            U24(buffer) => mix(buffer, within(frames), chosen, out),
            U32(buffer) => mix(buffer, within(frames), chosen, out),
            S8(buffer) => mix(buffer, within(frames), chosen, out),
            S16(buffer) => mix(buffer, within(frames), chosen, out),
            S24(buffer) => mix(buffer, within(frames), chosen, out),
            S32(buffer) => mix(buffer, within(frames), chosen, out),
            F32(buffer) => mix(buffer, within(frames), chosen, out),
            F64(buffer) => mix(buffer, within(frames), chosen, out),
        })
    }

    /// Unless the sink is full, its position must be the recording's length.
    pub(super) fn finish(mut self) -> Result<Decoded> {
        self.pass_on(0)?;
        let count = self.passed_on + self.out.len() as u64;
        let length = (!self.is_cut || !self.is_full()).then_some(count);
        let rate = self.rate.unwrap_or(1);
        clamp_span(self.wanted, self.position.max(0) as u64, rate)?;
        let warning = (!self.warnings.is_empty()).then(|| self.warnings.join("; "));
        Ok(Decoded { rate, length, warning })
    }
}

pub(super) fn rate_changed(from: u32, to: u32) -> Error {
    Error::Unsupported(format!("the sample rate changes from {from} to {to} Hz"))
}

fn mix<S: Sample + IntoSample<f32>>(
    buffer: &AudioBuffer<S>,
    frames: Range<usize>,
    channels: Range<usize>,
    out: &mut Vec<f32>,
) {
    let (start, count) = (out.len(), channels.len());
    let mut planes =
        channels.filter_map(|channel| buffer.plane(channel)).map(|plane| &plane[frames.clone()]);
    out.extend(planes.next().unwrap_or_default().iter().map(|&sample| sample.into_sample()));
    let sums = &mut out[start..];
    for plane in planes {
        sums.iter_mut().zip(plane).for_each(|(sum, &sample)| *sum += sample.into_sample());
    }
    if count > 1 {
        sums.iter_mut().for_each(|sum| *sum /= count as f32);
    }
}
