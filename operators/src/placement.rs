//! Where a plan's lower part runs: in this process, or split among a cluster's tasks.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;

use crate::cluster::Cluster;
use crate::layout::{Destination, Layout};
use crate::nodes::control::{Collect, parse_reply};
use crate::nodes::gather::Gather;
use crate::nodes::piece::PieceScan;
use crate::nodes::{Node, Plan};
use crate::runtime::Resources;
use crate::schedule::Schedule;

/// A message to the client holds at least this many rows, since each has a fixed cost.
const MIN_MESSAGE_ROWS: usize = 8;

pub(crate) struct Placement {
    cluster: Option<Cluster>,
    context: Arc<TaskContext>,
}

impl Placement {
    pub(crate) fn new(cluster: Option<Cluster>, resources: Arc<Resources>) -> Self {
        let config = cluster.as_ref().map_or_else(SessionConfig::new, Cluster::session_config);
        let context =
            Arc::new(TaskContext::default().with_session_config(config.with_extension(resources)));
        Self { cluster, context }
    }

    pub(crate) fn is_local(&self) -> bool {
        self.cluster.is_none()
    }

    pub(crate) fn tasks(&self) -> usize {
        self.cluster.as_ref().map_or(1, |cluster| cluster.task_workers().len())
    }

    /// The processes that run its tasks.
    pub(crate) fn workers(&self) -> usize {
        self.cluster.as_ref().map_or(1, Cluster::worker_count)
    }

    /// A leaf that differs by task.
    pub(crate) fn leaf(&self, mut variants: Vec<Plan>) -> Result<Plan> {
        if self.is_local() { Ok(variants.remove(0)) } else { Cluster::leaf(variants) }
    }

    /// How tasks should cut their rows, so that all of them work on the first batch.
    pub(crate) fn task_schedule(&self, schedule: &Schedule) -> Schedule {
        let floor = schedule.batch_size.min(MIN_MESSAGE_ROWS);
        Schedule {
            batch_size: schedule.batch_size.div_ceil(self.tasks()).max(floor),
            ..schedule.clone()
        }
    }

    pub(crate) fn task_destination(&self) -> Destination {
        if self.is_local() { Destination::Consumer } else { Destination::Network }
    }

    /// Completes a plan whose tasks emit features, so that it emits `schedule`'s padded batches.
    pub(crate) async fn deliver(
        &self,
        tasks: Plan,
        schedule: Schedule,
        layout: Layout,
        prefetch_bytes: Option<usize>,
    ) -> Result<Plan> {
        let Some(cluster) = &self.cluster else { return Ok(tasks) };
        let gather = Gather { schedule, layout, prefetch_bytes, workers: cluster.task_workers() };
        cluster.distribute(tasks, |remote| Node::<Gather>::plan(gather, Some(remote))).await
    }

    pub(crate) fn execute(&self, plan: &Plan) -> Result<SendableRecordBatchStream> {
        plan.execute(0, Arc::clone(&self.context))
    }

    /// Runs `stages` over `rows` as one task: here, or on the cluster's one worker.
    pub(crate) async fn run_piece(
        &self,
        rows: &RecordBatch,
        batch_size: usize,
        stages: impl FnOnce(Plan) -> Result<Plan>,
    ) -> Result<SendableRecordBatchStream> {
        let scan = |rows| Node::<PieceScan>::plan(PieceScan { rows, batch_size }, None);
        // A cluster always has two tasks or more. The others get no rows.
        let idle = (1..self.tasks()).map(|_| scan(RecordBatch::new_empty(rows.schema())));
        let variants = [scan(rows.clone())].into_iter().chain(idle).collect::<Result<_>>()?;
        self.execute(&self.collect(stages(self.leaf(variants)?)?).await?)
    }

    /// Brings the rows of all tasks here, as they come.
    pub(crate) async fn collect(&self, tasks: Plan) -> Result<Plan> {
        let Some(cluster) = &self.cluster else { return Ok(tasks) };
        let collect = Collect { workers: cluster.task_workers() };
        cluster.distribute(tasks, |remote| Node::<Collect>::plan(collect, Some(remote))).await
    }

    /// Runs a plan whose tasks each reply once, and returns as soon as all have.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, tasks: Plan) -> Result<Replies<T>> {
        let plan = self.collect(tasks).await?;
        let mut rest = self.execute(&plan)?;
        let batches: Vec<_> = rest.by_ref().take(self.tasks()).try_collect().await?;
        let values = batches.iter().map(parse_reply).collect::<Result<_>>()?;
        Ok(Replies { values, plan, rest })
    }
}

pub(crate) struct Replies<T> {
    pub(crate) values: Vec<T>,
    pub(crate) plan: Plan,
    /// The query lasts until this is drained or dropped.
    pub(crate) rest: SendableRecordBatchStream,
}

impl<T> Replies<T> {
    pub(crate) async fn finish(mut self) -> Result<(Vec<T>, Plan)> {
        while self.rest.try_next().await?.is_some() {}
        Ok((self.values, self.plan))
    }
}
