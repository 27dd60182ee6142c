//! Runs any [`RowStep`] as a [`Step`]: on the process's threads, in order, and in bounded memory.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::{exec_datafusion_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::metrics::{Count, Time};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use pipeline_audio::Features;
use pipeline_datasets::column::ERROR;
use pipeline_runtime::trace;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, oneshot};

use super::RowStep;
use super::input::{InputBatch, InputRow, IsCancelled};
use super::outputs::{self, Outputs};
use super::parts::{Part, RowOutput};
use super::results::{ResultRow, assemble};
use crate::columns::{BatchStream, slices};
use crate::layout::{FEATURES, FeatureView};
use crate::row_columns::{DROPPED, POSITION, errors_are_named};
use crate::step::{Rows, Step, StepContext};
use crate::steps::row_error::name_failure;

/// Parts go on in batches of the usual size, so that later steps can start on a long recording's first.
const PART_BATCH_ROWS: usize = 32;

type OutputsOf<S> = <<S as RowStep>::Output as RowOutput>::Outputs;

#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Driver<S>(S);

#[derive(Clone)]
struct Metrics {
    apply_time: Time,
    failed_rows: Count,
    dropped_rows: Count,
}

impl<S: RowStep> Step for Driver<S> {
    const NAME: &'static str = S::NAME;

    fn rows(&self) -> Rows {
        S::Output::ROWS
    }

    fn hears(&self) -> Option<Features> {
        self.0.hears()
    }

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let check = || {
            self.0.check()?;
            self.0.hears().iter().try_for_each(Features::validate)?;
            Ok(outputs::check::<OutputsOf<S>>()?)
        };
        check()
            .map_err(|cause: super::RowError| plan_datafusion_err!("step {}: {cause}", S::NAME))?;
        let no_rows = RecordBatch::new_empty(input);
        Ok(assemble::<OutputsOf<S>>(&no_rows, Vec::new(), S::Output::ROWS)?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let metrics = Metrics {
            apply_time: context.time("apply_time"),
            failed_rows: context.metric().counter("failed_rows", 0),
            dropped_rows: context.metric().counter("dropped_rows", 0),
        };
        let limits = context.prefetch_limits(None);
        let most_bytes = limits.bytes.min(u32::MAX as usize);
        let room = Arc::new(Semaphore::new(most_bytes));
        let start = move |rows: RecordBatch| {
            let driver = Arc::clone(&self);
            let resources = Arc::clone(&context.resources);
            let room = Arc::clone(&room);
            let metrics = metrics.clone();
            async move {
                let bytes = heard_bytes(&rows).min(most_bytes);
                let permit = Arc::clone(&room).acquire_many_owned(bytes as u32).await;
                let (sender, result) = oneshot::channel();
                resources.pool.spawn(move || {
                    let batch = driver.run_batch(&rows, &metrics, &|| sender.is_closed());
                    drop((rows, permit));
                    _ = sender.send(batch);
                });
                // Asking for more rows gives up this batch's place in the process's memory budget,
                // so a batch that fills all the room is finished first.
                drop(room.acquire().await);
                Ok(result.map(|batch| {
                    batch.map_err(|_| exec_datafusion_err!("step {} panicked", S::NAME))?
                }))
            }
        };
        let cut = |rows: RecordBatch| {
            let size =
                if S::Output::ROWS == Rows::Many { PART_BATCH_ROWS } else { rows.num_rows() };
            stream::iter(slices(rows, size).map(Ok))
        };
        Ok(input.and_then(start).try_buffered(limits.batches).map_ok(cut).try_flatten().boxed())
    }
}

impl<S: RowStep> Driver<S> {
    fn run_batch(
        &self,
        rows: &RecordBatch,
        metrics: &Metrics,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<RecordBatch> {
        let input = InputBatch::new(rows, is_cancelled)?;
        let errors = rows[ERROR].as_string::<i64>();
        let run_row = |index: usize| {
            let fail = |error: String| vec![ResultRow::failed(index, error)];
            if errors.is_valid(index) {
                return match errors_are_named(rows) {
                    true => fail(errors.value(index).into()),
                    false => fail(name_failure(rows, index, errors.value(index))),
                };
            }
            let _timer = metrics.apply_time.timer();
            match self.apply(&input.row(index), index) {
                Ok(parts) if parts.is_empty() => {
                    metrics.dropped_rows.add(1);
                    let is_in_job = rows.column_by_name(POSITION).is_some();
                    if is_in_job { fail(DROPPED.into()) } else { parts }
                }
                Ok(parts) => parts,
                Err(cause) => {
                    metrics.failed_rows.add(1);
                    fail(name_failure(rows, index, format_args!("{}: {cause}", S::NAME)))
                }
            }
        };
        let results = (0..rows.num_rows()).into_par_iter().flat_map_iter(run_row).collect();
        assemble(rows, results, S::Output::ROWS)
    }

    fn apply(
        &self,
        row: &InputRow<'_>,
        parent: usize,
    ) -> Result<Vec<ResultRow<OutputsOf<S>>>, String> {
        if row.is_cancelled() {
            return Err("cancelled".into());
        }
        let applied =
            trace::within(S::NAME, || catch_unwind(AssertUnwindSafe(|| self.0.apply(row))));
        let output = applied.map_err(describe_panic)?.map_err(|error| error.to_string())?;
        let place = |(number, Part { seconds, outputs })| {
            let seconds = seconds.map(|seconds| row.place_in_file(&seconds)).transpose()?;
            Ok(ResultRow { parent, part: Some(number), seconds, outputs: Ok(outputs) })
        };
        output.into_parts().into_iter().enumerate().map(place).collect()
    }
}

fn heard_bytes(rows: &RecordBatch) -> usize {
    rows.column_by_name(FEATURES).map_or(0, |_| FeatureView::new(rows.clone()).used_bytes())
}

fn describe_panic(payload: Box<dyn Any + Send>) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(payload.downcast_ref::<&str>().copied());
    format!("it panicked: {}", message.unwrap_or("with no message"))
}

impl<S: RowStep> fmt::Display for Driver<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = OutputsOf::<S>::columns(Vec::new());
        let names = Vec::from_iter(columns.iter().map(|(name, _)| *name));
        write!(f, "rows={:?}, outputs=[{}]", S::Output::ROWS, names.join(", "))
    }
}
