//! Notes when each row entered a plan, so that its latency can be told wherever it ends.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::StreamExt;
use pipeline_runtime::process::now;
use serde::{Deserialize, Serialize};

use crate::columns::{BatchStream, with_column};
use crate::step::{Step, StepContext};

/// When a row entered its flow, and when it reached the client again, as [`now`] has them.
pub(crate) const ARRIVED_AT: &str = "arrived_at";
pub(crate) const RECEIVED_AT: &str = "received_at";

pub(crate) fn stamped(rows: &RecordBatch, column: &str, time: u64) -> Result<RecordBatch> {
    with_column(rows, column, Arc::new(UInt64Array::from_value(time, rows.num_rows())))
}

/// `None` unless the batch has stamped rows.
pub(crate) fn seconds_since_stamp(rows: &RecordBatch) -> Option<f64> {
    let stamps = rows.column_by_name(ARRIVED_AT)?.as_primitive_opt::<UInt64Type>()?;
    Some(now().saturating_sub(*stamps.values().first()?) as f64 / 1e9)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Stamp;

impl Step for Stamp {
    const NAME: &'static str = "StampExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(stamped(&RecordBatch::new_empty(input), ARRIVED_AT, 0)?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        _: StepContext,
    ) -> Result<BatchStream> {
        Ok(input.map(|rows| stamped(&rows?, ARRIVED_AT, now())).boxed())
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ARRIVED_AT)
    }
}
