//! The keys of a job file that change how fast it runs, and not what it computes.

use anyhow::Result;
use pipeline_operators::{Job, Workers};
use pipeline_settings::{ClusterFlags, FeaturesOn};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The keys that tuning may set.
pub const KEYS: [&str; 6] =
    ["threads", "workers", "batch-size", "replicas", "streams", "features-on"];

/// Values for some of [`KEYS`]. What is `None` stays as the job has it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    pub(super) threads: Option<usize>,
    pub(super) workers: Option<usize>,
    pub(super) batch_size: Option<usize>,
    pub(super) replicas: Option<usize>,
    pub(super) streams: Option<usize>,
    pub(super) features_on: Option<FeaturesOn>,
}

impl Overrides {
    /// With `other`'s values where it has none.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            threads: self.threads.or(other.threads),
            workers: self.workers.or(other.workers),
            batch_size: self.batch_size.or(other.batch_size),
            replicas: self.replicas.or(other.replicas),
            streams: self.streams.or(other.streams),
            features_on: self.features_on.or(other.features_on),
        }
    }

    /// Each of [`KEYS`] that it sets, with a number or a word.
    pub fn settings(&self) -> Vec<(&'static str, Value)> {
        let counts = [self.threads, self.workers, self.batch_size, self.replicas, self.streams];
        let values = counts.into_iter().map(|count| json!(count)).chain([json!(self.features_on)]);
        KEYS.into_iter().zip(values).filter(|(_, value)| !value.is_null()).collect()
    }

    /// As `pipeline run` takes them.
    pub fn flags(&self) -> Vec<String> {
        let flag = |(key, value): (&str, Value)| format!("--{key}={value}").replace('"', "");
        self.settings().into_iter().map(flag).collect()
    }

    pub(super) fn describe(&self) -> String {
        let flags = self.flags().join(" ").replace('=', " ");
        if flags.is_empty() { "the job as it is".into() } else { flags }
    }

    /// Changes a job's placement.
    pub fn apply(&self, job: &mut Job) -> Result<()> {
        if let Some((threads, workers)) = local_processes(&job.workers)
            && self.threads.or(self.workers).is_some()
        {
            let threads = self.threads.unwrap_or(threads);
            let count = self.workers.unwrap_or(workers);
            job.workers = ClusterFlags::default().or_local(count, Some(threads))?;
        }
        if job.models.is_empty() {
            job.batch_size = self.batch_size.unwrap_or(job.batch_size);
        }
        for spec in &mut job.models {
            spec.batch_size = self.batch_size.or(spec.batch_size);
            spec.replicas = self.replicas.or(spec.replicas);
            spec.streams = self.streams.or(spec.streams);
            let on_device = self.features_on.map(|place| place == FeaturesOn::Gpu);
            spec.features_on_device = on_device.unwrap_or(spec.features_on_device);
        }
        Ok(())
    }
}

/// The threads in all, and the number of workers. It is `None` for a cluster.
pub(super) fn local_processes(workers: &Workers) -> Option<(usize, usize)> {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    match workers {
        Workers::Threads(threads) => Some((threads.unwrap_or_else(cores), 0)),
        Workers::Processes { count, threads_each, .. } => Some((count * threads_each, *count)),
        _ => None,
    }
}
