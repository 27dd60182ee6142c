//! Reads a batch's files, with more readers if storage is slow, until every row's length is known.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pipeline_runtime::trace;

use super::rows::Rows;
use super::state::RowState;
use crate::layout::Destination;
use crate::timing::Stopwatch;

/// A read from the page cache takes far less. Two such reads in a row are no accident of
/// scheduling, and bring in more readers to hide the storage's latency.
const SLOW_READ: Duration = Duration::from_micros(200);
const EXTRA_READERS: usize = 7;
/// A table's batch is read a part at a time. A part has about this much of files, and of features.
const PART_FILE_BYTES: usize = 32 << 20;
const PART_FEATURE_BYTES: usize = 48 << 20;

/// Returns how many of the first rows now have a known length, or have failed. That is all of them,
/// unless the batch is for a table.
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
            let stopwatch = Stopwatch::start();
            let _span = trace::span("read");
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
