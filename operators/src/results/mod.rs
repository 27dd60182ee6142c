//! Makes rows of what a step gave for a batch, each with its identity and its parent's columns.

mod spans;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, UInt32Array, new_null_array,
};
use arrow::compute::{cast, interleave, take, take_record_batch};
use arrow::datatypes::{DataType, Float64Type, SchemaRef};
use datafusion::error::Result;
use pipeline_datasets::column::{DURATION, ERROR, ID, OFFSET, TEXT};
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::input::column::WARNING;

use self::spans::{place_in_file, place_parts};
use crate::columns::{Named, batch, named, set, slice_bytes};
use crate::layout::{FEATURES, LENGTH, VOICE_LENGTHS};
use crate::row_columns::{DROPPED, OUTPUT_PREFIX, POSITION};
use crate::row_error::{name_failure, with_named_errors};
use crate::step::Rows;

/// Parts go on in batches of the usual size, so that later steps can start on a long recording's first.
const PART_BATCH_ROWS: usize = 32;
/// Each part has a copy of its parent's columns, and a batch holds about this much of those.
const PART_BATCH_BYTES: usize = 8 << 20;

/// What a step gave for a batch.
#[derive(Default)]
pub(crate) struct Given {
    /// For each row, how many results it has, or why it failed. A row that had failed has none.
    pub(crate) counts: Vec<Result<usize, String>>,
    /// For each result, the stretch of its parent's audio that it is. This may be left empty.
    pub(crate) spans: Vec<Option<Range<f64>>>,
    /// The step's outputs, with a value for each result. One named `warning` adds to the row's own.
    pub(crate) columns: Named,
}

impl Given {
    /// Takes any `offset` and `duration` out of a Python stage's `columns`, as its parts' spans.
    pub(crate) fn of_unpacked(counts: Vec<Result<usize, String>>, mut columns: Named) -> Self {
        // A stage that makes rows has these, and then `warning`, after its own outputs.
        let spans = match &columns[..] {
            [.., (first, offsets), (second, durations), (last, _)]
                if [first, second, last] == [OFFSET, DURATION, WARNING] =>
            {
                let offsets = offsets.as_primitive::<Float64Type>().iter();
                let durations = durations.as_primitive::<Float64Type>().iter();
                let span = |(offset, duration): (Option<f64>, Option<f64>)| {
                    let start = offset.unwrap_or(f64::NAN);
                    offset.or(duration).map(|_| start..start + duration.unwrap_or(f64::NAN))
                };
                let spans = offsets.zip(durations).map(span).collect();
                columns.drain(columns.len() - 3..columns.len() - 1);
                spans
            }
            _ => Vec::new(),
        };
        Self { counts, spans, columns }
    }
}

/// One row of a step's output.
#[derive(Default)]
struct ResultRow {
    /// Its parent's index in the input batch.
    parent: u32,
    /// Its index in the step's columns, and its number among its parent's parts.
    place: Option<(u32, u32)>,
    /// Its place in the file, if it is a stretch of its parent.
    seconds: Option<Range<f64>>,
    error: Option<String>,
}

/// A step's output for one batch. It is made a few parts at a time, since one row may have thousands.
pub(crate) struct Results {
    parents: RecordBatch,
    kind: Rows,
    rows: Vec<ResultRow>,
    outputs: Named,
    /// The rows that this step failed.
    pub(crate) failed_rows: usize,
    /// The rows for which it gave nothing.
    pub(crate) dropped_rows: usize,
}

