//! From the engine's columns to those that a user sees.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::compute::{cast, is_not_null, nullif};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::{WARNING, WRITTEN};
use pipeline_datasets::input::unique_name;
use pipeline_datasets::output::table;

use crate::layout::{FEATURES, LENGTH, NUM_SAMPLES, SAMPLE_RATE};

/// A row's place in its piece of the input (`UInt32`).
pub(super) const POSITION: &str = "position";

pub(super) type Named = Vec<(String, ArrayRef)>;

/// The input's own columns. One with a `reserved` name gets `input_` before it.
pub(crate) fn own_columns(
    rows: &RecordBatch,
    reserved: &[&str],
) -> Result<Vec<(String, ArrayRef)>> {
    let written = rows[WRITTEN].as_struct();
    let names = written.column_names();
    let column = |(name, array): (&&str, &ArrayRef)| {
        let is_reserved = reserved.iter().any(|reserved| reserved.eq_ignore_ascii_case(name));
        let taken = if is_reserved { [reserved, &names].concat() } else { Vec::new() };
        let array = match array.data_type() {
            DataType::LargeUtf8 => cast(array, &DataType::Utf8)?,
            _ => Arc::clone(array),
        };
        Ok((unique_name(name, &taken, |name| format!("input_{name}")), array))
    };
    names.iter().zip(written.columns()).map(column).collect()
}

/// The output's columns that are known before decoding.
pub(super) fn before_decoding(rows: &RecordBatch) -> Result<Named> {
    let mut columns = vec![(table::ID.into(), cast(&rows[column::ID], &DataType::Utf8)?)];
    columns.extend(own_columns(rows, &table::NAMES)?);
    columns.push((table::TEXT.into(), cast(&rows[column::TEXT], &DataType::Utf8)?));
    Ok(columns)
}

/// The output's columns, from Decode's. `features` is third from last.
pub(super) fn after_decoding(rows: &RecordBatch) -> Result<Named> {
    let failed = is_not_null(&rows[column::ERROR])?;
    let (frame, offsets, frames, _) = rows[FEATURES].as_list::<i32>().clone().into_parts();
    let features = ListArray::try_new(frame, offsets, frames, Some((!failed.values()).into()))?;
    let count = |name| cast(&rows[name], &DataType::Int64);
    let added = [
        (table::SAMPLE_RATE, count(SAMPLE_RATE)?),
        (table::NUM_SAMPLES, count(NUM_SAMPLES)?),
        (table::NUM_FRAMES, nullif(&count(LENGTH)?, &failed)?),
        (table::FEATURES, Arc::new(features)),
        (table::ERROR, cast(&rows[column::ERROR], &DataType::Utf8)?),
        (table::WARNING, cast(&rows[WARNING], &DataType::Utf8)?),
    ];
    let mut columns = before_decoding(rows)?;
    columns.extend(added.map(|(name, array)| (name.into(), array)));
    Ok(columns)
}

pub(super) fn batch(columns: Named) -> Result<RecordBatch> {
    let nullable = columns.into_iter().map(|(name, array)| (name, array, true));
    Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
}

pub(super) fn named(rows: &RecordBatch) -> Named {
    let names = rows.schema_ref().fields().iter().map(|field| field.name().clone());
    names.zip(rows.columns().iter().cloned()).collect()
}
