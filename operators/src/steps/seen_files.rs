//! Notes which version of its files each row was made from, so that a job can notice a change.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::UInt32Type;
use datafusion::error::Result;
use parking_lot::Mutex;
use pipeline_datasets::input::{container, files_of};
use pipeline_datasets::storage::Stamp;

/// A job's rows have this column (`UInt32`). The first node that opens a row's files fills it in.
pub(crate) const SOURCE_STAMP: &str = "stamp";

pub(crate) fn stamps_of(rows: &RecordBatch) -> impl Iterator<Item = Stamp> {
    rows[SOURCE_STAMP].as_primitive::<UInt32Type>().values().iter().map(|&value| Stamp(value))
}

/// The files that were opened for one batch.
#[derive(Default)]
pub(crate) struct SeenFiles(Mutex<HashMap<String, Stamp>>);

impl SeenFiles {
    /// A file that was once unreachable stays so, since a row has failed for that.
    pub(crate) fn note(&self, location: &str, stamp: Stamp) {
        let mut seen = self.0.lock();
        let known = seen.entry(container(location).into()).or_insert(stamp);
        if stamp == Stamp::UNREACHABLE {
            *known = stamp;
        }
    }

    /// Fills in the [`SOURCE_STAMP`] of those of `rows` whose files were seen.
    pub(crate) fn stamp(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let seen = self.0.lock();
        let of_row = |(row, earlier): (usize, Stamp)| {
            let files = files_of(&rows, row);
            let now = Stamp::combine(files.iter().filter_map(|file| seen.get(file).copied()));
            if earlier == Stamp::NONE || now == Stamp::UNREACHABLE { now.0 } else { earlier.0 }
        };
        let stamps = UInt32Array::from_iter_values(stamps_of(&rows).enumerate().map(of_row));
        let (schema, mut columns, _) = rows.into_parts();
        columns[schema.index_of(SOURCE_STAMP)?] = Arc::new(stamps);
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}
