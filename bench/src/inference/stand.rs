//! One device, on which a benchmark loads a model afresh for each row of its table.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use pipeline_operators::inference::{self, Card, Gpu, Inference, Needs, Site};
use pipeline_operators::{Channel, Device, ModelSpec};

use super::budget::{Budget, announce_cpu_time, cpu_row_s};
use super::record::{Memory, Verdict};
use crate::progress::{Progress, say};
use crate::record::Status;
use crate::units::printable;

pub(crate) struct Stand {
    pub(crate) budget: Budget,
    site: Site,
    cores: usize,
    is_quick: bool,
    /// Whether the user is yet to hear how long a CPU will take.
    owes_estimate: bool,
    warnings: Vec<String>,
}

pub(crate) struct Loaded {
    pub(crate) inference: Inference,
    pub(crate) card: Card,
    pub(crate) load_s: f64,
}

impl Stand {
    pub(crate) fn here(device: Device, threads: Option<usize>, is_quick: bool) -> Result<Self> {
        let (budget, site) = (Budget::of(device)?, Site::new(None, threads)?);
        let cores = std::thread::available_parallelism()?.get().min(threads.unwrap_or(usize::MAX));
        let owes_estimate = budget.gpu.is_none();
        Ok(Self { budget, site, cores, is_quick, owes_estimate, warnings: Vec::new() })
    }

    /// Why the model is not worth loading as `spec` has it.
    pub(crate) fn obstacle(&self, needs: Option<&Needs>, spec: &ModelSpec) -> Option<Verdict> {
        Some(Verdict::new(Status::Oom, self.budget.shortfall(needs?, spec)?))
    }

    pub(crate) fn cpu_row_s(&self, needs: Option<&Needs>) -> Option<f64> {
        cpu_row_s(needs?, self.cores)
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
        let (start, loading) = (Instant::now(), self.site.load(vec![spec], seed, Channel::Mean));
        let inference = progress.during("loading", loading).await?;
        let (load_s, card) = (start.elapsed().as_secs_f64(), inference.cards().swap_remove(0));
        for warning in &card.warnings {
            if !self.warnings.contains(warning) {
                say(&format!("warning: {}", printable(warning)));
                self.warnings.push(warning.clone());
            }
        }
        Ok(Loaded { inference, card, load_s })
    }

    pub(crate) async fn memory(&self, inference: &Inference) -> Result<Memory> {
        let engine = self.site.processes().await?.into_iter().map(|it| it.peak_memory_bytes);
        let memory = Memory::of(engine, &inference.usage(false).await?);
        Ok(Memory { gpu_driver_memory_bytes: self.budget.driver_bytes(), ..memory })
    }

    /// The GPU that is used, under its host's name.
    pub(crate) async fn gpus(&self) -> Result<BTreeMap<String, Vec<Gpu>>> {
        let hosts = self.site.gpus().await?.into_iter().map(|(host, _)| host);
        Ok(hosts.zip(self.budget.gpu.clone().map(|gpu| vec![gpu])).collect())
    }
}

impl Loaded {
    pub(crate) fn check_batch(&self, batch_size: usize, streams: usize) -> Result<()> {
        let chosen = (self.card.batch_size, self.card.streams);
        ensure!(
            chosen == (batch_size, streams),
            "the model chose a batch of {} and {} streams instead",
            chosen.0,
            chosen.1
        );
        Ok(())
    }
}
