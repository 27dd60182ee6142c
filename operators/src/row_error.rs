//! Words a row's error, so that every step names the row in the same way.

use std::fmt::Display;
use std::sync::Arc;

use arrow::array::{Array, AsArray, LargeStringArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, UInt64Type};
use datafusion::error::Result;
use pipeline_datasets::column;

use crate::columns::{batch, named, set};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::errors_are_named;

/// Names each row in the error that its input gave it, unless an earlier step has.
pub(crate) fn with_named_errors(rows: &RecordBatch) -> Result<RecordBatch> {
    if errors_are_named(rows) {
        return Ok(rows.clone());
    }
    let errors = rows[column::ERROR].as_string::<i64>().iter().enumerate();
    let errors = errors.map(|(row, cause)| Some(name_failure(rows, row, cause?)));
    let mut columns = named(rows);
    set(&mut columns, column::ERROR, Arc::new(LargeStringArray::from_iter(errors)));
    set(&mut columns, SAMPLE_RATE, new_null_array(&DataType::UInt32, rows.num_rows()));
    set(&mut columns, NUM_SAMPLES, new_null_array(&DataType::UInt64, rows.num_rows()));
    batch(columns)
}

/// A row's error: its line and its path, where it has them, and then the cause.
pub(crate) fn name_failure(rows: &RecordBatch, row: usize, cause: impl Display) -> String {
    let paths = rows[column::PATH].as_string::<i64>();
    let path = paths.is_valid(row).then(|| format!("{}: ", paths.value(row)));
    name_line(rows, row, format_args!("{}{cause}", path.unwrap_or_default()))
}

/// A row's error, where the cause names its own file.
pub(crate) fn name_line(rows: &RecordBatch, row: usize, cause: impl Display) -> String {
    let lines = rows[column::LINE].as_primitive::<UInt64Type>();
    let line = lines.is_valid(row).then(|| format!("line {}: ", lines.value(row)));
    format!("{}{cause}", line.unwrap_or_default())
}

/// A row's error, now that the row is on that `line`.
pub(crate) fn on_line(error: &str, line: Option<u64>) -> String {
    let named = error.strip_prefix("line ").and_then(|rest| rest.split_once(": "));
    match named.filter(|(number, _)| number.parse::<u64>().is_ok()).zip(line) {
        Some(((_, cause), line)) => format!("line {line}: {cause}"),
        None => error.into(),
    }
}
