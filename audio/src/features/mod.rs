//! Samples to features.
//!
//! Every filter bank is one [`recipe::Recipe`], run by the vector kernel where that supports the
//! FFT size, and otherwise a frame at a time by [`scalar`], which is also the tests' oracle.

mod fbank;

mod kernel;

mod mel;
mod recipe;
mod scalar;
mod whisper;

use fearless_simd::Level;

use self::fbank::Fbank;
use self::recipe::{Recipe, framing};
use self::whisper::Whisper;
use crate::error::{Error, Result};
use crate::resample::input_needed;
use crate::spec::{FeatureKind, Features};

/// A corpus has few rates; this only bounds the memory of one that has hundreds.
const KEPT_PLANS: usize = 16;

/// The instruction set that features run on here: `avx512`, `avx2`, `neon` and so on.
pub fn simd_level() -> String {
    let level = format!("{:?}", Level::new());
    level.split('(').next().unwrap_or_default().to_lowercase()
}

/// The number of frames that a clip gives, after `max_length`. It is an error if there are none.
pub(crate) fn frame_count(features: &Features, rate: u32, samples: usize) -> Result<usize> {
    let kind = &features.kind;
    let frames = match kind {
        FeatureKind::WhisperMel(mel) => whisper::frame_count(mel, samples),
        _ => framing(kind, rate).map_or(samples, |framing| framing.count(samples)),
    };
    match frames {
        0 => Err(Error::OutOfRange(format!(
            "too short for one frame: {samples} samples at {rate} Hz"
        ))),
        frames => Ok(frames.min(features.max_length.unwrap_or(usize::MAX))),
    }
}

/// How many of a clip's first samples, at its own rate, give the same features as all of it.
/// `None` if the features depend on the whole clip.
#[allow(dead_code)]
pub(crate) fn samples_needed(features: &Features, native_rate: u32) -> Option<usize> {
    let rate = features.sample_rate.unwrap_or(native_rate);
    let samples = match &features.kind {
        FeatureKind::WhisperMel(mel) => mel.is_one_window.then_some(whisper::WINDOW_SAMPLES)?,
        FeatureKind::LudwigFbank(fbank) if fbank.normalize => return None,
        kind => {
            let frames = features.max_length?;
            framing(kind, rate).map_or(frames, |framing| frames * framing.hop + framing.length)
        }
    };
    Some(input_needed(samples, native_rate, rate))
}

pub(crate) enum Extractor {
    Waveform,
    Fbank(Box<Fbank>),
    Whisper(Box<Whisper>),
}

impl Extractor {
    /// Writes as many of the clip's first frames as `out` holds.
    pub(crate) fn extract(&mut self, samples: &[f32], out: &mut [f32]) {
        match self {
            Self::Waveform => out.copy_from_slice(&samples[..out.len()]),
            Self::Fbank(fbank) => fbank.extract(samples, out),
            Self::Whisper(whisper) => whisper.extract(samples, out),
        }
    }
}

/// One planned extractor for each transform and rate seen.
#[derive(Default)]
pub(crate) struct Extractors(Vec<(FeatureKind, u32, Extractor)>);

impl Extractors {
    pub(crate) fn get(&mut self, kind: &FeatureKind, rate: u32) -> Result<&mut Extractor> {
        let known = self.0.iter().position(|planned| planned.1 == rate && planned.0 == *kind);
        let index = match known {
            Some(index) => index,
            None => {
                let fbank =
                    Recipe::of(kind, rate)?.map(|recipe| Fbank::new(recipe, Some(Level::new())));
                let extractor = match (fbank, kind) {
                    (Some(fbank), FeatureKind::WhisperMel(mel)) => {
                        Extractor::Whisper(Whisper::new(mel.clone(), fbank).into())
                    }
                    (Some(fbank), _) => Extractor::Fbank(fbank.into()),
                    (None, _) => Extractor::Waveform,
                };
                self.0.truncate(KEPT_PLANS);
                self.0.push((kind.clone(), rate, extractor));
                self.0.len() - 1
            }
        };
        Ok(&mut self.0[index].2)
    }
}
