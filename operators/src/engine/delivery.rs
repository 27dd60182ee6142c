//! Brings a piece's rows to the client exactly once, however many attempts it takes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use datafusion::error::Result as PlanResult;
use futures::TryStreamExt;
use pipeline_runtime::process::now;
use pipeline_runtime::scheduler::{Demand, Policy, Repeats, Task};
use tokio::sync::{Mutex, mpsc};

use super::Engine;
use super::link::Link;
use super::pieces::Assignment;
use super::planner::{Ending, Piece};
use super::report::Report;
use crate::cluster::Running;
use crate::error::Result;
use crate::step::node::Plan;
use crate::steps::cache::CacheKey;
use crate::steps::stamp::{RECEIVED_AT, stamped};

/// So many plans are kept whole, so that a run does not stop for their workers' metrics.
const KEPT_PLANS: usize = 1024;

/// The metrics of the attempts that have succeeded: those of the oldest added up, and the other plans.
pub(super) type FinishedPlans = Arc<Mutex<(Report, VecDeque<Plan>)>>;

/// Where a run's rows go.
#[derive(Clone)]
pub(super) struct Outlet {
    pub(super) sender: mpsc::Sender<PlanResult<RecordBatch>>,
    pub(super) plans: FinishedPlans,
}

impl Outlet {
    /// Keeps the plan of an attempt that has succeeded, for the run's report. Beyond the `most`
    /// recent, only their sums are kept.
    pub(super) async fn keep_plan(&self, plan: Plan, most: usize) -> Result<()> {
        let (report, plans) = &mut *self.plans.lock().await;
        plans.push_back(plan);
        if plans.len() > most
            && let Some(oldest) = plans.pop_front()
        {
            report.add_plan(&oldest).await?;
        }
        Ok(())
    }
}

/// A piece's features, in the memory of the process that decoded them.
#[derive(Clone)]
pub(super) struct CachedPart {
    pub(super) key: CacheKey,
    pub(super) worker: usize,
    /// With any other link, even to the same worker, the piece is decoded anew.
    pub(super) holder: Arc<Link>,
}

/// A piece, and how it is to be placed.
pub(super) struct Delivery {
    pub(super) piece: Piece,
    pub(super) policy: Policy,
    pub(super) cached: Option<CachedPart>,
}

impl Engine {
    /// An attempt goes on from the first row that no earlier one has delivered. If the steps change
    /// the number of rows, there is no telling where that is, so rows are held until an attempt ends.
    pub(super) async fn deliver(
        &self,
        delivery: Delivery,
        demand: Demand,
        outlet: &Outlet,
    ) -> Result<()> {
        let Delivery { piece, policy, cached } = &delivery;
        let is_live = matches!(piece.ending, Ending::Chunks);
        let holds_rows = !is_live && !piece.chain.keeps_rows();
        let delivered = &AtomicUsize::new(0);
        let attempt = |assignment: Assignment| async move {
            let mut piece = piece.clone();
            let is_held = |part: &&CachedPart| Arc::ptr_eq(&part.holder, assignment.first_slot().1);
            piece.cached = cached.as_ref().filter(is_held).map(|part| part.key.clone());
            piece.schedule.skipped = delivered.load(Ordering::Relaxed);
            let Running { plan, mut stream } = assignment.start(&piece)?;
            let mut held = Vec::new();
            while let Some(mut rows) = stream.try_next().await? {
                if matches!(piece.ending, Ending::Results(_)) {
                    rows = stamped(&rows, RECEIVED_AT, now())?;
                }
                if holds_rows {
                    held.push(rows);
                    continue;
                }
                let count = rows.num_rows();
                _ = outlet.sender.send(Ok(rows)).await;
                assignment.reach(delivered.fetch_add(count, Ordering::Relaxed) + count);
            }
            Ok((plan, held))
        };
        let usual = self.task(&piece.chain, piece.rows.num_rows(), demand);
        let task = Task {
            policy: cached.as_ref().map_or(*policy, |part| Policy::Pinned(part.worker)),
            // A listener can't unhear chunks. Other pieces are late mostly because their consumer is.
            repeats: usual.repeats.min(if is_live {
                Repeats::Never
            } else {
                Repeats::AfterFailure
            }),
            ..usual
        };
        let (plan, held) = self.schedule(task, attempt).await?;
        for rows in held {
            _ = outlet.sender.send(Ok(rows)).await;
        }
        outlet.keep_plan(plan, KEPT_PLANS).await
    }
}
