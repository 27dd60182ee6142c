//! Brings a piece's rows to the client exactly once, however many attempts it takes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::Result as PlanResult;
use futures::TryStreamExt;
use parking_lot::Mutex;
use pipeline_runtime::process::now;
use pipeline_runtime::scheduler::{Demand, Policy, Task};
use tokio::sync::mpsc;

use super::Engine;
use super::link::Link;
use super::pieces::Assignment;
use super::planner::{Ending, Piece};
use crate::cluster::Running;
use crate::error::Result;
use crate::step::node::Plan;
use crate::steps::cache::CacheKey;
use crate::steps::stamp::{RECEIVED_AT, stamped};

/// The plans of the attempts that have succeeded, for their metrics.
pub(super) type FinishedPlans = Arc<Mutex<Vec<Plan>>>;

/// Where a run's rows go.
#[derive(Clone)]
pub(super) struct Outlet {
    pub(super) sender: mpsc::Sender<PlanResult<RecordBatch>>,
    pub(super) plans: FinishedPlans,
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
    /// Attempts give the same rows in the same order, so each passes on only those that no other has.
    pub(super) async fn deliver(
        &self,
        delivery: Delivery,
        demand: Demand,
        outlet: &Outlet,
    ) -> Result<()> {
        let Delivery { piece, policy, cached } = &delivery;
        let delivered = &tokio::sync::Mutex::new(0);
        let attempt = |assignment: Assignment| async move {
            let mut piece = piece.clone();
            let is_held = |part: &&CachedPart| Arc::ptr_eq(&part.holder, assignment.first_slot().1);
            piece.cached = cached.as_ref().filter(is_held).map(|part| part.key.clone());
            let mut position = 0;
            if piece.chain.keeps_rows() {
                position = *delivered.lock().await;
                piece.schedule.skipped = position;
            }
            let Running { plan, mut stream } = assignment.start(&piece)?;
            while let Some(mut rows) = stream.try_next().await? {
                if matches!(piece.ending, Ending::Results(_)) {
                    rows = stamped(&rows, RECEIVED_AT, now())?;
                }
                let start = position;
                position += rows.num_rows();
                let mut delivered = delivered.lock().await;
                if position > *delivered {
                    _ = outlet
                        .sender
                        .send(Ok(rows.slice(*delivered - start, position - *delivered)))
                        .await;
                    *delivered = position;
                }
                assignment.reach(position);
            }
            Ok(plan)
        };
        let usual = self.task(&piece.chain, piece.rows.num_rows(), demand);
        let task = Task {
            policy: cached.as_ref().map_or(*policy, |part| Policy::Pinned(part.worker)),
            // Another attempt would cut its chunks in other places.
            may_repeat: usual.may_repeat && !matches!(piece.ending, Ending::Chunks),
            ..usual
        };
        let plan = self.schedule(task, attempt).await?;
        outlet.plans.lock().push(plan);
        Ok(())
    }
}
