//! One pass over a list of requests: when each is due, and what became of it.

use std::time::Duration;

use pipeline_operators::Precision;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde::Serialize;

use super::outputs::Agreement;
use super::record::Memory;
use crate::statistics::{median, spread};

/// Times are from the trial's start.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Request {
    pub(crate) arrival_s: f64,
    pub(crate) first_chunk_s: Option<f64>,
    /// When all of its result had reached the consumer.
    pub(crate) last_chunk_s: f64,
    pub(crate) audio_s: f64,
    pub(crate) failed: bool,
    /// When each chunk of audio came, and its seconds. Only a listener knows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) chunks: Vec<(f64, f64)>,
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

/// What was observed of one row of a table.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Facts {
    pub(crate) dtype: Option<Precision>,
    pub(crate) load_s: Option<f64>,
    pub(crate) warm_up_s: Option<f64>,
    #[serde(flatten)]
    pub(crate) memory: Memory,
    pub(crate) failures: Vec<String>,
    pub(crate) agreement: Option<Agreement>,
    pub(crate) trials: Vec<Trial>,
}

/// Medians of some trials. Failed requests are not samples.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Throughput {
    /// The requests in a trial, failed ones included.
    pub(crate) rows: u64,
    /// The most in any trial.
    pub(crate) errors: u64,
    pub(crate) wall_s: Option<f64>,
    pub(crate) audio_s: Option<f64>,
    pub(crate) samples_per_s: Option<f64>,
    pub(crate) spread: Option<f64>,
    pub(crate) audio_s_per_s: Option<f64>,
}

impl Throughput {
    pub(crate) fn of(trials: &[Trial]) -> Self {
        let each = |figure: &dyn Fn(&Trial) -> f64| trials.iter().map(figure).collect::<Vec<_>>();
        let audio_s = |trial: &Trial| trial.answered().map(|it| it.audio_s).sum::<f64>();
        let rows = trials.first().map_or(0, |trial| trial.requests.len() as u64);
        let answered = trials.iter().map(|trial| trial.answered().count() as u64).min();
        let walls = each(&|trial| trial.wall_s);
        Self {
            rows,
            errors: rows - answered.unwrap_or(0),
            wall_s: median(&walls),
            audio_s: median(&each(&audio_s)),
            samples_per_s: median(&each(&|trial| trial.answered().count() as f64 / trial.wall_s)),
            spread: spread(&walls),
            audio_s_per_s: median(&each(&|trial| audio_s(trial) / trial.wall_s)),
        }
    }
}

/// The times of `count` arrivals at `rate` a second. The first is at zero.
///
/// They are scaled to come at just that rate, which a few free draws would miss by far.
pub(crate) fn poisson_arrivals(count: usize, rate: f64, seed: u64) -> Vec<Duration> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let after_a_gap = |time: &f64| {
        let above_zero = ((random.next_u64() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        Some(time - above_zero.ln())
    };
    let times: Vec<f64> = std::iter::successors(Some(0.0), after_a_gap).take(count + 1).collect();
    let scale = count as f64 / rate / times[count].max(f64::MIN_POSITIVE);
    times[..count].iter().map(|time| Duration::from_secs_f64(time * scale)).collect()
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
            assert_eq!(times, poisson_arrivals(20_001, rate, seed));
            let few = poisson_arrivals(32, rate, seed);
            assert!((26.0..32.0).contains(&(few[31].as_secs_f64() * rate)));
            assert_ne!(few, poisson_arrivals(32, rate, seed + 1));
        }
    }
}
