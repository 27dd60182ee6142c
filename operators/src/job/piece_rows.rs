//! One piece of the input, with all that the client works out about its rows before any step does.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::UInt32Type;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::input::{Piece, RowKey, row_keys};
use pipeline_datasets::output::{Fate, Lineage};
use pipeline_datasets::storage::Stamp;

use super::prepare::Prepared;
use crate::columns::with_column;
use crate::error::{Error, Result};
use crate::row_columns::{POSITION, with_positions};
use crate::step::StepLog;
use crate::steps::seen_files::SOURCE_STAMP;

pub(super) struct PieceRows {
    /// All of them, with a job's columns.
    pub(super) rows: RecordBatch,
    pub(super) keys: Vec<RowKey>,
    /// For each row, whether the early filter lets it through.
    pub(super) are_wanted: Vec<bool>,
    /// The others, by the steps that would have dropped them.
    pub(super) dropped_early: StepLog,
}

impl PieceRows {
    /// That of their shard before any row is written.
    pub(super) fn lineage(&self) -> Lineage {
        let fate = |&is_wanted: &bool| if is_wanted { Fate::Dropped } else { Fate::Skipped };
        Lineage::new(&self.keys, self.are_wanted.iter().map(fate))
    }
}

impl Prepared {
    pub(super) fn rows_of(&self, piece: &Piece) -> Result<PieceRows> {
        let work_out = || -> PlanResult<_> {
            let rows = self.parents.prepare(piece.rows())?;
            let keys = row_keys(&rows);
            let rows = with_job_columns(&rows)?;
            let (wanted, dropped_early) = self.filter.apply(rows.clone())?;
            let mut are_wanted = vec![false; rows.num_rows()];
            for &position in wanted[POSITION].as_primitive::<UInt32Type>().values() {
                are_wanted[position as usize] = true;
            }
            Ok(PieceRows { rows, keys, are_wanted, dropped_early })
        };
        work_out().map_err(Error::from_engine)
    }

    /// The columns that a shard's plan starts with.
    pub(super) fn no_rows(&self) -> Result<RecordBatch> {
        let rows = self.parents.prepare(RecordBatch::new_empty(self.input.schema()));
        rows.and_then(|rows| with_job_columns(&rows)).map_err(Error::from_engine)
    }
}

/// Adds each row's position, and a place for the version of its files.
fn with_job_columns(rows: &RecordBatch) -> PlanResult<RecordBatch> {
    let stamps = UInt32Array::from_value(Stamp::NONE.0, rows.num_rows());
    with_column(&with_positions(rows)?, SOURCE_STAMP, Arc::new(stamps))
}
