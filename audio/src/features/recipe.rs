//! Each library's filter bank, reduced to the steps that they share:
//! cut frames, remove the mean, pre-emphasise, window, take the power spectrum, filter, take the log.

use std::f64::consts::TAU;

use super::mel::{self, MelBank};
use super::whisper;
use crate::error::{Error, Result};
use crate::framing::{Edges, Framing};
use crate::spec::{FeatureKind, KaldiFbank, LibrosaMel, LudwigFbank, LudwigType, Window};

pub(super) const LUDWIG_EMPHASIS: f32 = 0.97;

/// How a transform cuts its clips; samples are not cut.
pub(super) fn framing(kind: &FeatureKind, rate: u32) -> Option<Framing> {
    match kind {
        FeatureKind::Waveform | FeatureKind::Ludwig(LudwigType::Raw, _) => None,
        FeatureKind::WhisperMel(_) => Some(whisper::FRAMING),
        FeatureKind::LudwigFbank(fbank) | FeatureKind::Ludwig(_, fbank) => {
            Some(ludwig_framing(fbank, rate))
        }
        FeatureKind::KaldiFbank(fbank) => Some(kaldi_framing(fbank, rate)),
        FeatureKind::KaldiMfcc(mfcc) => Some(kaldi_framing(&mfcc.fbank, rate)),
        FeatureKind::LibrosaMel(mel) => Some(librosa_framing(mel)),
    }
}

pub(super) fn ludwig_framing(fbank: &LudwigFbank, rate: u32) -> Framing {
    let samples = |seconds: f64| (f64::from(rate) * seconds) as usize;
    Framing::new(samples(fbank.window_s), samples(fbank.shift_s), Edges::ShortLast)
}

fn kaldi_framing(fbank: &KaldiFbank, rate: u32) -> Framing {
    // A product that should be whole can fall just short of it.
    let samples = |seconds: f64| (f64::from(rate) * seconds + 1e-6) as usize;
    let edges = if fbank.snip_edges { Edges::Snip } else { Edges::Mirror };
    Framing::new(samples(fbank.frames.window_s), samples(fbank.frames.shift_s), edges)
}

fn librosa_framing(mel: &LibrosaMel) -> Framing {
    Framing::new(mel.fft_points, mel.hop_length, Edges::Centred)
}

/// Checks the settings that suit some sample rates and not others.
pub(crate) fn check_rate(kind: &FeatureKind, rate: u32) -> Result<()> {
    match kind {
        FeatureKind::Waveform
        | FeatureKind::WhisperMel(_)
        | FeatureKind::Ludwig(LudwigType::Raw, _) => Ok(()),
        FeatureKind::LudwigFbank(it) | FeatureKind::Ludwig(_, it) => {
            ludwig_fft_size(it, rate).map(drop)
        }
        FeatureKind::KaldiFbank(it) => band_edges(it.low_hz, it.high_hz, rate).map(drop),
        FeatureKind::KaldiMfcc(it) => band_edges(it.fbank.low_hz, it.fbank.high_hz, rate).map(drop),
        FeatureKind::LibrosaMel(it) => band_edges(it.low_hz, it.high_hz, rate).map(drop),
    }
}

pub(super) fn ludwig_fft_size(fbank: &LudwigFbank, rate: u32) -> Result<usize> {
    let length = ludwig_framing(fbank, rate).length;
    match fbank.fft_points.unwrap_or(length) {
        size if size < length => Err(Error::Settings(format!(
            "the FFT size {size} is less than the window's {length} samples at {rate} Hz"
        ))),
        size => Ok(size),
    }
}

fn band_edges(low: f64, high: f64, rate: u32) -> Result<(f64, f64)> {
    let nyquist = f64::from(rate) / 2.0;
    let high = if high > 0.0 { high } else { nyquist + high };
    if 0.0 <= low && low < high && high <= nyquist {
        return Ok((low, high));
    }
    Err(Error::Settings(format!(
        "bands from {low} to {high} Hz don't fit a sample rate of {rate} Hz"
    )))
}

