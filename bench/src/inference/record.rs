//! The parts that the records of all models' benchmarks have.

use std::collections::BTreeMap;
use std::path::Path;

use pipeline_operators::ModelSpec;
use pipeline_operators::inference::{ModelUsage, Voice};
use serde::Serialize;

use crate::statistics::quantile;

const QUOTED_FAILURES: usize = 10;

#[derive(Debug, Serialize)]
pub(crate) struct Workload {
    /// Null for a benchmark's own prompts.
    pub(super) input: Option<String>,
    pub(super) models: Vec<String>,
    /// `real` or `random`.
    pub(super) weights: &'static str,
    pub(super) options: BTreeMap<String, String>,
    pub(super) voice: Option<String>,
    seed: u64,
}

impl Workload {
    pub(crate) fn new(
        input: Option<&Path>,
        models: &[ModelSpec],
        seed: u64,
        voice: Option<Voice>,
    ) -> Self {
        Self {
            input: input.map(|path| path.display().to_string()),
            models: models.iter().map(|spec| spec.name.clone()).collect(),
            weights: if models[0].random_weights { "random" } else { "real" },
            options: models[0].options.clone(),
            voice: voice.map(|voice| voice.location),
            seed,
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Memory {
    /// Resident, summed over the engine's processes and the models'.
    pub(crate) peak_memory_bytes: Option<u64>,
    /// The allocators' peaks, summed.
    pub(crate) peak_gpu_memory_bytes: Option<u64>,
    /// All that the driver shows in use.
    pub(crate) gpu_driver_memory_bytes: Option<u64>,
}

impl Memory {
    /// `engines` has the peak of each of the engine's processes.
    pub(crate) fn of(engines: impl Iterator<Item = Option<u64>>, models: &[ModelUsage]) -> Self {
        Self {
            peak_memory_bytes: engines.chain(models.iter().map(|it| it.peak_memory_bytes)).sum(),
            peak_gpu_memory_bytes: models
                .iter()
                .filter_map(|it| it.peak_gpu_bytes)
                .reduce(|a, b| a + b),
            gpu_driver_memory_bytes: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Percentiles {
    pub(crate) mean: f64,
    pub(crate) p50: f64,
    pub(crate) p90: f64,
    pub(crate) p99: f64,
}

impl Percentiles {
    pub(crate) fn of(values: &[f64]) -> Option<Self> {
        let (mean, at) =
            (values.iter().sum::<f64>() / values.len() as f64, |it| quantile(values, it));
        Some(Self { mean, p50: at(0.5)?, p90: at(0.9)?, p99: at(0.99)? })
    }
}

/// Keeps the first few different errors.
pub(crate) fn quote_failure(failures: &mut Vec<String>, error: &str) {
    if failures.len() < QUOTED_FAILURES && !failures.iter().any(|known| known == error) {
        failures.push(error.into());
    }
}
