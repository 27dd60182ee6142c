//! DACVAE, without its watermark: a latent's frames to samples, and a voice's samples to frames.

use tch::{Kind, Tensor};

use super::config::CodecConfig;
use crate::backend::Backend;
use crate::layers::conv::{Conv, Convs, Padding, Snake};
use crate::layers::dac::{Half, Stage, TAPS, UNITS_REACH};
use crate::layers::round_up;
use crate::probe;
use crate::weights::Weights;

/// Of a decoder stage's parts, these are units and those are the watermark's.
const UNITS: [i64; 3] = [4, 5, 8];
const WATERMARK: [i64; 4] = [3, 6, 7, 11];
/// cuDNN plans anew for each length, so a window is a multiple of this where it can be.
/// With it, every dilation divides its signal.
const WINDOW_STEP: i64 = 30;

pub(super) struct Codec {
    backend: Backend,
    hop: i64,
    latent_dim: i64,
    /// How many frames to each side a frame affects, in either direction of the codec.
    reach: i64,
    decoder: Half,
    from_latent: Conv,
    encoder: Half,
    to_latent: Conv,
}

impl Codec {
    pub(super) fn new(weights: &Weights<'_>, config: &CodecConfig) -> Self {
        let (inner, latent_dim) = (config.inner_dim(), config.codebook_dim);
        let convs = Convs(weights.clone(), Padding::Centred);
        let (decoder, mut channels) = (convs.under("decoder.model"), config.decoder_dim);
        let first = Conv::new(&decoder.under(0), [inner, channels], TAPS, 1);
        let mut stages = Vec::new();
        for (index, &rate) in (1..).zip(&config.decoder_rates) {
            stages.push(Stage::up(&decoder.under(index), channels, rate, UNITS));
            WATERMARK.iter().for_each(|part| decoder.0.ignore(&format!("{index}.block.{part}.")));
            channels /= 2;
        }
        // The output layer is kept among the watermark's.
        weights.ignore("decoder.wm_model.");
        let end = convs.under("decoder.wm_model.encoder_block.pre");
        let snake = Snake::new(&end.0.under(0), channels);
        let last = Conv::to_mono(&end.under(1), channels, TAPS);
        let decoder = Half { first, stages, snake, last };

        let (encoder, mut channels) = (convs.under("encoder.block"), config.encoder_dim);
        let first = Conv::new(&encoder.under(0), [1, channels], TAPS, 1);
        let mut stages = Vec::new();
        for (index, &rate) in (1..).zip(&config.encoder_rates) {
            stages.push(Stage::down(&encoder.under(index), channels, rate));
            channels *= 2;
        }
        let snake = Snake::new(&encoder.0.under(stages.len() + 1), channels);
        let last = Conv::new(&encoder.under(stages.len() + 2), [channels, inner], 3, 1);
        let quantizer =
            |name, channels| Conv::new(&convs.under("quantizer").under(name), channels, 1, 1);
        Self {
            backend: weights.backend,
            hop: config.hop(),
            latent_dim,
            reach: reach(config.decoder_rates.iter()).max(reach(config.encoder_rates.iter().rev())),
            decoder,
            from_latent: quantizer("out_proj", [latent_dim, inner]),
            encoder: Half { first, stages, snake, last },
            to_latent: quantizer("in_proj", [inner, 2 * latent_dim]),
        }
    }

    /// The frames that are worked on at once. It bounds the memory, and on a CPU suits the caches.
    pub(super) fn longest_window(backend: Backend) -> i64 {
        backend.gpu.map_or(4 * WINDOW_STEP, |_| 25 * WINDOW_STEP)
    }

    /// The first `samples` samples, in f32. Frames that have no effect on them are not decoded.
    pub(super) fn decode(&self, latent: &Tensor, samples: i64) -> Tensor {
        let (frames, wanted) = (latent.size()[0], round_up(samples, self.hop) / self.hop);
        let window = round_up(wanted + self.reach, WINDOW_STEP);
        let wave = self.in_windows(latent, (frames, wanted, window), |latent| {
            self.decoder.decode(&probe::noted("inner", self.from_latent.forward(latent).value()))
        });
        wave.flatten(0, 1).narrow(0, 0, samples)
    }

    /// The mean latent of a voice, in f32. It must have a frame's samples at least.
    pub(super) fn encode(&self, samples: &[f32]) -> Tensor {
        let (len, wave) = (samples.len() as i64, self.backend.upload_slice(samples));
        let frames = round_up(len, self.hop) / self.hop;
        let wave = wave.view([1, -1]).reflection_pad1d([0, frames * self.hop - len]).view([-1, 1]);
        let window = if frames < 4 * WINDOW_STEP { frames } else { 4 * WINDOW_STEP };
        self.in_windows(&wave, (frames, frames, window), |wave| {
            let inner = self.encoder.finish(self.encoder.downsample(wave)).noted("inner").value();
            self.to_latent.forward(&inner).noted("moments").channels(self.latent_dim)
        })
    }

    /// What `work` would give for the first `wanted` of all the frames, from windows that overlap.
    fn in_windows(
        &self,
        input: &Tensor,
        (frames, wanted, window): (i64, i64, i64),
        work: impl Fn(&Tensor) -> Tensor,
    ) -> Tensor {
        let window = window.min(Self::longest_window(self.backend)).max(3 * self.reach).min(frames);
        let (by_frame, mut parts, mut done) = (input.unflatten(0, [frames, -1]), Vec::new(), 0);
        while done < wanted {
            let start = (done - self.reach).clamp(0, frames - window);
            let end = if start + window == frames { frames } else { start + window - self.reach };
            let output = work(&by_frame.narrow(0, start, window).flatten(0, 1));
            let sound = output.unflatten(0, [window, -1]).narrow(0, done - start, end - done);
            parts.push(sound.flatten(0, 1).to_kind(Kind::Float));
            done = end;
        }
        Tensor::cat(&parts, 0)
    }
}

/// In frames, for stages with these rates from the latent's side on.
fn reach<'a>(rates: impl Iterator<Item = &'a i64>) -> i64 {
    let (mut frames, mut step) = ((TAPS / 2) as f64, 1.0);
    for &rate in rates {
        frames += step / 2.0 + UNITS_REACH as f64 * step / rate as f64;
        step /= rate as f64;
        frames += step;
    }
    (frames + (TAPS / 2) as f64 * step).ceil() as i64
}
