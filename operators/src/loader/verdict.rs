//! Holds each decoded row to its real length, since its batch may be planned by a stated one.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Float64Type;

use super::dataset::Dataset;
use crate::batch::Batch;
use crate::error::Result;
use crate::job::lengths::{PLANNING_SLACK_S, ROUNDING_S};
use crate::layout::SPEED;

/// What becomes of a row of a decoded batch.
pub(super) enum Verdict {
    Good,
    /// Its real length does not meet the loader's condition.
    Filtered,
    Failed(String),
}

/// The verdict on each row of `batch`, which holds the dataset's `planned` rows.
/// `augmented` is the epoch's [`Dataset::augmented`].
pub(super) fn of_rows(
    dataset: &Dataset,
    batch: &Batch,
    planned: &[u32],
    augmented: Option<&RecordBatch>,
) -> Result<Vec<Verdict>> {
    let speeds = augmented.and_then(|rows| rows.column_by_name(SPEED));
    let mut verdicts = Vec::with_capacity(planned.len());
    let mut overlong = Vec::new();
    for (place, (decoded, &row)) in batch.rows().zip(planned).enumerate() {
        let row = row as usize;
        let speed = speeds.map_or(1.0, |speeds| speeds.as_primitive::<Float64Type>().value(row));
        let real = decoded.seconds() * speed;
        let stated = dataset.uncropped_seconds(row).unwrap_or(real);
        verdicts.push(match decoded.error() {
            Some(error) => Verdict::Failed(error.into()),
            None if (real - stated).abs() <= ROUNDING_S => Verdict::Good,
            None if !dataset.meets_condition(row, real)? => Verdict::Filtered,
            None => {
                if real > stated + PLANNING_SLACK_S {
                    overlong.push(Overlong { place, heard: decoded.seconds(), real, stated });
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
        verdicts[place] = Verdict::Failed(dataset.name_failure(planned[place] as usize, cause));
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
