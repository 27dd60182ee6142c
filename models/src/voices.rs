//! Keeps what a model made of the last few voices, since a job's rows often share them.

use std::collections::VecDeque;

use anyhow::Result;
use tch::Tensor;
use twox_hash::XxHash3_128;

use crate::options::Options;

const MOST_KEPT: usize = 64;

/// One stream's. The most recently used is last.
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
