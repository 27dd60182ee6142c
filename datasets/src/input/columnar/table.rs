//! A Parquet file, an Arrow file or a table in memory, whichever it is.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Fields, SchemaRef};

use super::ipc::{self, IpcFile};
use super::memory::MemoryTable;
use super::parquet::{self, ParquetFile};
use crate::error::Cause;
use crate::input::gzip::is_gzip;
use crate::input::packed;
use crate::storage::Reader;
use crate::values::end_of_bytes;

/// A batch has at most so many rows, and not much more than so many bytes.
pub(super) const BATCH_ROWS: usize = 8192;
pub(super) const BATCH_BYTES: usize = 4 << 20;

pub(in crate::input) type Result<T> = std::result::Result<T, Cause>;
pub(super) type Stream<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

/// Some rows, and where each one's audio is in the file. It is empty if none is.
pub(super) type Batch = (RecordBatch, Vec<Option<String>>);

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread would become an error, and so need not be shown.
pub fn catches_panics() -> bool {
    IS_GUARDED.get()
}

/// The libraries that read these files panic on some kinds of damage.
pub(crate) fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    let was_guarded = IS_GUARDED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(was_guarded);
    result.unwrap_or_else(|_| Err("the file is damaged".into()))
}

pub(in crate::input) fn is_table(head: &[u8]) -> bool {
    [parquet::MARK, ipc::FILE_MARK, ipc::MESSAGE_MARK].iter().any(|mark| head.starts_with(mark))
}

/// What is read of a table, besides its small columns.
#[derive(Clone, Default)]
pub(super) struct Projection {
    /// The column whose bytes are the audio. Each row is told where those are.
    pub(super) embedded: Option<String>,
    /// The columns that are read even if they are bulky.
    pub(super) bulky: Vec<String>,
}

/// A batch's values of the column at this position among all the `fields`. They are null if it was
/// not read.
pub(super) fn column_at(rows: &RecordBatch, fields: &Fields, position: usize) -> ArrayRef {
    // Two columns may have one name.
    let values = match rows.num_columns() == fields.len() {
        true => rows.columns().get(position),
        false => rows.column_by_name(fields[position].name()),
    };
    values.cloned().unwrap_or_else(|| new_null_array(&DataType::Null, rows.num_rows()))
}

/// A batch of any size, as slices of the usual one.
fn slices(batch: Result<Batch>) -> Stream<Batch> {
    let (rows, locations) = match batch {
        Ok(batch) => batch,
        Err(cause) => return Box::new([Err(cause)].into_iter()),
    };
    let mut locations = locations.into_iter();
    let mut next = 0;
    Box::new(std::iter::from_fn(move || {
        let start = Some(next).filter(|start| *start < rows.num_rows())?;
        let most = start..rows.num_rows().min(start + BATCH_ROWS);
        next = end_of_bytes(rows.columns(), most, BATCH_BYTES);
        Some(Ok((rows.slice(start, next - start), locations.by_ref().take(next - start).collect())))
    }))
}

#[derive(Clone)]
pub(in crate::input) enum TableFile {
    Parquet(Arc<ParquetFile>),
    Ipc(Arc<IpcFile>),
    Memory(MemoryTable),
}

impl TableFile {
    pub(in crate::input) fn open(file: Arc<Reader>, location: &str) -> Result<Self> {
        let is_gzipped = is_gzip(&file)?;
        let file = if is_gzipped { packed::unzipped(&file, location)? } else { file };
        Ok(match file.read_range(0..4)? == parquet::MARK {
            true => Self::Parquet(ParquetFile::open(file, location)?.into()),
            false => Self::Ipc(IpcFile::open(file, location, is_gzipped)?.into()),
        })
    }

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Parquet(_) => "Parquet",
            Self::Ipc(_) => "Arrow",
            Self::Memory(_) => "table",
        }
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        match self {
            Self::Parquet(file) => file.schema(),
            Self::Ipc(file) => &file.schema,
            Self::Memory(table) => table.schema(),
        }
    }

    pub(super) fn estimated_rows(&self) -> Result<u64> {
        match self {
            Self::Parquet(file) => Ok(file.rows()),
            Self::Ipc(file) => file.estimated_rows(),
            Self::Memory(table) => Ok(table.num_rows() as u64),
        }
    }

    pub(super) fn batches(&self, projection: Projection) -> Stream<Batch> {
        let mut batches: Stream<Batch> = match self.clone() {
            Self::Parquet(file) => file.batches(projection),
            Self::Ipc(file) => Box::new(file.batches(projection.embedded).flat_map(slices)),
            Self::Memory(table) => {
                let places = 0..table.batches().len();
                let batches = places.map(move |place| Ok((table.batches()[place].clone(), vec![])));
                Box::new(batches.flat_map(slices))
            }
        };
        Box::new(std::iter::from_fn(move || guarded(|| batches.next().transpose()).transpose()))
    }
}
