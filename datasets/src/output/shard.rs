//! Reads a committed shard: its receipt, its rows, and any one row's features.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{AsArray, RecordBatch, RecordBatchReader};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int64Type, Schema, SchemaRef};
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use super::integrity::Depth;
use super::inventory::{INVENTORY_KEY, Inventory, TableSummer};
use super::lineage::Lineage;
use super::media::Media;
use super::origins::Origin;
use super::receipt::Receipt;
use super::seal::{self, SEAL_KEY};
use super::table::{NUM_FRAMES, RECEIPT_KEY, WRITER_NAME, features_column, io_error};
use crate::error::{Error, Result};
use crate::input::guarded;
use crate::storage::{
    Checksum, OUTAGE, Reader, Storage, if_present, is_outage, is_unreachable, tells_of_outage,
};

/// A row group's small columns lie together, and one request fetches them all.
const READ_AHEAD_BYTES: u64 = 64 << 10;
const DAMAGED: &str = "the shard is damaged; run its job again with --verify";

pub struct Shard {
    location: String,
    file: Cursor,
    metadata: ArrowReaderMetadata,
    /// `None` in the shards of releases that wrote no checksums.
    seal: Option<Checksum>,
    inventory: OnceLock<Option<Inventory>>,
    pub receipt: Receipt,
}

/// What lies under a shard's name.
pub enum Found {
    Missing,
    /// A file that is cut short, or whose footer can't be read.
    Damaged,
    /// A whole Parquet file that another tool or job wrote.
    Foreign,
    Own(Box<Shard>),
}

fn footer_value<'a>(metadata: &'a ArrowReaderMetadata, key: &str) -> Option<&'a str> {
    let entries = metadata.metadata().file_metadata().key_value_metadata()?;
    entries.iter().find(|entry| entry.key == key)?.value.as_deref()
}

/// Runs the Parquet reader. The result is `None` if the file's bytes are at fault, and not the storage.
fn unless_damaged<T>(read: impl FnOnce() -> ParquetResult<T>) -> io::Result<Option<T>> {
    match guarded(|| Ok(read().map_err(io_error))) {
        Ok(Ok(value)) => Ok(Some(value)),
        Ok(Err(error)) if is_outage(&error) || is_unreachable(&error) => Err(error),
        // Arrow's reader passes the storage's errors on as text.
        Ok(Err(error)) if tells_of_outage(&error.to_string()) => Err(io::Error::new(OUTAGE, error)),
        _ => Ok(None),
    }
}

impl Shard {
    pub(super) fn open(storage: &Storage, location: String) -> Result<Found> {
        let opened = if_present(storage.open(&location)).map_err(Error::at(&location))?;
        let Some(reader) = opened else { return Ok(Found::Missing) };
        let file = Cursor::new(reader);
        let metadata = unless_damaged(|| ArrowReaderMetadata::load(&file, Default::default()));
        let Some(metadata) = metadata.map_err(Error::at(&location))? else {
            return Ok(Found::Damaged);
        };
        let footer = metadata.metadata().file_metadata();
        if footer.created_by().is_some_and(|writer| !writer.starts_with(WRITER_NAME)) {
            return Ok(Found::Foreign);
        }
        let receipt = footer_value(&metadata, RECEIPT_KEY)
            .and_then(|text| serde_json::from_str::<Receipt>(text).ok())
            .filter(|receipt| receipt.tally.rows == footer.num_rows() as u64);
        let seal = footer_value(&metadata, SEAL_KEY).and_then(seal::parse);
        let has_lost_its_seal = seal.is_none() && footer_value(&metadata, INVENTORY_KEY).is_some();
        Ok(match receipt {
            Some(receipt) if footer.created_by().is_some() && !has_lost_its_seal => {
                let inventory = OnceLock::new();
                Found::Own(Box::new(Self { location, file, metadata, seal, inventory, receipt }))
            }
            _ => Found::Damaged,
        })
    }

    /// `None` in the shards of releases that kept none.
    pub fn inventory(&self) -> Option<&Inventory> {
        let parse = || serde_json::from_str(footer_value(&self.metadata, INVENTORY_KEY)?).ok();
        self.inventory.get_or_init(parse).as_ref()
    }

    /// Where the audio of each row is, as far as the shard says.
    pub fn origins(&self) -> Result<Vec<Option<Origin>>> {
        let rows = self.receipt.tally.rows as usize;
        let Some(packed) = &self.inventory().unwrap_or_default().origins else {
            return Ok(vec![None; rows]);
        };
        let origins = packed.unpack().filter(|origins| origins.len() == rows);
        origins.ok_or_else(|| Error::new(&self.location, DAMAGED))
    }

