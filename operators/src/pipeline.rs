//! The public builder, and the plans that it makes.
//!
//! ```text
//! lazy    Scan ─ Decode ──────────────┐
//! eager   Scan ─ Decode ─ CacheFill   ├─ (on a cluster: network ─ Gather) ─ batches
//!                         CacheScan ──┘
//! ```

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result as PlanResult;
use datafusion::execution::SendableRecordBatchStream;
use parking_lot::Mutex;
use pipeline_audio::Features;
use pipeline_datasets::Manifest;
use pipeline_datasets::storage::Storage;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::job::stored_features;
use crate::layout::{Destination, Layout};
use crate::models::Models;
use crate::nodes::cache::{CacheFill, CacheScan, Replay};
use crate::nodes::control::{Command, FreeMemory};
use crate::nodes::decode::Decode;
use crate::nodes::scan::Scan;
use crate::nodes::stamp::Stamp;
use crate::nodes::{Node, Plan};
use crate::placement::Placement;
use crate::report::Report;
use crate::runtime::Resources;
use crate::runtime::process::ProcessStatus;
use crate::schedule::{Schedule, Share};
use crate::stream::Batches;

/// The part of a host's free memory that eager caches may take by default.
const CACHE_SHARE_OF_FREE_MEMORY: f64 = 0.8;

/// The settings of a [`Pipeline`].
#[derive(Debug, Clone)]
#[must_use]
pub struct PipelineBuilder {
    manifest: Manifest,
    features: Option<Features>,
    batch_size: usize,
    shuffle_seed: Option<u64>,
    threads: Option<usize>,
    prefetch_bytes: Option<usize>,
    eager: bool,
    cache_limit: Option<u64>,
    cluster: Option<Cluster>,
    models: Option<Arc<Models>>,
    is_voice: bool,
}

impl PipelineBuilder {
    /// What to compute from each clip. The default is [`Features::kaldi`], or if the manifest is
    /// a job's output, what that job computed.
    pub fn features(self, features: Features) -> Self {
        Self { features: Some(features), ..self }
    }

    /// Rows in a batch; 32 by default. An epoch's last batch may have fewer.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Gives each epoch its own order, which depends only on `seed`, the epoch and the row count.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { shuffle_seed: Some(seed), ..self }
    }

    /// Threads in this process; one for each core by default. Workers choose their own.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The memory that a stage may spend ahead of the consumer; 24 MiB for each thread by default.
    /// A batch that is larger than this is still made, but alone.
    pub fn prefetch_bytes(self, bytes: usize) -> Self {
        Self { prefetch_bytes: Some(bytes), ..self }
    }

    /// Decodes everything once, in [`build`](Self::build), and replays it from memory.
    /// The default is lazy: every epoch decodes every file, and nothing is kept.
    pub fn eager(self) -> Self {
        Self { eager: true, ..self }
    }

    /// The most that the eager cache may take, over all workers; 80% of free memory by default.
    pub fn cache_limit(self, bytes: u64) -> Self {
        Self { cache_limit: Some(bytes), ..self }
    }

    /// Decodes, and keeps any eager cache, on workers. They must see the files at the same paths.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// For plans that end in these loaded models. With no `features`, nothing will be decoded.
    pub(crate) fn feeding(
        self,
        features: Option<Features>,
        is_voice: bool,
        models: Arc<Models>,
    ) -> Self {
        Self { features, is_voice, models: Some(models), ..self }
    }

    /// Starts the threads and, if eager, fills the cache. It needs a tokio runtime.
    ///
    /// # Errors
    /// If a setting is out of range, the cache would not fit, or a worker fails.
    pub async fn build(self) -> Result<Pipeline> {
        let features = stored_features(self.manifest.stored_features(), self.features.clone())?
            .unwrap_or_else(Features::kaldi);
        features.validate().map_err(|error| Error::Settings(error.to_string()))?;
        if self.batch_size == 0 {
            return Err(Error::Settings("the batch size must be at least 1".into()));
        }
        let models = self.models.clone().unwrap_or_default();
        let resources = Resources::with_models(self.threads, Storage::default(), models)?;
        let placement = Placement::new(self.cluster.clone(), Arc::clone(&resources));
        let shares =
            split(self.manifest.rows(), placement.tasks() as u32).map_err(Error::from_engine)?;
        let mut pipeline =
            Pipeline { settings: self, features, resources, placement, shares, cache: None };
        if pipeline.settings.eager {
            pipeline.cache =
                Some(Arc::new(pipeline.fill_cache().await.map_err(Error::from_engine)?));
        }
        Ok(pipeline)
    }
}

