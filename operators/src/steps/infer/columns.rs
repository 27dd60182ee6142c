//! What a model adds to a batch's columns.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayBuilder, ArrayRef, AsArray, BooleanArray, Float32Builder, Float64Array,
    Float64Builder, Int64Array, Int64Builder, LargeBinaryArray, LargeStringArray, ListBuilder,
    RecordBatch, StringArray, StringBuilder, UInt32Array, UInt64Array, new_null_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_stage::protocol::ValueKind;
use serde_json::Value;

use super::Infer;

use crate::columns::{batch, named, set};
use crate::layout::{FEATURES, LENGTH, NUM_SAMPLES, SAMPLE_RATE, VOICE_LENGTHS};
use crate::row_columns::{OUTPUT_PREFIX, errors_are_named};
use crate::steps::row_source::name_failure;
use pipeline_runtime::models::Outcome;

/// Audio that a model made, as a WAV file of floats. Later nodes read it in place of the row's own.
pub(crate) const GENERATED: &str = "generated";
/// Where a clip was too long to hold, its number in the spool (`UInt64`). Its file above is empty.
pub(crate) const SPOOLED: &str = "spooled";
pub(crate) const WAV_HEADER_BYTES: usize = 44;
/// Frames that a model made, as a PNG or an MP4 (`LargeBinary`), and the time that took (`Float64`).
pub(crate) const MEDIA: &str = "media";
pub(crate) const ENCODE_S: &str = "encode_s";
/// When the last model's first chunk came, as [`pipeline_runtime::process::now`] has it.
pub(crate) const FIRST_CHUNK_AT: &str = "first_chunk_at";

pub(crate) fn data_type(kind: ValueKind) -> DataType {
    values(kind, std::iter::empty()).data_type().clone()
}

fn values<'a>(kind: ValueKind, values: impl Iterator<Item = Option<&'a Value>>) -> ArrayRef {
    match kind {
        ValueKind::Text => Arc::new(StringArray::from_iter(values.map(|it| it?.as_str()))),
        ValueKind::Integer => Arc::new(Int64Array::from_iter(values.map(|it| it?.as_i64()))),
        ValueKind::Float => Arc::new(Float64Array::from_iter(values.map(|it| it?.as_f64()))),
        ValueKind::Boolean => Arc::new(BooleanArray::from_iter(values.map(|it| it?.as_bool()))),
        ValueKind::Floats => lists(Float32Builder::new(), values, |it| Some(it.as_f64()? as f32)),
        ValueKind::Doubles => lists(Float64Builder::new(), values, Value::as_f64),
        ValueKind::Integers => lists(Int64Builder::new(), values, Value::as_i64),
        ValueKind::Texts => lists(StringBuilder::new(), values, Value::as_str),
    }
}

fn lists<'a, Item>(
    items: impl ArrayBuilder + Extend<Option<Item>>,
    values: impl Iterator<Item = Option<&'a Value>>,
    item: impl Fn(&'a Value) -> Option<Item>,
) -> ArrayRef {
    let mut lists = ListBuilder::new(items);
    lists.extend(values.map(|list| Some(list?.as_array()?.iter().map(&item))));
    Arc::new(lists.finish())
}

fn wav_header(samples: &[f32], rate: u32) -> Vec<u8> {
    let bytes = size_of_val(samples) as u32;
    // Format 3 and one channel; then four bytes to a frame, and 32 bits to a sample.
    let format =
        [16, 3 | 1 << 16, rate, rate.saturating_mul(4), 4 | 32 << 16].map(u32::to_le_bytes);
    let head =
        [b"RIFF", &(36 + bytes).to_le_bytes()[..], b"WAVEfmt ", format.as_flattened(), b"data"];
    [&head.concat()[..], &bytes.to_le_bytes()].concat()
}

/// Each clip is copied once, and then freed.
fn wav_files(clips: Vec<Option<Vec<f32>>>, rate: u32) -> LargeBinaryArray {
    let size = |clip: &Vec<f32>| WAV_HEADER_BYTES + size_of_val(&clip[..]);
    let offsets =
        OffsetBuffer::<i64>::from_lengths(clips.iter().map(|it| it.as_ref().map_or(0, size)));
    let nulls = NullBuffer::from_iter(clips.iter().map(Option::is_some));
    let mut bytes = Vec::with_capacity(clips.iter().flatten().map(size).sum());
    for clip in clips.into_iter().flatten() {
        bytes.extend(wav_header(&clip, rate));
        bytes.extend_from_slice(bytemuck::cast_slice(&clip));
    }
    LargeBinaryArray::new(offsets, Buffer::from_vec(bytes), Some(nulls))
}

