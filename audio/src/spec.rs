//! What to compute from a clip, as plain data.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub(crate) const SAMPLE_RATES: RangeInclusive<u32> = 1_000..=768_000;
const BANDS: RangeInclusive<usize> = 1..=1024;
const MAX_LENGTHS: RangeInclusive<usize> = 1..=1 << 30;

/// How a clip becomes a frames × dim matrix. Start from a preset and change its fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Features {
    /// The transform and its parameters.
    pub kind: FeatureKind,
    /// The rate to resample to, in Hz. `None` keeps each file's own.
    pub sample_rate: Option<u32>,
    /// How several channels become one.
    pub channel: Channel,
    /// Frames past this many are dropped. A frame of a waveform is one sample.
    pub max_length: Option<usize>,
}

/// The transform applied to a clip's samples.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FeatureKind {
    /// The samples themselves, with a dim of 1.
    Waveform,
    /// Ludwig's log mel filter bank.
    LudwigFbank(LudwigFbank),
    /// Kaldi's log mel filter bank, which lhotse also computes.
    KaldiFbank(KaldiFbank),
    /// Whisper's log-mel spectrogram.
    WhisperMel(WhisperMel),
}

/// Parameters of Ludwig's `fbank` audio feature.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LudwigFbank {
    /// The number of mel bands.
    pub bands: usize,
    /// The window's length in seconds.
    pub window_s: f64,
    /// The step between windows in seconds.
    pub shift_s: f64,
    /// The window's shape.
    pub window: Window,
    /// The FFT size. `None` is the window's length.
    pub fft_points: Option<usize>,
    /// Gives each band zero mean and unit variance over the clip (Ludwig's `per_file`).
    pub normalize: bool,
    /// Fills batches past a clip's last frame.
    pub padding_value: f32,
}

/// Parameters of Kaldi's filter bank: a 25 ms povey window every 10 ms, with no dither.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KaldiFbank {
    /// The number of mel bands.
    pub bands: usize,
    /// Keeps only whole windows, instead of mirroring the clip at its ends.
    pub snip_edges: bool,
    /// The lowest band's lower edge.
    pub low_hz: f64,
    /// The highest band's upper edge; zero or less counts down from half the sample rate.
    pub high_hz: f64,
    /// Multiplies samples in [-1, 1]. Models trained on Kaldi's own features need 32768.
    pub input_scale: f32,
}

/// Parameters of Whisper's log-mel spectrogram, which is defined at 16 kHz only.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WhisperMel {
    /// The number of mel bands: 80, or 128 for large-v3.
    pub bands: usize,
    /// Pads or crops every clip to 30 s. Otherwise a longer clip is whole, and a shorter one ends
    /// with a frame of silence that stands for all that would follow.
    pub is_one_window: bool,
}

/// A symmetric analysis window.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are the textbook ones")]
pub enum Window {
    Hamming,
    Hann,
    Blackman,
    Bartlett,
    Povey,
}

/// How several channels become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Channel {
    /// The mean of all channels.
    Mean,
    /// One channel, counted from 0.
    Index(usize),
}

impl Features {
    /// The channels' mean at 16 kHz.
    pub fn waveform() -> Self {
        Self::at_16k(FeatureKind::Waveform)
    }

    /// 80 bands as `torchaudio.compliance.kaldi.fbank` computes them, at 16 kHz.
    pub fn kaldi() -> Self {
        Self::kaldi_with(true, 0.0)
    }

    /// 80 bands as lhotse's `Fbank` computes them, at 16 kHz.
    pub fn lhotse() -> Self {
        Self::kaldi_with(false, -400.0)
    }

    /// 80 bands as Ludwig computes them: channel 0, at each file's own rate.
    pub fn ludwig() -> Self {
        Self {
            kind: FeatureKind::LudwigFbank(LudwigFbank {
                bands: 80,
                window_s: 0.04,
                shift_s: 0.02,
                window: Window::Hamming,
                fft_points: None,
                normalize: false,
                padding_value: 0.0,
            }),
            sample_rate: None,
            channel: Channel::Index(0),
            max_length: None,
        }
    }

    /// 80 bands of 3,000 frames, as transformers' `WhisperFeatureExtractor` computes them.
    pub fn whisper() -> Self {
        Self::at_16k(FeatureKind::WhisperMel(WhisperMel { bands: 80, is_one_window: true }))
    }

