//! Passes on the rows that come from a worker, and names that worker in its errors.

use std::fmt;
use std::sync::Arc;

use super::send_counts::{receive_counts, without_counts};
use crate::columns::BatchStream;
use crate::error::{blamed_worker, from_worker};
use crate::step::{Step, StepContext};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{FutureExt, StreamExt, stream};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Collect {
    pub(super) worker: String,
    /// For a worker that reads from another: the authority of that one's certificate, in PEM.
    pub(super) authority: Option<String>,
}

impl Step for Collect {
    const NAME: &'static str = "CollectExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(without_counts(input))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let next = async |(collect, mut input): (Arc<Self>, SendableRecordBatchStream)| {
            let error = match input.next().await {
                None => return Ok(None),
                Some(Ok(rows)) => return Ok(Some((rows, (collect, input)))),
                Some(Err(error)) => error,
            };
            // When a worker further up dies, the library's own error may overtake the one that names it.
            let named = input.next().now_or_never().flatten().and_then(Result::err);
            let error = named.filter(|named| blamed_worker(named).is_some()).unwrap_or(error);
            Err(from_worker(error, &collect.worker))
        };
        Ok(receive_counts(stream::try_unfold((self, input), next).boxed(), context.meters))
    }
}

impl fmt::Display for Collect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from={}", self.worker)
    }
}