    pub fn lineage(&self) -> Option<&Lineage> {
        self.inventory()?.lineage()
    }

    /// For each row of the table, its position in the shard's piece of the input. `None` in a
    /// shard that does not say.
    pub fn positions(&self) -> Option<Vec<u32>> {
        let parts = &self.inventory()?.positions;
        let positions = match parts.is_empty() {
            true => self.lineage()?.written().collect(),
            false => parts.clone(),
        };
        (positions.len() as u64 == self.receipt.tally.rows).then_some(positions)
    }

    /// Whether the Parquet file is as it was written.
    pub(super) fn is_intact(&self, depth: Depth) -> Result<bool> {
        let file = &*self.file.reader;
        let is_intact = match (self.seal, depth) {
            (None, Depth::Sizes) => Ok(true),
            (None, Depth::Checksums) => return Ok(self.rows_unless_damaged()?.is_some()),
            (Some(_), _) if self.inventory().is_none() => Ok(false),
            (Some(seal), Depth::Sizes) => seal::is_in_place(seal, file),
            (Some(seal), Depth::Checksums) => {
                Checksum::of_start(file, seal.bytes.min(file.size())).map(|found| found == seal)
            }
        };
        is_intact.map_err(Error::at(&self.location))
    }

    /// Some of the table's columns, which may be the features or embedded files. The whole file is
    /// checked first.
    pub fn checked_batches(
        &self,
        columns: &[usize],
        batch_size: usize,
    ) -> Result<ParquetRecordBatchReader> {
        if !self.is_intact(Depth::Checksums)? {
            return Err(Error::new(&self.location, DAMAGED));
        }
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), columns.iter().copied());
        self.builder(mask, batch_size).build().map_err(io_error).map_err(Error::at(&self.location))
    }

    /// Whether [`Shard::rows`] leaves out that column, or the most of it.
    pub fn is_payload(&self, column: usize) -> bool {
        features_column(self.schema()).is_some_and(|(index, _)| index == column)
            || Media::find(self.schema()).iter().any(|&(_, index)| index == column)
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    pub fn size(&self) -> u64 {
        self.file.len()
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    pub fn has_features(&self) -> bool {
        features_column(self.schema()).is_some()
    }

    pub fn embeds_media(&self) -> bool {
        !Media::find(self.schema()).is_empty()
    }

    /// The leaves that hold the features, or the bytes of embedded files.
    fn payload_leaves(&self) -> Vec<usize> {
        let features = features_column(self.schema()).map(|(column, _)| column);
        let media = Media::find(self.schema()).into_iter().map(|(_, column)| column);
        features.into_iter().chain(media).map(|column| self.first_leaf(column)).collect()
    }

    /// Parquet stores each field of a struct as a leaf of its own.
    fn first_leaf(&self, column: usize) -> usize {
        let schema = self.metadata.parquet_schema();
        (0..schema.num_columns()).filter(|&leaf| schema.get_column_root_idx(leaf) < column).count()
    }

    fn reader(
        &self,
        leaves: impl IntoIterator<Item = usize>,
        batch_size: usize,
    ) -> ParquetResult<ParquetRecordBatchReader> {
        let mask = ProjectionMask::leaves(self.metadata.parquet_schema(), leaves);
        self.builder(mask, batch_size).build()
    }

    fn builder(
        &self,
        mask: ProjectionMask,
        batch_size: usize,
    ) -> ParquetRecordBatchReaderBuilder<Cursor> {
        let file = self.file.clone();
        let metadata = self.metadata.clone();
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata);
        builder.with_projection(mask).with_batch_size(batch_size)
    }

    /// The embedded file of each of [`Shard::rows`] from `first` on, read as it is asked for.
    pub fn embedded_files(
        &self,
        first: usize,
    ) -> Result<impl Iterator<Item = Result<Option<Bytes>>> + use<>> {
        let location = self.location.clone();
        let mut groups = Vec::new();
        let mut skipped = first;
        for (index, group) in self.metadata.metadata().row_groups().iter().enumerate() {
            match skipped.checked_sub(group.num_rows() as usize).filter(|_| groups.is_empty()) {
                Some(rest) => skipped = rest,
                None => groups.push(index),
            }
        }
        let mask = ProjectionMask::leaves(self.metadata.parquet_schema(), self.payload_leaves());
        let reader = self.builder(mask, 1).with_row_groups(groups).with_offset(skipped).build();
        Ok(reader.map_err(io_error).map_err(Error::at(&self.location))?.map(move |row| {
            let row = row.map_err(|error| Error::new(&location, error))?;
            let cells = row.columns().iter().filter(|column| column.is_valid(0));
            let mut files = cells.flat_map(|cell| cell.as_struct().column(0).as_binary::<i32>());
            Ok(files.next().flatten().map(Bytes::copy_from_slice))
        }))
    }

    /// Everything but the features, or the bytes of embedded files. It is checked against its hash.
    pub fn rows(&self) -> Result<RecordBatch> {
        self.rows_unless_damaged()?.ok_or_else(|| Error::new(&self.location, DAMAGED))
    }

    pub(super) fn rows_unless_damaged(&self) -> Result<Option<RecordBatch>> {
        let read = || -> ParquetResult<RecordBatch> {
            let leaves = self.metadata.parquet_schema().num_columns();
            let payload = self.payload_leaves();
            // In several batches, a column's dictionaries might not fit its keys together.
            let rows = (self.receipt.tally.rows as usize).max(1);
            let reader = self.reader((0..leaves).filter(|leaf| !payload.contains(leaf)), rows)?;
            let metadata = self.schema().metadata().clone();
            let schema = Schema::new_with_metadata(reader.schema().fields().clone(), metadata);
            let batches = reader.collect::<std::result::Result<Vec<_>, _>>()?;
            Ok(concat_batches(&Arc::new(schema), &batches)?)
        };
        let is_as_written = |rows: &RecordBatch| {
            let mut summer = TableSummer::default();
            summer.add(rows);
            self.seal.is_none()
                || self.inventory().is_some_and(|inventory| inventory.table == summer.hash())
        };
        Ok(unless_damaged(read).map_err(Error::at(&self.location))?.filter(is_as_written))
    }

    /// Where the floats of each of [`Shard::rows`] lie: at the end of its page.
    pub fn feature_ranges(&self, rows: &RecordBatch) -> Result<Vec<Range<u64>>> {
        let Some((column, dim)) = features_column(self.schema()) else { return Ok(Vec::new()) };
        let leaf = self.first_leaf(column);
        let read = || -> ParquetResult<Vec<Range<u64>>> {
            let reader =
                ParquetMetaDataReader::new().with_offset_index_policy(PageIndexPolicy::Required);
            let metadata = reader.parse_and_finish(&self.file)?;
            let groups = metadata.offset_index().into_iter().flatten();
            let pages = groups.flat_map(|group| group[leaf].page_locations());
            let ranges =
                pages.zip(rows[NUM_FRAMES].as_primitive::<Int64Type>()).map(|(page, frames)| {
                    let end = page.offset as u64 + page.compressed_page_size as u64;
                    end.saturating_sub(frames.unwrap_or(0) as u64 * (dim * size_of::<f32>()) as u64)
                        ..end
                });
            let ranges: Vec<_> = ranges.collect();
            let is_whole = ranges.len() == rows.num_rows();
            is_whole.then_some(ranges).ok_or(ParquetError::General("a row has no page".into()))
        };
        read().map_err(io_error).map_err(Error::at(&self.location))
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.file.reader.read_range(range).map_err(Error::at(&self.location))?.into())
    }
}

