//! `--where`: a condition on one row at a time. What needs no audio is tested before decoding.
//!
//! An input may state each row's `duration`. That chooses the rows to decode, but each of those is
//! then tested on its real length, and a sample of the others is measured.

mod stated;

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch};
use arrow::compute::kernels::numeric::div;
use arrow::compute::or_kleene;
use arrow::datatypes::{DataType, Float64Type, SchemaRef, UInt64Type};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema, exec_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::physical_expr::PhysicalExpr;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_datasets::input::{PartColumns, misfit_opening};
use pipeline_datasets::output::table::{NUM_SAMPLES, SAMPLE_RATE};

use self::stated::CHECKED_ROWS;
use super::lengths::{as_seconds, corrected};
use super::table::{after_decoding, before_decoding, output_names};
use crate::columns::{Named, batch};
use crate::nesting::{Stack, conjunction, parse_condition};
use crate::wer;

/// The decoded audio's length in seconds. An input's column of this name stands for it if it agrees.
const DURATION: &str = "duration";
/// The input's columns that change when a step splits a row.
const OF_EACH_PART: [&str; 5] = [column::ID, column::TEXT, "input_text", column::OFFSET, DURATION];

/// It has functions and no tables, so a condition can reach nothing but its row.
static SESSION: LazyLock<SessionState> = LazyLock::new(|| {
    let mut builder = SessionStateBuilder::new().with_default_features();
    builder.scalar_functions().get_or_insert_default().push(wer::udf().into());
    builder.build()
});

#[derive(Default)]
pub(crate) struct Filter {
    /// The parts that the input's columns settle.
    early: Option<Arc<dyn PhysicalExpr>>,
    /// The parts that a stated duration settles if it is right. They are among the late ones too.
    stated: Option<Arc<dyn PhysicalExpr>>,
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
        let before = DFSchema::try_from(undecoded(&no_rows, &outputs, None)?.schema())?;
        let after = DFSchema::try_from(decoded_rows(&no_rows, &outputs)?.schema())?;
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
            .map(|column| misfit_opening(&column.name).to_lowercase())
            .collect();
        let has_parts = no_rows.column_by_name(PartColumns::SOURCE_ID).is_some();
        let is_settled = |column: &&Column| {
            let is_the_parts_own =
                OF_EACH_PART.iter().any(|name| name.eq_ignore_ascii_case(&column.name));
            before.has_column(column) && !(has_parts && is_the_parts_own)
        };
        let needs_no_audio = |part: &Expr| part.column_refs().iter().all(is_settled);
        let (known, mut late): (Vec<_>, Vec<_>) =
            split_conjunction_owned(condition).into_iter().partition(needs_no_audio);
        let reads_duration =
            |part: &Expr| part.column_refs().iter().any(|column| is_duration(&column.name));
        let (stated, early): (Vec<_>, Vec<_>) = known.into_iter().partition(reads_duration);
        late.splice(0..0, stated.iter().cloned());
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
            stated: plan(stated, &before)?,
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

    /// Whether the input states durations, and they choose rows before decoding.
    pub(crate) fn reads_stated_duration(&self) -> bool {
        self.stated.is_some()
    }

    /// Which rows are worth decoding. `None` is all.
    pub(crate) fn keeps_before_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        self.keeps_after_checking(rows, CHECKED_ROWS)
    }

    /// The same, measuring `sample_size` of the rows that their stated durations drop.
    pub(crate) fn keeps_after_checking(
        &self,
        rows: &RecordBatch,
        sample_size: usize,
    ) -> Result<Option<BooleanArray>> {
        if self.early.is_none() && self.stated.is_none() {
            return Ok(None);
        }
        self.stack.run(|| {
            let (mut keeps, dropped) = self.keeps_as_stated(rows)?;
            for row in self.worth_decoding(rows, &dropped, sample_size)? {
                keeps[row as usize] = true;
            }
            Ok(Some(keeps.into()))
        })
    }

    /// Which decoded rows are written. `None` is all.
    pub(crate) fn keeps_after_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        let test = |condition| self.keeps(condition, &decoded_rows(rows, &self.outputs)?, rows);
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
                .any(|part| self.misfits.iter().any(|misfit| part.starts_with(misfit)))
        };
        let errors = rows[column::ERROR].as_string::<i64>();
        let warnings = rows[WARNING].as_string::<i64>();
        let exempt: BooleanArray = errors
            .iter()
            .zip(warnings)
            .map(|(error, warning)| Some(error.is_some() || warning.is_some_and(is_misfit)))
            .collect();
        let ok_rows = BooleanArray::from(!exempt.values());
        let passes = condition
            .evaluate_selection(shown, &ok_rows)
            .and_then(|passes| passes.into_array(ok_rows.len()));
        let passes = passes.map_err(|error| {
            let fails = |&row: &usize| {
                ok_rows.value(row) && condition.evaluate(&shown.slice(row, 1)).is_err()
            };
            let place =
                (0..ok_rows.len()).find(fails).map_or(String::new(), |row| name_row(rows, row));
            exec_datafusion_err!("--where: {place}{}", error.find_root().message())
        })?;
        Ok(or_kleene(passes.as_boolean(), &exempt)?
            .iter()
            .map(|keeps| Some(keeps == Some(true)))
            .collect())
    }
}

fn name_row(rows: &RecordBatch, row: usize) -> String {
    let ids = rows[column::ID].as_string::<i64>();
    let lines = rows[column::LINE].as_primitive::<UInt64Type>();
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

fn is_duration(name: &str) -> bool {
    name.eq_ignore_ascii_case(DURATION)
}

/// The columns that a condition sees before decoding, with any `real` lengths that are known.
fn undecoded(
    rows: &RecordBatch,
    outputs: &[String],
    real: Option<&Float64Array>,
) -> Result<RecordBatch> {
    with_lengths(before_decoding(rows, outputs)?, real)
}

/// The columns that a condition sees after decoding.
fn decoded_rows(rows: &RecordBatch, outputs: &[String]) -> Result<RecordBatch> {
    let mut columns = after_decoding(rows)?;
    if outputs.iter().any(|name| is_duration(name)) {
        return with_lower_case(columns);
    }
    let real = decoded_seconds(&columns)?;
    if !columns.iter().any(|(name, _)| is_duration(name)) {
        columns.push((DURATION.into(), Arc::new(real.clone())));
    }
    with_lengths(columns, Some(&real))
}

/// Corrects a `duration` column by the `real` lengths.
fn with_lengths(mut columns: Named, real: Option<&Float64Array>) -> Result<RecordBatch> {
    for (_, stated) in columns.iter_mut().filter(|(name, _)| is_duration(name)) {
        let unknown = Float64Array::new_null(stated.len());
        *stated = corrected(stated, real.unwrap_or(&unknown))?;
    }
    with_lower_case(columns)
}

/// The lengths of the rows of a job's table.
fn decoded_seconds(columns: &Named) -> Result<Float64Array> {
    let table = batch(columns.clone())?;
    let samples = as_seconds(&table[NUM_SAMPLES])?;
    let seconds: ArrayRef = div(&samples, &as_seconds(&table[SAMPLE_RATE])?)?;
    Ok(seconds.as_primitive::<Float64Type>().clone())
}
