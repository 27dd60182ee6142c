//! A row's audio as a SQL value: a struct of its path, its span, its manifest line, its error
//! and its channel.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryViewArray, Float64Array, LargeStringArray, RecordBatch, StructArray,
    new_null_array,
};
use arrow::compute::{cast, is_not_null, nullif};
use arrow::datatypes::{DataType, Field, Fields, Float64Type, Schema};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarUDF, Signature, SimpleScalarUDF, TypeSignature, Volatility,
};
use pipeline_datasets::column;
use pipeline_datasets::input::column::{AUDIO_FILE, CHANNEL};
use pipeline_datasets::storage::locate;

use crate::columns::with_column;

/// The name of a table's column of clips.
pub(super) const AUDIO: &str = "audio";
/// Marks a column of paths whose rows are only parts of those files.
pub(super) const HAS_SPANS: &str = "pipeline.has_spans";
const BYTES: &str = "bytes";
/// Places among [`fields`].
const PATH: usize = 0;
const ERROR: usize = 4;

/// The columns that plan nodes find a row's audio by.
pub(super) fn fields() -> Fields {
    let columns = [
        (column::PATH, DataType::LargeUtf8),
        (column::OFFSET, DataType::Float64),
        (column::DURATION, DataType::Float64),
        (column::LINE, DataType::UInt64),
        (column::ERROR, DataType::LargeUtf8),
        (CHANNEL, DataType::UInt32),
    ];
    columns.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect()
}

/// Gives an offset of 0 to each span that has only a duration. JSON leaves nulls out, and a
/// `duration` with no `offset` would be read back as no span.
pub(super) fn with_explicit_offsets(rows: &RecordBatch) -> Result<RecordBatch> {
    let seconds = |name: &str| rows[name].as_primitive::<Float64Type>().iter();
    let spans = seconds(column::OFFSET).zip(seconds(column::DURATION));
    let offsets = spans.map(|(offset, duration)| offset.or(duration.map(|_| 0.0)));
    with_column(rows, column::OFFSET, Arc::new(Float64Array::from_iter(offsets)))
}

pub(super) fn of_manifest(rows: &RecordBatch) -> ArrayRef {
    let column = |field: &Arc<Field>| {
        let none = || new_null_array(field.data_type(), rows.num_rows());
        rows.column_by_name(field.name()).cloned().unwrap_or_else(none)
    };
    let columns = fields().iter().map(column).collect();
    Arc::new(StructArray::new(fields(), columns, None))
}

/// A table that was stored earlier may have clips with no channel.
fn is_clip(found: &Fields) -> bool {
    found.len() >= 5 && fields().starts_with(found)
}

/// Whether a struct is Hugging Face's: a file's bytes, or else its path.
fn is_file_or_path(found: &Fields) -> bool {
    let has = |name: &str, is_right: fn(&DataType) -> bool| {
        found
            .find(name)
            .is_some_and(|(_, field)| is_right(field.data_type()) || field.data_type().is_null())
    };
    has(BYTES, DataType::is_binary) && has(column::PATH, DataType::is_string)
}

/// Fails unless `field` holds clips, files, or paths that stand for whole rows.
pub(super) fn check_source(function: &str, field: &Field) -> Result<()> {
    match field.data_type() {
        _ if field.metadata().contains_key(HAS_SPANS) => plan_err!(
            "this manifest's rows are spans of their files: write {function}(audio) for the spans, or {function}(clip(path)) for whole files"
        ),
        DataType::Struct(found) if is_clip(found) => Ok(()),
        DataType::Struct(found) if is_file_or_path(found) => Ok(()),
        DataType::Dictionary(_, kind) if kind.is_string() => Ok(()),
        kind if kind.is_string() || kind.is_binary() || kind.is_null() => Ok(()),
        other => {
            plan_err!(
                "{function} takes a path, a file's bytes, a manifest's `audio` or a clip(), not {other}"
            )
        }
    }
}

