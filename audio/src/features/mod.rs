//! Samples to features.
//!
//! Every filter bank is one [`recipe::Recipe`], which the vector kernel runs.

mod blocks;
mod collector;
mod fbank;
mod kernel;
mod mel;
mod mfcc;
mod prepare;
mod recipe;
#[cfg(test)]
mod scalar;
mod scaling;
mod spectrum;
mod whisper;

use fearless_simd::Level;

pub(crate) use self::blocks::FrameStream;
pub(crate) use self::collector::Collector;
use self::fbank::Fbank;
use self::mfcc::Mfcc;
pub(crate) use self::recipe::check_rate;
use self::recipe::{Recipe, framing};
use self::scaling::Scaling;
use self::spectrum::Spectrum;
use self::whisper::Whisper;
use crate::decoder::Request;
use crate::error::{Error, Result};
use crate::framing::Position;
use crate::resample::input_needed;
use crate::spec::{FeatureKind, Features, LudwigType};

/// A corpus has few rates; this only bounds the memory of one that has hundreds.
const KEPT_PLANS: usize = 16;
/// 4 GiB of them, which is also the most that a batch holds.
const MAX_VALUES: usize = 1 << 30;

/// The instruction set that features run on here: `avx512`, `avx2`, `neon` and so on.
pub fn simd_level() -> String {
    let level = format!("{:?}", Level::new());
    level.split('(').next().unwrap_or_default().to_lowercase()
}

/// The number of frames that a clip gives, after `max_length`. It is an error if there are none.
pub(crate) fn frame_count(features: &Features, rate: u32, samples: usize) -> Result<usize> {
    let (kind, dim) = (&features.kind, features.dim());
    if kind.dim(rate) != dim {
        return Err(Error::Settings(format!(
            "at {rate} Hz a frame of this spectrum has {} values, not the {dim} of 16000 Hz; \
             set --sample-rate or --fft-size",
            kind.dim(rate)
        )));
    }
    if let FeatureKind::WhisperMel(mel) = kind {
        whisper::check_fits(mel, samples, features.max_length)?;
    }
    let all = all_frames(kind, rate, samples);
    let kept = match features.max_length {
        Some(length) if features.is_padded => length,
        length => all.min(length.unwrap_or(all)),
    };
    let computed = if scaling(kind).is_some() { all } else { kept };
    match all {
        0 => Err(Error::OutOfRange(format!(
            "too short for one frame: {samples} samples at {rate} Hz"
        ))),
        _ if computed.saturating_mul(dim) > MAX_VALUES => {
            Err(Error::Limit(format!("{computed} frames of {dim} values are more than 4 GiB")))
        }
        _ => Ok(kept),
    }
}

/// How many values are held while the features of so many samples are computed all at once.
pub(crate) fn values_held(features: &Features, rate: u32, samples: usize) -> usize {
    let width = match &features.kind {
        FeatureKind::KaldiMfcc(mfcc) => mfcc.fbank.bands,
        kind => kind.dim(rate),
    };
    all_frames(&features.kind, rate, samples).saturating_mul(width)
}

fn all_frames(kind: &FeatureKind, rate: u32, samples: usize) -> usize {
    match kind {
        FeatureKind::WhisperMel(mel) => whisper::frame_count(mel, samples),
        _ => framing(kind, rate).map_or(samples, |framing| framing.count(samples)),
    }
}

fn scaling(kind: &FeatureKind) -> Option<Scaling> {
    match kind {
        FeatureKind::LibrosaMel(mel) => mel.decibels.then_some(Scaling::Decibels),
        _ => kind.ludwig()?.normalize.then_some(Scaling::Standard),
    }
}

/// How many of a clip's first samples, at its own rate, give the same features as all of it.
/// `None` if the features depend on the whole clip.
pub(crate) fn samples_needed(request: &Request<'_>, native_rate: u32) -> Option<usize> {
    let features = request.features;
    let rate = features.sample_rate.unwrap_or(native_rate);
    let samples = match &features.kind {
        FeatureKind::WhisperMel(mel) => mel.is_one_window.then_some(whisper::WINDOW_SAMPLES)?,
        kind if scaling(kind).is_some() => return None,
        kind => {
            let frames = features.max_length?;
            framing(kind, rate).map_or(frames, |framing| framing.reach(frames))
        }
    };
    Some(input_needed(samples, request.played_rate(native_rate), rate))
}

enum Transform {
    Samples,
    Fbank(Box<Fbank>),
    Mfcc(Box<Mfcc>),
    Spectrum(Spectrum),
    Whisper(Box<Whisper>),
}

