//! What a benchmark asks of an engine's processes, and tells them, between its runs.

use futures::future::try_join_all;
use pipeline_flow::Flow;
use pipeline_runtime::models::ModelUsage;
use pipeline_runtime::models::host::Gpu;
use pipeline_runtime::process::ProcessStatus;
use pipeline_stage::ModelSpec;
use serde::de::DeserializeOwned;

use super::{Engine, LoadedSteps, read_input};
use crate::error::{Error, Result};
use crate::steps::control::Command;

/// A reading of each of an engine's own processes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Processes {
    /// This process.
    pub client: ProcessStatus,
    /// Each worker that is up, and is a process of its own.
    pub workers: Vec<ProcessStatus>,
}

impl Processes {
    /// The client, and then the workers.
    pub fn all(self) -> Vec<ProcessStatus> {
        [self.client].into_iter().chain(self.workers).collect()
    }
}

impl Engine {
    /// A reading of this process and of each worker.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn processes(&self) -> Result<Processes> {
        let client = ProcessStatus::read(self.resources().threads());
        let mut workers: Vec<ProcessStatus> =
            self.ask(0..self.0.addresses.count(), || Command::Status).await?;
        // A program may run its workers within itself.
        workers.retain(|worker| worker.name != client.name);
        Ok(Processes { client, workers })
    }

    /// The host's name and its GPUs as they are now, for the client and then for each worker.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn gpus(&self) -> Result<Vec<(String, Vec<Gpu>)>> {
        let client = self.0.addresses.client();
        self.ask([client].into_iter().chain(0..client), || Command::ListGpus).await
    }

    /// Makes the present memory of each process its peak, so that earlier work doesn't count.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn reset_peak_memory(&self) -> Result<()> {
        self.ask::<()>(0..=self.0.addresses.client(), || Command::ResetPeakMemory).await.map(drop)
    }

    /// The threads that decode for the first of these steps, over all processes.
    ///
    /// # Errors
    /// If no worker is usable.
    pub async fn decode_threads(&self, steps: &LoadedSteps) -> Result<usize> {
        let workers = self.share_workers(&steps.chain).await?;
        Ok(self
            .pool()
            .await?
            .scheduler
            .read(|all| workers.iter().map(|&worker| all[worker].threads()).sum()))
    }

    /// A reading of each process that runs one of these steps' models. With `resets_peaks`, their
    /// present memory then becomes their peak.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn model_usage(
        &self,
        steps: &LoadedSteps,
        resets_peaks: bool,
    ) -> Result<Vec<ModelUsage>> {
        let chain = &steps.chain;
        let models = Vec::from_iter(
            chain.stages.iter().filter_map(|stage| Some((stage.model()?, stage.site))),
        );
        let mut all = Vec::new();
        for (stage, (infer, site)) in models.into_iter().enumerate() {
            let command =
                || Command::ModelUsage { spec: Box::new(infer.spec.clone()), resets_peaks };
            let replicas: Vec<Vec<ModelUsage>> =
                self.ask(chain.sites[site].workers.clone(), command).await?;
            all.extend(replicas.into_iter().flatten().map(|usage| ModelUsage { stage, ..usage }));
        }
        Ok(all)
    }

    /// Unloads every model that this engine has loaded. A running worker would otherwise keep them
    /// for some minutes, for its next client.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn unload(&self) -> Result<()> {
        self.0.loaded.lock().await.clear();
        let Some(pool) = self.0.pool.get() else { return Ok(()) };
        pool.loader.stop_listening();
        for worker in 0..=self.0.addresses.client() {
            let models = std::mem::take(&mut pool.models.lock()[worker]);
            let specs: Vec<ModelSpec> = models.into_iter().map(|(spec, _)| spec).collect();
            pool.scheduler.update(|all| all[worker].rows_wanted = 0);
            self.ask::<()>([worker], || Command::Unload(specs.clone())).await?;
        }
        Ok(())
    }

    /// Drops a flow's files from the page cache wherever they may be read, so that its next run
    /// reads them from storage.
    ///
    /// # Errors
    /// On systems other than Linux, or if a worker fails.
    pub async fn evict_files(&self, flow: &Flow) -> Result<()> {
        let steps = self.load(flow).await?;
        let manifest = read_input(flow, &steps).await?;
        let links = self.pool().await?.links(self.share_workers(&steps.chain).await?);
        let evictions = links
            .iter()
            .map(|(_, link)| link.start::<()>(Command::Evict, Some(manifest.rows().clone())));
        try_join_all(evictions).await.map(drop).map_err(Error::from_engine)
    }

    /// The replies of those of `workers` that are up.
    async fn ask<T: DeserializeOwned>(
        &self,
        workers: impl IntoIterator<Item = usize>,
        command: impl Fn() -> Command,
    ) -> Result<Vec<T>> {
        let links = self.pool().await?.links(workers);
        try_join_all(links.iter().map(|(_, link)| link.ask(command()))).await
    }
}
