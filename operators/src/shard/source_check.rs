//! Judges a shard's files on the worker that read them, when another process writes the shard.
//!
//! Only the reader can tell a missing file from a mount that is missing on its own host.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::blame::Evidence;
use super::order::ShardOrder;
use crate::columns::BatchStream;
use crate::step::{Step, StepContext};
use datafusion::execution::SendableRecordBatchStream;

/// It passes its rows on, and fails at their end if the shard must not be committed.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SourceCheck(pub(crate) ShardOrder);

impl Step for SourceCheck {
    const NAME: &'static str = "SourceCheckExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(input)
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let next = move |(mut input, mut evidence): (SendableRecordBatchStream, Evidence)| {
            let check = Arc::clone(&self);
            let storage = context.resources.storage.clone();
            async move {
                if let Some(rows) = input.try_next().await? {
                    evidence.add(&rows, &check.0)?;
                    return Ok(Some((rows, (input, evidence))));
                }
                let confirming =
                    SpawnedTask::spawn_blocking(move || evidence.confirm(&storage, &check.0));
                let confirmed =
                    confirming.join().await.map_err(|error| exec_datafusion_err!("{error}"))?;
                confirmed.map(|()| None)
            }
        };
        Ok(stream::try_unfold((input, Evidence::default()), next).boxed())
    }
}

impl fmt::Display for SourceCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard={}", self.0.empty_receipt.shard)
    }
}
