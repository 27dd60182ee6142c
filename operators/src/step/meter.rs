//! Counts and times any step from the outside, by the rows that go in and those that come out.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, Metric};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use pipeline_datasets::column::{ERROR, ID};
use pipeline_datasets::output::{BusyTime, Counts};
use serde::{Deserialize, Serialize};

use super::log::StepLog;
use crate::columns::BatchStream;
use crate::row_columns::{DROPPED, POSITION};
use crate::timing::metric;

/// The id of a row's first part ends in this.
const FIRST_PART: &str = "#0";

thread_local! {
    /// How long this thread has spent asking metered steps' inputs for rows.
    static IN_INPUTS: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// What a plan node's work counts as.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// The flow's step with this number.
    Step(usize),
    /// Decoding. A row that it fails is a failure of the step that was to hear it, if there is one.
    Decode { for_step: Option<usize> },
}

/// The rows of one position that passed one end of a step.
#[derive(Debug, Clone, Copy, Default)]
struct Passed {
    good: u64,
    failed: u64,
    /// Of the good ones, those that are the first part of their parent.
    first_parts: u64,
}

/// Watches both ends of one step.
#[derive(Debug)]
pub(super) struct Meter {
    role: Role,
    splits_rows: bool,
    metrics: ExecutionPlanMetricsSet,
    /// These two are by position.
    input: Mutex<Vec<Passed>>,
    output: Mutex<Vec<Passed>>,
    /// The time that the step spent while it was being asked for rows, without that of its input.
    inline_time: Mutex<Duration>,
}

impl Meter {
    /// `metrics` are the step's own, in which it notes the work that it does on other threads.
    pub(super) fn new(role: Role, splits_rows: bool, metrics: ExecutionPlanMetricsSet) -> Self {
        Self {
            role,
            splits_rows,
            metrics,
            input: Mutex::default(),
            output: Mutex::default(),
            inline_time: Mutex::default(),
        }
    }

    pub(super) fn watch_input(
        self: Arc<Self>,
        mut input: SendableRecordBatchStream,
    ) -> SendableRecordBatchStream {
        let schema = input.schema();
        let watched = stream::poll_fn(move |context| {
            let before = IN_INPUTS.get();
            let start = Instant::now();
            let next = input.poll_next_unpin(context);
            let next = next.map_ok(|rows| self.note(&self.input, rows));
            // The input's own inputs are a part of this time, and must not count twice.
            IN_INPUTS.set(before + start.elapsed());
            next
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, watched))
    }

    pub(super) fn watch_output(self: Arc<Self>, mut output: BatchStream) -> BatchStream {
        let watched = stream::poll_fn(move |context| {
            let before = IN_INPUTS.get();
            let start = Instant::now();
            let next: std::task::Poll<Option<Result<_>>> = output.poll_next_unpin(context);
            let in_input = IN_INPUTS.get().saturating_sub(before);
            *self.inline_time.lock() += start.elapsed().saturating_sub(in_input);
            next.map_ok(|rows| self.note(&self.output, rows))
        });
        watched.boxed()
    }

    /// Rows that have no position all count as the first's.
    fn note(&self, end: &Mutex<Vec<Passed>>, rows: RecordBatch) -> RecordBatch {
        let texts = |name| rows.column_by_name(name).and_then(|texts| texts.as_string_opt::<i64>());
        let errors = texts(ERROR);
        let ids = texts(ID).filter(|_| self.splits_rows);
        let positions = rows.column_by_name(POSITION);
        let positions = positions.and_then(|positions| positions.as_primitive_opt::<UInt32Type>());
        let mut end = end.lock();
        for row in 0..rows.num_rows() {
            let position = positions.map_or(0, |positions| positions.value(row) as usize);
            if end.len() <= position {
                end.resize(position + 1, Passed::default());
            }
            let passed = &mut end[position];
            match errors.filter(|errors| errors.is_valid(row)) {
                Some(errors) => passed.failed += u64::from(!errors.value(row).starts_with(DROPPED)),
                None => {
                    passed.good += 1;
                    let is_first = ids.is_some_and(|ids| ids.value(row).ends_with(FIRST_PART));
                    passed.first_parts += u64::from(is_first);
                }
            }
        }
        rows
    }

    /// The counts are right once the step's output has ended.
    pub(super) fn add_to(&self, log: &mut StepLog) {
        let is_work = |metric: &&Arc<Metric>| metric::BUSY.contains(&metric.value().name());
        let metrics = self.metrics.clone_inner();
        let nanoseconds = metrics.iter().filter(is_work).map(|metric| metric.value().as_usize());
        let elsewhere = Duration::from_nanos(nanoseconds.sum::<usize>() as u64);
        let time = BusyTime(*self.inline_time.lock() + elsewhere);
        let step = match self.role {
            Role::Step(step) => {
                log.list(step);
                log.times.steps[step] += time;
                step
            }
            Role::Decode { for_step } => {
                log.times.decode += time;
                let Some(step) = for_step else { return };
                step
            }
        };
        let output = self.output.lock();
        for (position, &taken) in self.input.lock().iter().enumerate() {
            let given = output.get(position).copied().unwrap_or_default();
            log.count(step, position, self.counts(taken, given));
        }
    }

    fn counts(&self, taken: Passed, given: Passed) -> Counts {
        let failed = given.failed.saturating_sub(taken.failed);
        if let Role::Decode { .. } = self.role {
            return Counts { took: failed, failed, ..Counts::default() };
        }
        let with_results = match self.splits_rows {
            true => given.first_parts.max(given.good.min(1)),
            false => given.good,
        };
        let dropped = taken.good.saturating_sub(with_results + failed);
        Counts { took: taken.good, gave: given.good, dropped, failed }
    }
}

/// The meters of a plan's nodes in one process, and what its earlier nodes in others have sent.
#[derive(Debug, Default)]
pub(crate) struct Meters {
    here: Mutex<Vec<Arc<Meter>>>,
    received: Mutex<StepLog>,
}

impl Meters {
    pub(super) fn add(&self, meter: Arc<Meter>) {
        self.here.lock().push(meter);
    }

    pub(crate) fn receive(&self, log: &StepLog) {
        self.received.lock().merge(log);
    }

    /// It is complete once the last metered step's output has ended.
    pub(crate) fn read(&self) -> StepLog {
        let mut log = self.received.lock().clone();
        self.here.lock().iter().for_each(|meter| meter.add_to(&mut log));
        log
    }
}
