//! Which rows share a batch.

use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;

use super::*;
use crate::models::Route;
use crate::models::testing::{Random, info};

const ROWS_ONLY: Limits = Limits { rows: 100, seconds: None, tokens: None };

/// Rows with keys from 0, each as `describe` leaves it.
fn queue_of<T>(
    items: impl IntoIterator<Item = T>,
    describe: impl Fn(&mut QueuedRow, T),
) -> VecDeque<QueuedRow> {
    let queued = |(key, item)| {
        let sink = Sink::new(0, Route::Memory, unbounded_channel().0);
        let mut row = QueuedRow::new(Row { key, ..Row::default() }, sink);
        describe(&mut row, item);
        row
    };
    (0..).zip(items).map(queued).collect()
}

/// The keys of all the batches that can be taken.
fn batches(queue: &mut VecDeque<QueuedRow>, limits: Limits, fullness: Fullness) -> Vec<Vec<u64>> {
    let keys = |batch: Vec<QueuedRow>| batch.iter().map(|queued| queued.row.key).collect();
    std::iter::from_fn(|| take_batch(queue, limits, fullness).map(keys)).collect()
}

#[test]
fn rows_of_like_length_share_a_batch_and_a_part_batch_waits() {
    let mut queue = queue_of([9.0, 1.0, 8.0, 2.0, 5.0], |row, seconds| row.seconds = seconds);
    let limits = Limits { rows: 2, ..ROWS_ONLY };
    assert_eq!(batches(&mut queue, limits, Fullness::Full), [[0, 2], [1, 3]]);
    assert_eq!(batches(&mut queue, limits, Fullness::Any), [[4]]);
}

#[test]
fn every_row_counts_as_the_longest_in_its_batch() {
    let lengths = [10.0, 1.0, 1.0, 1.0, 1.0, 1.0];
    let mut queue = queue_of(lengths, |row, seconds| row.seconds = seconds);
    let limits = Limits { seconds: Some(30.0), ..ROWS_ONLY };
    assert_eq!(batches(&mut queue, limits, Fullness::Full), [[0, 1, 2]]);
}

#[test]
fn text_is_limited_by_its_tokens_and_a_row_over_the_limit_goes_alone() {
    let mut queue = queue_of([500, 40, 50, 30, 30, 30], |row, tokens| row.tokens = tokens);
    let limits = Limits { tokens: Some(100), ..ROWS_ONLY };
    let taken = batches(&mut queue, limits, Fullness::Full);
    assert_eq!(taken, [&[0][..], &[1, 2], &[3, 4, 5]]);
}

#[test]
fn a_batch_has_one_shape_and_a_rare_shape_keeps_its_turn() {
    let mut queue = queue_of([1, 2, 1, 3, 1, 1, 3, 1], |row, shape| row.shape = shape);
    let taken = batches(&mut queue, Limits { rows: 3, ..ROWS_ONLY }, Fullness::Any);
    assert_eq!(taken, [&[0, 2, 4][..], &[1], &[3, 6], &[5, 7]]);
}

#[test]
fn a_shape_is_the_same_however_its_columns_are_written() {
    let info = ModelInfo { shape_columns: vec!["num_frames".into()], ..info(1) };
    let shape = |columns: Value| shape_of(&info, columns.as_object().unwrap());
    let usual = shape(json!({"num_frames": 81}));
    assert_eq!(shape(json!({"Num Frames": " 81 ", "text": "a cat"})), usual);
    assert_eq!(shape(json!({"num_frames": 81.0})), usual);
    assert_ne!(shape(json!({"num_frames": 17})), usual);
    assert_ne!(shape(json!({})), usual);
    assert_eq!(shape(json!({"num_frames": null})), shape(json!({})));
}

#[test]
fn every_row_is_taken_once_within_the_limits_and_the_oldest_first() {
    for seed in 0..200 {
        let mut random = Random(seed);
        let sizes = [(); 100].map(|()| (random.below(400), random.below(300), random.below(3)));
        let mut queue = queue_of(sizes, |row, (tenths, tokens, shape)| {
            row.seconds = tenths as f64 / 10.0;
            row.tokens = tokens;
            row.shape = shape as u64;
        });
        let rows = 1 + random.below(20);
        let seconds = 1.0 + random.below(200) as f64;
        let tokens = 1 + random.below(2000);
        let limits = Limits { rows, seconds: Some(seconds), tokens: Some(tokens) };
        let mut keys = Vec::new();
        while let Some(oldest) = queue.front().map(|queued| queued.row.key) {
            let batch = take_batch(&mut queue, limits, Fullness::Any).unwrap();
            assert_eq!(batch[0].row.key, oldest, "seed {seed}");
            assert!(batch.len() <= rows, "seed {seed}");
            for row in &batch {
                let fits = row.seconds * batch.len() as f64 <= seconds + 1e-6
                    && row.tokens * batch.len() <= tokens;
                assert!(fits || batch.len() == 1, "seed {seed}");
                assert_eq!(row.shape, batch[0].shape, "seed {seed}");
                keys.push(row.row.key);
            }
        }
        keys.sort_unstable();
        assert!(keys.into_iter().eq(0..100), "seed {seed}");
    }
}
