//! Notes when each row entered a plan, so that its latency can be told wherever it ends.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::error::Result;
use datafusion::physical_plan::execution_plan::EvaluationType;
use futures::StreamExt;

use super::{BatchStream, Operator, Run, required_input};
use crate::columns::{batch, named, set};

pub(crate) const ARRIVED_AT: &str = "arrived_at";

/// Nanoseconds on the wall clock, which is the only one that hosts share.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// `None` unless the batch has stamped rows.
pub(crate) fn seconds_since_stamp(rows: &RecordBatch) -> Option<f64> {
    let stamps = rows.column_by_name(ARRIVED_AT)?.as_primitive_opt::<UInt64Type>()?;
    Some(now().saturating_sub(*stamps.values().first()?) as f64 / 1e9)
}

#[derive(Debug)]
pub(crate) struct Stamp;

fn stamped(rows: &RecordBatch) -> Result<RecordBatch> {
    let mut columns = named(rows);
    set(&mut columns, ARRIVED_AT, Arc::new(UInt64Array::from_value(now(), rows.num_rows())));
    batch(columns)
}

impl Operator for Stamp {
    const NAME: &'static str = "StampExec";
    const EVALUATION: EvaluationType = EvaluationType::Lazy;

    fn schema(&self, input: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(stamped(&RecordBatch::new_empty(required_input(input)?))?.schema())
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        Ok(run.only_input()?.map(|rows| stamped(&rows?)).boxed())
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ARRIVED_AT)
    }
}
