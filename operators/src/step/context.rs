//! What a running step has to work with.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, Time};

use super::meter::Meters;
use crate::prefetch::Limits;
use crate::resources::Resources;
use crate::timing::metric;

/// With this many batches in flight for each thread, none runs out of work.
const BATCHES_PER_THREAD: usize = 4;

/// The process that a [`Step`](super::Step) runs in, and its place in the plan.
#[derive(Clone)]
pub struct StepContext {
    pub(crate) schema: SchemaRef,
    pub(crate) resources: Arc<Resources>,
    pub(crate) metrics: ExecutionPlanMetricsSet,
    /// Those of this step and of the ones before it.
    pub(crate) meters: Arc<Meters>,
}

impl StepContext {
    /// The columns that the step has said it gives.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// Makes a metric, which printed plans show on the step's line.
    pub fn metric(&self) -> MetricBuilder<'_> {
        MetricBuilder::new(&self.metrics)
    }

    /// Makes a metric that adds up times.
    pub fn time(&self, name: &'static str) -> Time {
        self.metric().subset_time(name, 0)
    }

    /// Makes a metric that counts towards the step's time in a summary. It is for work on other
    /// threads, since what the step does while it is being asked for rows is counted already.
    pub fn busy_time(&self) -> Time {
        self.time(metric::BUSY_TIME)
    }

    /// The most batches that a step works on at once.
    pub(crate) fn prefetch_batches(&self) -> usize {
        BATCHES_PER_THREAD * self.resources.threads()
    }

    pub(crate) fn prefetch_limits(&self, bytes: Option<usize>) -> Limits {
        Limits {
            bytes: bytes.unwrap_or_else(|| self.resources.default_prefetch_bytes()),
            batches: self.prefetch_batches(),
            peak_bytes: self.metric().gauge("peak_prefetch_bytes", 0),
        }
    }
}
