//! Works out what one piece of the input can keep of earlier shards, and what is left to make.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::UInt64Type;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::column::{LINE, PATH};
use pipeline_datasets::input::column::STORED;
use pipeline_datasets::input::has_checksum;
use pipeline_datasets::output::table::ERROR;
use pipeline_datasets::output::{Counts, Shard};
use pipeline_datasets::storage::Stamp;

use super::index::{Entry, Generation, Index};
use super::refilter::{Match, Refilter, Todo, in_order};
use crate::checkpoint::Unchanged;
use crate::columns::with_column;
use crate::error::{Error, Result};
use crate::job::audit::may_pass;
use crate::job::piece_rows::PieceRows;
use crate::job::prepare::Prepared;
use crate::job::versions::present_stamps;
use crate::shard::order::{Kept, KeptRow};
use crate::steps::seen_files::{SOURCE_STAMP, stamps_of};

/// How a row's files compare with those that it was made from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Freshness {
    Same,
    /// They differ or are gone, and the user has said that the row is still right.
    Accepted,
    Changed,
}

impl Freshness {
    pub(super) fn of(prepared: &Prepared, was: Stamp, is: Stamp, has_failed: bool) -> Self {
        match was {
            _ if was == is || was == Stamp::NONE || is == Stamp::NONE => Self::Same,
            _ if prepared.options.accept_changes && !has_failed => Self::Accepted,
            _ => Self::Changed,
        }
    }
}

#[derive(Default)]
pub(crate) struct Reuse {
    pub(crate) kept: Kept,
    /// For each row, whether no plan needs to start it.
    pub(crate) are_begun: Vec<bool>,
    /// How many input rows need no work at all.
    pub(crate) finished_rows: u64,
    /// The rows that start at each point, by its name.
    pub(crate) restored: Vec<(String, RecordBatch)>,
    /// What the new shard's checkpoints keep of the earlier ones, by the names of their points.
    pub(crate) checkpoints: Vec<(String, RecordBatch)>,
    /// The present version of each row's files.
    pub(super) stamps: Vec<Stamp>,
    /// The positions of the rows that are kept though their files have changed.
    pub(super) accepted: Vec<usize>,
}

/// Rows by the names of their points.
type ByPoint = BTreeMap<String, Vec<RecordBatch>>;

struct Builder<'a> {
    prepared: &'a Prepared,
    /// The piece, with the stamps that its rows keep.
    input: RecordBatch,
    retries_all: bool,
    reuse: Reuse,
    counts: Vec<Vec<Counts>>,
    restored: ByPoint,
    checkpoints: ByPoint,
}

impl Index {
    /// `retries_all` says whether every failed row is worth another try.
    pub(in crate::job) fn reuse(
        &self,
        prepared: &Prepared,
        piece: &PieceRows,
        retries_all: bool,
    ) -> Result<Reuse> {
        let len = piece.rows.num_rows();
        let stamps = present_stamps(prepared, &piece.rows, |row| piece.are_wanted[row])?;
        let mut reuse = Reuse { are_begun: vec![false; len], ..Reuse::default() };
        let mut kept_stamps = vec![Stamp::NONE.0; len];
        let mut by_shard: BTreeMap<u32, Vec<(Entry, u32)>> = BTreeMap::new();
        for row in (0..len).filter(|&row| piece.are_wanted[row]) {
            let judge = |entry: &Entry| match has_checksum(&piece.rows, row) && !entry.has_failed {
                true => Freshness::Same,
                false => Freshness::of(prepared, entry.stamp, stamps[row], entry.has_failed),
            };
            let best = self.find(piece.keys[row]).min_by_key(|entry| (judge(entry), entry.shard));
            let Some(&entry) = best.filter(|entry| judge(entry) != Freshness::Changed) else {
                continue;
            };
            reuse.accepted.extend((judge(&entry) == Freshness::Accepted).then_some(row));
            let is_renewed = entry.stamp.is_version() && stamps[row].is_version();
            kept_stamps[row] = if is_renewed { stamps[row].0 } else { entry.stamp.0 };
            by_shard.entry(entry.shard).or_default().push((entry, row as u32));
        }
        reuse.stamps = stamps;
        let input =
            with_column(&piece.rows, SOURCE_STAMP, Arc::new(UInt32Array::from(kept_stamps)));
        let mut builder = Builder {
            prepared,
            input: input.map_err(Error::from_engine)?,
            retries_all,
            reuse,
            counts: vec![Vec::new(); len],
            restored: ByPoint::new(),
            checkpoints: ByPoint::new(),
        };
        for (shard, found) in by_shard {
            let (generation, index) = self.shards[shard as usize];
            let generation = &self.generations[generation];
            let shard = generation.folder.required_shard(index)?;
            let matches = builder.worth_keeping(&shard, found)?;
            builder.add(generation, &shard, matches).map_err(Error::from_engine)?;
        }
        builder.finish().map_err(Error::from_engine)
    }
}

