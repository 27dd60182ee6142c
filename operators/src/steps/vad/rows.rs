//! Listens to batches of rows: one thread opens a batch's files, and the pool hears them.
//!
//! Rows come out in order, in groups of about a megabyte of files. So a long recording goes on
//! alone, and later steps need not wait for the rest of its batch.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::RecordBatch;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::metrics::Time;
use futures::channel::{mpsc, oneshot};
use futures::{Stream, StreamExt, TryStreamExt, future};
use pipeline_audio::Ranged;
use pipeline_datasets::storage::{Reader, Recording};
use pipeline_runtime::backlog::Backlog;
use pipeline_runtime::trace;
use rayon::prelude::*;

use super::listen::{Clip, Heard, Listener};
use super::settings::Vad;
use crate::error::Error;
use crate::resources::Resources;
use crate::row_error::with_named_errors;
use crate::step::StepContext;
use crate::steps::row_source::{FileCounts, ObjectRequests, RowSource};

/// A file up to this size is read at once, so that no thread of the pool waits for it.
const HELD_BYTES: u64 = 1 << 20;
/// A span that starts late in a larger file than this is read by range.
const HELD_BYTES_FOR_OFFSET: u64 = 128 << 10;
const GROUP_BYTES: u64 = 1 << 20;

/// What was made of what a row's audio held, or else the row's whole error.
pub(super) type Outcome<T> = std::result::Result<T, String>;
/// Some rows, and their outcomes.
pub(super) type Group<T> = (RecordBatch, Vec<Outcome<T>>);
/// Keeps what is wanted of a row's activity. It is also given the row's offset in its file.
pub(super) type Digest<T> = fn(&Vad, Heard, f64) -> T;

type Pending<T> = oneshot::Receiver<Result<Group<T>>>;

struct Shared<T> {
    vad: Vad,
    digest: Digest<T>,
    resources: Arc<Resources>,
    counts: FileCounts,
    /// It lets in one group more than there are threads.
    backlog: Arc<Backlog>,
    busy_time: Time,
    cancelled: AtomicBool,
}

struct CancelOnDrop<T>(Arc<Shared<T>>);

impl<T> Drop for CancelOnDrop<T> {
    fn drop(&mut self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }
}

/// Dropping the stream stops the work at the next packet.
pub(super) fn listen_to_rows<T: Send + 'static>(
    vad: Vad,
    input: SendableRecordBatchStream,
    context: &StepContext,
    digest: Digest<T>,
) -> impl Stream<Item = Result<Group<T>>> + Send + use<T> {
    let at_once = context.resources.threads() + 1;
    let guard = CancelOnDrop(Arc::new(Shared {
        vad,
        digest,
        resources: Arc::clone(&context.resources),
        counts: FileCounts::new(context),
        backlog: Backlog::new(0, at_once),
        busy_time: context.busy_time(),
        cancelled: AtomicBool::new(false),
    }));
    let start = move |rows: RecordBatch| {
        let shared = Arc::clone(&guard.0);
        let (queue, pending) = mpsc::unbounded::<Pending<T>>();
        let task = tokio::task::spawn_blocking(move || shared.run_batch(&rows, &queue));
        let panicked = || exec_datafusion_err!("step vad panicked");
        let groups = pending.then(move |group| async move { group.await.map_err(|_| panicked())? });
        let ending = async move { task.await.unwrap_or_else(|_| Err(panicked())).err().map(Err) };
        future::ok(groups.chain(futures::stream::once(ending).filter_map(future::ready)))
    };
    input.map_ok(start).try_buffered(at_once).try_flatten()
}

impl<T: Send> Shared<T> {
    fn run_batch(
        &self,
        rows: &RecordBatch,
        queue: &mpsc::UnboundedSender<Pending<T>>,
    ) -> Result<()> {
        let listener = &Listener::new(&self.vad).map_err(Error::through_plan)?;
        let rows = &with_named_errors(rows)?;
        let storage = &self.resources.storage;
        let ahead = ObjectRequests::default();
        let source = &RowSource::new(rows, storage, &self.counts, HELD_BYTES, ahead);
        let is_wanted = || !self.cancelled.load(Ordering::Relaxed) && !source.has_outage();
        self.resources.pool.in_place_scope(|scope| {
            let mut next = 0;
            while next < rows.num_rows() && is_wanted() {
                let (group, files) = self.open_group(source, next..rows.num_rows());
                next = group.end;
                let permit = self.backlog.enter(1);
                let (sender, pending) = oneshot::channel();
                _ = queue.unbounded_send(pending);
                scope.spawn(move |_| {
                    let hear = |(row, file): (usize, Outcome<Recording>)| {
                        trace::within("vad", || self.hear(listener, source, row, &file?))
                    };
                    let outcomes = group.clone().into_par_iter().zip(files).map(hear).collect();
                    drop(permit);
                    let rows = source
                        .check()
                        .and_then(|()| source.stamp(rows.slice(group.start, group.len())));
                    _ = sender.send(rows.map(|rows| (rows, outcomes)));
                });
            }
        });
        source.check()
    }

    /// Opens the first of `rows`, and as many more as make a group.
    fn open_group(
        &self,
        source: &RowSource<'_>,
        rows: Range<usize>,
    ) -> (Range<usize>, Vec<Outcome<Recording>>) {
        let mut files = Vec::new();
        let mut bytes = 0;
        for row in rows.clone() {
            if bytes >= GROUP_BYTES || source.has_outage() {
                break;
            }
            let file = match source.error(row) {
                Some(error) => Err(error.into()),
                None => (self.open(source, row))
                    .map_err(|error| source.failure(row, source.explain(row, error))),
            };
            bytes += file.as_ref().map_or(0, Ranged::size);
            files.push(file);
        }
        (rows.start..rows.start + files.len(), files)
    }

    fn open(&self, source: &RowSource<'_>, row: usize) -> std::io::Result<Recording> {
        let file = source.open(row)?;
        self.counts.files_read.add(1);
        let most = if source.span(row).offset > 0.0 { HELD_BYTES_FOR_OFFSET } else { HELD_BYTES };
        if file.size() > most {
            return Ok(Recording::new(file));
        }
        Ok(Recording::new(Reader::of_bytes(file.read_range(0..file.size())?.into())))
    }

    fn hear(
        &self,
        listener: &Listener,
        source: &RowSource<'_>,
        row: usize,
        file: &Recording,
    ) -> Outcome<T> {
        let span = source.span(row);
        let clip = Clip {
            file,
            is_remote: source.is_remote(row),
            span,
            channel: source.channel(row),
            cancelled: Some(&self.cancelled),
        };
        let heard = listener.listen_to(&clip, &|time| self.busy_time.add_duration(time));
        self.counts.bytes_read.add(file.bytes_read());
        let heard = file.take_fault().map_or(heard, |fault| Err(source.explain(row, fault)));
        let heard = heard.map_err(|cause| source.failure(row, cause))?;
        Ok((self.digest)(&self.vad, heard, span.offset))
    }
}
