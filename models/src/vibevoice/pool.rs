//! One cache for all slots, in which each row has as much as it could need. Rows differ a
//! thousandfold in length, so slots of one size would waste nearly all of it.

use std::ops::Range;

/// Idle slots write their junk here.
const SPARE: i64 = 1;

pub(super) struct Pool {
    pub(super) entries: i64,
    taken: Vec<Range<i64>>,
}

impl Pool {
    pub(super) fn new(slots: usize, entries: i64) -> Self {
        Self { entries: entries + SPARE, taken: vec![0..0; slots] }
    }

    /// The start of the first gap that is long enough. The pool grows if there is none.
    pub(super) fn take(&mut self, slot: usize, len: i64) -> i64 {
        self.free(slot);
        let mut taken = self.taken.clone();
        taken.sort_by_key(|range| range.start);
        let skip = |start: i64, range: &Range<i64>| {
            if start + len <= range.start { start } else { start.max(range.end) }
        };
        let start = taken.iter().fold(SPARE, skip);
        if start + len > self.entries {
            self.entries = (start + len).max(self.entries + self.entries / 4);
        }
        self.taken[slot] = start..start + len;
        start
    }

    pub(super) fn used(&self) -> i64 {
        self.taken.iter().map(|range| range.end - range.start).sum()
    }

    pub(super) fn free(&mut self, slot: usize) {
        self.taken[slot] = 0..0;
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn rows_never_overlap_and_gaps_are_used_again() {
        let (mut pool, mut random) = (Pool::new(8, 100), ChaCha8Rng::seed_from_u64(7));
        for _ in 0..5000 {
            let (slot, len) =
                (random.next_u32() as usize % 8, 1 + i64::from(random.next_u32() % 100));
            let start = pool.take(slot, len);
            assert!(start >= SPARE && start + len <= pool.entries);
            let overlaps = |other: &&Range<i64>| other.start < start + len && start < other.end;
            assert_eq!(pool.taken.iter().filter(overlaps).count(), 1);
        }
        assert!(pool.entries < 1600);
    }
}
