//! Cuts a plan's rows into blocks, keeps a function's processes supplied, and sends again whatever
//! they hand back.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::error::Result;
use datafusion::physical_plan::metrics::Count;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use pipeline_runtime::models::{Delivery, Route, RowOutput, ServedModel, Sink};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::Function;
use super::block::{Block, Reply, Stretch, sent_bytes};
use super::in_place::with_replacements;
use crate::columns::{BatchStream, slices};
use crate::results::{Given, Results};
use crate::step::{Step, StepContext};

/// A block takes about this long, so that slow rows spread over the processes and show in progress.
const BLOCK_SECONDS: f64 = 0.05;
/// Larger blocks save no more time, and their dicts leave the cache.
const MOST_BLOCK_ROWS: usize = 4096;
const MOST_BLOCK_BYTES: usize = 4 << 20;
const GROWTH: usize = 8;
/// A block that fails whole is sent again in so many parts. Each round may cost a new process.
const PARTS_AFTER_FAILURE: usize = 8;

/// Some rows' way through the function. It gives them once their first block has been answered.
type Attempt = BoxFuture<'static, Result<BatchStream>>;

pub(super) struct Queueing {
    function: Arc<Function>,
    served: Arc<ServedModel>,
    /// The blocks that are under way at once.
    window: usize,
    failed_rows: Count,
    dropped_rows: Count,
}

impl Queueing {
    /// Waits until the function has loaded.
    pub(super) async fn start(
        function: Arc<Function>,
        served: Arc<ServedModel>,
        context: &StepContext,
    ) -> Result<Arc<Self>> {
        let (info, replicas) = served.ready().await?;
        let is_elastic = function.infer.spec.is_elastic();
        let processes = if is_elastic { context.resources.threads() } else { replicas };
        Ok(Arc::new(Self {
            function,
            served,
            window: 2 * processes * info.streams,
            failed_rows: context.metric().counter("failed_rows", 0),
            dropped_rows: context.metric().counter("dropped_rows", 0),
        }))
    }

    pub(super) fn work_on(self: Arc<Self>, input: BatchStream) -> BatchStream {
        let input = match self.asked_batch() {
            Some(size) => in_multiples_of(size, input),
            None => input,
        };
        let window = self.window;
        let cut = move |rows| {
            ready(Arc::clone(&self).attempts(rows).map(|all| stream::iter(all.map(Ok))))
        };
        in_order(input.and_then(cut).try_flatten(), window)
    }

    /// The size that the user has given a function of batches.
    fn asked_batch(&self) -> Option<usize> {
        let spec = &self.function.infer.spec;
        spec.batch_size.filter(|_| !spec.is_row_function())
    }

    /// Each block is cut only when it is wanted, and so by the latest times.
    fn attempts(self: Arc<Self>, mut rest: RecordBatch) -> Result<impl Iterator<Item = Attempt>> {
        let fitting = MOST_BLOCK_BYTES * rest.num_rows() / sent_bytes(&rest)?.max(1);
        let least = self.function.infer.info.batch_size;
        Ok(std::iter::from_fn(move || {
            let paced = self.served.block_rows.load(Ordering::Relaxed).max(least).min(fitting);
            let count = self.asked_batch().unwrap_or(paced.max(1)).min(rest.num_rows());
            let rows = rest.slice(0, count);
            rest = rest.slice(count, rest.num_rows() - count);
            (count > 0).then(|| Arc::clone(&self).attempt(rows))
        }))
    }

