//! One batch of a plan's rows, from when a model is given them until all their chunks have come.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::output::json_rows;
use pipeline_runtime::models::{
    Delivery, QueuedRow, Route, RowOutput, ServedModel, Sink, is_shape_column, pickle, shape_of,
};
use pipeline_stage::protocol::{Row, Values};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout_at;
use twox_hash::XxHash3_128;

use super::Infer;
use super::columns::{Batches, with_results};
use crate::layout::{FEATURES, FeatureView, NUM_SAMPLES, VOICE_LENGTHS};
use crate::row_columns::visible;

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
        && let Some(whole) = seed.as_f64().filter(|seed| seed.fract() == 0.0 && seed.abs() < EXACT)
    {
        *seed = (whole as i64).into();
    }
}

fn voice_lengths(rows: &RecordBatch, row: usize) -> Vec<usize> {
    let Some(lists) = rows.column_by_name(VOICE_LENGTHS) else { return Vec::new() };
    let list = lists.as_list::<i32>().value(row);
    list.as_primitive::<UInt64Type>().values().iter().map(|&len| len as usize).collect()
}

/// Each row's columns as JSON. A Python stage gets its own as a pickle, so then these are only the
/// ones that the engine reads.
fn json_columns(infer: &Infer, visible: &RecordBatch) -> Result<Vec<Values>> {
    let is_read = |name: &str| {
        !infer.spec.is_python()
            || name.eq_ignore_ascii_case(SEED)
            || is_shape_column(&infer.info, name)
    };
    let fields = visible.schema_ref().fields();
    let places = Vec::from_iter((0..fields.len()).filter(|&place| is_read(fields[place].name())));
    if places.is_empty() {
        return Ok(vec![Values::new(); visible.num_rows()]);
    }
    let parse =
        |json: &String| serde_json::from_str(json).map_err(|error| exec_datafusion_err!("{error}"));
    json_rows(&visible.project(&places)?)?.iter().map(parse).collect()
}

fn text_at(texts: &dyn Array, row: usize) -> &str {
    let short = || Some(texts.as_string_opt::<i32>()?.value(row));
    let long = || Some(texts.as_string_opt::<i64>()?.value(row));
    short().or_else(long).filter(|_| texts.is_valid(row)).unwrap_or_default()
}

/// Makes one batch's rows into what a model's queue takes.
struct RowMaker<'a> {
    infer: &'a Infer,
    rows: &'a RecordBatch,
    /// The columns that the model sees of them.
    visible: RecordBatch,
    /// The rows' features and their sample rate, if the model takes audio.
    audio: Option<(FeatureView, u32)>,
    first_key: u64,
}

impl RowMaker<'_> {
    fn make(&self, index: usize, mut columns: Values, sink: Sink) -> Result<QueuedRow> {
        let Self { infer, rows, .. } = *self;
        if infer.takes_voice() || infer.info.makes_frames {
            add_lower_case_seed(&mut columns);
        }
        make_seed_whole(&mut columns);
        let text =
            self.visible.column_by_name(column::TEXT).map_or("", |texts| text_at(texts, index));
        let tokens = text.len().div_ceil(BYTES_PER_TOKEN);
        let shape = shape_of(&infer.info, &columns);
        let data = infer.spec.is_python().then(|| pickle::row(&self.visible, index)).transpose()?;
        if data.is_some() {
            columns.retain(|name, _| name == SEED);
        }
        let is_another =
            |usual: &String| rows[column::PATH].as_string::<i64>().value(index) != usual;
        let id = rows[column::ID].as_string::<i64>().value(index);
        let row = Row {
            key: self.first_key + index as u64,
            seed: XxHash3_128::oneshot_with_seed(infer.seed, id.as_bytes()) as u32,
            voice_lengths: voice_lengths(rows, index),
            overrides_voice: infer.usual_voice.as_ref().is_some_and(is_another),
            may_end_early: infer.is_timed && infer.spec.is_python(),
            columns,
            data: data.map(Arc::new),
            ..Row::default()
        };
        let mut queued = QueuedRow::new(row, sink);
        queued.tokens = tokens;
        queued.shape = shape;
        if let Some((features, rate)) = &self.audio {
            // A voice may be cut short, or absent.
            let samples = match infer.takes_voice() {
                true => features.lengths()[index],
                false => rows[NUM_SAMPLES].as_primitive::<UInt64Type>().value(index),
            };
            queued.row.num_samples = samples as usize;
            queued.seconds = samples as f64 / f64::from(*rate);
            queued.audio = features.shared_row(index);
        }
        Ok(queued)
    }
}

