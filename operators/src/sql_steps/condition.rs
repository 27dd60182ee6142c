//! A condition's verdict on each row.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_datasets::input::misfit_opening;

use super::expression::{Expression, Fault};

pub(super) struct Condition {
    expression: Expression,
    /// How a warning starts if a column that the condition reads has lost its value.
    misfits: Vec<String>,
}

pub(super) struct Verdicts {
    /// It is also true for the rows that could not be tested.
    pub(super) keeps: BooleanArray,
    pub(super) faults: Vec<Fault>,
}

impl Condition {
    pub(super) fn of_sql(sql: &str, shown: &RecordBatch) -> Result<Self> {
        let expression = Expression::of_sql(sql, shown)?;
        let columns = expression.columns.clone();
        Self::new(expression, &columns)
    }

    /// `columns` are those of the whole condition, of which `expression` may be a part.
    pub(super) fn new(expression: Expression, columns: &[String]) -> Result<Self> {
        if expression.data_type != DataType::Boolean {
            return plan_err!("it gives {}, not true or false", expression.data_type);
        }
        let misfits = columns.iter().map(|name| misfit_opening(name).to_lowercase()).collect();
        Ok(Self { expression, misfits })
    }

    /// Tests `rows`, whose columns are `shown`. One that has failed, or whose value the condition
    /// can't see, is kept without being tested.
    pub(super) fn test(
        &self,
        shown: &RecordBatch,
        rows: &RecordBatch,
        most_faults: usize,
    ) -> Result<Verdicts> {
        let errors = rows[column::ERROR].as_string::<i64>();
        let warnings = rows[WARNING].as_string::<i64>();
        let is_tested = |(error, warning): (Option<&str>, Option<&str>)| {
            Some(error.is_none() && !warning.is_some_and(|warning| self.is_misfit(warning)))
        };
        let tested = BooleanArray::from_iter(errors.iter().zip(warnings).map(is_tested));
        let (passes, faults) = self.expression.evaluate(shown, &tested, most_faults)?;
        let passes = passes.as_boolean();
        let is_kept = |row: usize| !tested.value(row) || passes.is_valid(row) && passes.value(row);
        let mut keeps = Vec::from_iter((0..tested.len()).map(is_kept));
        faults.iter().for_each(|&(row, _)| keeps[row] = true);
        Ok(Verdicts { keeps: keeps.into(), faults })
    }

    /// Its plain values, with null where it has none.
    pub(super) fn values(&self, shown: &RecordBatch) -> Result<BooleanArray> {
        let all = BooleanArray::from(vec![true; shown.num_rows()]);
        Ok(self.expression.evaluate(shown, &all, usize::MAX)?.0.as_boolean().clone())
    }

    fn is_misfit(&self, warning: &str) -> bool {
        let is_ours = |part: &str| self.misfits.iter().any(|misfit| part.starts_with(misfit));
        warning.to_lowercase().split("; ").any(is_ours)
    }
}
