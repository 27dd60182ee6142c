//! What the client tells a worker about the shard that it is to write, and what it hears back.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use pipeline_datasets::output::{LeaseToken, Lineage, Receipt, RowCounts, StepTimes};
use pipeline_datasets::storage::{Stamp, Witnesses};
use pipeline_runtime::models::spool::SpoolOrder;
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::step::StepLog;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ShardOrder {
    pub(crate) lease: LeaseToken,
    pub(crate) settings: Arc<Settings>,
    /// The shard's receipt before any row is written, when all its rows count as filtered out.
    pub(crate) empty_receipt: Receipt,
    /// Its lineage then, with the checkpoints of the rows that it keeps.
    pub(crate) lineage: Lineage,
    pub(crate) kept: Arc<Kept>,
    /// The rows that an update takes up part of the way, by the names of their points. They reach
    /// a worker in its plan's checkpoints.
    #[serde(skip)]
    pub(crate) restored: Vec<(String, RecordBatch)>,
    /// The positions of the input's rows, if they are to replace all that the existing shard has at those.
    pub(crate) retried: Option<Vec<u32>>,
    /// The rows that the client has dropped on behalf of `where` steps, and that no plan sees.
    pub(crate) dropped_early: StepLog,
    /// Some of the piece's files. A worker that can reach none of them is wrongly set up.
    pub(crate) probes: Vec<String>,
    /// Files that can tell a missing file from storage that is away.
    pub(crate) witnesses: Witnesses,
    /// Set if the shard is being made again.
    pub(crate) may_fail: Option<MayFail>,
    /// For each row of the piece, the version of its files that the client sees. It may be empty.
    pub(crate) expected: Vec<Stamp>,
    /// Whether files of another version than that are taken.
    pub(crate) accepts_changes: bool,
}

impl ShardOrder {
    pub(crate) fn spool(&self) -> SpoolOrder {
        SpoolOrder { lease: self.lease.clone(), shard: self.empty_receipt.shard }
    }
}

/// What a shard keeps of those that an update has set aside.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Kept {
    /// Each one's folder, and its number there.
    pub(crate) shards: Vec<(String, u64)>,
    /// In the order in which they are written.
    pub(crate) rows: Vec<KeptRow>,
    /// How many input rows are known to be dropped by a step.
    pub(crate) dropped: u64,
    /// These two are by position, and tell of the work that is not done again.
    pub(crate) stamps: Vec<Stamp>,
    pub(crate) counts: RowCounts,
    pub(crate) times: StepTimes,
}

/// One row of an earlier shard's table, and where its input row is now.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct KeptRow {
    /// An index of [`Kept::shards`].
    pub(crate) shard: usize,
    pub(crate) row: usize,
    pub(crate) position: u32,
    pub(crate) line: Option<u64>,
    /// That of its audio.
    pub(crate) path: Option<String>,
}

/// What has reached the writer so far.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct WriteProgress {
    /// The input rows that have come, whole or as parts.
    pub(crate) rows: u64,
    /// The rows that were made of them, failed ones included.
    pub(crate) written_rows: u64,
    pub(crate) errors: u64,
    pub(crate) audio_s: f64,
    /// The first few errors.
    pub(crate) failures: Vec<String>,
}

/// Which rows may fail in a shard that is made again. The others were good.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum MayFail {
    /// Those at these positions, in order.
    Rows(Vec<u32>),
    /// Any but those at these positions.
    AllBut(BTreeSet<u32>),
    /// So many, since only the job's summary is left to tell.
    Count(u64),
    /// Any whose file is there, since nothing is left to tell.
    Present,
}
