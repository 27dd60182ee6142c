//! A condition cut at its `AND`s, so that the parts which need no audio are tested before decoding.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::{Column, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::split_conjunction_owned;
use pipeline_datasets::column;

use super::condition::Condition;
use super::expression::{Expression, Fault, resolve};
use super::view::{as_decoded, is_duration, undecoded};
use crate::nesting::{Stack, conjunction};
use crate::shard::table::output_names;

/// What becomes of a row on which the condition fails.
#[derive(Clone, Copy, Default, PartialEq)]
enum OnFault {
    /// It is the error of the whole test.
    #[default]
    Stop,
    /// It is kept, for the condition's step to fail.
    Keep,
}

#[derive(Default)]
pub(crate) struct Filter {
    /// The parts that the input's columns settle.
    pub(super) early: Option<Condition>,
    /// The parts that a stated duration settles if it is right. They are among the late ones too.
    pub(super) stated: Option<Condition>,
    late: Option<Condition>,
    /// The columns that earlier steps add.
    pub(super) outputs: Vec<String>,
    on_fault: OnFault,
}

impl Filter {
    /// For a loader, which has no steps. `no_rows` has the columns of its decoded rows.
    pub(crate) fn plan(sql: Option<&str>, no_rows: &RecordBatch) -> Result<Self> {
        sql.map_or(Ok(Self::default()), |sql| Self::cut(sql, no_rows, no_rows, &[]))
    }

    /// For a step that gets rows like `at_step`, which were like `input` at first. The steps between
    /// have `changed` the columns of these names.
    pub(super) fn ahead_of_step(
        sql: &str,
        input: &RecordBatch,
        at_step: &RecordBatch,
        changed: &[String],
    ) -> Result<Self> {
        Ok(Self { on_fault: OnFault::Keep, ..Self::cut(sql, input, at_step, changed)? })
    }

    fn cut(
        sql: &str,
        input: &RecordBatch,
        at_step: &RecordBatch,
        changed: &[String],
    ) -> Result<Self> {
        let outputs = output_names(at_step);
        let before = undecoded(input, &outputs, None)?;
        let after = as_decoded(at_step)?;
        let is_settled = |column: &&Column| {
            // A changed column gets this prefix if a later output takes its name.
            let bare = column.name.trim_start_matches("input_");
            let is_it =
                |name: &String| name.trim_start_matches("input_").eq_ignore_ascii_case(bare);
            before.column_by_name(&column.name).is_some() && !changed.iter().any(is_it)
        };
        let needs_no_audio = |part: &Expr| part.column_refs().iter().all(is_settled);
        let reads_duration =
            |part: &Expr| part.column_refs().iter().any(|column| is_duration(&column.name));
        let stack = Stack::for_sql(sql)?;
        stack.run(|| {
            let whole = resolve(sql, &after)?;
            let names =
                Vec::from_iter(whole.column_refs().iter().map(|column| column.name.clone()));
            let (known, mut late): (Vec<_>, Vec<_>) =
                split_conjunction_owned(whole).into_iter().partition(needs_no_audio);
            let (stated, early): (Vec<_>, Vec<_>) = known.into_iter().partition(reads_duration);
            late.splice(0..0, stated.iter().cloned());
            let plan = |parts: Vec<Expr>, shown: &RecordBatch| {
                let plan = |all| Condition::new(Expression::plan(all, shown, stack)?, &names);
                conjunction(parts).map(plan).transpose()
            };
            Ok(Self {
                early: plan(early, &before)?,
                stated: plan(stated, &before)?,
                late: plan(late, &after)?,
                outputs,
                on_fault: OnFault::Stop,
            })
        })
    }

    /// Whether any of the condition must wait for decoding.
    pub(crate) fn needs_audio(&self) -> bool {
        self.late.is_some()
    }

    /// Whether any of it can be tested before decoding.
    pub(super) fn has_early_parts(&self) -> bool {
        self.early.is_some() || self.stated.is_some()
    }

    /// Whether the input states durations, and they choose rows before decoding.
    pub(crate) fn reads_stated_duration(&self) -> bool {
        self.stated.is_some()
    }

    /// Which decoded rows meet the parts that had to wait. `None` is all.
    pub(crate) fn keeps_after_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        self.late.as_ref().map(|late| self.keeps(late, &as_decoded(rows)?, rows)).transpose()
    }

    /// The first fault, if the early parts fail on all of `rows` but those that had failed already.
    pub(super) fn fault_of_all(&self, rows: &RecordBatch) -> Result<Option<String>> {
        let shown = undecoded(rows, &self.outputs, None)?;
        let Some(condition) = self.early.as_ref().or(self.stated.as_ref()) else { return Ok(None) };
        let faults = condition.test(&shown, rows, usize::MAX)?.faults;
        let are_all = faults.len() == rows[column::ERROR].null_count();
        Ok(faults.first().filter(|_| are_all).map(|fault| describe(rows, fault)))
    }

    pub(super) fn keeps(
        &self,
        condition: &Condition,
        shown: &RecordBatch,
        rows: &RecordBatch,
    ) -> Result<BooleanArray> {
        let stops = self.on_fault == OnFault::Stop;
        let verdicts = condition.test(shown, rows, if stops { 1 } else { usize::MAX })?;
        match verdicts.faults.first() {
            Some(fault) if stops => exec_err!("where: {}", describe(rows, fault)),
            _ => Ok(verdicts.keeps),
        }
    }
}

fn describe(rows: &RecordBatch, (row, cause): &Fault) -> String {
    let ids = rows[column::ID].as_string::<i64>();
    let lines = rows[column::LINE].as_primitive::<UInt64Type>();
    let line = lines.is_valid(*row).then(|| format!(" on line {}", lines.value(*row)));
    format!("row {:?}{}: {cause}", ids.value(*row), line.unwrap_or_default())
}
