//! Makes a batch of the rows that a step gave, each with its identity and its parent's columns.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, LargeStringArray, RecordBatch,
    StructArray, UInt32Array, UInt64Array, new_null_array,
};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{nullif, take_record_batch};
use arrow::datatypes::{DataType, UInt32Type};
use datafusion::error::Result;
use pipeline_datasets::column::{DURATION, ERROR, ID, OFFSET, TEXT};
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::input::column::INPUT_COLUMNS;

use super::outputs::Outputs;
use crate::columns::{Named, batch, named, set};
use crate::layout::{FEATURES, LENGTH, NUM_SAMPLES, SAMPLE_RATE, VOICE_LENGTHS};
use crate::row_columns::{OUTPUT_PREFIX, errors_are_named};
use crate::step::Rows;

/// One row of a step's output.
pub(super) struct ResultRow<T> {
    /// Its parent's index in the input batch.
    pub(super) parent: usize,
    /// Its number among its parent's parts. A row that failed whole has none.
    pub(super) part: Option<usize>,
    /// Its place in the file, if it is a stretch of its parent.
    pub(super) seconds: Option<Range<f64>>,
    pub(super) outputs: Result<T, String>,
}

impl<T> ResultRow<T> {
    pub(super) fn failed(parent: usize, error: String) -> Self {
        Self { parent, part: None, seconds: None, outputs: Err(error) }
    }
}

/// The features that the step heard are left out.
pub(super) fn assemble<T: Outputs>(
    input: &RecordBatch,
    results: Vec<ResultRow<T>>,
    kind: Rows,
) -> Result<RecordBatch> {
    let mut columns = named(input);
    columns.retain(|(name, _)| ![FEATURES, LENGTH, VOICE_LENGTHS].contains(&name.as_str()));
    if !errors_are_named(input) {
        set(&mut columns, SAMPLE_RATE, new_null_array(&DataType::UInt32, input.num_rows()));
        set(&mut columns, NUM_SAMPLES, new_null_array(&DataType::UInt64, input.num_rows()));
    }
    if kind != Rows::Same {
        let parents = UInt32Array::from_iter_values(results.iter().map(|row| row.parent as u32));
        let rows = take_record_batch(&batch(columns)?, &parents)?;
        columns = named(&rows);
        if kind == Rows::Many {
            name_parts(&mut columns, &rows, results.iter().map(|row| row.part));
            place_parts(
                &mut columns,
                &rows,
                results.iter().map(|row| row.seconds.clone()).collect(),
            )?;
        }
    }
    let errors = results.iter().map(|row| row.outputs.as_ref().err());
    set(&mut columns, ERROR, Arc::new(LargeStringArray::from_iter(errors)));
    for (name, array) in T::columns(results.into_iter().map(|row| row.outputs.ok()).collect()) {
        set(&mut columns, &format!("{OUTPUT_PREFIX}{name}"), array);
    }
    batch(columns)
}

/// `parents` has a copy of its parent for each part. A part of a part keeps the first `source_id`.
fn name_parts(
    columns: &mut Named,
    parents: &RecordBatch,
    numbers: impl Iterator<Item = Option<usize>>,
) {
    if parents.column_by_name(PartColumns::SOURCE_ID).is_none() {
        set(columns, PartColumns::SOURCE_ID, Arc::clone(&parents[ID]));
    }
    let ids = parents[ID].as_string::<i64>().iter().zip(numbers).map(|(id, number)| {
        id.map(|id| number.map_or_else(|| id.into(), |number| format!("{id}#{number}")))
    });
    set(columns, ID, Arc::new(LargeStringArray::from_iter(ids)));
}

/// Gives each part that is a stretch of its parent its own offset, duration and length.
fn place_parts(
    columns: &mut Named,
    parents: &RecordBatch,
    spans: Vec<Option<Range<f64>>>,
) -> Result<()> {
    let is_cut = BooleanArray::from_iter(spans.iter().map(|span| Some(span.is_some())));
    // Sums of seconds leave noise in their last digits, and a nanosecond is far less than a sample.
    let seconds = |of: fn(&Range<f64>) -> f64| {
        let rounded = |span: &Range<f64>| (of(span) * 1e9).round() / 1e9;
        Float64Array::from_iter(spans.iter().map(|span| span.as_ref().map(rounded)))
    };
    let offsets = seconds(|span| span.start);
    let durations = seconds(|span| span.end - span.start);
    let rates = parents[SAMPLE_RATE].as_primitive::<UInt32Type>();
    let samples = |(seconds, rate): (Option<f64>, Option<u32>)| {
        Some((seconds? * f64::from(rate?)).round() as u64)
    };
    let lengths = UInt64Array::from_iter(durations.iter().zip(rates).map(samples));
    set(columns, OFFSET, zip(&is_cut, &offsets, &parents[OFFSET])?);
    set(columns, DURATION, zip(&is_cut, &durations, &parents[DURATION])?);
    set(columns, NUM_SAMPLES, zip(&is_cut, &lengths, &parents[NUM_SAMPLES])?);
    // A recording's transcript is not that of any one stretch of it.
    set(columns, TEXT, nullif(&parents[TEXT], &is_cut)?);

    let Some(own) = parents.column_by_name(INPUT_COLUMNS) else { return Ok(()) };
    let (fields, mut arrays, nulls) = own.as_struct().clone().into_parts();
    for (name, values) in [(OFFSET, offsets), (DURATION, durations)] {
        if let Some((index, _)) = fields.find(name)
            && arrays[index].data_type() == values.data_type()
        {
            arrays[index] = zip(&is_cut, &values, &arrays[index])?;
        }
    }
    let own: ArrayRef =
        Arc::new(StructArray::try_new_with_length(fields, arrays, nulls, own.len())?);
    set(columns, INPUT_COLUMNS, own);
    Ok(())
}