fn split(rows: &RecordBatch, tasks: u32) -> PlanResult<Vec<RecordBatch>> {
    if tasks == 1 {
        return Ok(vec![rows.clone()]);
    }
    let own_rows =
        |task| UInt32Array::from_iter_values(Share { task, tasks }.rows(rows.num_rows() as u32));
    (0..tasks).map(|task| Ok(take_record_batch(rows, &own_rows(task))?)).collect()
}

struct EagerCache {
    id: String,
    schema: SchemaRef,
    bytes: u64,
    fill: Plan,
    /// The cache lives as long as this query. The mutex only makes a pipeline `Sync`.
    _hold: Mutex<SendableRecordBatchStream>,
}

/// A dataset that can be read as batches of features, for any epoch, any number of times.
///
/// The batches are the same whether it is lazy or eager, and wherever it runs.
pub struct Pipeline {
    settings: PipelineBuilder,
    features: Features,
    resources: Arc<Resources>,
    placement: Placement,
    /// Each task's rows.
    shares: Vec<RecordBatch>,
    cache: Option<Arc<EagerCache>>,
}

impl Pipeline {
    /// Starts a lazy, local pipeline over a manifest's rows.
    pub fn builder(manifest: Manifest) -> PipelineBuilder {
        PipelineBuilder {
            manifest,
            features: None,
            batch_size: 32,
            shuffle_seed: None,
            threads: None,
            prefetch_bytes: None,
            eager: false,
            cache_limit: None,
            cluster: None,
            models: None,
            is_voice: false,
        }
    }

    /// Streams the batches of some epochs, with no pause between them. Work starts at once, and
    /// stops when the stream is dropped.
    ///
    /// # Errors
    /// If the plan can't be started.
    pub async fn epochs(&self, epochs: Range<u64>) -> Result<Batches> {
        self.stream(self.schedule(epochs), &self.shares).await
    }

    /// Streams exactly these batches. Lazily, `rows` may stand in for the manifest's, one for one.
    pub(crate) async fn listed(
        &self,
        batches: &[Vec<u32>],
        rows: Option<&RecordBatch>,
    ) -> Result<Batches> {
        let schedule = Schedule { listed: Some(batches.into()), ..self.one_pass() };
        let shares = rows.map(|rows| split(rows, self.shares.len() as u32));
        let shares = shares.transpose().map_err(Error::from_engine)?;
        self.stream(schedule, shares.as_ref().unwrap_or(&self.shares)).await
    }

    async fn stream(&self, schedule: Schedule, shares: &[RecordBatch]) -> Result<Batches> {
        let plan = self.plan(schedule, shares).await.map_err(Error::from_engine)?;
        let stream = self.placement.execute(&plan).map_err(Error::from_engine)?;
        Ok(Batches::new(
            plan,
            stream,
            Box::new((self.settings.cluster.clone(), self.cache.clone())),
        ))
    }

    /// The eager cache's size over all workers; `None` if the pipeline is lazy.
    pub fn cache_bytes(&self) -> Option<u64> {
        self.cache.as_ref().map(|cache| cache.bytes)
    }

    /// What filling the eager cache took; `None` if the pipeline is lazy.
    ///
    /// # Errors
    /// If a worker's metrics don't arrive.
    pub async fn fill_report(&self) -> Result<Option<Report>> {
        match &self.cache {
            Some(cache) => Report::of(&cache.fill).await.map(Some),
            None => Ok(None),
        }
    }

    /// Drops the rows' files from the page cache wherever they are read, so that the next epoch
    /// reads them from storage.
    ///
    /// # Errors
    /// On systems other than Linux, or if a worker fails.
    pub async fn evict_files(&self) -> Result<()> {
        let scan = self.scan(&self.one_pass()).map_err(Error::from_engine)?;
        self.command::<()>(Command::Evict, Some(scan)).await.map(drop)
    }

