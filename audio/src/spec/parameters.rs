//! Each transform's parameters.
//!
//! Jobs store these. A field that is added is left out while it has its default, so that an older
//! job's settings read the same.

use serde::{Deserialize, Serialize};

use super::{exact, is_default};

/// Parameters of Ludwig's `fbank` audio feature.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LudwigFbank {
    /// The number of mel bands.
    pub bands: usize,
    /// The window's length in seconds.
    #[serde(with = "exact")]
    pub window_s: f64,
    /// The step between windows in seconds.
    #[serde(with = "exact")]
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

impl Default for LudwigFbank {
    fn default() -> Self {
        Self {
            bands: 80,
            window_s: 0.04,
            shift_s: 0.02,
            window: Window::Hamming,
            fft_points: None,
            normalize: false,
            padding_value: 0.0,
        }
    }
}

/// Ludwig's audio types other than `fbank`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LudwigType {
    /// The samples, with a dim of 1.
    Raw,
    /// The magnitude of each bin.
    Stft,
    /// The phase of each bin, and then the magnitude of each.
    StftPhase,
    /// The group delay of each bin, in samples.
    GroupDelay,
}

impl LudwigType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Stft => "stft",
            Self::StftPhase => "stft_phase",
            Self::GroupDelay => "group_delay",
        }
    }

    pub(crate) fn dim(self, fft_size: usize) -> usize {
        match self {
            Self::Raw => 1,
            Self::Stft | Self::GroupDelay => fft_size / 2 + 1,
            Self::StftPhase => 2 * (fft_size / 2 + 1),
        }
    }
}

/// Parameters of Kaldi's filter bank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KaldiFbank {
    /// The number of mel bands.
    pub bands: usize,
    /// Keeps only whole windows, instead of mirroring the clip at its ends.
    pub snip_edges: bool,
    /// The lowest band's lower edge.
    #[serde(with = "exact")]
    pub low_hz: f64,
    /// The highest band's upper edge; zero or less counts down from half the sample rate.
    #[serde(with = "exact")]
    pub high_hz: f64,
    /// Multiplies samples in [-1, 1]. Models trained on Kaldi's own features need 32768.
    pub input_scale: f32,
    /// How frames are cut and prepared.
    #[serde(default, skip_serializing_if = "is_default")]
    pub frames: KaldiFrames,
}

impl Default for KaldiFbank {
    fn default() -> Self {
        Self {
            bands: 80,
            snip_edges: true,
            low_hz: 20.0,
            high_hz: 0.0,
            input_scale: 1.0,
            frames: KaldiFrames::default(),
        }
    }
}

/// Kaldi's frames. The default is a 25 ms povey window every 10 ms, with no dither.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KaldiFrames {
    /// The window's length in seconds.
    #[serde(with = "exact")]
    pub window_s: f64,
    /// The step between windows in seconds.
    #[serde(with = "exact")]
    pub shift_s: f64,
    /// The window's shape.
    pub window: Window,
    /// The share of the sample before that is taken from each sample.
    pub preemphasis: f32,
    /// The deviation of Gaussian noise that is added to the scaled samples, the same on every run.
    pub dither: f32,
}

impl Default for KaldiFrames {
    fn default() -> Self {
        Self {
            window_s: 0.025,
            shift_s: 0.01,
            window: Window::Povey,
            preemphasis: 0.97,
            dither: 0.0,
        }
    }
}

/// Parameters of Kaldi's mel cepstra.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KaldiMfcc {
    /// The filter bank that they are taken of.
    pub fbank: KaldiFbank,
    /// How many are kept: at most one for each band.
    pub coefficients: usize,
    /// The period of the sine that weights them; zero for none.
    pub lifter: f32,
    /// Replaces the first with the log of the frame's energy.
    pub use_energy: bool,
}

/// Parameters of Whisper's log-mel spectrogram, which is defined at 16 kHz only.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WhisperMel {
    /// The number of mel bands: 80, or 128 for large-v3.
    pub bands: usize,
    /// Pads every clip to 30 s, and refuses a longer one unless `max_length` crops it. Otherwise a
    /// longer clip is whole, and a shorter one ends with a frame of silence that stands for all
    /// that would follow.
    pub is_one_window: bool,
}

/// Parameters of librosa's mel spectrogram. Lengths are in samples.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LibrosaMel {
    /// The number of mel bands.
    pub bands: usize,
    /// The FFT size.
    pub fft_points: usize,
    /// The step between frames.
    pub hop_length: usize,
    /// The window's length. `None` is the FFT size.
    pub window_length: Option<usize>,
    /// The window's shape, in its periodic form.
    pub window: Window,
    /// The lowest band's lower edge.
    #[serde(with = "exact")]
    pub low_hz: f64,
    /// The highest band's upper edge; zero or less counts down from half the sample rate.
    #[serde(with = "exact")]
    pub high_hz: f64,
    /// Gives decibels, no lower than 80 below the clip's peak, instead of power.
    pub decibels: bool,
}

/// An analysis window. It is symmetric, except where a transform says otherwise.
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
    Rectangular,
}
