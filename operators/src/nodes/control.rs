//! Asks something of the process that a task runs in.
//!
//! Requests travel as plans, and replies as one row of JSON, so workers need no other protocol.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, LargeStringArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use datafusion::physical_plan::execution_plan::EvaluationType;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_datasets::column;
use pipeline_datasets::storage::is_s3;
use pipeline_stage::ModelSpec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cache::CacheKey;
use super::infer::load_here;
use super::{BatchStream, Operator, Run, required_input};
use crate::models::{ModelUsage, host};
use crate::runtime::Resources;
use crate::runtime::process::{self, ProcessStatus};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Replies with a [`ProcessStatus`].
    Status,
    ResetPeakMemory,
    /// Makes room for an eager cache, replies with [`FreeMemory`], and never ends.
    /// Dropping the stream frees the cache.
    Hold {
        id: String,
    },
    /// Drops the files of the input's rows from the page cache.
    Evict,
    CountGpus,
    /// Replies with the host's name, and its [`Gpu`](host::Gpu)s as they are now.
    ListGpus,
    /// Replies with [`LoadReply`](super::infer::LoadReply)s, and never ends.
    Load(Vec<ModelSpec>),
    Unload(Vec<ModelSpec>),
    /// Replies with a [`ModelUsage`] for each of their processes.
    ModelUsage {
        specs: Vec<ModelSpec>,
        resets_peaks: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FreeMemory {
    pub(crate) host: String,
    pub(crate) bytes: u64,
}

pub(super) fn reply_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("reply", DataType::LargeUtf8, false)]))
}

pub(super) fn reply(value: &impl Serialize) -> Result<RecordBatch> {
    let json = serde_json::to_string(value).map_err(|error| exec_datafusion_err!("{error}"))?;
    Ok(RecordBatch::try_new(reply_schema(), vec![Arc::new(LargeStringArray::from(vec![json]))])?)
}

pub(crate) fn parse_reply<T: DeserializeOwned>(batch: &RecordBatch) -> Result<T> {
    serde_json::from_str(batch.column(0).as_string::<i64>().value(0))
        .map_err(|error| exec_datafusion_err!("a worker's reply is unreadable: {error}"))
}

struct Holder {
    resources: Arc<Resources>,
    key: CacheKey,
}

impl Drop for Holder {
    fn drop(&mut self) {
        let cache = self.resources.caches.lock().remove(&self.key);
        drop(cache);
    }
}

impl Operator for Command {
    const NAME: &'static str = "ControlExec";
    const EVALUATION: EvaluationType = EvaluationType::Lazy;

    fn schema(&self, _: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(reply_schema())
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        let resources = Arc::clone(&run.resources);
        Ok(match &*self {
            Self::Status => {
                stream::iter([reply(&ProcessStatus::read(resources.threads()))]).boxed()
            }
            Self::ResetPeakMemory => {
                process::reset_peak_memory(std::process::id());
                stream::iter([reply(&())]).boxed()
            }
            Self::Hold { id } => {
                let key = (id.clone(), run.share.task);
                resources.caches.lock().entry(key.clone()).or_default();
                let holder = Holder { resources, key };
                let free =
                    FreeMemory { host: process::host().into(), bytes: process::available_memory() };
                let forever = async move {
                    let _holder = holder;
                    std::future::pending().await
                };
                stream::iter([reply(&free)]).chain(stream::once(forever)).boxed()
            }
            Self::CountGpus => reply_when(host::gpu_count),
            Self::ListGpus => reply_when(|| (process::host(), host::gpus())),
            Self::Load(specs) => {
                load_here(resources, specs.clone()).map(|said| reply(&said?)).boxed()
            }
            Self::Unload(specs) => {
                let specs = specs.clone();
                reply_when(move || resources.models.unload(&specs))
            }
            Self::ModelUsage { specs, resets_peaks } => {
                let usage = model_usage(resources, specs.clone(), *resets_peaks);
                stream::once(async { reply(&usage.await?) }).boxed()
            }
            Self::Evict => {
                let evicted =
                    run.only_input()?.try_for_each(move |rows| evict(Arc::clone(&resources), rows));
                stream::once(async { evicted.await.and_then(|()| reply(&())) }).boxed()
            }
        })
    }
}

/// Replies with the result of work that blocks.
fn reply_when<T: Serialize>(work: impl FnOnce() -> T + Send + 'static) -> BatchStream {
    let task = SpawnedTask::spawn_blocking(move || reply(&work()));
    stream::once(async { task.join().await.map_err(|error| exec_datafusion_err!("{error}"))? })
        .boxed()
}

async fn model_usage(
    resources: Arc<Resources>,
    specs: Vec<ModelSpec>,
    resets_peaks: bool,
) -> Result<Vec<ModelUsage>> {
    let mut all = Vec::new();
    for (stage, spec) in specs.iter().enumerate() {
        let replicas = resources.models.get(spec, resources.threads())?.usage(resets_peaks).await;
        all.extend(replicas.into_iter().map(|usage| ModelUsage { stage, ..usage }));
    }
    Ok(all)
}

async fn evict(resources: Arc<Resources>, rows: RecordBatch) -> Result<()> {
    let task = SpawnedTask::spawn_blocking(move || {
        let paths =
            rows[column::PATH].as_string::<i64>().iter().flatten().filter(|path| !is_s3(path));
        // A file that can't be opened will fail its row when it is read.
        paths.filter_map(|path| resources.storage.open(path).ok()).try_for_each(|file| file.evict())
    });
    Ok(task.join().await.map_err(|error| exec_datafusion_err!("{error}"))??)
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

/// Passes on the tasks' replies as they come.
#[derive(Debug)]
pub(crate) struct Collect {
    /// Each task's worker, for error messages.
    pub(crate) workers: Vec<String>,
}

impl Operator for Collect {
    const NAME: &'static str = "CollectExec";

    fn schema(&self, input: Option<SchemaRef>) -> Result<SchemaRef> {
        required_input(input)
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        Ok(stream::select_all(run.task_inputs(&self.workers)).boxed())
    }
}

impl fmt::Display for Collect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tasks={}", self.workers.len())
    }
}
