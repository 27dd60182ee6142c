//! Gives each row its file's rate and length, for SQL that needs them before any audio is decoded.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{AsArray, LargeStringArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::StreamExt;
use pipeline_datasets::column::{DURATION, ERROR};
use pipeline_datasets::input::column::INPUT_COLUMNS;
use serde::{Deserialize, Serialize};

use super::info::{HEAD_BYTES, read};
use super::row_source::{FileCounts, ObjectRequests, RowSource};
use crate::columns::{BatchStream, batch, named, set};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::prefetch::prefetch;
use crate::resources::Resources;
use crate::row_columns::outputs_of;
use crate::row_error::with_named_errors;
use crate::step::{Step, StepContext};

const NO_AUDIO: &str = "a step needs the length or rate of its audio, and no audio is read for it";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Measure {
    /// Whether no file need be opened if the rows have a `duration` column, since no step tests that.
    pub(crate) trusts_column: bool,
}

/// A row's sample rate and its number of samples, if it has audio; or its error.
type Length = std::result::Result<Option<(u32, u64)>, String>;

impl Step for Measure {
    const NAME: &'static str = "MeasureExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(with_lengths(&with_named_errors(&RecordBatch::new_empty(input))?, &[])?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        if self.trusts_column && has_duration_column(&RecordBatch::new_empty(input.schema())) {
            return Ok(input.map(|rows| batch(named(&with_named_errors(&rows?)?))).boxed());
        }
        let limits = context.prefetch_limits(None);
        let counts = FileCounts::new(&context);
        Ok(prefetch(input, limits, move |rows: RecordBatch, mut ticket| {
            let resources = Arc::clone(&context.resources);
            let counts = counts.clone();
            ticket.measure(0);
            tokio::task::spawn_blocking(move || {
                let cancelled = ticket.cancelled();
                let is_cancelled = || cancelled.load(Ordering::Relaxed);
                ticket.finish(measure(&rows, &resources, &counts, is_cancelled));
            });
        }))
    }
}

fn measure(
    rows: &RecordBatch,
    resources: &Resources,
    counts: &FileCounts,
    is_cancelled: impl Fn() -> bool,
) -> Result<RecordBatch> {
    let rows = &with_named_errors(rows)?;
    let ahead = ObjectRequests::default();
    let source = RowSource::new(rows, &resources.storage, counts, HEAD_BYTES, ahead);
    let has_column = has_duration_column(rows);
    let length = |row: usize| -> Length {
        match (source.error(row), source.stored(row)) {
            (Some(error), _) => Err(error.into()),
            (None, Some(stored)) => Ok(Some((stored.sample_rate, stored.num_samples as u64))),
            _ if is_cancelled() || source.has_outage() => Ok(None),
            _ if source.has_audio(row) => match read(&source, row, resources, counts) {
                Ok(info) => Ok(Some((info.sample_rate, info.num_samples))),
                Err(cause) => Err(source.failure(row, cause)),
            },
            _ if has_column => Ok(None),
            _ => Err(source.failure(row, NO_AUDIO)),
        }
    };
    let lengths = Vec::from_iter((0..rows.num_rows()).map(length));
    source.check()?;
    source.stamp(with_lengths(rows, &lengths)?)
}

/// A table with no audio may have durations all the same.
pub(crate) fn has_duration_column(rows: &RecordBatch) -> bool {
    let is_duration = |name: &str| name.eq_ignore_ascii_case(DURATION);
    let own = rows.column_by_name(INPUT_COLUMNS).map(|own| own.as_struct().column_names());
    own.unwrap_or_default().into_iter().any(is_duration)
        || outputs_of(rows).iter().any(|(name, _)| is_duration(name))
}

fn with_lengths(rows: &RecordBatch, lengths: &[Length]) -> Result<RecordBatch> {
    let known = || lengths.iter().map(|length| *length.as_ref().ok()?);
    let errors = LargeStringArray::from_iter(lengths.iter().map(|length| length.as_ref().err()));
    let rates = UInt32Array::from_iter(known().map(|length| length.map(|(rate, _)| rate)));
    let samples = UInt64Array::from_iter(known().map(|length| length.map(|(_, samples)| samples)));
    let mut columns = named(rows);
    set(&mut columns, ERROR, Arc::new(errors));
    set(&mut columns, SAMPLE_RATE, Arc::new(rates));
    set(&mut columns, NUM_SAMPLES, Arc::new(samples));
    batch(columns)
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("headers first")
    }
}
