//! Writes one shard's Parquet file.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, SchemaRef};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::Compression;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use serde_json::json;

use super::inventory::{INVENTORY_KEY, Inventory, TableSummer};
use super::lease::WriteLease;
use super::media::{self, Media};
use super::pages::Pages;
use super::receipt::Receipt;
use super::seal::{self, SEAL_KEY, Sealer};
use crate::error::{Error, Result};
use crate::storage::Checksum;

pub const ID: &str = "id";
pub const TEXT: &str = "text";
pub const SAMPLE_RATE: &str = "sample_rate";
pub const NUM_SAMPLES: &str = "num_samples";
pub const NUM_FRAMES: &str = "num_frames";
pub const FEATURES: &str = "features";
pub const OUTPUT_PATH: &str = "output_path";
pub const OUTPUT_KEY: &str = "output_key";
pub const ERROR: &str = "error";
pub const WARNING: &str = "warning";
/// The columns that are a job's own. The others are its input's.
pub const NAMES: [&str; 10] = [
    ID,
    TEXT,
    SAMPLE_RATE,
    NUM_SAMPLES,
    NUM_FRAMES,
    FEATURES,
    OUTPUT_PATH,
    OUTPUT_KEY,
    ERROR,
    WARNING,
];

pub const OUTPUT_WIDTH: &str = "output_width";
pub const OUTPUT_HEIGHT: &str = "output_height";
pub const OUTPUT_FRAMES: &str = "output_frames";
pub const OUTPUT_FPS: &str = "output_fps";
/// What describes the picture or video that a model made.
pub const FRAME_COLUMNS: [&str; 4] = [OUTPUT_WIDTH, OUTPUT_HEIGHT, OUTPUT_FRAMES, OUTPUT_FPS];

/// A page's size is a 32-bit number, and its levels can add half as much again.
pub const MAX_ROW_BYTES: usize = 1280 << 20;
pub(super) const RECEIPT_KEY: &str = "pipeline.receipt";
/// A file that another tool rewrote may keep the receipt, but not this, nor our pages.
pub(super) const WRITER_NAME: &str = "pipeline";
/// What a writer holds in memory, and the least that other tools must read at once.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// Features this long end their group at once, so that the writers of many shards don't each hold some.
/// A file must be four times as long, since each would have a group to itself.
const LONG_ROW_BYTES: usize = 1 << 20;

/// Frames of `dim` floats. Null in a row that failed.
pub fn features_field(dim: usize) -> Field {
    let value = Field::new_list_field(DataType::Float32, false);
    let frame = Field::new_list_field(DataType::FixedSizeList(value.into(), dim as i32), false);
    Field::new(FEATURES, DataType::List(frame.into()), true)
}

/// The names of the input's own columns in a job's table, where they lie between `id` and `text`.
pub fn own_names(schema: &SchemaRef) -> Vec<&str> {
    let names = schema.fields().iter().map(|field| field.name().as_str());
    names.skip(1).take_while(|name| *name != TEXT).collect()
}

/// The place of the `features` column in a schema, and its dim.
pub(super) fn features_column(schema: &SchemaRef) -> Option<(usize, usize)> {
    let (index, field) = schema.column_with_name(FEATURES)?;
    let DataType::List(frame) = field.data_type() else { return None };
    let DataType::FixedSizeList(_, dim) = frame.data_type() else { return None };
    Some((index, *dim as usize))
}

pub(super) fn io_error(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(cause) => cause.downcast().map_or_else(io::Error::other, |io| *io),
        other => io::Error::new(io::ErrorKind::InvalidData, other),
    }
}

/// Rows to Parquet bytes.
pub struct Encoder<W: Write + Send> {
    file: SerializedFileWriter<W>,
    factory: ArrowRowGroupWriterFactory,
    schema: SchemaRef,
    features: Option<(usize, usize)>,
    /// The places of the columns of embedded files.
    media: Vec<usize>,
    /// The open row group's writer for each leaf.
    columns: Vec<ArrowColumnWriter>,
    /// By their leaves, the features or the files, whose writers stay empty.
    pages: BTreeMap<usize, Pages>,
    rows: usize,
    /// One for each row of the row groups that are written, if the table has features.
    feature_checksums: Vec<Option<Checksum>>,
}

