//! What `pipeline bench throughput` measured. `docs/throughput.md` describes the JSON.

use std::collections::BTreeMap;

use pipeline_operators::inference::Gpu;
use serde::Serialize;

use super::results::Line;
use crate::inference::record::{Memory, Verdict, Workload};
use crate::record::Head;

/// One run of the benchmark. It serialises as the `--json` output.
#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub(super) head: Head,
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
    pub(super) workload: Workload,
    pub(super) results: [Outcome; 1],
    /// As the flag has it, which the console shows even beside a manifest.
    #[serde(skip)]
    pub(super) dataset: &'static str,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Outcome {
    /// `serial` or `batched`.
    pub(super) mode: &'static str,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    pub(super) rows: u64,
    pub(super) errors: u64,
    pub(super) samples_per_s: Option<f64>,
    pub(super) batches: usize,
    pub(super) load_s: Option<f64>,
    pub(super) warm_up_s: Option<f64>,
    /// The shapes and sizes of batch that the warm-up had no time for.
    pub(super) cold_batches: Option<usize>,
    #[serde(flatten)]
    pub(super) memory: Memory,
    pub(super) failures: Vec<String>,
    /// The line for `--output-file`, if the requests were run.
    pub(super) report: Option<Line>,
}
