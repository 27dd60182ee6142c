//! Asks something of the process that it runs in.
//!
//! Requests travel as plans, and replies as one row of JSON, so workers need no other protocol.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, LargeStringArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_datasets::column;
use pipeline_datasets::storage::is_s3;
use pipeline_runtime::models::{CodeBundle, host};
use pipeline_runtime::process::{self, ProcessStatus};
use pipeline_stage::ModelSpec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::infer::load_here;
use crate::columns::BatchStream;
use crate::resources::Resources;
use crate::step::{Step, StepContext};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Replies with a [`ProcessStatus`].
    Status,
    ResetPeakMemory,
    /// Replies with the host's name, and the bytes that this process could still take.
    FreeMemory,
    /// Makes room for an eager cache, replies, and never ends. Dropping the stream frees the cache.
    Hold {
        id: String,
    },
    /// Drops the files of the input's rows from the page cache.
    Evict,
    CountGpus,
    /// Replies with the host's name, and its [`Gpu`](host::Gpu)s as they are now.
    ListGpus,
    /// Replies with [`LoadReply`](super::infer::LoadReply)s, and never ends.
    Load(Vec<ModelSpec>, CodeBundle),
    Unload(Vec<ModelSpec>),
    /// Replies with a [`ModelUsage`](pipeline_runtime::models::ModelUsage) for each of its replicas.
    ModelUsage {
        spec: Box<ModelSpec>,
        resets_peaks: bool,
    },
}

pub(crate) fn reply_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("reply", DataType::LargeUtf8, false)]))
}

pub(crate) fn reply(value: &impl Serialize) -> Result<RecordBatch> {
    let json = serde_json::to_string(value).map_err(|error| exec_datafusion_err!("{error}"))?;
    Ok(RecordBatch::try_new(reply_schema(), vec![Arc::new(LargeStringArray::from(vec![json]))])?)
}

pub(crate) fn parse_reply<T: DeserializeOwned>(batch: &RecordBatch) -> Result<T> {
    serde_json::from_str(batch.column(0).as_string::<i64>().value(0))
        .map_err(|error| exec_datafusion_err!("a worker's reply is unreadable: {error}"))
}

struct Holder {
    resources: Arc<Resources>,
    id: String,
}

impl Drop for Holder {
    fn drop(&mut self) {
        let cache = self.resources.caches.lock().remove(&self.id);
        drop(cache);
    }
}

impl Step for Command {
    const NAME: &'static str = "ControlExec";

    fn schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(reply_schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let resources = Arc::clone(&context.resources);
        Ok(match &*self {
            Self::Status => {
                stream::iter([reply(&ProcessStatus::read(resources.threads()))]).boxed()
            }
            Self::ResetPeakMemory => {
                process::reset_peak_memory(std::process::id());
                stream::iter([reply(&())]).boxed()
            }
            Self::Hold { id } => {
                resources.caches.lock().entry(id.clone()).or_default();
                let holder = Holder { resources, id: id.clone() };
                let forever = async move {
                    let _holder = holder;
                    std::future::pending().await
                };
                stream::iter([reply(&())]).chain(stream::once(forever)).boxed()
            }
            Self::FreeMemory => reply_when(|| (process::host(), process::available_memory())),
            Self::CountGpus => reply_when(host::gpu_count),
            Self::ListGpus => reply_when(|| (process::host(), host::gpus())),
            Self::Load(specs, code) => {
                // A model that is unloaded meanwhile is started again from this code.
                let code = resources.models.sent_code.keep(code.clone());
                let answers = load_here(resources, specs.clone()).map(move |answer| {
                    let _held = &code;
                    reply(&answer?)
                });
                answers.boxed()
            }
            Self::Unload(specs) => {
                let specs = specs.clone();
                reply_when(move || resources.models.unload(&specs))
            }
            &Self::ModelUsage { ref spec, resets_peaks } => {
                let served = resources.models.get(spec, resources.threads())?;
                stream::once(async move { reply(&served.usage(resets_peaks).await) }).boxed()
            }
            Self::Evict => {
                let evicted = input.try_for_each(move |rows| evict(Arc::clone(&resources), rows));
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