impl Builder<'_> {
    fn path(&self, position: u32) -> Option<&str> {
        let paths = self.input[PATH].as_string::<i64>();
        paths.is_valid(position as usize).then(|| paths.value(position as usize))
    }

    /// Leaves out the failed rows that may succeed now, and those whose errors name another place.
    fn worth_keeping(&self, shard: &Shard, mut found: Vec<(Entry, u32)>) -> Result<Vec<Match>> {
        if found.iter().any(|(entry, _)| entry.has_failed) {
            let table = shard.rows()?;
            let errors = Vec::from_iter(table[ERROR].as_string::<i32>().iter().flatten());
            let failed = &shard.receipt.failed;
            found.retain(|&(entry, position)| {
                let first = failed.partition_point(|&other| other < entry.position);
                let own = failed.iter().zip(&errors).skip(first);
                own.take_while(|(other, _)| **other == entry.position).all(|(_, error)| {
                    !self.retries_all
                        && !may_pass(error, entry.stamp, self.reuse.stamps[position as usize])
                        && self.path(position).is_none_or(|path| error.contains(path))
                })
            });
        }
        let counts = &shard.inventory().unwrap_or_default().counts;
        let of = |(entry, position): (Entry, u32)| Match {
            earlier_position: entry.position,
            position,
            counts: counts.get(entry.position as usize).to_vec(),
            todo: Todo::Nothing,
        };
        Ok(found.into_iter().map(of).collect())
    }

    fn add(
        &mut self,
        generation: &Generation,
        shard: &Shard,
        mut matches: Vec<Match>,
    ) -> PlanResult<()> {
        let Generation { folder, changes } = generation;
        let prepared = self.prepared;
        let points = Refilter { prepared, changes, shard, input: &self.input }.run(&mut matches)?;
        matches.retain(|row| row.todo != Todo::All);
        let unchanged = Unchanged::of(self.input.schema_ref(), &prepared.chain);
        for (index, ((point, _), rows)) in changes.points.iter().zip(points).enumerate() {
            let Some(rows) = rows else { continue };
            let starting = matches.iter().filter(|row| row.todo == Todo::From(index));
            let starting = rows.at(starting.map(|row| row.position))?;
            self.restored.entry(point.name.clone()).or_default().push(starting);
            // The plan stores the others as they pass.
            let past = matches
                .iter()
                .filter(|row| !matches!(row.todo, Todo::From(start) if start <= index));
            if point.is_stored {
                let past = unchanged.strip(&rows.at(past.map(|row| row.position))?)?;
                self.checkpoints.entry(point.name.clone()).or_default().push(past);
            }
        }
        if let Some(totals) = &shard.receipt.steps {
            let part = matches.len() as f64 / shard.receipt.tally.input_rows() as f64;
            self.reuse.kept.times += &totals.times.share(part);
        }
        let source = self.reuse.kept.shards.len();
        self.reuse.kept.shards.push((folder.root().into(), shard.receipt.shard));
        let positions = shard.positions().unwrap_or_default();
        for Match { earlier_position, position, mut counts, todo } in matches {
            if let Todo::From(point) = todo {
                counts.truncate(changes.points[point].0.steps_before);
            } else {
                let first = positions.partition_point(|&other| other < earlier_position);
                let end = positions.partition_point(|&other| other <= earlier_position);
                let place = self.place(source, position);
                self.reuse
                    .kept
                    .rows
                    .extend((first..end).map(|row| KeptRow { row, ..place.clone() }));
                self.reuse.kept.dropped += u64::from(first == end);
                self.reuse.finished_rows += 1;
            }
            self.reuse.are_begun[position as usize] = true;
            self.counts[position as usize] = counts;
        }
        Ok(())
    }

    /// What the writer must know of where an input row is now.
    fn place(&self, shard: usize, position: u32) -> KeptRow {
        let lines = self.input[LINE].as_primitive::<UInt64Type>();
        let line = lines.is_valid(position as usize).then(|| lines.value(position as usize));
        // The path of stored features is a shard, and not the audio that they came from.
        let is_audio = self.input.column_by_name(STORED).is_none();
        let path = self.path(position).filter(|_| is_audio).map(String::from);
        KeptRow { position, shard, row: 0, line, path }
    }

    fn finish(self) -> PlanResult<Reuse> {
        let Self { mut reuse, counts, restored, checkpoints, input, .. } = self;
        let joined = |by_point: ByPoint| -> PlanResult<Vec<_>> {
            let has_rows = |batches: &[RecordBatch]| batches.iter().any(|rows| rows.num_rows() > 0);
            let filled = by_point.into_iter().filter(|(_, batches)| has_rows(batches));
            filled.map(|(point, batches)| Ok((point, in_order(&batches)?))).collect()
        };
        reuse.restored = joined(restored)?;
        reuse.checkpoints = joined(checkpoints)?;
        reuse.kept.rows.sort_by_key(|row| row.position);
        reuse.kept.counts = counts.into_iter().collect();
        let stamps = stamps_of(&input).zip(&reuse.are_begun);
        reuse.kept.stamps =
            stamps.map(|(stamp, &is_begun)| if is_begun { stamp } else { Stamp::NONE }).collect();
        Ok(reuse)
    }
}
