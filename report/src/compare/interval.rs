//! The ratio of two rates, with its confidence interval. Rates are compared as logarithms.
//!
//! Trials in one process share its memory layout and its moment on the machine, so they agree
//! better than runs do. A run therefore counts as one observation, however many trials it had.

use std::f64::consts::FRAC_PI_2;

use pipeline_record::statistics::{mean, variance};
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// That all of a comparison's intervals hold at once.
pub const CONFIDENCE: f64 = 0.95;
/// Fewer runs than this say next to nothing about how runs vary.
pub const RUNS_TO_MEASURE_NOISE: usize = 3;
/// With fewer, an interval from one side's noise alone is so wide that it hides a real slowdown.
const RUNS_TO_SPEAK_FOR_BOTH: usize = 6;
/// On shared hosts, runs were measured to scatter up to about twice as widely as their trials.
const RUNS_OVER_TRIALS: f64 = 2.0;
/// Beyond this, Student's distribution is the normal one.
const MAX_FREEDOM: f64 = 1000.0;

/// One row in one record.
#[derive(Debug, Clone, Copy)]
pub(super) struct Run {
    log_rate: f64,
    /// Of `log_rate`, as far as the trials show.
    error: Variance,
    /// The standard deviation of its trials.
    scatter: f64,
}

/// An estimate, with its degrees of freedom.
#[derive(Debug, Clone, Copy)]
struct Variance {
    value: f64,
    freedom: f64,
}

/// The new rate over the old.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Ratio {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
    pub is_noise_assumed: bool,
}

impl Variance {
    fn assumed(value: f64) -> Self {
        Self { value, freedom: f64::INFINITY }
    }

    fn of(values: &[f64]) -> Self {
        let freedom = values.len().saturating_sub(1) as f64;
        Self { value: variance(values).unwrap_or(0.0), freedom }
    }

    fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, ..self }
    }

    /// Of a sum of independent terms, by the Welch–Satterthwaite equation.
    fn plus(self, other: Self) -> Self {
        let doubt = |it: Self| if it.value > 0.0 { it.value.powi(2) / it.freedom } else { 0.0 };
        let value = self.value + other.value;
        let freedom = value.powi(2) / (doubt(self) + doubt(other));
        Self { value, freedom: if freedom.is_nan() { f64::INFINITY } else { freedom } }
    }
}

impl Run {
    /// All rates are above zero.
    pub(super) fn new(rate: f64, trial_rates: &[f64]) -> Self {
        // A median varies π/2 times as much as a mean.
        let share = FRAC_PI_2 / trial_rates.len().max(1) as f64;
        let trials = Variance::of(&Vec::from_iter(trial_rates.iter().map(|rate| rate.ln())));
        Self { log_rate: rate.ln(), error: trials.times(share), scatter: trials.value.sqrt() }
    }
}

fn log_rates(runs: &[Run]) -> Vec<f64> {
    runs.iter().map(|run| run.log_rate).collect()
}

/// The geometric mean.
pub(super) fn typical_rate(runs: &[Run]) -> Option<f64> {
    mean(&log_rates(runs)).map(f64::exp)
}

/// Of the mean of a few runs: their trials' error, and at least `noise` between them.
fn assumed_error(runs: &[Run], noise: f64) -> Variance {
    let of_run = |run: &Run| {
        let between = noise.max(RUNS_OVER_TRIALS * run.scatter);
        run.error.plus(Variance::assumed(between.powi(2)))
    };
    let sum = runs.iter().map(of_run).fold(Variance::assumed(0.0), Variance::plus);
    sum.times((runs.len() as f64).powi(-2))
}

