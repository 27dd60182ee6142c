//! How long each row is, found as cheaply as can be trusted.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Float64Array, RecordBatch, UInt32Array};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::{DataType, Float64Type, UInt64Type};
use pipeline_audio::Info;
use pipeline_datasets::column::DURATION;
use pipeline_datasets::epoch_order;
use pipeline_datasets::input::Prober;
use pipeline_datasets::input::column::{STORED, WRITTEN};
use pipeline_datasets::storage::Storage;

use super::{aside, lost};
use crate::error::{Error, Result};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};

/// Probing can be cancelled between so many rows.
const CHUNK_ROWS: usize = 1024;
/// A manifest's durations are believed if so many of them are right, to within the tolerance.
const CHECKED_ROWS: usize = 32;
const TOLERANCE_S: f64 = 0.15;

/// `None` for a row whose file can't be read. If `is_exact`, the manifest's word is not taken.
pub(super) async fn of_rows(
    rows: &RecordBatch,
    is_exact: bool,
    threads: Option<usize>,
) -> Result<Vec<Option<f64>>> {
    if let Some(stored) = rows.column_by_name(STORED) {
        let field = |name: &str| stored.as_struct()[name].as_primitive::<UInt64Type>().clone();
        let (samples, rates) = (field(NUM_SAMPLES), field(SAMPLE_RATE));
        let of_row = |(samples, rate): (Option<u64>, Option<u64>)| {
            Some(samples? as f64 / rate.filter(|&it| it > 0)? as f64)
        };
        return Ok(samples.iter().zip(&rates).map(of_row).collect());
    }
    let prober = Arc::new(Prober::new(&Storage::default(), true, threads));
    let mut seconds = if is_exact { vec![None; rows.num_rows()] } else { stated(rows) };

    let mut sample = epoch_order(rows.num_rows() as u32, Some(0), 0);
    sample.retain(|&row| seconds[row as usize].is_some());
    sample.truncate(CHECKED_ROWS);
    let probed = probe(&prober, rows, &sample).await?;
    let is_wrong = |(&row, real): (&u32, Option<f64>)| {
        real.zip(seconds[row as usize]).is_some_and(|(a, b)| (a - b).abs() > TOLERANCE_S)
    };
    if sample.iter().zip(probed).any(is_wrong) {
        seconds.fill(None);
    }

    let unknown: Vec<u32> =
        (0..rows.num_rows() as u32).filter(|&row| seconds[row as usize].is_none()).collect();
    for chunk in unknown.chunks(CHUNK_ROWS) {
        for (&row, probed) in chunk.iter().zip(probe(&prober, rows, chunk).await?) {
            seconds[row as usize] = probed;
        }
    }
    Ok(seconds)
}

/// Each row's span, or else what the input's own `duration` column says.
fn stated(rows: &RecordBatch) -> Vec<Option<f64>> {
    let written = rows[WRITTEN].as_struct();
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

async fn probe(
    prober: &Arc<Prober>,
    rows: &RecordBatch,
    chosen: &[u32],
) -> Result<Vec<Option<f64>>> {
    let rows = take_record_batch(rows, &UInt32Array::from(chosen.to_vec())).map_err(lost)?;
    let prober = Arc::clone(prober);
    let infos = aside(move || prober.probe(&rows).map_err(Error::Storage)).await?;
    let seconds = |info: Info| info.num_samples as f64 / f64::from(info.sample_rate);
    Ok(infos.into_iter().map(|info| info.ok().map(seconds)).collect())
}
