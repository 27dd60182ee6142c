//! Rows that wait for a model, and how they are made into batches.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use arrow::buffer::ScalarBuffer;
use pipeline_stage::protocol::{Chunk, ModelInfo, Row, Values};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::sink::Sink;

/// Companions for the oldest row are sought among this many batches' worth of rows.
const BATCHES_IN_VIEW: usize = 8;

/// Rows that are known to be on their way, so that no batch need wait to see if more come.
#[derive(Debug, Clone, Copy)]
pub struct Burst {
    /// Those yet to come.
    pub submissions: usize,
    /// Waits for them all, and then deals them out in batches of this size.
    pub even_batch: Option<usize>,
}

/// A row, from when it is submitted until its last chunk.
pub struct Waiting {
    pub row: Row,
    pub audio: ScalarBuffer<f32>,
    pub seconds: f64,
    pub tokens: usize,
    /// Only rows that agree in it share a batch.
    pub shape: u64,
    pub since: Instant,
    pub sink: Sink,
    /// Processes that died with this row alone.
    pub deaths: u32,
    /// An outage has been ruled out as the cause of its failure, so the next one is its own.
    pub is_on_last_try: bool,
    /// Its part of the limits on what waits. It is freed however slow the row's consumer is.
    pub _places: Vec<OwnedSemaphorePermit>,
}

impl Waiting {
    /// In seconds, or for text in tokens.
    pub(super) fn length(&self) -> f64 {
        if self.seconds > 0.0 { self.seconds } else { self.tokens as f64 }
    }

    pub(super) fn fail(mut self, cause: String) {
        self.sink.add(Chunk { error: Some(cause), ..Chunk::default() });
    }
}

/// A digest of a row's values in the model's shape columns. As in the models, a column is found
/// whatever its name's case, spaces and underscores, and `512`, `512.0` and `"512"` are the same.
pub fn shape_of(info: &ModelInfo, columns: &Values) -> u64 {
    let letters = |name: &str| name.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    let mut digest = DefaultHasher::new();
    for name in &info.shape_columns {
        let alike = || columns.iter().find(|it| letters(it.0) == letters(name)).map(|it| it.1);
        let written = match columns.get(name).or_else(alike) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text.trim().into(),
            Some(other) => other.to_string(),
        };
        written.parse::<f64>().map_or(written, |number| number.to_string()).hash(&mut digest);
    }
    digest.finish()
}

/// A batch is padded to its longest row, so each row counts as that long.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) rows: usize,
    pub(super) seconds: Option<f64>,
    pub(super) tokens: Option<usize>,
}

impl Limits {
    /// The part of a batch that a row takes up.
    pub(super) fn share(&self, row: &Waiting) -> f64 {
        let seconds = self.seconds.map_or(0.0, |limit| row.seconds / limit);
        let tokens = self.tokens.map_or(0.0, |limit| row.tokens as f64 / limit as f64);
        (1.0 / self.rows as f64).max(seconds).max(tokens).min(1.0)
    }
}

/// Takes the oldest row, so that no shape starves, with those of its shape that are nearest to it in
/// length. Unless `takes_part`, they must fill a batch. A row that is over the budget by itself
/// goes alone.
pub(super) fn take_batch(
    queue: &mut VecDeque<Waiting>,
    limits: Limits,
    takes_part: bool,
) -> Option<Vec<Waiting>> {
    const ROUNDING: f64 = 1e-9;
    let (oldest, in_view) =
        (queue.front()?.length(), queue.len().min(limits.rows.saturating_mul(BATCHES_IN_VIEW)));
    let mut nearest: Vec<usize> =
        (0..in_view).filter(|&index| queue[index].shape == queue[0].shape).collect();
    let distance = |&index: &usize| (queue[index].length() - oldest).abs();
    nearest.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    let (mut count, mut widest) = (0, 0.0f64);
    for &index in &nearest {
        widest = widest.max(limits.share(&queue[index]));
        if (count + 1) as f64 * widest > 1.0 + ROUNDING {
            break;
        }
        count += 1;
    }
    if !takes_part && (count + 1) as f64 * widest <= 1.0 + ROUNDING {
        return None;
    }
    let mut seen: Vec<Option<Waiting>> = queue.drain(..in_view).map(Some).collect();
    nearest[..count].sort_unstable();
    let batch = nearest[..count].iter().filter_map(|&index| seen[index].take()).collect();
    seen.into_iter().rev().flatten().for_each(|row| queue.push_front(row));
    Some(batch)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::Route;

    fn queue_of(seconds: impl IntoIterator<Item = f64>) -> VecDeque<Waiting> {
        let waiting = |(key, seconds)| Waiting {
            row: Row { key, ..Row::default() },
            audio: Vec::new().into(),
            seconds,
            tokens: 0,
            shape: 0,
            since: Instant::now(),
            sink: Sink::new(0, Route::Memory, tokio::sync::mpsc::unbounded_channel().0),
            deaths: 0,
            is_on_last_try: false,
            _places: Vec::new(),
        };
        (0..).zip(seconds).map(waiting).collect()
    }

    #[test]
    fn rows_of_like_length_share_a_batch_and_a_part_batch_waits() {
        let (mut queue, limits) =
            (queue_of([9.0, 1.0, 8.0, 2.0, 5.0]), Limits { rows: 2, seconds: None, tokens: None });
        let mut next = |part| {
            Some(
                take_batch(&mut queue, limits, part)?
                    .iter()
                    .map(|it| it.row.key)
                    .collect::<Vec<_>>(),
            )
        };
        assert_eq!([next(false), next(false)], [Some(vec![0, 2]), Some(vec![1, 3])]);
        assert_eq!([next(false), next(true), next(true)], [None, Some(vec![4]), None]);
    }

    #[test]
    fn a_batch_has_one_shape_and_a_rare_shape_keeps_its_turn() {
        let (mut queue, limits) =
            (queue_of([1.0; 8]), Limits { rows: 3, seconds: None, tokens: None });
        queue.iter_mut().zip([1, 2, 1, 3, 1, 1, 3, 1]).for_each(|(row, shape)| row.shape = shape);
        let keys = |batch: Vec<Waiting>| batch.iter().map(|it| it.row.key).collect::<Vec<_>>();
        let batches = std::iter::from_fn(|| take_batch(&mut queue, limits, true).map(keys));
        assert_eq!(batches.collect::<Vec<_>>(), [&[0, 2, 4][..], &[1], &[3, 6], &[5, 7]]);
    }

    #[test]
    fn every_row_is_taken_once_within_the_limits_and_the_oldest_first() {
        for seed in 1..200u64 {
            let random = |n: u64| (seed * 7919 + n).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let mut queue = queue_of((0..100).map(|n| 0.1 + (random(n) % 400) as f64 / 10.0));
            let (rows, budget) = (1 + random(100) as usize % 20, (1 + random(101) % 200) as f64);
            let (limits, mut keys) =
                (Limits { rows, seconds: Some(budget), tokens: None }, Vec::new());
            while let Some(oldest) = queue.front().map(|it| it.row.key) {
                let batch = take_batch(&mut queue, limits, true).unwrap();
                let longest = batch.iter().map(|it| it.seconds).fold(0.0, f64::max);
                assert!(
                    batch.len() == 1
                        || batch.len() <= rows && longest * batch.len() as f64 <= budget + 1e-6
                );
                assert_eq!(batch[0].row.key, oldest);
                keys.extend(batch.iter().map(|it| it.row.key));
            }
            keys.sort_unstable();
            assert!(keys.into_iter().eq(0..100));
        }
    }
}