impl Transform {
    fn new(kind: &FeatureKind, rate: u32) -> Result<Self> {
        let fbank = |recipe| Fbank::new(recipe, Level::new());
        Ok(match kind {
            FeatureKind::Waveform | FeatureKind::Ludwig(LudwigType::Raw, _) => Self::Samples,
            FeatureKind::Ludwig(kind, it) => Self::Spectrum(Spectrum::new(*kind, it, rate)?),
            FeatureKind::LudwigFbank(it) => Self::Fbank(fbank(Recipe::ludwig(it, rate)?).into()),
            FeatureKind::KaldiFbank(it) => Self::Fbank(fbank(Recipe::kaldi(it, rate)?).into()),
            FeatureKind::LibrosaMel(it) => Self::Fbank(fbank(Recipe::librosa(it, rate)?).into()),
            FeatureKind::KaldiMfcc(it) => {
                Self::Mfcc(Mfcc::new(it.clone(), fbank(Recipe::kaldi(&it.fbank, rate)?)).into())
            }
            FeatureKind::WhisperMel(it) => Self::Whisper(
                Whisper::new(it.clone(), fbank(Recipe::whisper(it.bands, rate))).into(),
            ),
        })
    }

    /// Writes as many of the clip's first frames as `out` holds.
    fn extract(&mut self, samples: &[f32], out: &mut [f32]) {
        match self {
            Self::Whisper(whisper) => whisper.extract(samples, out),
            _ => self.extract_block(samples, Position::default(), out),
        }
    }

    /// Writes frames from `position` on. Whisper's samples must be centred already, and its frames
    /// are left unscaled.
    fn extract_block(&mut self, samples: &[f32], position: Position, out: &mut [f32]) {
        match self {
            Self::Samples => {
                out.copy_from_slice(&samples[position.frame - position.sample..][..out.len()])
            }
            Self::Fbank(fbank) => fbank.extract(samples, position, out),
            Self::Mfcc(mfcc) => mfcc.extract(samples, position, out),
            Self::Spectrum(spectrum) => spectrum.extract(samples, position, out),
            Self::Whisper(whisper) => whisper.fbank.extract(samples, position, out),
        }
    }
}

/// One kind of features, planned for one sample rate.
pub(crate) struct Extractor {
    kind: FeatureKind,
    rate: u32,
    transform: Transform,
}

impl Extractor {
    /// Fills `out` with the clip's first frames, and with padding if it has too few.
    pub(crate) fn extract(&mut self, samples: &[f32], out: &mut [f32]) {
        let dim = self.kind.dim(self.rate);
        let values = all_frames(&self.kind, self.rate, samples.len()) * dim;
        let (out, padding) = out.split_at_mut(values.min(out.len()));
        padding.fill(self.kind.ludwig().map_or(0.0, |it| it.padding_value));
        let Some(scaling) = scaling(&self.kind) else {
            return self.transform.extract(samples, out);
        };
        if out.len() < values {
            // The frames that are cropped away count too.
            let mut all = vec![0.0; values];
            self.extract(samples, &mut all);
            return out.copy_from_slice(&all[..out.len()]);
        }
        self.transform.extract(samples, out);
        scaling.apply(out, dim);
    }
}

/// One planned extractor for each transform and rate seen.
#[derive(Default)]
pub(crate) struct Extractors(Vec<Extractor>);

impl Extractors {
    pub(crate) fn get(&mut self, kind: &FeatureKind, rate: u32) -> Result<&mut Extractor> {
        let known = self.0.iter().position(|planned| planned.rate == rate && planned.kind == *kind);
        let index = match known {
            Some(index) => index,
            None => {
                let transform = Transform::new(kind, rate)?;
                self.0.truncate(KEPT_PLANS);
                self.0.push(Extractor { kind: kind.clone(), rate, transform });
                self.0.len() - 1
            }
        };
        Ok(&mut self.0[index])
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;
    use crate::resample::Resamplers;

    #[test]
    fn the_samples_needed_give_the_same_bits_as_the_whole_clip() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let noise: Vec<f32> =
            (0..150_000).map(|_| random.next_u32() as i32 as f32 / 2f32.powi(31)).collect();
        let (mut resamplers, mut extractors) = (Resamplers::default(), Extractors::default());
        let presets = [
            Features::waveform(),
            Features::kaldi(),
            Features::lhotse(),
            Features::mfcc(),
            Features::librosa(),
            Features::ludwig(),
        ];
        let rates = [8000, 16000, 22050, 24000, 44100, 48000, 17000, 44110];
        for (mut features, native) in presets.iter().flat_map(|it| rates.map(|hz| (it.clone(), hz)))
        {
            let longest = if features.dim() == 1 { 20_000 } else { 40 };
            features.max_length = Some(1 + random.next_u32() as usize % longest);
            let rate = features.sample_rate.unwrap_or(native);
            let mut extract = |clip: &[f32]| {
                let (mut samples, mut buffer) = (clip, Vec::new());
                if rate != native {
                    samples = resamplers.resample(samples, (native, rate), &mut buffer).unwrap();
                }
                let frames = frame_count(&features, rate, samples.len()).unwrap();
                let mut out = vec![0.0; frames * features.dim()];
                extractors.get(&features.kind, rate).unwrap().extract(samples, &mut out);
                out
            };
            let needed = samples_needed(&Request::new(&features), native).unwrap();
            assert!(extract(&noise[..needed]) == extract(&noise), "{features} from {native} Hz");
        }
    }
}
