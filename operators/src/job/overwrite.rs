//! What must hold before `--overwrite` deletes an earlier job's files.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use futures::TryStreamExt;
use pipeline_datasets::column;
use pipeline_datasets::input::files_of;
use pipeline_datasets::output::Ownership;

use super::prepare::Prepared;
use crate::error::{Error, Result};
use crate::fleet::{Fleet, Lane};
use crate::nodes::Node;
use crate::nodes::decode::Decode;
use crate::runtime::threads::{blocking, map_on_threads};

const PIECE_ROWS: usize = 8192;
const PATHS_AT_ONCE: usize = 8;
const SAMPLING_TIME: Duration = Duration::from_secs(5);
const SAMPLED_ROWS_TRIED: usize = 64;

/// Fails unless the job reads nothing that would be deleted, and can read at least one row.
pub(super) async fn check(prepared: &Arc<Prepared>, fleet: &Fleet) -> Result<()> {
    let scanned = Arc::clone(prepared);
    let Some(first) = blocking(move || scan(&scanned)).await? else { return Ok(()) };
    let Some(mut cause) = first_failure(prepared, fleet, first).await? else { return Ok(()) };
    let sampled = Arc::clone(prepared);
    if let Ok(rows) = blocking(move || likeliest_rows(&sampled)).await {
        match first_failure(prepared, fleet, rows).await? {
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
    refuse_own_files(&owned, &input.listed_files(storage))?;
    let mut first = RecordBatch::new_empty(input.schema());
    for piece in prepared.pieces(PIECE_ROWS) {
        let rows = piece?.rows();
        refuse_own_rows(&owned, &rows)?;
        if first.num_rows() == 0 {
            first = rows.slice(0, rows.num_rows().min(1));
        }
    }
    Ok(Some(first))
}

pub(super) fn refuse_own_rows(owned: &Ownership, rows: &RecordBatch) -> Result<()> {
    let files = BTreeSet::from_iter((0..rows.num_rows()).flat_map(|row| files_of(rows, row)));
    refuse_own_files(owned, &Vec::from_iter(files))
}

pub(super) fn refuse_own_files(owned: &Ownership, files: &[String]) -> Result<()> {
    let check = |file: &String| match owned.includes(file) {
        true => Err(Error::Settings(format!(
            "the job would write over its own input, {file}; choose another --output"
        ))),
        false => Ok(()),
    };
    map_on_threads(files, PATHS_AT_ONCE.min(files.len().div_ceil(256)), check).map(drop)
}

/// Rows from all over the input. Those whose headers this process can read come first.
fn likeliest_rows(prepared: &Prepared) -> Result<RecordBatch> {
    let are_prompts = prepared.job.columns.are_prompts;
    let (sample, census) = prepared.input.sample(are_prompts, SAMPLING_TIME, |_| Ok(None))?;
    let mut order = Vec::from_iter(0..sample.len() as u32);
    order.sort_by_key(|&row| census.lengths[row as usize] == 0.0);
    order.truncate(SAMPLED_ROWS_TRIED);
    take_record_batch(sample.rows(), &UInt32Array::from(order))
        .map_err(|error| Error::from_engine(error.into()))
}

/// Decodes `rows` where the job will, until one succeeds. If none does, returns the first's error.
async fn first_failure(
    prepared: &Prepared,
    fleet: &Fleet,
    rows: RecordBatch,
) -> Result<Option<String>> {
    let Prepared { job, chain, settings, .. } = prepared;
    let voice = chain.voice_features();
    let own = job.models.is_empty().then_some(&settings.features);
    let features = chain.file_features().or(own).or(voice);
    let attempt = |lane: Arc<Lane>, _| {
        let rows = &rows;
        async move {
            let decode = |scan| {
                let Some(features) = features else { return Ok(scan) };
                let decode = Decode::for_table(features, Some(lane.prefetch_bytes()));
                Node::<Decode>::plan(Decode { is_voice: voice.is_some(), ..decode }, Some(scan))
            };
            let mut results = lane.placement().run_piece(rows, 1, decode).await?;
            let mut first = None;
            while let Some(batch) = results.try_next().await? {
                let errors = batch[column::ERROR].as_string::<i64>();
                if errors.null_count() > 0 {
                    return Ok(None);
                }
                first = first.or(errors.iter().flatten().next().map(String::from));
            }
            Ok(first.or(Some("it has no rows".into())))
        }
    };
    fleet.run(rows.num_rows(), attempt).await
}
