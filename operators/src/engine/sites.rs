//! Decides which processes decode and which run each model, and loads the models there.

use datafusion::error::DataFusionError;
use futures::future::join_all;
use pipeline_flow::{Layout, Site as Wanted};
use pipeline_runtime::scheduler::Site;
use pipeline_stage::protocol::ModelInfo;
use pipeline_stage::{Device, ModelSpec};

use super::Engine;
use super::loading::{SAME_CODE_ADVICE, code_difference};
use super::pool::Pool;
use crate::error::{Error, Result, is_lost_worker, is_out_of_memory, plain};
use crate::steps::control::Command;

/// Models that have been loaded together.
pub(super) struct Group {
    pub(super) site: Site,
    /// With their devices settled.
    pub(super) specs: Vec<ModelSpec>,
    pub(super) infos: Vec<ModelInfo>,
}

impl Engine {
    pub(super) fn client_site(&self) -> Site {
        Site::of([self.0.addresses.client()])
    }

    /// Where the work goes that no model has a say in.
    pub(super) fn usual_site(&self) -> Site {
        match self.placement().mode.layout {
            Layout::Local => self.client_site(),
            _ => Site::of(0..self.0.addresses.count()),
        }
    }

    /// Where audio is first decoded for models at these sites, the first model's first.
    pub(super) fn decoding_site(&self, models: &[&Site]) -> Result<Site> {
        let Some(&first) = models.first() else { return Ok(self.usual_site()) };
        match self.placement().mode.layout {
            Layout::Local | Layout::Cluster => Ok(first.clone()),
            Layout::Feed => Ok(self.usual_site()),
            Layout::Split => {
                let runs_model =
                    |worker: &usize| models.iter().any(|site| site.workers.contains(worker));
                let (standby, workers): (Vec<_>, Vec<_>) =
                    self.usual_site().workers.into_iter().partition(runs_model);
                if workers.is_empty() {
                    let mode = self.placement().mode;
                    return Err(Error::Settings(format!(
                        "{mode} needs a worker that runs no model"
                    )));
                }
                Ok(Site { workers, standby })
            }
        }
    }

    /// Loads models that are all `wanted` at one site.
    pub(super) async fn load_group(
        &self,
        wanted: &Wanted,
        mut specs: Vec<ModelSpec>,
    ) -> Result<Group> {
        let pool = self.pool().await?;
        let layout = self.placement().mode.layout;
        let candidates = match (wanted, layout) {
            (Wanted::Workers(names), _) if !names.is_empty() => {
                let numbers = names.iter().map(|name| self.0.addresses.find(name));
                Vec::from_iter(numbers.collect::<Result<std::collections::BTreeSet<_>>>()?)
            }
            (Wanted::Client, _) | (_, Layout::Local | Layout::Feed) => self.client_site().workers,
            _ => self.usual_site().workers,
        };
        let gpus = count_gpus(pool, &candidates, &specs).await;
        // Where some workers have a GPU, the others don't take a model that may run on either.
        let has_gpu = gpus.iter().any(|&(_, count)| count > 0);
        for spec in specs.iter_mut().filter(|spec| spec.device == Device::Auto) {
            spec.device = if has_gpu { Device::Cuda(None) } else { Device::Cpu };
        }
        if (wanted, layout) != (&Wanted::Auto, Layout::Split) {
            return self.load_on(pool, &candidates, specs).await;
        }
        let is_able =
            |&&(_, count): &&(usize, usize)| specs.iter().all(|spec| count >= gpus_needed(spec));
        let able = Vec::from_iter(gpus.iter().filter(is_able).map(|&(worker, _)| worker));
        if (1..gpus.len()).contains(&able.len()) {
            return self.load_on(pool, &able, specs).await;
        }
        // The workers are alike, so the first that can run the models does, and the rest stand by.
        // Those that other models name come first, so that as many as possible are left to decode.
        let mut candidates = candidates;
        candidates.sort_by_key(|&worker| !self.is_named(worker));
        let mut first_refusal = None;
        for (index, &worker) in candidates.iter().enumerate() {
            match self.load_on(pool, &[worker], specs.clone()).await {
                Ok(mut group) => {
                    group.site.standby = candidates[index + 1..].to_vec();
                    return Ok(group);
                }
                Err(error) => _ = first_refusal.get_or_insert(error),
            }
        }
        Err(first_refusal
            .unwrap_or_else(|| Error::Cluster("no worker has loaded the models".into())))
    }

