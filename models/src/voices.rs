//! How much of a voice a model hears, and a cache of what it made of the last few.

use std::collections::VecDeque;

use anyhow::Result;
use tch::Tensor;
use twox_hash::XxHash3_128;

use crate::options::Options;

const MOST_KEPT: usize = 64;

/// The longest voice that a model hears whole.
#[derive(Debug, Clone, Copy)]
pub(crate) struct VoiceLimit {
    samples: usize,
    seconds: f64,
    is_users: bool,
}

impl VoiceLimit {
    /// The model takes `most_samples`, and the `voice_seconds` option may ask for fewer.
    pub(crate) fn new(options: &Options, most_samples: usize, sample_rate: u32) -> Result<Self> {
        let rate = f64::from(sample_rate);
        let most_seconds = most_samples as f64 / rate;
        let asked = options.within("voice_seconds", most_seconds.min(1.0)..=most_seconds)?;
        Ok(Self {
            samples: asked.map_or(most_samples, |seconds| (seconds * rate).round() as usize),
            seconds: asked.unwrap_or(most_seconds),
            is_users: asked.is_some(),
        })
    }

    /// How much of a voice the engine must send. The extra sample shows that one is too long.
    pub(crate) fn samples_to_send(self) -> usize {
        self.samples + 1
    }

    pub(crate) fn heard(self, voice: &[f32]) -> &[f32] {
        &voice[..voice.len().min(self.samples)]
    }

    /// Fails if the voice is too long, or gives a warning where it may be cut.
    pub(crate) fn check(self, voice: &[f32], is_random: bool) -> Result<Option<String>, String> {
        let Self { samples, seconds, is_users } = self;
        if voice.len() <= samples {
            Ok(None)
        } else if is_users || is_random {
            Ok(Some(format!("only a voice's first {seconds} s are used")))
        } else {
            Err(format!(
                "a voice is over the limit of {seconds} s; shorten it, or use its start with --option voice_seconds={seconds}"
            ))
        }
    }
}

/// A job's rows often share their voices. Each stream has its own cache, in which the most
/// recently used is last.
pub(crate) struct VoiceCache(Option<VecDeque<(u128, Tensor)>>);

impl VoiceCache {
    pub(crate) fn is_wanted(options: &Options) -> Result<bool> {
        Ok(options.get("voice_cache")?.unwrap_or(true))
    }

    pub(crate) fn new(is_on: bool) -> Self {
        Self(is_on.then(VecDeque::new))
    }

    /// Nothing may write to the result.
    pub(crate) fn get(&mut self, samples: &[f32], encode: impl FnOnce(&[f32]) -> Tensor) -> Tensor {
        let Some(kept) = &mut self.0 else { return encode(samples) };
        let hash = XxHash3_128::oneshot(bytemuck::cast_slice(samples));
        let known =
            kept.iter().position(|(known, _)| *known == hash).and_then(|it| kept.remove(it));
        let encoded = known.map_or_else(|| encode(samples), |(_, encoded)| encoded);
        kept.drain(..(kept.len() + 1).saturating_sub(MOST_KEPT));
        kept.push_back((hash, encoded.shallow_clone()));
        encoded
    }
}