    fn kaldi_with(snip_edges: bool, high_hz: f64) -> Self {
        let fbank = KaldiFbank { bands: 80, snip_edges, low_hz: 20.0, high_hz, input_scale: 1.0 };
        Self::at_16k(FeatureKind::KaldiFbank(fbank))
    }

    fn at_16k(kind: FeatureKind) -> Self {
        Self { kind, sample_rate: Some(16_000), channel: Channel::Mean, max_length: None }
    }

    /// The number of values in a frame.
    pub fn dim(&self) -> usize {
        match &self.kind {
            FeatureKind::Waveform => 1,
            FeatureKind::LudwigFbank(fbank) => fbank.bands,
            FeatureKind::KaldiFbank(fbank) => fbank.bands,
            FeatureKind::WhisperMel(mel) => mel.bands,
        }
    }

    /// Sets the number of bands.
    ///
    /// # Errors
    /// A waveform's dim can only be 1.
    pub fn with_dim(mut self, dim: usize) -> Result<Self> {
        match &mut self.kind {
            FeatureKind::Waveform => within("a waveform's feature dim", dim, &(1..=1))?,
            FeatureKind::LudwigFbank(fbank) => fbank.bands = dim,
            FeatureKind::KaldiFbank(fbank) => fbank.bands = dim,
            FeatureKind::WhisperMel(mel) => mel.bands = dim,
        }
        Ok(self)
    }

    /// The length that every batch is padded to, if that is not its longest clip's.
    /// Ludwig's tensors always have `max_length` frames.
    pub fn fixed_length(&self) -> Option<usize> {
        self.max_length.filter(|_| matches!(self.kind, FeatureKind::LudwigFbank(_)))
    }

    /// The value that fills a batch past a clip's last frame.
    pub fn padding_value(&self) -> f32 {
        match &self.kind {
            FeatureKind::LudwigFbank(fbank) => fbank.padding_value,
            _ => 0.0,
        }
    }

    /// Checks whatever can be checked without a clip.
    ///
    /// # Errors
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        within("the feature dim", self.dim(), &BANDS)?;
        if let Some(rate) = self.sample_rate {
            within("the sample rate", rate, &SAMPLE_RATES)?;
        }
        if let Some(length) = self.max_length {
            within("the maximum length", length, &MAX_LENGTHS)?;
        }
        match &self.kind {
            FeatureKind::Waveform => Ok(()),
            FeatureKind::LudwigFbank(fbank) => {
                within("the window in seconds", fbank.window_s, &(0.002..=1.0))?;
                within("the shift in seconds", fbank.shift_s, &(0.001..=fbank.window_s))?;
                within("the FFT size", fbank.fft_points.unwrap_or(2), &(2..=1 << 20))
            }
            FeatureKind::KaldiFbank(fbank) => {
                within("the input scale", fbank.input_scale, &(1e-6..=32768.0))
            }
            FeatureKind::WhisperMel(_) if self.sample_rate == Some(16_000) => Ok(()),
            FeatureKind::WhisperMel(_) => {
                Err(Error::Settings("Whisper's features need a sample rate of 16000".into()))
            }
        }
    }
}

fn within<T: PartialOrd + fmt::Display>(
    what: &str,
    value: T,
    range: &RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = (range.start(), range.end());
    let allowed = if low == high { low.to_string() } else { format!("from {low} to {high}") };
    Err(Error::Settings(format!("{what} must be {allowed}, not {value}")))
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            FeatureKind::Waveform => write!(f, "waveform")?,
            FeatureKind::WhisperMel(mel) => {
                let length = if mel.is_one_window { "30 s" } else { "any length" };
                write!(f, "whisper log-mel of {length}, {} bands", mel.bands)?;
            }
            FeatureKind::LudwigFbank(fbank) => write!(f, "ludwig fbank, {} bands", fbank.bands)?,
            FeatureKind::KaldiFbank(fbank) => {
                let name = if fbank.snip_edges { "kaldi" } else { "lhotse" };
                write!(f, "{name} fbank, {} bands", fbank.bands)?;
            }
        }
        match self.sample_rate {
            Some(rate) => write!(f, ", {rate} Hz")?,
            None => write!(f, ", native rate")?,
        }
        if let Channel::Index(index) = self.channel {
            write!(f, ", channel {index}")?;
        }
        self.max_length.map_or(Ok(()), |length| write!(f, ", at most {length} frames"))
    }
}
