//! Gives pieces of work to whichever worker is free, and gets each done whatever befalls one worker.
//!
//! A piece that fails goes to another worker. When nothing else is waiting, a piece that is late is
//! also started on an idle worker, and the first to finish wins. So work must be safe to repeat.
//! An outage of storage, or of all workers, is waited out for a while.

pub(crate) mod loading;
mod members;
mod patience;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::error::{DataFusionError, Result as PlanResult};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use pipeline_datasets::storage::{OUTAGE, outage_kind};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;
use serde::de::DeserializeOwned;

pub(crate) use self::members::Lane;
use self::members::Members;
use self::patience::Patience;
pub(crate) use self::patience::{DEFAULT_OUTAGE_WAIT, Retrier};
use crate::cluster::Credentials;
use crate::error::Result;
use crate::nodes::Plan;

/// How often a running piece is checked for being late.
const TICK: Duration = Duration::from_millis(50);
/// With no worker left, this is time enough to try each of them twice.
const RECONNECTION_WAIT: Duration = Duration::from_secs(6);
const MAX_COPIES: usize = 3;
/// A piece may fail on every worker, and this many times more.
const SPARE_FAILURES: usize = 2;

/// Where a job or a query decodes.
#[derive(Clone)]
#[non_exhaustive]
pub enum Workers {
    /// In this process, on so many threads; one for each core if `None`.
    Threads(Option<usize>),
    /// In new processes on this machine.
    Processes {
        /// The `pipeline` command.
        program: PathBuf,
        /// How many to start.
        count: usize,
        /// Decode threads in each.
        threads_each: usize,
    },
    /// In running `pipeline worker` processes. One that can't be reached is used once it can be.
    Running {
        /// As for [`Cluster::connect`](crate::Cluster::connect).
        urls: Vec<String>,
        /// What they are reached with.
        credentials: Credentials,
    },
}

impl Default for Workers {
    fn default() -> Self {
        Self::Threads(None)
    }
}

/// Takes what a user should hear about while work goes on.
pub(crate) type Notices = Arc<dyn Fn(String) + Send + Sync>;

/// How far one attempt has got.
pub(crate) struct Pace {
    start: Instant,
    /// The rows done, and when that last changed.
    latest: Mutex<(usize, Instant)>,
}

impl Pace {
    pub(crate) fn reach(&self, rows: usize) {
        *self.latest.lock() = (rows, Instant::now());
    }

    fn seconds_per_row(&self) -> f64 {
        self.start.elapsed().as_secs_f64() / self.latest.lock().0.max(1) as f64
    }

    fn quiet_for(&self) -> Duration {
        self.latest.lock().1.elapsed()
    }

    /// An attempt that has gone quiet is expected to stay so for as long again.
    fn seconds_left(&self, rows: usize) -> f64 {
        let (done, since) = *self.latest.lock();
        let at_its_rate =
            (done > 0).then(|| self.seconds_per_row() * rows.saturating_sub(done) as f64);
        at_its_rate.unwrap_or(0.0).max(since.elapsed().as_secs_f64())
    }
}

#[derive(Clone)]
pub(crate) struct Fleet {
    members: Arc<Members>,
    outage_wait: Duration,
}

impl std::fmt::Debug for Fleet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Fleet")
    }
}

impl Fleet {
    pub(crate) async fn start(
        workers: &Workers,
        writes_to_bucket: bool,
        notices: Notices,
    ) -> Result<Self> {
        let members = Members::start(workers, writes_to_bucket, notices).await?;
        Ok(Self { members, outage_wait: DEFAULT_OUTAGE_WAIT })
    }

    pub(crate) fn with_outage_wait(self, outage_wait: Duration) -> Self {
        Self { outage_wait, ..self }
    }

    /// Loads models wherever they can run, and settles their devices. Other workers get no more work.
    pub(crate) async fn load(&self, specs: &mut [ModelSpec]) -> Result<Vec<ModelInfo>> {
        self.members.load(specs).await
    }

