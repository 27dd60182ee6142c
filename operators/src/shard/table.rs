//! From the engine's columns to those that a user sees.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::compute::kernels::numeric::div;
use arrow::compute::{cast, is_not_null, nullif};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::{INPUT_COLUMNS, WARNING};
use pipeline_datasets::input::{as_declared, names_beside_new_audio, unique_name};
use pipeline_datasets::output::table;

use crate::columns::{Named, batch, named, set};
use crate::layout::{FEATURES, LENGTH, NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::{outputs_of, typed_ids};
use crate::row_error::with_named_errors;
use crate::steps::infer::SPOOLED;

/// The input's own columns. One with a `reserved` name gets `input_` before it.
pub(crate) fn own_columns(
    rows: &RecordBatch,
    reserved: &[&str],
) -> Result<Vec<(String, ArrayRef)>> {
    let written = rows[INPUT_COLUMNS].as_struct();
    let names = written.column_names();
    let column = |(field, array): (&FieldRef, &ArrayRef)| {
        let name = field.name();
        let is_reserved = reserved.iter().any(|reserved| reserved.eq_ignore_ascii_case(name));
        let taken = if is_reserved { [reserved, &names].concat() } else { Vec::new() };
        let array = as_declared(field, array)?;
        Ok((unique_name(name, &taken, |name| format!("input_{name}")), array))
    };
    written.fields().iter().zip(written.columns()).map(column).collect()
}

/// The output's columns that are known before decoding. `outputs` names those that models will add.
pub(crate) fn before_decoding(rows: &RecordBatch, outputs: &[String]) -> Result<Named> {
    // To a model that makes frames, this name is the length that a row asks for.
    let has_frames =
        table::FRAME_COLUMNS.iter().all(|name| outputs.iter().any(|output| output == name));
    let ours = table::NAMES.into_iter().filter(|&name| !has_frames || name != table::NUM_FRAMES);
    let reserved: Vec<&str> = ours.chain(outputs.iter().map(String::as_str)).collect();
    let ids = match typed_ids(rows) {
        Some(ids) => Arc::clone(ids),
        None => cast(&rows[column::ID], &DataType::Utf8)?,
    };
    let mut columns = vec![(table::ID.into(), ids)];
    columns.extend(own_columns(rows, &reserved)?);
    let taken: Vec<&str> =
        columns.iter().map(|(name, _)| name).chain(outputs).map(String::as_str).collect();
    let name = unique_name(table::TEXT, &taken, |name| format!("input_{name}"));
    columns.push((name, cast(&rows[column::TEXT], &DataType::Utf8)?));
    Ok(columns)
}

pub(crate) fn output_names(rows: &RecordBatch) -> Vec<String> {
    outputs_of(rows).into_iter().map(|(name, _)| name).collect()
}

/// The output's columns, from those that reach the writer.
pub(crate) fn after_decoding(rows: &RecordBatch) -> Result<Named> {
    // In a job with no steps over a table, nothing has read the rows yet.
    let rows = &with_named_errors(rows)?;
    let count = |name| cast(&rows[name], &DataType::Int64);
    let mut columns = before_decoding(rows, &output_names(rows))?;
    let failed = is_not_null(&rows[column::ERROR])?;
    for (name, array) in outputs_of(rows) {
        columns.push((name, nullif(&array, &failed)?));
    }
    set(&mut columns, table::SAMPLE_RATE, count(SAMPLE_RATE)?);
    set(&mut columns, table::NUM_SAMPLES, count(NUM_SAMPLES)?);
    if let Some(features) = rows.column_by_name(FEATURES) {
        let (frame, offsets, frames, _) = features.as_list::<i32>().clone().into_parts();
        let features = ListArray::try_new(frame, offsets, frames, Some((!failed.values()).into()))?;
        // Spooled clips pass Decode by, and each of their samples is a frame.
        let frames = if rows.column_by_name(SPOOLED).is_some() { NUM_SAMPLES } else { LENGTH };
        set(&mut columns, table::NUM_FRAMES, nullif(&count(frames)?, &failed)?);
        set(&mut columns, table::FEATURES, Arc::new(features));
    }
    set(&mut columns, table::ERROR, cast(&rows[column::ERROR], &DataType::Utf8)?);
    set(&mut columns, table::WARNING, cast(&rows[WARNING], &DataType::Utf8)?);
    Ok(columns)
}

/// A job's `table`, for rows that travel with the audio that was written. What the input said of
/// its own audio gets `input_` before it, and `duration` and `num_samples` are the new file's.
pub(crate) fn beside_written_audio(rows: &RecordBatch) -> Result<RecordBatch> {
    let mut columns = named(rows);
    let own_names = table::own_names(rows.schema_ref());
    for (name, new_name) in own_names.iter().zip(names_beside_new_audio(&own_names)) {
        columns[rows.schema_ref().index_of(name)?].0 = new_name;
    }
    // A waveform's frames are the samples that --max-length has left.
    let samples = &rows[table::NUM_FRAMES];
    set(&mut columns, table::NUM_SAMPLES, Arc::clone(samples));
    if let Some(name) = own_names.iter().find(|name| name.eq_ignore_ascii_case(column::DURATION)) {
        let rates = cast(&rows[table::SAMPLE_RATE], &DataType::Float64)?;
        let seconds = div(&cast(samples, &DataType::Float64)?, &rates)?;
        columns
            .insert(rows.schema_ref().index_of(table::SAMPLE_RATE)?, (name.to_string(), seconds));
    }
    batch(columns)
}

/// Whether [`beside_written_audio`] renames any column of an input with this schema.
pub(crate) fn renames_own_columns(input: SchemaRef) -> bool {
    let rows = RecordBatch::new_empty(input);
    let names = rows[INPUT_COLUMNS].as_struct().column_names();
    names_beside_new_audio(&names) != names
}
