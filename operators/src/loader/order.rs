//! Which rows make each of a rank's batches. Every rank works out the whole epoch, and takes its part.

use std::collections::HashMap;

use arrow::array::LargeStringArray;
use pipeline_datasets::epoch_order;
use pipeline_datasets::input::neighbourhood;

use super::random::{Draws, Purpose};

/// Rows are sorted by length within pools of about this many batches for each rank.
const POOL_BATCHES: f64 = 100.0;
/// Where a cache holds few rows, a pool has no more than those, or else this many batches.
const FEWEST_POOL_BATCHES: f64 = 4.0;
/// A cache keeps only so many shards, however small they are.
const LEAST_SHARE: f64 = 1.0 / 32.0;
/// Lengths are sorted as if they were off by up to this share, so that batches change each epoch.
const JITTER: f64 = 0.02;

type Rows = Vec<u32>;

/// How an epoch is ordered, cut into batches and dealt to ranks.
#[derive(Debug, Clone)]
pub struct Batching {
    /// The most rows in a batch.
    pub rows: Option<usize>,
    /// The most seconds in a batch, padding included. A longer row is a batch by itself.
    pub seconds: Option<f64>,
    /// Whether rows of like length share a batch.
    pub is_bucketed: bool,
    /// Whether to leave out the rows that don't fill a batch for every rank.
    pub drops_last: bool,
    /// Whether each epoch has its own order.
    pub is_shuffled: bool,
    /// Of the order and the augmentations.
    pub seed: u64,
    /// How many processes share each epoch.
    pub ranks: usize,
}

/// Rows that are cheap to read only with their neighbours, such as those of one gzipped tar.
pub(super) struct Neighbourhoods {
    /// Each one's rows, and the part of the cache that they take.
    groups: Vec<(Rows, f64)>,
}

impl Neighbourhoods {
    /// `None` if every row is as cheap to read alone. The rows that are `kept` are cached along
    /// with their neighbours among `all`.
    pub(super) fn of(kept: &LargeStringArray, all: &LargeStringArray) -> Option<Self> {
        let mut shares = HashMap::new();
        for found in all.iter().filter_map(|path| neighbourhood(path?)) {
            *shares.entry(found.key).or_insert(0.0) += found.share_of_cache;
        }
        shares.keys().next()?;
        let (mut groups, mut known) = (Vec::<(Rows, f64)>::new(), HashMap::new());
        for (row, path) in kept.iter().enumerate() {
            let (key, new) = (path.and_then(neighbourhood).map(|it| it.key), groups.len());
            let group = key.map_or(new, |key| *known.entry(key).or_insert(new));
            if group == new {
                let share = key.and_then(|key| shares.get(&key));
                groups.push((Rows::new(), share.map_or(0.0, |&it| LEAST_SHARE.max(it))));
            }
            groups[group].0.push(row as u32);
        }
        Some(Self { groups })
    }

    /// About how many rows the cache holds at once.
    fn cached_rows(&self) -> f64 {
        let rows: usize = self.groups.iter().map(|(rows, _)| rows.len()).sum();
        rows as f64 / self.groups.iter().map(|(_, share)| share).sum::<f64>()
    }

    /// Shuffles the groups, and then the rows of as many as the cache holds at once.
    fn shuffled(&self, seed: u64, epoch: u64) -> Rows {
        let draws = Draws::new(seed, epoch, Purpose::Order);
        let (mut placed, mut window, mut held) = (Vec::new(), 0, 0.0);
        for group in epoch_order(self.groups.len() as u32, Some(seed), epoch) {
            let (rows, share) = &self.groups[group as usize];
            held += share;
            if held > 1.0 {
                (window, held) = (window + 1, *share);
            }
            placed.extend(rows.iter().map(|&row| (window, draws.bits(row as usize), row)));
        }
        placed.sort_unstable();
        placed.into_iter().map(|(.., row)| row).collect()
    }
}

impl Batching {
    pub(super) fn needs_seconds(&self) -> bool {
        self.is_bucketed || self.seconds.is_some()
    }

    /// The rows that it takes to give every rank a batch.
    pub(super) fn fewest_rows(&self) -> usize {
        self.ranks.saturating_mul(self.rows.filter(|_| self.drops_last).unwrap_or(1))
    }

