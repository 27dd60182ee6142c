//! One batch, from paths to features. A blocking tokio thread reads the files and leads the job.
//!
//! ```text
//!             ┌─ length certain (PCM) ───────────┐             ┌─ decode into place (rayon)
//! read file ──┤                                  ├─ lay out ───┤
//!             └─ otherwise: decode now (rayon) ──┘             └─ copy into place
//! ```
//!
//! A padded batch can't be laid out until every length is known. Compressed files only give
//! theirs by being decoded, and beside that a copy is free. PCM files wait for their place.
//! The pool's threads never wait for each other, so they take up batches strictly in order.
//!
//! A long row is only measured at first. [`super::parts`] finds room for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{
    ArrayRef, AsArray, LargeStringArray, ListArray, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::datatypes::UInt64Type;
use datafusion::error::Result;
use parking_lot::Mutex;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;

use super::MEASURES;
use super::parts::{self, has_long_rows, needs_parts};
use super::row::{DecodeContext, Rows};
use super::state::RowState;
use crate::columns::{named, set};
use crate::layout::{Destination, FeatureColumn, Slot};
use crate::prefetch::Ticket;
use crate::steps::row_source::Requests;
use crate::timing::Stopwatch;
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::trace;

/// A read from the page cache takes far less. Two such reads in a row are no accident of
/// scheduling, and bring in more readers to hide the storage's latency.
const SLOW_READ: Duration = Duration::from_micros(200);
const EXTRA_READERS: usize = 7;
/// Less audio than this is decoded sooner than it is handed to another thread.
const TASK_FRAMES: usize = 400;
/// Of a batch for a table, the rows that are read at once have about this much of files, and of features.
const PART_FILE_BYTES: usize = 32 << 20;
const PART_FEATURE_BYTES: usize = 48 << 20;

pub(super) fn run(
    context: &DecodeContext,
    input: &RecordBatch,
    requests: Requests,
    mut ticket: Ticket,
) {
    let cancelled = ticket.cancelled();
    let rows = Rows::new(context, input, requests, &cancelled);
    let mut states: Vec<RowState> = (0..input.num_rows()).map(|_| RowState::Unread).collect();
    if context.layout.destination == Destination::Table {
        ticket.share_budget();
    }
    let ready = read(&rows, &mut states, 0);
    if cancelled.load(Ordering::Relaxed) {
        return;
    }
    if ready < states.len() || needs_parts(&rows, &states) {
        return parts::deliver(&rows, input, &mut states, ready, ticket);
    }
    let lengths = states.iter().map(RowState::frames_in_batch).collect();
    let pool = &context.resources.batch_buffers;
    let features = rows.check().and_then(|()| FeatureColumn::new(&context.layout, lengths, pool));
    let batch = features
        .and_then(|features| make_part(&rows, input, &mut states, 0, features, Some(&mut ticket)));
    ticket.finish(batch);
}

/// Fills `features` with the rows of `input` that `states` describe. Their memory is counted by the
/// `ticket`, unless they have a grant.
pub(super) fn make_part(
    rows: &Rows<'_>,
    input: &RecordBatch,
    states: &mut [RowState],
    first_row: usize,
    mut features: FeatureColumn,
    mut ticket: Option<&mut Ticket>,
) -> Result<RecordBatch> {
    let held_bytes = states.iter().map(RowState::held_bytes).sum();
    if let Some(ticket) = &mut ticket {
        ticket.measure(held_bytes + features.bytes());
    }
    write(rows, states, first_row, &mut features);
    if has_long_rows(rows, states) {
        features = lay_out_again(rows, states, first_row, features)?;
        write(rows, states, first_row, &mut features);
    }
    if let Some(ticket) = ticket {
        ticket.release(held_bytes);
    }
    rows.check()?;
    let part = input.slice(first_row, states.len());
    rows.source.stamp(columns(rows.context, &part, states, features.finish()?)?)
}

/// For the rare long row that decoded to another length than its header gave.
fn lay_out_again(
    rows: &Rows<'_>,
    states: &mut [RowState],
    first_row: usize,
    mut old: FeatureColumn,
) -> Result<FeatureColumn> {
    for ((row, state), mut slot) in (first_row..).zip(states.iter_mut()).zip(old.slots()) {
        match state {
            RowState::Written(measures) => {
                let mut values = Pooled::exact(slot.frames().len())?;
                values.copy_from_slice(slot.frames());
                *state = RowState::Decoded(values, measures.clone());
            }
            _ => rows.fail_if_too_large(row, state),
        }
    }
    drop(old);
    let lengths = states.iter().map(RowState::frames_in_batch).collect();
    FeatureColumn::snug(&rows.context.layout, lengths, &rows.context.resources.batch_buffers)
}

