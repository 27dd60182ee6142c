//! What a job's steps did with the rows of one shard, and how long that took them.
//!
//! The counts are kept for each input row, so that they stay exact when only some rows are made again.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What one step did. Rows that had failed before it pass it by, and count as none of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "[u64; 4]", into = "[u64; 4]")]
pub struct Counts {
    pub took: u64,
    /// The rows that it passed on, which may be more than it took.
    pub gave: u64,
    /// The rows for which it gave nothing.
    pub dropped: u64,
    pub failed: u64,
}

impl From<[u64; 4]> for Counts {
    fn from([took, gave, dropped, failed]: [u64; 4]) -> Self {
        Self { took, gave, dropped, failed }
    }
}

impl From<Counts> for [u64; 4] {
    fn from(Counts { took, gave, dropped, failed }: Counts) -> Self {
        [took, gave, dropped, failed]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.took += other.took;
        self.gave += other.gave;
        self.dropped += other.dropped;
        self.failed += other.failed;
    }
}

/// Adds each of `more` to the total in the same place, and lengthens `totals` if it must.
fn add_each<T: AddAssign + Copy + Default>(totals: &mut Vec<T>, more: &[T]) {
    totals.resize(totals.len().max(more.len()), T::default());
    totals.iter_mut().zip(more).for_each(|(total, &next)| *total += next);
}

/// For each row of a shard's piece of the input, the [`Counts`] of each step.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    /// Most rows fare alike, so each outcome is stored once.
    outcomes: Vec<Vec<Counts>>,
    /// The index of each row's outcome. Rows past its end have the first.
    rows: Vec<usize>,
}

impl RowCounts {
    pub(super) const NONE: Self = Self { outcomes: Vec::new(), rows: Vec::new() };

    /// One for each step, or none if the shard has no counts.
    pub fn get(&self, position: usize) -> &[Counts] {
        let outcome = self.rows.get(position).copied().unwrap_or(0);
        self.outcomes.get(outcome).map_or(&[], Vec::as_slice)
    }

    pub fn is_empty(&self) -> bool {
        self.outcomes.iter().all(Vec::is_empty)
    }

    /// Each step's counts, over a piece of so many `rows`.
    pub fn totals(&self, rows: usize) -> Vec<Counts> {
        let mut totals = Vec::new();
        (0..rows).for_each(|position| add_each(&mut totals, self.get(position)));
        totals
    }
}

impl FromIterator<Vec<Counts>> for RowCounts {
    fn from_iter<I: IntoIterator<Item = Vec<Counts>>>(rows: I) -> Self {
        let mut all = Self::default();
        let mut indices = HashMap::new();
        for outcome in rows {
            // Most rows fare as the one before them did, and comparing is quicker than hashing.
            if let Some(&last) = all.rows.last().filter(|&&last| all.outcomes[last] == outcome) {
                all.rows.push(last);
                continue;
            }
            all.rows.push(*indices.entry(outcome).or_insert_with_key(|outcome: &Vec<Counts>| {
                all.outcomes.push(outcome.clone());
                all.outcomes.len() - 1
            }));
        }
        all.rows.truncate(all.rows.iter().rposition(|&index| index > 0).map_or(0, |last| last + 1));
        all
    }
}

/// It is stored at a fixed width, so that a shard's size does not depend on how fast it was made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BusyTime(pub Duration);

impl From<BusyTime> for String {
    fn from(time: BusyTime) -> Self {
        format!("{:016x}", u64::try_from(time.0.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl TryFrom<String> for BusyTime {
    type Error = std::num::ParseIntError;

    fn try_from(nanoseconds: String) -> Result<Self, Self::Error> {
        Ok(Self(Duration::from_nanos(u64::from_str_radix(&nanoseconds, 16)?)))
    }
}

impl AddAssign for BusyTime {
    fn add_assign(&mut self, other: Self) {
        self.0 = self.0.saturating_add(other.0);
    }
}

/// The time that each part of a flow spent working, over all threads and processes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepTimes {
    pub steps: Vec<BusyTime>,
    /// For all the steps that hear audio, and for what is written.
    pub decode: BusyTime,
    pub write: BusyTime,
}

impl StepTimes {
    /// That part of each time, from 0 to 1.
    #[must_use]
    pub fn share(&self, part: f64) -> Self {
        let part = if part.is_nan() { 0.0 } else { part.clamp(0.0, 1.0) };
        let of = |time: &BusyTime| BusyTime(time.0.mul_f64(part));
        Self {
            steps: self.steps.iter().map(of).collect(),
            decode: of(&self.decode),
            write: of(&self.write),
        }
    }
}

impl AddAssign<&Self> for StepTimes {
    fn add_assign(&mut self, other: &Self) {
        add_each(&mut self.steps, &other.steps);
        self.decode += other.decode;
        self.write += other.write;
    }
}

/// What each step did with some rows, such as those of a shard.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepTotals {
    pub counts: Vec<Counts>,
    pub times: StepTimes,
}

impl AddAssign<&Self> for StepTotals {
    fn add_assign(&mut self, other: &Self) {
        add_each(&mut self.counts, &other.counts);
        self.times += &other.times;
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};
    use serde_json::json;

    use super::*;

    #[test]
    fn every_rows_counts_survive_being_stored() {
        let mut random = ChaCha8Rng::seed_from_u64(4);
        for len in 0..60 {
            let mut counts = || Counts::from([1, u64::from(random.next_u32() % 5 / 4), 0, 0]);
            let rows = Vec::from_iter((0..len).map(|_| vec![counts(), counts()]));
            let stored = RowCounts::deserialize(json!(RowCounts::from_iter(rows.clone()))).unwrap();
            assert!(rows.iter().enumerate().all(|(position, row)| stored.get(position) == row));
            let gave = rows.iter().map(|row| row[1].gave).sum::<u64>();
            assert_eq!(stored.totals(len).get(1).map_or(0, |totals| totals.gave), gave);
        }
    }

    #[test]
    fn every_time_is_stored_at_one_width() {
        for time in [Duration::ZERO, Duration::from_nanos(7), Duration::from_secs(1 << 30)] {
            let stored = json!(BusyTime(time));
            assert_eq!(stored.to_string().len(), 18);
            assert_eq!(BusyTime::deserialize(stored).unwrap(), BusyTime(time));
        }
    }
}
