//! The columns that Spark, DuckDB and PyArrow keep in folders' names, as in `lang=en/0.parquet`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, LargeStringArray, RecordBatch, StructArray};
use arrow::datatypes::Field;
use url::form_urlencoded;

use crate::error::Cause;
use crate::input::Piece;
use crate::input::column::INPUT_COLUMNS;
use crate::input::rows::with_columns;
use crate::input::source::Source;
use crate::input::written::integer;

/// Those tools write this for a null.
const NO_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

/// Adds a column for each folder in a Parquet file's `name` that has a key and a value.
pub(super) fn with_partitions(mut source: Source, name: &str) -> Result<Source, Cause> {
    let is_new = |key: &str| {
        !source.description.columns.all.iter().any(|known| known.eq_ignore_ascii_case(key))
    };
    let of_folder = |folder: &str| {
        // In a folder's name these two stand for themselves.
        let folder = folder.replace('+', "%2B").replace('&', "%26");
        let (key, value) = form_urlencoded::parse(folder.as_bytes()).into_owned().next()?;
        (folder.contains('=') && is_new(&key) && value != NO_VALUE).then_some((key, value))
    };
    let folders = name.rsplit_once('/').unwrap_or_default().0.split('/');
    let partitions: Arc<[(String, String)]> = folders.filter_map(of_folder).collect();
    if partitions.is_empty() || source.description.kind != "Parquet" {
        return Ok(source);
    }
    source.description.columns.all.extend(partitions.iter().map(|(key, _)| key.clone()));
    source.schema = added(&RecordBatch::new_empty(source.schema), &partitions)?.schema();
    let pieces = source.pieces;
    source.pieces = Arc::new(move |rows| {
        let partitions = Arc::clone(&partitions);
        Box::new(pieces(rows).map(move |piece| added(&piece?.rows(), &partitions).map(Piece::Read)))
    });
    Ok(source)
}

fn added(rows: &RecordBatch, partitions: &[(String, String)]) -> Result<RecordBatch, Cause> {
    let (fields, mut columns, _) = rows[INPUT_COLUMNS].as_struct().clone().into_parts();
    let mut fields = fields.to_vec();
    for (key, value) in partitions {
        let values: ArrayRef = match integer(value) {
            Some(number) => Arc::new(Int64Array::from_value(number, rows.num_rows())),
            None => Arc::new(LargeStringArray::new_repeated(value, rows.num_rows())),
        };
        fields.push(Field::new(key, values.data_type().clone(), true).into());
        columns.push(values);
    }
    let own: ArrayRef = Arc::new(StructArray::try_new(fields.into(), columns, None)?);
    Ok(with_columns(rows, [(INPUT_COLUMNS, own)]))
}
