//! Which results can be told apart. Rates are compared as logarithms.
//!
//! A benchmark measures its results one after another, so whatever the machine does meanwhile
//! shifts all the trials of a result together. More trials don't average that *drift* away, and it
//! can't be read from one run. It is taken to grow with the scatter of the trials, and with the
//! share of the machine that other processes took.

use std::f64::consts::FRAC_PI_2;

use crate::statistics::{quantile, variance};

/// A gap must be this many standard deviations wide.
const DEVIATIONS: f64 = 3.0;
/// With steady trials on a quiet machine, this makes the least gap 18%.
const MIN_DRIFT: f64 = 0.04;
/// With this much, a result that is twice as fast still stands out.
const MAX_DRIFT: f64 = 0.12;
/// One trial shows no scatter. This makes the least gap 81%.
const LONE_TRIAL_DRIFT: f64 = 0.14;
/// On shared hosts, runs were measured to scatter up to about twice as widely as their trials.
const DRIFT_OVER_SCATTER: f64 = 2.0;
/// A neighbour that takes a share of the cores on average may take twice that, or none.
const DRIFT_OVER_LOAD: f64 = 0.5;

/// A rate, with what is known of its noise.
#[derive(Debug, Clone, Copy)]
pub struct Score {
    log_rate: f64,
    drift: f64,
    /// The variance of `log_rate`, as far as its own trials show it.
    error: f64,
    /// How far its slowest trial is below the median one.
    below: f64,
    /// How far its fastest trial is above the median one.
    above: f64,
}

impl Score {
    /// All rates are above zero. `other_load` is the share of the CPUs that other processes took.
    pub fn new(rate: f64, trial_rates: &[f64], other_load: Option<f64>) -> Self {
        let log_rate = rate.ln();
        let logs: Vec<f64> = trial_rates.iter().map(|rate| rate.ln()).collect();
        let Some(variance) = variance(&logs) else {
            return Self { log_rate, drift: LONE_TRIAL_DRIFT, error: 0.0, below: 0.0, above: 0.0 };
        };
        let from_load = DRIFT_OVER_LOAD * other_load.unwrap_or(0.0);
        let from_scatter = DRIFT_OVER_SCATTER * variance.sqrt();
        let drift = from_scatter.max(from_load).clamp(MIN_DRIFT, MAX_DRIFT);
        // A median varies π/2 times as much as a mean.
        let error = FRAC_PI_2 * variance / logs.len() as f64;
        let [least, middle, most] =
            [0.0, 0.5, 1.0].map(|at| quantile(&logs, at).unwrap_or_default());
        Self { log_rate, drift, error, below: middle - least, above: most - middle }
    }

    /// As [`Self::new`], where each trial was a run of its own, in turn with its rivals' runs. The
    /// trials' scatter then shows the drift, and more trials average it away.
    pub fn of_separate_runs(rate: f64, run_rates: &[f64], other_load: Option<f64>) -> Self {
        let logs: Vec<f64> = run_rates.iter().map(|rate| rate.ln()).collect();
        let Some(variance) = variance(&logs) else { return Self::new(rate, run_rates, other_load) };
        let from_load = (DRIFT_OVER_LOAD * other_load.unwrap_or(0.0)).clamp(MIN_DRIFT, MAX_DRIFT);
        let drift = variance.sqrt().max(from_load) / (logs.len() as f64).sqrt();
        Self { log_rate: rate.ln(), drift, error: 0.0, below: 0.0, above: 0.0 }
    }

    /// Whether it is faster than `other` by more than the noise.
    pub fn beats(&self, other: &Self) -> bool {
        // Both ran on one machine, so the drift that either shows is that of both.
        let drift = self.drift.max(other.drift);
        let margin = |error: f64| DEVIATIONS * (2.0 * drift.powi(2) + error).sqrt();
        let gap = self.log_rate - other.log_rate;
        // One stalled trial makes the error huge, but can't hide a gap that every trial shows.
        gap > margin(self.error + other.error) || gap - self.below - other.above > margin(0.0)
    }
}

/// The outcome of a benchmark, as indices of its results.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    /// The result with the highest rate. It is a winner only if nothing is tied with it.
    pub best: usize,
    /// The results that can't be told from the best, the best included, from the simplest on.
    pub tied: Vec<usize>,
    /// The result to choose, which is the simplest of those that are tied.
    pub advised: usize,
}

