//! Has the scheduler find workers for a piece, and starts its plan on them.

use std::sync::Arc;

use datafusion::error::{DataFusionError, Result as PlanResult};
use futures::future::try_join_all;
use pipeline_datasets::storage::{OUTAGE, outage_kind};
use pipeline_flow::Decoding;
use pipeline_runtime::models::is_code_change;
use pipeline_runtime::scheduler::{
    Attempt, Demand, Failure, FailureKind, GaveUp, Policy, Repeats, Site, Task,
};

use super::Engine;
use super::link::Link;
use super::planner::{Allowance, Blueprint, Ending, Piece};
use crate::chain::{Chain, Work};
use crate::cluster::{Running, start_plan};
use crate::error::{Error, Result, blamed_worker, is_lost_worker, plain};
use crate::resources::PREFETCH_BYTES_PER_THREAD;
use crate::shard::blame::OTHER_VERSION;
use crate::steps::control::Command;

/// The part of a host's free memory that eager decoding may take by default.
const EAGER_SHARE_OF_FREE_MEMORY: f64 = 0.8;
/// A worker's slots are seldom all full at once, so each gets this many times its even share.
const PREFETCH_OVERBOOKING: usize = 2;
/// Pieces of short rows grow where there would be more than this, since each may be a file.
pub(crate) const MOST_PIECES: u64 = 10_000;
const LONG_RECORDING_S: f64 = 30.0;
/// The seconds of long recordings in a piece, where a step hears them and where they are only decoded.
const HEARD_PIECE_S: f64 = 15.0 * 60.0;
const DECODED_PIECE_S: f64 = 2.0 * 3600.0;

/// Enough pieces to share among workers, each a few seconds' work, and not too many files. A
/// video takes far longer than a clip, and a job that is stopped loses its unfinished pieces.
pub(crate) fn default_piece_rows(rows: u64, makes_frames: bool) -> usize {
    (rows / 32).clamp(if makes_frames { 8 } else { 64 }, 1024).max(rows / MOST_PIECES) as usize
}

/// The rows in a piece, if they are long recordings of about `row_seconds` each.
pub(crate) fn rows_of_long_recordings(chain: &Chain, row_seconds: f64) -> Option<usize> {
    (row_seconds > LONG_RECORDING_S).then(|| rows_by_length(chain, row_seconds))
}

/// How many rows of about `row_seconds` each are a short stretch of work.
pub(crate) fn rows_by_length(chain: &Chain, row_seconds: f64) -> usize {
    let is_heard =
        chain.stages.iter().any(|stage| matches!(stage.work, Work::Model(_) | Work::Named(_)));
    let piece_seconds = if is_heard { HEARD_PIECE_S } else { DECODED_PIECE_S };
    ((piece_seconds / row_seconds) as usize).max(1)
}

/// The workers of one attempt at a piece.
pub(crate) struct Assignment {
    attempt: Arc<Attempt<Link>>,
    allowance: Allowance,
}

impl Assignment {
    pub(crate) fn start(&self, piece: &Piece) -> PlanResult<Running> {
        let slots = &self.attempt.slots;
        let prefetch_bytes = self.allowance.prefetch_bytes.clone();
        let fills_cache = matches!(piece.ending, Ending::Cache(_));
        let ahead_bytes = self.allowance.ahead_bytes.filter(|_| !fills_cache);
        let Blueprint { rows, steps } =
            Blueprint::of(piece, &Allowance { prefetch_bytes, ahead_bytes })?;
        let placed =
            steps.into_iter().map(|(site, step)| (slots[site].link.connection.as_ref(), step));
        start_plan(&slots[0].link.resources, rows, placed)
    }

    /// Tells the scheduler how many of the piece's rows are done, so that it can tell a late attempt.
    pub(crate) fn reach(&self, rows: usize) {
        self.attempt.progress.reach(rows);
    }

    /// The address of the worker where the rows set out. `None` if that is the client.
    pub(crate) fn worker(&self) -> Option<String> {
        self.attempt.slots[0].link.address()
    }

    /// That worker's number and link.
    pub(super) fn first_slot(&self) -> (usize, &Arc<Link>) {
        let slot = &self.attempt.slots[0];
        (slot.worker, &slot.link)
    }
}

impl Engine {
    /// How many pieces it takes to keep all of a chain's workers busy.
    pub(crate) async fn capacity(&self, chain: &Chain, demand: Demand) -> Result<usize> {
        Ok(self.pool().await?.scheduler.capacity(&chain.sites, demand))
    }

    /// The workers that a chain's rows can set out from now. With none up, it is all that may return.
    pub(super) async fn share_workers(&self, chain: &Chain) -> Result<Vec<usize>> {
        let usable = self.pool().await?.scheduler.usable(&chain.sites[0]);
        Ok(if usable.is_empty() { chain.sites[0].workers.clone() } else { usable })
    }

