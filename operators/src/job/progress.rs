//! How far a running job has got, and whether too much of it is failing.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::str::FromStr;

use pipeline_datasets::output::Receipt;

use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::shard::order::WriteProgress;

/// A percentage is of at least this many rows, so that one early failure doesn't stop a job.
const MIN_ROWS_FOR_PERCENT: u64 = 1000;
const QUOTED_FAILURES: usize = 5;

/// The most rows that may fail.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum ErrorLimit {
    /// So many.
    Rows(u64),
    /// So many in a hundred input rows, or written rows if a step has made those more.
    Percent(f64),
}

impl FromStr for ErrorLimit {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let limit = match text.trim().strip_suffix('%') {
            Some(number) => number
                .trim()
                .parse()
                .ok()
                .filter(|percent| (0.0..=100.0).contains(percent))
                .map(Self::Percent),
            None => text.trim().parse().ok().map(Self::Rows),
        };
        limit.ok_or_else(|| "expected a number of rows, such as 100, or a share, such as 2%".into())
    }
}

impl fmt::Display for ErrorLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(rows) => write!(f, "{rows}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl ErrorLimit {
    pub(super) fn check(self, progress: &Progress, failures: &[String]) -> Result<()> {
        let Progress { total_rows, errors, .. } = *progress;
        let rows = progress.rows.max(progress.written_rows);
        let is_within = match self {
            Self::Rows(limit) => errors <= limit,
            Self::Percent(limit) => {
                100.0 * errors as f64
                    <= limit * rows.max(total_rows.min(MIN_ROWS_FOR_PERCENT)) as f64
            }
        };
        let quoted: String = failures
            .iter()
            .take(QUOTED_FAILURES)
            .map(|failure| format!("\n  {}", failure.escape_debug()))
            .collect();
        is_within.then_some(()).ok_or_else(|| {
            Error::TooManyErrors(format!(
                "{errors} of {rows} rows have failed, which is over --max-errors {self}:{quoted}\n\
                 Finished shards are kept. Mend the files and run the job again, or raise the limit. \
                 --retry-errors also tries the rows whose files have not changed."
            ))
        })
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    settled: Progress,
    running: HashMap<u64, WriteProgress>,
    /// The shards that were taken back, and have not been settled since.
    expected: HashSet<u64>,
    pub(super) failures: Vec<String>,
}

impl Ledger {
    pub(super) fn new<'a>(total_rows: u64, earlier: impl Iterator<Item = &'a Receipt>) -> Self {
        let mut ledger =
            Self { settled: Progress { total_rows, ..Progress::default() }, ..Self::default() };
        earlier.for_each(|receipt| ledger.settle(receipt, receipt.tally.input_rows()));
        ledger.settled.resumed_rows = ledger.settled.rows;
        ledger
    }

    /// Takes back a shard that was settled, of which so many `rows` are to be done again.
    pub(super) fn expect_again(&mut self, receipt: &Receipt, rows: u64) {
        self.expected.insert(receipt.shard);
        let settled = &mut self.settled;
        settled.rows -= rows;
        settled.resumed_rows = settled.resumed_rows.saturating_sub(rows);
        settled.written_rows -= receipt.tally.rows;
        settled.errors -= receipt.tally.errors;
        settled.audio_s -= receipt.tally.audio_s;
        self.failures.retain(|failure| !receipt.failures.contains(failure));
    }

    pub(super) fn expect_all_of(&mut self, receipt: &Receipt) {
        self.expect_again(receipt, receipt.tally.input_rows());
    }

    pub(super) fn is_expected(&self, shard: u64) -> bool {
        self.expected.contains(&shard)
    }

    /// Of several attempts at a shard, the furthest counts.
    pub(super) fn advance(&mut self, shard: u64, step: WriteProgress) {
        self.quote(&step.failures);
        let known = self.running.entry(shard).or_default();
        if (step.rows, step.written_rows) > (known.rows, known.written_rows) {
            *known = step;
        }
    }

    /// A shard was committed, for which so many `rows` were dealt with.
    pub(super) fn settle(&mut self, receipt: &Receipt, rows: u64) {
        self.running.remove(&receipt.shard);
        self.expected.remove(&receipt.shard);
        self.quote(&receipt.failures);
        self.settled.rows += rows;
        self.settled.written_rows += receipt.tally.rows;
        self.settled.errors += receipt.tally.errors;
        self.settled.audio_s += receipt.tally.audio_s;
    }

    /// The input has ended.
    pub(super) fn close(&mut self) {
        self.settled.total_rows = self.settled.rows;
    }

    pub(super) fn progress(&self) -> Progress {
        let mut now = self.settled;
        for step in self.running.values() {
            now.rows += step.rows;
            now.written_rows += step.written_rows;
            now.errors += step.errors;
            now.audio_s += step.audio_s;
        }
        Progress { total_rows: now.total_rows.max(now.rows), ..now }
    }

    fn quote(&mut self, failures: &[String]) {
        for failure in failures {
            if self.failures.len() < QUOTED_FAILURES && !self.failures.contains(failure) {
                self.failures.push(failure.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_of_enough_rows_to_judge_by() {
        let stops = |limit: &str, errors, rows, total_rows| {
            let progress = Progress { rows, total_rows, errors, ..Progress::default() };
            limit.parse::<ErrorLimit>().unwrap().check(&progress, &[]).is_err()
        };
        assert!(!stops("10%", 2, 2, 20) && stops("10%", 3, 3, 20));
        assert!(!stops("1%", 10, 10, 1_000_000) && stops("1%", 11, 1000, 1_000_000));
        assert!(!stops("1%", 50, 5000, 1_000_000));
        assert!(!stops("3", 3, 3, 9) && stops("3", 4, 9, 9) && stops("0", 1, 9, 9));
        assert!(
            ["", "-1", "101%", "1.5", "NaN%"]
                .iter()
                .all(|text| text.parse::<ErrorLimit>().is_err())
        );
    }
}
