//! What is known of a run from its input's columns alone, before any row is read.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result as PlanResult;

use super::checkpoints::{Point, with_schemas};
use super::planner::{Allowance, Blueprint, Ending, Piece, with_written_stage};
use crate::chain::Chain;
use crate::error::{Error, Result};
use crate::layout::Destination;
use crate::shard::settings::Settings;
use crate::sql_steps::{EarlyFilter, SqlStep, note_later_maker};
use crate::step::Step;

pub(crate) struct Outline {
    /// The columns that the last step gives.
    pub(crate) schema: SchemaRef,
    pub(crate) early_filter: EarlyFilter,
}

impl Outline {
    /// # Errors
    /// If a step doesn't fit the columns that reach it.
    pub(super) fn of(piece: &Piece) -> Result<Self> {
        Self::plan(piece, &piece.chain)
    }

    /// The early filter names its steps by their places in `chain`, which has the piece's SQL steps.
    fn plan(piece: &Piece, chain: &Chain) -> Result<Self> {
        let plan = || -> PlanResult<Self> {
            let Blueprint { rows, steps, .. } = Blueprint::of(piece, &Allowance::default())?;
            let mut schema = rows.schema();
            let mut at_sql_steps = Vec::new();
            for (index, (_, step)) in steps.iter().enumerate() {
                if step.name() == SqlStep::NAME {
                    at_sql_steps.push(Arc::clone(&schema));
                }
                let later = steps[index + 1..].iter().map(|(_, step)| step);
                let output = step.output_schema(Arc::clone(&schema));
                schema = output.map_err(|error| note_later_maker(error, schema, later))?;
            }
            Ok(Self {
                schema,
                early_filter: EarlyFilter::plan(chain, rows.schema(), at_sql_steps)?,
            })
        };
        plan().map_err(|error| Error::Settings(Error::from_engine(error).to_string()))
    }
}

/// That of a job, up to its writer. `no_rows` has the input's columns.
pub(crate) fn shard_outline(
    no_rows: RecordBatch,
    chain: &Chain,
    settings: &Settings,
) -> Result<Outline> {
    let whole = Arc::new(with_written_stage(chain, settings));
    Outline::plan(&Piece::new(&whole, no_rows, 1, Ending::Rows(Destination::Table)), chain)
}

/// Each point of a job's plan, with the columns that rows have there.
pub(crate) fn shard_points(
    no_rows: RecordBatch,
    chain: &Chain,
    settings: &Settings,
) -> PlanResult<Vec<(Point, SchemaRef)>> {
    let whole = Arc::new(with_written_stage(chain, settings));
    let piece = Piece::new(&whole, no_rows, 1, Ending::Rows(Destination::Table));
    let Blueprint { rows, steps, .. } = Blueprint::of(&piece, &Allowance::default())?;
    with_schemas(&steps, rows.schema())
}
