//! Says how many input rows are worth starting, where only the first so many results are wanted.
//!
//! Filters and splits make that a guess. It goes by the results so far, and at most doubles the rows
//! that have been tried, so no more than about half of the work can be in vain.

#[derive(Debug)]
pub(super) struct Quota {
    wanted: u64,
    /// The input rows that are tried before anything is known.
    first_try: u64,
    started: u64,
    finished: u64,
    results: u64,
}

impl Quota {
    /// For steps that give at most one result for each row.
    pub(super) fn of_filtered(wanted: u64) -> Self {
        Self { wanted, first_try: wanted, started: 0, finished: 0, results: 0 }
    }

    /// For steps that may give all the results from one row.
    pub(super) fn of_split(wanted: u64) -> Self {
        Self { first_try: 1, ..Self::of_filtered(wanted) }
    }

    pub(super) fn unlimited() -> Self {
        Self::of_filtered(u64::MAX)
    }

    /// The input rows that may be started now. If there are none and none is running, it is met.
    pub(super) fn room(&self) -> usize {
        let missing = self.wanted.saturating_sub(self.results);
        let likely = match self.results {
            0 => u64::MAX,
            results => missing.saturating_mul(self.finished).div_ceil(results),
        };
        let most = self.finished.max(self.first_try.min(missing));
        let worth = if missing == 0 { 0 } else { likely.min(most) };
        worth.saturating_sub(self.started - self.finished).try_into().unwrap_or(usize::MAX)
    }

    pub(super) fn start(&mut self, rows: usize) {
        self.started += rows as u64;
    }

    pub(super) fn finish(&mut self, rows: usize, results: usize) {
        self.finished += rows as u64;
        self.results += results as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The input rows that are tried, where `results` says how many each row gives.
    fn tried(mut quota: Quota, results: impl Fn(usize) -> usize) -> usize {
        let mut next = 0;
        while let rows @ 1.. = quota.room() {
            quota.start(rows);
            assert_eq!(quota.room(), 0);
            quota.finish(rows, (next..next + rows).map(&results).sum());
            next += rows;
        }
        assert!(quota.results >= quota.wanted);
        next
    }

    #[test]
    fn little_more_is_tried_than_is_needed() {
        assert_eq!(tried(Quota::of_filtered(0), |_| 1), 0);
        assert_eq!(tried(Quota::of_filtered(7), |_| 1), 7);
        assert_eq!(tried(Quota::of_split(5), |_| 100), 1);
        assert_eq!(tried(Quota::of_split(50), |_| 10), 5);
        for wanted in 1..40 {
            for (skipped, period) in [(0, 2), (0, 17), (500, 1), (33, 5)] {
                let keeps = |row: usize| row >= skipped && row.is_multiple_of(period);
                let needed = (0..).filter(|&row| keeps(row)).nth(wanted - 1).unwrap() + 1;
                let tried = tried(Quota::of_filtered(wanted as u64), |row| keeps(row).into());
                assert!((needed..=2 * needed).contains(&tried), "{tried} for {needed}");
            }
        }
    }

    #[test]
    fn without_a_limit_there_is_always_room() {
        let mut quota = Quota::unlimited();
        quota.start(1 << 20);
        quota.finish(10, 1 << 30);
        assert!(quota.room() > 1 << 30);
    }
}
