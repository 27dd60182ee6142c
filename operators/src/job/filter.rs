//! `--where`: a condition on one row at a time. What needs no audio is tested before decoding.

use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::kernels::numeric::div;
use arrow::compute::{cast, is_not_null, or_kleene};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::physical_expr::PhysicalExpr;
use pipeline_datasets::column;
use pipeline_datasets::output::table::{NUM_SAMPLES, SAMPLE_RATE};

use super::table::{Named, after_decoding, batch, before_decoding};

/// The decoded audio's length in seconds, unless the input has a column of this name.
const DURATION: &str = "duration";

/// It has functions and no tables, so a condition can reach nothing but its row.
static SESSION: LazyLock<SessionState> =
    LazyLock::new(|| SessionStateBuilder::new().with_default_features().build());

#[derive(Default)]
pub(super) struct Filter {
    early: Option<Arc<dyn PhysicalExpr>>,
    late: Option<Arc<dyn PhysicalExpr>>,
}

impl Filter {
    /// `decoded` is the schema of Decode's output.
    pub(super) fn plan(sql: Option<&str>, decoded: SchemaRef) -> Result<Self> {
        let Some(sql) = sql else { return Ok(Self::default()) };
        let no_rows = RecordBatch::new_empty(decoded);
        let before = DFSchema::try_from(batch(before_decoding(&no_rows)?)?.schema())?;
        let after = DFSchema::try_from(with_duration(after_decoding(&no_rows)?)?.schema())?;
        let condition = SESSION.create_logical_expr(sql, &after)?;
        if let Expr::Alias(alias) = &condition {
            return plan_err!("{:?} is left over at the end", alias.name);
        }
        let varies = |expr: &Expr| {
            Ok(
                matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable),
            )
        };
        if condition.exists(varies)? {
            return plan_err!(
                "a function such as random() or now() would differ when the job resumes"
            );
        }
        let needs_no_audio =
            |part: &Expr| part.column_refs().iter().all(|it| before.has_column(it));
        let (early, late) =
            split_conjunction_owned(condition).into_iter().partition(needs_no_audio);
        let plan = |parts: Vec<Expr>, schema: &DFSchema| {
            let Some(condition) = conjunction(parts) else { return Ok(None) };
            let planned = SESSION.create_physical_expr(condition, schema)?;
            match planned.data_type(schema.as_arrow())? {
                DataType::Boolean => Ok(Some(planned)),
                other => plan_err!("it gives {other}, not true or false"),
            }
        };
        Ok(Self { early: plan(early, &before)?, late: plan(late, &after)? })
    }

    /// Which rows are worth decoding. `None` is all.
    pub(super) fn keeps_before_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        let test = |condition| keeps(condition, &batch(before_decoding(rows)?)?, rows);
        self.early.as_ref().map(test).transpose()
    }

    /// Which decoded rows are written. `None` is all.
    pub(super) fn keeps_after_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        let test = |condition| keeps(condition, &with_duration(after_decoding(rows)?)?, rows);
        self.late.as_ref().map(test).transpose()
    }
}

/// A failed row is kept, and isn't even tested, since its cells may hold anything.
fn keeps(
    condition: &Arc<dyn PhysicalExpr>,
    shown: &RecordBatch,
    rows: &RecordBatch,
) -> Result<BooleanArray> {
    let failed = is_not_null(&rows[column::ERROR])?;
    let sound = BooleanArray::from(!failed.values());
    let passes =
        condition.evaluate_selection(shown, &sound).and_then(|it| it.into_array(sound.len()));
    let passes = passes.map_err(|error| {
        datafusion::common::exec_datafusion_err!("--where: {}", error.find_root().message())
    })?;
    Ok(or_kleene(passes.as_boolean(), &failed)?
        .iter()
        .map(|keeps| Some(keeps == Some(true)))
        .collect())
}

fn with_duration(columns: Named) -> Result<RecordBatch> {
    let rows = batch(columns.clone())?;
    if rows.column_by_name(DURATION).is_some() {
        return Ok(rows);
    }
    let float = |name| cast(&rows[name], &DataType::Float64);
    let duration = div(&float(NUM_SAMPLES)?, &float(SAMPLE_RATE)?)?;
    batch(columns.into_iter().chain([(DURATION.into(), duration)]).collect())
}
