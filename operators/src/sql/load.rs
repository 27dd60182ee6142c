//! The logical node that a SQL call becomes: it adds a column of results and one of errors.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::{Column, DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use parking_lot::Mutex;

use super::Failures;
use super::call::Work;
use super::load_exec::LoadColumns;
use crate::engine::Engine;
use crate::step::node::{Node, NodeInput, Plan};

const PREFIX: &str = "@load ";

#[derive(Debug, Clone)]
pub(super) struct Load {
    work: Work,
    source: Expr,
    input: LogicalPlan,
    schema: DFSchemaRef,
}

impl Load {
    /// Of the results and of the errors. Equal calls get equal names.
    pub(super) fn column_names(work: &Work, source: &Expr) -> [String; 2] {
        [format!("{PREFIX}[{work}] of {source}"), format!("{PREFIX}error in [{work}] of {source}")]
    }

    pub(super) fn added(column: &Column) -> bool {
        column.relation.is_none() && column.name.starts_with(PREFIX)
    }

    pub(super) fn plan(work: Work, source: Expr, input: LogicalPlan) -> Result<LogicalPlan> {
        let added = DFSchema::try_from(Schema::new(added_fields(&work, &source).to_vec()))?;
        let schema = Arc::new(input.schema().join(&added)?);
        Ok(LogicalPlan::Extension(Extension {
            node: Arc::new(Self { work, source, input, schema }),
        }))
    }

    fn key(&self) -> (String, &Expr, &LogicalPlan) {
        (self.work.to_string(), &self.source, &self.input)
    }
}

fn added_fields(work: &Work, source: &Expr) -> [Field; 2] {
    let [value, error] = Load::column_names(work, source);
    [Field::new(value, work.data_type(), true), Field::new(error, DataType::Utf8, true)]
}

impl PartialEq for Load {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Load {}

impl PartialOrd for Load {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.key().partial_cmp(&other.key())
    }
}

impl Hash for Load {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl UserDefinedLogicalNodeCore for Load {
    fn name(&self) -> &str {
        "Load"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![self.source.clone()]
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Load: [{}] of {}", self.work, self.source)
    }

    /// No optimizer runs after it is made, so its columns can't have changed.
    fn with_exprs_and_inputs(
        &self,
        mut exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> Result<Self> {
        Ok(Self { source: exprs.remove(0), input: inputs.remove(0), ..self.clone() })
    }
}

#[derive(Debug, Clone)]
pub(super) struct LoadPlanner {
    pub(super) engine: Engine,
    pub(super) failures: Arc<Mutex<Failures>>,
}

#[async_trait]
impl ExtensionPlanner for LoadPlanner {
    async fn plan_extension(
        &self,
        planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Plan],
        session: &dyn Session,
        context: &PhysicalPlanningContext,
    ) -> Result<Option<Plan>> {
        let Some(load) = node.as_any().downcast_ref::<Load>() else { return Ok(None) };
        let operator = LoadColumns {
            work: load.work.clone(),
            source: planner.create_physical_expr(
                &load.source,
                load.input.schema(),
                session,
                context,
            )?,
            added: added_fields(&load.work, &load.source),
            place: self.clone(),
        };
        Node::plan(Arc::new(operator), NodeInput::Plan(Arc::clone(&inputs[0]))).map(Some)
    }
}
