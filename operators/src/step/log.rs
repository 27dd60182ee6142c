//! What the steps of one plan have done so far: their counts for each input row, and their time.

use pipeline_datasets::output::{Counts, StepTimes, StepTotals};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct StepLog {
    /// By step, and then by the input row's position. A step's list may end early.
    counts: Vec<Vec<Counts>>,
    pub(crate) times: StepTimes,
}

impl StepLog {
    /// Makes sure that a step is listed, even if no row reaches it.
    pub(crate) fn list(&mut self, step: usize) {
        let steps = self.counts.len().max(step + 1);
        self.counts.resize_with(steps, Vec::new);
        self.times.steps.resize_with(steps, Default::default);
    }

    /// How many steps are listed.
    pub(crate) fn steps(&self) -> usize {
        self.counts.len()
    }

    pub(crate) fn count(&mut self, step: usize, position: usize, counts: Counts) {
        self.list(step);
        let rows = &mut self.counts[step];
        rows.resize(rows.len().max(position + 1), Counts::default());
        rows[position] += counts;
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (step, rows) in other.counts.iter().enumerate() {
            self.list(step);
            for (position, &counts) in rows.iter().enumerate() {
                self.count(step, position, counts);
            }
        }
        self.times += &other.times;
    }

    /// What each step did with the input row at `position`, and with its parts.
    pub(crate) fn of_row(&self, position: usize) -> Vec<Counts> {
        self.counts.iter().map(|rows| rows.get(position).copied().unwrap_or_default()).collect()
    }

    pub(crate) fn totals(&self) -> StepTotals {
        let total = |rows: &Vec<Counts>| {
            let mut total = Counts::default();
            rows.iter().for_each(|&counts| total += counts);
            total
        };
        StepTotals { counts: self.counts.iter().map(total).collect(), times: self.times.clone() }
    }
}
