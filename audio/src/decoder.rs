//! The path of one clip: decode, resample, extract.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::features::{Extractor, Extractors, frame_count, samples_needed, values_held};
use crate::formats::{self, rescale};
use crate::resample::{Resamplers, resampled_len};
use crate::source::Source;
use crate::spec::{Channel, Features};

/// Buffers above this many samples (32 MB) are freed, so one long file isn't paid for forever.
const KEPT_SAMPLES: usize = 8 << 20;
/// Ludwig's spectra have a little over two values for each sample. Only unusual settings give more.
const WIDEST_FEATURES: usize = 3;

/// A stretch of a recording, in seconds. The default is all of it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Span {
    /// Where the stretch starts.
    pub offset: f64,
    /// How long it lasts. It stops at the recording's end in any case.
    pub duration: Option<f64>,
}

/// What is wanted from one file.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Request<'a> {
    /// The features to compute.
    pub features: &'a Features,
    /// The part of the recording to use.
    pub span: Span,
    /// A channel to take, whatever the features say.
    pub channel: Option<usize>,
    /// Plays the span this many times as fast, which also shifts its pitch.
    #[doc(hidden)]
    pub speed: Option<f64>,
    /// Once set, decoding stops at the next packet with [`Error::Cancelled`].
    pub cancelled: Option<&'a AtomicBool>,
}

impl<'a> Request<'a> {
    /// Asks for the features of a whole recording.
    pub fn new(features: &'a Features) -> Self {
        Self { features, span: Span::default(), channel: None, speed: None, cancelled: None }
    }

    /// The number of frames that a file will give, where its `head` and length make that certain.
    ///
    /// It lets a caller lay out a batch first and have the features written in place.
    pub fn known_frames(&self, head: &[u8], file_len: usize) -> Option<usize> {
        let (samples, native_rate) = formats::certain_length(head, file_len, self)?;
        let rate = self.features.sample_rate.unwrap_or(native_rate);
        self.features.validate().ok()?;
        let samples = resampled_len(samples, self.played_rate(native_rate), rate).ok()?;
        frame_count(self.features, rate, samples).ok()
    }

    /// Whether a long recording's end can go undecoded.
    #[doc(hidden)]
    pub fn may_stop_early(&self) -> bool {
        let is_bounded = || samples_needed(self, 16_000).is_some();
        self.span.duration.is_some() || self.features.validate().is_ok() && is_bounded()
    }

    /// A change of speed is resampling from a rate that the file doesn't have.
    pub(crate) fn played_rate(&self, native_rate: u32) -> u32 {
        let faster = |speed: f64| ((f64::from(native_rate) * speed).round() as u32).max(1);
        self.speed.map_or(native_rate, faster)
    }

    pub(crate) fn channel(&self) -> Channel {
        self.channel.map_or(self.features.channel, Channel::Index)
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        match self.cancelled {
            Some(flag) if flag.load(Ordering::Relaxed) => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }
}

/// Decodes clips one after another. It keeps FFT plans and buffers, so use one for each thread.
#[derive(Default)]
pub struct Decoder {
    samples: Vec<f32>,
    resampled: Vec<f32>,
    pub(crate) resamplers: Resamplers,
    pub(crate) extractors: Extractors,
}

impl Decoder {
    /// Makes a decoder. Plans are made on first use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Decodes and resamples a file's bytes. The format is told from the content.
    ///
    /// # Errors
    /// Anything that would make the features wrong or empty: see [`Error`].
    pub fn load(&mut self, bytes: &[u8], request: &Request<'_>) -> Result<Clip<'_>> {
        self.load_from(Source::of_bytes(bytes), request)
    }

    /// As [`Self::load`], reading only what the request needs of a ranged source.
    ///
    /// # Errors
    /// As for [`Self::load`], or if the source can't be read.
    pub fn load_from(&mut self, source: Source<'_>, request: &Request<'_>) -> Result<Clip<'_>> {
        self.load_within(source, request, usize::MAX)
    }

