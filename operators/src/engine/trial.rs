//! Finds the columns of a function that declares none, by trying it on the first rows that reach it.
//!
//! Only counts of rows decide when a trial ends, so a rerun finds the same types.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use futures::TryStreamExt;
use pipeline_datasets::column::ERROR;
use pipeline_datasets::input::Input;
use pipeline_flow::{Arrivals, Order, Source};
use pipeline_runtime::scheduler::Demand;
use pipeline_stage::Role;

use super::Engine;
use super::pieces::Assignment;
use super::planner::{Ending, Piece};
use crate::chain::{Chain, Stage, Work};
use crate::error::{Error, Result};
use crate::layout::Destination;
use crate::parents::Parents;
use crate::row_columns::OUTPUT_PREFIX;
use crate::source::open_once;
use crate::steps::function::{Doubt, Findings, Function, SEEN};
use crate::steps::infer::Infer;
use crate::threads::blocking;

/// The rows that a function is tried on, unless they leave a type in doubt.
const USUAL_ROWS: usize = 32;
/// After so many rows, a column of zeros is taken for integers. Past so many of the input's rows,
/// fewer than usual will do.
const MANY_ROWS: usize = 1000;
/// After so many rows, a trial stops waiting for a value, or for a row that does not fail.
const MOST_ROWS: usize = 10_000;

fn needs_trial(infer: &Infer) -> bool {
    let gives_columns = infer.spec.is_function() && infer.spec.role() != Some(Role::Filter);
    gives_columns && infer.info.outputs.is_empty()
}

/// One function's trial, as far as it has come.
#[derive(Default)]
struct Trial {
    makes_rows: bool,
    findings: Findings,
    input_rows: usize,
    /// The rows that have reached the function.
    rows: usize,
    failed_rows: usize,
    first_error: Option<String>,
    /// The rows that had failed before it, as those with missing files have.
    lost_rows: usize,
    first_loss: Option<String>,
}

impl Trial {
    fn is_over(&self) -> bool {
        if !self.findings.has_result() {
            return self.failed_rows >= MOST_ROWS || self.all_lost() && self.lost_rows >= MOST_ROWS;
        }
        match self.findings.doubt(self.makes_rows) {
            Doubt::None => self.rows >= USUAL_ROWS || self.input_rows >= MANY_ROWS,
            Doubt::OnlyZeros => self.rows >= MANY_ROWS,
            Doubt::NoValue => self.rows >= MOST_ROWS,
        }
    }

    fn all_lost(&self) -> bool {
        self.rows == 0 && self.lost_rows >= self.input_rows
    }

    /// Says why the trial showed nothing, if its rows' failures are the reason.
    fn check(&self, name: &str) -> Result<()> {
        let cause = match (&self.first_error, &self.first_loss) {
            (Some(error), _) if self.failed_rows == self.rows => format!(
                "{name} failed on all of the {} rows that it was tried on, such as {error}",
                self.rows
            ),
            (_, Some(error)) if self.all_lost() => format!(
                "all of the {} rows that were tried failed before {name} got them, such as {error}",
                self.lost_rows
            ),
            _ => return Ok(()),
        };
        Err(Error::Execution(cause))
    }

    /// `label` is what the function is called in the errors that are its own.
    fn add(&mut self, rows: &RecordBatch, label: &str) -> Result<()> {
        let seen = rows[&format!("{OUTPUT_PREFIX}{SEEN}")].as_string::<i32>();
        for (row, error) in rows[ERROR].as_string::<i64>().iter().enumerate() {
            if seen.is_valid(row) {
                let added = self.findings.add(seen.value(row));
                added.map_err(|error| Error::Execution(format!("{label}: {error}")))?;
                self.rows += 1;
            } else if let Some(error) = error.filter(|error| error.contains(label)) {
                self.first_error.get_or_insert_with(|| error.into());
                self.rows += 1;
                self.failed_rows += 1;
            } else if let Some(error) = error {
                self.first_loss.get_or_insert_with(|| error.into());
                self.lost_rows += 1;
            }
        }
        Ok(())
    }
}