/// Paths, files or clips, as rows with the columns of clips, and with any files.
pub(super) fn rows(source: &ArrayRef) -> Result<RecordBatch> {
    let (mut columns, files) = match source.as_struct_opt() {
        Some(clips) if is_clip(clips.fields()) => (clips.flatten().1, None),
        Some(cells) => {
            let (fields, children) = cells.flatten();
            let children = RecordBatch::try_new(Arc::new(Schema::new(fields)), children)?;
            let files = as_files(&children[BYTES])?;
            let paths = cast(&children[column::PATH], &DataType::LargeUtf8)?;
            (of_paths(&nullif(&paths, &is_not_null(&files)?)?)?, Some(files))
        }
        None if source.data_type().is_binary() => {
            let no_paths = new_null_array(&DataType::LargeUtf8, source.len());
            (of_paths(&no_paths)?, Some(as_files(source)?))
        }
        None => (of_paths(source)?, None),
    };
    columns.resize(fields().len(), new_null_array(&DataType::UInt32, source.len()));
    let errors = columns[ERROR].as_string::<i64>().iter().enumerate().map(|(row, error)| {
        let has_file = files.as_ref().is_some_and(|files| files.is_valid(row));
        let is_missing = !has_file && columns[PATH].is_null(row);
        error.or(is_missing.then_some("the audio path is empty or missing"))
    });
    columns[ERROR] = Arc::new(LargeStringArray::from_iter(errors));
    let clips = RecordBatch::try_new(Arc::new(Schema::new(fields())), columns)?;
    match files {
        Some(files) => with_column(&clips, AUDIO_FILE, files),
        None => Ok(clips),
    }
}

/// They are copied, since views of a slice would take its whole table to a worker.
fn as_files(bytes: &ArrayRef) -> Result<ArrayRef> {
    let bytes = match bytes.data_type() {
        DataType::BinaryView => return Ok(Arc::new(bytes.as_binary_view().gc())),
        _ => cast(bytes, &DataType::LargeBinary)?,
    };
    Ok(Arc::new(BinaryViewArray::from_iter(bytes.as_binary::<i64>())))
}

/// A relative path is relative to where the client runs, whoever opens it.
fn of_paths(written: &ArrayRef) -> Result<Vec<ArrayRef>> {
    let written = cast(written, &DataType::LargeUtf8)?;
    let locate = |path: &str| locate(Path::new(path)).map_err(|cause| format!("{path}: {cause}"));
    let located: Vec<_> = written.as_string::<i64>().iter().map(|path| path.map(locate)).collect();
    let paths = located.iter().map(|path| path.as_ref()?.as_ref().ok());
    let errors = located.iter().map(|path| path.as_ref()?.as_ref().err());
    let nulls = |field: &Arc<Field>| new_null_array(field.data_type(), located.len());
    let mut columns = Vec::from_iter(fields().iter().map(nulls));
    columns[PATH] = Arc::new(LargeStringArray::from_iter(paths));
    columns[ERROR] = Arc::new(LargeStringArray::from_iter(errors));
    Ok(columns)
}

/// `clip(path [, offset [, duration]])`.
pub(super) fn udf() -> ScalarUDF {
    let kinds = [DataType::LargeUtf8, DataType::Float64, DataType::Float64];
    let forms = (1..=kinds.len()).map(|count| TypeSignature::Exact(kinds[..count].into()));
    let signature = Signature::one_of(forms.collect(), Volatility::Stable);
    SimpleScalarUDF::new_with_signature(
        "clip",
        signature,
        DataType::Struct(fields()),
        Arc::new(clips),
    )
    .into()
}

fn clips(arguments: &[ColumnarValue]) -> Result<ColumnarValue> {
    let arguments = ColumnarValue::values_to_arrays(arguments)?;
    let mut columns = of_paths(&arguments[0])?;
    columns[1..arguments.len()].clone_from_slice(&arguments[1..]);
    Ok(ColumnarValue::Array(Arc::new(StructArray::try_new(fields(), columns, None)?)))
}
