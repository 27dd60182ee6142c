//! One device, here or on each worker, on which a benchmark loads a model afresh for each row of its table.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use pipeline_operators::inference::{self, Gpu, Inference, MemoryEstimate, ModelInfo, Site};
use pipeline_operators::{Channel, Cluster, Device, ModelSpec};

use super::budget::{Budget, announce_cpu_time, cpu_times_s};
use super::record::{Memory, Verdict};
use crate::progress::{Progress, say};
use crate::record::Status;
use crate::units::printable;

pub(crate) struct Stand {
    pub(crate) budget: Budget,
    client: Site,
    site: Site,
    cluster: Option<Cluster>,
    /// The workers that share the first one's host.
    neighbours: usize,
    cores: usize,
    is_quick: bool,
    /// Whether the user is yet to hear how long a CPU will take.
    owes_estimate: bool,
    warnings: Vec<String>,
}

pub(crate) struct Loaded {
    pub(crate) inference: Inference,
    pub(crate) info: ModelInfo,
    pub(crate) load_s: f64,
}

impl Stand {
    /// The first worker's host stands for all. `is_here` says that it is this one.
    pub(crate) async fn new(
        cluster: Option<Cluster>,
        is_here: bool,
        device: Device,
        threads: Option<usize>,
        is_quick: bool,
    ) -> Result<Self> {
        let (client, site) = (Site::new(None, Some(1))?, Site::new(cluster.clone(), threads)?);
        let mut hosts = site.gpus().await?;
        hosts.truncate(cluster.as_ref().map_or(1, Cluster::worker_count));
        let neighbours = hosts.iter().filter(|(host, _)| *host == hosts[0].0).count();
        let budget =
            Budget::of(device, hosts.swap_remove(0).1, is_here.then(inference::available_memory))?;
        let cores = std::thread::available_parallelism()?.get().min(threads.unwrap_or(usize::MAX));
        let (owes_estimate, warnings) = (budget.gpu.is_none(), Vec::new());
        Ok(Self {
            budget,
            client,
            site,
            cluster,
            neighbours,
            cores,
            is_quick,
            owes_estimate,
            warnings,
        })
    }

    pub(crate) async fn here(
        device: Device,
        threads: Option<usize>,
        is_quick: bool,
    ) -> Result<Self> {
        Self::new(None, true, device, threads, is_quick).await
    }

    /// Why the model is not worth loading as `spec` has it.
    pub(crate) fn skip_reason(
        &self,
        needs: Option<&MemoryEstimate>,
        spec: &ModelSpec,
    ) -> Option<Verdict> {
        let mut all = spec.clone();
        all.replicas = Some(spec.replicas.unwrap_or(1) * self.neighbours);
        Some(Verdict::new(Status::Oom, self.budget.shortfall(needs?, &all)?))
    }

    /// A guess at one row's time, and at the time to load.
    pub(crate) fn cpu_times_s(&self, needs: Option<&MemoryEstimate>) -> Option<(f64, f64)> {
        cpu_times_s(needs?, self.cores)
    }

    /// Only the first estimate is given, and only with no GPU.
    pub(crate) fn announce(&mut self, seconds: f64) {
        if std::mem::take(&mut self.owes_estimate) {
            announce_cpu_time(seconds, self.is_quick);
        }
    }

    /// The peaks of memory start here.
    pub(crate) async fn load(
        &mut self,
        spec: ModelSpec,
        seed: u64,
        progress: &mut Progress,
    ) -> Result<Loaded> {
        inference::reset_peak_memory();
        if let Some(cluster) = &self.cluster {
            cluster.reset_peak_memory().await?;
        }
        let (start, loading) = (Instant::now(), self.site.load(vec![spec], seed, Channel::Mean));
        let inference = progress.during("loading", loading).await?;
        let (load_s, info) = (start.elapsed().as_secs_f64(), inference.infos().swap_remove(0));
        for warning in &info.warnings {
            if !self.warnings.contains(warning) {
                say(&format!("warning: {}", printable(warning)));
                self.warnings.push(warning.clone());
            }
        }
        Ok(Loaded { inference, info, load_s })
    }

    pub(crate) async fn memory(&self, inference: &Inference) -> Result<Memory> {
        let engines =
            self.site.processes().await?.into_iter().chain(self.client.processes().await?);
        let engines: BTreeMap<_, _> = engines.map(|it| (it.name, it.peak_memory_bytes)).collect();
        let memory = Memory::of(engines.into_values(), &inference.usage(false).await?);
        let used = self.gpus().await?.into_values().flatten().map(|gpu| gpu.used_bytes);
        Ok(Memory { gpu_driver_memory_bytes: used.reduce(|a, b| a + b), ..memory })
    }

    /// The GPU that is used on each host, as it is now.
    pub(crate) async fn gpus(&self) -> Result<BTreeMap<String, Vec<Gpu>>> {
        let Device::Cuda(Some(index)) = self.budget.device else { return Ok(BTreeMap::new()) };
        let used = |(host, gpus): (String, Vec<Gpu>)| Some((host, vec![gpus.get(index)?.clone()]));
        Ok(self.site.gpus().await?.into_iter().filter_map(used).collect())
    }
}

impl Loaded {
    pub(crate) fn check_batch(&self, batch_size: usize, streams: usize) -> Result<()> {
        let chosen = (self.info.batch_size, self.info.streams);
        ensure!(
            chosen == (batch_size, streams),
            "the model chose a batch of {} and {} streams instead",
            chosen.0,
            chosen.1
        );
        Ok(())
    }
}