impl Engine {
    /// Gives each of the chain's functions its outputs. The source's columns must be the chain's.
    pub(super) async fn find_outputs(&self, chain: &mut Chain, source: &Source) -> Result<()> {
        if !chain.models().any(needs_trial) {
            return Ok(());
        }
        let source = Source {
            order: Order::default(),
            arrivals: Arrivals::AsNeeded,
            // A table with no rows still has columns.
            limit: source.limit.filter(|&rows| rows > 0),
            ..source.clone()
        };
        let storage = self.resources().storage.clone();
        let whole = chain.clone();
        let open = move || {
            let input = open_once(&storage, &source)?;
            Ok((Parents::of(&input, &source.columns, &whole)?, input))
        };
        let (parents, input) = blocking(open).await?;
        for index in 0..chain.stages.len() {
            let Some(mut infer) =
                chain.stages[index].model().filter(|infer| needs_trial(infer)).cloned()
            else {
                continue;
            };
            let trial = self.try_function(chain, index, &infer, &input, &parents).await?;
            let name = &infer.spec.name;
            trial.check(name)?;
            if trial.rows == 0 {
                let loss = trial.first_loss.map(|error| format!(". One that failed is {error}"));
                self.notices()(format!(
                    "no row reaches {name}, so it has no columns unless outputs= names them{}",
                    loss.unwrap_or_default()
                ));
            }
            infer.info.outputs = trial.findings.outputs(trial.makes_rows);
            chain.stages[index].set_model(infer)?;
        }
        chain.check()
    }

    /// Runs the chain as far as the function at `index`, on more and more of the input.
    async fn try_function(
        &self,
        chain: &Chain,
        index: usize,
        infer: &Infer,
        input: &Input,
        parents: &Parents,
    ) -> Result<Trial> {
        let function = Function::on_trial(infer.clone());
        let label = function.label();
        let mut start = chain.clone();
        start.stages.truncate(index);
        let work = Work::Named(Arc::new(function));
        start.stages.push(Stage { work, ..chain.stages[index].clone() });
        let start = Arc::new(start);

        let mut trial = Trial { makes_rows: infer.info.makes_rows, ..Trial::default() };
        let mut pieces = input.pieces(MANY_ROWS);
        let mut rest = RecordBatch::new_empty(input.schema());
        while !trial.is_over() {
            if rest.num_rows() == 0 {
                let read =
                    move || Ok((pieces.next().transpose()?.map(|piece| piece.rows()), pieces));
                let (Some(rows), others) = blocking(read).await? else { break };
                pieces = others;
                rest = rows;
                continue;
            }
            let count = trial.input_rows.max(USUAL_ROWS).min(rest.num_rows());
            let rows = parents.prepare(rest.slice(0, count)).map_err(Error::from_engine)?;
            rest = rest.slice(count, rest.num_rows() - count);
            let had_few = trial.rows <= USUAL_ROWS;
            for made in self.run_round(&start, rows).await? {
                trial.add(&made, &label)?;
            }
            trial.input_rows += count;
            if had_few && trial.rows > USUAL_ROWS && !trial.is_over() {
                self.notices()(format!(
                    "{}: its first rows leave its columns' types in doubt, so it is tried on more, which are done again afterwards; outputs= spares that",
                    infer.spec.name
                ));
            }
        }
        Ok(trial)
    }

    async fn run_round(&self, chain: &Arc<Chain>, rows: RecordBatch) -> Result<Vec<RecordBatch>> {
        let task = self.task(chain, rows.num_rows(), Demand::THREADS);
        let piece =
            &Piece::new(chain, rows, self.batch_size(chain), Ending::Rows(Destination::Table));
        let attempt = |assignment: Assignment| async move {
            assignment.start(piece)?.stream.try_collect().await
        };
        self.schedule(task, attempt).await
    }
}