    /// The reply to a command of each worker that is up.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, command: &Plan) -> PlanResult<Vec<T>> {
        self.members.ask(command).await
    }

    /// A worker is given as many pieces of this size as it takes to fill its models' batches.
    pub(crate) fn expect_pieces_of(&self, rows: usize) {
        self.members.expect_pieces_of(rows);
    }

    pub(crate) fn is_local(&self) -> bool {
        self.members.is_local()
    }

    /// How many pieces it takes to keep every worker busy.
    pub(crate) fn capacity(&self) -> usize {
        self.members.capacity()
    }

    /// Calls `attempt` until one succeeds. Those still running are then dropped.
    pub(crate) async fn run<T, F: Future<Output = PlanResult<T>>>(
        &self,
        rows: usize,
        attempt: impl Fn(Arc<Lane>, Arc<Pace>) -> F,
    ) -> Result<T> {
        let start = |lane: Lane| {
            let now = Instant::now();
            let (lane, pace) =
                (Arc::new(lane), Arc::new(Pace { start: now, latest: (0, now).into() }));
            let (work, member) = (attempt(Arc::clone(&lane), Arc::clone(&pace)), lane.member);
            ((lane, pace), async move { (member, work.await) })
        };
        let (mut running, mut attempts) =
            (Vec::<(Arc<Lane>, Arc<Pace>)>::new(), FuturesUnordered::new());
        let mut failed_on = Vec::new();
        let mut other_failures = 0;
        let mut patience = Patience::new(self.outage_wait);
        loop {
            let lane = if running.is_empty() {
                Some(self.acquire(&failed_on).await?)
            } else {
                let left = running.iter().map(|(_, pace)| pace.seconds_left(rows));
                let taken =
                    running.iter().map(|(lane, _)| lane.member).chain(failed_on.iter().copied());
                let (left, taken) = (left.fold(f64::MAX, f64::min), taken.collect::<Vec<_>>());
                (running.len() < MAX_COPIES)
                    .then(|| self.members.idle_and_sooner(rows, left, &taken))
                    .flatten()
            };
            if let Some((entry, work)) = lane.map(start) {
                running.push(entry);
                attempts.push(work);
            }
            let Ok(Some((member, result))) = tokio::time::timeout(TICK, attempts.next()).await
            else {
                continue;
            };
            let Some(index) = running.iter().position(|(lane, _)| lane.member == member) else {
                continue;
            };
            let (lane, pace) = running.swap_remove(index);
            let error = match result {
                Ok(value) => {
                    pace.reach(rows);
                    lane.succeeded(pace.seconds_per_row());
                    for (loser, its_pace) in running.iter().filter(|(_, it)| it.start < pace.start)
                    {
                        loser.was_overtaken(its_pace.seconds_per_row());
                    }
                    return Ok(value);
                }
                Err(error) => error,
            };
            failed_on.push(member);
            if !is_passing_outage(&error) {
                other_failures += 1;
                let is_local = lane.is_local();
                let error = lane.failed(error);
                let has_tried_all = other_failures >= self.members.len() + SPARE_FAILURES;
                if is_local || running.is_empty() && has_tried_all {
                    return Err(error);
                }
                continue;
            }
            let cause = lane.met_outage(&error, self.outage_wait);
            drop(lane);
            // The outage may be that worker's alone.
            if !running.is_empty() || self.members.is_any_up_but(&failed_on) {
                continue;
            }
            let took = if patience.is_fresh() { pace.quiet_for() } else { pace.start.elapsed() };
            let pause = patience.after_failure(took).ok_or_else(|| patience.give_up(&cause))?;
            tokio::time::sleep(pause).await;
        }
    }

    /// A client that was paused finds all its connections closed, so it waits for them to be made again.
    async fn acquire(&self, shunned: &[usize]) -> Result<Lane> {
        let mut patience = Patience::new(RECONNECTION_WAIT);
        loop {
            let error = match self.members.acquire(shunned).await {
                Err(error) if self.members.may_any_return() => error,
                acquired => return acquired,
            };
            let pause = match self.members.is_any_rejoining() {
                true => TICK,
                false => patience.after_failure(Duration::ZERO).ok_or(error)?,
            };
            tokio::time::sleep(pause).await;
        }
    }
}

fn is_passing_outage(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::IoError(io) if outage_kind(io) == Some(OUTAGE))
}