/// A place in a file, with a shared buffer.
#[derive(Clone)]
pub(super) struct Cursor {
    reader: Arc<Reader>,
    /// The last bytes read, and their offset.
    buffer: Arc<Mutex<(Bytes, u64)>>,
    position: u64,
    read_ahead: u64,
}

impl Cursor {
    pub(super) fn new(reader: Reader) -> Self {
        Self {
            reader: Arc::new(reader),
            buffer: Arc::default(),
            position: 0,
            read_ahead: READ_AHEAD_BYTES,
        }
    }

    pub(super) fn with_read_ahead(self, bytes: u64) -> Self {
        Self { read_ahead: bytes, ..self }
    }

    pub(super) fn slice(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.end > self.len() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let (held, start) = &mut *self.buffer.lock();
        if range.start < *start || range.end > *start + held.len() as u64 {
            // Near the end, it reaches back to take in the footer.
            let from = range.start.min(self.len().saturating_sub(self.read_ahead));
            *held = self.reader.read_range(from..range.end.max(from + self.read_ahead))?.into();
            *start = from;
        }
        Ok(held.slice((range.start - *start) as usize..(range.end - *start) as usize))
    }
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.len().min(self.position + buffer.len() as u64);
        let bytes = self.slice(self.position.min(end)..end)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl Length for Cursor {
    fn len(&self) -> u64 {
        self.reader.size()
    }
}

impl ChunkReader for Cursor {
    type T = Self;

    fn get_read(&self, position: u64) -> ParquetResult<Self> {
        Ok(Self { position, ..self.clone() })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        Ok(self.slice(start..start.saturating_add(length as u64))?)
    }
}
