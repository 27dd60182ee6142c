//! Parts that are a stretch of their parent's audio.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch, StructArray, UInt64Array,
};
use arrow::compute::kernels::zip::zip;
use arrow::compute::nullif;
use arrow::datatypes::{ArrowPrimitiveType, Float64Type, UInt32Type, UInt64Type};
use datafusion::error::Result;
use pipeline_datasets::column::{DURATION, OFFSET, PATH, TEXT};
use pipeline_datasets::input::column::{AUDIO_FILE, INPUT_COLUMNS, MORE_VOICES, STORED};

use crate::columns::{Named, set};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::GENERATED;

/// Where a stretch of a row is in its file. One that runs past the row's end stops there.
pub(super) fn place_in_file(
    rows: &RecordBatch,
    row: usize,
    seconds: &Range<f64>,
) -> Result<Range<f64>, String> {
    let has = |name| rows.column_by_name(name).is_some();
    let is_held = rows.column_by_name(AUDIO_FILE).is_some_and(|files| files.is_valid(row));
    let has_file = is_held || rows[PATH].is_valid(row);
    if !has_file || [GENERATED, STORED, MORE_VOICES].into_iter().any(has) {
        return Err(
            "only an audio file can be cut; have one job write the audio, and another cut it"
                .into(),
        );
    }
    let samples = number::<UInt64Type>(rows, NUM_SAMPLES, row);
    let decoded = samples.zip(number::<UInt32Type>(rows, SAMPLE_RATE, row));
    let decoded = decoded.map(|(samples, rate)| samples as f64 / f64::from(rate));
    let stated = number::<Float64Type>(rows, DURATION, row);
    let length = decoded.into_iter().chain(stated).fold(f64::INFINITY, f64::min);
    let Range { start, end } = *seconds;
    if end.is_nan() {
        return Err("a part needs both an offset and a duration, or neither".into());
    }
    if !(0.0 <= start && start < end && end.is_finite()) {
        return Err(format!("a part can't be from {start} s to {end} s"));
    }
    if start >= length {
        return Err(format!("a part starts at {start} s, and the row is {length} s long"));
    }
    let offset = number::<Float64Type>(rows, OFFSET, row).unwrap_or(0.0);
    Ok(offset + start..offset + end.min(length))
}

fn number<T: ArrowPrimitiveType>(rows: &RecordBatch, name: &str, row: usize) -> Option<T::Native> {
    let numbers = rows.column_by_name(name)?.as_primitive::<T>();
    numbers.is_valid(row).then(|| numbers.value(row))
}

/// Gives each part that is a stretch of its parent its own offset, duration and length.
pub(super) fn place_parts(
    columns: &mut Named,
    parents: &RecordBatch,
    spans: &[Option<Range<f64>>],
) -> Result<()> {
    if spans.iter().all(Option::is_none) {
        return Ok(());
    }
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