    /// The site is those of `workers` that load the models, and those that may once they are reached.
    async fn load_on(
        &self,
        pool: &Pool,
        workers: &[usize],
        specs: Vec<ModelSpec>,
    ) -> Result<Group> {
        let links = pool.links(workers.iter().copied());
        let results = join_all(links.iter().map(|(_, link)| pool.loader.load(link, &specs))).await;
        let mut site = Site::of(workers.iter().copied());
        let mut first: Option<(String, Vec<ModelInfo>)> = None;
        let mut refusals = Vec::new();
        for ((worker, link), result) in links.into_iter().zip(results) {
            let address = link.address();
            let loaded = match result {
                Ok(loaded) => loaded,
                Err(error) if address.is_none() || self.ends_measurement(&error) => {
                    return Err(Error::from_engine(error));
                }
                Err(error) => {
                    if is_lost_worker(&error) {
                        pool.scheduler.update(|all| all[worker].lose(&plain(&error)));
                    } else {
                        site.workers.retain(|&other| other != worker);
                    }
                    refusals.push(pool.scheduler.read(|all| all[worker].blame(&plain(&error))));
                    continue;
                }
            };
            if !pool.has_models(worker, &specs) {
                pool.scheduler.update(|all| all[worker].rows_wanted += loaded.rows_wanted);
            }
            let address = address.unwrap_or_default();
            let (first_address, infos) =
                first.get_or_insert_with(|| (address.clone(), loaded.infos.clone()));
            if let Some(files) = code_difference(&specs, infos, &loaded.infos) {
                return Err(Error::Cluster(format!(
                    "workers {first_address} and {address} have different code for {files}; {SAME_CODE_ADVICE}"
                )));
            }
        }
        let Some((_, infos)) = first else {
            let down = workers.iter().filter_map(|&worker| pool.link(worker).err());
            let mut causes = refusals.clone();
            causes.extend(down.filter(|cause| !refusals.contains(cause)));
            return Err(Error::Cluster(format!("no worker is usable: {}", causes.join("; "))));
        };
        refusals.iter().for_each(|cause| self.notices()(format!("{cause}; going on without it")));
        for &worker in site.workers.iter().filter(|&&worker| !pool.has_models(worker, &specs)) {
            pool.models.lock()[worker].extend(specs.iter().cloned().zip(infos.iter().cloned()));
        }
        Ok(Group { site, specs, infos })
    }

    /// Whether some model's placement names this worker.
    fn is_named(&self, worker: usize) -> bool {
        self.placement().models.iter().any(|model| match &model.site {
            Wanted::Workers(names) => {
                names.iter().any(|name| self.0.addresses.find(name).ok() == Some(worker))
            }
            Wanted::Auto | Wanted::Client => false,
        })
    }

    fn ends_measurement(&self, error: &DataFusionError) -> bool {
        self.placement().fails_fast && (is_lost_worker(error) || is_out_of_memory(error))
    }
}

fn gpus_needed(spec: &ModelSpec) -> usize {
    match spec.device {
        Device::Cuda(index) => index.unwrap_or(0) + 1,
        _ => 0,
    }
}

/// Each of `workers` that is up, with its GPUs. Models that are for the CPU need no count.
async fn count_gpus(pool: &Pool, workers: &[usize], specs: &[ModelSpec]) -> Vec<(usize, usize)> {
    let is_needed = specs.iter().any(|spec| spec.device != Device::Cpu);
    let links = pool.links(workers.iter().copied());
    let counts = links.into_iter().map(async |(worker, link)| {
        let count = if is_needed { link.ask(Command::CountGpus).await.unwrap_or(0) } else { 0 };
        (worker, count)
    });
    join_all(counts).await
}
