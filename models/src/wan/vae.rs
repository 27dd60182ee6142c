//! The decoder of the causal video VAE. It takes a latent a stretch of frames at a time.

use tch::Tensor;

use super::config::VaeConfig;
use crate::backend::{Backend, Frozen};
use crate::layers::volume::{Arithmetic, Clip, Conv, Past, PixelNorm};
use crate::layers::{aligned, padded};
use crate::weights::{Heartbeat, Weights};

pub(super) const COLOURS: i64 = 3;
const CUBE: [i64; 3] = [3, 3, 3];

struct Residual {
    halves: [(PixelNorm, Conv); 2],
    shortcut: Option<Conv>,
}

impl Residual {
    fn new(weights: &Weights<'_>, arithmetic: Arithmetic, inputs: i64, outputs: i64) -> Self {
        let half = |(index, inputs)| {
            let norm = PixelNorm::new(&weights.under(format!("norm{index}")), &[inputs, 1, 1, 1]);
            (
                norm,
                Conv::new(
                    &weights.under(format!("conv{index}")),
                    arithmetic,
                    [inputs, 1, outputs],
                    &CUBE,
                ),
            )
        };
        let shortcut = || {
            Conv::new(&weights.under("conv_shortcut"), arithmetic, [inputs, 1, outputs], &[1; 3])
        };
        Self {
            halves: [(1, inputs), (2, outputs)].map(half),
            shortcut: (inputs != outputs).then(shortcut),
        }
    }

    fn forward(&self, mut input: Clip, past: &mut Past) -> Clip {
        let [(first_norm, first), (second_norm, second)] = &self.halves;
        let mut hidden = first.forward_normed(first_norm, &mut input, true, past);
        let output = second.forward_normed(second_norm, &mut hidden, false, past);
        output.plus(match &self.shortcut {
            Some(shortcut) => shortcut.forward(&input.value()),
            None => input,
        })
    }
}

/// One head, over each frame's own pixels.
struct Attention {
    norm: PixelNorm,
    projections: Conv,
    out: Conv,
    scale: f64,
}

impl Attention {
    fn new(weights: &Weights<'_>, arithmetic: Arithmetic, channels: i64) -> Self {
        let conv = |name, groups| {
            Conv::new(&weights.under(name), arithmetic, [channels, groups, channels], &[1, 1])
        };
        Self {
            norm: PixelNorm::new(&weights.under("norm"), &[channels, 1, 1]),
            projections: conv("to_qkv", 3),
            out: conv("proj", 1),
            scale: (channels as f64).powf(-0.5),
        }
    }

    fn forward(&self, mut input: Clip) -> Clip {
        let values = input.value();
        let projected = self.projections.forward(&self.norm.forward(&values)).value();
        let parts = projected.flatten(2, 3).flatten(0, 1).unsqueeze(1).chunk(3, 3);
        let mixed = Tensor::scaled_dot_product_attention(
            &parts[0],
            &parts[1],
            &parts[2],
            None::<Tensor>,
            0.0,
            false,
            self.scale,
            false,
        );
        self.out.forward(&mixed.reshape_as(&values)).plus(input)
    }
}

struct Level {
    residuals: Vec<Residual>,
    doubles_time: Option<Conv>,
    doubles_space: Option<Conv>,
}

pub(super) struct Vae {
    backend: Backend,
    /// Each channel's spread and mean, which the transformer's latent is without.
    statistics: [Frozen; 2],
    entry: [Conv; 2],
    middle: (Residual, Attention, Residual),
    levels: Vec<Level>,
    exit: (PixelNorm, Conv),
}