/// One row of [`GENERATED`] or [`MEDIA`], with no copy.
pub(crate) fn file_of(files: &LargeBinaryArray, row: usize) -> Buffer {
    let (start, len) = (files.value_offsets()[row], files.value_length(row));
    files.values().slice_with_length(start as usize, len as usize)
}

/// What was wrong with a row before the model, or else in it.
pub(super) fn error_of(
    infer: &Infer,
    rows: &RecordBatch,
    index: usize,
    outcome: &Outcome,
) -> Option<String> {
    let errors = rows[column::ERROR].as_string::<i64>();
    let lack = match &infer.info {
        info if info.makes_audio.is_some() && outcome.samples == 0 => Some("it made no audio"),
        info if info.makes_frames && outcome.file.is_none() => Some("it made no frames"),
        _ => None,
    };
    match errors.is_valid(index).then(|| errors.value(index)) {
        Some(error) if errors_are_named(rows) => Some(error.into()),
        Some(error) => Some(name_failure(rows, index, error)),
        None => (outcome.error.as_deref().or(lack))
            .map(|it| name_failure(rows, index, format_args!("{}: {it}", infer.spec.name))),
    }
}

/// `outcomes` has one for each row.
pub(super) fn with_results(
    infer: &Infer,
    rows: &RecordBatch,
    mut outcomes: Vec<Outcome>,
) -> Result<RecordBatch> {
    let (info, len) = (&infer.info, rows.num_rows());
    for (index, outcome) in outcomes.iter_mut().enumerate() {
        outcome.error = error_of(infer, rows, index, outcome);
    }
    let take_clip = |it: &mut Outcome| it.error.is_none().then(|| std::mem::take(&mut it.audio));
    let clips: Vec<_> = outcomes.iter_mut().map(take_clip).collect();
    let sound = || outcomes.iter().map(|outcome| Some(outcome).filter(|it| it.error.is_none()));

    let mut columns = named(rows);
    columns.retain(|(name, _)| ![FEATURES, LENGTH, VOICE_LENGTHS].contains(&name.as_str()));
    let errors = LargeStringArray::from_iter(outcomes.iter().map(|it| it.error.as_ref()));
    set(&mut columns, column::ERROR, Arc::new(errors));
    let earlier = rows.column_by_name(WARNING).map(|it| it.as_string::<i64>());
    let warnings = outcomes.iter().enumerate().map(|(index, outcome)| {
        let earlier = earlier.filter(|it| it.is_valid(index)).map(|it| it.value(index));
        let all: Vec<&str> =
            earlier.into_iter().chain(outcome.warnings.iter().map(String::as_str)).collect();
        (!all.is_empty()).then(|| all.join("; "))
    });
    set(&mut columns, WARNING, Arc::new(LargeStringArray::from_iter(warnings)));
    if !errors_are_named(rows) {
        set(&mut columns, SAMPLE_RATE, new_null_array(&DataType::UInt32, len));
        set(&mut columns, NUM_SAMPLES, new_null_array(&DataType::UInt64, len));
    }
    if let Some(rate) = info.makes_audio {
        let lengths = UInt64Array::from_iter(sound().map(|it| Some(it?.samples as u64)));
        set(&mut columns, GENERATED, Arc::new(wav_files(clips, rate)));
        set(
            &mut columns,
            SAMPLE_RATE,
            Arc::new(UInt32Array::from_iter(sound().map(|it| it.map(|_| rate)))),
        );
        set(&mut columns, NUM_SAMPLES, Arc::new(lengths));
    }
    if info.makes_frames {
        let files = LargeBinaryArray::from_iter(sound().map(|it| it?.file.as_ref()));
        let times = Float64Array::from_iter(sound().map(|it| Some(it?.encode_s)));
        set(&mut columns, MEDIA, Arc::new(files));
        set(&mut columns, ENCODE_S, Arc::new(times));
    }
    if infer.spool.is_some() {
        set(&mut columns, SPOOLED, Arc::new(UInt64Array::from_iter(sound().map(|it| it?.spooled))));
    }
    for (name, kind) in &info.outputs {
        let array = values(*kind, sound().map(|it| it?.values.get(name)));
        set(&mut columns, &format!("{OUTPUT_PREFIX}{name}"), array);
    }
    let times = UInt64Array::from_iter(outcomes.iter().map(|it| it.first_chunk_at));
    set(&mut columns, FIRST_CHUNK_AT, Arc::new(times));
    batch(columns)
}
