//! Estimates of Irodori's memory and arithmetic, from its sizes alone.

use pipeline_stage::protocol::MemoryEstimate;

use super::codec::Codec;
use super::config::{CodecConfig, Config, Stack};
use super::guidance::{Conditions, Guidance};
use super::network::Network;
use super::settings::Settings;
use crate::backend::Backend;
use crate::layers::dac::TAPS;
use crate::weights;

/// Of the decoder's longest signal, with our kernels and without.
const SIGNALS_AT_ONCE: [i64; 2] = [4, 6];

/// For requests with no voice.
pub(super) fn estimate(
    backend: Backend,
    config: &Config,
    codec: &CodecConfig,
    settings: &Settings,
) -> MemoryEstimate {
    let (frames, bytes) = (settings.frames, backend.kind.elt_size_in_bytes() as u64);
    let values = weights::count(|weights| Network::new(weights, config, frames, &[]))
        + weights::count(|weights| Codec::new(weights, codec));
    let passes =
        settings.times().into_iter().take(settings.steps).enumerate().map(|(step, time)| {
            Guidance::at(settings, step, time)
                .terms(Conditions { start: 0, text: 1, speaker: 0 })
                .len()
        });
    let (passes, most) = (passes.clone().sum::<usize>(), passes.max().unwrap_or(1) as i64);
    let Stack { width, layers, hidden, .. } = config.dit();
    let each_pass =
        2.0 * (frames * layers) as f64 * (width * (5 * width + 3 * hidden + 2 * frames)) as f64;

    let (mut channels, mut samples) = (codec.decoder_dim, 1);
    let mut each_frame = (TAPS * codec.inner_dim() * channels) as f64;
    for rate in &codec.decoder_rates {
        (channels, samples) = (channels / 2, samples * rate);
        each_frame += (samples * channels * channels) as f64 * (4 + 3 * (TAPS + 1)) as f64;
    }
    let signal = frames.min(Codec::longest_window(backend)) * samples * channels;
    let signals = SIGNALS_AT_ONCE[usize::from(backend.fused().is_none())];
    MemoryEstimate {
        family: super::NAME.into(),
        weight_bytes: values * bytes,
        stream_bytes: (signals * signal) as u64 * bytes,
        row_bytes: (most * frames * (3 * hidden + 3 * width)) as u64 * bytes,
        row_flops: Some(passes as f64 * each_pass + 2.0 * frames as f64 * each_frame),
        modes: Vec::new(),
    }
}
