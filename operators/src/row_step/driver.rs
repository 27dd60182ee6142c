//! Runs any [`RowStep`] as a [`Step`]: on the process's threads, in order, and in bounded memory.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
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
use crate::columns::{BatchStream, Named};
use crate::layout::{FEATURES, FeatureView};
use crate::results::{Given, Results};
use crate::step::{Rows, Step, StepContext};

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
        Results::schema(input, S::Output::ROWS, columns_of::<S>(Vec::new()))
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
        let cut = |results: Results| stream::iter(results.into_batches());
        Ok(input.and_then(start).try_buffered(limits.batches).map_ok(cut).try_flatten().boxed())
    }
}

impl<S: RowStep> Driver<S> {
    fn run_batch(
        &self,
        rows: &RecordBatch,
        metrics: &Metrics,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<Results> {
        let input = InputBatch::new(rows, is_cancelled)?;
        let errors = &rows[ERROR];
        let run_row = |index: usize| {
            if errors.is_valid(index) {
                return Ok(Vec::new());
            }
            let _timer = metrics.apply_time.timer();
            self.apply(&input.row(index))
        };
        let outcomes: Vec<_> = (0..rows.num_rows()).into_par_iter().map(run_row).collect();
        let counts =
            outcomes.iter().map(|parts| parts.as_ref().map(Vec::len).map_err(Clone::clone));
        let counts = counts.collect();
        let parts = outcomes.into_iter().flatten().flatten();
        let (spans, outputs) = parts.map(|part| (part.seconds, Some(part.outputs))).unzip();
        let given = Given { counts, spans, columns: columns_of::<S>(outputs) };
        let results = Results::new(rows, S::NAME, S::Output::ROWS, given)?;
        metrics.failed_rows.add(results.failed_rows);
        metrics.dropped_rows.add(results.dropped_rows);
        Ok(results)
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<Vec<Part<OutputsOf<S>>>, String> {
        if row.is_cancelled() {
            return Err("cancelled".into());
        }
        let applied =
            trace::within(S::NAME, || catch_unwind(AssertUnwindSafe(|| self.0.apply(row))));
        Ok(applied.map_err(describe_panic)?.map_err(|error| error.to_string())?.into_parts())
    }
}

fn columns_of<S: RowStep>(outputs: Vec<Option<OutputsOf<S>>>) -> Named {
    Outputs::columns(outputs).into_iter().map(|(name, values)| (name.into(), values)).collect()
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
