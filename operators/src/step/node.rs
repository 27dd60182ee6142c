//! The one DataFusion plan node, which runs any step.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::internal_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, EvaluationType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, InputDistributionRequirements,
    Partitioning, PlanProperties,
};
use futures::{TryStreamExt, stream};
use pipeline_runtime::process;

use super::AnyStep;
use super::context::StepContext;
use super::meter::Meters;
use crate::resources::Resources;

pub(crate) type Plan = Arc<dyn ExecutionPlan>;

/// Labels on `output_rows` that say which node made them, and in which process.
pub(crate) const NODE_LABEL: &str = "node";
pub(crate) const PROCESS_LABEL: &str = "process";

/// What a node's step is given.
#[derive(Debug, Clone)]
pub(crate) enum NodeInput {
    /// These rows, as one batch. They travel with the plan.
    Rows(RecordBatch),
    Plan(Plan),
}

/// It has one partition. Steps spread their work over threads by themselves, and so keep the order.
#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) step: AnyStep,
    pub(crate) input: NodeInput,
    /// The nodes of one plan in one process share these.
    pub(crate) meters: Arc<Meters>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl Node {
    pub(crate) fn plan(step: AnyStep, input: NodeInput) -> Result<Plan> {
        let schema = step.output_schema(match &input {
            NodeInput::Rows(rows) => rows.schema(),
            NodeInput::Plan(plan) => plan.schema(),
        })?;
        let mut equivalences = EquivalenceProperties::new(schema);
        if let NodeInput::Plan(plan) = &input
            && step.appends_columns()
        {
            equivalences =
                equivalences.extend(plan.properties().equivalence_properties().clone())?;
        }
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        // Most steps work ahead of their consumer.
        let properties = Arc::new(properties.with_evaluation_type(EvaluationType::Eager));
        let previous = match &input {
            NodeInput::Plan(plan) => plan.downcast_ref::<Self>(),
            NodeInput::Rows(_) => None,
        };
        let meters = previous.map(|node| Arc::clone(&node.meters)).unwrap_or_default();
        let metrics = ExecutionPlanMetricsSet::new();
        Ok(Arc::new(Self { step, input, meters, properties, metrics }))
    }
}

impl DisplayAs for Node {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.step.name(), self.step)
    }
}

impl ExecutionPlan for Node {
    fn name(&self) -> &str {
        self.step.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        match &self.input {
            NodeInput::Rows(_) => Vec::new(),
            NodeInput::Plan(plan) => vec![plan],
        }
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true; self.children().len()]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![
            Distribution::SinglePartition;
            self.children().len()
        ])
    }

    /// A round robin below the node would scramble the order.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children().len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop().map_or_else(|| self.input.clone(), NodeInput::Plan);
        Self::plan(Arc::clone(&self.step), input)
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Some(resources) = task.session_config().get_extension::<Resources>() else {
            return internal_err!(
                "{} runs only in a session that an engine was installed in",
                self.name()
            );
        };
        let input: SendableRecordBatchStream = match &self.input {
            NodeInput::Plan(plan) => plan.execute(0, task)?,
            NodeInput::Rows(rows) => Box::pin(RecordBatchStreamAdapter::new(
                rows.schema(),
                stream::iter([Ok(rows.clone())]),
            )),
        };
        let context = StepContext {
            schema: self.schema(),
            resources,
            metrics: self.metrics.clone(),
            meters: Arc::clone(&self.meters),
        };
        let output_rows = context
            .metric()
            .with_new_label(NODE_LABEL, self.step.name())
            .with_new_label(PROCESS_LABEL, process::name())
            .output_rows(0);
        let batches = Arc::clone(&self.step).start(input, context)?;
        let counted = batches.inspect_ok(move |batch| output_rows.add(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), counted)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
