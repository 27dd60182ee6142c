//! One pass over a list of requests: when each is due, and what became of it.

use std::time::Duration;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde::Serialize;

/// Times are from the trial's start.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Request {
    pub(crate) arrival_s: f64,
    pub(crate) first_chunk_s: Option<f64>,
    /// When all of its result had reached the consumer.
    pub(crate) last_chunk_s: f64,
    pub(crate) audio_s: f64,
    pub(crate) failed: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Trial {
    pub(crate) wall_s: f64,
    /// In the order of their arrival.
    pub(crate) requests: Vec<Request>,
}

impl Trial {
    pub(crate) fn of(requests: Vec<Request>) -> Self {
        Self { wall_s: requests.iter().map(|it| it.last_chunk_s).fold(0.0, f64::max), requests }
    }

    pub(crate) fn answered(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(|request| !request.failed)
    }
}

/// The times of `count` arrivals at `rate` a second. The first is at zero.
pub(crate) fn poisson_arrivals(count: usize, rate: f64, seed: u64) -> Vec<Duration> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let after_a_gap = |time: &f64| {
        let above_zero = ((random.next_u64() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        Some(time - above_zero.ln() / rate)
    };
    std::iter::successors(Some(0.0), after_a_gap).take(count).map(Duration::from_secs_f64).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exponential_and_depend_only_on_the_seed() {
        for (seed, rate) in (0..).zip([0.01, 1.0, 16.0, 5000.0]) {
            let times = poisson_arrivals(20_001, rate, seed);
            let gaps: Vec<f64> =
                times.windows(2).map(|it| (it[1] - it[0]).as_secs_f64() * rate).collect();
            assert!((gaps.iter().sum::<f64>() / 20_000.0 - 1.0).abs() < 0.03);
            for length in [0.1, 1.0, 3.0] {
                let longer = gaps.iter().filter(|&&gap| gap > length).count() as f64 / 20_000.0;
                assert!((longer - f64::exp(-length)).abs() < 0.012);
            }
            assert_eq!(times[..9], poisson_arrivals(9, rate, seed));
            assert_ne!(times[..9], poisson_arrivals(9, rate, seed + 1));
        }
    }
}
