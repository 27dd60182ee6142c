//! Rows' real lengths, and when the `duration` that an input states may stand for them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch};
use arrow::compute::cast;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{DataType, Float64Type, UInt64Type};
use datafusion::error::Result;
use pipeline_audio::Info;
use pipeline_datasets::input::Prober;
use pipeline_datasets::input::column::STORED;

use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};

/// A stated duration this near to the real one was only rounded, so a condition sees it as stated.
pub(crate) const ROUNDING_S: f64 = 0.01;
/// A stated duration this near to the real one is good enough to plan by. Decoders disagree by
/// less than this about the padding of lossy formats.
pub(crate) const PLANNING_SLACK_S: f64 = 0.15;

/// Each row's length in seconds, or `None` if its file can't be read. An outage is an error.
pub(crate) fn measure(prober: &Prober, rows: &RecordBatch) -> Result<Vec<Option<f64>>, String> {
    if let Some(stored) = rows.column_by_name(STORED) {
        let field = |name: &str| stored.as_struct()[name].as_primitive::<UInt64Type>().iter();
        let seconds = |(samples, rate): (Option<u64>, Option<u64>)| {
            Some(samples? as f64 / rate.filter(|&rate| rate > 0)? as f64)
        };
        return Ok(field(NUM_SAMPLES).zip(field(SAMPLE_RATE)).map(seconds).collect());
    }
    let seconds = |info: Info| info.num_samples as f64 / f64::from(info.sample_rate);
    Ok(prober.probe(rows)?.into_iter().map(|info| info.ok().map(seconds)).collect())
}

/// A column of stated durations as numbers. Text that is no number gives null.
pub(crate) fn as_seconds(stated: &dyn Array) -> Result<Float64Array> {
    Ok(cast(stated, &DataType::Float64)?.as_primitive::<Float64Type>().clone())
}

/// The `stated` durations, with the `real` length in place of each that is wrong or missing.
/// Numbers become floats, and text stays text.
pub(crate) fn corrected(stated: &ArrayRef, real: &Float64Array) -> Result<ArrayRef> {
    let seconds = as_seconds(stated)?;
    let is_wrong = |row: usize| match seconds.is_valid(row) {
        true => {
            let error = (seconds.value(row) - real.value(row)).abs();
            error > ROUNDING_S || error.is_nan()
        }
        // Text that is no number may be a label, such as `short`.
        false => stated.is_null(row),
    };
    let rows = 0..stated.len();
    let replaced: BooleanArray =
        rows.map(|row| Some(real.is_valid(row) && is_wrong(row))).collect();
    let kept = if stated.data_type().is_numeric() { Arc::new(seconds) } else { Arc::clone(stated) };
    Ok(zip(&replaced, &cast(real, kept.data_type())?, &kept)?)
}
