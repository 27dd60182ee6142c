//! Marks the rows that a SQL step fails or drops.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, LargeStringArray, RecordBatch};
use arrow::compute::{filter_record_batch, nullif};
use datafusion::error::Result;
use pipeline_datasets::column::ERROR;

use super::expression::Fault;
use crate::columns::{batch, named, set, with_column};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::{DROPPED, POSITION};
use crate::row_error::name_failure;

/// Gives each row that has a fault its error, and takes its counts away.
pub(super) fn fail_rows(rows: &RecordBatch, label: &str, faults: &[Fault]) -> Result<RecordBatch> {
    if faults.is_empty() {
        return Ok(rows.clone());
    }
    let earlier = rows[ERROR].as_string::<i64>().iter();
    let mut errors = Vec::from_iter(earlier.map(|error| error.map(String::from)));
    let mut has_failed = vec![false; rows.num_rows()];
    for (row, cause) in faults {
        errors[*row] = Some(name_failure(rows, *row, format_args!("{label}: {cause}")));
        has_failed[*row] = true;
    }
    let has_failed = BooleanArray::from(has_failed);
    let mut columns = named(rows);
    set(&mut columns, ERROR, Arc::new(LargeStringArray::from(errors)));
    for name in [SAMPLE_RATE, NUM_SAMPLES] {
        set(&mut columns, name, nullif(&rows[name], &has_failed)?);
    }
    batch(columns)
}

/// Drops the other rows. Those that have positions are only marked, since their sink counts them.
pub(super) fn keep_rows(rows: &RecordBatch, keeps: &BooleanArray) -> Result<RecordBatch> {
    if rows.column_by_name(POSITION).is_none() {
        return Ok(filter_record_batch(rows, keeps)?);
    }
    let errors = rows[ERROR].as_string::<i64>().iter().zip(keeps.values());
    let errors = errors.map(|(error, is_kept)| if is_kept { error } else { Some(DROPPED) });
    with_column(rows, ERROR, Arc::new(LargeStringArray::from_iter(errors)))
}
