//! The plan node that a call becomes: it adds a column of results and one of errors.
//!
//! In a logical plan it is a projection that ends in `@load(source), NULL`. So any query planner
//! can plan it, a user's own included, and a physical rule then puts a `LoadExec` in its place.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue, exec_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, Projection, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility, lit,
};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::projection::ProjectionExec;
use futures::{StreamExt, TryFutureExt};
use parking_lot::Mutex;
use serde::Serialize;

use super::Failures;
use super::work::Work;
use crate::columns::BatchStream;
use crate::engine::{Answered, Engine, StreamPlan};
use crate::step::node::{Node, NodeInput, Plan};
use crate::step::{Step, StepContext};

const PREFIX: &str = "@load ";
const QUOTED_FAILURES: usize = 10;

/// The names of the results and of the errors. Equal calls get equal names.
pub(super) fn column_names(work: &Work, source: &Expr) -> [String; 2] {
    [format!("{PREFIX}[{work}] of {source}"), format!("{PREFIX}error in [{work}] of {source}")]
}

pub(super) fn is_added(column: &Column) -> bool {
    column.relation.is_none() && column.name.starts_with(PREFIX)
}

pub(super) fn plan(work: Work, source: Expr, input: LogicalPlan) -> Result<LogicalPlan> {
    let [value, error] = column_names(&work, &source);
    let load = ScalarUDF::from(Load { work, signature: Signature::any(1, Volatility::Volatile) });
    let mut exprs = columns_of(&input);
    exprs.extend([load.call(vec![source]).alias(value), lit(ScalarValue::Utf8(None)).alias(error)]);
    project(exprs, input)
}

pub(super) fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(super) fn project(exprs: Vec<Expr>, input: LogicalPlan) -> Result<LogicalPlan> {
    Projection::try_new(exprs, input.into()).map(LogicalPlan::Projection)
}

/// The function that carries a call's work from the logical plan to the physical one.
#[derive(Debug)]
struct Load {
    work: Work,
    signature: Signature,
}

impl PartialEq for Load {
    fn eq(&self, other: &Self) -> bool {
        self.work.to_string() == other.work.to_string()
    }
}

impl Eq for Load {}

impl Hash for Load {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.work.to_string().hash(state);
    }
}

impl ScalarUDFImpl for Load {
    fn name(&self) -> &str {
        PREFIX.trim_end()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.work.data_type())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        exec_err!("the session's planner must run its physical optimizer rules, ours first")
    }
}

/// Replaces each such projection. It runs before the rules that would move or merge them.
#[derive(Debug)]
pub(super) struct PlanLoads {
    pub(super) engine: Engine,
    pub(super) failures: Arc<Mutex<Failures>>,
}

impl PlanLoads {
    fn replace(&self, plan: Plan) -> Result<Transformed<Plan>> {
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>()
            && let [.., value, _error] = projection.expr()
            && let Some(call) = value.expr.downcast_ref::<ScalarFunctionExpr>()
            && let Some(Load { work, .. }) = call.fun().inner().downcast_ref()
        {
            let step = LoadExec {
                work: work.clone(),
                source: Arc::clone(&call.args()[0]),
                steps: self.engine.plan_stream(work.chain(&self.engine)?)?,
                schema: plan.schema(),
                failures: Arc::clone(&self.failures),
            };
            let input = NodeInput::Plan(Arc::clone(projection.input()));
            return Node::plan(Arc::new(step), input).map(Transformed::yes);
        }
        Ok(Transformed::no(plan))
    }
}

impl PhysicalOptimizerRule for PlanLoads {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_up(|plan| self.replace(plan))?.data)
    }

    fn name(&self) -> &str {
        "plan_loads"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct LoadExec {
    work: Work,
    source: Arc<dyn PhysicalExpr>,
    steps: StreamPlan,
    schema: SchemaRef,
    failures: Arc<Mutex<Failures>>,
}

impl Serialize for LoadExec {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("a query's own nodes stay on the client"))
    }
}

impl Step for LoadExec {
    const NAME: &'static str = "LoadExec";
    const APPENDS_COLUMNS: bool = true;

    fn schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(Arc::clone(&self.schema))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let load = Arc::clone(&self);
        let select = move |rows: &RecordBatch| {
            load.work.rows(&load.source.evaluate(rows)?.into_array(rows.num_rows())?)
        };
        let answers = self.steps.clone().start(input.boxed(), select, context).try_flatten_stream();
        Ok(answers.map(move |answered| self.with_results(&answered?)).boxed())
    }
}

impl LoadExec {
    fn with_results(&self, answered: &Answered) -> Result<RecordBatch> {
        let [values, errors] = self.work.columns(&answered.results)?;
        let mut failures = self.failures.lock();
        for error in errors.as_string::<i32>().iter().flatten() {
            failures.count += 1;
            if failures.first.len() < QUOTED_FAILURES {
                failures.first.push(error.into());
            }
        }
        let columns = [answered.rows.columns(), &[values, errors]].concat();
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
    }
}

impl fmt::Display for LoadExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "source={}, {}", self.source, self.steps)
    }
}
