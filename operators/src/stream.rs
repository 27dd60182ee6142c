use std::pin::Pin;
use std::task::{Context, Poll, ready};

use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use futures::{Stream, StreamExt, TryStreamExt};

use crate::batch::Batch;
use crate::error::{Error, Result};
use crate::nodes::Plan;
use crate::report::Report;

/// A running plan's batches, in order. It ends at the first error. Dropping it cancels the work.
pub struct Batches {
    plan: Plan,
    /// `None` once it has ended.
    stream: Option<SendableRecordBatchStream>,
    /// The workers and the cache that it reads from, which must outlive a dropped pipeline.
    _sources: Box<dyn Send>,
}

impl Batches {
    pub(crate) fn new(
        plan: Plan,
        stream: SendableRecordBatchStream,
        sources: Box<dyn Send>,
    ) -> Self {
        Self { plan, stream: Some(stream), _sources: sources }
    }

    /// Reads any batches that are left, and says what each stage did and where.
    ///
    /// # Errors
    /// If the plan fails, or a worker's metrics don't arrive.
    pub async fn report(mut self) -> Result<Report> {
        while self.try_next().await?.is_some() {}
        Report::of(&self.plan).await
    }
}

impl Stream for Batches {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let mut next = ready!(stream.poll_next_unpin(context));
        // When a worker dies, the cluster library's own error may overtake ours, which names it.
        if matches!(next, Some(Err(_)))
            && let Poll::Ready(named @ Some(Err(DataFusionError::Context(..)))) =
                stream.poll_next_unpin(context)
        {
            next = named;
        }
        if !matches!(next, Some(Ok(_))) {
            self.stream = None;
        }
        Poll::Ready(next.map(|batch| batch.map(Batch::new).map_err(Error::from_engine)))
    }
}
