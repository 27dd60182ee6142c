//! Turns a plan into one whose lower stage runs on the workers.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DistributedConfig, DistributedExt, DistributedLeafExec, DistributedMetricsFormat,
    NetworkCoalesceExec, RouteTasksEvent, RouteTasksEventResponse, SessionStateBuilderExt,
    display_plan_ascii, rewrite_distributed_plan_with_metrics,
};
use url::Url;

use super::Cluster;
use super::codec::Codec;
use crate::awake;
use crate::nodes::Plan;

/// The client stops reading from a task that is this far ahead. Workers prefetch too.
const RECEIVE_BUFFER_BYTES: usize = 1 << 20;
const METRICS_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn client_config(tasks: Vec<Url>) -> Result<SessionConfig> {
    SessionConfig::new()
        .with_distributed_option_extension(DistributedConfig::default())
        .with_distributed_user_codec(Codec)
        // A task always goes to the same worker, which is where its eager cache is.
        .with_distributed_route_tasks_handler(move |_: RouteTasksEvent<'_>| {
            Some(Ok(RouteTasksEventResponse::new(tasks.clone())))
        })
        // Features barely compress.
        .with_distributed_compression(None)?
        .with_distributed_worker_connection_buffer_budget_bytes(RECEIVE_BUFFER_BYTES)
}

/// The distributed planner only takes its physical plan from another planner. This is that one.
#[derive(Debug)]
struct Prebuilt(Plan);

#[async_trait]
impl QueryPlanner for Prebuilt {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &dyn Session) -> Result<Plan> {
        Ok(Arc::clone(&self.0))
    }
}

impl Cluster {
    pub(crate) fn session_config(&self) -> SessionConfig {
        self.0.session.config().clone()
    }

    /// A leaf that becomes `variants[i]` in task `i`.
    pub(crate) fn leaf(variants: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(DistributedLeafExec::try_new(Arc::clone(&variants[0]), variants)?))
    }

    /// Runs `remote` in every task, and `head` here, over one partition for each task.
    pub(crate) async fn distribute(
        &self,
        remote: Plan,
        head: impl FnOnce(Plan) -> Result<Plan>,
    ) -> Result<Plan> {
        let plan = head(Arc::new(NetworkCoalesceExec::try_new(remote, self.0.tasks.len(), 1)?))?;
        let mut builder = SessionStateBuilder::new()
            .with_query_planner(Arc::new(Prebuilt(plan)))
            .with_distributed_planner();
        let planner = builder
            .query_planner()
            .take()
            .ok_or_else(|| exec_datafusion_err!("no distributed planner"))?;
        planner.create_physical_plan(&LogicalPlan::default(), &self.0.session).await
    }

    /// A finished plan with the metrics of any workers attached, and its printed form.
    pub(crate) async fn with_remote_metrics(plan: &Plan) -> Result<(Plan, String)> {
        let rewrite = rewrite_distributed_plan_with_metrics(
            Arc::clone(plan),
            DistributedMetricsFormat::Aggregated,
        );
        let plan = awake::timeout(METRICS_TIMEOUT, rewrite)
            .await
            .ok_or_else(|| exec_datafusion_err!("a worker sent no metrics"))??;
        let text = display_plan_ascii(plan.as_ref(), true);
        Ok((plan, text))
    }
}