impl<W: Write + Send> Encoder<W> {
    /// A table has `features` or [`Media`] columns, and not both.
    pub fn new(out: W, schema: &SchemaRef) -> ParquetResult<Self> {
        let (media, schema) = (Media::find(schema), Arc::new(media::stored_schema(schema)));
        // Some readers look for these in the footer, and not in the Arrow schema.
        let notes =
            schema.metadata().iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let properties = WriterProperties::builder()
            .set_key_value_metadata(Some(notes.collect()))
            .set_created_by(format!("{WRITER_NAME} version {}", env!("CARGO_PKG_VERSION")))
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk);
        let writer = ArrowWriter::try_new(out, Arc::clone(&schema), Some(properties.build()))?;
        let (file, factory) = writer.into_serialized_writer()?;
        let features = features_column(&schema);
        let media = media.into_iter().map(|(_, index)| index).collect();
        Ok(Self {
            file,
            factory,
            schema,
            features,
            media,
            columns: Vec::new(),
            pages: BTreeMap::new(),
            rows: 0,
            feature_checksums: Vec::new(),
        })
    }

    /// Each row's little-endian floats, or its embedded file, come apart from `rows`.
    pub fn write(&mut self, rows: &RecordBatch, payloads: Vec<Option<Bytes>>) -> ParquetResult<()> {
        if self.media.is_empty() {
            return self.append(rows.columns(), payloads);
        }
        // One at a time, so that a row group ends as soon as it is full.
        payloads
            .into_iter()
            .enumerate()
            .try_for_each(|(row, file)| self.append(rows.slice(row, 1).columns(), vec![file]))
    }

    fn append(&mut self, arrays: &[ArrayRef], payloads: Vec<Option<Bytes>>) -> ParquetResult<()> {
        if arrays.iter().all(|array| array.is_empty()) {
            return Ok(());
        }
        if self.columns.is_empty() {
            self.columns =
                self.factory.create_column_writers(self.file.flushed_row_groups().len())?;
        }
        self.rows += arrays.first().map_or(0, |array| array.len());
        let mut arrays = arrays.iter();
        let mut leaf = 0;
        for (index, field) in self.schema.fields().iter().enumerate() {
            if let Some((_, dim)) = self.features.filter(|(place, _)| *place == index) {
                let pages = self.pages.entry(leaf).or_default();
                payloads.iter().for_each(|floats| pages.push(floats.clone(), dim));
                leaf += 1;
                continue;
            }
            let Some(mut array) = arrays.next().cloned() else { break };
            if self.media.contains(&index) {
                self.pages
                    .entry(leaf)
                    .or_default()
                    .push_file(array.is_valid(0), payloads[0].clone());
                array = media::as_stored(&array)?;
            }
            for values in compute_leaves(field, &array)? {
                if !self.pages.contains_key(&leaf) {
                    self.columns[leaf].write(&values)?;
                }
                leaf += 1;
            }
        }
        let in_columns = self.columns.iter().map(ArrowColumnWriter::get_estimated_total_bytes);
        let held: usize = in_columns.chain(self.pages.values().map(Pages::bytes)).sum();
        let long_bytes = if self.media.is_empty() { LONG_ROW_BYTES } else { 4 * LONG_ROW_BYTES };
        let has_long_row = payloads.iter().flatten().any(|payload| payload.len() >= long_bytes);
        if held >= ROW_GROUP_BYTES || has_long_row { self.end_row_group() } else { Ok(()) }
    }

    fn end_row_group(&mut self) -> ParquetResult<()> {
        if self.columns.is_empty() {
            return Ok(());
        }
        let leaves = self.file.schema_descr().columns().to_vec();
        let mut group = self.file.next_row_group()?;
        for (leaf, (column, descriptor)) in self.columns.drain(..).zip(leaves).enumerate() {
            match self.pages.remove(&leaf) {
                Some(pages) => {
                    group.append_column(&pages, pages.describe(descriptor)?)?;
                    self.feature_checksums.extend(pages.take_checksums());
                    // A last row that failed has no bytes, so the copy ends before it.
                    self.feature_checksums.resize(self.features.map_or(0, |_| self.rows), None);
                }
                None => column.close()?.append_to_row_group(&mut group)?,
            }
        }
        group.close().map(drop)
    }

    /// `notes` go into the footer, in this order.
    pub fn finish(mut self, notes: impl IntoIterator<Item = KeyValue>) -> ParquetResult<W> {
        self.end_row_group()?;
        notes.into_iter().for_each(|note| self.file.append_key_value_metadata(note));
        self.file.into_inner()
    }
}