    fn attempt(self: Arc<Self>, rows: RecordBatch) -> Attempt {
        async move {
            let block = Block::new(rows);
            if block.len() == 0 {
                return self.finished(&block.rows, block.without_results(&self.function, None)?);
            }
            let mut output = self.answer(&block).await?;
            let next: Vec<Box<dyn Iterator<Item = Attempt> + Send>> = match output.error.take() {
                cause @ Some(_) if block.len() == 1 => {
                    return self
                        .finished(&block.rows, block.without_results(&self.function, cause)?);
                }
                Some(_) => {
                    let size = block.rows.num_rows().div_ceil(PARTS_AFTER_FAILURE);
                    let queueing = Arc::clone(&self);
                    let again = move |rows| Arc::clone(&queueing).attempt(rows);
                    vec![Box::new(slices(block.rows, size).map(again))]
                }
                None => {
                    let reply = Reply::of(&mut output)?;
                    self.note_time(&reply);
                    let secrets = &self.served.secrets;
                    let stretches =
                        block.stretches(&self.function, &reply, &output.data, secrets)?;
                    stretches
                        .into_iter()
                        .map(|stretch| self.go_on(stretch))
                        .collect::<Result<_>>()?
                }
            };
            Ok(in_order(stream::iter(next.into_iter().flatten().map(Ok)), self.window))
        }
        .boxed()
    }

    fn go_on(
        self: &Arc<Self>,
        stretch: Stretch,
    ) -> Result<Box<dyn Iterator<Item = Attempt> + Send>> {
        Ok(match stretch {
            Stretch::Done(rows, given) => {
                Box::new(std::iter::once(ready(self.finished(&rows, given)).boxed()))
            }
            Stretch::Again(rows) => Box::new(Arc::clone(self).attempts(rows)?),
        })
    }

    async fn answer(&self, block: &Block) -> Result<RowOutput> {
        let (consumer, deliveries) = unbounded_channel();
        let sink = Sink::new(0, Route::Memory, consumer);
        self.served.submit(vec![block.queued(
            &self.function,
            self.served.reserve_keys(1),
            sink,
        )?]);
        let mut waiting = Waiting { served: &self.served, deliveries, has_ended: false };
        let delivery = waiting.deliveries.recv().await;
        waiting.has_ended = true;
        match delivery {
            Some(Delivery::End(_, output)) => Ok(output?),
            _ => Err(self.served.failure().await.into()),
        }
    }

    fn note_time(&self, reply: &Reply) {
        let in_time = (reply.rows as f64 * BLOCK_SECONDS / reply.seconds) as usize;
        let grown = self.served.block_rows.load(Ordering::Relaxed).max(GROWTH * reply.rows);
        self.served.block_rows.store(in_time.min(grown).min(MOST_BLOCK_ROWS), Ordering::Relaxed);
    }

    fn finished(&self, rows: &RecordBatch, given: Given) -> Result<BatchStream> {
        let results = Results::new(rows, &self.function.label(), self.function.rows(), given)?;
        self.failed_rows.add(results.failed_rows);
        self.dropped_rows.add(results.dropped_rows);
        let input = rows.schema();
        let batches = results.into_batches().map(move |made| with_replacements(&input, made?));
        Ok(stream::iter(batches).boxed())
    }
}

fn in_order(
    attempts: impl Stream<Item = Result<Attempt>> + Send + 'static,
    window: usize,
) -> BatchStream {
    attempts.try_buffered(window).try_flatten().boxed()
}

/// Joins batches, so that each but the last has a multiple of `size` rows.
fn in_multiples_of(size: usize, input: BatchStream) -> BatchStream {
    let next = move |(mut input, mut held): (stream::Fuse<BatchStream>, Vec<RecordBatch>)| async move {
        while held.iter().map(RecordBatch::num_rows).sum::<usize>() < size
            && let Some(rows) = input.try_next().await?
        {
            held.push(rows);
        }
        let Some(first) = held.first() else { return Ok(None) };
        let all = concat_batches(first.schema_ref(), &held)?;
        let spare = if all.num_rows() > size { all.num_rows() % size } else { 0 };
        let count = all.num_rows() - spare;
        let held = Vec::from_iter((spare > 0).then(|| all.slice(count, spare)));
        Ok(Some((all.slice(0, count), (input, held))))
    };
    stream::try_unfold((input.fuse(), Vec::new()), next).boxed()
}

/// Dropping it before its block has ended cancels that block.
struct Waiting<'a> {
    served: &'a ServedModel,
    deliveries: UnboundedReceiver<Delivery>,
    has_ended: bool,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.deliveries.close();
            self.served.abandon();
        }
    }
}
