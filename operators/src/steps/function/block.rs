//! One block of rows as a function's process gets it, and what comes back. `runner/blocks.py` has
//! the other side.
//!
//! ```text
//! block  = a pickle of the rows' dicts, or for `map_batches` an Arrow stream
//! answer = a u32 for each row that was done, which counts its results; then the results
//! ```

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{cast, filter_record_batch, is_null};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use pipeline_datasets::column::ERROR;
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::output::{Media, table};
use pipeline_runtime::models::{QueuedRow, RowOutput, Sink, data_type, pickle};
use pipeline_stage::Role;
use pipeline_stage::protocol::{Row, Values};
use pipeline_stage::secrets::Secrets;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Function;
use crate::columns::{Named, slice_bytes};
use crate::layout::{FEATURES, FeatureView};
use crate::results::Given;
use crate::row_columns::visible;

/// Some consecutive rows. Only those that have not failed are sent.
pub(super) struct Block {
    pub(super) rows: RecordBatch,
    /// The indices of the rows that are sent.
    sent: Vec<usize>,
}

/// What a process says of a block, beside its data.
#[derive(Deserialize)]
pub(super) struct Reply {
    /// How many of the first rows it did.
    pub(super) rows: usize,
    pub(super) seconds: f64,
    /// Each failed row's index and cause. One with no cause may be blameless.
    errors: Vec<(usize, Option<String>)>,
    is_arrow: bool,
}

/// A stretch of a block's rows, and what became of it.
pub(super) enum Stretch {
    Done(RecordBatch, Given),
    /// It is to be sent again, and has one row that may be blameless or many that were not reached.
    Again(RecordBatch),
}

impl Block {
    pub(super) fn new(rows: RecordBatch) -> Self {
        let sent = match rows[ERROR].nulls() {
            Some(nulls) => (!nulls.inner()).set_indices().collect(),
            None => Vec::new(),
        };
        Self { rows, sent }
    }

    /// The number of rows that are sent.
    pub(super) fn len(&self) -> usize {
        self.sent.len()
    }

    pub(super) fn queued(&self, function: &Function, key: u64, sink: Sink) -> Result<QueuedRow> {
        let mut shown = visible(&self.rows)?;
        if self.len() < shown.num_rows() {
            shown = filter_record_batch(&shown, &is_null(&self.rows[ERROR])?)?;
        }
        let data = match function.infer.spec.role() {
            Some(Role::MapBatches) => arrow_stream(&shown)?,
            _ => pickle::rows(&shown)?,
        };
        let hears = function.infer.info.takes_audio.is_some();
        let features = hears.then(|| FeatureView::new(self.rows.clone()));
        let lengths =
            features.iter().flat_map(|all| self.sent.iter().map(|&row| all.lengths()[row]));
        let columns = Values::from_iter([
            ("rows".into(), self.len().into()),
            ("lengths".into(), lengths.collect()),
            ("outputs".into(), json!(function.infer.info.outputs)),
            ("reserved".into(), json!(function.is_trial.then(reserved_names))),
        ]);
        let row = Row { key, columns, data: Some(Arc::new(data)), ..Row::default() };
        let mut queued = QueuedRow::new(row, sink);
        queued.is_divisible = self.len() > 1;
        // The pool keeps the shortest block that has succeeded, to tell outages from bad rows.
        queued.tokens = self.len();
        match (&features, &self.sent[..]) {
            (None, _) => {}
            (Some(all), &[only]) => queued.audio = all.shared_row(only),
            (Some(all), rows) => {
                queued.audio = Vec::from_iter(rows.iter().map(|&row| all.row(row))).concat().into();
            }
        }
        Ok(queued)
    }

    /// What is given if no row is sent, or if the only one has failed for this `cause`.
    pub(super) fn without_results(
        &self,
        function: &Function,
        cause: Option<String>,
    ) -> Result<Given> {
        let mut counts = vec![Ok(0); self.rows.num_rows()];
        if let Some((&row, cause)) = self.sent.first().zip(cause) {
            counts[row] = Err(cause);
        }
        Ok(Given::of_unpacked(counts, function.unpacker().finish()?))
    }

