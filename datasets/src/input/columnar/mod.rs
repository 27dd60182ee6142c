//! A typed table as an input: a Parquet or Arrow file, or batches in memory.
//!
//! A row's number is its line. The table's own columns pass as whole arrays, and keep their types.

mod cells;
mod held;
mod ipc;
mod json_lines;
mod memory;
mod parquet;
mod roles;
mod rows;
mod table;

use std::sync::Arc;

use arrow::array::RecordBatch;

pub(super) use self::cells::is_bulky;
pub(super) use self::json_lines::as_json_lines;
pub(super) use self::memory::LOCATION as IN_MEMORY;
pub use self::memory::MemoryTable;
use self::rows::Columnar;
pub use self::table::catches_panics;
pub(crate) use self::table::guarded;
pub(super) use self::table::{Result as TableResult, TableFile, is_table};
use super::digest;
use super::gzip::is_gzip;
use super::pieces::{Pieces, in_pieces};
use super::source::{Fingerprint, Source, fingerprint_of_ends};
use crate::manifest::Columns;
use crate::storage::{Reader, parent};

/// A table in memory is hashed in pieces of this many rows.
const HASHED_ROWS: usize = 8192;

pub(super) fn open(file: Arc<Reader>, location: &str, columns: &Columns) -> TableResult<Source> {
    guarded(|| {
        let table = TableFile::open(Arc::clone(&file), location)?;
        let base = columns.options.base(parent(location));
        let name = location.rsplit('/').next();
        let is_gzipped = is_gzip(&file)?;
        let columnar = Columnar::new(table, base, name, columns)?;
        let mut source = source_of(columnar.into(), move || fingerprint_of_ends(&file))?;
        source.description.is_gzipped = is_gzipped;
        Ok(source)
    })
}

/// A job knows such a table by its content.
pub(super) fn of_memory(table: &MemoryTable, columns: &Columns) -> TableResult<Source> {
    let base = columns.options.base(&table.base);
    let columnar = Arc::new(Columnar::new(TableFile::Memory(table.clone()), base, None, columns)?);
    let hashed = Arc::clone(&columnar);
    let table = table.clone();
    source_of(columnar, move || {
        let fields = table.schema().fields().iter();
        let mut parts =
            Vec::from_iter(fields.map(|of| format!("{} {}", of.name(), of.data_type())));
        for piece in pieces(Arc::clone(&hashed), HASHED_ROWS) {
            parts.push(piece?.digest());
        }
        Ok((table.num_rows() as u64, "rows", digest(parts)))
    })
}

fn source_of(
    columnar: Arc<Columnar>,
    fingerprint: impl Fn() -> Fingerprint + Send + Sync + 'static,
) -> TableResult<Source> {
    let no_rows = RecordBatch::new_empty(Arc::clone(columnar.file.schema()));
    Ok(Source {
        description: columnar.description(),
        schema: columnar.rows((no_rows, Vec::new()), 1)?.schema(),
        estimated_rows: columnar.file.estimated_rows()?,
        stored_features: None,
        fingerprint: Arc::new(fingerprint),
        pieces: Arc::new(move |rows| pieces(Arc::clone(&columnar), rows)),
    })
}

fn pieces(columnar: Arc<Columnar>, rows: usize) -> Pieces {
    let mut line = 1;
    let batches = columnar.file.batches(columnar.projection()).map(move |batch| {
        let rows = guarded(|| columnar.rows(batch?, line));
        let rows = rows.map_err(|error| format!("at or after row {line}: {error}"))?;
        line += rows.num_rows() as u64;
        Ok(rows)
    });
    in_pieces(batches, rows)
}
