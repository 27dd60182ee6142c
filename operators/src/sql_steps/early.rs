//! Drops an input's rows before any step has worked on them, wherever a `where` step would drop them
//! by the input's own columns. The steps still test the rest in full.

use arrow::array::{BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use arrow::datatypes::SchemaRef;
use datafusion::common::exec_err;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::output::Counts;
use pipeline_flow::StepSpec;

use super::filter::Filter;
use super::stated::CHECKED_ROWS;
use super::view::{DURATION, readied};
use crate::chain::{Chain, step_number};
use crate::step::{Rows, StepLog};

/// The input's columns that change when a step splits a row.
const OF_EACH_PART: [&str; 4] = [column::ID, column::TEXT, column::OFFSET, DURATION];

#[derive(Default)]
pub(crate) struct EarlyFilter(Vec<Hoisted>);

struct Hoisted {
    /// Its place among the steps that are counted.
    step: usize,
    label: String,
    filter: Filter,
    /// Whether no earlier step drops rows, so that its own step sees all that it does.
    sees_all_rows: bool,
}

impl EarlyFilter {
    /// `at_steps` has the columns that each of the chain's SQL steps gets.
    pub(crate) fn plan(chain: &Chain, input: SchemaRef, at_steps: Vec<SchemaRef>) -> Result<Self> {
        let input = readied(&RecordBatch::new_empty(input))?;
        let mut at_steps = at_steps.into_iter().map(RecordBatch::new_empty);
        let mut hoisted = Vec::new();
        let mut changed: Vec<String> = Vec::new();
        for (index, stage) in chain.stages.iter().enumerate().skip(chain.done) {
            if stage.rows() == Rows::Many {
                changed.extend(OF_EACH_PART.map(String::from));
            }
            // What the input states is not the length of the audio that a model makes.
            changed.extend(stage.makes_audio().then(|| DURATION.into()));
            // A function's outputs take the place of the input's columns.
            let function = stage.model().filter(|infer| infer.spec.is_function());
            let outputs = function.into_iter().flat_map(|infer| &infer.info.outputs);
            changed.extend(outputs.map(|(name, _)| name.clone()));
            let Some(sql) = stage.sql() else { continue };
            match (&sql.spec, at_steps.next()) {
                (StepSpec::Where(condition), Some(at_step)) => hoisted.push(Hoisted {
                    step: step_number(&chain.stages, index),
                    label: sql.label.clone(),
                    filter: Filter::ahead_of_step(
                        condition,
                        &input,
                        &readied(&at_step)?,
                        &changed,
                    )?,
                    sees_all_rows: chain.stages[..index]
                        .iter()
                        .all(|step| step.rows() == Rows::Same),
                }),
                (StepSpec::Set(columns), _) => {
                    changed.extend(columns.iter().map(|(name, _)| name.clone()));
                }
                // After a `select`, a name may mean another column than it did.
                _ => break,
            }
        }
        hoisted.retain(|step| step.filter.has_early_parts());
        Ok(Self(hoisted))
    }

    /// Whether it drops nothing.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Which rows are worth working on. `None` is all.
    pub(crate) fn keeps_before_decoding(&self, rows: &RecordBatch) -> Result<Option<BooleanArray>> {
        if self.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.dropping_steps(rows)?.iter().map(|step| Some(step.is_none())).collect()))
    }

    /// The rows of a piece that are worth working on, and a log that counts each of the others as
    /// taken and dropped by its step.
    pub(crate) fn apply(&self, rows: RecordBatch) -> Result<(RecordBatch, StepLog)> {
        let mut log = StepLog::default();
        if self.is_empty() {
            return Ok((rows, log));
        }
        let droppers = self.dropping_steps(&rows)?;
        for (position, step) in droppers.iter().enumerate() {
            if let Some(step) = *step {
                log.count(step, position, Counts { took: 1, dropped: 1, ..Counts::default() });
            }
        }
        let keeps = BooleanArray::from_iter(droppers.iter().map(|step| Some(step.is_none())));
        Ok((filter_record_batch(&rows, &keeps)?, log))
    }

    /// For each row, the number of the step that would drop it, if that is certain already.
    fn dropping_steps(&self, rows: &RecordBatch) -> Result<Vec<Option<usize>>> {
        let mut droppers = vec![None; rows.num_rows()];
        for Hoisted { step, filter, .. } in &self.0 {
            let left = (0..rows.num_rows() as u32).filter(|&row| droppers[row as usize].is_none());
            let left = UInt32Array::from_iter_values(left);
            let tested = match left.len() == rows.num_rows() {
                true => readied(rows)?,
                false => readied(&take_record_batch(rows, &left)?)?,
            };
            let keeps = filter.keeps_after_checking(&tested, CHECKED_ROWS)?;
            let verdicts = keeps.iter().flat_map(|keeps| keeps.values()).zip(left.values());
            for (_, &row) in verdicts.filter(|(is_kept, _)| !is_kept) {
                droppers[row as usize] = Some(*step);
            }
        }
        Ok(droppers)
    }

    /// Refuses a condition that fails on every one of an input's first `rows`, as a slip in it would.
    pub(crate) fn try_on(&self, rows: &RecordBatch) -> Result<()> {
        for Hoisted { label, filter, .. } in self.0.iter().filter(|step| step.sees_all_rows) {
            if let Some(fault) = filter.fault_of_all(&readied(rows)?)? {
                return exec_err!("{label}: it fails on all of the first rows, such as {fault}");
            }
        }
        Ok(())
    }

    /// The filter that chooses rows by their stated durations, if any does. A job that an earlier
    /// release began has only one.
    pub(crate) fn of_stated_durations(&self) -> Option<&Filter> {
        self.0.iter().map(|step| &step.filter).find(|filter| filter.reads_stated_duration())
    }
}
