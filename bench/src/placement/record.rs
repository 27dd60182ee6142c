//! What `pipeline bench placement` measured. `docs/placement.md` describes the JSON.

use std::collections::BTreeMap;

use pipeline_operators::inference::Gpu;
use pipeline_operators::{Device, Precision, Stage};
use serde::Serialize;

use super::options::{FeaturesOn, Placement};
use crate::inference::outputs::{Agreement, is_exact};
use crate::inference::record::{Memory, Percentiles, Verdict, Workload};
use crate::record::Head;
use crate::statistics::{median, spread};

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub(super) head: Head,
    /// By host.
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
    pub(super) workload: Workload,
    pub(super) results: Vec<Outcome>,
    pub(super) recommendation: Option<String>,
}

/// One row of the table.
#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    pub(super) mode: String,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    pub(super) device: Device,
    pub(super) features_on: FeaturesOn,
    pub(super) dtype: Option<Precision>,
    pub(super) batch_size: Option<usize>,
    /// Over all workers.
    pub(super) replicas: Option<usize>,
    pub(super) streams: Option<usize>,
    #[serde(flatten)]
    pub(super) rates: Rates,
    #[serde(flatten)]
    pub(super) facts: Facts,
}

impl Outcome {
    pub(super) fn of(placement: &Placement) -> Self {
        let Placement { mode, device, features_on, batch_size, replicas, streams } = *placement;
        let (verdict, dtype, rates, facts) = Default::default();
        Self {
            mode: mode.to_string(),
            verdict,
            device,
            features_on,
            dtype,
            batch_size,
            replicas,
            streams,
            rates,
            facts,
        }
    }

    pub(super) fn is_exact(&self) -> bool {
        is_exact(self.device, self.dtype)
    }
}

/// What was observed. Counts are for one epoch.
#[derive(Debug, Default, Serialize)]
pub(super) struct Facts {
    /// Failed rows included.
    pub(super) rows: u64,
    pub(super) errors: u64,
    pub(super) audio_s: f64,
    pub(super) failures: Vec<String>,
    /// In each trial.
    pub(super) epochs: u64,
    pub(super) trials_s: Vec<f64>,
    pub(super) load_s: Option<f64>,
    pub(super) fill_s: Option<f64>,
    pub(super) latency_s: Option<Percentiles>,
    pub(super) first_chunk_s: Option<Percentiles>,
    #[serde(flatten)]
    pub(super) memory: Memory,
    /// The share of the time that the busiest model had no rows.
    pub(super) model_waiting: Option<f64>,
    /// The share of the decode threads' time that they worked.
    pub(super) decode_busy: Option<f64>,
    pub(super) limited_by: Option<String>,
    pub(super) agreement: Option<Agreement>,
    pub(super) stages: Vec<Stage>,
}

/// All null for a placement that did not run. Failed rows are not samples.
#[derive(Debug, Default, Serialize)]
pub(super) struct Rates {
    pub(super) samples_per_s: Option<f64>,
    pub(super) spread: Option<f64>,
    pub(super) audio_s_per_s: Option<f64>,
    /// For one pass over the rows.
    pub(super) samples_per_s_with_fill: Option<f64>,
}

impl Facts {
    pub(super) fn rates(&self) -> Rates {
        let Some(epoch_s) = median(&self.trials_s).map(|wall| wall / self.epochs as f64) else {
            return Rates::default();
        };
        let samples = (self.rows - self.errors) as f64;
        Rates {
            samples_per_s: Some(samples / epoch_s),
            spread: spread(&self.trials_s),
            audio_s_per_s: Some(self.audio_s / epoch_s),
            samples_per_s_with_fill: self.fill_s.map(|fill| samples / (fill + epoch_s)),
        }
    }
}
