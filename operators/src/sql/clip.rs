//! A row's audio as a SQL value: a struct of its path, its span, its manifest line, its error
//! and its channel.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeStringArray, RecordBatch, StructArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarUDF, Signature, SimpleScalarUDF, TypeSignature, Volatility,
};
use pipeline_datasets::column;
use pipeline_datasets::input::column::CHANNEL;
use pipeline_datasets::storage::locate;

/// Marks a column of paths whose rows are only parts of those files.
pub(super) const HAS_SPANS: &str = "pipeline.has_spans";
/// Places among [`fields`].
const PATH: usize = 0;
const ERROR: usize = 4;

/// The columns that plan nodes find a row's audio by.
fn fields() -> Fields {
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

pub(super) fn of_manifest(rows: &RecordBatch) -> ArrayRef {
    let column = |field: &Arc<Field>| {
        let none = || new_null_array(field.data_type(), rows.num_rows());
        rows.column_by_name(field.name()).cloned().unwrap_or_else(none)
    };
    let columns = fields().iter().map(column).collect();
    Arc::new(StructArray::new(fields(), columns, None))
}

/// Fails unless `field` holds clips, or paths that stand for whole rows.
pub(super) fn check_source(function: &str, field: &Field) -> Result<()> {
    match field.data_type() {
        _ if field.metadata().contains_key(HAS_SPANS) => plan_err!(
            "this manifest's rows are spans of their files: write {function}(audio) for the spans, or {function}(clip(path)) for whole files"
        ),
        // A table that was stored earlier may have clips with no channel.
        DataType::Struct(found) if found.len() >= 5 && fields().starts_with(found) => Ok(()),
        kind if kind.is_string() || kind.is_null() => Ok(()),
        other => {
            plan_err!("{function} takes a path, a manifest's `audio` or a clip(), not {other}")
        }
    }
}

/// Paths or clips, as rows with those columns.
pub(super) fn rows(source: &ArrayRef) -> Result<RecordBatch> {
    let mut columns = match source.as_struct_opt() {
        Some(clips) => clips.flatten().1,
        None => of_paths(source)?,
    };
    columns.resize(fields().len(), new_null_array(&DataType::UInt32, source.len()));
    let paths = columns[PATH].as_string::<i64>();
    let errors = columns[ERROR].as_string::<i64>();
    let missing =
        |path: Option<&str>| path.is_none().then_some("the audio path is empty or missing");
    let errors = paths.iter().zip(errors).map(|(path, error)| error.or(missing(path)));
    columns[ERROR] = Arc::new(LargeStringArray::from_iter(errors));
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields())), columns)?)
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
