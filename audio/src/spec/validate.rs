//! The range of each setting.

use std::fmt;
use std::ops::RangeInclusive;

use super::{FeatureKind, Features, KaldiFbank, LudwigFbank, SAMPLE_RATES};
use crate::error::{Error, Result};
use crate::features::check_rate;

const BANDS: RangeInclusive<usize> = 1..=1024;
const MAX_LENGTHS: RangeInclusive<usize> = 1..=1 << 30;
const MAX_LIBROSA_FFT: usize = 1 << 16;
/// A row that is padded to `max_length` is this long, however short its clip.
const MAX_PADDED_VALUES: usize = 1 << 26;

impl Features {
    /// Checks whatever can be checked without a clip.
    ///
    /// # Errors
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        if let Some(rate) = self.sample_rate {
            within("the sample rate", rate, &SAMPLE_RATES)?;
        }
        if let Some(length) = self.max_length {
            within("the maximum length", length, &MAX_LENGTHS)?;
        }
        if !matches!(self.kind, FeatureKind::Ludwig(..)) {
            within("the feature dim", self.dim(), &BANDS)?;
        }
        match &self.kind {
            FeatureKind::Waveform => {}
            FeatureKind::LudwigFbank(fbank) | FeatureKind::Ludwig(_, fbank) => ludwig(fbank)?,
            FeatureKind::KaldiFbank(fbank) => kaldi(fbank)?,
            FeatureKind::KaldiMfcc(mfcc) => {
                let bands = mfcc.coefficients..=*BANDS.end();
                within("the number of mel bands", mfcc.fbank.bands, &bands)?;
                within("the lifter", mfcc.lifter, &(0.0..=1024.0))?;
                kaldi(&mfcc.fbank)?;
            }
            FeatureKind::WhisperMel(_) if self.sample_rate == Some(16_000) => {}
            FeatureKind::WhisperMel(_) => {
                return Err(Error::Settings(
                    "Whisper's features need a sample rate of 16000".into(),
                ));
            }
            FeatureKind::LibrosaMel(mel) => {
                within("the FFT size", mel.fft_points, &(2..=MAX_LIBROSA_FFT))?;
                within("the hop length", mel.hop_length, &(1..=MAX_LIBROSA_FFT))?;
                within("the window length", mel.window_length.unwrap_or(2), &(2..=mel.fft_points))?;
                band_edges(mel.low_hz, mel.high_hz)?;
            }
        }
        if let Some(length) = self.max_length.filter(|_| self.is_padded) {
            let lengths = 1..=MAX_PADDED_VALUES / self.dim();
            within("the maximum length, which every row is padded to,", length, &lengths)?;
        }
        self.sample_rate.map_or(Ok(()), |rate| check_rate(&self.kind, rate))
    }
}

fn ludwig(fbank: &LudwigFbank) -> Result<()> {
    frames(fbank.window_s, fbank.shift_s)?;
    within("the FFT size", fbank.fft_points.unwrap_or(2), &(2..=1 << 20))?;
    match fbank.padding_value {
        value if value.is_finite() => Ok(()),
        value => Err(Error::Settings(format!("the padding value must be finite, not {value}"))),
    }
}

fn kaldi(fbank: &KaldiFbank) -> Result<()> {
    frames(fbank.frames.window_s, fbank.frames.shift_s)?;
    band_edges(fbank.low_hz, fbank.high_hz)?;
    within("the input scale", fbank.input_scale, &(1e-6..=32768.0))?;
    within("the pre-emphasis", fbank.frames.preemphasis, &(0.0..=1.0))?;
    within("the dither", fbank.frames.dither, &(0.0..=32768.0))
}

fn frames(window_s: f64, shift_s: f64) -> Result<()> {
    within("the window in seconds", window_s, &(0.002..=1.0))?;
    within("the shift in seconds", shift_s, &(0.001..=window_s))
}

fn band_edges(low_hz: f64, high_hz: f64) -> Result<()> {
    let top = f64::from(SAMPLE_RATES.end() / 2);
    within("the low frequency", low_hz, &(0.0..=top))?;
    within("the high frequency", high_hz, &(-top..=top))
}

pub(super) fn within<T: PartialOrd + fmt::Display>(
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
