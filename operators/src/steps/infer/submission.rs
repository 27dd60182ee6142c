//! One batch of a plan's rows, from when a model is given them until all their chunks have come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::output::json_rows;
use pipeline_stage::protocol::{Row, Values};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use twox_hash::XxHash3_128;

use super::Infer;
use super::columns::with_results;
use crate::layout::{FEATURES, FeatureView, NUM_SAMPLES, VOICE_LENGTHS};
use crate::row_columns::visible;
use pipeline_runtime::models::{Delivery, Outcome, Route, Served, Sink, Waiting, shape_of};

const BYTES_PER_TOKEN: usize = 4;
const SEED: &str = "seed";

/// Models look for `seed`, and a spreadsheet's heading is as likely `Seed`.
fn add_lower_case_seed(columns: &mut Values) {
    if let Some((_, seed)) = columns.iter().find(|(name, _)| name.eq_ignore_ascii_case(SEED)) {
        let seed = seed.clone();
        columns.entry(SEED).or_insert(seed);
    }
}

/// pandas writes a column of whole numbers as floats if it has gaps.
fn make_seed_whole(columns: &mut Values) {
    const EXACT: f64 = (1u64 << 53) as f64;
    if let Some(seed) = columns.get_mut(SEED).filter(|seed| seed.is_f64())
        && let Some(whole) = seed.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < EXACT)
    {
        *seed = (whole as i64).into();
    }
}

fn voice_lengths(rows: &RecordBatch, row: usize) -> Vec<usize> {
    let Some(lists) = rows.column_by_name(VOICE_LENGTHS) else { return Vec::new() };
    let list = lists.as_list::<i32>().value(row);
    list.as_primitive::<UInt64Type>().values().iter().map(|&len| len as usize).collect()
}

/// Dropping it unfinished cancels its rows.
pub(crate) struct Submission {
    infer: Arc<Infer>,
    served: Arc<Served>,
    /// Without their features, which are freed as the model finishes with them.
    pub(super) rows: RecordBatch,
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
        route: &Route,
    ) -> Result<Self> {
        let ((sink, deliveries), first_key) =
            (unbounded_channel(), served.reserve_keys(rows.num_rows()));
        let audio = infer
            .info
            .takes_audio
            .as_ref()
            .map(|it| (FeatureView::new(rows.clone()), it.sample_rate));
        let (errors, mut waiting) = (&rows[column::ERROR], Vec::new());
        // A listener's rows come all together, so there are no more to wait for.
        let waited = if let Route::Live(_) = route { infer.spec.max_wait } else { Duration::ZERO };
        let since = Instant::now().checked_sub(waited).unwrap_or_else(Instant::now);
        let descriptions = json_rows(&visible(&rows)?)?.into_iter().enumerate();
        for (index, json) in descriptions.filter(|(index, _)| errors.is_null(*index)) {
            let mut columns: Values =
                serde_json::from_str(&json).map_err(|error| exec_datafusion_err!("{error}"))?;
            if infer.takes_voice() || infer.info.makes_frames {
                add_lower_case_seed(&mut columns);
            }
            make_seed_whole(&mut columns);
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
            let shape = shape_of(&infer.info, &columns);
            let row = Row {
                key: first_key + index as u64,
                seed,
                num_samples,
                voice_lengths: voice_lengths(&rows, index),
                overrides_voice: infer.usual_voice.as_ref().is_some_and(|usual| {
                    rows[column::PATH].as_string::<i64>().value(index) != usual
                }),
                columns,
                may_end_early: infer.is_timed && infer.spec.is_python(),
                audio: Vec::new(),
            };
            let sink = Sink::new(index, route.clone(), sink.clone());
            let rows_left = errors.null_count() - waiting.len();
            let _places = places
                .iter_mut()
                .filter_map(|all| all.split(all.num_permits() / rows_left))
                .collect();
            waiting.push(Waiting {
                row,
                audio,
                seconds,
                tokens,
                shape,
                since,
                sink,
                deaths: 0,
                is_on_last_try: false,
                _places,
            });
        }
        let unfinished = waiting.len();
        served.submit(waiting);
        rows.schema().index_of(FEATURES).ok().map(|index| rows.remove_column(index));
        Ok(Self {
            infer: Arc::clone(infer),
            served: Arc::clone(served),
            rows,
            unfinished,
            deliveries,
        })
    }

    /// Waits for a delivery, and takes up to `most` of those that have come. There are none at the end.
    pub(super) async fn receive(&mut self, most: usize) -> Result<Vec<Delivery>> {
        let mut some = Vec::new();
        if self.unfinished > 0 && self.deliveries.recv_many(&mut some, most).await == 0 {
            return Err(self.served.failure().await.into());
        }
        self.unfinished -= some.iter().filter(|it| matches!(it, Delivery::End(..))).count();
        Ok(some)
    }

    pub(crate) async fn finish(mut self) -> Result<RecordBatch> {
        let mut outcomes: Vec<Outcome> =
            (0..self.rows.num_rows()).map(|_| Outcome::default()).collect();
        while self.unfinished > 0 {
            for delivery in self.receive(outcomes.len()).await? {
                if let Delivery::End(index, outcome) = delivery {
                    outcomes[index] = outcome?;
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