/// Neither side is empty. `rows` intervals share the chance of a miss, and `noise` is the relative
/// standard deviation between runs, for when there are too few to measure it.
pub(super) fn ratio(old: &[Run], new: &[Run], rows: usize, noise: f64) -> Ratio {
    let [of_old, of_new] = [old, new].map(|runs| Variance::of(&log_rates(runs)));
    let shares = [old, new].map(|runs| 1.0 / runs.len() as f64);
    let has_enough = old.len().min(new.len()) >= RUNS_TO_MEASURE_NOISE;
    let is_noise_assumed = !has_enough && old.len().max(new.len()) < RUNS_TO_SPEAK_FOR_BOTH;
    let error = if has_enough {
        of_old.times(shares[0]).plus(of_new.times(shares[1]))
    } else if is_noise_assumed {
        let noise = noise.max(of_old.value.max(of_new.value).sqrt());
        assumed_error(old, noise).plus(assumed_error(new, noise))
    } else {
        // The short side is taken to vary as the long one does.
        let freedom = of_old.freedom + of_new.freedom;
        let squares = of_old.value * of_old.freedom + of_new.value * of_new.freedom;
        Variance { value: squares / freedom, freedom }.times(shares[0] + shares[1])
    };
    let tail = (1.0 - CONFIDENCE) / 2.0 / rows as f64;
    let student = StudentsT::new(0.0, 1.0, error.freedom.clamp(1.0, MAX_FREEDOM));
    let reach = student.map_or(f64::INFINITY, |it| it.inverse_cdf(1.0 - tail) * error.value.sqrt());
    let [before, now] = [old, new].map(|runs| mean(&log_rates(runs)).unwrap_or_default());
    let centre = now - before;
    Ratio {
        ratio: centre.exp(),
        low: (centre - reach).exp(),
        high: (centre + reach).exp(),
        is_noise_assumed,
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};
    use statrs::distribution::Normal;

    use super::*;

    const NOISE: f64 = 0.03;
    const TRIALS: usize = 5;
    const COMPARISONS: usize = 2000;

    /// A machine whose runs and trials vary by these shares.
    struct Simulation {
        between: f64,
        within: f64,
        random: ChaCha8Rng,
    }

    impl Simulation {
        fn new(between: f64, within: f64) -> Self {
            Self { between, within, random: ChaCha8Rng::seed_from_u64(7) }
        }

        fn factor(&mut self, deviation: f64) -> f64 {
            let share = (f64::from(self.random.next_u32()) + 0.5) / 2f64.powi(32);
            (deviation * Normal::standard().inverse_cdf(share)).exp()
        }

        fn run(&mut self, rate: f64) -> Run {
            let own = rate * self.factor(self.between);
            let mut trials = [own; TRIALS].map(|rate| rate * self.factor(self.within));
            trials.sort_by(f64::total_cmp);
            Run::new(trials[TRIALS / 2], &trials)
        }

        /// The share of comparisons in which all rows pass `check`, when the true ratio is 0.85.
        fn share(&mut self, runs: [usize; 2], rows: usize, check: fn(Ratio) -> bool) -> f64 {
            let mut row = || {
                let old: Vec<_> = (0..runs[0]).map(|_| self.run(100.0)).collect();
                let new: Vec<_> = (0..runs[1]).map(|_| self.run(85.0)).collect();
                check(ratio(&old, &new, rows, NOISE))
            };
            let passed = (0..COMPARISONS).filter(|_| (0..rows).all(|_| row())).count();
            passed as f64 / COMPARISONS as f64
        }
    }

    fn covers(found: Ratio) -> bool {
        (found.low..=found.high).contains(&0.85)
    }

    #[test]
    fn intervals_cover_however_much_steadier_trials_are_than_runs() {
        for runs in [[3, 3], [5, 5], [10, 4], [8, 1], [2, 6]] {
            for (between, within) in [(0.1, 0.001), (0.02, 0.02), (0.0, 0.1)] {
                let share = Simulation::new(between, within).share(runs, 1, covers);
                assert!((0.93..0.98).contains(&share), "{runs:?} {between} {within}: {share}");
            }
        }
    }

    #[test]
    fn too_few_runs_cover_as_long_as_the_assumed_noise_holds() {
        for runs in [[1, 1], [1, 2], [2, 2], [3, 1], [2, 5]] {
            for (between, within) in [(NOISE, 0.001), (NOISE, 0.05), (0.0, 0.2), (0.12, 0.08)] {
                let share = Simulation::new(between, within).share(runs, 1, covers);
                assert!(share > 0.935, "{runs:?} {between} {within}: {share}");
            }
        }
    }

    #[test]
    fn the_intervals_of_several_rows_hold_together() {
        let share = Simulation::new(0.05, 0.01).share([5, 5], 8, covers);
        assert!((0.935..0.985).contains(&share), "{share}");
    }

    #[test]
    fn a_slowdown_of_15_percent_stands_out() {
        for runs in [[1, 1], [3, 1], [5, 5]] {
            let share = Simulation::new(NOISE, 0.01).share(runs, 1, |found| found.high < 1.0);
            assert!(share > 0.93, "{runs:?}: {share}");
        }
    }

    #[test]
    fn an_interval_worked_out_by_hand() {
        let runs = |logs: [f64; 3]| logs.map(|log| Run::new(log.exp(), &[]));
        let found = ratio(&runs([0.9, 1.0, 1.1]), &runs([1.4, 1.5, 1.6]), 1, NOISE);
        // Student's 97.5% point for 4 degrees of freedom.
        let reach = 2.776_445 * (0.02f64 / 3.0).sqrt();
        assert!((found.low.ln() - (0.5 - reach)).abs() < 1e-6, "{found:?}");
        assert!((found.high.ln() - (0.5 + reach)).abs() < 1e-6, "{found:?}");
        let same = ratio(&runs([1.0; 3]), &runs([1.0; 3]), 2000, NOISE);
        assert_eq!([same.low, same.ratio, same.high], [1.0; 3]);
    }
}