impl Verdict {
    /// `contenders` are indices with their scores, from the simplest on. `None` if there are none.
    pub fn of(contenders: &[(usize, Score)]) -> Option<Self> {
        let (best, top) = contenders.iter().min_by(|a, b| b.1.log_rate.total_cmp(&a.1.log_rate))?;
        let unbeaten = contenders.iter().filter(|(_, score)| !top.beats(score));
        let tied: Vec<usize> = unbeaten.map(|(index, _)| *index).collect();
        Some(Self { best: *best, advised: *tied.first()?, tied })
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};
    use statrs::distribution::{ContinuousCDF, Normal};

    use super::*;
    use crate::statistics::median;

    const RUNS: usize = 2000;

    /// A machine on which results and their trials vary by these standard deviations.
    #[derive(Debug, Clone, Copy)]
    struct Host {
        drift: f64,
        scatter: f64,
        other_load: f64,
    }

    const QUIET: Host = Host { drift: 0.01, scatter: 0.005, other_load: 0.0 };
    /// Its trials give no sign of its drift.
    const DECEPTIVE: Host = Host { drift: 0.04, scatter: 0.002, other_load: 0.0 };
    const SHARED: Host = Host { drift: 0.06, scatter: 0.04, other_load: 0.05 };
    const BUSY: Host = Host { drift: 0.12, scatter: 0.03, other_load: 0.4 };
    const JITTERY: Host = Host { drift: 0.05, scatter: 0.15, other_load: 0.0 };

    /// The share of runs whose verdict passes `check`, for modes with these true rates.
    fn share(host: Host, trials: usize, rates: &[f64], check: fn(&Verdict) -> bool) -> f64 {
        let mut random = ChaCha8Rng::seed_from_u64(20);
        let mut factor = |deviation: f64| {
            let uniform = (f64::from(random.next_u32()) + 0.5) / 2f64.powi(32);
            (deviation * Normal::standard().inverse_cdf(uniform)).exp()
        };
        let mut score = |rate: &f64| {
            let drifted = rate * factor(host.drift);
            let trial_rates: Vec<f64> =
                (0..trials).map(|_| drifted * factor(host.scatter)).collect();
            Score::new(median(&trial_rates).unwrap(), &trial_rates, Some(host.other_load))
        };
        let mut passes = || {
            let contenders = Vec::from_iter(rates.iter().map(&mut score).enumerate());
            check(&Verdict::of(&contenders).unwrap())
        };
        (0..RUNS).filter(|_| passes()).count() as f64 / RUNS as f64
    }

    #[test]
    fn identical_modes_next_to_never_have_a_winner() {
        for host in [QUIET, DECEPTIVE, SHARED, BUSY, JITTERY] {
            for trials in [1, 3, 10] {
                let wins = share(host, trials, &[100.0; 3], |verdict| verdict.tied.len() == 1);
                assert!(wins < 0.005, "{host:?}, {trials} trials: {wins}");
            }
        }
    }

    #[test]
    fn a_mode_that_is_twice_as_fast_wins() {
        for (host, trials) in [(QUIET, 1), (QUIET, 3), (DECEPTIVE, 3), (SHARED, 3), (SHARED, 10)] {
            let wins = share(host, trials, &[100.0, 200.0, 100.0], |verdict| verdict.tied == [1]);
            assert!(wins > 0.97, "{host:?}, {trials} trials: {wins}");
        }
    }

    #[test]
    fn a_modest_gap_takes_several_trials() {
        let wins =
            |trials| share(QUIET, trials, &[100.0, 130.0], |verdict| verdict.tied.len() == 1);
        assert_eq!((wins(1), wins(3)), (0.0, 1.0));
    }

    #[test]
    fn a_stalled_trial_does_not_hide_a_gap_that_every_trial_shows() {
        let slow = Score::new(100.0, &[100.0, 5.0, 101.0], None);
        assert!(Score::new(200.0, &[199.0, 200.0, 201.0], None).beats(&slow));
        assert!(!Score::new(200.0, &[90.0, 200.0, 201.0], None).beats(&slow));
    }

    #[test]
    fn the_simplest_of_a_tie_is_advised() {
        let score = |rate| Score::new(rate, &[rate; 3], Some(1.0));
        let contenders = Vec::from_iter([50.0, 98.0, 100.0].map(score).into_iter().enumerate());
        assert_eq!(
            Verdict::of(&contenders),
            Some(Verdict { best: 2, tied: vec![1, 2], advised: 1 })
        );
        assert_eq!(Verdict::of(&[]), None);
    }
}