impl Vae {
    pub(super) fn new(weights: &Weights<'_>, config: &VaeConfig, arithmetic: Arithmetic) -> Self {
        let (weights, levels, latent) =
            (weights.on(arithmetic.backend), config.levels(), config.z_dim);
        let (widest, narrowest) = (levels[0].channels, levels[levels.len() - 1].channels);
        ["encoder.", "quant_conv."].iter().for_each(|prefix| weights.ignore(prefix));
        let (decoder, middle) = (weights.under("decoder"), weights.under("decoder.mid_block"));
        let residual = |weights: &Weights<'_>, index: i64, inputs, outputs| {
            Residual::new(&weights.under("resnets").under(index), arithmetic, inputs, outputs)
        };
        let level = |(index, level): (usize, &super::config::Level)| {
            let (weights, channels) = (decoder.under("up_blocks").under(index), level.channels);
            let (upsampler, inputs) =
                (weights.under("upsamplers.0"), |at| if at == 0 { level.inputs } else { channels });
            let time = || {
                Conv::new(
                    &upsampler.under("time_conv"),
                    arithmetic,
                    [channels, 2, channels],
                    &[3, 1, 1],
                )
            };
            let space = |_| {
                Conv::doubling(&upsampler.under("resample.1"), arithmetic, [channels, channels / 2])
            };
            Level {
                residuals: (0..=config.num_res_blocks)
                    .map(|at| residual(&weights, at, inputs(at), channels))
                    .collect(),
                doubles_time: (level.doubles_time == Some(true)).then(time),
                doubles_space: level.doubles_time.map(space),
            }
        };
        Self {
            backend: arithmetic.backend,
            statistics: [&config.latents_std, &config.latents_mean]
                .map(|values| weights.backend.upload_slice(values).into()),
            entry: [
                Conv::new(
                    &weights.under("post_quant_conv"),
                    arithmetic,
                    [latent, 1, latent],
                    &[1; 3],
                ),
                Conv::new(&decoder.under("conv_in"), arithmetic, [latent, 1, widest], &CUBE),
            ],
            middle: (
                residual(&middle, 0, widest, widest),
                Attention::new(&middle.under("attentions.0"), arithmetic, widest),
                residual(&middle, 1, widest, widest),
            ),
            levels: levels.iter().enumerate().map(level).collect(),
            exit: (
                PixelNorm::new(&decoder.under("norm_out"), &[narrowest, 1, 1, 1]),
                Conv::new(&decoder.under("conv_out"), arithmetic, [narrowest, 1, COLOURS], &CUBE),
            ),
        }
    }

    pub(super) fn denormalize(&self, latents: &Tensor) -> Tensor {
        self.statistics[1].addcmul(latents, &self.statistics[0])
    }

    /// Colours that are not yet clamped to ±1. A video's first stretch is its first frame alone.
    pub(super) fn decode(
        &self,
        stretch: &Tensor,
        is_first: bool,
        past: &mut Past,
        heartbeat: &Heartbeat,
    ) -> Tensor {
        let mut shape = stretch.size();
        shape[4] = aligned(shape[4]);
        let input = padded(&stretch.to_kind(self.backend.kind), &shape).contiguous();
        let mut clip = self.entry[1].forward_causal(&self.entry[0].forward(&input).value(), past);
        let (first, attention, second) = &self.middle;
        clip = second.forward(attention.forward(first.forward(clip, past)), past);
        for level in &self.levels {
            for residual in &level.residuals {
                heartbeat();
                clip = residual.forward(clip, past);
            }
            match &level.doubles_time {
                Some(_) if is_first => _ = past.next(),
                Some(conv) => {
                    let pairs =
                        conv.forward_causal(&clip.value(), past).value().unflatten(4, [2, -1]);
                    clip = Clip::new(self.backend, pairs.movedim(4, 2).flatten(1, 2));
                }
                None => {}
            }
            if let Some(conv) = &level.doubles_space {
                clip = conv.forward(&clip.value());
            }
        }
        let (norm, conv) = &self.exit;
        conv.forward_normed(norm, &mut clip, false, past).value().narrow(4, 0, COLOURS)
    }
}
