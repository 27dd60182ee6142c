//! What a benchmark measured. `docs/benchmark.md` describes the JSON.
//!
//! A record holds raw facts. [`Rates`] are derived from them, and written beside them for scripts.

use std::time::SystemTime;

pub(crate) use pipeline_operators::machine::Machine;
use pipeline_operators::{Error, Features, Stage};
use serde::{Deserialize, Serialize};

use crate::agreement::Agreement;
use crate::statistics::{median, spread};

/// Fields may be added within a version, but none is removed or changes its meaning.
const SCHEMA: u32 = 1;

/// One run of a benchmark. It serialises as the `--json` output.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub(crate) head: Head,
    pub(crate) workload: Workload,
    pub(crate) results: Vec<Outcome>,
    /// Null if fewer than two rows of the table agreed.
    pub(crate) agreement: Option<Agreement>,
    pub(crate) recommendation: Option<String>,
}

/// How every benchmark's record starts.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    schema: u32,
    benchmark: String,
    version: String,
    command: Vec<String>,
    started_unix_s: u64,
    pub(crate) machine: Machine,
}

impl Head {
    pub(crate) fn new(benchmark: &str) -> Self {
        Self {
            schema: SCHEMA,
            benchmark: benchmark.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            command: pipeline_operators::launch::recorded_arguments(),
            started_unix_s: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
            machine: Machine::this(),
        }
    }
}

impl Record {
    pub(crate) fn new(benchmark: &str, workload: Workload) -> Self {
        Self {
            head: Head::new(benchmark),
            workload,
            results: Vec::new(),
            agreement: None,
            recommendation: None,
        }
    }

    /// Whether something was measured and nothing went wrong. Running out of memory is a finding.
    pub fn succeeded(&self) -> bool {
        Status::all_went_well(self.results.iter().map(|outcome| outcome.status))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Workload {
    /// Null for generated clips.
    pub(crate) input: Option<String>,
    pub(crate) rows: u64,
    pub(crate) features: Features,
    /// In each trial.
    pub(crate) epochs: u64,
    pub(crate) shuffle: bool,
    pub(crate) seed: u64,
    pub(crate) cold: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    #[default]
    Ok,
    Oom,
    Error,
    Skipped,
}

impl Status {
    pub(crate) fn of_failure(error: &anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(Error::OutOfMemory(_)) => Self::Oom,
            _ => Self::Error,
        }
    }

    pub(crate) fn all_went_well(mut all: impl Iterator<Item = Self> + Clone) -> bool {
        all.clone().any(|status| status == Self::Ok) && all.all(|status| status != Self::Error)
    }
}

/// One row of the table.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) mode: String,
    pub(crate) status: Status,
    /// Why the status is not `ok`.
    pub(crate) message: Option<String>,
    pub(crate) threads: usize,
    pub(crate) batch_size: usize,
    #[serde(flatten)]
    pub(crate) rates: Rates,
    #[serde(flatten)]
    pub(crate) facts: Facts,
}

/// What was observed in one placement. Counts are for one epoch.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// Failed rows included.
    pub(crate) rows: u64,
    pub(crate) errors: u64,
    pub(crate) audio_s: f64,
    pub(crate) frames: u64,
    pub(crate) feature_mean: Option<f64>,
    pub(crate) first_batch_s: Option<f64>,
    pub(crate) cache_bytes: Option<u64>,
    /// The size of the features, where they were replayed from disk.
    pub(crate) disk_bytes: Option<u64>,
    /// The first failed rows' messages.
    pub(crate) failures: Vec<String>,
    pub(crate) processes: Vec<Process>,
    /// Where each node ran, in the fill and the first epoch.
    pub(crate) stages: Vec<Stage>,
    /// Summed over all trials.
    pub(crate) stage_cpu_s: Option<StageSeconds>,
    pub(crate) fills_s: Vec<f64>,
    pub(crate) trials: Vec<Trial>,
    /// With `--explain`.
    pub(crate) plan: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Process {
    /// `host/pid`. The first process is the client.
    pub(crate) name: String,
    pub(crate) threads: usize,
    pub(crate) peak_memory_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) wall_s: f64,
    /// Over all processes.
    pub(crate) cpu_s: f64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct StageSeconds {
    pub(crate) read: f64,
    pub(crate) decode: f64,
    pub(crate) resample: f64,
    pub(crate) features: f64,
    pub(crate) batch: f64,
    /// The consumer, reading every value.
    pub(crate) consume: f64,
    /// The rest of the CPU time: transfer, on a cluster, and scheduling.
    pub(crate) transfer: f64,
    /// Not CPU time, and no part of the total: how long reads took by the clock.
    pub(crate) read_wall: f64,
}

/// All null for a placement that did not run. Failed rows are not samples.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub(crate) samples_per_s: Option<f64>,
    pub(crate) spread: Option<f64>,
    pub(crate) audio_s_per_s: Option<f64>,
    pub(crate) fill_s: Option<f64>,
    pub(crate) samples_per_s_with_fill: Option<f64>,
    pub(crate) cpu_s_per_sample: Option<f64>,
    pub(crate) peak_memory_bytes: Option<u64>,
}

impl Facts {
    pub(crate) fn samples(&self) -> f64 {
        (self.rows - self.errors) as f64
    }

    pub(crate) fn rates(&self, epochs: u64) -> Rates {
        let walls: Vec<f64> = self.trials.iter().map(|trial| trial.wall_s).collect();
        let Some(wall) = median(&walls) else { return Rates::default() };
        let (samples, fill_s) = (self.samples() * epochs as f64, median(&self.fills_s));
        let cpu: f64 = self.trials.iter().map(|trial| trial.cpu_s).sum();
        Rates {
            samples_per_s: Some(samples / wall),
            spread: spread(&walls),
            audio_s_per_s: Some(self.audio_s * epochs as f64 / wall),
            fill_s,
            samples_per_s_with_fill: fill_s.map(|fill| samples / (fill + wall)),
            cpu_s_per_sample: Some(cpu / walls.len() as f64 / samples),
            peak_memory_bytes: self.processes.iter().map(|process| process.peak_memory_bytes).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_leave_out_failed_rows_and_charge_eager_one_fill() {
        let process =
            |bytes| Process { name: String::new(), threads: 1, peak_memory_bytes: Some(bytes) };
        let facts = Facts {
            rows: 110,
            errors: 10,
            audio_s: 700.0,
            fills_s: vec![9.0, 4.0, 3.0],
            trials: [1.0, 2.0, 6.0].map(|wall_s| Trial { wall_s, cpu_s: 3.0 }).into(),
            processes: vec![process(10), process(5)],
            ..Facts::default()
        };
        let rates = facts.rates(3);
        assert_eq!(rates.samples_per_s, Some(150.0));
        assert_eq!(rates.audio_s_per_s, Some(1050.0));
        assert_eq!(rates.samples_per_s_with_fill, Some(50.0));
        assert_eq!(rates.cpu_s_per_sample, Some(0.01));
        assert_eq!(rates.peak_memory_bytes, Some(15));
    }
}
