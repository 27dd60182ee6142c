//! What a model adds to a batch's columns.

use std::sync::Arc;

use arrow::array::{
    Array, AsArray, Float64Array, LargeBinaryArray, LargeStringArray, RecordBatch, UInt32Array,
    UInt64Array, new_null_array,
};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_runtime::models::{OutputColumns, RowOutput};

use super::Infer;
use super::wav::wav_files;
use crate::columns::{batch, named, set};
use crate::layout::{FEATURES, LENGTH, NUM_SAMPLES, SAMPLE_RATE, VOICE_LENGTHS};
use crate::results::{Given, Results};
use crate::row_columns::{GENERATED, OUTPUT_PREFIX, errors_are_named};
use crate::row_error::name_failure;
use crate::step::Rows;

/// The number in the spool of a clip that was too long to hold (`UInt64`). Its [`GENERATED`] file
/// then has no samples.
pub(crate) const SPOOLED: &str = "spooled";
/// Frames that a model made, as a PNG or an MP4 (`LargeBinary`), and the time that took (`Float64`).
pub(crate) const MEDIA: &str = "media";
pub(crate) const ENCODE_S: &str = "encode_s";
/// When the last model's first chunk came, as [`pipeline_runtime::process::now`] has it.
pub(crate) const FIRST_CHUNK_AT: &str = "first_chunk_at";
/// How long the last model worked on the row (`Float64`). Only rows that are timed have it.
pub(crate) const SERVICE_S: &str = "service_s";

/// The rows that a model gave for one batch, which are several batches if it makes rows.
pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// One row of [`GENERATED`] or [`MEDIA`], with no copy.
pub(crate) fn file_of(files: &LargeBinaryArray, row: usize) -> Buffer {
    let start = files.value_offsets()[row] as usize;
    files.values().slice_with_length(start, files.value_length(row) as usize)
}

/// What was wrong with a row before the model, or else in it.
pub(super) fn error_of(
    infer: &Infer,
    rows: &RecordBatch,
    index: usize,
    output: &RowOutput,
) -> Option<String> {
    let errors = rows[column::ERROR].as_string::<i64>();
    let missing = match &infer.info {
        info if info.makes_audio.is_some() && output.samples == 0 => Some("it made no audio"),
        info if info.makes_frames && output.file.is_none() => Some("it made no frames"),
        _ => None,
    };
    match errors.is_valid(index).then(|| errors.value(index)) {
        Some(error) if errors_are_named(rows) => Some(error.into()),
        Some(error) => Some(name_failure(rows, index, error)),
        None => {
            let cause = output.error.as_deref().or(missing)?;
            Some(name_failure(rows, index, format_args!("{}: {cause}", infer.spec.name)))
        }
    }
}

/// Each row's earlier warning, followed by the model's.
fn warnings(rows: &RecordBatch, outputs: &[RowOutput]) -> LargeStringArray {
    let earlier = rows.column_by_name(WARNING).map(|texts| texts.as_string::<i64>());
    let joined = |(index, output): (usize, &RowOutput)| {
        let earlier = earlier.filter(|texts| texts.is_valid(index)).map(|texts| texts.value(index));
        let all =
            Vec::from_iter(earlier.into_iter().chain(output.warnings.iter().map(String::as_str)));
        (!all.is_empty()).then(|| all.join("; "))
    };
    outputs.iter().enumerate().map(joined).collect()
}

/// The columns that a model gives for rows like `input`.
pub(super) fn schema(infer: &Infer, input: SchemaRef) -> Result<SchemaRef> {
    let (rows, outputs) = ended_rows(infer, &RecordBatch::new_empty(input), Vec::new())?;
    if !infer.info.makes_rows {
        return Ok(rows.schema());
    }
    let given = Given::of_unpacked(Vec::new(), outputs.columns);
    Results::schema(rows.schema(), Rows::Many, given.columns)
}

/// `rows` without their features, and with what the model made. `outputs` has one for each row.
pub(super) fn with_results(
    infer: &Infer,
    rows: &RecordBatch,
    outputs: Vec<RowOutput>,
) -> Result<Batches> {
    let (rows, OutputColumns { columns, counts }) = ended_rows(infer, rows, outputs)?;
    if !infer.info.makes_rows {
        return Ok(Box::new(std::iter::once(Ok(rows))));
    }
    let given = Given::of_unpacked(counts.into_iter().map(Ok).collect(), columns);
    Ok(Box::new(Results::new(&rows, &infer.spec.name, Rows::Many, given)?.into_batches()))
}

/// The rows with their errors, media and times. They have the model's columns too, unless those are
/// for parts.
fn ended_rows(
    infer: &Infer,
    rows: &RecordBatch,
    mut outputs: Vec<RowOutput>,
) -> Result<(RecordBatch, OutputColumns)> {
    let info = &infer.info;
    let mut clips = Vec::with_capacity(outputs.len());
    for (index, output) in outputs.iter_mut().enumerate() {
        output.error = error_of(infer, rows, index, output);
        clips.push(output.error.is_none().then(|| std::mem::take(&mut output.audio)));
    }
    // A failed row is null in every column that the model adds.
    let ok_rows = || outputs.iter().map(|output| output.error.is_none().then_some(output));

    let mut columns = named(rows);
    columns.retain(|(name, _)| ![FEATURES, LENGTH, VOICE_LENGTHS].contains(&name.as_str()));
    let errors = LargeStringArray::from_iter(outputs.iter().map(|output| output.error.as_ref()));
    set(&mut columns, column::ERROR, Arc::new(errors));
    set(&mut columns, WARNING, Arc::new(warnings(rows, &outputs)));
    if !errors_are_named(rows) {
        set(&mut columns, SAMPLE_RATE, new_null_array(&DataType::UInt32, rows.num_rows()));
        set(&mut columns, NUM_SAMPLES, new_null_array(&DataType::UInt64, rows.num_rows()));
    }
    if let Some(rate) = info.makes_audio {
        let rates = UInt32Array::from_iter(ok_rows().map(|row| row.map(|_| rate)));
        let lengths = UInt64Array::from_iter(ok_rows().map(|row| Some(row?.samples as u64)));
        set(&mut columns, GENERATED, Arc::new(wav_files(clips, rate)));
        set(&mut columns, SAMPLE_RATE, Arc::new(rates));
        set(&mut columns, NUM_SAMPLES, Arc::new(lengths));
    }
    if info.makes_frames {
        let files = LargeBinaryArray::from_iter(ok_rows().map(|row| row?.file.as_ref()));
        let times = Float64Array::from_iter(ok_rows().map(|row| Some(row?.encode_s)));
        set(&mut columns, MEDIA, Arc::new(files));
        set(&mut columns, ENCODE_S, Arc::new(times));
    }
    if infer.spool.is_some() {
        let numbers = UInt64Array::from_iter(ok_rows().map(|row| row?.spooled));
        set(&mut columns, SPOOLED, Arc::new(numbers));
    }
    let made = OutputColumns::of(&infer.spec, info, &outputs)?;
    for (name, values) in made.columns.iter().filter(|_| !info.makes_rows) {
        set(&mut columns, &format!("{OUTPUT_PREFIX}{name}"), Arc::clone(values));
    }
    let times = UInt64Array::from_iter(outputs.iter().map(|output| output.first_chunk_at));
    set(&mut columns, FIRST_CHUNK_AT, Arc::new(times));
    if infer.is_timed {
        let times = Float64Array::from_iter(outputs.iter().map(|output| output.service_s));
        set(&mut columns, SERVICE_S, Arc::new(times));
    }
    Ok((batch(columns)?, made))
}