    /// A reading of this process, then of each worker.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn processes(&self) -> Result<Vec<ProcessStatus>> {
        let mut all = vec![ProcessStatus::read(self.resources.threads())];
        if !self.placement.is_local() {
            let mut workers: Vec<ProcessStatus> = self.command(Command::Status, None).await?;
            workers.sort_by(|a, b| a.name.cmp(&b.name));
            workers.dedup_by(|a, b| a.name == b.name);
            workers.retain(|worker| worker.name != all[0].name);
            all.extend(workers);
        }
        Ok(all)
    }

    async fn command<T: DeserializeOwned>(
        &self,
        command: Command,
        input: Option<Plan>,
    ) -> Result<Vec<T>> {
        let run = async {
            self.placement.ask(Node::<Command>::plan(command, input)?).await?.finish().await
        };
        Ok(run.await.map_err(Error::from_engine)?.0)
    }

    fn schedule(&self, epochs: Range<u64>) -> Schedule {
        let PipelineBuilder { ref manifest, batch_size, shuffle_seed, .. } = self.settings;
        Schedule { rows: manifest.len() as u32, batch_size, shuffle_seed, epochs, listed: None }
    }

    /// Every row once, as listed.
    fn one_pass(&self) -> Schedule {
        Schedule { shuffle_seed: None, ..self.schedule(0..1) }
    }

    fn layout(&self, destination: Destination) -> Layout {
        Layout { features: self.features.clone(), destination }
    }

    fn scan(&self, schedule: &Schedule) -> PlanResult<Plan> {
        self.scan_of(&self.shares, schedule)
    }

    fn scan_of(&self, shares: &[RecordBatch], schedule: &Schedule) -> PlanResult<Plan> {
        let schedule = self.placement.task_schedule(schedule);
        let scan = |rows: &RecordBatch| {
            Node::<Scan>::plan(Scan { rows: rows.clone(), schedule: schedule.clone() }, None)
        };
        self.placement.leaf(shares.iter().map(scan).collect::<PlanResult<_>>()?)
    }

    fn decode(&self, rows: Plan, destination: Destination) -> PlanResult<Plan> {
        let decode = Decode {
            layout: self.layout(destination),
            is_voice: self.settings.is_voice,
            prefetch_bytes: self.settings.prefetch_bytes,
            writer: None,
        };
        Node::<Decode>::plan(decode, Some(rows))
    }

    fn replay(
        &self,
        cache: &EagerCache,
        schedule: &Schedule,
        destination: Destination,
    ) -> PlanResult<Plan> {
        let replay = Replay {
            id: cache.id.clone(),
            schedule: self.placement.task_schedule(schedule),
            layout: self.layout(destination),
            prefetch_bytes: self.settings.prefetch_bytes,
        };
        Node::<CacheScan>::plan(CacheScan { schema: Arc::clone(&cache.schema), replay }, None)
    }

    async fn plan(&self, schedule: Schedule, shares: &[RecordBatch]) -> PlanResult<Plan> {
        let prefetch_bytes = self.settings.prefetch_bytes;
        let destination = self.placement.task_destination();
        let tasks = match &self.cache {
            None => self.decode(self.scan_of(shares, &schedule)?, destination)?,
            Some(cache) => self.replay(cache, &schedule, destination)?,
        };
        self.placement
            .deliver(tasks, schedule, self.layout(Destination::Consumer), prefetch_bytes)
            .await
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.placement
    }

    /// Each task's rows for a model, unpadded, and with the time that each set out.
    pub(crate) fn feed(
        &self,
        epochs: u64,
        decodes: bool,
        is_beside_model: bool,
    ) -> PlanResult<Plan> {
        let (schedule, stamp) =
            (self.schedule(0..epochs), |plan| Node::<Stamp>::plan(Stamp, Some(plan)));
        let destination = if is_beside_model { Destination::Table } else { Destination::Network };
        match &self.cache {
            Some(cache) => stamp(self.replay(cache, &schedule, destination)?),
            None if decodes => self.decode(stamp(self.scan(&schedule)?)?, destination),
            None => stamp(self.scan(&schedule)?),
        }
    }

    async fn fill_cache(&self) -> PlanResult<EagerCache> {
        let id = Uuid::new_v4().to_string();
        let hold = self
            .placement
            .ask(Node::<Command>::plan(Command::Hold { id: id.clone() }, None)?)
            .await?;
        let room = room_for_each(&hold.values);
        let schedule = self.one_pass();
        let decode = self.decode(self.scan(&schedule)?, Destination::Cache)?;
        let schema = decode.schema();
        let limits = Arc::new(CacheFill {
            id: id.clone(),
            rows: schedule.rows,
            limit_bytes: self.settings.cache_limit.unwrap_or(room * self.shares.len() as u64),
            task_limit_bytes: self.settings.cache_limit.unwrap_or(room),
        });
        let fill = Node::<CacheFill>::plan(Arc::clone(&limits), Some(decode))?;
        let (sizes, fill) = self.placement.ask::<u64>(fill).await?.finish().await?;
        let bytes = sizes.iter().sum();
        if bytes > limits.limit_bytes {
            return Err(limits.too_large(bytes, schedule.rows as usize));
        }
        Ok(EagerCache { id, schema, bytes, fill, _hold: Mutex::new(hold.rest) })
    }
}

/// Tasks hold about equal parts, so the one with the least room decides. Those on one host share it.
fn room_for_each(tasks: &[FreeMemory]) -> u64 {
    let room = |task: &FreeMemory| {
        task.bytes / tasks.iter().filter(|other| other.host == task.host).count() as u64
    };
    let least = tasks.iter().map(room).min().unwrap_or(0);
    (least as f64 * CACHE_SHARE_OF_FREE_MEMORY) as u64
}
