//! Summaries of repeated timings, and when to stop repeating.

use serde::{Deserialize, Serialize};

const MIN_TRIALS: usize = 3;
const MAX_TRIALS: usize = 500;
/// A shorter stretch can look steady and still sit inside one hiccup of the machine.
const MIN_SECONDS: f64 = 0.5;
const MAX_SECONDS: f64 = 2.5;
const STEADY_ERROR: f64 = 0.01;

/// The value, if it could be a measurement: it is above zero, and no sum, ratio or logarithm of
/// such values overflows.
pub fn plausible(value: f64) -> Option<f64> {
    (1e-12..=1e15).contains(&value).then_some(value)
}

/// The value `fraction` of the way through the sorted values; `None` if there are none.
pub fn quantile(values: &[f64], fraction: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = fraction * sorted.len().checked_sub(1)? as f64;
    let low = sorted[position.floor() as usize];
    let high = sorted[position.ceil() as usize];
    Some(low + (high - low) * position.fract())
}

/// The middle value; `None` if there are none.
pub fn median(values: &[f64]) -> Option<f64> {
    quantile(values, 0.5)
}

/// The arithmetic mean; `None` if there are no values.
pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The sample variance; `None` if there are fewer than two values.
pub fn variance(values: &[f64]) -> Option<f64> {
    let centre = mean(values).filter(|_| values.len() > 1)?;
    let squares: f64 = values.iter().map(|value| (value - centre).powi(2)).sum();
    Some(squares / (values.len() - 1) as f64)
}

/// Half the range from the 10th to the 90th percentile, as a share of the median.
pub fn spread(values: &[f64]) -> Option<f64> {
    let range = quantile(values, 0.9)? - quantile(values, 0.1)?;
    Some(range / 2.0 / median(values)?).filter(|_| values.len() > 1)
}

/// Whether the median of these timings is known well enough, or has had all the time it gets.
pub fn is_enough(seconds: &[f64]) -> bool {
    let trials = seconds.len();
    let total: f64 = seconds.iter().sum();
    // For normal noise, the spread is 1.28 σ, and a median's standard error is 1.25 σ/√n.
    let is_steady =
        || spread(seconds).is_some_and(|spread| spread / (trials as f64).sqrt() < STEADY_ERROR);
    trials >= MIN_TRIALS
        && (trials >= MAX_TRIALS || total >= MAX_SECONDS || total >= MIN_SECONDS && is_steady())
}

/// A distribution of waits, in brief.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Percentiles {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

impl Percentiles {
    /// Returns `None` if there are no values.
    pub fn of(values: &[f64]) -> Option<Self> {
        let at = |fraction| quantile(values, fraction);
        Some(Self { mean: mean(values)?, p50: at(0.5)?, p90: at(0.9)?, p99: at(0.99)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_an_outlier_and_the_spread_is_relative() {
        assert_eq!(median(&[3.0, 100.0, 1.0, 2.0]), Some(2.5));
        assert_eq!(median(&[]), None);
        assert_eq!(spread(&[7.0]), None);
        let ramp: Vec<f64> = (95..=105).map(f64::from).collect();
        assert!((spread(&ramp).unwrap() - 0.04).abs() < 1e-12);
    }

    #[test]
    fn noisy_runs_repeat_for_longer_than_steady_ones() {
        let trials_taken = |pattern: &[f64]| {
            let seconds: Vec<f64> = pattern.iter().copied().cycle().take(1000).collect();
            (1..1000).find(|&trials| is_enough(&seconds[..trials])).unwrap()
        };
        assert_eq!(trials_taken(&[60.0]), 3);
        assert_eq!(trials_taken(&[0.0625]), 8);
        assert_eq!(trials_taken(&[0.03125, 0.09375]), 40);
        assert_eq!(trials_taken(&[1e-5]), 500);
    }
}
