//! Reads a committed shard: its receipt, its rows, and any one row's features.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchReader};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int64Type, SchemaRef};
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use super::media::Media;
use super::receipt::Receipt;
use super::table::{NUM_FRAMES, RECEIPT_KEY, WRITER_NAME, features_column, io_error};
use crate::error::{Error, Result};
use crate::storage::{Reader, Storage, if_present};

/// A row group's small columns lie together, and one request fetches them all.
const READ_AHEAD_BYTES: u64 = 64 << 10;
const BATCH_ROWS: usize = 1024;

pub struct Shard {
    location: String,
    file: Cursor,
    metadata: ArrowReaderMetadata,
    pub receipt: Receipt,
}

impl Shard {
    pub(super) fn open(storage: &Storage, location: String) -> Result<Option<Self>> {
        let opened = if_present(storage.open(&location)).map_err(Error::at(&location))?;
        let Some(reader) = opened else { return Ok(None) };
        let file = Cursor::new(reader);
        let metadata = match ArrowReaderMetadata::load(&file, Default::default()).map_err(io_error)
        {
            Ok(metadata) => metadata,
            Err(error)
                if [ErrorKind::InvalidData, ErrorKind::UnexpectedEof].contains(&error.kind()) =>
            {
                return Ok(None);
            }
            Err(error) => return Err(Error::at(&location)(error)),
        };
        let receipt = || -> Option<Receipt> {
            let footer = metadata.metadata().file_metadata();
            footer.created_by().filter(|writer| writer.starts_with(WRITER_NAME))?;
            let entry =
                footer.key_value_metadata()?.iter().find(|entry| entry.key == RECEIPT_KEY)?;
            let receipt: Receipt = serde_json::from_str(entry.value.as_ref()?).ok()?;
            (receipt.tally.rows == footer.num_rows() as u64).then_some(receipt)
        };
        Ok(receipt().map(|receipt| Self { location, file, metadata, receipt }))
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

    /// The leaves that hold the features, or the embedded files. Only a column of those has two.
    fn payload_leaves(&self) -> Vec<usize> {
        let features = features_column(self.schema()).map(|(index, _)| index);
        let media = Media::find(self.schema()).into_iter().enumerate();
        features.into_iter().chain(media.map(|(earlier, (_, index))| index + earlier)).collect()
    }

    fn reader(
        &self,
        leaves: impl IntoIterator<Item = usize>,
        batch_size: usize,
    ) -> ParquetResult<ParquetRecordBatchReader> {
        let mask = ProjectionMask::leaves(self.metadata.parquet_schema(), leaves);
        let (file, metadata) = (self.file.clone(), self.metadata.clone());
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata);
        builder.with_projection(mask).with_batch_size(batch_size).build()
    }

    /// The embedded file of each of [`Shard::rows`], read as it is asked for.
    pub fn embedded_files(&self) -> Result<impl Iterator<Item = Result<Option<Bytes>>> + use<>> {
        let (location, reader) = (self.location.clone(), self.reader(self.payload_leaves(), 1));
        Ok(reader.map_err(io_error).map_err(Error::at(&self.location))?.map(move |row| {
            let row = row.map_err(|error| Error::new(&location, error))?;
            let cells = row.columns().iter().filter(|column| column.is_valid(0));
            let mut files = cells.flat_map(|it| it.as_struct().column(0).as_binary::<i32>());
            Ok(files.next().flatten().map(Bytes::copy_from_slice))
        }))
    }

    /// Everything but the features, or the bytes of embedded files.
    pub fn rows(&self) -> Result<RecordBatch> {
        let read = || -> ParquetResult<RecordBatch> {
            let (leaves, payload) =
                (self.metadata.parquet_schema().num_columns(), self.payload_leaves());
            let reader =
                self.reader((0..leaves).filter(|leaf| !payload.contains(leaf)), BATCH_ROWS)?;
            let schema = reader.schema();
            Ok(concat_batches(&schema, &reader.collect::<std::result::Result<Vec<_>, _>>()?)?)
        };
        read().map_err(io_error).map_err(Error::at(&self.location))
    }

    /// Where the floats of each of [`Shard::rows`] lie: at the end of its page.
    pub fn feature_ranges(&self, rows: &RecordBatch) -> Result<Vec<Range<u64>>> {
        let Some((column, dim)) = features_column(self.schema()) else { return Ok(Vec::new()) };
        let read = || -> ParquetResult<Vec<Range<u64>>> {
            let reader =
                ParquetMetaDataReader::new().with_offset_index_policy(PageIndexPolicy::Required);
            let metadata = reader.parse_and_finish(&self.file)?;
            let groups = metadata.offset_index().into_iter().flatten();
            let pages = groups.flat_map(|group| group[column].page_locations());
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
}

impl Cursor {
    pub(super) fn new(reader: Reader) -> Self {
        Self { reader: Arc::new(reader), buffer: Arc::default(), position: 0 }
    }

    fn slice(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.end > self.len() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let (held, start) = &mut *self.buffer.lock();
        if range.start < *start || range.end > *start + held.len() as u64 {
            // Near the end, it reaches back to take in the footer.
            let from = range.start.min(self.len().saturating_sub(READ_AHEAD_BYTES));
            *held = self.reader.read_range(from..range.end.max(from + READ_AHEAD_BYTES))?.into();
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
