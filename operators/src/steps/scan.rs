//! Emits a manifest's rows in a schedule's batches. Shuffling happens here, while rows are paths.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::columns::BatchStream;
use crate::schedule::Schedule;
use crate::step::{Step, StepContext};

/// Its input is the rows of the schedule's share, as one batch.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Scan(pub(crate) Schedule);

impl Step for Scan {
    const NAME: &'static str = "ScanExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(input)
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        _: StepContext,
    ) -> Result<BatchStream> {
        let cut = move |rows| {
            let scan = Arc::clone(&self);
            stream::iter(self.0.batches().map(move |positions| scan.0.take(&rows, positions)))
        };
        Ok(input.map_ok(cut).try_flatten().boxed())
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
