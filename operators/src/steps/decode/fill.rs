//! Makes the output batch of rows whose lengths are known: their features, and their other columns.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, LargeStringArray, ListArray, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::datatypes::UInt64Type;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::trace;

use super::MEASURES;
use super::context::DecodeContext;
use super::rows::Rows;
use super::state::RowState;
use crate::columns::{named, set};
use crate::layout::{FeatureColumn, Slot};
use crate::prefetch::Ticket;

/// Less audio than this is decoded sooner than it is handed to another thread.
const TASK_FRAMES: usize = 400;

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
    if rows.has_long_rows(states) {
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

/// Lays the batch out anew, since a long row decoded to another length than its header gave.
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
                .filter(|joined| !joined.is_empty())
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
        let lists = measures
            .clone()
            .map(|row| Some(row?.voice_lengths.iter().map(|&len| Some(len as u64))));
        columns.push(Arc::new(ListArray::from_iter_primitive::<UInt64Type, _, _>(lists)));
    }
    if context.writer.is_some() {
        columns.push(Arc::new(UInt64Array::from_iter(measures.map(|row| row?.encoded_file))));
    }
    Ok(RecordBatch::try_new(Arc::clone(&context.schema), columns)?)
}
