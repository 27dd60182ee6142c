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
