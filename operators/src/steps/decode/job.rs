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

use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;

use super::context::DecodeContext;
use super::fill::make_part;
use super::parts::{self, needs_parts};
use super::read::read;
use super::rows::Rows;
use super::state::RowState;
use crate::layout::{Destination, FeatureColumn};
use crate::prefetch::Ticket;
use crate::steps::row_source::ObjectRequests;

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
        return parts::deliver(&rows, input, &mut states, ready, ticket);
    }
    let lengths = states.iter().map(RowState::frames_in_batch).collect();
    let pool = &context.resources.batch_buffers;
    let features = rows.check().and_then(|()| FeatureColumn::new(&context.layout, lengths, pool));
    let batch = features
        .and_then(|features| make_part(&rows, input, &mut states, 0, features, Some(&mut ticket)));
    ticket.finish(batch);
}
