//! A batch as a list of named columns, which is easy to add to and take from.

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::error::Result;
use futures::stream::BoxStream;

/// What a [`Step`](crate::Step) gives.
pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;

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

/// `rows` with the column of that name replaced, or added at the end.
pub(crate) fn with_column(rows: &RecordBatch, name: &str, array: ArrayRef) -> Result<RecordBatch> {
    let mut columns = named(rows);
    set(&mut columns, name, array);
    batch(columns)
}

/// `rows` in batches of `size`, with no copy.
pub(crate) fn slices(rows: RecordBatch, size: usize) -> impl Iterator<Item = RecordBatch> {
    let len = rows.num_rows();
    (0..len).step_by(size.max(1)).map(move |start| rows.slice(start, size.min(len - start)))
}

/// The bytes that a batch refers to. Its manifest columns are slices of much larger buffers.
pub(crate) fn slice_bytes(rows: &RecordBatch) -> Result<usize> {
    let sizes = rows.columns().iter().map(|column| column.to_data().get_slice_memory_size());
    Ok(sizes.sum::<Result<usize, _>>()?)
}
