//! A batch as SQL sees it: under the names of a job's table, and with each row's real `duration`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch, StructArray, new_null_array};
use arrow::compute::kernels::numeric::div;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::plan_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use pipeline_datasets::input::column::{INPUT_COLUMNS, WARNING};
use pipeline_datasets::output::table::{NUM_SAMPLES, SAMPLE_RATE, TEXT};

use crate::columns::{Named, batch, named};
use crate::row_columns::OUTPUT_PREFIX;
use crate::row_error::with_named_errors;
use crate::shard::lengths::{as_seconds, corrected};
use crate::shard::table::{after_decoding, before_decoding, output_names};

/// The audio's length in seconds. An input's column of this name stands for it if it agrees.
pub(super) const DURATION: &str = "duration";

/// `rows` with all that a job's table is made from, which a first step may have to add.
pub(super) fn readied(rows: &RecordBatch) -> Result<RecordBatch> {
    let mut columns = named(&with_named_errors(rows)?);
    if rows.column_by_name(INPUT_COLUMNS).is_none() {
        let none = StructArray::new_empty_fields(rows.num_rows(), None);
        columns.push((INPUT_COLUMNS.into(), Arc::new(none)));
    }
    if rows.column_by_name(WARNING).is_none() {
        columns.push((WARNING.into(), new_null_array(&DataType::LargeUtf8, rows.num_rows())));
    }
    batch(columns)
}

/// The columns that are known before decoding, with any `real` lengths. `outputs` names those that
/// steps will have added.
pub(super) fn undecoded(
    rows: &RecordBatch,
    outputs: &[String],
    real: Option<&Float64Array>,
) -> Result<RecordBatch> {
    with_lengths(before_decoding(rows, outputs)?, real)
}

/// The columns that a step sees.
pub(super) fn as_decoded(rows: &RecordBatch) -> Result<RecordBatch> {
    let mut columns = after_decoding(rows)?;
    if output_names(rows).iter().any(|name| is_duration(name)) {
        return with_lower_case(columns);
    }
    let real = decoded_seconds(&columns)?;
    if !columns.iter().any(|(name, _)| is_duration(name)) {
        columns.push((DURATION.into(), Arc::new(real.clone())));
    }
    with_lengths(columns, Some(&real))
}

/// Corrects a `duration` column by the `real` lengths.
pub(super) fn with_lengths(mut columns: Named, real: Option<&Float64Array>) -> Result<RecordBatch> {
    for (_, stated) in columns.iter_mut().filter(|(name, _)| is_duration(name)) {
        // A column of another kind, such as a time, is no stated length.
        let kind = stated.data_type();
        if kind.is_numeric() || kind.is_string() || kind.is_null() {
            let unknown = Float64Array::new_null(stated.len());
            *stated = corrected(stated, real.unwrap_or(&unknown))?;
        }
    }
    with_lower_case(columns)
}

/// The lengths of the rows of a job's table.
pub(super) fn decoded_seconds(columns: &Named) -> Result<Float64Array> {
    let table = batch(columns.clone())?;
    let samples = as_seconds(&table[NUM_SAMPLES])?;
    let seconds: ArrayRef = div(&samples, &as_seconds(&table[SAMPLE_RATE])?)?;
    Ok(seconds.as_primitive::<Float64Type>().clone())
}

pub(super) fn is_duration(name: &str) -> bool {
    name.eq_ignore_ascii_case(DURATION)
}

/// SQL reads a name that is not in quotes as lower case.
fn with_lower_case(mut columns: Named) -> Result<RecordBatch> {
    for (name, array) in columns.clone() {
        let lower = name.to_ascii_lowercase();
        if columns.iter().all(|(known, _)| *known != lower) {
            columns.push((lower, array));
        }
    }
    batch(columns)
}

/// Where `name` is among `names`: as it is spelled, or else in another case.
pub(super) fn position(names: &[String], name: &str) -> Option<usize> {
    let exact = names.iter().position(|known| known == name);
    exact.or_else(|| names.iter().position(|known| known.eq_ignore_ascii_case(name)))
}

/// The table's names for the input's own columns, in their order.
pub(super) fn own_columns(rows: &RecordBatch) -> Result<Named> {
    let mut columns = before_decoding(rows, &output_names(rows))?;
    // They lie between `id` and `text`.
    columns.pop();
    Ok(columns.split_off(1))
}

/// Moves any output named `text` before the others. Exports take all the columns before a table's
/// `text` for the input's, and rename those that seem to describe its audio.
pub(super) fn put_text_first(columns: &mut Named) {
    let first = columns.iter().position(|(name, _)| name.starts_with(OUTPUT_PREFIX));
    let text = columns.iter().position(|(name, _)| name.strip_prefix(OUTPUT_PREFIX) == Some(TEXT));
    if let Some((first, text)) = first.zip(text) {
        columns[first..=text].rotate_right(1);
    }
}

/// How the error for a column that does not exist starts.
pub(super) fn no_column(name: &str) -> String {
    format!("there is no column {:?}", name.to_lowercase())
}

pub(super) fn unknown_column(name: &str, shown: &RecordBatch) -> DataFusionError {
    let mut known: Vec<&str> = Vec::new();
    for field in shown.schema_ref().fields() {
        if !known.iter().any(|name| name.eq_ignore_ascii_case(field.name())) {
            known.push(field.name());
        }
    }
    plan_datafusion_err!("{} at this step, which has {}", no_column(name), known.join(", "))
}
