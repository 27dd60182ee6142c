//! Each library's filter bank, reduced to the steps that they share:
//! cut frames, remove the mean, pre-emphasise, window, take the power spectrum, filter, take the log.

use std::f64::consts::TAU;

use super::mel::{self, MelBank};
use super::whisper;
use crate::error::{Error, Result};
use crate::framing::{Edges, Framing};
use crate::spec::{FeatureKind, Window};

const PRE_EMPHASIS: f32 = 0.97;

/// How a transform cuts its clips; a waveform is not cut.
pub(super) fn framing(kind: &FeatureKind, rate: u32) -> Option<Framing> {
    match kind {
        FeatureKind::Waveform => None,
        FeatureKind::WhisperMel(_) => {
            Some(Framing { length: whisper::FFT, hop: whisper::HOP, edges: Edges::Snip })
        }
        FeatureKind::LudwigFbank(fbank) => Some(Framing {
            length: (f64::from(rate) * fbank.window_s) as usize,
            hop: (f64::from(rate) * fbank.shift_s) as usize,
            edges: Edges::ShortLast,
        }),
        FeatureKind::KaldiFbank(fbank) => Some(Framing {
            length: rate as usize / 40,
            hop: rate as usize / 100,
            edges: if fbank.snip_edges { Edges::Snip } else { Edges::Mirror },
        }),
    }
}

/// A filter bank at one sample rate. A band's value is `ln(max(energy + log_offset, log_floor))`.
#[derive(Debug, Clone)]
pub(super) struct Recipe {
    pub(super) framing: Framing,
    pub(super) removes_mean: bool,
    /// Pre-emphasis of the whole clip, before it is cut.
    pub(super) clip_emphasis: Option<f32>,
    /// Pre-emphasis within each frame, whose first sample stands in for the one before it.
    pub(super) frame_emphasis: f32,
    pub(super) window: Vec<f32>,
    pub(super) fft_size: usize,
    pub(super) mel: MelBank,
    pub(super) log_offset: f32,
    pub(super) log_floor: f32,
    pub(super) normalize: bool,
}

impl Recipe {
    pub(super) fn of(kind: &FeatureKind, rate: u32) -> Result<Option<Self>> {
        let Some(framing) = framing(kind, rate) else { return Ok(None) };
        let (length, rate) = (framing.length, f64::from(rate));
        match kind {
            FeatureKind::Waveform => Ok(None),
            FeatureKind::WhisperMel(mel) => Ok(Some(Self {
                framing,
                removes_mean: false,
                clip_emphasis: None,
                frame_emphasis: 0.0,
                // Periodic: a symmetric one that is a sample longer, without its end.
                window: window(Window::Hann, length + 1, 1.0)[..length].into(),
                fft_size: length,
                mel: mel::slaney(mel.bands, length, rate),
                log_offset: 0.0,
                log_floor: 1e-10,
                normalize: false,
            })),
            FeatureKind::LudwigFbank(fbank) => {
                let fft_size = fbank.fft_points.unwrap_or(length);
                if fft_size < length {
                    return Err(Error::Settings(format!(
                        "the FFT size {fft_size} is less than the window's {length} samples at {rate} Hz"
                    )));
                }
                Ok(Some(Self {
                    framing,
                    removes_mean: true,
                    clip_emphasis: Some(PRE_EMPHASIS),
                    frame_emphasis: 0.0,
                    window: window(fbank.window, length, 1.0),
                    fft_size,
                    mel: mel::ludwig(fbank.bands, fft_size, rate),
                    log_offset: 1e-10,
                    log_floor: 0.0,
                    normalize: fbank.normalize,
                }))
            }
            FeatureKind::KaldiFbank(fbank) => {
                let (low, fft_size) = (fbank.low_hz, length.next_power_of_two());
                let high = fbank.high_hz + if fbank.high_hz > 0.0 { 0.0 } else { rate / 2.0 };
                if !(0.0 <= low && low < high && high <= rate / 2.0) {
                    return Err(Error::Settings(format!(
                        "bands from {low} to {high} Hz don't fit a sample rate of {rate} Hz"
                    )));
                }
                Ok(Some(Self {
                    framing,
                    removes_mean: true,
                    clip_emphasis: None,
                    frame_emphasis: PRE_EMPHASIS,
                    window: window(Window::Povey, length, fbank.input_scale),
                    fft_size,
                    mel: mel::kaldi(fbank.bands, fft_size, rate, low, high),
                    log_offset: 0.0,
                    log_floor: f32::EPSILON,
                    normalize: false,
                }))
            }
        }
    }
}

fn window(shape: Window, length: usize, scale: f32) -> Vec<f32> {
    let weight = |n: usize| {
        let position = n as f64 / (length - 1) as f64;
        let cosine = (TAU * position).cos();
        match shape {
            Window::Hamming => 0.54 - 0.46 * cosine,
            Window::Hann => 0.5 - 0.5 * cosine,
            Window::Blackman => 0.42 - 0.5 * cosine + 0.08 * (2.0 * TAU * position).cos(),
            Window::Bartlett => 1.0 - (2.0 * position - 1.0).abs(),
            Window::Povey => (0.5 - 0.5 * cosine).powf(0.85),
        }
    };
    (0..length).map(|n| weight(n) as f32 * scale).collect()
}
