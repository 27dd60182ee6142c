//! Summaries of repeated timings, and when to stop repeating.

pub(crate) use pipeline_report::quantile;

const MIN_TRIALS: usize = 3;
const MAX_TRIALS: usize = 500;
/// A shorter stretch can look steady and still sit inside one hiccup of the machine.
const MIN_SECONDS: f64 = 0.5;
const MAX_SECONDS: f64 = 2.5;
const STEADY_ERROR: f64 = 0.01;

pub(crate) fn median(values: &[f64]) -> Option<f64> {
    quantile(values, 0.5)
}

/// Half the range from the 10th to the 90th percentile, as a share of the median.
pub(crate) fn spread(values: &[f64]) -> Option<f64> {
    let range = quantile(values, 0.9)? - quantile(values, 0.1)?;
    Some(range / 2.0 / median(values)?).filter(|_| values.len() > 1)
}

/// Whether the median of these timings is known well enough, or has had all the time it gets.
pub(crate) fn is_enough(seconds: &[f64]) -> bool {
    let (trials, total) = (seconds.len(), seconds.iter().sum::<f64>());
    // For normal noise, the spread is 1.28 σ, and a median's standard error is 1.25 σ/√n.
    let is_steady =
        || spread(seconds).is_some_and(|spread| spread / (trials as f64).sqrt() < STEADY_ERROR);
    trials >= MIN_TRIALS
        && (trials >= MAX_TRIALS || total >= MAX_SECONDS || total >= MIN_SECONDS && is_steady())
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