/// Leaves the first so many rows with a known length, or failed. Only a table's stops early.
pub(super) fn read(rows: &Rows<'_>, states: &mut [RowState], first_row: usize) -> usize {
    let context = rows.context;
    let is_unread = |state: &RowState| matches!(state, RowState::Unread);
    let unread: Vec<_> =
        (first_row..).zip(states.iter_mut()).filter(|(_, state)| is_unread(state)).collect();
    let unread = Mutex::new(unread.into_iter());
    rows.fetched_bytes.store(0, Ordering::Relaxed);
    rows.decoded_bytes.store(0, Ordering::Relaxed);
    let is_beyond_part = |row: usize, bytes: &AtomicUsize, limit: usize| {
        context.layout.destination == Destination::Table
            && row > first_row
            && bytes.load(Ordering::Relaxed) >= limit
    };
    let next = || {
        let is_wanted = |(row, _): &(usize, _)| {
            !rows.is_cancelled() && !is_beyond_part(*row, &rows.fetched_bytes, PART_FILE_BYTES)
        };
        unread.lock().next().filter(is_wanted)
    };

    context.resources.pool.in_place_scope(|pool| {
        // Reads until `should_stop`, which is told how long each read took.
        let read_rows = |should_stop: &mut dyn FnMut(Duration) -> bool| {
            let (stopwatch, _span) = (Stopwatch::start(), trace::span("read"));
            while let Some((row, state)) = next() {
                let start = Instant::now();
                *state = rows.fetch(row);
                // Objects are requested ahead, so more readers would only wait too.
                let is_last = !rows.source.is_requested_ahead(row) && should_stop(start.elapsed());
                if matches!(state, RowState::Undecoded { .. }) {
                    // A small file can hold hours. Once a part is full, the rest are put back.
                    pool.spawn(move |_| {
                        match is_beyond_part(row, &rows.decoded_bytes, PART_FEATURE_BYTES) {
                            true => *state = RowState::Unread,
                            false => rows.timed(|clock| rows.decode(row, state, clock)),
                        }
                    });
                }
                if is_last {
                    break;
                }
            }

            context.read_wall_time.add_duration(stopwatch.stop(&[], &context.read_time));
        };
        let mut was_slow = false;
        read_rows(&mut |took| std::mem::replace(&mut was_slow, took > SLOW_READ) && was_slow);
        let left = unread.lock().len();
        if left > 0 && was_slow {
            std::thread::scope(|readers| {
                for _ in 0..EXTRA_READERS.min(left - 1) {
                    // If no thread can be had, the others do its part.
                    _ = std::thread::Builder::new()
                        .spawn_scoped(readers, || read_rows(&mut |_| false));
                }
                read_rows(&mut |_| false);
            });
        }
    });
    drop(unread);
    states.iter().position(is_unread).unwrap_or(states.len())
}

fn write(rows: &Rows<'_>, states: &mut [RowState], first_row: usize, features: &mut FeatureColumn) {
    let frames: usize = states.iter().map(RowState::frames).sum();
    let rows_per_task = (states.len() * TASK_FRAMES).div_ceil(frames.max(1));
    let work = (first_row..).zip(states.iter_mut().zip(features.slots()));
    let (mut to_decode, mut to_copy): (Vec<_>, Vec<_>) = work.partition(|(_, (state, _))| {
        matches!(state, RowState::Sized { .. } | RowState::Stored(_) | RowState::Long(_))
    });
    let write_rows = |work: &mut [(usize, (&mut RowState, Slot<'_>))]| {
        rows.timed(|clock| {
            work.iter_mut().for_each(|(row, (state, slot))| rows.write(*row, state, slot, clock))
        });
    };
    rows.context.resources.pool.in_place_scope(|pool| {
        for task in to_decode.chunks_mut(rows_per_task) {
            pool.spawn(|_| write_rows(task));
        }
        // On the pool, these would queue behind the decoding of later batches.
        trace::within("batch", || write_rows(&mut to_copy));
    });
}

fn columns(
    context: &DecodeContext,
    input: &RecordBatch,
    states: &[RowState],
    features: ArrayRef,
) -> Result<RecordBatch> {
    let measures = states.iter().map(|state| match state {
        RowState::Written(measures) => Some(measures),
        _ => None,
    });
    let errors = states.iter().map(|state| match state {
        RowState::Failed(message) => Some(message),
        _ => None,
    });
    let mut columns = named(input);
    set(&mut columns, column::ERROR, Arc::new(LargeStringArray::from_iter(errors)));
    if let Some(earlier) = input.column_by_name(WARNING)
        && measures.clone().flatten().any(|row| row.warning.is_some())
    {
        let both = earlier.as_string::<i64>().iter().zip(measures.clone()).map(|(earlier, row)| {
            let ours = row.and_then(|row| row.warning.as_deref());
            Some(earlier.into_iter().chain(ours).collect::<Vec<_>>().join("; "))
                .filter(|it| !it.is_empty())
        });
        set(&mut columns, WARNING, Arc::new(LargeStringArray::from_iter(both)));
    }
    columns.retain(|(name, _)| !MEASURES.contains(&name.as_str()));
    let mut columns: Vec<ArrayRef> = columns.into_iter().map(|(_, array)| array).collect();
    columns.extend([
        Arc::new(UInt32Array::from_iter(measures.clone().map(|row| Some(row?.sample_rate))))
            as ArrayRef,
        Arc::new(UInt64Array::from_iter(measures.clone().map(|row| Some(row?.num_samples as u64)))),
        Arc::new(UInt64Array::from_iter_values(states.iter().map(|state| state.frames() as u64))),
        features,
    ]);
    if context.is_voice {
        let lists =
            measures.clone().map(|row| Some(row?.voice_lengths.iter().map(|&it| Some(it as u64))));
        columns.push(Arc::new(ListArray::from_iter_primitive::<UInt64Type, _, _>(lists)));
    }
    if context.writer.is_some() {
        columns.push(Arc::new(UInt64Array::from_iter(measures.map(|row| row?.encoded_file))));
    }
    Ok(RecordBatch::try_new(Arc::clone(&context.schema), columns)?)
}
