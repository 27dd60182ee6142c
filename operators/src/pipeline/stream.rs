//! A run, as a stream of padded batches.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::Stream;

use super::batch::Batch;
use super::cluster::Cluster;
use crate::engine::{Report, Run};
use crate::error::Result;

/// A running plan's batches, in order. It ends at the first error. Dropping it cancels the work.
pub struct Batches {
    run: Run,
    /// Workers that were started for a pipeline must outlive it while its batches are read.
    _cluster: Option<Cluster>,
}

/// The run must be of a flow that ends in [batches](pipeline_flow::Sink::Batches).
impl From<Run> for Batches {
    fn from(run: Run) -> Self {
        Self { run, _cluster: None }
    }
}

impl Batches {
    pub(super) fn keeping(self, cluster: Option<Cluster>) -> Self {
        Self { _cluster: cluster, ..self }
    }

    /// Reads any batches that are left, and says what each stage did and where.
    ///
    /// # Errors
    /// If the plan fails, or a worker's metrics don't arrive.
    pub async fn report(self) -> Result<Report> {
        self.run.report().await
    }
}

impl Stream for Batches {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.run.poll_batch(context).map_ok(Batch::new)
    }
}
