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
//! A long row is only measured at first. A batch that has such rows, or is too large to deliver at
//! once, is cut into parts. Each waits for its share of the [budget](pipeline_runtime::budget), and
//! is then made on a thread of its own, so that as many long rows are decoded at once as fit.

use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use datafusion::common::resources_err;
use datafusion::error::Result;
use pipeline_runtime::budget::{Grant, Need};
use pipeline_runtime::buffers::is_affordable;

use super::context::DecodeContext;
use super::fill::make_part;
use super::read::read;
use super::rows::Rows;
use super::state::RowState;
use crate::layout::{Destination, FeatureColumn};
use crate::prefetch::Ticket;
use crate::steps::row_source::ObjectRequests;

/// A table's batch of short rows is made whole up to this size: 32 clips of 30 s, in 80 bands.
const WHOLE_BATCH_BYTES: usize = 32 << 20;
/// A part is small enough for several to be under way.
const PART_BYTES: usize = 16 << 20;

pub(super) fn run(
    context: &DecodeContext,
    input: &RecordBatch,
    requests: ObjectRequests,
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
        return deliver_parts(&rows, input, &mut states, ready, ticket);
    }
    let lengths = states.iter().map(RowState::frames_in_batch).collect();
    let pool = &context.resources.batch_buffers;
    let features = rows.check().and_then(|()| FeatureColumn::new(&context.layout, lengths, pool));
    let batch = features
        .and_then(|features| make_part(&rows, input, &mut states, 0, features, Some(&mut ticket)));
    ticket.finish(batch);
}

fn needs_parts(rows: &Rows<'_>, states: &[RowState]) -> bool {
    let bytes: usize = states.iter().map(|state| rows.output_bytes(state)).sum();
    let is_table = rows.context.layout.destination == Destination::Table;
    rows.has_long_rows(states) || is_table && bytes > WHOLE_BATCH_BYTES
}

/// How many of the rows that have been read go into the next part. Only a table's batch is
/// cut, so any other has one part.
fn part_len(rows: &Rows<'_>, states: &mut [RowState], first_row: usize) -> usize {
    if rows.context.layout.destination != Destination::Table {
        return states.len();
    }
    let mut total = 0;
    for (index, state) in states.iter_mut().enumerate() {
        rows.fail_if_too_large(first_row + index, state);
        let bytes = rows.output_bytes(state) + rows.working_bytes(state);
        if index > 0 && (total >= PART_BYTES || bytes >= PART_BYTES) {
            return index;
        }
        total += bytes;
    }
    states.len()
}

/// Makes the batch, part by part. The first `ready` of the `states` have been read.
fn deliver_parts(
    rows: &Rows<'_>,
    input: &RecordBatch,
    mut states: &mut [RowState],
    mut ready: usize,
    mut ticket: Ticket,
) {
    let cancelled = ticket.cancelled();
    let held_bytes = |states: &[RowState]| states.iter().map(RowState::held_bytes).sum();
    ticket.share_budget();
    std::thread::scope(|threads| {
        loop {
            let first_row = input.num_rows() - states.len();
            if ready == 0 {
                ready = read(rows, states, first_row);
            }
            if cancelled.load(Ordering::Relaxed) {
                return;
            }
            if let Err(error) = rows.check() {
                return ticket.finish(Err(error));
            }
            ticket.measure(held_bytes(states));
            let len = part_len(rows, &mut states[..ready], first_row);
            let (part, rest) = std::mem::take(&mut states).split_at_mut(len);
            states = rest;
            ready -= len;
            // From here on, the part's grant counts what it holds.
            ticket.release(held_bytes(part));
            let (grant, features) = match make_room(rows, part, first_row, &ticket) {
                Ok(Some(room)) => room,
                Ok(None) => return,
                Err(error) => return ticket.finish(Err(error)),
            };
            let make = move || {
                rows.reopen_objects(part, first_row);
                make_part(rows, input, part, first_row, features, None)
            };
            if states.is_empty() {
                return ticket.last_part(grant).finish(make());
            }
            let delivery = ticket.part(grant);
            let thread = std::thread::Builder::new().name("decode-part".into());
            if let Err(error) = thread.spawn_scoped(threads, move || delivery.finish(make())) {
                return ticket.finish(Err(error.into()));
            }
        }
    });
}

/// Waits for the budget, and allocates the part's features. A row that the machine has no room for
/// is failed. Returns `None` once the plan is cancelled.
fn make_room(
    rows: &Rows<'_>,
    part: &mut [RowState],
    first_row: usize,
    ticket: &Ticket,
) -> Result<Option<(Grant, FeatureColumn)>> {
    let layout = &rows.context.layout;
    let mut is_exclusive = false;
    loop {
        let lengths: Vec<usize> = part.iter().map(RowState::frames_in_batch).collect();
        let besides = |state: &RowState| {
            let apart = state.format_apart().map_or(0, |_| rows.output_bytes(state));
            state.held_bytes() + rows.working_bytes(state) + apart
        };
        let bytes =
            FeatureColumn::bytes_for(layout, &lengths)? + part.iter().map(besides).sum::<usize>();
        let need = Need { bytes, taker: rows.context.taker(), is_exclusive };
        let Some(grant) = ticket.grant(need) else { return Ok(None) };
        rows.context.resources.free_idle_buffers_if_short();
        let pool = &rows.context.resources.batch_buffers;
        if is_affordable(bytes)
            && let Ok(features) = FeatureColumn::snug(layout, lengths, pool)
        {
            return Ok(Some((grant, features)));
        }
        if !is_exclusive {
            is_exclusive = true;
            continue;
        }
        let largest =
            (first_row..).zip(part.iter_mut()).max_by_key(|(_, state)| rows.output_bytes(state));
        let is_table = layout.destination == Destination::Table;
        match largest {
            Some((row, state))
                if rows.is_long(state)
                    && (is_table || !is_affordable(rows.output_bytes(state))) =>
            {
                let megabytes = rows.output_bytes(state).div_ceil(1_000_000);
                let cause = format!(
                    "out of memory: its output needs {megabytes} MB; cut it up with --segment"
                );
                *state = rows.failure(row, cause);
            }
            _ => return resources_err!("there is no memory for a batch"),
        }
    }
}
