//! Emits the rows that it was given, in order, whichever task it is in.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::physical_plan::execution_plan::EvaluationType;
use futures::{StreamExt, stream};

use super::{BatchStream, Operator, Run};

#[derive(Debug)]
pub(crate) struct PieceScan {
    pub(crate) rows: RecordBatch,
    pub(crate) batch_size: usize,
}

pub(crate) fn slices(rows: RecordBatch, size: usize) -> impl Iterator<Item = RecordBatch> {
    let len = rows.num_rows();
    (0..len).step_by(size.max(1)).map(move |start| rows.slice(start, size.min(len - start)))
}

impl Operator for PieceScan {
    const NAME: &'static str = "PieceScanExec";
    const EVALUATION: EvaluationType = EvaluationType::Lazy;

    fn schema(&self, _: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(self.rows.schema())
    }

    fn execute(self: Arc<Self>, _: Run) -> Result<BatchStream> {
        Ok(stream::iter(slices(self.rows.clone(), self.batch_size).map(Ok)).boxed())
    }
}

impl fmt::Display for PieceScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={}, batch_size={}", self.rows.num_rows(), self.batch_size)
    }
}
