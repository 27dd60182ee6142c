//! The stand-in for a training loop: it reads every value that it is given.

use anyhow::{Result, ensure};

use crate::outputs::Fingerprint;

const MAX_NAMED_FAILURES: usize = 1000;

/// What timed epochs delivered.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) rows: u64,
    pub(super) values: u64,
    pub(super) sum: f64,
}

impl Tally {
    pub(super) fn of(values: &[f32]) -> Self {
        // Separate running sums, since the compiler may not reorder one.
        let (chunks, rest) = values.as_chunks::<32>();
        let mut sum = rest.iter().map(|&value| f64::from(value)).sum();
        for block in chunks.chunks(1024) {
            let mut lanes = [0.0; 32];
            for chunk in block {
                lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane += value);
            }
            sum += lanes.into_iter().map(f64::from).sum::<f64>();
        }
        Self { rows: 1, values: values.len() as u64, sum }
    }

    #[must_use]
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            values: self.values + other.values,
            sum: self.sum + other.sum,
        }
    }
}

/// A close look at the first epoch, which is not timed.
#[derive(Default)]
pub(super) struct Inspection {
    pub(super) tally: Tally,
    magnitude: f64,
    pub(super) audio_s: f64,
    pub(super) errors: u64,
    pub(super) failures: Vec<String>,
    pub(super) fingerprints: Vec<Fingerprint>,
}

impl Inspection {
    pub(super) fn add(&mut self, id: &str, values: &[f32], seconds: f64, error: Option<&str>) {
        self.tally = self.tally.plus(Tally::of(values));
        self.magnitude += values.iter().map(|value| f64::from(value.abs())).sum::<f64>();
        self.audio_s += seconds;
        self.fingerprints.push(Fingerprint::of(id, values));
        self.errors += u64::from(error.is_some());
        self.failures
            .extend(error.filter(|_| self.errors as usize <= MAX_NAMED_FAILURES).map(String::from));
    }

    /// Checks that timed epochs did the same work as the first.
    pub(super) fn confirm(&self, timed: Tally, epochs: u64) -> Result<()> {
        let same_size =
            timed.rows == self.tally.rows * epochs && timed.values == self.tally.values * epochs;
        // Each row's sum repeats exactly; only the order in which they are added differs.
        let same_sum = (timed.sum / epochs as f64 - self.tally.sum).abs() <= 1e-9 * self.magnitude;
        ensure!(
            same_size && same_sum,
            "a timed epoch delivered other values than the first; did the files change?"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_with_a_changed_value_or_a_lost_row_is_refused() {
        let mut values: Vec<f32> = (0..40_003).map(|n| (n % 7) as f32).collect();
        let mut first = Inspection::default();
        first.add("a", &values, 1.0, None);
        let same = Tally::of(&values);
        assert_eq!(same.sum, values.iter().map(|&value| f64::from(value)).sum::<f64>());
        assert!(first.confirm(same.plus(same), 2).is_ok());
        assert!(first.confirm(same, 2).is_err());
        values[40_002] += 0.01;
        assert!(first.confirm(same.plus(Tally::of(&values)), 2).is_err());
    }
}
