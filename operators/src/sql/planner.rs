//! Lifts calls out of an optimized plan, and hands the plan on to the session's own query planner.
//!
//! These rewrites can't be optimizer rules: those run again and again, and would undo them.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::internal_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion::prelude::SessionConfig;

use super::{barrier, hoist, job_table, lift};
use crate::step::node::Plan;

/// DataFusion's nodes gather 8,192 rows, which with audio in them would be gigabytes.
const AUDIO_BATCH_ROWS: usize = 32;

#[derive(Debug)]
pub(super) struct Planner(pub(super) Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let plan = plan.clone().transform_up_with_subqueries(barrier::remove)?.data;
        let plan = plan.transform_up_with_subqueries(hoist::hoist)?.data;
        let lifted = plan.transform_up_with_subqueries(lift::lift)?;
        if !lifted.transformed && !lifted.data.exists(|node| Ok(job_table::reads_payload(node)))? {
            return self.0.create_physical_plan(&lifted.data, session).await;
        }
        let Some(mut state) = session.as_any().downcast_ref::<SessionState>().cloned() else {
            return internal_err!("our functions are planned only in a SessionState");
        };
        *state.config_mut() = for_audio(state.config());
        let plan = self.0.create_physical_plan(&lifted.data, &state).await?;
        Ok(Arc::new(SmallBatchesExec(plan)))
    }
}

/// The settings of a query whose rows hold audio. The session's other queries keep their own.
fn for_audio(config: &SessionConfig) -> SessionConfig {
    // A round robin would scramble the order of a sort that a call has been moved above.
    let config = config.clone().with_round_robin_repartition(false);
    let rows = config.batch_size().min(AUDIO_BATCH_ROWS);
    config.with_batch_size(rows)
}

/// Runs a plan with the settings [`for_audio`], since most nodes read the batch size as they start.
#[derive(Debug)]
struct SmallBatchesExec(Plan);

impl DisplayAs for SmallBatchesExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: rows={AUDIO_BATCH_ROWS}", self.name())
    }
}

impl ExecutionPlan for SmallBatchesExec {
    fn name(&self) -> &str {
        "SmallBatchesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.0]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(children.remove(0))))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let task = TaskContext::new(
            task.task_id(),
            task.session_id(),
            for_audio(task.session_config()),
            task.scalar_functions().clone(),
            task.higher_order_functions().clone(),
            task.aggregate_functions().clone(),
            task.window_functions().clone(),
            task.runtime_env(),
        );
        self.0.execute(partition, Arc::new(task))
    }
}
