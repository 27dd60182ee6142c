//! How much of a voice a model hears, and a cache of what it made of the last few.

use std::collections::VecDeque;

use anyhow::Result;
use tch::Tensor;
use twox_hash::XxHash3_128;

use crate::options::Options;

const MOST_KEPT: usize = 64;

/// The longest voice that a model hears whole. The start of a longer one is as good a sample of it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct VoiceLimit {
    pub(crate) samples: usize,
    pub(crate) sample_rate: u32,
}

impl VoiceLimit {
    /// How much of a voice the engine must send. The extra sample shows that one is too long.
    pub(crate) fn samples_to_send(self) -> usize {
        self.samples + 1
    }

    pub(crate) fn heard(self, voice: &[f32]) -> &[f32] {
        &voice[..voice.len().min(self.samples)]
    }

    pub(crate) fn warning(self, voice: &[f32]) -> Option<String> {
        let seconds = self.samples as f64 / f64::from(self.sample_rate);
        (voice.len() > self.samples).then(|| format!("only a voice's first {seconds} s are used"))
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
