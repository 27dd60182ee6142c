//! The parts that the records of all models' benchmarks have.

use std::collections::BTreeMap;
use std::path::Path;

use pipeline_operators::ModelSpec;
use pipeline_operators::inference::{ModelInfo, ModelUsage, Voices};
use pipeline_operators::secrets::{hide_option, hide_urls};
use serde::Serialize;

use super::trial::Trial;
use crate::record::Status;
use crate::statistics::quantile;

const QUOTED_FAILURES: usize = 10;

/// What a benchmark of models measured. It serialises as the `--json` output.
pub trait ModelRecord: Serialize {
    /// Whether something was measured and nothing went wrong. Running out of memory is a finding.
    fn succeeded(&self) -> bool;
    /// Why results have no figures, and which rows failed.
    fn problems(&self) -> String;
    /// The table, with its problems.
    fn render(&self) -> String;
}

#[derive(Debug, Serialize)]
pub(crate) struct Workload {
    /// Null for a benchmark's own prompts.
    pub(super) input: Option<String>,
    pub(super) models: Vec<String>,
    /// `real` or `random`.
    pub(super) weights: &'static str,
    pub(super) options: BTreeMap<String, String>,
    pub(crate) voice: Option<String>,
    seed: u64,
    #[serde(skip)]
    pub(super) is_one_text: bool,
}

impl Workload {
    pub(crate) fn new(
        input: Option<&Path>,
        models: &[ModelSpec],
        seed: u64,
        voices: &Voices,
    ) -> Self {
        Self {
            input: input.map(|path| path.display().to_string()),
            models: models.iter().map(|spec| spec.name.clone()).collect(),
            weights: if models[0].random_weights { "random" } else { "real" },
            options: (models[0].options.iter())
                .map(|(name, value)| (name.clone(), hide_option(name, value)))
                .collect(),
            voice: (!voices.is_empty()).then(|| voices.locations().join(", ")),
            seed,
            is_one_text: false,
        }
    }

    /// For a benchmark that has no input but one text.
    pub(crate) fn of_text(model: &ModelSpec, seed: u64, voices: &Voices) -> Self {
        Self { is_one_text: true, ..Self::new(None, std::slice::from_ref(model), seed, voices) }
    }

    /// Counts the default options that the model took among the options.
    pub(crate) fn add_offers(&mut self, spec: &ModelSpec, info: &ModelInfo) {
        for (name, value) in
            spec.default_options.iter().filter(|it| info.used_options.contains(it.0))
        {
            self.options.entry(name.clone()).or_insert(value.clone());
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

/// A result's status, and why that is not `ok`.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Verdict {
    pub(crate) status: Status,
    pub(crate) message: Option<String>,
}

impl Verdict {
    pub(crate) fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: Some(message.into()) }
    }

    /// Until something has worked, an error is not one result's: all would fail in that way.
    pub(crate) fn of_failure(error: anyhow::Error, has_started: bool) -> anyhow::Result<Self> {
        match Status::of_failure(&error) {
            Status::Error if !has_started => Err(error),
            status => Ok(Self::new(status, format!("{error:#}"))),
        }
    }

    pub(crate) fn if_all_failed(trials: &[Trial], failures: &[String]) -> Option<Self> {
        let first =
            failures.first().filter(|_| trials.iter().any(|it| it.answered().next().is_none()))?;
        Some(Self::new(Status::Error, format!("every request failed: {first}")))
    }

    pub(crate) fn is_ok(&self) -> bool {
        self.status == Status::Ok
    }
}

/// Keeps the first few different errors.
pub(crate) fn quote_failure(failures: &mut Vec<String>, error: &str) {
    let error = hide_urls(error);
    if failures.len() < QUOTED_FAILURES && !failures.contains(&error) {
        failures.push(error);
    }
}
