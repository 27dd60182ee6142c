//! What must hold before `--overwrite` deletes an earlier job's files.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use futures::TryStreamExt;
use pipeline_datasets::column;
use pipeline_datasets::output::Ownership;

use super::prepare::{Prepared, all_files, refuse_own};
use crate::chain::Stage;
use crate::engine::{Assignment, Ending, Piece};
use crate::error::{Error, Result};
use crate::layout::Destination;
use crate::threads::blocking;
use pipeline_runtime::scheduler::Demand;

const PIECE_ROWS: usize = 8192;
const SAMPLING_TIME: Duration = Duration::from_secs(5);
const SAMPLED_ROWS_TRIED: usize = 64;

/// Fails unless the job reads nothing that would be deleted, and can read at least one row.
pub(super) async fn check(prepared: &Arc<Prepared>) -> Result<()> {
    let scanned = Arc::clone(prepared);
    let Some(first) = blocking(move || scan(&scanned)).await? else { return Ok(()) };
    let Some(mut cause) = first_failure(prepared, first).await? else { return Ok(()) };
    let sampled = Arc::clone(prepared);
    if let Ok(rows) = blocking(move || likeliest_rows(&sampled)).await {
        match first_failure(prepared, rows).await? {
            Some(_) => cause.push_str(", and the other rows that were tried fail too"),
            None => return Ok(()),
        }
    }
    Err(Error::Storage(format!(
        "--overwrite deleted nothing, because the new job can't read its input: {cause}"
    )))
}

/// Reads the whole input. Returns its first row, or `None` if there is nothing to delete.
fn scan(prepared: &Prepared) -> Result<Option<RecordBatch>> {
    let Prepared { folder, input, storage, .. } = prepared;
    if folder.own_files()?.is_empty() {
        return Ok(None);
    }
    let owned = Ownership::of(folder);
    refuse_own(&owned, input.listed_files(storage))?;
    let mut first = RecordBatch::new_empty(input.schema());
    for piece in prepared.pieces(PIECE_ROWS) {
        let rows = piece?.rows();
        refuse_own(&owned, all_files(&rows))?;
        if first.num_rows() == 0 {
            first = rows.slice(0, rows.num_rows().min(1));
        }
    }
    Ok(Some(first))
}

/// Rows from all over the input. Those whose headers this process can read come first.
fn likeliest_rows(prepared: &Prepared) -> Result<RecordBatch> {
    let are_prompts = prepared.source.columns.are_prompts;
    let (sample, census) = prepared.input.sample(are_prompts, SAMPLING_TIME, |_| Ok(None))?;
    let mut order = Vec::from_iter(0..sample.len() as u32);
    order.sort_by_key(|&row| census.lengths[row as usize] == 0.0);
    order.truncate(SAMPLED_ROWS_TRIED);
    take_record_batch(sample.rows(), &UInt32Array::from(order))
        .map_err(|error| Error::from_engine(error.into()))
}

/// Decodes `rows` where the job will, until one succeeds. If none does, returns the first's error.
async fn first_failure(prepared: &Prepared, rows: RecordBatch) -> Result<Option<String>> {
    let Prepared { engine, chain, settings, .. } = prepared;
    let decodes_for_sink = chain.has_only_filters() && !settings.is_table_only;
    let own = decodes_for_sink.then(|| Stage::decoding(settings.features.clone(), 0));
    let reading = Arc::new(chain.with_only(chain.first_reading().or(own)));
    let piece = &Piece::new(&reading, rows, 1, Ending::Rows(Destination::Table));
    let attempt = |assignment: Assignment| async move {
        let mut results = assignment.start(piece)?.stream;
        let mut first = None;
        while let Some(batch) = results.try_next().await? {
            let errors = batch[column::ERROR].as_string::<i64>();
            if errors.null_count() > 0 {
                return Ok(None);
            }
            first = first.or(errors.iter().flatten().next().map(String::from));
        }
        Ok(first.or(Some("it has no rows".into())))
    };
    engine.schedule(engine.task(&reading, piece.rows.num_rows(), Demand::THREADS), attempt).await
}
