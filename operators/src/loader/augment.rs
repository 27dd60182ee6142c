//! Random changes to a row that must be made before its features are computed.

use std::sync::Arc;

use arrow::array::{AsArray, Float64Array, RecordBatch};
use arrow::datatypes::Float64Type;
use pipeline_datasets::column::{DURATION, OFFSET};

use super::random::{Draws, Purpose};
use crate::columns::{batch, named, set};
use crate::error::{Error, Result};
use crate::layout::SPEED;

const SPEEDS: std::ops::RangeInclusive<f64> = 0.5..=2.0;

/// The augmentations. The default is none.
#[derive(Debug, Clone, Default)]
pub struct Augment {
    /// Take a random stretch of this many seconds, as heard, from each row that is longer.
    pub crop: Option<f64>,
    /// Play each row at one of these speeds.
    pub speeds: Vec<f64>,
}

impl Augment {
    pub(super) fn is_on(&self) -> bool {
        self.crop.is_some() || !self.speeds.is_empty()
    }

    pub(super) fn check(&self) -> Result<()> {
        if let Some(crop) = self.crop.filter(|crop| !(crop.is_finite() && *crop > 0.0)) {
            return Err(Error::Settings(format!("crop must be over 0 seconds, not {crop}")));
        }
        // Finer steps would need resamplers with enormous filters.
        let is_plain = |speed: f64| (speed * 100.0 - (speed * 100.0).round()).abs() < 1e-4;
        match self.speeds.iter().find(|&&speed| !(SPEEDS.contains(&speed) && is_plain(speed))) {
            Some(speed) => Err(Error::Settings(format!(
                "a speed must be from 0.5 to 2 in steps of 0.01, not {speed}"
            ))),
            None => Ok(()),
        }
    }

    fn speeds(&self, seed: u64, epoch: u64) -> impl Fn(usize) -> f64 {
        let (draws, count) = (Draws::new(seed, epoch, Purpose::Speed), self.speeds.len() as f64);
        move |row| self.speeds.get((draws.fraction(row) * count) as usize).copied().unwrap_or(1.0)
    }

    /// How long rows of these `seconds` are in an epoch.
    pub(super) fn heard_seconds(&self, seconds: &[f64], seed: u64, epoch: u64) -> Vec<f64> {
        let (speed, most) = (self.speeds(seed, epoch), self.crop.unwrap_or(f64::INFINITY));
        seconds.iter().enumerate().map(|(row, whole)| (whole / speed(row)).min(most)).collect()
    }

    /// The rows with an epoch's spans and speeds. To crop, it needs their `seconds`.
    pub(super) fn apply(
        &self,
        rows: &RecordBatch,
        seconds: &[f64],
        (seed, epoch): (u64, u64),
    ) -> Result<RecordBatch> {
        let (mut columns, speed) = (named(rows), self.speeds(seed, epoch));
        if !self.speeds.is_empty() {
            let speeds = Float64Array::from_iter_values((0..rows.num_rows()).map(&speed));
            set(&mut columns, SPEED, Arc::new(speeds));
        }
        if let Some(crop) = self.crop {
            let draws = Draws::new(seed, epoch, Purpose::Crop);
            let given = |name: &str| rows[name].as_primitive::<Float64Type>().iter();
            let spans = given(OFFSET).zip(given(DURATION)).enumerate().map(|(row, span)| {
                let taken = crop * speed(row);
                let start = draws.fraction(row) * (seconds[row] - taken);
                match taken < seconds[row] {
                    true => (Some(span.0.unwrap_or(0.0) + start), Some(taken)),
                    false => span,
                }
            });
            let (offsets, durations): (Vec<_>, Vec<_>) = spans.unzip();
            set(&mut columns, OFFSET, Arc::new(Float64Array::from(offsets)));
            set(&mut columns, DURATION, Arc::new(Float64Array::from(durations)));
        }
        batch(columns).map_err(Error::from_engine)
    }
}
