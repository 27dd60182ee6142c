//! Makes decoding eager in a flow that reads each row once: it takes batches as fast as they come,
//! and holds them for the later steps, as far as its memory allows.

use std::fmt;
use std::sync::Arc;

use crate::columns::{BatchStream, slice_bytes};
use crate::step::{Step, StepContext};
use arrow::datatypes::SchemaRef;
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc};

/// A semaphore takes its permits as 32-bit counts, so they are of this many bytes.
const UNIT_BYTES: usize = 1 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DecodeAhead {
    /// A batch that is larger than this is held alone.
    pub(crate) limit_bytes: usize,
}

impl Step for DecodeAhead {
    const NAME: &'static str = "DecodeAheadExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(input)
    }

    fn execute(
        self: Arc<Self>,
        mut input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let units = (self.limit_bytes / UNIT_BYTES).clamp(1, u32::MAX as usize);
        let room = Arc::new(Semaphore::new(units));
        let peak_bytes = context.metric().gauge("peak_held_bytes", 0);
        let (sender, held) = mpsc::unbounded_channel();
        let filling = SpawnedTask::spawn(async move {
            while let Some(rows) = input.try_next().await? {
                let needs = slice_bytes(&rows)?.div_ceil(UNIT_BYTES).min(units);
                let permit = Arc::clone(&room).acquire_many_owned(needs as u32).await;
                peak_bytes.set_max((units - room.available_permits()) * UNIT_BYTES);
                _ = sender.send((rows, permit));
            }
            Ok::<_, DataFusionError>(())
        });
        let batches = stream::try_unfold((held, filling), async |(mut held, filling)| {
            let Some((rows, _permit)) = held.recv().await else {
                let ended =
                    filling.join().await.map_err(|error| exec_datafusion_err!("{error}"))?;
                return ended.map(|()| None);
            };
            Ok(Some((rows, (held, filling))))
        });
        Ok(batches.boxed())
    }
}

impl fmt::Display for DecodeAhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "limit_bytes={}", self.limit_bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use arrow::array::{RecordBatch, UInt8Array};
    use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
    use pipeline_datasets::storage::Storage;
    use pipeline_runtime::models::Models;

    use super::*;
    use crate::resources::Resources;

    #[tokio::test]
    async fn it_goes_as_far_ahead_as_its_memory_allows_and_no_further() {
        let kilobyte = Arc::new(UInt8Array::from(vec![0; 1024]));
        let batch = RecordBatch::try_from_iter([("bytes", kilobyte as _)]).unwrap();
        let taken = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&taken);
        let endless = stream::repeat(batch.clone()).map(move |batch| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(batch)
        });
        let context = StepContext {
            schema: batch.schema(),
            resources: Resources::new(Some(1), Storage::default(), Models::default()).unwrap(),
            metrics: Default::default(),
            meters: Arc::default(),
        };
        let input = Box::pin(RecordBatchStreamAdapter::new(batch.schema(), endless));
        let mut held =
            Arc::new(DecodeAhead { limit_bytes: 10 << 10 }).execute(input, context).unwrap();
        for consumed in 0..3 {
            // This runtime has one thread, so the filling goes as far as it can meanwhile.
            tokio::task::yield_now().await;
            assert_eq!(taken.load(Ordering::Relaxed), consumed + 10 + 1);
            held.try_next().await.unwrap();
        }
    }
}
