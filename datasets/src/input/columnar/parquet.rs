//! A Parquet file's columns in order, and the files in its rows a few pages at a time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type;
use parquet::column::page::PageReader;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::cells::{BYTES, PATH, is_bulky};
use super::table::{BATCH_BYTES, BATCH_ROWS, Batch, Projection, Result, Stream};
use crate::input::cursor::Cursor;
use crate::input::packed;
use crate::input::types::{holds, rewritten};
use crate::storage::{Reader, is_s3};

pub(super) const MARK: &[u8] = b"PAR1";
/// Pages of files are read together until they make this much. A request to S3 costs far more.
const RUN_BYTES: [u64; 2] = [256 << 10, 8 << 20];
const READ_AHEAD_BYTES: u64 = 16 << 10;

#[derive(Clone)]
struct Chunks(Arc<Reader>);

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for Chunks {
    type T = Cursor;

    fn get_read(&self, position: u64) -> ParquetResult<Cursor> {
        Ok(Cursor::new(&self.0, position, READ_AHEAD_BYTES))
    }

    fn get_bytes(&self, start: u64, len: usize) -> ParquetResult<Bytes> {
        match start.checked_add(len as u64).filter(|end| *end <= self.len()) {
            Some(end) => Ok(self.0.read_range(start..end)?.into()),
            None => Err(ParquetError::EOF("a page lies past the end of the file".into())),
        }
    }
}

/// The row of a group at which each run of pages starts, and then the group's length.
type Runs = Arc<[usize]>;

pub(in crate::input) struct ParquetFile {
    file: Chunks,
    location: String,
    /// As the file declares it. Its dictionaries are read as their values.
    schema: SchemaRef,
    metadata: ArrowReaderMetadata,
    /// The first row of each group, and then the number of rows.
    starts: Vec<u64>,
    /// By group and leaf.
    runs: Mutex<HashMap<(usize, usize), Runs>>,
}

/// The reader refuses Polars' dictionaries of views, and the engine would undo the others anyway.
fn without_dictionaries(metadata: ArrowReaderMetadata) -> ArrowReaderMetadata {
    let fields = metadata.schema().fields();
    let has_one = |field: &FieldRef| {
        holds(field.data_type(), |kind| matches!(kind, DataType::Dictionary(..)))
    };
    if !fields.iter().any(has_one) {
        return metadata;
    }
    let as_values = |kind| if let DataType::Dictionary(_, values) = kind { *values } else { kind };
    let plain = |field: &FieldRef| match has_one(field) {
        true => Field::clone(field).with_data_type(rewritten(field.data_type(), as_values)),
        false => Field::clone(field),
    };
    let schema = Schema::new(Vec::from_iter(fields.iter().map(plain)));
    let options = ArrowReaderOptions::new().with_schema(schema.into());
    ArrowReaderMetadata::try_new(Arc::clone(metadata.metadata()), options).unwrap_or(metadata)
}

