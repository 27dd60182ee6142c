//! Turns finished latents into pixels, in stretches that bound the memory that it takes.

use tch::{Kind, Tensor};

use super::Wan;
use super::config::VaeConfig;
use super::settings::{Conventions, Shape};
use crate::layers::volume::Past;
use crate::probe;

/// The most values in one of the VAE's tensors, unless a single frame of a latent makes more.
const MOST_VALUES: i64 = 1 << 27;

/// In the VAE's largest tensor, for one frame of a latent.
pub(super) fn stretch_values(config: &VaeConfig, shape: Shape) -> i64 {
    let [frames, height, width] = shape.pixels;
    frames.min(config.time_factor()) * height * width * config.base_dim
}

/// How many of these videos to decode together. It is a power of two, since cuDNN takes about a
/// second to plan for each new number.
pub(super) fn at_once(config: &VaeConfig, shape: Shape, videos: usize) -> usize {
    1 << videos.min((MOST_VALUES / stretch_values(config, shape)) as usize).max(1).ilog2()
}

pub(super) struct Decoding {
    /// Those that are yet to be decoded, last first.
    stretches: Vec<Tensor>,
    past: Past,
    pixels: Vec<Tensor>,
    /// For each video, a number that is finite if all its colours were.
    checks: Tensor,
}

impl Decoding {
    /// `latents` is videos × frames × height × width × channels.
    pub(super) fn new(model: &Wan, latents: &Tensor, shape: Shape) -> Self {
        let (latents, videos) = (model.vae.denormalize(latents), latents.size()[0]);
        let each = (MOST_VALUES / (videos * stretch_values(&model.config.vae, shape))).max(1);
        let cuts: Vec<i64> = (1..shape.latent[0]).step_by(each as usize).collect();
        let stretches = latents.tensor_split_indices(cuts, 1).into_iter().rev().collect();
        let checks = model.backend.exact().zeros(&[videos]);
        Self { stretches, past: Past::default(), pixels: Vec::new(), checks }
    }

    /// After the last stretch, returns the videos' bytes, and whether each is sound.
    pub(super) fn step(&mut self, model: &Wan) -> Option<[Tensor; 2]> {
        let stretch = self.stretches.pop()?;
        self.past.start_stretch(self.stretches.is_empty());
        let colours =
            model.vae.decode(&stretch, self.pixels.is_empty(), &mut self.past, &model.heartbeat);
        let mut colours = colours.to_kind(Kind::Float).contiguous();
        self.checks += colours.flatten(1, -1).sum_dim_intlist(1, false, None);
        let mut levels = (probe::noted("video", colours.clamp_(-1, 1)) + 1) * 127.5;
        if model.settings.conventions == Conventions::Diffusers {
            _ = levels.round_();
        }
        self.pixels.push(levels.to_kind(Kind::Uint8));
        self.stretches.is_empty().then(|| [Tensor::cat(&self.pixels, 1), self.checks.isfinite()])
    }
}
