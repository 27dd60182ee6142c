//! One batch of a plan's rows, from when a model is given them until all their chunks have come.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{Float64Type, UInt64Type};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::output::json_rows;
use pipeline_stage::protocol::{Chunk, Row, Values};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use twox_hash::XxHash3_128;

use super::Infer;
use super::columns::{visible, with_results};
use crate::layout::{FEATURES, FeatureView, NUM_SAMPLES};
use crate::models::{Delivery, Served, Waiting};
use crate::nodes::stamp::now;

const BYTES_PER_TOKEN: usize = 4;
/// What a WAV header can describe, and some 12 hours at 24 kHz.
const MAX_SAMPLES: usize = (1 << 30) - 64;

/// A row's chunks, added up.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) values: Values,
    pub(super) audio: Vec<f32>,
    pub(super) warnings: Vec<String>,
    pub(super) error: Option<String>,
    pub(super) first_chunk_at: Option<u64>,
}

impl Outcome {
    fn add(&mut self, chunk: Chunk) {
        self.first_chunk_at.get_or_insert_with(now);
        self.error = self.error.take().or(chunk.error);
        self.warnings.extend(chunk.warning.filter(|it| !self.warnings.contains(it)));
        match self.audio.len() + chunk.audio.len() {
            ..=MAX_SAMPLES if self.audio.is_empty() => self.audio = chunk.audio,
            ..=MAX_SAMPLES => self.audio.extend(chunk.audio),
            _ => self.error = Some(format!("it made over {MAX_SAMPLES} samples")),
        }
        for (name, value) in chunk.values {
            match (self.values.entry(name).or_insert(Value::Null), value) {
                (Value::String(text), Value::String(more)) => *text += &more,
                (Value::Array(numbers), Value::Array(more)) => numbers.extend(more),
                (_, Value::Null) => {}
                (earlier, value) => *earlier = value,
            }
        }
    }
}

/// Models look for `seed`, and a spreadsheet's heading is as likely `Seed`.
fn add_lower_case_seed(columns: &mut Values) {
    const SEED: &str = "seed";
    if let Some((_, seed)) = columns.iter().find(|(name, _)| name.eq_ignore_ascii_case(SEED)) {
        let seed = seed.clone();
        columns.entry(SEED).or_insert(seed);
    }
}

/// Dropping it unfinished cancels its rows.
pub(crate) struct Submission {
    infer: Arc<Infer>,
    served: Arc<Served>,
    /// Without their features, which are freed as the model finishes with them.
    rows: RecordBatch,
    first_key: u64,
    unfinished: usize,
    deliveries: UnboundedReceiver<Delivery>,
}

impl Submission {
    /// `places` are dealt out to the rows, since those of one batch may end far apart.
    pub(crate) fn new(
        infer: &Arc<Infer>,
        served: &Arc<Served>,
        mut rows: RecordBatch,
        mut places: Vec<OwnedSemaphorePermit>,
    ) -> Result<Self> {
        let ((sink, deliveries), first_key) =
            (unbounded_channel(), served.reserve_keys(rows.num_rows()));
        let audio = infer
            .card
            .takes_audio
            .as_ref()
            .map(|it| (FeatureView::new(rows.clone()), it.sample_rate));
        let (errors, mut waiting) = (&rows[column::ERROR], Vec::new());
        let shown = visible(&rows)?;
        let descriptions = json_rows(&shown)?.into_iter().enumerate();
        for (index, json) in descriptions.filter(|(index, _)| errors.is_null(*index)) {
            let mut columns: Values =
                serde_json::from_str(&json).map_err(|error| exec_datafusion_err!("{error}"))?;
            // Parsing a float can change its last bit.
            for (field, array) in shown.schema_ref().fields().iter().zip(shown.columns()) {
                if let Some(floats) =
                    array.as_primitive_opt::<Float64Type>().filter(|it| it.is_valid(index))
                {
                    columns.insert(field.name().clone(), floats.value(index).into());
                }
            }
            if infer.takes_voice() {
                add_lower_case_seed(&mut columns);
            }
            let text = |name| columns.get(name).and_then(Value::as_str).unwrap_or_default();
            let seed =
                XxHash3_128::oneshot_with_seed(infer.seed, text(column::ID).as_bytes()) as u32;
            let tokens = text(column::TEXT).len().div_ceil(BYTES_PER_TOKEN);
            let (audio, num_samples, seconds) = match &audio {
                Some((features, rate)) => {
                    // A voice may be cut short, or absent.
                    let samples = match infer.takes_voice() {
                        true => features.lengths()[index],
                        false => rows[NUM_SAMPLES].as_primitive::<UInt64Type>().value(index),
                    } as usize;
                    (features.shared_row(index), samples, samples as f64 / f64::from(*rate))
                }
                None => (Vec::new().into(), 0, 0.0),
            };
            let row =
                Row { key: first_key + index as u64, seed, num_samples, columns, ..Row::default() };
            let (since, sink) = (Instant::now(), sink.clone());
            let rows_left = errors.null_count() - waiting.len();
            let _places = places
                .iter_mut()
                .filter_map(|all| all.split(all.num_permits() / rows_left))
                .collect();
            waiting.push(Waiting { row, audio, seconds, tokens, since, sink, deaths: 0, _places });
        }
        let unfinished = waiting.len();
        served.submit(waiting);
        rows.schema().index_of(FEATURES).ok().map(|index| rows.remove_column(index));
        Ok(Self {
            infer: Arc::clone(infer),
            served: Arc::clone(served),
            rows,
            first_key,
            unfinished,
            deliveries,
        })
    }

    pub(crate) async fn finish(mut self) -> Result<RecordBatch> {
        let mut outcomes: Vec<Outcome> =
            (0..self.rows.num_rows()).map(|_| Outcome::default()).collect();
        while self.unfinished > 0 {
            match self.deliveries.recv().await.ok_or_else(|| self.served.failure())? {
                Delivery::Restart(key) => {
                    outcomes[(key - self.first_key) as usize] = Outcome::default()
                }
                Delivery::Chunk(chunk) => {
                    self.unfinished -= usize::from(chunk.is_last);
                    outcomes[(chunk.key - self.first_key) as usize].add(chunk);
                }
            }
        }
        with_results(&self.infer, &self.rows, outcomes)
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        if self.unfinished > 0 {
            self.deliveries.close();
            self.served.abandon();
        }
    }
}
