//! UniPC of order 2 with bh2, for a flow. A step is linear in its state and the new velocity, so
//! all of it is one small matrix, worked out here on the host.

use super::settings::Conventions;

/// A row's state: the latent, the corrected one, and the last two estimates of the clean one.
pub(super) const STATE: usize = 4;
/// How much a value has of each part of the state, and then of the velocity.
type Mix = [f64; STATE + 1];

fn sum(terms: &[(f64, Mix)]) -> Mix {
    std::array::from_fn(|part| terms.iter().map(|(times, mix)| times * mix[part]).sum())
}

pub(super) struct Schedule {
    /// Rounded to f32, as upstream keeps them, and ending in 0.
    pub(super) sigmas: Vec<f64>,
    pub(super) times: Vec<f32>,
}

impl Schedule {
    pub(super) fn new(conventions: Conventions, shift: f64, steps: usize) -> Self {
        let shifted = |share: f64| shift * share / (1.0 + (shift - 1.0) * share);
        let sigma = |step: usize| match (conventions, step as f64 / steps as f64) {
            (Conventions::Sglang, done) => shifted(shifted(0.999) * (1.0 - done)),
            (Conventions::Diffusers, _) if step == 0 => 1.0 - 1e-6,
            (Conventions::Diffusers, done) => shifted(1.0 - 0.999 * done),
        };
        let sigmas = (0..steps).map(sigma);
        Self {
            times: sigmas.clone().map(|sigma| (1000.0 * sigma).floor() as f32).collect(),
            sigmas: sigmas.map(|sigma| f64::from(sigma as f32)).chain([0.0]).collect(),
        }
    }

    /// The interval that ends at `step`, in the log of signal over noise.
    fn interval(&self, step: usize) -> f64 {
        let ratio = |step: usize| ((1.0 - self.sigmas[step]) / self.sigmas[step]).ln();
        ratio(step) - ratio(step - 1)
    }

    /// Across the interval that ends at `step`, towards an estimate of the clean latent.
    fn carry(&self, step: usize, latent: Mix, estimate: Mix) -> Mix {
        let (sigma, share) = (self.sigmas[step], -(-self.interval(step)).exp_m1());
        sum(&[(sigma / self.sigmas[step - 1], latent), ((1.0 - sigma) * share, estimate)])
    }

    /// A row for each part of the next state.
    pub(super) fn matrix(&self, step: usize) -> [Mix; STATE] {
        let [latent, corrected, last, earlier, velocity]: [Mix; STATE + 1] =
            std::array::from_fn(|own| std::array::from_fn(|part| f64::from(part == own)));
        let ratio = |step| -self.interval(step - 1) / self.interval(step);
        let clean = sum(&[(1.0, latent), (-self.sigmas[step], velocity)]);
        let corrected = match step {
            0 => latent,
            1 => self.carry(step, corrected, sum(&[(0.5, last), (0.5, clean)])),
            _ => {
                let (interval, ratio) = (self.interval(step), ratio(step));
                let inverse = -1.0 / (-interval).exp_m1();
                let first = inverse - 1.0 / interval;
                let weight = (first - inverse + 2.0 * first / interval) / (1.0 - ratio);
                let (back, ahead) = (weight / ratio, first - weight);
                let estimate = sum(&[(back, earlier), (1.0 - back - ahead, last), (ahead, clean)]);
                self.carry(step, corrected, estimate)
            }
        };
        let next = match step {
            _ if step + 1 == self.times.len() => clean,
            0 => self.carry(1, corrected, clean),
            _ => {
                let back = 0.5 / ratio(step + 1);
                self.carry(step + 1, corrected, sum(&[(back, last), (1.0 - back, clean)]))
            }
        };
        [next, corrected, clean, last]
    }
}
