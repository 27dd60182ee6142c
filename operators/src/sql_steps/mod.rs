//! The steps that are SQL: `where`, `set` and `select`. Each works on one row at a time, and sees
//! its columns as a job's table names them.

mod condition;
mod early;
mod expression;
mod filter;
mod outcome;
mod select;
mod set;
mod stated;
mod syntax;
mod view;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, future};
use pipeline_flow::StepSpec;
use pipeline_stage::secrets::hide_urls;
use serde::{Deserialize, Serialize};

use self::condition::Condition;
pub(crate) use self::early::EarlyFilter;
pub(crate) use self::filter::Filter;
use self::select::Selection;
use self::set::Assignments;
pub(crate) use self::syntax::plain;
use crate::chain::Sql;
use crate::columns::BatchStream;
use crate::error::Error;
use crate::row_columns::outputs_of;
use crate::step::{AnyStep, Rows, Step, StepContext};

/// Checks all that can be known of a SQL step without its columns. Its errors will start with `label`.
pub(crate) fn build(spec: &StepSpec, label: String) -> Result<Sql, Error> {
    let reads =
        names_read(spec).map_err(|error| Error::Settings(format!("{label}: {}", plain(&error))))?;
    let step = Arc::new(SqlStep { label: label.clone(), spec: spec.clone() });
    Ok(Sql { spec: spec.clone(), label, step, reads })
}

/// What a SQL step makes of `rows`.
pub(crate) fn apply(sql: &Sql, rows: &RecordBatch) -> Result<RecordBatch> {
    let step = SqlStep { label: sql.label.clone(), spec: sql.spec.clone() };
    step.apply(&step.plan(rows.schema())?, rows)
}

fn names_read(spec: &StepSpec) -> Result<BTreeSet<String>> {
    match spec {
        StepSpec::Where(sql) => syntax::check_condition(sql),
        StepSpec::Set(columns) => set::check(columns),
        StepSpec::Select(names) => select::check(names),
        _ => plan_err!("it is no SQL step"),
    }
}

/// Adds to a step's `error` that one of the `later` steps makes a column which it lacks, if one does.
pub(crate) fn note_later_maker<'a>(
    error: DataFusionError,
    input: SchemaRef,
    later: impl Iterator<Item = &'a AnyStep>,
) -> DataFusionError {
    let add = |schema: SchemaRef, step: &AnyStep| {
        step.output_schema(Arc::clone(&schema)).unwrap_or(schema)
    };
    // The last of them may have left the column out again.
    let mut schemas = later.scan(input, |schema, step| {
        *schema = add(Arc::clone(schema), step);
        Some(RecordBatch::new_empty(Arc::clone(schema)))
    });
    let message = error.message().into_owned();
    let is_missed = |(name, _): &(String, _)| message.contains(&view::no_column(name));
    match schemas.any(|no_rows| outputs_of(&no_rows).iter().any(is_missed)) {
        true => {
            plan_datafusion_err!("{message}. A later step makes it, so put this one after that")
        }
        false => error,
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SqlStep {
    label: String,
    spec: StepSpec,
}

/// A step's work, fitted to its input's columns.
enum Plan {
    Where(Condition),
    Set(Assignments),
    Select(Selection),
}

impl SqlStep {
    fn plan(&self, input: SchemaRef) -> Result<Plan> {
        let plan = || {
            let no_rows = view::readied(&RecordBatch::new_empty(input))?;
            match &self.spec {
                StepSpec::Where(sql) => {
                    Condition::of_sql(sql, &view::as_decoded(&no_rows)?).map(Plan::Where)
                }
                StepSpec::Set(columns) => Assignments::plan(columns, &no_rows).map(Plan::Set),
                StepSpec::Select(names) => Selection::plan(names, &no_rows).map(Plan::Select),
                _ => plan_err!("it is no SQL step"),
            }
        };
        plan().map_err(|error| plan_datafusion_err!("{}: {}", self.label, plain(&error)))
    }

    fn apply(&self, plan: &Plan, rows: &RecordBatch) -> Result<RecordBatch> {
        let rows = view::readied(rows)?;
        match plan {
            Plan::Where(condition) => {
                let verdicts = condition.test(&view::as_decoded(&rows)?, &rows, usize::MAX)?;
                let rows = outcome::fail_rows(&rows, &self.label, &verdicts.faults)?;
                outcome::keep_rows(&rows, &verdicts.keeps)
            }
            Plan::Set(assignments) => assignments.apply(&rows, &self.label),
            Plan::Select(selection) => selection.apply(&rows),
        }
    }
}

impl Step for SqlStep {
    const NAME: &'static str = "SqlExec";

    fn rows(&self) -> Rows {
        if matches!(self.spec, StepSpec::Where(_)) { Rows::Fewer } else { Rows::Same }
    }

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let plan = self.plan(Arc::clone(&input))?;
        Ok(self.apply(&plan, &RecordBatch::new_empty(input))?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        _: StepContext,
    ) -> Result<BatchStream> {
        let plan = self.plan(input.schema())?;
        let results = input.map(move |rows| self.apply(&plan, &rows?));
        Ok(results.try_filter(|rows| future::ready(rows.num_rows() > 0)).boxed())
    }
}

impl fmt::Display for SqlStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.spec.sql().unwrap_or_default();
        f.write_str(&hide_urls(&Vec::from_iter(text.split_whitespace()).join(" ")))
    }
}
