//! DPM-Solver++ of the second order, for a model that predicts v on a cosine schedule.
//!
//! Each of its steps is linear, so it comes down to a small matrix, worked out beforehand.

use std::f64::consts::FRAC_PI_2;

pub(super) struct Schedule {
    pub(super) timesteps: Vec<i64>,
    /// For each, the weights of the signal and of the noise.
    pub(super) levels: Vec<[f64; 2]>,
}

impl Schedule {
    /// `steps` must be fewer than the `trained` ones.
    pub(super) fn new(trained: i64, steps: i64) -> Self {
        let level =
            |step: i64| ((step as f64 / trained as f64 + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2);
        // In f32, as upstream has them.
        let kept = |step| 1.0 - (1.0 - level(step + 1) / level(step)).min(0.999) as f32;
        let timestep = |step| {
            (((trained - 1) * (steps - step)) as f64 / steps as f64).round_ties_even() as i64
        };
        let timesteps: Vec<i64> = (0..steps).map(timestep).collect();
        let weights = |&timestep: &i64| {
            let signal: f64 = (0..=timestep).map(|step| f64::from(kept(step))).product();
            [signal.sqrt(), (1.0 - signal).sqrt()]
        };
        Self { levels: timesteps.iter().map(weights).collect(), timesteps }
    }

    /// A step's new latent and its estimate of the clean one, each as weights on the latent, the last
    /// estimate, and the velocities with the prompt and without.
    pub(super) fn matrix(&self, step: usize, guidance: f64) -> [[f64; 4]; 2] {
        let [signal, noise] = self.levels[step];
        let estimate = [signal, 0.0, -noise * guidance, -noise * (1.0 - guidance)];
        let Some(&[next_signal, next_noise]) = self.levels.get(step + 1) else {
            return [estimate; 2];
        };
        let log_ratio = |step: usize| (self.levels[step][0] / self.levels[step][1]).ln();
        let span = log_ratio(step + 1) - log_ratio(step);
        let slope = step
            .checked_sub(1)
            .map_or(0.0, |last| span / (2.0 * (log_ratio(step) - log_ratio(last))));
        let pull = next_signal * -(-span).exp_m1();
        let mut latent = estimate.map(|weight| weight * pull * (1.0 + slope));
        latent[0] += next_noise / noise;
        latent[1] = -pull * slope;
        [latent, estimate]
    }
}
