//! Holds each decoded row to its real length, since its batch may be planned by a stated one.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Float64Type;
use pipeline_datasets::input::Prober;
use pipeline_datasets::storage::Storage;

use super::dataset::Dataset;
use super::seconds::probe;
use crate::error::Result;
use crate::layout::SPEED;
use crate::pipeline::Batch;
use crate::shard::lengths::{PLANNING_SLACK_S, ROUNDING_S};

/// What becomes of a row of a decoded batch.
pub(super) enum Verdict {
    Good,
    /// Its real length does not meet the loader's condition.
    Filtered,
    Failed(String),
}

/// The dataset's rows that one batch is planned to hold.
pub(super) struct Planned<'a> {
    pub(super) dataset: &'a Dataset,
    pub(super) rows: &'a [u32],
    /// The epoch's [`Dataset::augmented`].
    pub(super) augmented: Option<&'a RecordBatch>,
}

impl Planned<'_> {
    fn speed(&self, row: u32) -> f64 {
        let speeds = self.augmented.and_then(|rows| rows.column_by_name(SPEED));
        speeds.map_or(1.0, |speeds| speeds.as_primitive::<Float64Type>().value(row as usize))
    }

    /// The verdict on each row, once they have been decoded into `batch`.
    pub(super) fn judge_decoded(&self, batch: &Batch) -> Result<Vec<Verdict>> {
        let lengths = batch.rows().zip(self.rows).map(|(decoded, &row)| match decoded.error() {
            Some(error) => Err(error.into()),
            None => Ok(decoded.seconds() * self.speed(row)),
        });
        judge(self, lengths)
    }

    /// The verdict on each row, going by its file's header. Decoding will name any other fault.
    pub(super) async fn judge_measured(&self) -> Result<Vec<Verdict>> {
        let prober = Arc::new(Prober::new(&Storage::default(), true, None));
        let measured = probe(&prober, self.dataset.manifest.rows(), self.rows).await?;
        let lengths = measured.into_iter().zip(self.rows).map(|(real, &row)| {
            Ok(real.or(self.dataset.uncropped_seconds(row as usize)).unwrap_or_default())
        });
        judge(self, lengths)
    }
}

/// `lengths` has each row's real length in seconds, at its own speed, or else its error.
fn judge(
    planned: &Planned<'_>,
    lengths: impl Iterator<Item = std::result::Result<f64, String>>,
) -> Result<Vec<Verdict>> {
    let Planned { dataset, rows, .. } = *planned;
    let mut verdicts = Vec::with_capacity(rows.len());
    let mut overlong = Vec::new();
    for (place, (length, &row)) in lengths.zip(rows).enumerate() {
        verdicts.push(match (length, dataset.uncropped_seconds(row as usize)) {
            (Err(error), _) => Verdict::Failed(error),
            (Ok(_), None) => Verdict::Good,
            (Ok(real), Some(stated)) if (real - stated).abs() <= ROUNDING_S => Verdict::Good,
            (Ok(real), _) if !dataset.meets_condition(row as usize, real)? => Verdict::Filtered,
            (Ok(real), Some(stated)) => {
                if real > stated + PLANNING_SLACK_S {
                    let heard = real / planned.speed(row);
                    overlong.push(Overlong { place, heard, real, stated });
                }
                Verdict::Good
            }
        });
    }
    let Some(budget) = dataset.settings().batching.seconds else { return Ok(verdicts) };
    // Ranks can't tell each other of an extra batch, so a row that doesn't fit has no other place.
    let mut rows_left = verdicts.iter().filter(|verdict| matches!(verdict, Verdict::Good)).count();
    overlong.sort_by(|first, second| second.heard.total_cmp(&first.heard));
    for Overlong { place, heard, real, stated } in overlong {
        if rows_left == 1 || rows_left as f64 * heard <= budget {
            break;
        }
        let cause = format_args!(
            "it is {real:.2} s long and its duration says {stated:.2}, so its batch would pass max_seconds; mend the duration"
        );
        verdicts[place] = Verdict::Failed(dataset.name_failure(rows[place] as usize, cause));
        rows_left -= 1;
    }
    Ok(verdicts)
}

/// A row that is longer than its batch was planned for. Lengths are in seconds.
struct Overlong {
    place: usize,
    /// At the speed that it is played at.
    heard: f64,
    real: f64,
    stated: f64,
}
