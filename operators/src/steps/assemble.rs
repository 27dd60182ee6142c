//! Makes batches out of rows that were decoded earlier, in a cache or on workers.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::physical_plan::metrics::Time;
use futures::Stream;
use pipeline_runtime::trace;

use crate::columns::BatchStream;
use crate::layout::{FEATURES, FeatureColumn, FeatureView, Layout};
use crate::prefetch::prefetch;
use crate::step::StepContext;
use crate::timing::{Stopwatch, metric};

/// Work on less memory than this is done sooner than it is handed to another thread.
const TASK_BYTES: usize = 256 << 10;

/// The rows of one batch, wherever they lie.
#[derive(Default)]
pub(super) struct Picks {
    sources: Vec<Arc<FeatureView>>,
    /// Each is the index of a source, and a row in that source.
    rows: Vec<(usize, usize)>,
}

impl Picks {
    pub(super) fn push(&mut self, source: &Arc<FeatureView>, row: usize) {
        // Looking back a little finds most repeats, and keeps large batches linear.
        let recent =
            self.sources.iter().rev().take(16).position(|known| Arc::ptr_eq(known, source));
        if recent.is_none() {
            self.sources.push(Arc::clone(source));
        }
        self.rows.push((self.sources.len() - 1 - recent.unwrap_or(0), row));
    }

    fn assemble(
        &self,
        mut features: FeatureColumn,
        schema: SchemaRef,
        time: &Time,
    ) -> Result<RecordBatch> {
        let stopwatch = Stopwatch::start();
        let _span = trace::span("batch");
        for (mut slot, &(source, row)) in features.slots().zip(&self.rows) {
            slot.frames().copy_from_slice(self.sources[source].row(row));
            slot.pad();
        }
        let features = features.finish()?;
        let columns = schema.fields().iter().enumerate().map(|(index, field)| {
            if field.name() == FEATURES {
                return Ok(Arc::clone(&features));
            }
            let parts: Vec<&dyn Array> =
                self.sources.iter().map(|source| source.batch.column(index).as_ref()).collect();
            interleave(&parts, &self.rows)
        });
        let columns = columns.collect::<Result<_, _>>()?;
        stopwatch.stop(&[], time);
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

/// Turns each [`Picks`] into a batch, ahead of the consumer.
pub(super) fn assemble(
    picks: impl Stream<Item = Result<Picks>> + Send + 'static,
    layout: Layout,
    prefetch_bytes: Option<usize>,
    context: StepContext,
) -> BatchStream {
    let limits = context.prefetch_limits(prefetch_bytes);
    let time = context.time(metric::BATCH);
    let StepContext { schema, resources, .. } = context;
    let wanted = layout.clone();
    let batches = prefetch(picks, limits, move |picks, mut ticket| {
        let lengths =
            picks.rows.iter().map(|&(source, row)| picks.sources[source].lengths()[row] as usize);
        let features =
            match FeatureColumn::new(&wanted, lengths.collect(), &resources.batch_buffers) {
                Ok(features) => features,
                Err(error) => return ticket.finish(Err(error)),
            };
        let bytes = features.bytes();
        let schema = Arc::clone(&schema);
        let time = time.clone();
        ticket.measure(bytes);
        let work = move || ticket.finish(picks.assemble(features, schema, &time));
        if bytes <= TASK_BYTES { work() } else { resources.pool.spawn(work) }
    });
    layout.cut_for_destination(batches)
}
