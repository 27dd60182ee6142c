//! Turns pieces of the input into tasks, reading it only as fast as they are taken.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::exec_err;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::input::Piece;
use pipeline_datasets::output::{LeaseToken, Receipt, Tally};
use pipeline_datasets::storage::{Stamp, Witnesses};
use tokio::sync::mpsc;

use super::prepare::Prepared;
use super::versions::expected_of_workers;
use super::witnesses::probes;
use crate::columns::with_column;
use crate::error::{Error, Result};
use crate::row_columns::with_positions;
use crate::shard::order::MayFail;
use crate::shard::order::ShardOrder;
use crate::step::StepLog;
use crate::steps::seen_files::SOURCE_STAMP;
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
    pub(super) lease: LeaseToken,
    pub(super) job_id: String,
    pub(super) shard_rows: usize,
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
        let all = self
            .prepared
            .parents
            .prepare(piece.rows())
            .and_then(with_job_columns)
            .map_err(Error::from_engine)?;
        let mut task = self.task_of(shard, piece, all.clone(), work).map_err(Error::from_engine)?;
        task.order.expected = expected_of_workers(&self.prepared, &all)?;
        Ok(task)
    }

    fn task_of(&self, shard: u64, piece: &Piece, all: RecordBatch, work: Work) -> PlanResult<Task> {
        let Prepared { engine, options, settings, filter, .. } = &*self.prepared;
        let (retried, may_fail) = match work {
            Work::Write(may_fail) => (None, may_fail),
            Work::Retry(positions) => (Some(positions), None),
        };
        let count = all.num_rows() as u64;
        let input_rows = settings.splits_rows().then_some(count);
        let tally = Tally { shards: 1, filtered: count, input_rows, ..Tally::default() };
        let probes = if engine.has_workers() { probes(&all) } else { Vec::new() };
        let (rows, dropped_early) = match &retried {
            Some(failed) if failed.iter().any(|&row| row as usize >= all.num_rows()) => {
                return exec_err!("shard {shard} has rows that the input lacks");
            }
            Some(failed) => {
                (take_record_batch(&all, &UInt32Array::from(failed.clone()))?, StepLog::default())
            }
            None => filter.apply(all)?,
        };
        let order = ShardOrder {
            lease: self.lease.clone(),
            settings: Arc::clone(settings),
            empty_receipt: Receipt {
                job: self.job_id.clone(),
                shard,
                piece: piece.digest(),
                tally,
                ..Receipt::default()
            },
            dropped_early,
            probes,
            witnesses: Witnesses::default(),
            retried,
            may_fail,
            expected: Vec::new(),
            accepts_changes: options.accept_changes,
        };
        Ok(Task { order, rows })
    }
}

/// Adds each row's position, and a place for the version of its files.
fn with_job_columns(rows: RecordBatch) -> PlanResult<RecordBatch> {
    let stamps = UInt32Array::from_value(Stamp::NONE.0, rows.num_rows());
    with_column(&with_positions(&rows)?, SOURCE_STAMP, Arc::new(stamps))
}
