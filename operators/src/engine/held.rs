//! Takes rows through a flow's first steps and holds them in memory, for a limit or for a loader.

use std::sync::Arc;

use arrow::array::{RecordBatch, StructArray};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::DataType;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::input::{Input, as_own_columns};
use pipeline_datasets::{Manifest, column};
use pipeline_flow::{Flow, Input as Rows, Sink};

use super::quota::Quota;
use super::run::Run;
use super::{Engine, LoadedSteps};
use crate::chain::Chain;
use crate::columns::{batch, named, set};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::row_columns::{OUTPUT_PREFIX, outputs_of};
use crate::shard::table::{output_names, own_columns};
use crate::shard::tabulate::Tabulate;
use crate::step;

impl Engine {
    /// The same flow, but that only the first `most` rows go on from its first `steps_before` steps.
    /// Several limits are applied in the flow's order, and the result is for this engine alone.
    ///
    /// If none of those steps drops or splits rows, the input is cut. Otherwise the steps as far as
    /// the last that does are run now, and the new flow starts from their rows.
    ///
    /// # Errors
    /// As for [`Engine::run`].
    pub async fn limited(
        &self,
        flow: &Flow,
        steps_before: usize,
        most: u64,
        on_progress: impl Fn(Progress),
    ) -> Result<Flow> {
        let mut limited = flow.clone();
        let source = &mut limited.source;
        // Nothing is loaded unless it must be, since loading tries functions on the input's rows.
        if steps_before > source.steps_done {
            let steps = self.load(flow).await?;
            let before = steps.chain.stages.iter().enumerate().take(steps_before);
            let mut to_do = before.skip(source.steps_done);
            if let Some((last, _)) = to_do.rfind(|(_, stage)| stage.rows() != step::Rows::Same) {
                let (run, input) = self.run_first_steps(flow, &steps, last + 1, Some(most)).await?;
                source.input = Rows::Rows(hold(run, &input, most, on_progress).await?);
                source.steps_done = last + 1;
                source.limit = None;
                return Ok(limited);
            }
        }
        source.limit = Some(source.limit.map_or(most, |earlier| earlier.min(most)));
        Ok(limited)
    }

    /// Runs a flow's steps, and gives their rows as a loader's input, of which there may be none. The
    /// steps' outputs are then the input's own columns, and their names are returned too.
    ///
    /// # Errors
    /// As for [`Engine::run`], and if a model makes audio or frames, which such rows can't hold.
    #[doc(hidden)]
    pub async fn collect(
        &self,
        flow: &Flow,
        on_progress: impl Fn(Progress),
    ) -> Result<(Manifest, Vec<String>)> {
        let steps = self.load(flow).await?;
        if steps.chain.makes_audio() || steps.chain.makes_frames() {
            return Err(Error::Settings(
                "a loader can't hold what a model makes; write the flow to a folder, and load that"
                    .into(),
            ));
        }
        let (run, input) = self.run_first_steps(flow, &steps, flow.steps.len(), None).await?;
        let held = hold(run, &input, u64::MAX, on_progress).await?;
        let rows = with_outputs_as_own(held.rows()).map_err(Error::from_engine)?;
        Ok((held.with_rows(rows), output_names(held.rows())))
    }

    /// The rows that leave the first `count` steps, in order. With `most`, it ends soon after so many.
    pub(super) async fn run_first_steps(
        &self,
        flow: &Flow,
        steps: &LoadedSteps,
        count: usize,
        most: Option<u64>,
    ) -> Result<(Run, Input)> {
        let written = match &flow.sink {
            Sink::Shards(output) => output.features.as_ref(),
            Sink::Table(table) => table.features.as_ref(),
            _ => None,
        };
        let mut chain = Chain::clone(&steps.chain).cropped_like(written);
        chain.stages.truncate(count);
        let quota = match most {
            Some(most) if chain.splits_rows() => Quota::of_split(most),
            Some(most) => Quota::of_filtered(most),
            None => Quota::unlimited(),
        };
        self.tabulate(flow, steps, chain, Tabulate::Held, quota).await
    }
}

/// The first `most` rows of a run over `input`.
async fn hold(
    mut run: Run,
    input: &Input,
    most: u64,
    on_progress: impl Fn(Progress),
) -> Result<Manifest> {
    let mut batches = Vec::new();
    let mut missing = usize::try_from(most).unwrap_or(usize::MAX);
    while missing > 0
        && let Some(rows) = run.next_batch().await?
    {
        let taken = missing.min(rows.num_rows());
        missing -= taken;
        batches.push(rows.slice(0, taken));
        on_progress(run.progress());
    }
    on_progress(run.progress());
    let schema = run.schema().unwrap_or_else(|| input.schema());
    let rows =
        concat_batches(&schema, &batches).map_err(|error| Error::from_engine(error.into()))?;
    Ok(Manifest::of_pieces(rows, input.stored_features().cloned()))
}

fn with_outputs_as_own(rows: &RecordBatch) -> PlanResult<RecordBatch> {
    let outputs = output_names(rows);
    let mut own = own_columns(rows, &Vec::from_iter(outputs.iter().map(String::as_str)))?;
    let mut columns = named(rows);
    columns.retain(|(name, _)| !name.starts_with(OUTPUT_PREFIX));
    for (name, array) in outputs_of(rows) {
        match name.as_str() {
            column::TEXT => set(&mut columns, &name, cast(&array, &DataType::LargeUtf8)?),
            _ => own.push((name, array)),
        }
    }
    let own = match own.is_empty() {
        true => StructArray::new_empty_fields(rows.num_rows(), None),
        false => as_own_columns(&batch(own)?)?,
    };
    set(&mut columns, INPUT_COLUMNS, Arc::new(own));
    batch(columns)
}
