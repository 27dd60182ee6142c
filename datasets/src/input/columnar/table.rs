//! A Parquet or Arrow file, whichever it is.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};

use super::ipc::{self, IpcFile};
use super::parquet::{self, ParquetFile};
use crate::error::Cause;
use crate::input::gzip::is_gzip;
use crate::input::packed;
use crate::storage::Reader;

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

pub(super) fn is_bytes(kind: &DataType) -> bool {
    matches!(kind, DataType::Binary | DataType::LargeBinary | DataType::BinaryView)
}

pub(super) fn holds(kind: &DataType, is_wanted: fn(&DataType) -> bool) -> bool {
    is_wanted(kind)
        || match kind {
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                holds(item.data_type(), is_wanted)
            }
            DataType::Map(entries, _) => holds(entries.data_type(), is_wanted),
            DataType::Dictionary(_, values) => holds(values, is_wanted),
            DataType::Struct(fields) => fields.iter().any(|it| holds(it.data_type(), is_wanted)),
            _ => false,
        }
}

pub(super) fn holds_bytes(kind: &DataType) -> bool {
    holds(kind, is_bytes)
}

/// Files, or lists of floats such as features. Those are too large to carry along as text.
pub(super) fn is_bulky(kind: &DataType) -> bool {
    holds(kind, |kind| match kind {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            item.data_type().is_floating()
        }
        other => is_bytes(other),
    })
}

#[derive(Clone)]
pub(in crate::input) enum TableFile {
    Parquet(Arc<ParquetFile>),
    Ipc(Arc<IpcFile>),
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
        }
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        match self {
            Self::Parquet(file) => file.schema(),
            Self::Ipc(file) => &file.schema,
        }
    }

    pub(super) fn estimated_rows(&self) -> Result<u64> {
        match self {
            Self::Parquet(file) => Ok(file.rows()),
            Self::Ipc(file) => file.estimated_rows(),
        }
    }

    pub(super) fn all_columns(&self) -> Result<Stream<RecordBatch>> {
        Ok(match self {
            Self::Parquet(file) => file.all_columns()?,
            Self::Ipc(file) => Box::new(Arc::clone(file).batches(None).map(|batch| Ok(batch?.0))),
        })
    }

    /// Bulky columns may be left out. `embedded` names the column whose bytes are the audio.
    pub(super) fn batches(&self, embedded: Option<String>) -> Stream<Batch> {
        let mut batches = match self.clone() {
            Self::Parquet(file) => file.batches(embedded),
            Self::Ipc(file) => file.batches(embedded),
        };
        Box::new(std::iter::from_fn(move || guarded(|| batches.next().transpose()).transpose()))
    }
}
