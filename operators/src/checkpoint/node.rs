//! The plan node that copies the rows which pass it, and adds those that an update takes up there.
//!
//! The writer may be in another process, so the copies travel to it among the rows. Each is in a row
//! of its own that counts as dropped, and which every step therefore passes by.

use std::fmt;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, LargeBinaryArray, LargeStringArray, RecordBatch,
    StringArray, UInt32Array,
};
use arrow::compute::{filter_record_batch, is_null, take_record_batch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_datasets::column::ERROR;
use pipeline_datasets::output::{pack_rows, unpack_rows};
use serde::{Deserialize, Serialize};

use super::records::{PAYLOADS, Unchanged, as_field};
use crate::columns::{BatchStream, batch, named, set, slice_bytes, slices};
use crate::row_columns::{DROPPED, POSITION};
use crate::step::{Step, StepContext};

/// A row that carries copies has them in this column (`LargeBinary`), and their point in the next.
const RECORD: &str = "checkpoint_rows";
const POINT: &str = "checkpoint_point";
/// The copies go on to the writer once they are this large.
const RECORD_BYTES: usize = 16 << 20;
const RESTORED_BATCH_ROWS: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    point: String,
    /// What the copies leave out. With none, no copies are made.
    unchanged: Option<Unchanged>,
    /// The rows that start here, in order, packed and in Base64.
    restored: Option<String>,
}

impl Checkpoint {
    pub(crate) fn new(
        point: String,
        unchanged: Option<Unchanged>,
        restored: Option<&RecordBatch>,
    ) -> Result<Self> {
        let packed = restored.map(|rows| pack_rows(std::slice::from_ref(rows))).transpose()?;
        Ok(Self { point, unchanged, restored: packed.map(|bytes| BASE64_STANDARD.encode(bytes)) })
    }

    fn restored(&self, schema: &SchemaRef) -> Result<RecordBatch> {
        let Some(text) = &self.restored else {
            return Ok(RecordBatch::new_empty(Arc::clone(schema)));
        };
        let bytes =
            BASE64_STANDARD.decode(text).map_err(|error| exec_datafusion_err!("{error}"))?;
        conform(&unpack_rows(&bytes)?, schema)
    }
}

impl Step for Checkpoint {
    const NAME: &'static str = "CheckpointExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let mut fields = Vec::from_iter(
            input.fields().iter().map(|field| Field::clone(field).with_nullable(true)),
        );
        if input.column_with_name(RECORD).is_none() {
            fields.push(Field::new(RECORD, DataType::LargeBinary, true));
            fields.push(Field::new(POINT, DataType::Utf8, true));
        }
        Ok(Arc::new(Schema::new(fields)))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let mut recorder = Recorder {
            restored: self.restored(&context.schema)?,
            step: self,
            schema: context.schema,
            copies: Vec::new(),
            copied_bytes: 0,
            last_row: None,
        };
        let with_end = input.map_ok(Some).chain(stream::iter([Ok(None)]));
        let batches = with_end.map(move |rows| recorder.pass(rows?));
        Ok(batches.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed())
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "copies={}, restores={}", self.unchanged.is_some(), self.restored.is_some())
    }
}

struct Recorder {
    step: Arc<Checkpoint>,
    schema: SchemaRef,
    /// Those that have not gone on yet.
    restored: RecordBatch,
    copies: Vec<RecordBatch>,
    copied_bytes: usize,
    /// The latest row that went on, without its payloads. The next carrier is made of it.
    last_row: Option<RecordBatch>,
}

