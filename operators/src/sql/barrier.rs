//! Keeps a condition that opens files above the joins and subqueries beside it.
//!
//! The optimizer would push it down to its table, and so test rows that a join was about to drop.

use std::fmt;
use std::sync::Arc;

use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Extension, Filter, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::optimizer::AnalyzerRule;

use super::marker::opens_files;

/// Puts the barriers in before the optimizer runs.
#[derive(Debug)]
pub(super) struct RaiseBarriers;

impl AnalyzerRule for RaiseBarriers {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        Ok(plan.transform_up(raise)?.data)
    }

    fn name(&self) -> &str {
        "raise_barriers"
    }
}

fn raise(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Filter(Filter { predicate, input, .. }) = &plan else {
        return Ok(Transformed::no(plan));
    };
    let is_subquery = |expr: &Expr| Ok(matches!(expr, Expr::InSubquery(_) | Expr::Exists(_)));
    let joins = predicate.exists(is_subquery)?
        || input.exists(|node| Ok(matches!(node, LogicalPlan::Join(_))))?;
    let (costly, cheap): (Vec<_>, Vec<_>) =
        split_conjunction(predicate).into_iter().cloned().partition(opens_files);
    let Some(costly) = conjunction(costly).filter(|_| joins) else {
        return Ok(Transformed::no(plan));
    };
    let below = match conjunction(cheap) {
        Some(cheap) => LogicalPlan::Filter(Filter::try_new(cheap, Arc::clone(input))?),
        None => LogicalPlan::clone(input),
    };
    let barrier = LogicalPlan::Extension(Extension { node: Arc::new(Barrier(below)) });
    Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(costly, barrier.into())?)))
}

/// Takes a barrier out once the optimizer is done.
pub(super) fn remove(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if let LogicalPlan::Extension(extension) = &plan
        && let Some(Barrier(input)) = extension.node.as_any().downcast_ref()
    {
        return Ok(Transformed::yes(input.clone()));
    }
    Ok(Transformed::no(plan))
}

/// By default, no filter is pushed through a node like this.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
struct Barrier(LogicalPlan);

impl UserDefinedLogicalNodeCore for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Barrier")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(inputs.remove(0)))
    }

    fn necessary_children_exprs(&self, read: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![read.into()])
    }
}