    /// One rank's batches. `seconds` has each row's length if [`Self::needs_seconds`].
    pub(super) fn plan(
        &self,
        (rows, seconds): (usize, &[f64]),
        neighbourhoods: Option<&Neighbourhoods>,
        (epoch, rank): (u64, usize),
    ) -> Vec<Rows> {
        let seed = self.is_shuffled.then_some(self.seed);
        let mut order = match neighbourhoods.zip(seed) {
            Some((neighbourhoods, seed)) => neighbourhoods.shuffled(seed, epoch),
            None => epoch_order(rows as u32, seed, epoch),
        };
        if self.drops_last {
            order.truncate(rows - rows % self.fewest_rows());
        }
        // Sharing out neighbours would make every rank unpack every shard.
        let in_blocks = neighbourhoods.is_some();
        let pool_rows = self.pool_rows(seconds, neighbourhoods);
        let draws = Draws::new(self.seed, epoch, Purpose::Order);
        let mixes = self.is_bucketed && self.is_shuffled;

        let mut batches = Vec::new();
        for pool in order.chunks_mut(pool_rows) {
            if self.is_bucketed {
                self.sort(pool, seconds, epoch);
            }
            let cut = self.cut(pool, seconds);
            batches.extend(if mixes && in_blocks { shuffle(cut, draws) } else { cut });
        }
        even_out(&mut batches, self.ranks, draws);
        let each = batches.len() / self.ranks;
        if in_blocks {
            return batches.drain(rank * each..(rank + 1) * each).collect();
        }
        // Ranks take batches that are next in length and mix them alike, so none waits for another.
        let own = batches.into_iter().skip(rank).step_by(self.ranks).collect();
        if mixes { shuffle(own, draws) } else { own }
    }

    fn pool_rows(&self, seconds: &[f64], neighbourhoods: Option<&Neighbourhoods>) -> usize {
        if !self.is_bucketed {
            return usize::MAX;
        }
        let mean = seconds.iter().sum::<f64>() / seconds.len() as f64;
        let fitting = self.seconds.map_or(f64::INFINITY, |most| (most / mean).ceil());
        let batch = self.rows.map_or(fitting, |rows| fitting.min(rows as f64)).max(1.0);
        let batches = neighbourhoods.map_or(POOL_BATCHES * self.ranks as f64, |it| {
            (it.cached_rows() / batch).floor().clamp(FEWEST_POOL_BATCHES, POOL_BATCHES)
        });
        (batch * batches) as usize
    }

    fn sort(&self, pool: &mut [u32], seconds: &[f64], epoch: u64) {
        let draws = Draws::new(self.seed, epoch, Purpose::Jitter);
        let jitter = if self.is_shuffled { JITTER } else { 0.0 };
        // Numbers that aren't negative sort as their bits do.
        pool.sort_by_cached_key(|&row| {
            let error = jitter * (2.0 * draws.fraction(row as usize) - 1.0);
            (seconds[row as usize] * (1.0 + error)).to_bits()
        });
    }

    fn cut(&self, pool: &[u32], seconds: &[f64]) -> Vec<Rows> {
        let most_rows = self.rows.unwrap_or(usize::MAX);
        let Some(most_seconds) = self.seconds else {
            return pool.chunks(most_rows).map(Vec::from).collect();
        };
        let (mut batches, mut longest) = (Vec::<Rows>::new(), 0f64);
        for &row in pool {
            longest = longest.max(seconds[row as usize]);
            let has_room = |batch: &&mut Rows| {
                batch.len() < most_rows && (batch.len() + 1) as f64 * longest <= most_seconds
            };
            match batches.last_mut().filter(has_room) {
                Some(batch) => batch.push(row),
                None => {
                    batches.push(vec![row]);
                    longest = seconds[row as usize];
                }
            }
        }
        batches
    }
}

fn shuffle(batches: Vec<Rows>, draws: Draws) -> Vec<Rows> {
    let mut keyed: Vec<_> = batches.into_iter().enumerate().collect();
    keyed.sort_by_cached_key(|&(index, _)| draws.bits(!index));
    keyed.into_iter().map(|(_, batch)| batch).collect()
}

