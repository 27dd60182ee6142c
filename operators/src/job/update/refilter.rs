//! Decides how much of an earlier shard's work on each row still stands, when filters have changed.
//!
//! An input row stands if every filter treats all its parts as before. Otherwise it is taken up at
//! the last checkpoint that has all which later steps need, or else made from the start.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch, StructArray, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{DataType, Schema, UInt32Type};
use datafusion::error::Result;
use pipeline_datasets::column::{DURATION, ERROR, ID, OFFSET, TEXT};
use pipeline_datasets::input::column::{INPUT_COLUMNS, WARNING};
use pipeline_datasets::output::{Counts, Lineage, Origin, Shard, table};

use super::filters::{FilterChange, FilterChanges};
use crate::chain::Sql;
use crate::checkpoint::{Unchanged, holds_payloads, rejoin};
use crate::columns::{batch, set, with_column};
use crate::error::engine;
use crate::job::prepare::Prepared;
use crate::layout::{LENGTH, NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::{OUTPUT_PREFIX, POSITION};
use crate::sql_steps;

/// What is left to do for an input row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Todo {
    Nothing,
    /// All that comes after the point of this index.
    From(usize),
    All,
}

/// An input row that an earlier shard has.
pub(super) struct Match {
    pub(super) earlier_position: u32,
    pub(super) position: u32,
    pub(super) counts: Vec<Counts>,
    pub(super) todo: Todo,
}

/// The rows of one point, in the order of the positions that they have now.
pub(super) struct PointRows(RecordBatch);

impl PointRows {
    fn range(&self, position: u32) -> Range<usize> {
        let all = self.0[POSITION].as_primitive::<UInt32Type>().values();
        all.partition_point(|&other| other < position)
            ..all.partition_point(|&other| other <= position)
    }

    pub(super) fn at(&self, positions: impl Iterator<Item = u32>) -> Result<RecordBatch> {
        let rows = positions.flat_map(|position| self.range(position));
        Ok(take_record_batch(&self.0, &UInt32Array::from_iter_values(rows.map(|row| row as u32)))?)
    }
}

/// `batches` as one, in the order of their positions. There must be some.
pub(super) fn in_order(batches: &[RecordBatch]) -> Result<RecordBatch> {
    let rows = concat_batches(batches[0].schema_ref(), batches)?;
    let positions = rows[POSITION].as_primitive::<UInt32Type>().values();
    let mut order = Vec::from_iter(0..rows.num_rows() as u32);
    order.sort_by_key(|&row| positions[row as usize]);
    Ok(take_record_batch(&rows, &UInt32Array::from(order))?)
}

/// One earlier shard, as far as a piece of the input draws on it.
pub(super) struct Refilter<'a> {
    pub(super) prepared: &'a Prepared,
    pub(super) changes: &'a FilterChanges,
    pub(super) shard: &'a Shard,
    /// The piece.
    pub(super) input: &'a RecordBatch,
}

