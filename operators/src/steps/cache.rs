//! The eager cache: features decoded once, and kept in the process that decoded them.
//!
//! A cache lives as long as the query that holds it (see [`Command::Hold`]), so a worker frees it
//! when its client goes, however that happens.
//!
//! [`Command::Hold`]: super::control::Command::Hold

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::SchemaRef;
use datafusion::common::{exec_datafusion_err, resources_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::assemble::{Picks, assemble};
use super::control::{reply, reply_schema};
use crate::columns::{BatchStream, slice_bytes};
use crate::layout::{FeatureView, Layout};
use crate::resources::{CacheStore, Resources};
use crate::schedule::Schedule;
use crate::step::{Step, StepContext};

/// After this many rows, a fill that is heading far past its limit is stopped.
const ROWS_TO_PROJECT_FROM: usize = 256;
/// "Far" allows for manifests that list their longest clips first.
const PROJECTION_MARGIN: u64 = 2;

/// One part of one cache: a worker's share of an epoch, or a piece.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CacheKey {
    pub(crate) id: String,
    pub(crate) part: u32,
}

impl CacheKey {
    fn store(&self, resources: &Resources) -> Result<Arc<CacheStore>> {
        resources.caches.lock().get(&self.id).cloned().ok_or_else(lost)
    }
}

fn pick(batches: &[Arc<FeatureView>], positions: &[u32]) -> Picks {
    let batch_rows = batches[0].batch.num_rows();
    let mut picks = Picks::default();
    for &position in positions {
        picks.push(&batches[position as usize / batch_rows], position as usize % batch_rows);
    }
    picks
}

fn lost() -> DataFusionError {
    exec_datafusion_err!("the eager cache is gone; was the worker restarted?")
}

/// The most that a cache may take.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct CacheLimits {
    /// The rows of all its parts.
    pub(crate) rows: usize,
    /// The limit for all the processes together.
    pub(crate) bytes: u64,
    /// The limit for any one process.
    pub(crate) bytes_each: u64,
}

impl CacheLimits {
    /// A part's first `rows` take `bytes`, and all that this process holds takes `bytes_here`.
    fn check(&self, rows: usize, bytes: u64, bytes_here: u64) -> Result<()> {
        let projected = (bytes as f64 / rows as f64 * self.rows as f64) as u64;
        let is_hopeless =
            rows >= ROWS_TO_PROJECT_FROM && projected / PROJECTION_MARGIN > self.bytes;
        if bytes_here > self.bytes_each || is_hopeless {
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
            megabytes(self.bytes)
        )
    }
}

/// Stores its whole input, and replies with the bytes that it took.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CacheFill {
    pub(crate) key: CacheKey,
    pub(crate) limits: CacheLimits,
}

impl Step for CacheFill {
    const NAME: &'static str = "CacheFillExec";

    fn schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(reply_schema())
    }

    fn execute(
        self: Arc<Self>,
        mut input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let store = self.key.store(&context.resources)?;
        let fill = async move {
            let mut batches = Vec::new();
            let mut rows = 0;
            let mut bytes = 0;
            while let Some(batch) = input.try_next().await? {
                let more = slice_bytes(&batch)? as u64;
                rows += batch.num_rows();
                bytes += more;
                let bytes_here = store.bytes.fetch_add(more, Ordering::Relaxed) + more;
                self.limits.check(rows, bytes, bytes_here)?;
                batches.push(Arc::new(FeatureView::new(batch)));
            }
            store.parts.lock().insert(self.key.part, batches.into());
            reply(&bytes)
        };
        Ok(stream::once(fill).boxed())
    }
}

impl fmt::Display for CacheFill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "limit_bytes={}", self.limits.bytes)
    }
}

/// Emits a filled part's rows in a schedule's batches.
///
/// Its input has no rows, and only says what columns the cache holds.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CacheScan {
    pub(crate) key: CacheKey,
    pub(crate) schedule: Schedule,
    pub(crate) layout: Layout,
    pub(crate) prefetch_bytes: Option<usize>,
}

impl Step for CacheScan {
    const NAME: &'static str = "CacheScanExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(input)
    }

    fn execute(
        self: Arc<Self>,
        _: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let store = self.key.store(&context.resources)?;
        let batches = store.parts.lock().get(&self.key.part).cloned().ok_or_else(lost)?;
        let picks = self.schedule.batches().map(move |positions| Ok(pick(&batches, &positions)));
        Ok(assemble(stream::iter(picks), self.layout.clone(), self.prefetch_bytes, context))
    }
}

impl fmt::Display for CacheScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, for={:?}", self.schedule, self.layout.destination)
    }
}
