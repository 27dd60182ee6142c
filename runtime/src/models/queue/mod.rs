//! Rows that wait for a model, and how they are made into batches.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use arrow::buffer::ScalarBuffer;
use pipeline_stage::protocol::{Chunk, ModelInfo, Row, Values};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::clock;
use super::sink::Sink;

/// Companions for the oldest row are sought among this many batches' worth of rows.
const BATCHES_IN_VIEW: usize = 8;

/// Rows that are known to be on their way, so that no batch need wait to see if more come.
#[derive(Debug, Clone, Copy)]
pub struct Burst {
    /// How many submissions are yet to come.
    pub submissions: usize,
    /// If set, the dispatcher waits for them all, and then deals them out in batches of this size.
    pub even_batch: Option<usize>,
}

/// A row, from when it is submitted until its last chunk.
pub struct QueuedRow {
    /// What the model is told of it.
    pub row: Row,
    /// Its features, if the model takes audio.
    pub audio: ScalarBuffer<f32>,
    /// The length of that audio.
    pub seconds: f64,
    /// The length of its text.
    pub tokens: usize,
    /// Only rows with the same [shape](shape_of) share a batch.
    pub shape: u64,
    /// When its wait for a full batch began.
    pub since: Instant,
    /// Its part of the limits on what waits. They are freed however slow the row's consumer is.
    pub permits: Vec<OwnedSemaphorePermit>,
    /// Whether it stands for several rows. Any failure then ends it at once, with no blame, and its
    /// owner submits smaller parts of it.
    pub is_divisible: bool,
    pub(super) sink: Sink,
    /// How many processes have died with this row alone.
    pub(super) deaths: u32,
    /// An outage has been ruled out as the cause of its failure, so the next one is its own.
    pub(super) is_on_last_try: bool,
}

impl QueuedRow {
    /// A row with no audio and no length, whose wait begins now.
    pub fn new(row: Row, sink: Sink) -> Self {
        Self {
            row,
            audio: Vec::new().into(),
            seconds: 0.0,
            tokens: 0,
            shape: 0,
            since: clock::now(),
            permits: Vec::new(),
            is_divisible: false,
            sink,
            deaths: 0,
            is_on_last_try: false,
        }
    }

    /// Its length in seconds, or in tokens if it has no audio.
    pub(super) fn length(&self) -> f64 {
        if self.seconds > 0.0 { self.seconds } else { self.tokens as f64 }
    }

    pub(super) fn fail(mut self, cause: String) {
        self.sink.add(Chunk { error: Some(cause), ..Chunk::default() }, None);
    }
}

fn letters(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase()
}

/// Whether [`shape_of`] may read the column of this name.
pub fn is_shape_column(info: &ModelInfo, name: &str) -> bool {
    info.shape_columns.iter().any(|shape| letters(shape) == letters(name))
}

/// A digest of a row's values in the model's shape columns. As in the models, a column is found
/// whatever its name's case, spaces and underscores, and `512`, `512.0` and `"512"` are the same.
pub fn shape_of(info: &ModelInfo, columns: &Values) -> u64 {
    let mut digest = DefaultHasher::new();
    for name in &info.shape_columns {
        let is_alike = |(other, _): &(&String, &Value)| letters(other) == letters(name);
        let alike = || columns.iter().find(is_alike).map(|(_, value)| value);
        let written = match columns.get(name).or_else(alike) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text.trim().into(),
            Some(other) => other.to_string(),
        };
        written.parse::<f64>().map_or(written, |number| number.to_string()).hash(&mut digest);
    }
    digest.finish()
}

/// The most that a batch holds. It is padded to its longest row, so each row counts as that long.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) rows: usize,
    pub(super) seconds: Option<f64>,
    pub(super) tokens: Option<usize>,
}

impl Limits {
    /// The part of a batch that a row takes up.
    pub(super) fn share(&self, row: &QueuedRow) -> f64 {
        let seconds = self.seconds.map_or(0.0, |limit| row.seconds / limit);
        let tokens = self.tokens.map_or(0.0, |limit| row.tokens as f64 / limit as f64);
        (1.0 / self.rows as f64).max(seconds).max(tokens).min(1.0)
    }
}

/// Which batches may be taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fullness {
    Full,
    Any,
}

/// Takes the oldest row, so that no shape starves, with those of its shape that are nearest to it in
/// length. A row that is over the limits by itself goes alone.
pub(super) fn take_batch(
    queue: &mut VecDeque<QueuedRow>,
    limits: Limits,
    fullness: Fullness,
) -> Option<Vec<QueuedRow>> {
    const ROUNDING: f64 = 1e-9;
    let oldest = queue.front()?.length();
    let in_view = queue.len().min(limits.rows.saturating_mul(BATCHES_IN_VIEW));
    let mut nearest: Vec<usize> =
        (0..in_view).filter(|&index| queue[index].shape == queue[0].shape).collect();
    let distance = |&index: &usize| (queue[index].length() - oldest).abs();
    nearest.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    let mut count = 0;
    let mut widest = 0.0f64;
    for &index in &nearest {
        widest = widest.max(limits.share(&queue[index]));
        if (count + 1) as f64 * widest > 1.0 + ROUNDING {
            break;
        }
        count += 1;
    }
    if fullness == Fullness::Full && (count + 1) as f64 * widest <= 1.0 + ROUNDING {
        return None;
    }
    let mut seen: Vec<Option<QueuedRow>> = queue.drain(..in_view).map(Some).collect();
    nearest[..count].sort_unstable();
    let batch = nearest[..count].iter().filter_map(|&index| seen[index].take()).collect();
    seen.into_iter().rev().flatten().for_each(|row| queue.push_front(row));
    Some(batch)
}

#[cfg(test)]
mod tests;
