//! Joins steps into a plan, with a network boundary wherever the next step is in another process.
//!
//! ```text
//! Scan ─ Decode ═ Collect ─ Infer ═ Collect ─ Write        ═ is the network
//!    one worker      another worker        the client
//! ```
//!
//! Each stage is one task on a worker that the scheduler chose. So the library's own planner is not
//! used: it would spread the stage, or run a stage of one task on the client.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{exec_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    ChannelResolver, DistributedConfig, DistributedExec, DistributedExt, DistributedMetricsFormat,
    NetworkBoundary, NetworkBoundaryExt, NetworkCoalesceExec, RouteTasksEvent,
    RouteTasksEventResponse, Stage, WorkerChannel, rewrite_distributed_plan_with_metrics,
};
use pipeline_runtime::awake;
use url::Url;
use uuid::Uuid;

use super::codec::Codec;
use super::collect::Collect;
use super::connection::Connection;
use super::large_lists::LargeLists;
use super::send_counts::SendCounts;
use crate::resources::Resources;
use crate::shard::write::Write;
use crate::step::node::{Node, NodeInput, Plan};
use crate::step::{AnyStep, Step};

/// A process stops reading from a worker that is this far ahead. Workers prefetch too.
const RECEIVE_BUFFER_BYTES: usize = 1 << 20;
const METRICS_TIMEOUT: Duration = Duration::from_secs(10);

/// A plan that has been started. Dropping its stream cancels it, on every worker.
pub(crate) struct Running {
    pub(crate) plan: Plan,
    pub(crate) stream: SendableRecordBatchStream,
}

/// Runs `steps` over `rows`, each on its worker or, with none, here. The results come here.
pub(crate) fn start_plan<'a>(
    resources: &Arc<Resources>,
    rows: RecordBatch,
    steps: impl IntoIterator<Item = (Option<&'a Connection>, AnyStep)>,
) -> Result<Running> {
    let mut stages = Stages { query_id: Uuid::new_v4(), workers: Vec::new(), has_counts: false };
    let mut input = NodeInput::Rows(rows);
    let mut place: Option<&Connection> = None;
    for (worker, step) in steps {
        if let NodeInput::Plan(plan) = input.clone()
            && worker.map(|worker| &worker.url) != place.map(|place| &place.url)
        {
            let Some(sender) = place else { return internal_err!("the client serves no rows") };
            input = NodeInput::Plan(stages.send(plan, sender, worker)?);
        }
        // A writer puts the counts in its receipt.
        stages.has_counts =
            (stages.has_counts || step.role().is_some()) && step.name() != Write::NAME;
        input = NodeInput::Plan(Node::plan(step, input)?);
        place = worker;
    }
    let NodeInput::Plan(mut plan) = input else { return internal_err!("a plan has no step") };
    if let Some(sender) = place {
        plan = stages.send(plan, sender, None)?;
    }
    let config = stages.into_config()?.with_extension(Arc::clone(resources));
    let stream = plan.execute(0, Arc::new(TaskContext::default().with_session_config(config)))?;
    Ok(Running { plan, stream })
}

/// The parts of one plan that run on workers.
struct Stages {
    query_id: Uuid,
    /// The worker of each, from the source up.
    workers: Vec<Connection>,
    /// Whether the steps so far have counts to send with their rows.
    has_counts: bool,
}

impl Stages {
    /// Ends a stage on `sender`, and starts the next on `receiver`, or with none, on the client.
    fn send(
        &mut self,
        mut plan: Plan,
        sender: &Connection,
        receiver: Option<&Connection>,
    ) -> Result<Plan> {
        self.workers.push(sender.clone());
        let has_large_lists = LargeLists::are_in(&plan.schema());
        if has_large_lists {
            plan = Node::plan(Arc::new(LargeLists::Narrow), NodeInput::Plan(plan))?;
        }
        if self.has_counts {
            plan = Node::plan(Arc::new(SendCounts), NodeInput::Plan(plan))?;
        }
        let boundary = NetworkCoalesceExec::try_new(plan, 1, 1)?;
        let mut stage = boundary.input_stage().clone();
        if let Stage::Local(local) = &mut stage {
            local.query_id = self.query_id;
            local.num = self.workers.len();
        }
        let mut received: Plan = boundary.with_input_stage(stage)?;
        if receiver.is_none() {
            received = Arc::new(DistributedExec::new(received).with_metrics_collection(true));
        }
        let collect =
            Collect { worker: sender.address(), authority: receiver.and(sender.authority.clone()) };
        let collected = Node::plan(Arc::new(collect), NodeInput::Plan(received))?;
        match has_large_lists {
            true => Node::plan(Arc::new(LargeLists::Restore), NodeInput::Plan(collected)),
            false => Ok(collected),
        }
    }

    fn into_config(self) -> Result<SessionConfig> {
        static LOCAL: LazyLock<SessionConfig> = LazyLock::new(SessionConfig::new);
        if self.workers.is_empty() {
            return Ok(LOCAL.clone());
        }
        let urls = Vec::from_iter(self.workers.iter().map(|worker| worker.url.clone()));
        let route = move |event: RouteTasksEvent<'_>| {
            let stage = stages_below(event.plan);
            Some(stage.map(|stage| RouteTasksEventResponse::new(vec![urls[stage].clone()])))
        };
        (LOCAL.clone())
            .with_distributed_option_extension(DistributedConfig::default())
            .with_distributed_user_codec(Codec::default())
            .with_distributed_route_tasks_handler(route)
            .with_distributed_channel_resolver(self)
            // Features barely compress.
            .with_distributed_compression(None)?
            .with_distributed_worker_connection_buffer_budget_bytes(RECEIVE_BUFFER_BYTES)
    }
}

/// How many stages come before the one that `plan` is.
fn stages_below(plan: &Plan) -> Result<usize> {
    let mut count = 0;
    plan.apply(|node| {
        count = count
            .max(node.as_network_boundary().map_or(0, |boundary| boundary.input_stage().num()));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(count)
}

#[async_trait]
impl ChannelResolver for Stages {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let worker = self.workers.iter().find(|worker| worker.url == *url);
        worker
            .map(Connection::client)
            .ok_or_else(|| exec_datafusion_err!("{url} is no part of this plan"))
    }
}

/// If `plan` is the part of a finished plan that ran on workers, waits for their metrics and returns
/// its nodes with those attached. Any other plan is returned as it is.
pub(crate) async fn with_remote_metrics(plan: &Plan) -> Result<Plan> {
    if !plan.is::<DistributedExec>() {
        return Ok(Arc::clone(plan));
    }
    let rewrite = rewrite_distributed_plan_with_metrics(
        Arc::clone(plan),
        DistributedMetricsFormat::Aggregated,
    );
    let plan = awake::timeout(METRICS_TIMEOUT, rewrite)
        .await
        .ok_or_else(|| exec_datafusion_err!("a worker sent no metrics"))??;
    Ok(Arc::clone(plan.children()[0]))
}