impl Refilter<'_> {
    /// Settles each row's `todo`. Returns the rows of each point, where they are known.
    pub(super) fn run(&self, matches: &mut [Match]) -> Result<Vec<Option<PointRows>>> {
        // Neither points nor counts know of steps that ran before a limit, so its few rows are redone.
        if self.prepared.chain.done > 0 && !self.changes.list.is_empty() {
            matches.iter_mut().for_each(|row| row.todo = Todo::All);
            return Ok(Vec::new());
        }
        let points = (0..self.changes.points.len()).map(|point| self.rows_at(point, matches));
        let rows = points.collect::<Result<Vec<_>>>()?;
        for change in &self.changes.list {
            self.follow(change, &rows, matches)?;
        }
        Ok(rows)
    }

    fn follow(
        &self,
        change: &FilterChange,
        rows: &[Option<PointRows>],
        matches: &mut [Match],
    ) -> Result<()> {
        let tested = change.point.and_then(|point| Some((point, rows[point].as_ref()?)));
        let errors_after = |sql: &Option<Sql>| -> Result<Option<ArrayRef>> {
            let Some((_, PointRows(rows))) = tested else { return Ok(None) };
            let after = sql.as_ref().map_or(Ok(rows.clone()), |sql| sql_steps::apply(sql, rows))?;
            Ok(Some(Arc::clone(&after[ERROR])))
        };
        let verdicts = errors_after(&change.was)?.zip(errors_after(&change.is)?);
        for row in matches.iter_mut().filter(|row| row.todo == Todo::Nothing) {
            let before = change.step.checked_sub(1).and_then(|step| row.counts.get(step));
            if before.is_some_and(|counts| counts.gave == 0) {
                continue;
            }
            let parts = tested.map(|(point, rows)| (point, rows.range(row.position)));
            let parts = parts.filter(|(_, parts)| !parts.is_empty());
            let Some(((point, parts), (was, is))) = parts.zip(verdicts.as_ref()) else {
                row.todo = self.resumption(change.step, row.position, rows);
                continue;
            };
            let [was, is] = [was, is].map(|errors| errors.slice(parts.start, parts.len()));
            let passed = is.null_count() as u64;
            if was.as_string::<i64>().iter().eq(is.as_string::<i64>()) {
                // A filter that is new has no counts yet, and one that is gone has none any more.
                if change.was.is_none() || change.is.is_none() {
                    let counts = Counts { took: passed, gave: passed, ..Counts::default() };
                    row.counts.resize(change.step, Counts::default());
                    row.counts.extend(change.is.is_some().then_some(counts));
                }
            } else if passed == 0 && !self.changes.points[point].0.is_leading {
                // No later step will miss the audio that the checkpoint lacks.
                row.todo = Todo::From(point);
            } else {
                row.todo = self.resumption(change.step, row.position, rows);
            }
        }
        Ok(())
    }

    /// Where a row can be taken up that must pass `step` again.
    fn resumption(&self, step: usize, position: u32, rows: &[Option<PointRows>]) -> Todo {
        let mut points = self.changes.points.iter().zip(rows);
        let latest = points.rposition(|((point, schema), rows)| {
            point.steps_before <= step
                && !point.is_leading
                && !holds_payloads(schema)
                && rows.as_ref().is_some_and(|rows| !rows.range(position).is_empty())
        });
        latest.map_or(Todo::All, Todo::From)
    }

    fn rows_at(&self, index: usize, matches: &[Match]) -> Result<Option<PointRows>> {
        let (point, schema) = &self.changes.points[index];
        let is_tested = self.changes.list.iter().any(|change| change.point == Some(index));
        if point.is_leading && is_tested {
            let positions = UInt32Array::from_iter_values(matches.iter().map(|row| row.position));
            let mut rows = take_record_batch(self.input, &positions)?;
            for stage in &self.prepared.chain.stages[..point.steps_before] {
                rows = stage.sql().map_or(Ok(rows.clone()), |sql| sql_steps::apply(sql, &rows))?;
            }
            return Ok(Some(PointRows(rows)));
        }
        if point.is_leading || !point.is_stored && !is_tested {
            return Ok(None);
        }
        let mut moves: HashMap<u32, Vec<u32>> = HashMap::new();
        matches
            .iter()
            .for_each(|row| moves.entry(row.earlier_position).or_default().push(row.position));
        let mut batches = Vec::new();
        for (stored, retried) in self.stored_at(&point.name, schema)? {
            let positions = (0..).zip(stored[POSITION].as_primitive::<UInt32Type>().values());
            let current = positions.filter(|(_, position)| !retried.contains(position));
            let (places, positions): (Vec<u32>, Vec<u32>) = current
                .flat_map(|(row, was)| {
                    moves.get(was).into_iter().flatten().map(move |&is| (row, is))
                })
                .unzip();
            let moved = take_record_batch(&stored, &UInt32Array::from(places))?;
            let moved = with_column(&moved, POSITION, Arc::new(UInt32Array::from(positions)))?;
            batches.push(rejoin(&moved, self.input, schema)?);
        }
        (!batches.is_empty()).then(|| in_order(&batches).map(PointRows)).transpose()
    }

    /// The rows that the shard has of a point, each batch with the positions for which it is out of
    /// date. If any are lost there are none, since a row's parts may lie in several files.
    fn stored_at(&self, point: &str, schema: &Schema) -> Result<Vec<(RecordBatch, BTreeSet<u32>)>> {
        if point == self.changes.earlier_end {
            return Ok(Vec::from_iter(
                self.table_as_stored(schema)?.map(|rows| (rows, BTreeSet::new())),
            ));
        }
        let files = self.shard.lineage().into_iter().flat_map(Lineage::checkpoints);
        let mut batches = Vec::new();
        for file in files.filter(|file| file.point == point) {
            let Some(rows) = self.prepared.folder.checkpoint(file).map_err(engine)? else {
                return Ok(Vec::new());
            };
            batches.push((rows, file.retried.clone()));
        }
        Ok(batches)
    }

    /// The table's rows as they reached the writer, with the columns of `schema`. So a filter can
    /// be added to a job that had none.
    fn table_as_stored(&self, schema: &Schema) -> Result<Option<RecordBatch>> {
        let Prepared { settings, chain, .. } = self.prepared;
        let own = schema.field_with_name(INPUT_COLUMNS)?.data_type();
        let (DataType::Struct(own), Some(positions)) = (own, self.shard.positions()) else {
            return Ok(None);
        };
        // Beside embedded audio, the table has only the length that is left.
        if settings.embed_media && settings.features.max_length.is_some() {
            return Ok(None);
        }
        let table = self.shard.rows().map_err(engine)?;
        let origins = self.shard.origins().map_err(engine)?;
        let of_origins = |seconds: fn(&Origin) -> Option<f64>| -> ArrayRef {
            Arc::new(Float64Array::from_iter(
                origins.iter().map(|origin| seconds(origin.as_ref()?)),
            ))
        };
        // The input's own columns lie between the id and the text, perhaps under other names.
        let mut columns = vec![
            (POSITION.to_string(), Arc::new(UInt32Array::from(positions)) as ArrayRef),
            (ID.into(), Arc::clone(table.column(0))),
            (TEXT.into(), Arc::clone(table.column(1 + own.len()))),
            (OFFSET.into(), of_origins(|origin| origin.offset)),
            (DURATION.into(), of_origins(|origin| origin.duration)),
        ];
        if !own.is_empty() {
            let names = own.iter().map(|field| field.name().clone());
            let values = batch(names.zip(table.columns()[1..].iter().cloned()).collect())?;
            columns.push((INPUT_COLUMNS.into(), Arc::new(StructArray::from(values))));
        }
        for name in schema.fields().iter().map(|field| field.name().as_str()) {
            let shown = match name {
                ERROR | WARNING | SAMPLE_RATE | NUM_SAMPLES => name,
                LENGTH => table::NUM_FRAMES,
                _ => match name.strip_prefix(OUTPUT_PREFIX) {
                    Some(output) => output,
                    None => continue,
                },
            };
            let Some(values) = table.column_by_name(shown) else { return Ok(None) };
            set(&mut columns, name, Arc::clone(values));
        }
        Unchanged::of(self.input.schema_ref(), chain).strip(&batch(columns)?).map(Some)
    }
}