impl Recorder {
    /// What goes on once `rows` have come. `None` is the end of the input.
    fn pass(&mut self, rows: Option<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        let is_end = rows.is_none();
        let mut rest = match rows {
            Some(rows) => conform(&rows, &self.schema)?,
            None => RecordBatch::new_empty(Arc::clone(&self.schema)),
        };
        while let Some(&position) = positions(&rest).first() {
            batches.extend(slices(take_before(&mut self.restored, position), RESTORED_BATCH_ROWS));
            let next = positions(&self.restored).first().map_or(u32::MAX, |next| next + 1);
            batches.push(take_before(&mut rest, next));
        }
        if is_end {
            batches.extend(slices(take_before(&mut self.restored, u32::MAX), RESTORED_BATCH_ROWS));
        }
        batches.iter().try_for_each(|rows| self.copy(rows))?;
        if is_end || self.copied_bytes >= RECORD_BYTES {
            batches.extend(self.carrier()?);
        }
        Ok(batches)
    }

    fn copy(&mut self, rows: &RecordBatch) -> Result<()> {
        let Some(unchanged) = &self.step.unchanged else { return Ok(()) };
        let mut light = named(rows);
        light.retain(|(name, _)| {
            ![RECORD, POINT].iter().chain(&PAYLOADS).any(|other| other == name)
        });
        let last = UInt32Array::from(vec![rows.num_rows() as u32 - 1]);
        self.last_row = Some(take_record_batch(&batch(light)?, &last)?);

        let mut columns = named(&unchanged.strip(rows)?);
        columns.retain(|(name, _)| name != RECORD && name != POINT);
        let errors = rows[ERROR].as_string::<i64>().iter();
        let is_there = BooleanArray::from_iter(errors.map(|error| Some(error != Some(DROPPED))));
        let copy = filter_record_batch(&batch(columns)?, &is_there)?;
        self.copied_bytes += slice_bytes(&copy)?;
        self.copies.extend((copy.num_rows() > 0).then_some(copy));
        Ok(())
    }

    fn carrier(&mut self) -> Result<Option<RecordBatch>> {
        let Some(row) = self.last_row.as_ref().filter(|_| !self.copies.is_empty()) else {
            return Ok(None);
        };
        let packed = pack_rows(&std::mem::take(&mut self.copies))?;
        self.copied_bytes = 0;
        let mut columns = named(row);
        set(&mut columns, ERROR, Arc::new(LargeStringArray::from(vec![DROPPED])));
        set(&mut columns, RECORD, Arc::new(LargeBinaryArray::from_vec(vec![&packed])));
        set(&mut columns, POINT, Arc::new(StringArray::from(vec![self.step.point.as_str()])));
        conform(&batch(columns)?, &self.schema).map(Some)
    }
}

fn positions(rows: &RecordBatch) -> &[u32] {
    rows[POSITION].as_primitive::<UInt32Type>().values()
}

/// Takes from the start of `rows` those whose positions are less than `end`.
fn take_before(rows: &mut RecordBatch, end: u32) -> RecordBatch {
    let len = positions(rows).partition_point(|&position| position < end);
    let first = rows.slice(0, len);
    *rows = rows.slice(len, rows.num_rows() - len);
    first
}

/// `rows` with the columns of `schema`. Those that it lacks are null.
fn conform(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let fields = schema.fields().iter();
    let columns =
        fields.map(|field| as_field(rows.column_by_name(field.name()), field, rows.num_rows()));
    Ok(RecordBatch::try_new(Arc::clone(schema), columns.collect::<Result<Vec<ArrayRef>>>()?)?)
}

/// Gives `store` the point and the packed rows of each carrier among `rows`, and returns the others.
pub(crate) fn take_records(
    rows: &RecordBatch,
    mut store: impl FnMut(&str, &[u8]) -> Result<()>,
) -> Result<RecordBatch> {
    let records =
        rows.column_by_name(RECORD).filter(|records| records.null_count() < records.len());
    let Some(records) = records else { return Ok(rows.clone()) };
    for (point, packed) in rows[POINT].as_string::<i32>().iter().zip(records.as_binary::<i64>()) {
        point.zip(packed).map_or(Ok(()), |(point, packed)| store(point, packed))?;
    }
    Ok(filter_record_batch(rows, &is_null(records)?)?)
}
