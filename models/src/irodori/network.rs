//! All that is in `model.safetensors`.

use tch::Tensor;

use super::config::Config;
use super::dit::Dit;
use super::encoder::Encoder;
use super::modulation;
use crate::backend::{Backend, Frozen, Graphs};
use crate::layers::Linear;
use crate::layers::joint_attention::spans;
use crate::weights::Weights;

pub(super) const EMBEDDING: &str = "text_encoder.text_embedding.weight";
/// The most of a voice that is heard.
pub(super) const VOICE_FRAMES: i64 = 750;
const VOICE_DIVISOR: i64 = 6;
/// Texts are padded to a power of two from this, so that a few graphs serve them all.
const SHORTEST_TEXT: usize = 32;
/// More texts share the cost of launching the kernels.
const MAX_GRAPHED_TEXTS: usize = 2;

pub(super) struct Network {
    backend: Backend,
    embedding: Frozen,
    text: Encoder,
    widen_voice: Linear,
    speaker: Encoder,
    pub(super) dit: Dit,
    /// For each of the times that it was built for.
    pub(super) modulation: Frozen,
}

impl Network {
    pub(super) fn new(weights: &Weights<'_>, config: &Config, frames: i64, times: &[f32]) -> Self {
        let (dit, text, speaker) =
            (Dit::new(weights, config, frames), config.text(), config.speaker());
        let longest = padded_length(config.max_text_len as usize) as i64;
        let widen_voice = weights.under("speaker_encoder.in_proj");
        Self {
            backend: weights.backend,
            embedding: weights.get(EMBEDDING, &[config.text_vocab_size, text.width]).into(),
            text: Encoder::new(weights, ("text", text, longest), config, &dit),
            widen_voice: Linear::new(&widen_voice, config.latent_dim, speaker.width),
            speaker: Encoder::new(weights, ("speaker", speaker, VOICE_FRAMES), config, &dit),
            modulation: modulation::table(weights, config, times).into(),
            dit,
        }
    }

    /// Each text's rows of context, which last until `graphs` runs again.
    pub(super) fn read(&self, texts: &[&[i64]], graphs: &mut Graphs<2>) -> Vec<Tensor> {
        let length = padded_length(texts.iter().map(|ids| ids.len()).max().unwrap_or(0));
        let padded = texts.iter().flat_map(|ids| ids.iter().chain(&[0]).cycle().take(length));
        let ids = self.backend.upload_slice(&padded.copied().collect::<Vec<_>>());
        let spans = spans(self.backend, texts.iter().map(|ids| (ids.len() as i64, 0..0)));
        let is_worthwhile = self.text.is_fused() && texts.len() <= MAX_GRAPHED_TEXTS;
        let context = graphs.run_if(is_worthwhile, [&ids, &spans], |[ids, spans]| {
            self.text.forward(self.embedding.index_select(0, ids), spans)
        });
        let rows = |(start, ids): (i64, &&[i64])| context.narrow(0, start, ids.len() as i64);
        (0..).step_by(length).zip(texts).map(rows).collect()
    }

    /// A row of context for each frame of a voice's latent.
    pub(super) fn hear(&self, latent: &Tensor) -> Tensor {
        let input = self.widen_voice.forward(&latent.to_kind(self.backend.kind).contiguous());
        let spans = spans(self.backend, std::iter::once((latent.size()[0], 0..0)));
        self.speaker.forward(input / VOICE_DIVISOR, &spans)
    }
}

fn padded_length(ids: usize) -> usize {
    ids.next_power_of_two().max(SHORTEST_TEXT)
}
