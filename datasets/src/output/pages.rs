//! The `features` column or embedded files as Parquet pages, one for each row, with the bytes as they
//! lie in memory.
//!
//! The library works out two levels for every float, which costs more than computing the features
//! (`benches/pages.rs`). Here the levels are a few runs, and a row can be read back with one read.
//! The library would also copy a file three times, which matters for a long recording.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use parquet::basic::Encoding;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::ColumnDescPtr;

use crate::storage::Checksum;

/// Repetition levels: what a value is the first of.
const NEW_ROW: u8 = 0;
const NEW_FRAME: u8 = 1;
const SAME_FRAME: u8 = 2;
/// Definition levels.
const NULL_ROW: u8 = 0;
const PRESENT: u8 = 3;
/// Those of a file, which is an optional field of an optional struct.
const NULL_FILE: u8 = 1;
const PRESENT_FILE: u8 = 2;
/// A long row repeats one copy of the levels of this many frames.
const SHARED_FRAMES: usize = 1 << 12;

#[derive(Clone)]
struct Part {
    bytes: Bytes,
    /// Whether it is a row's features, and has not been summed yet.
    needs_checksum: bool,
}

impl Part {
    fn plain(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), needs_checksum: false }
    }
}

/// One row group's pages.
#[derive(Default)]
pub(super) struct Pages {
    parts: VecDeque<Part>,
    /// The checksum of each row's features, once they have been copied out.
    checksums: Arc<Mutex<Vec<Option<Checksum>>>>,
    page_sizes: Vec<usize>,
    levels: usize,
    bytes: usize,
}

impl Pages {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// `floats` is one frame of `dim` values or more, or `None` for a null.
    pub(super) fn push(&mut self, floats: Option<Bytes>, dim: usize) {
        let floats = floats.unwrap_or_default();
        let values = floats.len() / size_of::<f32>();
        let levels = (floats.len() / 4).max(1);
        let mut repetition = Vec::new();
        let mut definition = Vec::new();
        let mut shared_runs = Vec::new();
        run(&mut repetition, NEW_ROW, 1);
        if dim == 1 {
            run(&mut repetition, NEW_FRAME, levels - 1);
        } else if values > 0 {
            let mut frame = Vec::new();
            run(&mut frame, NEW_FRAME, 1);
            run(&mut frame, SAME_FRAME, dim - 1);
            run(&mut repetition, SAME_FRAME, dim - 1);
            let later_frames = values / dim - 1;
            repetition.extend(frame.repeat(later_frames % SHARED_FRAMES));
            if later_frames >= SHARED_FRAMES {
                shared_runs =
                    vec![Bytes::from(frame.repeat(SHARED_FRAMES)); later_frames / SHARED_FRAMES];
            }
        }
        run(&mut definition, if values > 0 { PRESENT } else { NULL_ROW }, levels);

        let repetition_len = repetition.len() + shared_runs.iter().map(Bytes::len).sum::<usize>();
        let body = 2 * size_of::<u32>() + repetition_len + definition.len() + floats.len();
        let mut head = page_header(body, levels);
        let page_size = head.len() + body;
        head.extend((repetition_len as u32).to_le_bytes());
        head.extend(repetition);
        let definition = [&(definition.len() as u32).to_le_bytes()[..], &definition].concat();
        self.page_sizes.push(page_size);
        self.bytes += page_size;
        self.levels += levels;
        self.parts.push_back(Part::plain(head));
        self.parts.extend(shared_runs.into_iter().map(Part::plain));
        self.parts.extend([Part::plain(definition), Part { bytes: floats, needs_checksum: true }]);
    }