    /// How rows that are read in several passes are cut into pieces: as a job would cut them into
    /// shards, or smaller if some workers would get none.
    pub(super) async fn demand_of(&self, chain: &Chain, rows: usize) -> Result<Demand> {
        let slots = self.capacity(chain, Demand::THREADS).await?;
        let rows = default_piece_rows(rows as u64, chain.makes_frames()).min(rows.div_ceil(slots));
        // A few rows that are read many times make tiny pieces, which must still fill a large batch.
        Ok(Demand { most_for_models: usize::MAX, ..Demand::of(rows) })
    }

    /// The rows that go through a chain together. A video may take minutes, so it waits for no other.
    pub(crate) fn batch_size(&self, chain: &Chain) -> usize {
        if chain.makes_frames() { 1 } else { self.placement().batch_size }
    }

    /// A task for a piece of `rows` rows, which goes to whichever workers have room.
    pub(crate) fn task<'a>(&self, chain: &'a Chain, rows: usize, demand: Demand) -> Task<'a> {
        let repeats = if self.placement().fails_fast { Repeats::Never } else { Repeats::WhenLate };
        Task { sites: &chain.sites, rows, demand, policy: Policy::Balanced, repeats }
    }

    /// Calls `work` until an attempt succeeds. It may be called again while an earlier call runs.
    pub(crate) async fn schedule<T, F: Future<Output = PlanResult<T>>>(
        &self,
        task: Task<'_>,
        work: impl Fn(Assignment) -> F,
    ) -> Result<T> {
        let scheduler = &self.pool().await?.scheduler;
        let is_balanced = task.policy == Policy::Balanced;
        let ahead_bytes = match self.placement().mode.decoding {
            // All the pieces that are under way could be on one worker.
            Decoding::Eager if is_balanced => {
                let room = self
                    .0
                    .eager_room
                    .get_or_try_init(|| self.room_for_each(&task.sites[0]))
                    .await?;
                let limit = self.placement().cache_limit.unwrap_or(*room);
                Some(limit as usize / scheduler.capacity(task.sites, task.demand))
            }
            _ => None,
        };
        let attempt = |attempt: Arc<Attempt<Link>>| {
            let share = |worker: usize| {
                let (threads, slots) = scheduler.read(|all| {
                    (all[worker].threads(), all[worker].decode_slots(task.demand.writes_to_bucket))
                });
                PREFETCH_OVERBOOKING * threads * PREFETCH_BYTES_PER_THREAD / slots
            };
            let prefetch_bytes = (attempt.slots.iter())
                .map(|slot| {
                    self.placement()
                        .prefetch_bytes
                        .or_else(|| is_balanced.then(|| share(slot.worker)))
                })
                .collect();
            let allowance = Allowance { prefetch_bytes, ahead_bytes };
            let result = work(Assignment { attempt: Arc::clone(&attempt), allowance });
            async move { result.await.map_err(|error| self.failure(&attempt, error)) }
        };
        scheduler.run(task, attempt).await.map_err(|gave_up| match gave_up {
            GaveUp::Failed(error) => Error::from_engine(error),
            GaveUp::Workers(cause) => Error::Cluster(cause),
            GaveUp::Outage(cause) => Error::Outage(cause),
        })
    }

    /// Says who is to blame for an error, and of what kind it is.
    fn failure(&self, attempt: &Attempt<Link>, error: DataFusionError) -> Failure<DataFusionError> {
        let address = blamed_worker(&error);
        let slot = attempt.slots.iter().find(|slot| slot.link.address().as_deref() == address);
        let worker = slot.map_or(self.0.addresses.client(), |slot| slot.worker);
        let cause = plain(&error);
        let kind = match error.find_root() {
            DataFusionError::IoError(io) if outage_kind(io) == Some(OUTAGE) => FailureKind::Outage,
            _ if address.is_some() && is_lost_worker(&error) => FailureKind::Lost,
            _ if is_code_change(&cause) || cause.starts_with(OTHER_VERSION) => {
                FailureKind::Conflict
            }
            _ => FailureKind::Other,
        };
        Failure { worker, kind, cause, error }
    }

    /// The memory that each of a site's workers may fill. They fill about equal parts, so the one
    /// with the least room decides. Those on one host share it.
    pub(super) async fn room_for_each(&self, site: &Site) -> Result<u64> {
        let pool = self.pool().await?;
        let links = pool.links(pool.scheduler.usable(site));
        let answers = links.iter().map(|(_, link)| link.ask::<(String, u64)>(Command::FreeMemory));
        let hosts = try_join_all(answers).await?;
        let room = |(host, bytes): &(String, u64)| {
            bytes / hosts.iter().filter(|(other, _)| other == host).count() as u64
        };
        let least = hosts.iter().map(room).min().unwrap_or(0);
        Ok((least as f64 * EAGER_SHARE_OF_FREE_MEMORY) as u64)
    }
}
