//! What `pipeline bench concurrency` measured. `docs/concurrency.md` describes the JSON.

use std::collections::BTreeMap;

use pipeline_operators::Device;
use pipeline_operators::inference::Gpu;
use serde::Serialize;

use super::options::Strategy;

use crate::inference::record::{Percentiles, Verdict, Workload};
use crate::inference::text::NOISE;
use crate::inference::trial::{Facts, Request, Throughput, Trial};
use crate::record::Head;

/// With fewer requests than this, none need lie beyond the percentile.
const REQUESTS_FOR: [(&str, u64); 3] = [("p50", 2), ("p90", 10), ("p99", 100)];

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub(super) head: Head,
    /// By host.
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
    pub(super) workload: Traffic,
    pub(super) results: Vec<Outcome>,
    /// The index of the best result.
    pub(super) best: Option<usize>,
    pub(super) recommendation: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Traffic {
    #[serde(flatten)]
    pub(super) model: Workload,
    pub(super) requests: usize,
    /// Null is one burst.
    pub(super) rate: Option<f64>,
    /// Null for a burst, where it has no effect.
    pub(super) max_wait_s: Option<f64>,
    pub(super) max_p99_s: Option<f64>,
}

/// One row of the table.
#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    #[serde(flatten)]
    pub(super) strategy: Strategy,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    pub(super) device: Device,
    #[serde(flatten)]
    pub(super) rates: Rates,
    #[serde(flatten)]
    pub(super) facts: Facts,
}

/// Derived from the trials. Failed requests are not samples, and have no latency.
#[derive(Debug, Default, Serialize)]
pub(super) struct Rates {
    #[serde(flatten)]
    pub(super) throughput: Throughput,
    pub(super) latency_s: Option<Percentiles>,
    pub(super) first_chunk_s: Option<Percentiles>,
    /// The percentiles that a trial has too few requests for.
    pub(super) too_few_for: Vec<&'static str>,
    pub(super) speed_up: Option<f64>,
}

impl Rates {
    pub(super) fn of(trials: &[Trial]) -> Self {
        let waits = |until: fn(&Request) -> Option<f64>| {
            let all = trials.iter().flat_map(Trial::answered);
            Percentiles::of(
                &all.filter_map(|it| Some(until(it)? - it.arrival_s)).collect::<Vec<_>>(),
            )
        };
        let throughput = Throughput::of(trials);
        let is_short =
            |it: &&(_, u64)| !trials.is_empty() && throughput.rows - throughput.errors < it.1;
        Self {
            latency_s: waits(|request| Some(request.last_chunk_s)),
            first_chunk_s: waits(|request| request.first_chunk_s),
            too_few_for: REQUESTS_FOR.iter().filter(is_short).map(|it| it.0).collect(),
            speed_up: None,
            throughput,
        }
    }
}

impl Outcome {
    /// Its requests a second and its p99, if they count.
    pub(super) fn score(&self) -> Option<(f64, f64)> {
        let score = (self.rates.throughput.samples_per_s?, self.rates.latency_s?.p99);
        self.verdict.is_ok().then_some(score)
    }
}

pub(super) fn add_speed_ups(results: &mut [Outcome]) {
    let serial = results.iter().filter(|it| it.strategy.width() == 1).find_map(Outcome::score);
    for outcome in results {
        outcome.rates.speed_up = outcome.score().zip(serial).map(|(own, serial)| own.0 / serial.0);
    }
}

/// The fastest row within the bound. Under a set rate, all that keep up are as fast as each other,
/// and the lowest p99 decides.
pub(super) fn best(results: &[Outcome], traffic: &Traffic) -> Option<usize> {
    let scores = results.iter().enumerate().filter_map(|(index, it)| Some((index, it.score()?)));
    let allowed = scores.filter(|(_, (_, p99))| traffic.max_p99_s.is_none_or(|most| *p99 <= most));
    let fastest = allowed.clone().map(|(_, (rate, _))| rate).reduce(f64::max)?;
    let least = fastest * if traffic.rate.is_some() { 1.0 - NOISE } else { 1.0 };
    let tied = allowed.filter(|(_, (rate, _))| *rate >= least);
    tied.min_by(|(_, a), (_, b)| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_leave_out_failed_requests_and_latency_runs_from_arrival() {
        let trial = |end: f64| {
            let request = |arrival_s, last_chunk_s, failed| Request {
                arrival_s,
                first_chunk_s: Some(arrival_s + 0.25),
                last_chunk_s,
                audio_s: 10.0,
                failed,
                chunks: Vec::new(),
            };
            Trial::of(vec![
                request(0.0, 1.0, false),
                request(0.5, 0.5, true),
                request(1.0, end, false),
            ])
        };
        let rates = Rates::of(&[trial(2.0), trial(9.0), trial(4.0)]);
        let flow = &rates.throughput;
        assert_eq!((flow.rows, flow.errors, flow.wall_s), (3, 1, Some(4.0)));
        assert_eq!((flow.samples_per_s, flow.audio_s_per_s), (Some(0.5), Some(5.0)));
        assert_eq!(rates.latency_s.map(|it| (it.mean, it.p50)), Some((2.5, 1.0)));
        assert_eq!(rates.first_chunk_s.map(|it| it.p99), Some(0.25));
        assert_eq!(rates.too_few_for, ["p90", "p99"]);
    }
}
