//! Moves our functions above sorts, limits and filters that don't read them.
//!
//! ```text
//! Sort id, top 5                      Projection id, fbank(held)
//!   Projection id, fbank(path)   =>     Sort id, top 5
//!                                         Projection id, path AS held
//! ```

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};

use super::marker::{function_of, opens_files};

pub(super) fn hoist(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    use LogicalPlan::{Filter, Limit, Sort, SubqueryAlias};
    let [LogicalPlan::Projection(below)] = plan.inputs()[..] else {
        return Ok(Transformed::no(plan));
    };
    let hoisted = match &plan {
        _ if !below.expr.iter().any(opens_files) => None,
        LogicalPlan::Projection(above) => merge(above, below)?,
        Sort(_) | Limit(_) | Filter(_) | SubqueryAlias(_) => swap(&plan, below)?,
        _ => None,
    };
    Ok(hoisted.map_or(Transformed::no(plan), Transformed::yes))
}

fn substitute(expr: Expr, mut value: impl FnMut(&Column) -> Result<Expr>) -> Result<Expr> {
    let replace = |expr| match &expr {
        Expr::Column(column) => value(column).map(Transformed::yes),
        _ => Ok(Transformed::no(expr)),
    };
    Ok(expr.transform_up(replace)?.data)
}

/// Two projections as one. A call that is now written twice is still made once.
fn merge(above: &Projection, below: &Projection) -> Result<Option<LogicalPlan>> {
    // Unlike ours, random() must not be written twice.
    let varies = |expr: &Expr| Ok(expr.is_volatile_node() && function_of(expr).is_none());
    if below.expr.iter().any(|expr| expr.exists(varies).unwrap_or(true)) {
        return Ok(None);
    }
    let inline = |expr: &Expr| {
        let value = |column: &Column| {
            Ok(below.expr[below.schema.index_of_column(column)?].clone().unalias())
        };
        Ok(NamePreserver::new_for_projection().save(expr).restore(substitute(expr.clone(), value)?))
    };
    let exprs = above.expr.iter().map(inline).collect::<Result<_>>()?;
    Ok(Some(LogicalPlan::Projection(Projection::try_new(exprs, Arc::clone(&below.input))?)))
}

/// `node` gives out the columns that it takes in, so they can be matched by position.
fn swap(node: &LogicalPlan, below: &Projection) -> Result<Option<LogicalPlan>> {
    let own_exprs = node.expressions();
    let columns = below.schema.columns();
    let is_read =
        |index: usize| own_exprs.iter().any(|expr| expr.column_refs().contains(&columns[index]));
    let is_hoisted = |index: usize| opens_files(&below.expr[index]) && !is_read(index);
    if !(0..columns.len()).any(is_hoisted) {
        return Ok(None);
    }
    let kept: Vec<usize> = (0..columns.len()).filter(|&index| !is_hoisted(index)).collect();
    let hoisted = (0..columns.len()).filter(|&index| is_hoisted(index));
    let mut held: Vec<&Column> =
        hoisted.flat_map(|index| below.expr[index].column_refs()).collect();
    held.sort();
    held.dedup();
    let kept_exprs = kept.iter().map(|&index| below.expr[index].clone());
    let held_exprs = held
        .iter()
        .map(|&column| Expr::Column(column.clone()).alias(format!("@{}", column.flat_name())));
    let lower =
        Projection::try_new(kept_exprs.chain(held_exprs).collect(), Arc::clone(&below.input))?;
    let moved = node.with_new_exprs(own_exprs.clone(), vec![LogicalPlan::Projection(lower)])?;

    let moved_columns = moved.schema().columns();
    let place = |column: &Column| kept.len() + held.partition_point(|other| *other < column);
    let restore = |(index, original): (usize, Column)| match kept.binary_search(&index) {
        Ok(at) => Ok(Expr::Column(moved_columns[at].clone())),
        Err(_) => {
            let call = substitute(below.expr[index].clone().unalias(), |column| {
                Ok(Expr::Column(moved_columns[place(column)].clone()))
            })?;
            Ok(call.alias_qualified(original.relation, original.name))
        }
    };
    let exprs =
        node.schema().columns().into_iter().enumerate().map(restore).collect::<Result<_>>()?;
    Ok(Some(LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(moved))?)))
}
