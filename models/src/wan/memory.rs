//! Estimates of Wan's memory and arithmetic, from its sizes alone.

use pipeline_stage::protocol::MemoryEstimate;

use super::config::Config;
use super::decoding::stretch_values;
use super::dit::Dit;
use super::settings::{Settings, Shape};
use super::text_encoder::TextEncoder;
use super::vae::Vae;
use crate::backend::Backend;
use crate::layers::volume::{Arithmetic, HISTORY};
use crate::weights;

/// Of the decoder's largest tensor, beside the frames that it keeps.
const STRETCHES_AT_ONCE: i64 = 5;
/// In a usual prompt.
const PROMPT_TOKENS: i64 = 32;

/// For rows that set nothing themselves.
pub(super) fn estimate(
    backend: Backend,
    config: &Config,
    settings: &Settings,
    shape: Shape,
) -> MemoryEstimate {
    let Config { text, dit, vae, .. } = config;
    let decoder = super::vae_arithmetic(backend, settings).backend;
    let [bytes, vae_bytes] = [backend, decoder].map(|it| it.kind.elt_size_in_bytes() as i64);
    let on_cpu = Arithmetic { backend: Backend::CPU, allows_tf32: false };
    let text_values = weights::count(|weights| TextEncoder::new(weights, text)) as i64;
    let dit_values = weights::count(|weights| Dit::new(weights, dit)) as i64;
    let vae_values = weights::count(|weights| Vae::new(weights, vae, on_cpu)) as i64;

    let (tokens, width, sequences) =
        (shape.tokens(), dit.width(), 1 + i64::from(settings.usual.is_guided()));
    let each_token = dit.num_layers * width * (6 * width + 2 * dit.ffn_dim + 2 * tokens);
    let mut products =
        (tokens * sequences * settings.usual.steps as i64) as f64 * each_token as f64;
    products += (PROMPT_TOKENS * (text_values - text.vocab_size * text.d_model)) as f64;
    let ([mut frames, rows, columns], convolutions) = (shape.latent, 2 * (vae.num_res_blocks + 1));
    let (mut pixels, mut kept) = (rows * columns, 0);
    for level in vae.levels() {
        // The first frame meets only a third of the taps.
        products += ((3 * frames - 2) * pixels * level.channels) as f64
            * (9 * convolutions * level.channels) as f64;
        kept += (frames - 1).min(HISTORY) * pixels * level.channels * (convolutions + 1);
        frames += if level.doubles_time == Some(true) { frames - 1 } else { 0 };
        pixels *= 4;
    }
    let memory = PROMPT_TOKENS * 2 * dit.num_layers * width;
    let row_bytes = (sequences * tokens * (dit.ffn_dim + 8 * width) + memory) * bytes;
    let decoder_bytes = (kept + STRETCHES_AT_ONCE * stretch_values(vae, shape)) * vae_bytes;
    MemoryEstimate {
        family: super::NAME.into(),
        weight_bytes: ((text_values + dit_values) * bytes + vae_values * vae_bytes * 4 / 3) as u64,
        // A row is not denoised while it is decoded.
        stream_bytes: (decoder_bytes - row_bytes).max(0) as u64,
        row_bytes: row_bytes as u64,
        row_flops: Some(2.0 * products),
        modes: Vec::new(),
    }
}