impl Results {
    /// Rows that had failed pass by. The features that the step heard are left out.
    pub(crate) fn new(input: &RecordBatch, step: &str, kind: Rows, given: Given) -> Result<Self> {
        let Given { counts, spans, columns: outputs } = given;
        let input = &with_named_errors(input)?;
        let parents = without_features(input)?;
        let rows = Vec::with_capacity(counts.len());
        let mut results = Self { parents, kind, rows, outputs, failed_rows: 0, dropped_rows: 0 };
        let errors = input[ERROR].as_string::<i64>();
        let is_in_job = input.column_by_name(POSITION).is_some();
        let mut first = 0;
        for (parent, count) in counts.into_iter().enumerate() {
            let places = first..first + count.as_ref().map_or(0, |&count| count);
            first = places.end;
            if errors.is_valid(parent) {
                results.add_error(parent, errors.value(parent).into());
                continue;
            }
            match count.and_then(|_| results.add_parts(input, parent, places.clone(), &spans)) {
                Err(cause) => {
                    results.failed_rows += 1;
                    let cause = format_args!("{step}: {cause}");
                    results.add_error(parent, name_failure(input, parent, cause));
                }
                Ok(()) if places.is_empty() => {
                    results.dropped_rows += 1;
                    if is_in_job {
                        results.add_error(parent, DROPPED.into());
                    }
                }
                Ok(()) => {}
            }
        }
        Ok(results)
    }

    /// The columns that a step gives, if its outputs are like these empty `columns`.
    pub(crate) fn schema(input: SchemaRef, kind: Rows, columns: Named) -> Result<SchemaRef> {
        let given = Given { columns, ..Given::default() };
        let results = Self::new(&RecordBatch::new_empty(input), "", kind, given)?;
        Ok(results.batch_of(&[])?.schema())
    }

    /// No batch is empty.
    pub(crate) fn into_batches(self) -> impl Iterator<Item = Result<RecordBatch>> + Send {
        let size = self.batch_rows();
        let count = self.rows.len();
        let batch = move |start| self.batch_of(&self.rows[start..count.min(start + size)]);
        (0..count).step_by(size).map(batch)
    }

    fn add_error(&mut self, parent: usize, error: String) {
        let error = Some(error);
        self.rows.push(ResultRow { parent: parent as u32, error, ..ResultRow::default() });
    }

    /// Adds all of a row's parts, or none if one of them has no place in its audio.
    fn add_parts(
        &mut self,
        input: &RecordBatch,
        parent: usize,
        places: Range<usize>,
        spans: &[Option<Range<f64>>],
    ) -> Result<(), String> {
        let before = self.rows.len();
        for (number, index) in (0..).zip(places) {
            let span = spans.get(index).and_then(Option::as_ref);
            let seconds = span.map(|span| place_in_file(input, parent, span)).transpose();
            let seconds = seconds.inspect_err(|_| self.rows.truncate(before))?;
            let place = Some((index as u32, number));
            self.rows.push(ResultRow { parent: parent as u32, place, seconds, error: None });
        }
        Ok(())
    }

    fn batch_rows(&self) -> usize {
        let parents = self.parents.num_rows().max(1);
        if self.kind != Rows::Many {
            return parents;
        }
        let copied = self.inherited().and_then(|columns| slice_bytes(&columns));
        let row_bytes = copied.map_or(0, |bytes| bytes / parents).max(1);
        (PART_BATCH_BYTES / row_bytes).clamp(1, parents.max(PART_BATCH_ROWS))
    }

    /// The text of each part, if the step gives that.
    fn part_texts(&self) -> Option<&ArrayRef> {
        let texts = self.outputs.iter().find(|(name, _)| name == TEXT);
        texts.filter(|_| self.kind == Rows::Many).map(|(_, texts)| texts)
    }

    /// What rows copy from their parents. A chunk with its own text must not hold its whole document.
    fn inherited(&self) -> Result<RecordBatch> {
        if self.part_texts().is_none() {
            return Ok(self.parents.clone());
        }
        let mut columns = named(&self.parents);
        columns.retain(|(name, _)| name.strip_prefix(OUTPUT_PREFIX) != Some(TEXT));
        set(&mut columns, TEXT, new_null_array(&DataType::LargeUtf8, self.parents.num_rows()));
        batch(columns)
    }

