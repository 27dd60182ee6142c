//! Replaces each call of our functions by a column that a [`load`] node below it adds.

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection};

use super::function::Function;
use super::load::{self, columns_of, project};
use super::marker::{Call, calls, function_of, opens_files};
use super::work::TRANSCRIPT;

pub(super) fn lift(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    use LogicalPlan::{Aggregate, Limit, Sort, Window};
    let can_lift = matches!(plan, Sort(_) | Limit(_) | Aggregate(_) | Window(_))
        || matches!(plan, LogicalPlan::Projection(_) | LogicalPlan::Filter(_));
    let exprs = plan.expressions();
    let [input] = plan.inputs()[..] else { return Ok(Transformed::no(plan)) };
    let loaded = with_loaded_columns(input);
    // A sort would hold every row's loaded columns in memory.
    let passes_on = loaded.is_some() && !matches!(plan, Sort(_));
    if !can_lift || !passes_on && !exprs.iter().any(opens_files) {
        return Ok(Transformed::no(plan));
    }
    let mut input = loaded.unwrap_or(input).clone();
    let lifted = match &plan {
        LogicalPlan::Filter(filter) => filter_in_stages(&filter.predicate, input)?,
        Sort(_) => {
            let mut kept = columns_of(&plan);
            let mut keys = Vec::new();
            for key in exprs {
                let name = format!("@key {}", keys.len());
                kept.push(load_calls(key, &mut input)?.alias(&name));
                keys.push(Expr::Column(Column::new_unqualified(name)));
            }
            plan.with_new_exprs(keys, vec![project(kept, input)?])?
        }
        _ => {
            let names = NamePreserver::new(&plan);
            let lift = |expr: Expr| Ok(names.save(&expr).restore(load_calls(expr, &mut input)?));
            let exprs = exprs.into_iter().map(lift).collect::<Result<_>>()?;
            plan.with_new_exprs(exprs, vec![input])?
        }
    };
    if lifted.schema().columns() == plan.schema().columns() {
        return Ok(Transformed::yes(lifted));
    }
    Ok(Transformed::yes(project(columns_of(&plan), lifted)?))
}

/// If all that `plan` does is to drop loaded columns, its input. So `WHERE` and `SELECT` share a call.
fn with_loaded_columns(plan: &LogicalPlan) -> Option<&LogicalPlan> {
    let LogicalPlan::Projection(Projection { expr, input, .. }) = plan else { return None };
    let (loaded, others): (Vec<_>, Vec<_>) =
        input.schema().columns().into_iter().partition(load::is_added);
    let keeps_the_others = others.into_iter().map(Expr::Column).eq(expr.iter().cloned());
    (!loaded.is_empty() && keeps_the_others).then_some(&**input)
}

/// Tests first what needs no file, then what needs headers, then decoding, and last a model.
fn filter_in_stages(predicate: &Expr, mut input: LogicalPlan) -> Result<LogicalPlan> {
    let decoders = [Function::Decode, Function::Fbank, Function::DecodeError, Function::Vad];
    let tiers = [&[Function::AudioInfo][..], &decoders, &Function::MODELS];
    let cost = |part| tiers.iter().rposition(|tier| calls(part, tier)).map_or(0, |tier| tier + 1);
    for stage in 0..=tiers.len() {
        let parts = split_conjunction(predicate).into_iter().filter(|part| cost(part) == stage);
        if let Some(condition) = conjunction(parts.cloned()) {
            let condition = load_calls(condition, &mut input)?;
            input = LogicalPlan::Filter(Filter::try_new(condition, input.into())?);
        }
    }
    Ok(input)
}

/// Adds to `input` the columns that `expr` calls for, and returns it reading those.
fn load_calls(expr: Expr, input: &mut LogicalPlan) -> Result<Expr> {
    let replace = |expr: Expr| {
        let call =
            if matches!(expr, Expr::Alias(_)) { None } else { Call::of(&expr, input.schema())? };
        let Some(Call { work, source, reads_error }) = call else {
            return Ok(Transformed::no(expr));
        };
        let source = load_calls(source, input)?;
        let [value, error] = load::column_names(&work, &source);
        if !input.schema().has_column_with_unqualified_name(&value) {
            *input = load::plan(work, source, std::mem::take(input))?;
        }
        let mut read =
            Expr::Column(Column::new_unqualified(if reads_error { error } else { value }));
        if function_of(&expr) == Some(Function::Transcribe) {
            read = read.field(TRANSCRIPT);
        }
        Ok(Transformed::new(read, true, TreeNodeRecursion::Jump))
    };
    Ok(expr.transform_down(replace)?.data)
}
