//! An Arrow file or stream, whose batches can each be read alone.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{FileDecoder, read_footer_length};
use arrow::ipc::{Block, Message, MetadataVersion, root_as_footer, root_as_message};
use bytes::Bytes;

use super::cells::BYTES;
use super::table::{Batch, Result, Stream};
use crate::input::packed;
use crate::storage::Reader;

pub(super) const FILE_MARK: &[u8] = b"ARROW1";
pub(super) const MESSAGE_MARK: &[u8] = &[0xff; 4];
/// A batch is read whole. This is its limit, decompressed.
const MAX_BATCH_BYTES: u64 = 8 << 30;
const PREFIX_BYTES: u64 = 8;
const TRUNCATED: &str = "the Arrow file is truncated";

pub(in crate::input) struct IpcFile {
    file: Arc<Reader>,
    location: String,
    is_gzipped: bool,
    pub(super) schema: SchemaRef,
    version: MetadataVersion,
    /// Where a file's footer says that its dictionaries and then its batches are.
    listed: Option<Vec<u64>>,
}

/// A message's place, and its prefix and metadata.
struct Framed(Block, Vec<u8>);

impl Framed {
    /// `None` at the end of a stream.
    fn at(file: &Reader, start: u64) -> Result<Option<Self>> {
        let prefix = file.read_range(start..start.saturating_add(PREFIX_BYTES))?;
        let len = match prefix[..] {
            [] | [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0] => return Ok(None),
            [0xff, 0xff, 0xff, 0xff, a, b, c, d] => {
                PREFIX_BYTES + u64::from(u32::from_le_bytes([a, b, c, d]))
            }
            _ => return Err("the Arrow file is truncated or damaged".into()),
        };
        if start + len > file.size() {
            return Err(TRUNCATED.into());
        }
        let mut framed = Self(Block::default(), file.read_range(start..start + len)?);
        let body = framed.message()?.bodyLength();
        if u64::try_from(body)? > file.size() - start - len {
            return Err(TRUNCATED.into());
        }
        framed.0 = Block::new(start as i64, len.try_into()?, body);
        Ok(Some(framed))
    }

    fn message(&self) -> Result<Message<'_>> {
        Ok(root_as_message(&self.1[PREFIX_BYTES as usize..])
            .map_err(|_| "the Arrow file is damaged")?)
    }

    fn start(&self) -> u64 {
        self.0.offset() as u64
    }

    fn end(&self) -> u64 {
        self.start() + self.1.len() as u64 + self.0.bodyLength() as u64
    }

    /// All its bytes, unless they would decompress to too many.
    fn read(&self, file: &Reader) -> Result<Buffer> {
        let too_large = || {
            format!("a batch is over the limit of {} GiB; save smaller ones", MAX_BATCH_BYTES >> 30)
        };
        if self.end() - self.start() > MAX_BATCH_BYTES {
            return Err(too_large().into());
        }
        let (bytes, message) = (file.read_range(self.start()..self.end())?, self.message()?);
        let batch = message
            .header_as_record_batch()
            .or(message.header_as_dictionary_batch().and_then(|it| it.data()));
        let buffers = batch.filter(|it| it.compression().is_some()).and_then(|it| it.buffers());
        let sizes = buffers.iter().flatten().filter(|it| it.length() > 0).filter_map(|buffer| {
            let size = bytes[self.1.len()..].get(buffer.offset() as usize..)?.first_chunk()?;
            u64::try_from(i64::from_le_bytes(*size)).ok()
        });
        match sizes.fold(0, u64::saturating_add) {
            ..=MAX_BATCH_BYTES => Ok(Buffer::from_vec(bytes)),
            _ => Err(too_large().into()),
        }
    }
}