    fn batch_of(&self, rows: &[ResultRow]) -> Result<RecordBatch> {
        let mut parents = self.inherited()?;
        if self.kind == Rows::Many || rows.len() != parents.num_rows() {
            let indices = UInt32Array::from_iter_values(rows.iter().map(|row| row.parent));
            parents = take_record_batch(&parents, &indices)?;
        }
        let mut columns = named(&parents);
        if self.kind == Rows::Many {
            name_parts(&mut columns, &parents, rows);
            let spans = Vec::from_iter(rows.iter().map(|row| row.seconds.clone()));
            place_parts(&mut columns, &parents, &spans)?;
        }
        let errors = rows.iter().map(|row| row.error.as_ref());
        set(&mut columns, ERROR, Arc::new(LargeStringArray::from_iter(errors)));
        let places = UInt32Array::from_iter(rows.iter().map(|row| Some(row.place?.0)));
        for (name, values) in &self.outputs {
            let values = values_at(values, &places)?;
            match name.as_str() {
                WARNING => set(&mut columns, WARNING, with_warnings(&parents, &values)),
                TEXT if self.kind == Rows::Many => {
                    set(&mut columns, TEXT, self.texts_of(rows, &values)?);
                }
                _ => set(&mut columns, &format!("{OUTPUT_PREFIX}{name}"), values),
            }
        }
        batch(columns)
    }

    /// A row that failed keeps the text that it had.
    fn texts_of(&self, rows: &[ResultRow], given: &ArrayRef) -> Result<ArrayRef> {
        let given = cast(given, &DataType::LargeUtf8)?;
        let source = |(index, row): (usize, &ResultRow)| match row.place {
            Some(_) => (0, index),
            None => (1, row.parent as usize),
        };
        let sources = Vec::from_iter(rows.iter().enumerate().map(source));
        Ok(interleave(&[given.as_ref(), self.parents[TEXT].as_ref()], &sources)?)
    }
}

fn without_features(rows: &RecordBatch) -> Result<RecordBatch> {
    let mut columns = named(rows);
    columns.retain(|(name, _)| ![FEATURES, LENGTH, VOICE_LENGTHS].contains(&name.as_str()));
    batch(columns)
}

/// The `places` rise. Where no row has failed they have no gaps, and nothing is copied.
fn values_at(values: &ArrayRef, places: &UInt32Array) -> Result<ArrayRef> {
    if places.null_count() == places.len() {
        return Ok(new_null_array(values.data_type(), places.len()));
    }
    let first = places.value(0) as usize;
    let last = places.value(places.len() - 1) as usize;
    if places.null_count() == 0 && last - first + 1 == places.len() {
        return Ok(values.slice(first, places.len()));
    }
    Ok(take(values, places, None)?)
}

/// Each row's earlier warning, followed by the one that it was `given`.
fn with_warnings(parents: &RecordBatch, given: &ArrayRef) -> ArrayRef {
    let earlier = parents.column_by_name(WARNING).map(|texts| texts.as_string::<i64>());
    let joined = |(index, given): (usize, Option<&str>)| {
        let earlier = earlier.filter(|texts| texts.is_valid(index)).map(|texts| texts.value(index));
        let all = Vec::from_iter(earlier.into_iter().chain(given.filter(|text| !text.is_empty())));
        (!all.is_empty()).then(|| all.join("; "))
    };
    Arc::new(LargeStringArray::from_iter(given.as_string::<i32>().iter().enumerate().map(joined)))
}

/// `parents` has a copy of its parent for each part. A part of a part keeps the first `source_id`.
fn name_parts(columns: &mut Named, parents: &RecordBatch, rows: &[ResultRow]) {
    if parents.column_by_name(PartColumns::SOURCE_ID).is_none() {
        set(columns, PartColumns::SOURCE_ID, Arc::clone(&parents[ID]));
    }
    let name = |(id, row): (Option<&str>, &ResultRow)| match row.place {
        Some((_, number)) => Some(format!("{}#{number}", id?)),
        None => id.map(String::from),
    };
    let ids = parents[ID].as_string::<i64>().iter().zip(rows).map(name);
    set(columns, ID, Arc::new(LargeStringArray::from_iter(ids)));
}
