//! Rows as separate requests. Each is a piece of its own, so none waits for another's result, and
//! they meet only in the model's queue.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::runtime::JoinSet;
use parking_lot::Mutex;
use pipeline_flow::{Arrivals, Flow, Sink};
use pipeline_runtime::models::Burst;
use pipeline_runtime::process::now;
use pipeline_runtime::scheduler::{Demand, Policy};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::delivery::{Delivery, Outlet};
use super::live::speaker;
use super::planner::{Ending, Piece};
use super::request_rows::request_groups;
use super::run::{Run, spawn};
use super::{Engine, LoadedSteps};
use crate::chain::Chain;
use crate::error::{Error, Result};
use crate::steps::infer::Turn;
use crate::steps::stamp::{ARRIVED_AT, stamped};

/// Requests that come in turn stop coming while the results of so many groups are unread.
const UNREAD_GROUPS: usize = 8;

/// One run's requests.
struct Requests {
    engine: Engine,
    chain: Arc<Chain>,
    /// Requests are dealt out to these.
    workers: Vec<usize>,
    outlet: Outlet,
    sent: usize,
    running: JoinSet<Result<()>>,
}

impl Engine {
    pub(super) async fn run_requests(&self, flow: &Flow, steps: &LoadedSteps) -> Result<Run> {
        let chain = Arc::clone(&steps.chain);
        let is_live = matches!(flow.sink, Sink::Chunks);
        if is_live {
            speaker(&chain)?;
        }
        let groups = request_groups(flow, steps).await?;
        let largest = groups.iter().map(Vec::len).max().unwrap_or(0);
        let arrivals = flow.source.arrivals.clone();
        // A consumer that is busy with one result must not add to the latency of another.
        let unread = match arrivals {
            _ if is_live => 1,
            Arrivals::InTurn => UNREAD_GROUPS * largest,
            _ => groups.iter().map(Vec::len).sum(),
        };
        let workers = self.share_workers(&chain).await?;
        let engine = self.clone();
        let work = async move |outlet| {
            let mut requests =
                Requests { engine, chain, workers, outlet, sent: 0, running: JoinSet::new() };
            match arrivals {
                _ if is_live => requests.send_live(groups)?,
                Arrivals::InTurn => requests.send_in_turn(groups, largest).await?,
                arrivals => requests.send_on_time(groups.concat(), &arrivals)?,
            }
            requests.wait_until_at_most(0).await
        };
        Run::start(self, |plans| Ok(spawn(unread, plans, work)))
    }
}

impl Requests {
    /// Each group starts together on one worker.
    fn send_live(&mut self, groups: Vec<Vec<RecordBatch>>) -> Result<()> {
        for group in groups.iter().filter(|group| !group.is_empty()) {
            let rows = arrow::compute::concat_batches(group[0].schema_ref(), group);
            let rows = rows.map_err(|error| Error::from_engine(error.into()))?;
            self.send(Piece::new(&self.chain, rows, group.len(), Ending::Chunks), None);
        }
        Ok(())
    }

    fn send_on_time(&mut self, requests: Vec<RecordBatch>, arrivals: &Arrivals) -> Result<()> {
        let burst = |even_batch| Some(Burst { submissions: requests.len(), even_batch });
        let (burst, times) = match arrivals {
            Arrivals::At(times) => (None, &times[..]),
            &Arrivals::Dealt { batch_size } => (burst(Some(batch_size)), &[][..]),
            _ => (burst(None), &[][..]),
        };
        self.announce(burst);
        let start = Instant::now();
        let started_at = now();
        for (place, row) in requests.iter().enumerate() {
            let due = times.get(place).copied().unwrap_or_default();
            let piece = self.piece(row, started_at + due.as_nanos() as u64, Turn::default())?;
            // A timer would round even no wait up to a millisecond.
            self.send(piece, (due > Duration::ZERO).then(|| start + due));
        }
        Ok(())
    }

    /// A group arrives once the model has ended every row of the last, so none waits in a queue.
    async fn send_in_turn(&mut self, groups: Vec<Vec<RecordBatch>>, largest: usize) -> Result<()> {
        let turns = Arc::new(Semaphore::new(largest));
        for group in groups {
            self.wait_until_at_most(UNREAD_GROUPS * largest).await?;
            let mut all = Arc::clone(&turns).acquire_many_owned(largest as u32).await.ok();
            self.announce(Some(Burst { submissions: group.len(), even_batch: None }));
            let arrived_at = now();
            for row in &group {
                let turn = Arc::new(Mutex::new(all.as_mut().and_then(|all| all.split(1))));
                self.send(self.piece(row, arrived_at, turn)?, None);
            }
        }
        Ok(())
    }

    fn piece(&self, row: &RecordBatch, arrived_at: u64, turn: Turn) -> Result<Piece> {
        let row = stamped(row, ARRIVED_AT, arrived_at).map_err(Error::from_engine)?;
        Ok(Piece::new(&self.chain, row, 1, Ending::Results(Some(turn))))
    }

    /// Tells the first model how many requests to wait for, if it is in this process.
    fn announce(&self, burst: Option<Burst>) {
        let first = self.chain.stages.iter().find_map(|stage| Some((stage.model()?, stage.site)));
        if let Some((infer, site)) = first
            && self.chain.sites[site] == self.engine.client_site()
            && self.chain.keeps_rows()
        {
            self.engine
                .resources()
                .models
                .if_loaded(&infer.spec)
                .inspect(|served| served.expect(burst));
        }
    }

    fn send(&mut self, piece: Piece, due: Option<Instant>) {
        let policy = Policy::Pinned(self.workers[self.sent % self.workers.len()]);
        self.sent += 1;
        let engine = self.engine.clone();
        let outlet = self.outlet.clone();
        self.running.spawn(async move {
            if let Some(due) = due {
                sleep_until(due).await;
            }
            let ending = piece.ending.clone();
            let delivered = engine
                .deliver(Delivery { piece, policy, cached: None }, Demand::THREADS, &outlet)
                .await;
            // A model on a worker can't give the turn up, and nor can one that the row never reached.
            if let Ending::Results(Some(turn)) = ending {
                turn.lock().take();
            }
            delivered
        });
    }

    /// Waits for requests to end, and fails as soon as one has.
    async fn wait_until_at_most(&mut self, running: usize) -> Result<()> {
        loop {
            let ended = match self.running.len() > running {
                true => self.running.join_next().await,
                false => self.running.try_join_next(),
            };
            let Some(ended) = ended else { return Ok(()) };
            ended.map_err(|error| Error::Execution(error.to_string()))??;
        }
    }
}

/// The model's later rows must not be batched as this run's were.
impl Drop for Requests {
    fn drop(&mut self) {
        self.announce(None);
    }
}