/// Halves the largest batches until every rank can have as many. If that would take more batches
/// than there are rows, some are left out instead.
fn even_out(batches: &mut Vec<Rows>, ranks: usize, draws: Draws) {
    let rows: usize = batches.iter().map(Vec::len).sum();
    let wanted = batches.len().next_multiple_of(ranks).min(rows - rows % ranks);
    while batches.len() > wanted {
        let key = |&index: &usize| (batches[index].len(), draws.bits(index));
        let smallest = (0..batches.len()).min_by_key(key).unwrap_or(0);
        batches.remove(smallest);
    }
    while batches.len() < wanted {
        let largest = (0..batches.len()).max_by_key(|&index| batches[index].len()).unwrap_or(0);
        let half = batches[largest].len().div_ceil(2);
        let second = batches[largest].split_off(half);
        batches.insert(largest + 1, second);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixed(rows: usize) -> Batching {
        Batching {
            rows: Some(rows),
            seconds: None,
            is_bucketed: false,
            drops_last: false,
            is_shuffled: true,
            seed: 7,
            ranks: 1,
        }
    }

    fn groups_of(size: u32, rows: u32, share: f64) -> Neighbourhoods {
        let all: Rows = (0..rows).collect();
        Neighbourhoods { groups: all.chunks(size as usize).map(|it| (it.into(), share)).collect() }
    }

    #[test]
    fn ranks_get_equally_many_batches_of_disjoint_rows_within_the_limits() {
        for case in 0..2000 {
            let draws = Draws::new(case, 0, Purpose::Crop);
            let below = |index, limit: u64| (draws.bits(index) % limit) as usize;
            let (has_budget, rows) = (below(0, 2) == 0, 1 + below(1, 400));
            let batching = Batching {
                rows: (!has_budget || below(2, 2) == 0).then(|| 1 + below(3, 12)),
                seconds: has_budget.then(|| 1.0 + below(4, 60) as f64),
                is_bucketed: below(5, 2) == 0,
                drops_last: !has_budget && below(6, 2) == 0,
                is_shuffled: below(7, 2) == 0,
                seed: case,
                ranks: 1 + below(8, 5),
            };
            if rows < batching.fewest_rows() {
                continue;
            }
            let seconds: Vec<f64> = (0..rows).map(|row| 10.0 * draws.fraction(10 + row)).collect();
            let groups = (below(9, 2) == 0).then(|| groups_of(9, rows as u32, 0.3));
            let plans: Vec<_> = (0..batching.ranks)
                .map(|rank| batching.plan((rows, &seconds), groups.as_ref(), (3, rank)))
                .collect();
            assert!(plans.iter().all(|it| it.len() == plans[0].len() && !it.is_empty()));
            for batch in plans.iter().flatten() {
                assert!((1..=batching.rows.unwrap_or(rows)).contains(&batch.len()));
                assert!(!batching.drops_last || Some(batch.len()) == batching.rows);
                let longest = batch.iter().map(|&row| seconds[row as usize]).fold(0.0, f64::max);
                let padded = longest * batch.len() as f64;
                assert!(batch.len() == 1 || padded <= batching.seconds.unwrap_or(padded));
            }
            let mut seen = plans.concat().concat();
            let count = seen.len();
            seen.sort_unstable();
            seen.dedup();
            assert_eq!(seen.len(), count, "{batching:?}");
            let could_not_split = rows < (plans[0].len() + 1) * batching.ranks;
            let may_lose = batching.drops_last || could_not_split;
            assert!(rows - count < if may_lose { batching.fewest_rows() } else { 1 });
        }
    }

    #[test]
    fn buckets_waste_little_and_change_each_epoch() {
        let draws = Draws::new(1, 0, Purpose::Crop);
        let seconds: Vec<f64> = (0..5000).map(|row| 2.0 + 13.0 * draws.fraction(row)).collect();
        let batching = Batching { is_bucketed: true, ..fixed(32) };
        let [first, second] = [0, 1].map(|epoch| batching.plan((5000, &seconds), None, (epoch, 0)));
        let longest = |it: &Rows| it.iter().map(|&row| seconds[row as usize]).fold(0.0, f64::max);
        let padded: f64 = first.iter().map(|batch| longest(batch) * batch.len() as f64).sum();
        assert!(seconds.iter().sum::<f64>() > 0.95 * padded);
        assert!(first.iter().all(|batch| !second.contains(batch)));
        let rises = first.windows(2).filter(|two| longest(&two[0]) < longest(&two[1])).count();
        assert!((60..100).contains(&rises), "{rises}");
    }

    #[test]
    fn buckets_and_filters_keep_to_the_rows_that_are_cached() {
        let paths = |step| {
            let rows = (1..=64_000).step_by(step);
            LargeStringArray::from_iter_values(rows.map(|row| format!("t#row={row}/audio")))
        };
        let runs = Neighbourhoods::of(&paths(4), &paths(1)).unwrap();
        let seconds: Vec<f64> = (0..16_000).map(|row| f64::from(1 + row % 13)).collect();
        let batching = Batching { is_bucketed: true, ..fixed(16) };
        for stretch in batching.plan((16_000, &seconds), Some(&runs), (0, 0)).chunks(8) {
            let runs = stretch.iter().flatten().map(|row| row / 32);
            assert_eq!(runs.collect::<std::collections::HashSet<_>>().len(), 4);
        }
    }

    #[test]
    fn a_rank_reads_few_shards_at_a_time_and_few_of_anothers() {
        let (batching, shards) = (Batching { ranks: 2, ..fixed(10) }, groups_of(100, 4000, 0.24));
        let rows = batching.plan((4000, &[]), Some(&shards), (0, 1)).concat();
        let shards_in = |rows: &[u32]| {
            rows.iter().map(|row| row / 100).collect::<std::collections::HashSet<_>>().len()
        };
        assert_eq!(shards_in(&rows), 20);
        assert!(rows.chunks(400).all(|window| shards_in(&window[..100]) == 4));
    }
}
