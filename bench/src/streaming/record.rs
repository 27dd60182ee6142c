//! What `pipeline bench streaming` measured. `docs/streaming.md` describes the JSON.

use std::collections::BTreeMap;

use pipeline_operators::Device;
use pipeline_operators::inference::Gpu;
use serde::Serialize;

use super::options::Mode;

use crate::inference::record::{Percentiles, Verdict, Workload};
use crate::inference::trial::{Facts, Request, Throughput, Trial};
use crate::record::Head;

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub(super) head: Head,
    /// By host.
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
    pub(super) workload: Broadcast,
    pub(super) results: Vec<Outcome>,
    /// For each mode that was measured.
    pub(super) largest_live_batch: BTreeMap<Mode, Option<usize>>,
    pub(super) recommendation: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Broadcast {
    #[serde(flatten)]
    pub(super) model: Workload,
    pub(super) text: String,
    pub(super) trials: usize,
    pub(super) workers: usize,
}

/// One row of the table.
#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    pub(super) mode: Mode,
    /// On each worker, if there are any.
    pub(super) batch_size: usize,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    pub(super) device: Device,
    #[serde(flatten)]
    pub(super) rates: Rates,
    #[serde(flatten)]
    pub(super) facts: Facts,
}

/// Derived from the streams that did not fail.
#[derive(Debug, Default, Serialize)]
pub(super) struct Rates {
    #[serde(flatten)]
    pub(super) throughput: Throughput,
    pub(super) first_audio_s: Option<Range>,
    /// This and the rest are null if no stream had a second chunk.
    pub(super) gap_s: Option<Percentiles>,
    /// The most in any trial.
    pub(super) dry_streams: Option<usize>,
    pub(super) longest_stall_s: Option<f64>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct Range {
    pub(super) min: f64,
    pub(super) mean: f64,
    pub(super) max: f64,
}

impl Range {
    fn of(values: &[f64]) -> Option<Self> {
        let (all, count) = (|| values.iter().copied(), values.len() as f64);
        Some(Self {
            min: all().reduce(f64::min)?,
            mean: all().sum::<f64>() / count,
            max: all().reduce(f64::max)?,
        })
    }
}

impl Rates {
    pub(super) fn of(trials: &[Trial]) -> Self {
        let streams = || trials.iter().flat_map(Trial::answered);
        let gap_s = Percentiles::of(&streams().flat_map(Request::gaps_s).collect::<Vec<_>>());
        let dry = |trial: &Trial| trial.answered().filter(|it| it.stalled_s() > 0.0).count();
        Self {
            throughput: Throughput::of(trials),
            first_audio_s: Range::of(
                &streams().filter_map(|it| it.first_chunk_s).collect::<Vec<_>>(),
            ),
            gap_s,
            dry_streams: gap_s.and(trials.iter().map(dry).max()),
            longest_stall_s: gap_s.and(streams().map(Request::stalled_s).reduce(f64::max)),
        }
    }
}

/// The largest in which no stream ran dry or failed.
pub(super) fn largest_live_batch(results: &[Outcome]) -> BTreeMap<Mode, Option<usize>> {
    let mut largest = BTreeMap::new();
    for Outcome { mode, batch_size, rates, .. } in results.iter().filter(|it| it.verdict.is_ok()) {
        let is_live = rates.dry_streams == Some(0) && rates.throughput.errors == 0;
        let so_far: &mut Option<usize> = largest.entry(*mode).or_default();
        *so_far = is_live.then_some(*batch_size).max(*so_far);
    }
    largest
}