    /// `has_struct` says whether the row has a name for the file, even if it has no `file`.
    pub(super) fn push_file(&mut self, has_struct: bool, file: Option<Bytes>) {
        let file = file.filter(|_| has_struct);
        let level = match &file {
            Some(_) => PRESENT_FILE,
            None if has_struct => NULL_FILE,
            None => NULL_ROW,
        };
        let mut definition = Vec::new();
        run(&mut definition, level, 1);
        let mut start = (definition.len() as u32).to_le_bytes().to_vec();
        start.extend(definition);
        start.extend(file.iter().flat_map(|file| (file.len() as u32).to_le_bytes()));
        let file = file.unwrap_or_default();
        let mut head = page_header(start.len() + file.len(), 1);
        head.extend(start);
        self.page_sizes.push(head.len() + file.len());
        self.bytes += head.len() + file.len();
        self.levels += 1;
        self.parts.extend([Part::plain(head), Part::plain(file)]);
    }

    pub(super) fn take_checksums(&self) -> Vec<Option<Checksum>> {
        std::mem::take(&mut self.checksums.lock())
    }

    pub(super) fn describe(&self, column: ColumnDescPtr) -> Result<ColumnCloseResult> {
        let mut index = OffsetIndexBuilder::new();
        let mut offset = 0;
        for &size in &self.page_sizes {
            index.append_offset_and_size(offset, i32::try_from(size)?);
            index.append_row_count(1);
            offset += size as i64;
        }
        let metadata = ColumnChunkMetaData::builder(column)
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE])
            .set_num_values(self.levels as i64)
            .set_total_compressed_size(offset)
            .set_total_uncompressed_size(offset)
            .set_data_page_offset(0)
            .build()?;
        Ok(ColumnCloseResult {
            bytes_written: self.bytes as u64,
            rows_written: self.page_sizes.len() as u64,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: Some(index.build()),
        })
    }
}

fn varint(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// One run of Parquet's RLE encoding.
fn run(out: &mut Vec<u8>, level: u8, count: usize) {
    if count > 0 {
        varint(out, count << 1);
        out.push(level);
    }
}

/// A `PageHeader` in Thrift's compact form.
fn page_header(body_bytes: usize, levels: usize) -> Vec<u8> {
    const NEXT_FIELD_I32: u8 = 0x15;
    const FIELD_5_STRUCT: u8 = 0x2c;
    const END_OF_STRUCT: u8 = 0;
    const DATA_PAGE: usize = 0;
    const PLAIN: usize = 0;
    const RLE: usize = 3;
    let integers = |out: &mut Vec<u8>, values: &[usize]| {
        for value in values {
            out.push(NEXT_FIELD_I32);
            varint(out, value << 1);
        }
    };
    let mut header = Vec::new();
    integers(&mut header, &[DATA_PAGE, body_bytes, body_bytes]);
    header.push(FIELD_5_STRUCT);
    integers(&mut header, &[levels, PLAIN, RLE, RLE]);
    header.extend([END_OF_STRUCT; 2]);
    header
}

pub(super) struct Parts {
    rest: VecDeque<Part>,
    checksums: Arc<Mutex<Vec<Option<Checksum>>>>,
}

impl Read for Parts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(Part { bytes, needs_checksum }) = self.rest.front_mut() {
            // Summed just before they are copied, the floats are fetched from memory only once.
            if std::mem::take(needs_checksum) {
                self.checksums.lock().push((!bytes.is_empty()).then(|| Checksum::of(bytes)));
            }
            if !bytes.is_empty() {
                let len = bytes.len().min(buffer.len());
                bytes.copy_to_slice(&mut buffer[..len]);
                return Ok(len);
            }
            self.rest.pop_front();
        }
        Ok(0)
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.bytes as u64
    }
}

/// The library copies a finished column out of one of these, from its start.
impl ChunkReader for Pages {
    type T = Parts;

    fn get_read(&self, _start: u64) -> Result<Parts> {
        Ok(Parts { rest: self.parts.clone(), checksums: Arc::clone(&self.checksums) })
    }

    fn get_bytes(&self, _start: u64, _length: usize) -> Result<Bytes> {
        Err(ParquetError::General("pages are only read in order".into()))
    }
}
