//! Gives an input's rows the columns of parts, before a step splits them.
//!
//! Only the client knows which of the input's columns names its audio, so this is done there. The
//! step then changes nothing but values.

use std::sync::Arc;

use arrow::array::{AsArray, Float64Array, RecordBatch};
use arrow::datatypes::Float64Type;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::Columns;
use pipeline_datasets::column::{DURATION, ID, OFFSET};
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::input::{Input, PartColumns};

use crate::chain::Chain;
use crate::columns::with_column;
use crate::error::Result;

/// So many of an input's first rows tell whose audio it is.
const JUDGED_ROWS: usize = 64;

/// What the rows are that a flow's steps split.
pub(crate) enum Parents {
    /// No step splits any.
    None,
    /// `--segment` has given them the columns already.
    Segments,
    Prompts,
    Recordings(PartColumns),
}

impl Parents {
    pub(crate) fn of(input: &Input, columns: &Columns, chain: &Chain) -> Result<Self> {
        Ok(match input.description() {
            // Rows that have been through some steps were prepared before the first.
            _ if !chain.splits_rows() || chain.done > 0 => Self::None,
            _ if columns.are_prompts => Self::Prompts,
            description if description.segment.is_some() => Self::Segments,
            description => {
                let first = input.pieces(JUDGED_ROWS).next().transpose()?;
                let first =
                    first.map_or(RecordBatch::new_empty(input.schema()), |piece| piece.rows());
                Self::Recordings(PartColumns::new(description, &first))
            }
        })
    }

    pub(crate) fn prepare(&self, rows: RecordBatch) -> PlanResult<RecordBatch> {
        let own = match self {
            Self::None => return Ok(rows),
            Self::Segments => rows[INPUT_COLUMNS].as_struct().clone(),
            Self::Prompts => PartColumns::of_prompts(&rows),
            Self::Recordings(columns) => {
                let offsets = rows[OFFSET].as_primitive::<Float64Type>().iter();
                let offsets =
                    Float64Array::from_iter_values(offsets.map(Option::unwrap_or_default));
                columns.of_audio(&rows, Arc::new(offsets), Arc::clone(&rows[DURATION]))
            }
        };
        let rows = with_column(&rows, INPUT_COLUMNS, Arc::new(own))?;
        with_column(&rows, PartColumns::SOURCE_ID, Arc::clone(&rows[ID]))
    }
}
