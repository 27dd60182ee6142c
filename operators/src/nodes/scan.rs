//! Emits a manifest's rows in a schedule's batches. Shuffling happens here, while rows are paths.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::physical_plan::execution_plan::EvaluationType;
use futures::{StreamExt, stream};

use super::{BatchStream, Operator, Run};
use crate::schedule::Schedule;

#[derive(Debug)]
pub(crate) struct Scan {
    /// The rows of the task's own share.
    pub(crate) rows: RecordBatch,
    pub(crate) schedule: Schedule,
}

impl Operator for Scan {
    const NAME: &'static str = "ScanExec";
    const EVALUATION: EvaluationType = EvaluationType::Lazy;

    fn schema(&self, _: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(self.rows.schema())
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<BatchStream> {
        let batches = self.schedule.batches(run.share).map(move |positions| {
            match self.schedule.is_in_order() {
                false => Ok(take_record_batch(&self.rows, &UInt32Array::from(positions))?),
                true => Ok(self.rows.slice(positions[0] as usize, positions.len())),
            }
        });
        Ok(stream::iter(batches).boxed())
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={}, {}", self.rows.num_rows(), self.schedule)
    }
}