    /// Cuts the block by what became of its rows.
    pub(super) fn stretches(
        &self,
        function: &Function,
        reply: &Reply,
        data: &[u8],
        secrets: &Secrets,
    ) -> Result<Vec<Stretch>> {
        let (counts, results) = (data.split_at_checked(reply.rows * size_of::<u32>()))
            .filter(|_| (1..=self.len()).contains(&reply.rows))
            .ok_or_else(|| unreadable("it is cut short"))?;
        let counts = counts.as_chunks().0.iter().map(|&count| u32::from_le_bytes(count) as usize);
        let columns = match reply.is_arrow {
            true => columns_of_stream(function, results)?,
            false => {
                let mut unpacker = function.unpacker();
                unpacker.add(results)?;
                unpacker.finish()?
            }
        };
        let total: usize = counts.clone().sum();
        if columns.iter().any(|(_, column)| column.len() != total) {
            return Err(unreadable("its results don't add up"));
        }

        let end = self.sent.get(reply.rows).copied().unwrap_or(self.rows.num_rows());
        let mut outcomes = vec![Ok(0); end];
        self.sent.iter().zip(counts).for_each(|(&row, count)| outcomes[row] = Ok(count));
        let mut doubted = Vec::new();
        // Many rows often share a cause, and hiding its secrets is slow.
        let mut shown = HashMap::new();
        for (index, cause) in &reply.errors {
            let row =
                *self.sent[..reply.rows].get(*index).ok_or_else(|| unreadable("no such row"))?;
            match cause {
                Some(cause) => {
                    let cause = shown.entry(cause).or_insert_with(|| secrets.hide(cause));
                    outcomes[row] = Err(cause.clone());
                }
                None => doubted.push(row),
            }
        }
        doubted.sort_unstable();
        Ok(self.cut(outcomes, &doubted, &columns))
    }

    /// `outcomes` are those of the first rows. The `doubted` among them have no results.
    fn cut(
        &self,
        outcomes: Vec<Result<usize, String>>,
        doubted: &[usize],
        columns: &Named,
    ) -> Vec<Stretch> {
        let slice = |rows: Range<usize>| self.rows.slice(rows.start, rows.len());
        let end = outcomes.len();
        let mut outcomes = outcomes.into_iter();
        let mut stretches = Vec::new();
        let mut start = 0;
        let mut first_result = 0;
        for stop in doubted.iter().copied().chain([end]) {
            let counts = Vec::from_iter(outcomes.by_ref().take(stop - start));
            let results: usize = counts.iter().flatten().sum();
            let own =
                |(name, all): &(String, ArrayRef)| (name.clone(), all.slice(first_result, results));
            let given = Given::of_unpacked(counts, columns.iter().map(own).collect());
            stretches.push(Stretch::Done(slice(start..stop), given));
            first_result += results;
            start = if outcomes.next().is_some() { stop + 1 } else { self.rows.num_rows() };
            if stop < start {
                stretches.push(Stretch::Again(slice(stop..start)));
            }
        }
        stretches
    }
}

impl Reply {
    pub(super) fn of(output: &mut RowOutput) -> Result<Self> {
        Self::deserialize(Value::Object(std::mem::take(&mut output.values))).map_err(unreadable)
    }
}

/// The bytes that a function is sent for these rows.
pub(super) fn sent_bytes(rows: &RecordBatch) -> Result<usize> {
    let features = rows.column_by_name(FEATURES).map(|_| FeatureView::new(rows.clone()));
    Ok(slice_bytes(&visible(rows)?)? + features.map_or(0, |all| all.used_bytes()))
}

/// The columns that a function may pass on, but that can't be its outputs.
fn reserved_names() -> Vec<&'static str> {
    let of_table = table::NAMES.into_iter().filter(|&name| name != table::TEXT);
    of_table.chain(PartColumns::NAMES).chain(Media::ALL.map(Media::column)).collect()
}

fn arrow_stream(rows: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?)
}

/// The stream's types hold the same values as the outputs' own, but may be spelled otherwise.
fn columns_of_stream(function: &Function, stream: &[u8]) -> Result<Named> {
    let mut batches = StreamReader::try_new(stream, None)?;
    let batch = batches.next().ok_or_else(|| unreadable("it has no batch"))??;
    let outputs = function.infer.info.outputs.iter().zip(batch.columns());
    outputs
        .map(|((name, kind), given)| Ok((name.clone(), cast(given, &data_type(kind))?)))
        .collect()
}

fn unreadable(cause: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!("a function's answer is unreadable: {cause}")
}
