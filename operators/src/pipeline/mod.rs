//! The short way to a flow of padded batches, for a training loop.

mod batch;
mod cluster;
mod stream;

use std::ops::Range;

use pipeline_audio::Features;
use pipeline_datasets::Manifest;
use pipeline_flow::{Decoding, Flow, Input, Order, Placement, Sink, Source, StepSpec, Workers};
use pipeline_runtime::process::ProcessStatus;

pub use self::batch::{Batch, Row};
pub use self::cluster::Cluster;
pub use self::stream::Batches;
use crate::engine::{Engine, Fill, Report};
use crate::error::{Error, Result};
use crate::shard::settings::stored_features;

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

    /// Starts the threads and, if eager, fills the cache. It needs a tokio runtime.
    ///
    /// # Errors
    /// If a setting is out of range, the cache would not fit, or no worker is usable.
    pub async fn build(self) -> Result<Pipeline> {
        let features = stored_features(self.manifest.stored_features(), self.features)?;
        if self.batch_size == 0 {
            return Err(Error::Settings("the batch size must be at least 1".into()));
        }
        let flow = Flow::new(
            Source::new(Input::Rows(self.manifest)),
            [StepSpec::Decode(features.unwrap_or_else(Features::kaldi))],
            Sink::Batches { batch_size: self.batch_size },
        );
        let workers =
            self.cluster.as_ref().map_or(Workers::Threads(self.threads), Cluster::workers);
        let mut placement = Placement::new(workers);
        placement.client_threads = self.threads;
        placement.prefetch_bytes = self.prefetch_bytes;
        placement.cache_limit = self.cache_limit;
        placement.mode.decoding = if self.eager { Decoding::Eager } else { Decoding::Lazy };
        let engine = Engine::new(placement)?;
        engine.load(&flow).await?;
        engine.connect().await?;
        let fill = if self.eager { Some(engine.fill(&flow).await?) } else { None };
        Ok(Pipeline { engine, flow, fill, shuffle_seed: self.shuffle_seed, cluster: self.cluster })
    }
}

/// A dataset that can be read as batches of features, for any epoch, any number of times.
///
/// The batches are the same whether it is lazy or eager, and wherever it runs. If a worker is lost,
/// the others decode its rows.
pub struct Pipeline {
    engine: Engine,
    flow: Flow,
    fill: Option<Fill>,
    shuffle_seed: Option<u64>,
    cluster: Option<Cluster>,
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
        }
    }

    /// Streams the batches of some epochs, with no pause between them. Work starts at once, and
    /// stops when the stream is dropped.
    ///
    /// # Errors
    /// If the plan can't be started.
    pub async fn epochs(&self, epochs: Range<u64>) -> Result<Batches> {
        let mut flow = self.flow.clone();
        flow.source.order = Order::Epochs { epochs, shuffle_seed: self.shuffle_seed };
        Ok(Batches::from(self.engine.run(&flow).await?).keeping(self.cluster.clone()))
    }

    /// The eager cache's size over all workers; `None` if the pipeline is lazy.
    pub fn cache_bytes(&self) -> Option<u64> {
        self.fill.as_ref().map(Fill::bytes)
    }

    /// What filling the eager cache took; `None` if the pipeline is lazy.
    ///
    /// # Errors
    /// If a worker's metrics don't arrive.
    pub async fn fill_report(&self) -> Result<Option<Report>> {
        match &self.fill {
            Some(fill) => fill.report().await.map(Some),
            None => Ok(None),
        }
    }

    /// Drops the rows' files from the page cache wherever they are read, so that the next epoch
    /// reads them from storage.
    ///
    /// # Errors
    /// On systems other than Linux, or if a worker fails.
    pub async fn evict_files(&self) -> Result<()> {
        self.engine.evict_files(&self.flow).await
    }

    /// A reading of this process, then of each worker.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn processes(&self) -> Result<Vec<ProcessStatus>> {
        Ok(self.engine.processes().await?.all())
    }
}
