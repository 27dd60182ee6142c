//! What to compute from a clip, as plain data.

mod exact;
mod parameters;
mod validate;

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use self::parameters::{
    KaldiFbank, KaldiFrames, KaldiMfcc, LibrosaMel, LudwigFbank, LudwigType, WhisperMel, Window,
};
use self::validate::within;
use crate::error::Result;

pub(crate) const SAMPLE_RATES: RangeInclusive<u32> = 1_000..=768_000;
const USUAL_RATE: u32 = 16_000;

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
    /// Fills each clip up to `max_length` frames with the [padding value](Self::padding_value).
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_padded: bool,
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
    /// Another of Ludwig's types. It takes `fbank`'s parameters, as in Ludwig, and ignores `bands`.
    Ludwig(LudwigType, LudwigFbank),
    /// Kaldi's mel cepstra, which lhotse also computes.
    KaldiMfcc(KaldiMfcc),
    /// librosa's mel spectrogram.
    LibrosaMel(LibrosaMel),
}

impl FeatureKind {
    pub(crate) fn ludwig(&self) -> Option<&LudwigFbank> {
        match self {
            Self::LudwigFbank(fbank) | Self::Ludwig(_, fbank) => Some(fbank),
            _ => None,
        }
    }

    /// The number of values in a frame of a clip at `rate`.
    pub(crate) fn dim(&self, rate: u32) -> usize {
        match self {
            Self::Waveform => 1,
            Self::LudwigFbank(fbank) => fbank.bands,
            Self::KaldiFbank(fbank) => fbank.bands,
            Self::WhisperMel(mel) => mel.bands,
            Self::Ludwig(kind, it) => {
                kind.dim(it.fft_points.unwrap_or((f64::from(rate) * it.window_s) as usize))
            }
            Self::KaldiMfcc(mfcc) => mfcc.coefficients,
            Self::LibrosaMel(mel) => mel.bands,
        }
    }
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
        Self::at_16k(FeatureKind::KaldiFbank(KaldiFbank::default()))
    }

    /// 80 bands as lhotse's `Fbank` computes them, at 16 kHz.
    pub fn lhotse() -> Self {
        let fbank = KaldiFbank { snip_edges: false, high_hz: -400.0, ..KaldiFbank::default() };
        Self::at_16k(FeatureKind::KaldiFbank(fbank))
    }

    /// 13 cepstra of 23 bands as `torchaudio.compliance.kaldi.mfcc` computes them, at 16 kHz.
    pub fn mfcc() -> Self {
        Self::at_16k(FeatureKind::KaldiMfcc(KaldiMfcc {
            fbank: KaldiFbank { bands: 23, ..KaldiFbank::default() },
            coefficients: 13,
            lifter: 22.0,
            use_energy: false,
        }))
    }

    /// 80 bands as Ludwig computes them: channel 0, at each file's own rate.
    pub fn ludwig() -> Self {
        let kind = FeatureKind::LudwigFbank(LudwigFbank::default());
        Self { sample_rate: None, channel: Channel::Index(0), ..Self::at_16k(kind) }
    }

    /// Another of Ludwig's types, with the defaults of [`Self::ludwig`].
    pub fn ludwig_type(kind: LudwigType) -> Self {
        Self { kind: FeatureKind::Ludwig(kind, LudwigFbank::default()), ..Self::ludwig() }
    }

    /// 80 bands of 3,000 frames, as transformers' `WhisperFeatureExtractor` computes them.
    pub fn whisper() -> Self {
        Self::at_16k(FeatureKind::WhisperMel(WhisperMel { bands: 80, is_one_window: true }))
    }

    /// 80 bands of power as `librosa.feature.melspectrogram` computes them, at 16 kHz.
    pub fn librosa() -> Self {
        Self::at_16k(FeatureKind::LibrosaMel(LibrosaMel {
            bands: 80,
            fft_points: 2048,
            hop_length: 512,
            window_length: None,
            window: Window::Hann,
            low_hz: 0.0,
            high_hz: 0.0,
            decibels: false,
        }))
    }

    fn at_16k(kind: FeatureKind) -> Self {
        let sample_rate = Some(USUAL_RATE);
        Self { kind, sample_rate, channel: Channel::Mean, max_length: None, is_padded: false }
    }

    /// The number of values in a frame.
    ///
    /// That of Ludwig's spectra follows from the rate, unless the FFT size is set. With no
    /// `sample_rate` it is the dim at 16 kHz, and a clip that would have another is an error.
    pub fn dim(&self) -> usize {
        self.kind.dim(self.sample_rate.unwrap_or(USUAL_RATE))
    }

    /// Sets the number of bands, or of cepstra, whose bands are raised to as many if need be.
    ///
    /// # Errors
    /// The dim of samples or of a spectrum can't be changed.
    pub fn with_dim(mut self, dim: usize) -> Result<Self> {
        let fixed = self.dim()..=self.dim();
        match &mut self.kind {
            FeatureKind::Waveform => within("a waveform's feature dim", dim, &fixed)?,
            FeatureKind::LudwigFbank(fbank) => fbank.bands = dim,
            FeatureKind::KaldiFbank(fbank) => fbank.bands = dim,
            FeatureKind::WhisperMel(mel) => mel.bands = dim,
            FeatureKind::Ludwig(kind, _) => {
                within(&format!("the feature dim of this {}", kind.name()), dim, &fixed)?;
            }
            FeatureKind::KaldiMfcc(mfcc) => {
                (mfcc.coefficients, mfcc.fbank.bands) = (dim, dim.max(mfcc.fbank.bands));
            }
            FeatureKind::LibrosaMel(mel) => mel.bands = dim,
        }
        Ok(self)
    }

    /// The length that every batch is padded to, if that is not its longest clip's.
    /// Ludwig's tensors always have `max_length` frames.
    pub fn fixed_length(&self) -> Option<usize> {
        self.max_length.filter(|_| self.kind.ludwig().is_some())
    }

    /// The value that fills a batch past a clip's last frame.
    pub fn padding_value(&self) -> f32 {
        self.kind.ludwig().map_or(0.0, |it| it.padding_value)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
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
                let is_lhotse = !fbank.snip_edges && fbank.high_hz != 0.0;
                let name = if is_lhotse { "lhotse" } else { "kaldi" };
                write!(f, "{name} fbank, {} bands", fbank.bands)?;
            }
            FeatureKind::Ludwig(kind, _) => {
                write!(f, "ludwig {}, dim {}", kind.name(), self.dim())?;
            }
            FeatureKind::KaldiMfcc(mfcc) => {
                write!(f, "mfcc, {} of {} bands", mfcc.coefficients, mfcc.fbank.bands)?;
            }
            FeatureKind::LibrosaMel(mel) => {
                let unit = if mel.decibels { "dB" } else { "power" };
                write!(f, "librosa mel {unit}, {} bands", mel.bands)?;
            }
        }
        match self.sample_rate {
            Some(rate) => write!(f, ", {rate} Hz")?,
            None => write!(f, ", native rate")?,
        }
        if let Channel::Index(index) = self.channel {
            write!(f, ", channel {index}")?;
        }
        let bound = if self.is_padded { "padded or cut to" } else { "at most" };
        self.max_length.map_or(Ok(()), |length| write!(f, ", {bound} {length} frames"))
    }
}
