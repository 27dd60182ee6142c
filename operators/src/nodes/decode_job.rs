//! One batch, from paths to features.
//!
//! ```text
//!             ┌─ length certain (PCM) ───────────────────────┐
//! read file ──┤                                              ├─ lay out ─ write each row's slot
//!   (tokio)   └─ otherwise: decode to features now (rayon) ──┘             (rayon)
//! ```
//!
//! A padded batch can't be laid out until every length is known. Compressed files only give
//! theirs by being decoded, and beside that a copy is free. PCM files wait, and are then decoded
//! straight into place. No thread blocks on another: whichever finishes last takes the next step.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, LargeStringArray, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::error::Result;
use datafusion::physical_plan::metrics::{Count, Time};
use parking_lot::Mutex;
use pipeline_audio::{Clip, Decoder, Request, Span};
use pipeline_datasets::column;
use rayon::prelude::*;

use super::assemble::rows_per_task;
use crate::layout::{FeatureColumn, Layout, Slot};
use crate::runtime::Resources;
use crate::runtime::timing::Stopwatch;
use crate::runtime::window::Ticket;

/// A read from the page cache takes far less. After a slower one, more are kept in flight.
const SLOW_READ: Duration = Duration::from_micros(400);
const MAX_READERS: usize = 8;
/// Until a batch has been decoded, it is taken to need this many times its files' size.
const GUESSED_GROWTH: usize = 4;

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// What all the jobs of one run share.
pub(super) struct DecodeContext {
    pub(super) layout: Layout,
    pub(super) schema: SchemaRef,
    pub(super) resources: Arc<Resources>,
    pub(super) files_read: Count,
    pub(super) bytes_read: Count,
    pub(super) failed_rows: Count,
    pub(super) read_time: Time,
    pub(super) read_wall_time: Time,
    pub(super) decode_time: Time,
    pub(super) resample_time: Time,
    pub(super) features_time: Time,
    pub(super) batch_time: Time,
}

#[derive(Clone, Copy)]
struct Measures {
    frames: usize,
    sample_rate: u32,
    num_samples: usize,
}

#[derive(Default)]
enum RowState {
    #[default]
    Unread,
    Read {
        bytes: Vec<u8>,
        frames: usize,
    },
    Decoded {
        values: Vec<f32>,
        measures: Measures,
    },
    Written(Measures),
    Failed(String),
}

impl RowState {
    fn frames(&self) -> usize {
        match self {
            Self::Read { frames, .. } => *frames,
            Self::Decoded { measures, .. } | Self::Written(measures) => measures.frames,
            Self::Unread | Self::Failed(_) => 0,
        }
    }

    fn held_bytes(&self) -> usize {
        match self {
            Self::Read { bytes, .. } => bytes.len(),
            Self::Decoded { values, .. } => size_of_val(&values[..]),
            _ => 0,
        }
    }
}

/// Wall time in each stage, over some rows on one thread.
#[derive(Default)]
struct StageClock {
    decode: Duration,
    resample: Duration,
    features: Duration,
}

struct Job {
    context: Arc<DecodeContext>,
    ticket: Ticket,
    rows: RecordBatch,
    paths: LargeStringArray,
    errors: LargeStringArray,
    offsets: Float64Array,
    durations: Float64Array,
    states: Vec<Mutex<RowState>>,
    next_row: AtomicUsize,
    readers: AtomicUsize,
}

pub(super) fn start(context: Arc<DecodeContext>, rows: RecordBatch, ticket: Ticket) {
    // One thread reads about as fast as four decode PCM.
    let readers = context.resources.threads().div_ceil(4).min(MAX_READERS);
    let job = Arc::new(Job {
        context,
        ticket,
        paths: rows[column::PATH].as_string().clone(),
        errors: rows[column::ERROR].as_string().clone(),
        offsets: rows[column::OFFSET].as_primitive().clone(),
        durations: rows[column::DURATION].as_primitive().clone(),
        states: (0..rows.num_rows()).map(|_| Mutex::default()).collect(),
        rows,
        next_row: AtomicUsize::new(0),
        readers: AtomicUsize::new(readers),
    });
    for job in std::iter::repeat_n(job, readers) {
        tokio::task::spawn_blocking(|| job.read_rows());
    }
}