    /// As [`Self::load_from`], if the clip's samples take about `most_bytes` or less. A longer clip
    /// gives `None`, with little work lost, and is for [`Self::stream`].
    ///
    /// # Errors
    /// As for [`Self::load_from`].
    pub fn load_short(
        &mut self,
        source: Source<'_>,
        request: &Request<'_>,
        most_bytes: usize,
    ) -> Result<Option<Clip<'_>>> {
        match self.load_within(source, request, most_bytes / size_of::<f32>()) {
            Err(Error::TooLongToHold) => Ok(None),
            loaded => loaded.map(Some),
        }
    }

    fn load_within(
        &mut self,
        source: Source<'_>,
        request: &Request<'_>,
        most_samples: usize,
    ) -> Result<Clip<'_>> {
        let features = request.features;
        features.validate()?;
        request.check_cancelled()?;
        for buffer in [&mut self.samples, &mut self.resampled] {
            buffer.clear();
            buffer.shrink_to(KEPT_SAMPLES);
        }

        let start = Instant::now();
        let (decoded, length) =
            formats::decode(source, request, most_samples as u64, &mut self.samples)?;
        let (native_rate, warning) = (decoded.rate, decoded.warning);
        let decode_time = start.elapsed();

        let sample_rate = features.sample_rate.unwrap_or(native_rate);
        let played_rate = request.played_rate(native_rate);
        let resampled = resampled_len(self.samples.len(), played_rate, sample_rate)?;
        if resampled.max(values_held(features, sample_rate, resampled) / WIDEST_FEATURES)
            > most_samples
        {
            return Err(Error::TooLongToHold);
        }
        let (samples, resample_time) = if sample_rate == played_rate {
            (&self.samples[..], Duration::ZERO)
        } else {
            let rates = (played_rate, sample_rate);
            let samples = self.resamplers.resample(&self.samples, rates, &mut self.resampled)?;
            (samples, start.elapsed() - decode_time)
        };

        // `samples` may be only the start of the span.
        let num_samples = rescale(length, played_rate.into(), sample_rate) as usize;
        let frames = frame_count(features, sample_rate, num_samples)?;
        let extractor = self.extractors.get(&features.kind, sample_rate)?;
        let dim = features.dim();
        Ok(Clip {
            samples,
            num_samples,
            sample_rate,
            frames,
            dim,
            extractor,
            decode_time,
            resample_time,
            warning,
        })
    }
}

/// A decoded clip, whose features can be written wherever the caller wants them.
pub struct Clip<'a> {
    samples: &'a [f32],
    num_samples: usize,
    sample_rate: u32,
    frames: usize,
    dim: usize,
    extractor: &'a mut Extractor,
    decode_time: Duration,
    resample_time: Duration,
    warning: Option<String>,
}

impl Clip<'_> {
    /// What was wrong with the file, if it could be decoded all the same.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// The number of samples after resampling, before `max_length` is applied.
    pub fn num_samples(&self) -> usize {
        self.num_samples
    }

    /// The rate after resampling.
    pub fn sample_rate(&self) -> u32 {
        self.sample_rate
    }

    /// The number of feature frames: at least 1, and at most `max_length`.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// The wall time spent decoding.
    pub fn decode_time(&self) -> Duration {
        self.decode_time
    }

    /// The wall time spent resampling.
    pub fn resample_time(&self) -> Duration {
        self.resample_time
    }

    /// Computes the features into `out`, frame after frame.
    ///
    /// # Panics
    /// If `out` does not hold exactly frames × dim values.
    pub fn write(&mut self, out: &mut [f32]) {
        assert_eq!(out.len(), self.frames * self.dim, "the output must hold frames × dim values");
        self.extractor.extract(self.samples, out);
    }

    /// Computes the features into a new vector.
    pub fn to_vec(&mut self) -> Vec<f32> {
        let mut values = vec![0.0; self.frames * self.dim];
        self.write(&mut values);
        values
    }
}