/// A shard's file on its way to being committed.
pub struct TableWriter {
    lease: WriteLease,
    location: String,
    encoder: Encoder<Sealer>,
    summer: TableSummer,
}

impl TableWriter {
    pub fn new(lease: &WriteLease, shard: u64, schema: &SchemaRef) -> Result<Self> {
        let location = lease.folder.shard_location(shard);
        let encoder = Encoder::new(Sealer::new(lease.create(&location)?), schema);
        let encoder = encoder.map_err(io_error).map_err(Error::at(&location))?;
        Ok(Self { lease: lease.clone(), encoder, location, summer: TableSummer::default() })
    }

    /// See [`Encoder::write`].
    pub fn write(&mut self, rows: &RecordBatch, payloads: Vec<Option<Bytes>>) -> Result<()> {
        self.summer.add(rows);
        self.encoder.write(rows, payloads).map_err(io_error).map_err(Error::at(&self.location))
    }

    /// It adds the checksums of the table and of any features to `inventory`.
    pub fn commit(
        mut self,
        receipt: &Receipt,
        mut inventory: Inventory,
        has_media: bool,
    ) -> Result<()> {
        let fault = Error::at(&self.location);
        self.encoder.end_row_group().map_err(io_error).map_err(fault)?;
        inventory.table = self.summer.hash();
        inventory.payloads.append(&mut self.encoder.feature_checksums);
        let notes = [
            (RECEIPT_KEY, json!(receipt).to_string()),
            (INVENTORY_KEY, json!(inventory).to_string()),
            (SEAL_KEY, seal::placeholder()),
        ];
        self.encoder.file.inner_mut().start_footer();
        let sealer = self.encoder.finish(notes.map(|(key, text)| KeyValue::new(key.into(), text)));
        let draft = sealer.map_err(io_error).and_then(Sealer::seal).map_err(fault)?;
        if has_media {
            draft.sync_file_system().map_err(fault)?;
        }
        self.lease.publish(draft, &self.location)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
    use arrow::datatypes::{Float32Type, Schema};
    use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn the_library_reads_back_any_rows() {
        let mut random = ChaCha8Rng::seed_from_u64(9);
        for dim in [1, 2, 13, 64, 65, 80, 1024] {
            let mut row = |_| {
                let frames = [0, 1, 2, 70, 300, 9000 / dim][random.next_u32() as usize % 6];
                (0..frames * dim).map(|_| random.next_u32() as f32).collect::<Vec<_>>()
            };
            let rows: Vec<_> = (0..100).map(&mut row).collect();
            let number = Field::new("number", DataType::Int64, false);
            let schema = Arc::new(Schema::new(vec![features_field(dim), number]));
            let mut encoder = Encoder::new(Vec::new(), &schema).unwrap();
            for some in rows.chunks(7) {
                let numbers: ArrayRef = Arc::new(Int64Array::from_value(1, some.len()));
                let bytes = |row: &Vec<f32>| row.iter().flat_map(|it| it.to_le_bytes()).collect();
                let features = some.iter().map(|row| (!row.is_empty()).then(|| bytes(row)));
                let numbers = RecordBatch::try_from_iter([("number", numbers)]).unwrap();
                encoder.write(&numbers, features.collect()).unwrap();
            }
            let file = Bytes::from(encoder.finish([]).unwrap());
            let reader = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
            let table = reader.build().unwrap().next().unwrap().unwrap();
            let read = table[FEATURES].as_list::<i32>();
            assert_eq!(read.len(), rows.len());
            for (read, written) in read.iter().zip(&rows) {
                assert_eq!(read.is_none(), written.is_empty());
                if let Some(frames) = read {
                    let floats = frames.as_fixed_size_list().values();
                    assert_eq!(floats.as_primitive::<Float32Type>().values(), &written[..]);
                }
            }
        }
    }
}
