//! WebDataset shards: a tar in which a sample's files share a key.

use std::collections::HashMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use arrow::error::ArrowError;
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use bytes::Bytes;
use parquet::file::reader::Length;

use super::folder::{Folder, tar_name};
use super::lease::WriteLease;
use super::shard::Cursor;
use crate::error::{Error, Result};
use crate::storage::{Draft, is_s3};

const BLOCK_BYTES: u64 = 512;
/// Each request to a bucket takes long, while from a disk it pays to read little but the headers.
const OBJECT_READ_BYTES: u64 = 8 << 20;
const FILE_READ_BYTES: u64 = 4 << 10;

pub struct TarWriter {
    lease: WriteLease,
    location: String,
    tar: tar::Builder<Draft>,
    bytes: u64,
}

impl TarWriter {
    pub fn new(lease: &WriteLease, shard: u64) -> Result<Self> {
        let location = lease.folder.location(&tar_name(shard));
        let tar = tar::Builder::new(lease.create(&location)?);
        Ok(Self { lease: lease.clone(), location, tar, bytes: 0 })
    }

    /// Adds a file made of `head` and then `body`. It has no date, so that every run gives the same tar.
    pub fn append(&mut self, name: &str, head: &[u8], body: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_ustar();
        let size = (head.len() + body.len()) as u64;
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        self.bytes += BLOCK_BYTES + size.next_multiple_of(BLOCK_BYTES);
        self.tar.append_data(&mut header, name, head.chain(body)).map_err(Error::at(&self.location))
    }

    /// Returns the tar's size. An empty one is not written, since it trips some readers.
    pub fn publish(self) -> Result<u64> {
        if self.bytes == 0 {
            return Ok(0);
        }
        let draft = self.tar.into_inner().map_err(Error::at(&self.location))?;
        // The archive ends with two empty blocks.
        self.lease.publish(draft, &self.location).map(|()| self.bytes + 2 * BLOCK_BYTES)
    }
}

/// Reads the files of one of our own tars. It is fastest if they are asked for in order.
pub struct TarReader {
    location: String,
    tar: Cursor,
    /// Where the files lie whose headers have been read.
    files: HashMap<Vec<u8>, Range<u64>>,
    next_header: u64,
}

impl TarReader {
    pub fn open(folder: &Folder, shard: u64) -> Result<Self> {
        let location = folder.location(&tar_name(shard));
        let reader = folder.storage.open(&location).map_err(Error::at(&location))?;
        let read_ahead = if is_s3(&location) { OBJECT_READ_BYTES } else { FILE_READ_BYTES };
        let tar = Cursor::new(reader).with_read_ahead(read_ahead);
        Ok(Self { location, tar, files: HashMap::new(), next_header: 0 })
    }

    pub fn find(&mut self, name: &str) -> Result<Bytes> {
        let mut find = || loop {
            if let Some(range) = self.files.get(name.as_bytes()) {
                return self.tar.slice(range.clone());
            }
            let start = self.next_header + BLOCK_BYTES;
            let block = self.tar.slice(self.next_header..start)?;
            let header = tar::Header::from_byte_slice(&block);
            let size = header.size().map_err(|_| io::Error::other(format!("it lacks {name}")))?;
            let end = start.saturating_add(size);
            self.files.insert(header.path_bytes().into(), start..end);
            self.next_header = end.min(self.tar.len()).next_multiple_of(BLOCK_BYTES);
        };
        find().map_err(Error::at(&self.location))
    }
}

/// What makes little-endian floats a NumPy file.
pub fn npy_header(frames: usize, dim: usize) -> Vec<u8> {
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    const TEXT_BYTES: usize = 128 - START.len() - size_of::<u16>();
    let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({frames}, {dim}), }}");
    let text = format!("{text:width$}\n", width = TEXT_BYTES - 1);
    [START, &(TEXT_BYTES as u16).to_le_bytes(), text.as_bytes()].concat()
}

/// Each row as a JSON object on one line.
pub fn json_rows(rows: &RecordBatch) -> std::result::Result<Vec<String>, ArrowError> {
    json_lines(rows, WriterBuilder::new().with_explicit_nulls(true))
}

/// Each row as a sample's `KEY.json`, in which missing text is empty and any other missing value
/// is left out.
///
/// Hugging Face datasets takes each key's type from the first five samples. It fails on a later
/// value if those held only nulls or empty lists, and drops the value if they lacked the key.
pub fn sample_json(rows: &RecordBatch) -> std::result::Result<Vec<String>, ArrowError> {
    let mut columns = Vec::new();
    for (field, values) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        let texts = values.data_type().is_string().then(|| cast(values, &DataType::Utf8));
        let texts = texts.transpose()?;
        let values: ArrayRef = match texts.as_ref().map(|texts| texts.as_string::<i32>()) {
            Some(texts) => {
                Arc::new(StringArray::from_iter_values(texts.iter().map(Option::unwrap_or_default)))
            }
            None => {
                let is_untyped = |row| Some(!shows_its_type(values, row));
                nullif(values, &(0..values.len()).map(is_untyped).collect::<BooleanArray>())?
            }
        };
        columns.push((field.name(), values, true));
    }
    let rows = RecordBatch::try_from_iter_with_nullable(columns)?;
    json_lines(&rows, WriterBuilder::new().with_explicit_nulls(false))
}

/// Whether a value's JSON tells its type. A float that is not finite is written as null.
fn shows_its_type(values: &dyn Array, row: usize) -> bool {
    values.is_valid(row)
        && match values.data_type() {
            DataType::Float32 => values.as_primitive::<Float32Type>().value(row).is_finite(),
            DataType::Float64 => values.as_primitive::<Float64Type>().value(row).is_finite(),
            DataType::List(_) => {
                let items = values.as_list::<i32>().value(row);
                (0..items.len()).any(|item| shows_its_type(&items, item))
            }
            _ => true,
        }
}

fn json_lines(
    rows: &RecordBatch,
    options: WriterBuilder,
) -> std::result::Result<Vec<String>, ArrowError> {
    let mut writer = options.build::<_, LineDelimited>(Vec::new());
    writer.write(rows)?;
    writer.finish()?;
    Ok(String::from_utf8_lossy(&writer.into_inner()).lines().map(String::from).collect())
}
