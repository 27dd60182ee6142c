//! Our DataFusion plan nodes. Each is an [`Operator`], which [`Node`] makes an `ExecutionPlan`.

mod assemble;
pub(crate) mod cache;
pub(crate) mod control;
pub(crate) mod decode;
mod decode_job;
mod decode_long;
mod decode_parts;
mod decode_row;
mod decode_state;
pub(crate) mod gather;
pub(crate) mod infer;
pub(crate) mod info;
pub(crate) mod piece;
pub(crate) mod row_source;
pub(crate) mod scan;
pub(crate) mod seen_files;
pub(crate) mod stamp;
pub(crate) mod write;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{internal_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, EvaluationType};
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricsSet, Time,
};
use datafusion::physical_plan::stream::{
    RecordBatchReceiverStreamBuilder, RecordBatchStreamAdapter,
};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, InputDistributionRequirements,
    Partitioning, PlanProperties,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use crate::runtime::window::Limits;
use crate::runtime::{Resources, process};
use crate::schedule::Share;

pub(crate) type Plan = Arc<dyn ExecutionPlan>;
pub(crate) type BatchStream = BoxStream<'static, Result<RecordBatch>>;

/// Labels on `output_rows` that say which node made them, and in which process.
pub(crate) const NODE_LABEL: &str = "node";
pub(crate) const PROCESS_LABEL: &str = "process";

/// With this many batches in flight for each thread, none runs out of work.
const BATCHES_PER_THREAD: usize = 4;

/// The work of one node. It has one output partition, and parallelises inside it.
pub(crate) trait Operator: fmt::Debug + fmt::Display + Send + Sync + 'static {
    const NAME: &'static str;
    /// `Eager` if it works ahead of its consumer.
    const EVALUATION: EvaluationType = EvaluationType::Eager;
    /// Whether it only adds columns, and so keeps any order. Its input is then made one partition.
    const ADDS_COLUMNS: bool = false;

    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn schema(&self, input: Option<SchemaRef>) -> Result<SchemaRef>;

    fn execute(self: Arc<Self>, run: Run) -> Result<BatchStream>;
}

/// What an operator has to work with.
pub(crate) struct Run {
    pub(crate) schema: SchemaRef,
    pub(crate) resources: Arc<Resources>,
    /// The rows that this task handles.
    pub(crate) share: Share,
    /// One stream for each partition of the input.
    inputs: Vec<SendableRecordBatchStream>,
    metrics: ExecutionPlanMetricsSet,
}

impl Run {
    pub(crate) fn only_input(&mut self) -> Result<SendableRecordBatchStream> {
        match (self.inputs.pop(), self.inputs.len()) {
            (Some(input), 0) => Ok(input),
            _ => internal_err!("this node needs an input with one partition"),
        }
    }

    /// The partitions of an input that runs on `workers`, all started now: a task starts only
    /// when it is polled.
    pub(crate) fn task_inputs(&mut self, workers: &[String]) -> Vec<BatchStream> {
        let start = |(mut input, worker): (SendableRecordBatchStream, &String)| {
            let mut builder = RecordBatchReceiverStreamBuilder::new(input.schema(), 1);
            let (sender, place) = (builder.tx(), format!("worker {worker}"));
            builder.spawn(async move {
                while let Ok(room) = sender.reserve().await {
                    let Some(batch) =
                        input.try_next().await.map_err(|error| error.context(&place))?
                    else {
                        break;
                    };
                    room.send(Ok(batch));
                }
                Ok(())
            });
            builder.build().boxed()
        };
        self.inputs.drain(..).zip(workers).map(start).collect()
    }

    /// Runs `operator` over `input` as a part of this node, whose metrics it adds to.
    pub(crate) fn nest<O: Operator>(
        self,
        operator: O,
        input: SendableRecordBatchStream,
    ) -> Result<BatchStream> {
        let schema = operator.schema(Some(input.schema()))?;
        Arc::new(operator).execute(Self { schema, inputs: vec![input], ..self })
    }

    pub(crate) fn metric(&self) -> MetricBuilder<'_> {
        MetricBuilder::new(&self.metrics)
    }

    pub(crate) fn time(&self, name: &'static str) -> Time {
        self.metric().subset_time(name, 0)
    }

    pub(crate) fn prefetch_limits(&self, bytes: Option<usize>) -> Limits {
        Limits {
            bytes: bytes.unwrap_or_else(|| self.resources.default_prefetch_bytes()),
            batches: BATCHES_PER_THREAD * self.resources.threads(),
            peak_bytes: self.metric().gauge("peak_prefetch_bytes", 0),
        }
    }
}

pub(crate) fn required_input(schema: Option<SchemaRef>) -> Result<SchemaRef> {
    schema.ok_or_else(|| internal_datafusion_err!("this node needs an input"))
}

#[derive(Debug)]
pub(crate) struct Node<O> {
    pub(crate) operator: Arc<O>,
    input: Option<Plan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl<O: Operator> Node<O> {
    pub(crate) fn plan(operator: impl Into<Arc<O>>, input: Option<Plan>) -> Result<Plan> {
        let operator = operator.into();
        let schema = operator.schema(input.as_ref().map(|input| input.schema()))?;
        let mut equivalences = EquivalenceProperties::new(schema);
        if let Some(input) = input.as_ref().filter(|_| O::ADDS_COLUMNS) {
            equivalences =
                equivalences.extend(input.properties().equivalence_properties().clone())?;
        }
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let properties = Arc::new(properties.with_evaluation_type(O::EVALUATION));
        Ok(Arc::new(Self { operator, input, properties, metrics: ExecutionPlanMetricsSet::new() }))
    }
}

impl<O: Operator> DisplayAs for Node<O> {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.operator)
    }
}

impl<O: Operator> ExecutionPlan for Node<O> {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.input.iter().collect()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.input
            .iter()
            .map(|input| O::ADDS_COLUMNS || input.properties().partitioning.partition_count() == 1)
            .collect()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        let needed = match O::ADDS_COLUMNS {
            true => Distribution::SinglePartition,
            false => Distribution::UnspecifiedDistribution,
        };
        InputDistributionRequirements::new(self.input.iter().map(|_| needed.clone()).collect())
    }

    /// A round robin below the node would scramble the order.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.input.iter().map(|_| false).collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Self::plan(Arc::clone(&self.operator), children.pop())
    }

    fn execute(
        &self,
        _partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(resources) = context.session_config().get_extension::<Resources>() else {
            return internal_err!("{} runs only in a pipeline's own session", O::NAME);
        };
        let partitions = self.input.iter().flat_map(|input| {
            let count = input.properties().partitioning.partition_count();
            (0..count).map(|partition| input.execute(partition, Arc::clone(&context)))
        });
        let inputs = partitions.collect::<Result<_>>()?;
        let share =
            context.session_config().get_extension::<Share>().map_or(Share::ALL, |share| *share);
        let run =
            Run { schema: self.schema(), resources, share, inputs, metrics: self.metrics.clone() };
        let labelled = run
            .metric()
            .with_new_label(NODE_LABEL, self.operator.name())
            .with_new_label(PROCESS_LABEL, process::name());
        let rows = labelled.output_rows(0);
        let batches = Arc::clone(&self.operator)
            .execute(run)?
            .inspect_ok(move |batch| rows.add(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