impl ParquetFile {
    pub(super) fn open(file: Arc<Reader>, location: &str) -> Result<Self> {
        let file = Chunks(file);
        if file.0.read_range(file.len().saturating_sub(4)..file.len())? != MARK {
            return Err("the Parquet file is truncated: its footer is missing".into());
        }
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
        let metadata = ArrowReaderMetadata::load(&file, options)?;
        let mut starts = vec![0u64];
        for group in metadata.metadata().row_groups() {
            starts.push(starts[starts.len() - 1].saturating_add(group.num_rows().try_into()?));
        }
        Ok(Self {
            file,
            location: location.into(),
            schema: Arc::clone(metadata.schema()),
            metadata: without_dictionaries(metadata),
            starts,
            runs: Mutex::default(),
        })
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(super) fn rows(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    /// The leaf that holds a column's files.
    fn leaf(&self, column: &str) -> Result<usize> {
        let leaf = self.metadata.parquet_schema().columns().iter().position(|leaf| {
            let path = leaf.path().parts();
            (path == [column] || path == [column, BYTES])
                && (leaf.physical_type(), leaf.max_rep_level()) == (Type::BYTE_ARRAY, 0)
        });
        Ok(leaf.ok_or_else(|| format!("there is no column {column:?} of files"))?)
    }

    pub(super) fn batches(self: Arc<Self>, projection: Projection) -> Stream<Batch> {
        let groups = (0..self.starts.len() - 1).flat_map(move |group| {
            self.group(group, projection.clone())
                .unwrap_or_else(|error| Box::new([Err(error)].into_iter()))
        });
        Box::new(groups)
    }

    fn group(&self, group: usize, projection: Projection) -> Result<Stream<Batch>> {
        let Projection { embedded, bulky } = projection;
        let leaves = self.metadata.parquet_schema();
        let is_read = |&leaf: &usize| {
            let field = self.schema.field(leaves.get_column_root_idx(leaf));
            let is_name = leaves.column(leaf).path().parts()[1..] == [PATH];
            !is_bulky(field.data_type())
                || bulky.contains(field.name())
                || is_name && matches!(field.data_type(), DataType::Struct(_))
        };
        let read = Vec::from_iter((0..leaves.num_columns()).filter(is_read));
        let file = self.file.clone();
        let reader =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone())
                .with_batch_size(self.batch_rows(group, &read))
                .with_projection(ProjectionMask::leaves(leaves, read))
                .with_row_groups(vec![group])
                .build()?;
        let presence = embedded.as_ref().map(|column| self.presence(group, column)).transpose()?;
        let (location, first, mut next) = (self.location.clone(), self.starts[group], 0);
        Ok(Box::new(reader.map(move |rows| {
            let rows = rows?;
            let range = next..next + rows.num_rows();
            next = range.end;
            let locations = embedded.iter().zip(&presence).flat_map(|(column, presence)| {
                range.clone().map(|row| {
                    let is_present = presence.get(row).or(presence.last()) == Some(&true);
                    is_present.then(|| packed::of_row(&location, first + row as u64, column))
                })
            });
            Ok((rows, locations.collect()))
        })))
    }

    /// How many of a group's rows make a batch of these leaves, going by their mean size.
    fn batch_rows(&self, group: usize, leaves: &[usize]) -> usize {
        let group = self.metadata.metadata().row_group(group);
        let bytes_of = |&leaf: &usize| {
            let column = group.column(leaf);
            // Repeated values take less in the file than when they are read.
            column.uncompressed_size().max(column.unencoded_byte_array_data_bytes().unwrap_or(0))
        };
        let bytes = leaves.iter().map(bytes_of).fold(0, i64::saturating_add);
        let row_bytes = (bytes / group.num_rows().max(1)).max(1) as usize;
        (BATCH_BYTES / row_bytes).clamp(1, BATCH_ROWS)
    }

    /// Which of a group's rows hold a file. One value stands for all.
    fn presence(&self, group: usize, column: &str) -> Result<Vec<bool>> {
        let (leaf, metadata) = (self.leaf(column)?, self.metadata.metadata().row_group(group));
        match metadata.column(leaf).statistics().and_then(|it| it.null_count_opt()) {
            Some(0) => return Ok(vec![true]),
            Some(nulls) if nulls == metadata.num_rows() as u64 => return Ok(vec![false]),
            _ => {}
        }
        let mut presence = Vec::new();
        for run in self.runs(group, leaf)?.windows(2) {
            presence.extend(self.read(group, leaf, run[0]..run[1])?.iter().map(Option::is_some));
        }
        Ok(presence)
    }

    fn pages(&self, group: usize, leaf: usize) -> Result<SerializedPageReader<Chunks>> {
        let metadata = self.metadata.metadata();
        let index = metadata.offset_index().and_then(|index| index.get(group)?.get(leaf));
        let (index, group) =
            (index.map(|it| it.page_locations().clone()), metadata.row_group(group));
        let (file, rows) = (Arc::new(self.file.clone()), group.num_rows() as usize);
        Ok(SerializedPageReader::new(file, group.column(leaf), rows, index)?)
    }

    fn runs(&self, group: usize, leaf: usize) -> Result<Runs> {
        if let Some(runs) = self.runs.lock().get(&(group, leaf)) {
            return Ok(Arc::clone(runs));
        }
        let metadata = self.metadata.metadata().row_group(group);
        let rows = metadata.num_rows() as usize;
        let row_bytes = metadata.column(leaf).uncompressed_size() as u64 / rows.max(1) as u64;
        let fewest =
            (RUN_BYTES[usize::from(is_s3(&self.location))] / row_bytes.max(1)).max(1) as usize;
        let (mut pages, mut starts, mut row) = (self.pages(group, leaf)?, vec![0], 0);
        while let Some(page) = pages.peek_next_page()? {
            row += page.num_rows.or(page.num_levels).filter(|_| !page.is_dict).unwrap_or(0);
            if row < rows && row >= starts[starts.len() - 1] + fewest {
                starts.push(row);
            }
            pages.skip_next_page()?;
        }
        starts.push(rows);
        Ok(Arc::clone(self.runs.lock().entry((group, leaf)).or_insert(starts.into())))
    }

    /// The rows that are read together with this one.
    pub(in crate::input) fn run_of(&self, row: u64, column: &str) -> Result<Range<u64>> {
        let group = self.group_of(row)?;
        let (runs, first) = (self.runs(group, self.leaf(column)?)?, self.starts[group]);
        let next = runs.partition_point(|start| first + *start as u64 <= row);
        Ok(first + runs[next - 1] as u64..first + runs[next] as u64)
    }

    fn group_of(&self, row: u64) -> Result<usize> {
        match row < self.rows() {
            true => Ok(self.starts.partition_point(|start| *start <= row) - 1),
            false => Err("the file has no such row".into()),
        }
    }

    pub(in crate::input) fn files(
        &self,
        run: Range<u64>,
        column: &str,
    ) -> Result<Vec<Option<Bytes>>> {
        let group = self.group_of(run.start)?;
        let [start, end] = [run.start, run.end].map(|row| (row - self.starts[group]) as usize);
        self.read(group, self.leaf(column)?, start..end)
    }

    fn read(&self, group: usize, leaf: usize, rows: Range<usize>) -> Result<Vec<Option<Bytes>>> {
        let column = self.metadata.parquet_schema().column(leaf);
        let (present, pages) = (column.max_def_level(), Box::new(self.pages(group, leaf)?));
        let mut reader = ColumnReaderImpl::<ByteArrayType>::new(column, pages);
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        reader.skip_records(rows.start)?;
        let (count, ..) = reader.read_records(rows.len(), Some(&mut levels), None, &mut values)?;
        let mut values = values.into_iter().map(Bytes::from_owner);
        let is_present = |row: usize| levels.get(row).is_none_or(|level| *level == present);
        Ok((0..count).map(|row| is_present(row).then(|| values.next()).flatten()).collect())
    }
}
