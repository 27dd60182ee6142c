//! A flow that is running, as its consumer sees it.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::StreamExt;
use parking_lot::Mutex;
use pipeline_runtime::process::now;

use super::Engine;
use super::delivery::{FinishedPlans, Outlet};
use super::report::Report;
use super::results::{AudioChunk, RowResult};
use crate::columns::BatchStream;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::step::node::Plan;

/// A running flow's rows. It ends at the first error. Dropping it cancels the work.
pub struct Run {
    /// `None` once it has ended.
    stream: Option<BatchStream>,
    /// The plan on the client that joins the pieces, if there is one.
    pub(super) head: Option<Plan>,
    plans: FinishedPlans,
    pub(super) schema: Option<SchemaRef>,
    pub(super) progress: Arc<Mutex<Progress>>,
    /// The names of its steps, for its report.
    pub(super) titles: Vec<String>,
    /// As [`now`] has it.
    pub(super) started_at: u64,
    /// The workers and the cache that it reads from must outlive the caller's own engine.
    _engine: Engine,
}

/// Starts `work`, and gives what it sends. It waits while so many `batches` are unread.
pub(super) fn spawn<F: Future<Output = Result<()>> + Send + 'static>(
    batches: usize,
    plans: &FinishedPlans,
    work: impl FnOnce(Outlet) -> F,
) -> BatchStream {
    // The batches carry their own schema.
    let mut builder =
        RecordBatchReceiverStreamBuilder::new(Arc::new(Schema::empty()), batches.max(1));
    let work = work(Outlet { sender: builder.tx(), plans: Arc::clone(plans) });
    builder.spawn(async move { work.await.map_err(Error::through_plan) });
    builder.build().boxed()
}

impl Run {
    /// `start` is given the list that finished plans go on.
    pub(super) fn start(
        engine: &Engine,
        start: impl FnOnce(&FinishedPlans) -> Result<BatchStream>,
    ) -> Result<Self> {
        let started_at = now();
        let plans = FinishedPlans::default();
        let stream = Some(start(&plans)?);
        Ok(Self {
            stream,
            head: None,
            plans,
            schema: None,
            progress: Arc::default(),
            titles: Vec::new(),
            started_at,
            _engine: engine.clone(),
        })
    }

    /// The columns of a [table](pipeline_flow::Sink::Table), even if it has no rows. `None` for other sinks.
    pub fn schema(&self) -> Option<SchemaRef> {
        self.schema.clone()
    }

    /// How far a table has got. Other sinks count nothing.
    pub fn progress(&self) -> Progress {
        *self.progress.lock()
    }

    /// [`Run::progress`], for while the run is being read.
    pub fn watch(&self) -> impl Fn() -> Progress + Clone + Send + Sync + use<> {
        let progress = Arc::clone(&self.progress);
        move || *progress.lock()
    }

    pub(crate) fn poll_batch(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<RecordBatch>>> {
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let next = ready!(stream.poll_next_unpin(context));
        if !matches!(next, Some(Ok(_))) {
            self.stream = None;
        }
        Poll::Ready(next.map(|rows| rows.map_err(Error::from_engine)))
    }

    /// The next rows, as Arrow columns.
    ///
    /// # Errors
    /// If the work fails. A bad row is no error: it has its cause in its `error` column.
    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        std::future::poll_fn(|context| self.poll_batch(context)).await.transpose()
    }

    /// The next rows of a flow that ends in [rows](pipeline_flow::Sink::Rows), with their times.
    ///
    /// # Errors
    /// As for [`Run::next_batch`], and if the flow has another sink.
    pub async fn next_results(&mut self) -> Result<Option<Vec<RowResult>>> {
        let rows = self.next_batch().await?;
        rows.map(|rows| RowResult::all(&rows, self.started_at).map_err(Error::from_engine))
            .transpose()
    }

    /// The next audio of a flow that ends in [chunks](pipeline_flow::Sink::Chunks).
    ///
    /// # Errors
    /// As for [`Run::next_batch`], and if the flow has another sink.
    pub async fn next_chunks(&mut self) -> Result<Option<Vec<AudioChunk>>> {
        let chunks = self.next_batch().await?;
        chunks.map(|chunks| AudioChunk::all(&chunks).map_err(Error::from_engine)).transpose()
    }

    /// Reads any rows that are left, and says what each step did and where.
    ///
    /// # Errors
    /// If the work fails, or a worker's metrics don't arrive.
    pub async fn report(mut self) -> Result<Report> {
        while self.next_batch().await?.is_some() {}
        let (report, plans) = std::mem::take(&mut *self.plans.lock().await);
        report.finish(self.head.as_ref(), &Vec::from(plans), &self.titles).await
    }
}
