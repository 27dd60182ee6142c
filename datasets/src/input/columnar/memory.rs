//! A table that this process holds, such as a data frame from Python.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::error::Error;
use crate::storage::locate;

/// What stands for its location, in messages and in a job's record.
pub(in crate::input) const LOCATION: &str = "a table in memory";

/// Arrow batches in this process. Clones share their memory.
///
/// Its columns are told apart as a Parquet file's are. Audio may be paths, files' bytes, or samples
/// with their rate. Bytes and samples travel with the rows, so workers need no file for them.
#[derive(Clone)]
pub struct MemoryTable {
    schema: SchemaRef,
    batches: Arc<[RecordBatch]>,
    /// What relative paths start from.
    pub(super) base: String,
}

impl MemoryTable {
    /// Relative paths in the table start from the working folder, as it is now.
    ///
    /// # Errors
    /// If a batch has other columns than `schema`, or the working folder is gone.
    pub fn new(schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<Self, Error> {
        let differs = |batch: &RecordBatch| batch.schema_ref().fields() != schema.fields();
        if let Some(index) = batches.iter().position(differs) {
            return Err(Error::new(LOCATION, format!("batch {index} has other columns")));
        }
        let base = locate(Path::new(".")).map_err(|cause| Error::new(LOCATION, cause))?;
        Ok(Self { schema, batches: batches.into(), base })
    }

    /// Its columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Its rows, as they were given.
    pub fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    /// How many rows it has.
    pub fn num_rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}

impl fmt::Display for MemoryTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.num_rows() {
            1 => f.write_str("a table of 1 row"),
            rows => write!(f, "a table of {rows} rows"),
        }
    }
}

impl fmt::Debug for MemoryTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
