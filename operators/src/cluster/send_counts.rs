//! Carries the steps' counts over the network, as one more row after all the others.
//!
//! A shard's receipt must hold the counts of every process, so they can't wait for the plan's metrics.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, LargeStringArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use serde::{Deserialize, Serialize};

use crate::columns::BatchStream;
use crate::step::{Meters, Step, StepContext};

/// It is the last column. The last row has a log there, as JSON, and is null in every other.
const STEP_LOG: &str = "step_log";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SendCounts;

impl Step for SendCounts {
    const NAME: &'static str = "SendCountsExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let fields = input.fields().iter().map(|field| Field::clone(field).with_nullable(true));
        let log = Field::new(STEP_LOG, DataType::LargeUtf8, true);
        Ok(Arc::new(Schema::new(Vec::from_iter(fields.chain([log])))))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let schema = context.schema();
        let widened = input.map(move |rows| {
            let (_, mut columns, len) = rows?.into_parts();
            columns.push(new_null_array(&DataType::LargeUtf8, len));
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
        });
        Ok(widened.chain(stream::once(async move { last_row(&context) })).boxed())
    }
}

fn last_row(context: &StepContext) -> Result<RecordBatch> {
    let log = serde_json::json!(context.meters.read()).to_string();
    let others = context.schema.fields().iter().filter(|field| field.name() != STEP_LOG);
    let mut columns = Vec::from_iter(others.map(|field| new_null_array(field.data_type(), 1)));
    columns.push(Arc::new(LargeStringArray::from(vec![log])));
    Ok(RecordBatch::try_new(context.schema(), columns)?)
}

/// The columns that [`receive_counts`] leaves.
pub(super) fn without_counts(schema: SchemaRef) -> SchemaRef {
    match schema.fields().split_last() {
        Some((last, others)) if last.name() == STEP_LOG => Arc::new(Schema::new(others.to_vec())),
        _ => schema,
    }
}

/// Takes any counts out of the rows from another process, and gives them to `meters`.
pub(super) fn receive_counts(rows: BatchStream, meters: Arc<Meters>) -> BatchStream {
    let take = move |mut rows: RecordBatch| -> Result<_> {
        let Some((index, _)) = rows.schema_ref().fields().find(STEP_LOG) else {
            return Ok(Some(rows));
        };
        let logs = rows.remove_column(index);
        let Some(last) = logs.len().checked_sub(1).filter(|&last| logs.is_valid(last)) else {
            return Ok(Some(rows));
        };
        let log = serde_json::from_str(logs.as_string::<i64>().value(last));
        meters.receive(&log.map_err(|error| exec_datafusion_err!("the steps' counts: {error}"))?);
        Ok((last > 0).then(|| rows.slice(0, last)))
    };
    rows.try_filter_map(move |rows| future::ready(take(rows))).boxed()
}

impl fmt::Display for SendCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(STEP_LOG)
    }
}
