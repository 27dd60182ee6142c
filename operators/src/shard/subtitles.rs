//! Makes sure, before they are stored, that a job's rows can become subtitles.

use std::sync::Arc;

use arrow::array::{AsArray, LargeStringArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::column;
use pipeline_datasets::output::{Origin, TimedColumn};

use super::table::after_decoding;
use crate::chain::{Chain, Stage};
use crate::columns::{batch, with_column};
use crate::error::{Error, Result};
use crate::row_error::{name_failure, with_named_errors};
use crate::step::Rows;

/// Refuses a job whose rows will have no times, or times that are not their own. `written` is the
/// schema that reaches the writer, and `is_segmented` tells of `--segment`.
pub(crate) fn check_times(written: SchemaRef, chain: &Chain, is_segmented: bool) -> Result<()> {
    let table = after_decoding(&RecordBatch::new_empty(written)).and_then(batch);
    let Some(TimedColumn { name, is_from_input }) =
        TimedColumn::find(table.map_err(Error::from_engine)?.schema_ref())
    else {
        return Err(Error::Settings(
            "subtitles are made from a column `words` or `segments`, and the job has neither; \
             give the model --option word_timestamps=true, or give Whisper --timestamps"
                .into(),
        ));
    };
    let makes_it = |stage: &Stage| {
        stage.model().is_some_and(|infer| infer.info.outputs.iter().any(|(made, _)| made == name))
    };
    let is_cut_afterwards = match chain.stages.iter().rposition(makes_it) {
        Some(maker) => chain.stages[maker + 1..].iter().any(|stage| stage.rows() == Rows::Many),
        None => is_from_input && (is_segmented || chain.splits_rows()),
    };
    if is_cut_afterwards {
        return Err(Error::Settings(format!(
            "the rows are cut after `{name}` is made, so each part would have the subtitles of the whole; \
             cut them before the step that transcribes"
        )));
    }
    Ok(())
}

/// Fails each row whose timed text can't be read. It would otherwise keep the job from ever finishing.
pub(super) fn with_bad_times_failed(rows: &RecordBatch) -> PlanResult<RecordBatch> {
    let rows = with_named_errors(rows)?;
    let table = batch(after_decoding(&rows)?)?;
    let Some(timed) = TimedColumn::find(table.schema_ref()) else { return Ok(rows) };
    let origins = Origin::of_rows(&rows);
    let fault = |row: usize| {
        let offset = origins[row].as_ref().and_then(|origin| origin.offset);
        let cause = timed.cues(&table, row, offset.unwrap_or(0.0)).err()?;
        Some(name_failure(&rows, row, cause))
    };
    let errors = rows[column::ERROR].as_string::<i64>().iter().enumerate();
    let errors = errors.map(|(row, error)| error.map(String::from).or_else(|| fault(row)));
    with_column(&rows, column::ERROR, Arc::new(LargeStringArray::from_iter(errors)))
}