/// A filter bank at one sample rate. A band's value is `ln(max(energy + log_offset, log_floor))`,
/// or its energy if there is no `log_floor`.
#[derive(Debug, Clone)]
pub(super) struct Recipe {
    pub(super) framing: Framing,
    pub(super) removes_mean: bool,
    /// What is done to the whole clip, before it is cut.
    pub(super) preparation: Option<Preparation>,
    /// Pre-emphasis within each frame, whose first sample stands in for the one before it.
    pub(super) frame_emphasis: f32,
    pub(super) window: Vec<f32>,
    pub(super) fft_size: usize,
    pub(super) mel: MelBank,
    pub(super) log_offset: f32,
    pub(super) log_floor: Option<f32>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Preparation {
    Emphasis(f32),
    /// Gaussian noise of this deviation.
    Dither(f32),
}

impl Recipe {
    pub(super) fn ludwig(fbank: &LudwigFbank, rate: u32) -> Result<Self> {
        let (framing, fft_size) = (ludwig_framing(fbank, rate), ludwig_fft_size(fbank, rate)?);
        Ok(Self {
            framing,
            removes_mean: true,
            preparation: Some(Preparation::Emphasis(LUDWIG_EMPHASIS)),
            frame_emphasis: 0.0,
            window: window(fbank.window, framing.length, 1.0),
            fft_size,
            mel: mel::ludwig(fbank.bands, fft_size, rate.into()),
            log_offset: 1e-10,
            log_floor: Some(0.0),
        })
    }

    pub(super) fn kaldi(fbank: &KaldiFbank, rate: u32) -> Result<Self> {
        let (framing, frames) = (kaldi_framing(fbank, rate), &fbank.frames);
        let (low, high) = band_edges(fbank.low_hz, fbank.high_hz, rate)?;
        let fft_size = framing.length.next_power_of_two();
        // The scale is part of the window, so it comes after the noise.
        let dither = Preparation::Dither(frames.dither / fbank.input_scale);
        Ok(Self {
            framing,
            removes_mean: true,
            preparation: (frames.dither > 0.0).then_some(dither),
            frame_emphasis: frames.preemphasis,
            window: window(frames.window, framing.length, fbank.input_scale),
            fft_size,
            mel: mel::kaldi(fbank.bands, fft_size, rate.into(), low, high),
            log_offset: 0.0,
            log_floor: Some(f32::EPSILON),
        })
    }

    pub(super) fn librosa(mel: &LibrosaMel, rate: u32) -> Result<Self> {
        let edges = band_edges(mel.low_hz, mel.high_hz, rate)?;
        let length = mel.window_length.unwrap_or(mel.fft_points);
        let mut window = vec![0.0; (mel.fft_points - length) / 2];
        window.extend(periodic_window(mel.window, length));
        window.resize(mel.fft_points, 0.0);
        let bank = mel::slaney(mel.bands, mel.fft_points, rate.into(), edges);
        Ok(Self::plain(librosa_framing(mel), window, bank, mel.decibels))
    }

    pub(super) fn whisper(bands: usize, rate: u32) -> Self {
        let (size, rate) = (whisper::FRAMING.length, f64::from(rate));
        let bank = mel::slaney(bands, size, rate, (0.0, rate / 2.0));
        Self::plain(whisper::FRAMING, periodic_window(Window::Hann, size), bank, true)
    }

    fn plain(framing: Framing, window: Vec<f32>, mel: MelBank, takes_log: bool) -> Self {
        Self {
            framing,
            removes_mean: false,
            preparation: None,
            frame_emphasis: 0.0,
            window,
            fft_size: framing.length,
            mel,
            log_offset: 0.0,
            log_floor: takes_log.then_some(1e-10),
        }
    }
}

/// A symmetric one that is a sample longer, without its end.
fn periodic_window(shape: Window, length: usize) -> Vec<f32> {
    window(shape, length + 1, 1.0)[..length].into()
}

pub(super) fn window(shape: Window, length: usize, scale: f32) -> Vec<f32> {
    let weight = |n: usize| {
        let position = n as f64 / (length - 1) as f64;
        let cosine = (TAU * position).cos();
        match shape {
            Window::Hamming => 0.54 - 0.46 * cosine,
            Window::Hann => 0.5 - 0.5 * cosine,
            Window::Blackman => 0.42 - 0.5 * cosine + 0.08 * (2.0 * TAU * position).cos(),
            Window::Bartlett => 1.0 - (2.0 * position - 1.0).abs(),
            Window::Povey => (0.5 - 0.5 * cosine).powf(0.85),
            Window::Rectangular => 1.0,
        }
    };
    (0..length).map(|n| weight(n) as f32 * scale).collect()
}