impl Job {
    fn is_cancelled(&self) -> bool {
        self.ticket.cancelled().load(Ordering::Relaxed)
    }

    fn request(&self, row: usize) -> Request<'_> {
        let seconds = |column: &Float64Array| column.is_valid(row).then(|| column.value(row));
        let mut request = Request::new(&self.context.layout.features);
        request.span = Span {
            offset: seconds(&self.offsets).unwrap_or(0.0),
            duration: seconds(&self.durations),
        };
        request.cancelled = Some(self.ticket.cancelled());
        request
    }

    fn failure(&self, row: usize, cause: impl std::fmt::Display) -> RowState {
        let lines = self.rows[column::LINE].as_primitive::<UInt64Type>();
        let line = lines.is_valid(row).then(|| format!("line {}: ", lines.value(row)));
        let path = self.paths.is_valid(row).then(|| format!("{}: ", self.paths.value(row)));
        self.context.failed_rows.add(1);
        RowState::Failed(format!("{}{}{cause}", line.unwrap_or_default(), path.unwrap_or_default()))
    }

    /// Reads rows until none is left, on one of tokio's blocking threads.
    fn read_rows(self: Arc<Self>) {
        let (context, stopwatch) = (&self.context, Stopwatch::start());
        let (mut files, mut bytes_read) = (0, 0);
        loop {
            let row = self.next_row.fetch_add(1, Ordering::Relaxed);
            if row >= self.states.len() || self.is_cancelled() {
                break;
            }
            if self.errors.is_valid(row) {
                *self.states[row].lock() = self.failure(row, self.errors.value(row));
                continue;
            }
            let start = Instant::now();
            let read = context.resources.files.read(self.paths.value(row));
            if start.elapsed() > SLOW_READ
                && self.readers.fetch_add(1, Ordering::Relaxed) < MAX_READERS
            {
                let job = Arc::clone(&self);
                tokio::task::spawn_blocking(|| job.read_rows());
            }
            match read {
                Ok(bytes) => {
                    (files, bytes_read) = (files + 1, bytes_read + bytes.len());
                    self.accept(row, bytes);
                }
                Err(error) => *self.states[row].lock() = self.failure(row, error),
            }
        }
        context.files_read.add(files);
        context.bytes_read.add(bytes_read);
        context.read_wall_time.add_duration(stopwatch.stop(&[], &context.read_time));
        if let Some(mean_size) = bytes_read.checked_div(files) {
            self.ticket.guess(GUESSED_GROWTH * mean_size * self.states.len());
        }
        if let Some(job) = Arc::into_inner(self) {
            Arc::clone(&job.context.resources).pool.spawn(|| job.finish());
        }
    }

    fn accept(self: &Arc<Self>, row: usize, bytes: Vec<u8>) {
        if let Some(frames) = self.request(row).known_frames(&bytes) {
            *self.states[row].lock() = RowState::Read { bytes, frames };
            return;
        }
        let job = Arc::clone(self);
        self.context.resources.pool.spawn(move || {
            *job.states[row].lock() =
                job.timed(|clock| match job.decode(row, &bytes, clock, |clip| clip.to_vec()) {
                    Ok((values, measures)) => RowState::Decoded { values, measures },
                    Err(error) => job.failure(row, error),
                });
            drop(bytes);
            if let Some(job) = Arc::into_inner(job) {
                job.finish();
            }
        });
    }

    fn timed<T>(&self, work: impl FnOnce(&mut StageClock) -> T) -> T {
        let (context, stopwatch, mut clock) =
            (&self.context, Stopwatch::start(), StageClock::default());
        let result = work(&mut clock);
        let parts = [
            (&context.decode_time, clock.decode),
            (&context.resample_time, clock.resample),
            (&context.features_time, clock.features),
        ];
        stopwatch.stop(&parts, &context.batch_time);
        result
    }

    fn decode<T>(
        &self,
        row: usize,
        bytes: &[u8],
        clock: &mut StageClock,
        extract: impl FnOnce(&mut Clip<'_>) -> T,
    ) -> Result<(T, Measures), pipeline_audio::Error> {
        if self.is_cancelled() {
            return Err(pipeline_audio::Error::Cancelled);
        }
        DECODER.with_borrow_mut(|decoder| {
            let mut clip = decoder.load(bytes, &self.request(row))?;
            let start = Instant::now();
            let result = extract(&mut clip);
            clock.features += start.elapsed();
            clock.decode += clip.decode_time();
            clock.resample += clip.resample_time();
            let measures = Measures {
                frames: clip.frames(),
                sample_rate: clip.sample_rate(),
                num_samples: clip.num_samples(),
            };
            Ok((result, measures))
        })
    }

    /// Runs on the pool, once every row is read or decoded.
    fn finish(mut self) {
        if !self.is_cancelled() {
            let batch = self.write_batch();
            self.ticket.finish(batch);
        }
    }

    fn write_batch(&mut self) -> Result<RecordBatch> {
        let mut states: Vec<RowState> = self.states.drain(..).map(Mutex::into_inner).collect();
        let lengths = states.iter().map(RowState::frames).collect();
        let mut features =
            FeatureColumn::new(&self.context.layout, lengths, &self.context.resources.buffers)?;
        let source_bytes: usize = states.iter().map(RowState::held_bytes).sum();
        let working_bytes = source_bytes + features.bytes();
        self.ticket.measure(working_bytes);

        let chunk = rows_per_task(states.len(), working_bytes);
        let mut work: Vec<_> = states.iter_mut().zip(features.slots()).enumerate().collect();
        work.par_chunks_mut(chunk).with_max_len(1).for_each(|rows| {
            self.timed(|clock| {
                for (row, (state, slot)) in rows {
                    **state = self.write_row(*row, std::mem::take(state), slot, clock);
                }
            });
        });
        self.ticket.release(source_bytes);
        self.columns(&states, features.finish()?)
    }

    fn write_row(
        &self,
        row: usize,
        state: RowState,
        slot: &mut Slot<'_>,
        clock: &mut StageClock,
    ) -> RowState {
        let failure = match state {
            RowState::Read { bytes, .. } => {
                match self.decode(row, &bytes, clock, |clip| clip.write(slot.frames())) {
                    Ok(((), measures)) => {
                        slot.pad();
                        return RowState::Written(measures);
                    }
                    Err(error) => self.failure(row, error),
                }
            }
            RowState::Decoded { values, measures } => {
                slot.frames().copy_from_slice(&values);
                slot.pad();
                return RowState::Written(measures);
            }
            RowState::Failed(_) => state,
            RowState::Unread | RowState::Written(_) => self.failure(row, "the decoder panicked"),
        };
        slot.clear();
        failure
    }

    fn columns(&self, states: &[RowState], features: ArrayRef) -> Result<RecordBatch> {
        let measures = states.iter().map(|state| match state {
            RowState::Written(measures) => Some(measures),
            _ => None,
        });
        let errors = states.iter().map(|state| match state {
            RowState::Failed(message) => Some(message),
            _ => None,
        });
        let mut columns = self.rows.columns().to_vec();
        columns[self.rows.schema_ref().index_of(column::ERROR)?] =
            Arc::new(LargeStringArray::from_iter(errors));
        columns.extend([
            Arc::new(UInt32Array::from_iter(measures.clone().map(|row| Some(row?.sample_rate))))
                as ArrayRef,
            Arc::new(UInt64Array::from_iter(measures.map(|row| Some(row?.num_samples as u64)))),
            Arc::new(UInt64Array::from_iter_values(
                states.iter().map(|state| state.frames() as u64),
            )),
            features,
        ]);
        Ok(RecordBatch::try_new(Arc::clone(&self.context.schema), columns)?)
    }
}
