//! Finds where speech ends. The model fills the rest of its latent with zeros.

use tch::{Device, Kind, Tensor};

const WINDOW_FRAMES: usize = 20;
const MAX_DEVIATION: f64 = 0.05;
const MAX_MEAN: f64 = 0.1;

/// The mean and the mean square of each frame of one latent.
pub(super) struct Moments(Vec<[f64; 2]>);

impl Moments {
    /// For each of requests × frames × width. It waits for the device once.
    pub(super) fn of(latents: &Tensor) -> Vec<Self> {
        let both = Tensor::stack(&[latents, &latents.square()], 2);
        let means = both.mean_dim(3, false, Kind::Double).to(Device::Cpu).flatten(0, 2);
        let means = Vec::<f64>::try_from(means).expect("they are a vector");
        let by_request = means.as_chunks().0.chunks(latents.size()[1] as usize);
        by_request.map(|frames| Self(frames.into())).collect()
    }

    pub(super) fn are_finite(&self) -> bool {
        self.0.as_flattened().iter().all(|value| value.is_finite())
    }

    /// Whether the speech is still going on in the last frame.
    pub(super) fn never_ends(&self) -> bool {
        self.flat_from() == self.0.len()
    }

    /// The first frame from which a window is flat, with zeros past the end.
    pub(super) fn flat_from(&self) -> usize {
        let is_flat = |&start: &usize| {
            let window = self.0[start..].iter().take(WINDOW_FRAMES);
            let [mean, square] = [0, 1]
                .map(|part| window.clone().map(|it| it[part]).sum::<f64>() / WINDOW_FRAMES as f64);
            square - mean * mean < MAX_DEVIATION * MAX_DEVIATION && mean.abs() < MAX_MEAN
        };
        (0..self.0.len()).find(is_flat).unwrap_or(self.0.len())
    }
}