impl IpcFile {
    pub(super) fn open(file: Arc<Reader>, location: &str, is_gzipped: bool) -> Result<Self> {
        let no_schema = "the Arrow file has no schema";
        let (schema, version, listed) = if file.read_range(0..FILE_MARK.len() as u64)? == FILE_MARK
        {
            let end = file.size().saturating_sub(10);
            let tail = file.read_range(end..file.size())?.try_into().map_err(|_| TRUNCATED)?;
            let len = read_footer_length(tail).map_err(|_| TRUNCATED)? as u64;
            let footer = file.read_range(end.saturating_sub(len)..end)?;
            let footer =
                root_as_footer(&footer).map_err(|_| "the Arrow file's footer is damaged")?;
            let blocks =
                [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten();
            let starts = blocks.map(|block| block.offset() as u64).collect();
            (fb_to_schema(footer.schema().ok_or(no_schema)?), footer.version(), Some(starts))
        } else {
            let first = Framed::at(&file, 0)?.ok_or(no_schema)?;
            let message = first.message()?;
            (fb_to_schema(message.header_as_schema().ok_or(no_schema)?), message.version(), None)
        };
        Ok(Self {
            file,
            location: location.into(),
            is_gzipped,
            schema: schema.into(),
            version,
            listed,
        })
    }

    fn messages(&self) -> Stream<Framed> {
        let file = Arc::clone(&self.file);
        if let Some(starts) = self.listed.clone() {
            return Box::new(
                starts.into_iter().map(move |at| Ok(Framed::at(&file, at)?.ok_or(TRUNCATED)?)),
            );
        }
        let mut next = Some(0);
        let all = std::iter::from_fn(move || {
            let framed = Framed::at(&file, next.take()?).transpose()?;
            next = framed.as_ref().ok().map(Framed::end);
            Some(framed)
        });
        // The first is the schema.
        Box::new(all.skip(1))
    }

    pub(super) fn estimated_rows(&self) -> Result<u64> {
        const MESSAGES_COUNTED: usize = 32;
        let (mut rows, mut messages) = (0u64, self.messages());
        for framed in messages.by_ref().take(MESSAGES_COUNTED) {
            let batch = framed?.message()?.header_as_record_batch().map(|batch| batch.length());
            rows = rows.saturating_add(batch.unwrap_or(0).try_into()?);
        }
        let counted = messages.next().transpose()?.map_or(self.file.size(), |next| next.start());
        Ok((rows as f64 * self.file.size() as f64 / counted as f64).round() as u64)
    }

    pub(super) fn batches(self: Arc<Self>, embedded: Option<String>) -> Stream<Batch> {
        let (messages, mut decoder) =
            (self.messages(), FileDecoder::new(self.schema.clone(), self.version));
        let mut read = move |framed: Result<Framed>| -> Result<Option<Batch>> {
            let framed = framed?;
            let bytes = framed.read(&self.file)?;
            if framed.message()?.header_as_dictionary_batch().is_some() {
                return Ok(decoder.read_dictionary(&framed.0, &bytes).map(|()| None)?);
            }
            let Some(rows) = decoder.read_record_batch(&framed.0, &bytes)? else { return Ok(None) };
            let Some(column) = &embedded else { return Ok(Some((rows, Vec::new()))) };
            let locate = |(row, file): (usize, Option<&[u8]>)| {
                // Unless the batch is compressed, its values are still where they were read to.
                Some(match bytes.as_ptr_range().contains(&file?.as_ptr()) {
                    true => {
                        let start =
                            framed.start() + (file?.as_ptr().addr() - bytes.as_ptr().addr()) as u64;
                        packed::of_bytes(
                            &self.location,
                            self.is_gzipped,
                            start,
                            file?.len() as u64,
                            column,
                        )
                    }
                    false => packed::of_batch(&self.location, framed.start(), row, column),
                })
            };
            let locations = files_in(&rows, column)?.into_iter().enumerate().map(locate).collect();
            Ok(Some((rows, locations)))
        };
        Box::new(messages.filter_map(move |framed| read(framed).transpose()))
    }

    /// The files in the batch that starts there.
    pub(in crate::input) fn files(&self, start: u64, column: &str) -> Result<Vec<Option<Bytes>>> {
        let framed = Framed::at(&self.file, start)?.ok_or(TRUNCATED)?;
        let decoder = FileDecoder::new(self.schema.clone(), self.version)
            .with_projection(vec![self.schema.index_of(column)?]);
        let rows =
            decoder.read_record_batch(&framed.0, &framed.read(&self.file)?)?.ok_or(TRUNCATED)?;
        Ok(files_in(&rows, column)?
            .into_iter()
            .map(|file| file.map(Bytes::copy_from_slice))
            .collect())
    }
}

fn files_in<'a>(rows: &'a RecordBatch, column: &str) -> Result<Vec<Option<&'a [u8]>>> {
    let missing = || format!("there is no column {column:?} of files");
    let outer = rows.column_by_name(column).ok_or_else(missing)?;
    let inner = outer.as_struct_opt().and_then(|it| it.column_by_name(BYTES)).unwrap_or(outer);
    let files: Vec<_> = match inner.data_type() {
        DataType::Binary => inner.as_binary::<i32>().iter().collect(),
        DataType::LargeBinary => inner.as_binary::<i64>().iter().collect(),
        DataType::BinaryView => inner.as_binary_view().iter().collect(),
        _ => return Err(missing().into()),
    };
    Ok(files
        .into_iter()
        .enumerate()
        .map(|(row, file)| file.filter(|_| outer.is_valid(row)))
        .collect())
}
