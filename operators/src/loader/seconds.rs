//! How long each row is, found as cheaply as can be trusted.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Float64Array, RecordBatch, UInt32Array};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::{DataType, Float64Type};
use pipeline_datasets::column::{DURATION, PATH};
use pipeline_datasets::epoch_order;
use pipeline_datasets::input::column::{INPUT_COLUMNS, STORED};
use pipeline_datasets::input::{Prober, neighbourhood};
use pipeline_datasets::storage::{Storage, is_s3};

use super::{aside, lost};
use crate::error::{Error, Result};
use crate::shard::lengths::{PLANNING_SLACK_S, measure};

/// Probing can be cancelled between so many rows.
const CHUNK_ROWS: usize = 1024;
/// A manifest's durations are planned by if so many of them are right.
const SAMPLED_ROWS: usize = 32;
/// The headers of so many local files take a fraction of a second, so they are all checked.
const WHOLLY_CHECKED_ROWS: usize = 10_000;

/// How many of these rows' stated durations are checked before the first epoch.
pub(super) fn rows_to_check(rows: &RecordBatch) -> usize {
    let is_cheap = |path: &str| !is_s3(path) && neighbourhood(path).is_none();
    let mut paths = rows[PATH].as_string::<i64>().iter().flatten();
    let are_cheap = rows.num_rows() <= WHOLLY_CHECKED_ROWS && paths.all(is_cheap);
    if are_cheap { WHOLLY_CHECKED_ROWS } else { SAMPLED_ROWS }
}

/// `None` for a row whose file can't be read. If `is_exact`, the manifest's word is not taken.
pub(super) async fn of_rows(
    rows: &RecordBatch,
    is_exact: bool,
    threads: Option<usize>,
) -> Result<Vec<Option<f64>>> {
    let exact = Arc::new(Prober::new(&Storage::default(), true, threads));
    let ignores_stated = is_exact || rows.column_by_name(STORED).is_some();
    let mut seconds = if ignores_stated { vec![None; rows.num_rows()] } else { stated(rows) };

    let mut checked = epoch_order(rows.num_rows() as u32, Some(0), 0);
    checked.retain(|&row| seconds[row as usize].is_some());
    checked.truncate(rows_to_check(rows));
    let (sample, others) = checked.split_at(SAMPLED_ROWS.min(checked.len()));
    if wrongly_stated(&exact, rows, sample, &seconds).await?.is_empty() {
        // Some headers give only an estimate, so a row that seems wrong is measured again.
        let headers = Arc::new(Prober::new(&Storage::default(), false, threads));
        let doubted = wrongly_stated(&headers, rows, others, &seconds).await?;
        for row in wrongly_stated(&exact, rows, &doubted, &seconds).await? {
            seconds[row as usize] = None;
        }
    } else {
        seconds.fill(None);
    }

    let unknown: Vec<u32> =
        (0..rows.num_rows() as u32).filter(|&row| seconds[row as usize].is_none()).collect();
    for (&row, probed) in unknown.iter().zip(probe(&exact, rows, &unknown).await?) {
        seconds[row as usize] = probed;
    }
    Ok(seconds)
}

/// Those of the `chosen` rows whose files are not of their `stated` length.
async fn wrongly_stated(
    prober: &Arc<Prober>,
    rows: &RecordBatch,
    chosen: &[u32],
    stated: &[Option<f64>],
) -> Result<Vec<u32>> {
    let is_wrong = |&(&row, real): &(&u32, Option<f64>)| {
        let lengths = real.zip(stated[row as usize]);
        lengths.is_some_and(|(real, stated)| (real - stated).abs() > PLANNING_SLACK_S)
    };
    let probed = chosen.iter().zip(probe(prober, rows, chosen).await?);
    Ok(probed.filter(is_wrong).map(|(&row, _)| row).collect())
}

/// Each row's span, or else what the input's own `duration` column says.
fn stated(rows: &RecordBatch) -> Vec<Option<f64>> {
    let written = rows[INPUT_COLUMNS].as_struct();
    let own = (written.column_names().iter().zip(written.columns()))
        .find(|(name, array)| name.eq_ignore_ascii_case(DURATION) && array.data_type().is_numeric())
        .and_then(|(_, array)| cast(array, &DataType::Float64).ok())
        .map_or_else(|| Float64Array::new_null(rows.num_rows()), |it| it.as_primitive().clone());
    let spans = rows[DURATION].as_primitive::<Float64Type>().iter();
    spans
        .zip(&own)
        .map(|(span, own)| span.or(own).filter(|it| it.is_finite() && *it > 0.0))
        .collect()
}

pub(super) async fn probe(
    prober: &Arc<Prober>,
    rows: &RecordBatch,
    chosen: &[u32],
) -> Result<Vec<Option<f64>>> {
    let mut seconds = Vec::with_capacity(chosen.len());
    for chunk in chosen.chunks(CHUNK_ROWS) {
        let rows = take_record_batch(rows, &UInt32Array::from(chunk.to_vec())).map_err(lost)?;
        let prober = Arc::clone(prober);
        seconds.extend(aside(move || measure(&prober, &rows).map_err(Error::Storage)).await?);
    }
    Ok(seconds)
}
