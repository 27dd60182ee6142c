//! How many rows each pass of a trial gets. The last pass is the one that counts.

use serde::{Deserialize, Serialize};

/// A pass that lasts this part of the wanted time will do.
const LONG_ENOUGH: f64 = 0.6;
/// A warm-up has this part of the rows of the pass after it, for each wave asked of that.
const WARM_UP_PART: usize = 8;
/// So buffers grow before the pass that counts, and rows that fail at once mislead little.
const MAX_GROWTH: usize = 16;
const MAX_ROWS: usize = 1 << 20;

/// How much is asked of a trial.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Effort {
    /// How long its last pass should be.
    pub(super) pass_s: f64,
    /// That pass should fill all batches so many times.
    pub(super) waves: usize,
    /// The most for its passes after the first.
    pub(super) allowed_s: f64,
    /// Rows a second, if a like placement has run.
    pub(super) likely_rate: Option<f64>,
    /// Where in the sample its last pass starts.
    pub(super) first_row: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Pacing {
    pub(super) effort: Effort,
    /// The batches, and the rows, that are worked on at once.
    pub(super) batches: usize,
    pub(super) wave: usize,
    pub(super) job_rows: usize,
}

impl Pacing {
    fn most_rows(&self) -> usize {
        self.job_rows.clamp(1, MAX_ROWS)
    }

    /// With fewer, some batches are not full as they would be in the job.
    pub(super) fn full_rows(&self) -> usize {
        (self.wave * self.effort.waves).min(self.most_rows())
    }

    /// In whole waves, so that no part of a batch runs alone at the end.
    pub(super) fn wanted_rows(&self, rate: f64) -> usize {
        let waves = (rate * self.effort.pass_s / self.wave as f64).round() as usize;
        waves.max(self.effort.waves).saturating_mul(self.wave).min(self.most_rows())
    }

    pub(super) fn warm_up_rows(&self) -> usize {
        let Effort { likely_rate, waves, .. } = self.effort;
        let part = likely_rate.map_or(0, |rate| self.wanted_rows(rate) * waves / WARM_UP_PART);
        part.max(self.batches).min(self.most_rows())
    }

    /// After these passes, each with its rows and seconds. `None` ends the trial.
    pub(super) fn next_rows(&self, passes: &[(usize, f64)]) -> Option<usize> {
        let Some(&(rows, seconds)) = passes.last() else { return Some(self.warm_up_rows()) };
        let (rate, is_warm) = (rows as f64 / seconds.max(1e-6), passes.len() > 1);
        let is_long = seconds >= LONG_ENOUGH * self.effort.pass_s;
        if let Some(likely) = self.effort.likely_rate.filter(|_| !is_warm) {
            return Some(self.wanted_rows(if is_long { rate.min(likely) } else { likely }));
        }
        let mut wanted = self.wanted_rows(rate);
        if is_warm && (wanted <= rows || is_long && rows >= self.full_rows()) {
            return None;
        }
        if wanted > MAX_GROWTH * rows {
            wanted = (wanted / 4).min(MAX_GROWTH * rows);
        }
        let left_s = self.effort.allowed_s - passes[1..].iter().map(|it| it.1).sum::<f64>();
        match (rate * left_s) as usize {
            affordable if affordable >= wanted => Some(wanted),
            // A few rows understate the rate, so it is found anew before settling for less.
            affordable if affordable > 8 * rows => Some((affordable / 4).min(8 * rows)),
            affordable => Some(affordable).filter(|&it| it > rows || !is_warm && it > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pass takes `fixed_s` beside its rows' time, and the first a second more.
    fn passes(wave: usize, rate: f64, fixed_s: f64, job_rows: usize) -> Vec<(usize, f64)> {
        let effort =
            Effort { pass_s: 3.0, waves: 1, allowed_s: 30.0, likely_rate: None, first_row: 0 };
        let (pacing, mut passes) = (Pacing { effort, batches: 2, wave, job_rows }, Vec::new());
        while let Some(rows) = pacing.next_rows(&passes) {
            passes.push((rows, rows as f64 / rate + fixed_s + f64::from(passes.is_empty())));
            assert!(passes.len() < 12, "{passes:?}");
        }
        passes
    }

    #[test]
    fn the_last_pass_fills_its_batches_where_time_allows_and_time_is_kept() {
        for (wave, rate) in [2, 32, 1024]
            .into_iter()
            .flat_map(|wave| (-4..17).map(move |power| (wave, 2f64.powi(power))))
        {
            let passes = passes(wave, rate, 0.05, usize::MAX);
            let (rows, seconds) = passes[passes.len() - 1];
            assert!(passes[1..].iter().map(|it| it.1).sum::<f64>() < 31.0, "{passes:?}");
            if wave as f64 / rate < 15.0 {
                assert!(rows % wave == 0 && seconds > 1.5, "{wave} at {rate}: {passes:?}");
            }
        }
    }

    #[test]
    fn no_pass_is_longer_than_the_job() {
        assert_eq!(Vec::from_iter(passes(64, 900.0, 0.0, 40).iter().map(|it| it.0)), [2, 10, 40]);
        assert_eq!(Vec::from_iter(passes(64, 900.0, 0.0, 1).iter().map(|it| it.0)), [1, 1]);
    }
}
