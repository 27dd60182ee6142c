//! Turns pieces of the input into tasks, reading it only as fast as they are taken.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use datafusion::common::exec_err;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::input::Piece;
use pipeline_datasets::output::{Lineage, Receipt, Tally, WriteLease, pack_rows};
use pipeline_datasets::storage::Witnesses;
use tokio::sync::mpsc;

use super::piece_rows::PieceRows;
use super::prepare::Prepared;
use super::update::{Index, Reuse};
use super::versions::expected_of_workers;
use super::witnesses::probes;
use crate::error::{Error, Result};
use crate::shard::order::MayFail;
use crate::shard::order::ShardOrder;
use crate::step::StepLog;
use pipeline_runtime::trace;

/// What to do about one shard.
#[derive(Clone)]
pub(super) enum Work {
    /// Write all of it. If it was written before, only some rows may fail.
    Write(Option<MayFail>),
    /// Make all the rows at these positions again, and keep the others.
    Retry(Vec<u32>),
}

/// The shards of one pass over the input.
pub(super) enum Wanted {
    Missing { done: Arc<BTreeMap<u64, Receipt>>, lost: BTreeMap<u64, MayFail> },
    Only(BTreeMap<u64, Work>),
}

impl Wanted {
    fn work(&self, shard: u64) -> Option<Work> {
        match self {
            Self::Missing { done, lost } => {
                (!done.contains_key(&shard)).then(|| Work::Write(lost.get(&shard).cloned()))
            }
            Self::Only(listed) => listed.get(&shard).cloned(),
        }
    }

    fn ends_before(&self, shard: u64) -> bool {
        matches!(self, Self::Only(listed) if listed.range(shard..).next().is_none())
    }
}

/// One shard to write.
pub(super) struct Task {
    /// The rows to decode.
    pub(super) rows: RecordBatch,
    pub(super) order: ShardOrder,
    /// The input rows that need no work, since an earlier shard has done them.
    pub(super) kept_rows: u64,
}

impl Task {
    /// With the rows that the filter dropped before decoding.
    pub(super) fn input_rows(&self) -> u64 {
        let retried = self.order.retried.as_ref();
        retried.map_or(self.order.empty_receipt.tally.filtered, |rows| rows.len() as u64)
    }
}

pub(super) struct Planner {
    pub(super) prepared: Arc<Prepared>,
    pub(super) wanted: Wanted,
    pub(super) lease: WriteLease,
    pub(super) job_id: String,
    pub(super) shard_rows: usize,
    /// The rows that updates have set aside.
    pub(super) earlier: Option<Arc<Index>>,
    /// Whether every failed one of those is worth another try.
    pub(super) retries_all: bool,
}

impl Planner {
    /// Returns the number of pieces that it went through.
    pub(super) fn send_tasks(self, tasks: mpsc::Sender<Task>) -> Result<u64> {
        let mut pieces = self.prepared.pieces(self.shard_rows);
        let mut shard = 0;
        while !self.wanted.ends_before(shard)
            && !tasks.is_closed()
            && let Some(piece) = pieces.next().transpose()?
        {
            if let Some(work) = self.wanted.work(shard) {
                let task = trace::within("plan", || self.task(shard, &piece, work));
                _ = tasks.blocking_send(task?);
            }
            shard += 1;
        }
        Ok(shard)
    }

    fn task(&self, shard: u64, piece: &Piece, work: Work) -> Result<Task> {
        let prepared = &*self.prepared;
        let Prepared { engine, options, settings, retrier, .. } = prepared;
        let all = prepared.rows_of(piece)?;
        let (retried, may_fail) = match work {
            Work::Write(may_fail) => (None, may_fail),
            Work::Retry(positions) => (Some(positions), None),
        };
        let reuse = match self.earlier.as_ref().filter(|_| retried.is_none()) {
            Some(earlier) => retrier.run(|| earlier.reuse(prepared, &all, self.retries_all))?,
            None => Reuse::default(),
        };
        let rows = rows_to_start(&all, retried.as_deref(), &reuse).map_err(Error::from_engine)?;
        let count = all.rows.num_rows() as u64;
        let input_rows = settings.splits_rows().then_some(count);
        let order = ShardOrder {
            lease: self.lease.token(),
            settings: Arc::clone(settings),
            empty_receipt: Receipt {
                job: self.job_id.clone(),
                shard,
                piece: piece.digest(),
                tally: Tally { shards: 1, filtered: count, input_rows, ..Tally::default() },
                ..Receipt::default()
            },
            lineage: retrier.run(|| self.lineage(shard, &all, &reuse))?,
            kept: Arc::new(reuse.kept),
            restored: reuse.restored,
            probes: if engine.has_workers() { probes(&all.rows) } else { Vec::new() },
            witnesses: Witnesses::default(),
            expected: expected_of_workers(prepared, &all.rows)?,
            dropped_early: if retried.is_none() { all.dropped_early } else { StepLog::default() },
            retried,
            may_fail,
            accepts_changes: options.accept_changes,
        };
        Ok(Task { order, rows, kept_rows: reuse.finished_rows })
    }

    /// It stores the checkpoints of the rows that the shard keeps.
    fn lineage(&self, shard: u64, all: &PieceRows, reuse: &Reuse) -> Result<Lineage> {
        let mut lineage = all.lineage();
        for (point, rows) in &reuse.checkpoints {
            let packed = pack_rows(std::slice::from_ref(rows))
                .map_err(|error| Error::from_engine(error.into()))?;
            lineage.add_checkpoint(self.lease.write_checkpoint(shard, point, &packed)?);
        }
        Ok(lineage)
    }
}

/// The rows that a shard's plan takes through all its steps.
fn rows_to_start(
    all: &PieceRows,
    retried: Option<&[u32]>,
    reuse: &Reuse,
) -> PlanResult<RecordBatch> {
    let Some(retried) = retried else {
        let starts = |(row, &is_wanted): (usize, &bool)| {
            Some(is_wanted && reuse.are_begun.get(row) != Some(&true))
        };
        return Ok(filter_record_batch(
            &all.rows,
            &all.are_wanted.iter().enumerate().map(starts).collect(),
        )?);
    };
    if retried.iter().any(|&row| row as usize >= all.rows.num_rows()) {
        return exec_err!("a shard has rows that the input lacks");
    }
    Ok(take_record_batch(&all.rows, &UInt32Array::from(retried.to_vec()))?)
}
