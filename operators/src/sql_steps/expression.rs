//! One SQL expression, fitted to some columns. A row on which it fails spoils no other.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::{cast, concat};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, SchemaError};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;

use super::syntax::{SESSION, parse, plain};
use super::view::unknown_column;
use crate::nesting::Stack;

/// A row's index, and why an expression failed on it.
pub(super) type Fault = (usize, String);

pub(super) struct Expression {
    planned: Arc<dyn PhysicalExpr>,
    /// The names of the columns that it reads.
    pub(super) columns: Vec<String>,
    /// Its values are cast to this.
    pub(super) data_type: DataType,
    stack: Stack,
}

/// Finds the columns of `sql` among those `shown`. It must be called on the SQL's [`Stack`].
pub(super) fn resolve(sql: &str, shown: &RecordBatch) -> Result<Expr> {
    let schema = DFSchema::try_from(shown.schema())?;
    SESSION.create_logical_expr_from_sql_expr(parse(sql)?, &schema).map_err(|error| {
        if let DataFusionError::SchemaError(cause, _) = error.find_root()
            && let SchemaError::FieldNotFound { field, .. } = &**cause
        {
            let name = field.relation.as_ref().map_or(field.name(), |outer| outer.table());
            return unknown_column(name, shown);
        }
        error
    })
}

impl Expression {
    pub(super) fn of_sql(sql: &str, shown: &RecordBatch) -> Result<Self> {
        let stack = Stack::for_sql(sql)?;
        stack.run(|| Self::plan(resolve(sql, shown)?, shown, stack))
    }

    /// It must be called on the `stack`.
    pub(super) fn plan(expr: Expr, shown: &RecordBatch, stack: Stack) -> Result<Self> {
        let columns = Vec::from_iter(expr.column_refs().iter().map(|column| column.name.clone()));
        let schema = DFSchema::try_from(project(shown, &columns)?.schema())?;
        let planned = SESSION.create_physical_expr(expand_functions(expr, &schema)?, &schema)?;
        let data_type = planned.data_type(schema.as_arrow())?;
        Ok(Self { planned, columns, data_type, stack })
    }

    /// Its value in each of the `wanted` rows, or else null and a fault. It gives up on the rows after
    /// `most_faults` of those.
    pub(super) fn evaluate(
        &self,
        shown: &RecordBatch,
        wanted: &BooleanArray,
        most_faults: usize,
    ) -> Result<(ArrayRef, Vec<Fault>)> {
        let shown = project(shown, &self.columns)?;
        let mut parts = Vec::new();
        let mut faults = Vec::new();
        // A stretch that fails is halved until its bad rows stand alone.
        let mut stretches = vec![(0, shown.num_rows())];
        while let Some((start, len)) = stretches.pop() {
            let wanted = wanted.slice(start, len);
            if wanted.true_count() == 0 || faults.len() >= most_faults {
                parts.push(new_null_array(&self.data_type, len));
                continue;
            }
            match self.stack.run(|| self.evaluate_all(&shown.slice(start, len), &wanted)) {
                Ok(values) => parts.push(values),
                Err(error) if len == 1 => {
                    parts.push(new_null_array(&self.data_type, 1));
                    faults.push((start, plain(&error)));
                }
                Err(_) => stretches.extend([(start + len / 2, len - len / 2), (start, len / 2)]),
            }
        }
        let parts: Vec<&dyn Array> = parts.iter().map(AsRef::as_ref).collect();
        Ok((concat(&parts)?, faults))
    }

    fn evaluate_all(&self, shown: &RecordBatch, wanted: &BooleanArray) -> Result<ArrayRef> {
        let values = self.planned.evaluate_selection(shown, wanted)?.into_array(wanted.len())?;
        Ok(cast(&values, &self.data_type)?)
    }
}

fn project(shown: &RecordBatch, names: &[String]) -> Result<RecordBatch> {
    let indices = names.iter().map(|name| shown.schema_ref().index_of(name));
    Ok(shown.project(&indices.collect::<Result<Vec<_>, _>>()?)?)
}

/// Some functions, such as `coalesce`, have no body, and count on an optimizer to rewrite them.
fn expand_functions(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let context = SimplifyContext::builder().with_schema(Arc::new(schema.clone())).build();
    let typed = ExprSimplifier::new(context.clone()).coerce(expr, schema)?;
    let expand = |expr: Expr| {
        let Expr::ScalarFunction(ScalarFunction { func, args }) = expr else {
            return Ok(Transformed::no(expr));
        };
        Ok(match func.simplify(args, &context)? {
            ExprSimplifyResult::Simplified(expanded) => Transformed::yes(expanded),
            ExprSimplifyResult::Original(args) => {
                Transformed::no(Expr::ScalarFunction(ScalarFunction { func, args }))
            }
        })
    };
    Ok(typed.transform_up(expand)?.data)
}
