//! Words a row's error, so that every step names the row in the same way.

use std::fmt::Display;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use pipeline_datasets::column;

/// A row's error: its line and its path, where it has them, and then the cause.
pub(crate) fn name_failure(rows: &RecordBatch, row: usize, cause: impl Display) -> String {
    let paths = rows[column::PATH].as_string::<i64>();
    let path = paths.is_valid(row).then(|| format!("{}: ", paths.value(row)));
    name_line(rows, row, format_args!("{}{cause}", path.unwrap_or_default()))
}

/// A row's error, where the cause names its own file.
pub(super) fn name_line(rows: &RecordBatch, row: usize, cause: impl Display) -> String {
    let lines = rows[column::LINE].as_primitive::<UInt64Type>();
    let line = lines.is_valid(row).then(|| format!("line {}: ", lines.value(row)));
    format!("{}{cause}", line.unwrap_or_default())
}