/// Rows that a model has been given. Dropping it unfinished cancels its rows.
pub(crate) struct Submission {
    infer: Arc<Infer>,
    served: Arc<ServedModel>,
    /// The rows without their features, which are freed as the model finishes with them.
    pub(super) rows: RecordBatch,
    /// For each row that is yet to be passed on, its output if it has ended.
    outputs: VecDeque<Option<RowOutput>>,
    unfinished: usize,
    deliveries: UnboundedReceiver<Delivery>,
}

impl Submission {
    /// The `permits` are dealt out to the rows, since the rows of one batch may end far apart.
    pub(crate) fn new(
        infer: &Arc<Infer>,
        served: &Arc<ServedModel>,
        mut rows: RecordBatch,
        mut permits: Vec<OwnedSemaphorePermit>,
        route: &Route,
    ) -> Result<Self> {
        let (consumer, deliveries) = unbounded_channel();
        let input = infer.info.takes_audio.as_ref();
        let maker = RowMaker {
            infer,
            rows: &rows,
            visible: visible(&rows)?,
            audio: input.map(|input| (FeatureView::new(rows.clone()), input.sample_rate)),
            first_key: served.reserve_keys(rows.num_rows()),
        };
        // A listener's rows come all together, so there are no more to wait for.
        let waited = if let Route::Live(_) = route { infer.spec.max_wait } else { Duration::ZERO };
        let since = Instant::now().checked_sub(waited).unwrap_or_else(Instant::now);
        let errors = &rows[column::ERROR];
        let mut queued = Vec::new();
        let descriptions = json_columns(infer, &maker.visible)?.into_iter().enumerate();
        for (index, columns) in descriptions.filter(|(index, _)| errors.is_null(*index)) {
            let sink = Sink::new(index, route.clone(), consumer.clone());
            let mut row = maker.make(index, columns, sink)?;
            let rows_left = errors.null_count() - queued.len();
            let share = |all: &mut OwnedSemaphorePermit| all.split(all.num_permits() / rows_left);
            row.permits = permits.iter_mut().filter_map(share).collect();
            row.since = since;
            queued.push(row);
        }
        let unfinished = queued.len();
        served.submit(queued);
        let failed = |index| errors.is_valid(index).then(RowOutput::default);
        let outputs = (0..rows.num_rows()).map(failed).collect();
        if let Ok(index) = rows.schema().index_of(FEATURES) {
            rows.remove_column(index);
        }
        Ok(Self {
            infer: Arc::clone(infer),
            served: Arc::clone(served),
            rows,
            outputs,
            unfinished,
            deliveries,
        })
    }

    /// Waits for a delivery, and takes up to `most` of those that have come. Once every row has
    /// ended, there are none.
    pub(super) async fn receive(&mut self, most: usize) -> Result<Vec<Delivery>> {
        let mut received = Vec::new();
        if self.unfinished > 0 && self.deliveries.recv_many(&mut received, most).await == 0 {
            return Err(self.served.failure().await.into());
        }
        let is_end = |delivery: &&Delivery| matches!(delivery, Delivery::End(..));
        self.unfinished -= received.iter().filter(is_end).count();
        Ok(received)
    }

    /// Waits for every row, and returns them with the model's outputs.
    pub(crate) async fn finish(mut self) -> Result<Batches> {
        while self.unfinished > 0 {
            self.receive_ends().await?;
        }
        self.take_ended()
    }

    /// The next rows in order, with the model's outputs: all that are left, or once it has waited
    /// for `patience`, those that have ended.
    pub(super) async fn next_ended(&mut self, patience: Duration) -> Result<Option<Batches>> {
        if self.outputs.is_empty() {
            return Ok(None);
        }
        let deadline = tokio::time::Instant::now() + patience;
        while self.unfinished > 0 {
            if self.outputs[0].is_none() {
                self.receive_ends().await?;
            } else if let Ok(received) = timeout_at(deadline, self.receive_ends()).await {
                received?;
            } else {
                break;
            }
        }
        self.take_ended().map(Some)
    }

    /// The number of rows that have been passed on.
    fn passed(&self) -> usize {
        self.rows.num_rows() - self.outputs.len()
    }

    async fn receive_ends(&mut self) -> Result<()> {
        let passed = self.passed();
        for delivery in self.receive(self.outputs.len()).await? {
            if let Delivery::End(index, output) = delivery {
                self.outputs[index - passed] = Some(output?);
            }
        }
        Ok(())
    }

    fn take_ended(&mut self) -> Result<Batches> {
        let count = self.outputs.iter().take_while(|output| output.is_some()).count();
        let rows = self.rows.slice(self.passed(), count);
        with_results(&self.infer, &rows, self.outputs.drain(..count).flatten().collect())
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
