//! A batch as a list of named columns, which is easy to add to and take from.

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::error::Result;

pub(crate) type Named = Vec<(String, ArrayRef)>;

pub(crate) fn named(rows: &RecordBatch) -> Named {
    let names = rows.schema_ref().fields().iter().map(|field| field.name().clone());
    names.zip(rows.columns().iter().cloned()).collect()
}

/// Replaces the column of that name, or adds it at the end.
pub(crate) fn set(columns: &mut Named, name: &str, array: ArrayRef) {
    match columns.iter_mut().find(|(known, _)| known == name) {
        Some((_, column)) => *column = array,
        None => columns.push((name.into(), array)),
    }
}

pub(crate) fn batch(columns: Named) -> Result<RecordBatch> {
    let nullable = columns.into_iter().map(|(name, array)| (name, array, true));
    Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
}
