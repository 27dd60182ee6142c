//! `--where`: a condition on one row at a time. What needs no audio is tested before decoding.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::kernels::numeric::div;
use arrow::compute::{cast, or_kleene};
use arrow::datatypes::{DataType, SchemaRef, UInt64Type};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, exec_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::physical_expr::PhysicalExpr;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_datasets::input::misfit_opening;
use pipeline_datasets::output::table::{NUM_SAMPLES, SAMPLE_RATE};

use super::table::{after_decoding, before_decoding, output_names};
use crate::columns::{Named, batch, named};
use crate::nesting::{Stack, conjunction, parse_condition};
use crate::wer;

/// The decoded audio's length in seconds, unless the input has a column of this name.
const DURATION: &str = "duration";

/// It has functions and no tables, so a condition can reach nothing but its row.
static SESSION: LazyLock<SessionState> = LazyLock::new(|| {
    let mut builder = SessionStateBuilder::new().with_default_features();
    builder.scalar_functions().get_or_insert_default().push(wer::udf().into());
    builder.build()
});

#[derive(Default)]
pub(crate) struct Filter {
    early: Option<Arc<dyn PhysicalExpr>>,
    late: Option<Arc<dyn PhysicalExpr>>,
    /// How a warning starts if a column that the condition reads has lost its value.
    misfits: Vec<String>,
    /// The columns that models add.
    outputs: Vec<String>,
    stack: Stack,
}

impl Filter {
    /// `decoded` is the schema of what reaches the writer.
    pub(crate) fn plan(sql: Option<&str>, decoded: SchemaRef) -> Result<Self> {
        let Some(sql) = sql else { return Ok(Self::default()) };
        let stack = Stack::for_sql(sql)?;
        stack.run(|| Self::plan_on(stack, sql, decoded))
    }

    fn plan_on(stack: Stack, sql: &str, decoded: SchemaRef) -> Result<Self> {
        let no_rows = RecordBatch::new_empty(decoded);
        let outputs = output_names(&no_rows);
        let before =
            DFSchema::try_from(with_lower_case(before_decoding(&no_rows, &outputs)?)?.schema())?;
        let after = DFSchema::try_from(with_duration(after_decoding(&no_rows)?)?.schema())?;
        let condition = SESSION.create_logical_expr_from_sql_expr(parse_condition(sql)?, &after)?;
        if let Expr::Alias(alias) = &condition {
            return plan_err!("{:?} is left over at the end", alias.name);
        }
        let varies = |expr: &Expr| match expr {
            Expr::ScalarFunction(call) => {
                Ok(call.func.signature().volatility != Volatility::Immutable)
            }
            _ => Ok(false),
        };
        if condition.exists(varies)? {
            return plan_err!(
                "a function such as random() or now() would differ when the job resumes"
            );
        }
        let misfits = condition
            .column_refs()
            .iter()
            .map(|it| misfit_opening(&it.name).to_lowercase())
            .collect();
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
        Ok(Self {
            early: plan(early, &before)?,
            late: plan(late, &after)?,
            misfits,
            outputs,
            stack,
        })
    }

    /// Whether any of the condition must wait for decoding.
    pub(crate) fn needs_audio(&self) -> bool {
        self.late.is_some()
    }

    /// Which rows are worth decoding. `None` is all.
    pub(crate) fn keeps_before_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        let test = |condition| {
            self.keeps(condition, &with_lower_case(before_decoding(rows, &self.outputs)?)?, rows)
        };
        self.stack.run(|| self.early.as_ref().map(test).transpose())
    }

    /// Which decoded rows are written. `None` is all.
    pub(crate) fn keeps_after_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        let test = |condition| self.keeps(condition, &with_duration(after_decoding(rows)?)?, rows);
        self.stack.run(|| self.late.as_ref().map(test).transpose())
    }

    /// A row that failed, or whose value the condition can't see, is kept without being tested.
    fn keeps(
        &self,
        condition: &Arc<dyn PhysicalExpr>,
        shown: &RecordBatch,
        rows: &RecordBatch,
    ) -> Result<BooleanArray> {
        let is_misfit = |warning: &str| {
            warning
                .to_lowercase()
                .split("; ")
                .any(|part| self.misfits.iter().any(|it| part.starts_with(it)))
        };
        let (errors, warnings) =
            (rows[column::ERROR].as_string::<i64>(), rows[WARNING].as_string::<i64>());
        let exempt: BooleanArray = errors
            .iter()
            .zip(warnings)
            .map(|(error, warning)| Some(error.is_some() || warning.is_some_and(is_misfit)))
            .collect();
        let sound = BooleanArray::from(!exempt.values());
        let passes =
            condition.evaluate_selection(shown, &sound).and_then(|it| it.into_array(sound.len()));
        let passes = passes.map_err(|error| {
            let fails = |&row: &usize| {
                sound.value(row) && condition.evaluate(&shown.slice(row, 1)).is_err()
            };
            let place =
                (0..sound.len()).find(fails).map_or(String::new(), |row| name_row(rows, row));
            exec_datafusion_err!("--where: {place}{}", error.find_root().message())
        })?;
        Ok(or_kleene(passes.as_boolean(), &exempt)?
            .iter()
            .map(|keeps| Some(keeps == Some(true)))
            .collect())
    }
}

fn name_row(rows: &RecordBatch, row: usize) -> String {
    let (ids, lines) =
        (rows[column::ID].as_string::<i64>(), rows[column::LINE].as_primitive::<UInt64Type>());
    let line = lines.is_valid(row).then(|| format!(" on line {}", lines.value(row)));
    format!("row {:?}{}: ", ids.value(row), line.unwrap_or_default())
}

/// SQL reads a name that is not in quotes as lower case.
fn with_lower_case(mut columns: Named) -> Result<RecordBatch> {
    let has_capitals = |name: &str| name.bytes().any(|byte| byte.is_ascii_uppercase());
    let twins = columns.iter().filter(|(name, _)| has_capitals(name));
    let twins: Named =
        twins.map(|(name, array)| (name.to_ascii_lowercase(), Arc::clone(array))).collect();
    columns.extend(twins);
    batch(columns)
}

fn with_duration(columns: Named) -> Result<RecordBatch> {
    let rows = with_lower_case(columns)?;
    if rows.column_by_name(DURATION).is_some() {
        return Ok(rows);
    }
    let float = |name| cast(&rows[name], &DataType::Float64);
    let duration = div(&float(NUM_SAMPLES)?, &float(SAMPLE_RATE)?)?;
    batch(named(&rows).into_iter().chain([(DURATION.into(), duration)]).collect())
}
