//! The eager cache: features decoded once, and kept in the process that decoded them.
//!
//! A cache lives as long as the query that holds it (see [`Command::Hold`]), so a worker frees it
//! when its client goes, however that happens.
//!
//! [`Command::Hold`]: super::control::Command::Hold

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::{exec_datafusion_err, resources_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::execution_plan::EvaluationType;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::assemble::{Picks, assemble};
use super::control::{reply, reply_schema};
use super::{BatchStream, Operator, Run};
use crate::layout::{FeatureView, Layout};
use crate::runtime::Resources;
use crate::schedule::Schedule;

/// After this many rows, a fill that is heading far past its limit is stopped.
const ROWS_TO_PROJECT_FROM: usize = 256;
/// "Far" allows for manifests that list their longest clips first.
const PROJECTION_MARGIN: u64 = 2;

/// A pipeline's own id, and one of its tasks.
pub(crate) type CacheKey = (String, u32);

/// A share's rows, in order. Every chunk but the last has the same number of rows.
pub(crate) struct Cache {
    chunks: Vec<Arc<FeatureView>>,
}

impl Cache {
    fn pick(&self, positions: &[u32]) -> Picks {
        let (mut picks, chunk_rows) = (Picks::default(), self.chunks[0].batch.num_rows());
        for &position in positions {
            picks
                .push(&self.chunks[position as usize / chunk_rows], position as usize % chunk_rows);
        }
        picks
    }
}

fn held(resources: &Resources, key: &CacheKey) -> Result<Arc<OnceLock<Cache>>> {
    resources.caches.lock().get(key).cloned().ok_or_else(lost)
}

fn lost() -> DataFusionError {
    exec_datafusion_err!("the eager cache is gone; was the worker restarted?")
}

/// Stores its whole input, and replies with the bytes that it took.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CacheFill {
    pub(crate) id: String,
    pub(crate) rows: u32,
    /// For all the tasks together.
    pub(crate) limit_bytes: u64,
    /// For any one task.
    pub(crate) task_limit_bytes: u64,
}

impl CacheFill {
    fn check(&self, rows: usize, bytes: u64) -> Result<()> {
        let projected = (bytes as f64 / rows as f64 * f64::from(self.rows)) as u64;
        let is_hopeless =
            rows >= ROWS_TO_PROJECT_FROM && projected / PROJECTION_MARGIN > self.limit_bytes;
        if bytes > self.task_limit_bytes || is_hopeless {
            return Err(self.too_large(projected, rows));
        }
        Ok(())
    }

    pub(crate) fn too_large(&self, bytes: u64, rows_seen: usize) -> DataFusionError {
        let megabytes = |bytes: u64| bytes as f64 / 1e6;
        resources_datafusion_err!(
            "the eager cache would take about {:.2} MB, judging by {rows_seen} of {} rows, and its limit is {:.2} MB",
            megabytes(bytes),
            self.rows,
            megabytes(self.limit_bytes)
        )
    }
}

/// The bytes that a batch refers to. Its manifest columns are slices of much larger buffers.
fn slice_bytes(batch: &RecordBatch) -> Result<u64> {
    let sizes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
    Ok(sizes.sum::<Result<usize, _>>()? as u64)
}

impl Operator for CacheFill {
    const NAME: &'static str = "CacheFillExec";
    const EVALUATION: EvaluationType = EvaluationType::Lazy;

    fn schema(&self, _: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(reply_schema())
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        let (mut input, share) = (run.only_input()?, run.share);
        let slot = held(&run.resources, &(self.id.clone(), share.task))?;
        let fill = async move {
            let (mut chunks, mut rows, mut bytes) = (Vec::new(), 0, 0);
            while let Some(batch) = input.try_next().await? {
                rows += batch.num_rows();
                bytes += slice_bytes(&batch)?;
                self.check(rows, bytes)?;
                chunks.push(Arc::new(FeatureView::new(batch)));
            }
            slot.get_or_init(|| Cache { chunks });
            reply(&bytes)
        };
        Ok(stream::once(fill).boxed())
    }
}

impl fmt::Display for CacheFill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "limit_bytes={}", self.limit_bytes)
    }
}

/// Emits a filled cache's rows in a schedule's batches.
#[derive(Debug)]
pub(crate) struct CacheScan {
    /// That of the Decode node which filled the cache.
    pub(crate) schema: SchemaRef,
    pub(crate) replay: Replay,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Replay {
    pub(crate) id: String,
    pub(crate) schedule: Schedule,
    pub(crate) layout: Layout,
    pub(crate) prefetch_bytes: Option<usize>,
}

impl Operator for CacheScan {
    const NAME: &'static str = "CacheScanExec";

    fn schema(&self, _: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(Arc::clone(&self.schema))
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<BatchStream> {
        let Replay { id, schedule, layout, prefetch_bytes } = &self.replay;
        let slot = held(&run.resources, &(id.clone(), run.share.task))?;
        let picks = schedule
            .batches(run.share)
            .map(move |positions| Ok(slot.get().ok_or_else(lost)?.pick(&positions)));
        Ok(assemble(stream::iter(picks), layout.clone(), *prefetch_bytes, run))
    }
}

impl fmt::Display for CacheScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, for={:?}", self.replay.schedule, self.replay.layout.destination)
    }
}
