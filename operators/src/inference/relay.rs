//! Passes decoded rows from some workers to a model on another.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result as PlanResult;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Inference, PIECE_ROWS};
use crate::layout::FeatureView;
use crate::nodes::BatchStream;

/// A piece of long clips ends with the row that takes it past this.
const PIECE_BYTES: usize = 32 << 20;

/// The network brings large rows one by one, and a plan for each would leave the model's batches empty.
fn in_pieces(decoded: BatchStream, piece_rows: usize) -> BatchStream {
    let next = move |mut decoded: stream::Fuse<BatchStream>| async move {
        let (mut parts, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < piece_rows
            && bytes < PIECE_BYTES
            && let Some(part) = decoded.try_next().await?
        {
            rows += part.num_rows();
            bytes += FeatureView::new(part.clone()).used_bytes();
            parts.push(part);
        }
        let Some(first) = parts.first() else { return Ok(None) };
        Ok(Some((concat_batches(first.schema_ref(), &parts)?, decoded)))
    };
    stream::try_unfold(decoded.fuse(), next).boxed()
}

impl Inference {
    /// Workers don't talk to each other, so decoded rows go by way of this process.
    pub(super) fn relay(&self, decoded: BatchStream) -> BatchStream {
        let (placement, chain) = (Arc::clone(&self.site.placement), self.chain.clone());
        let send = move |rows: RecordBatch| {
            let (placement, chain) = (Arc::clone(&placement), chain.clone());
            let task = SpawnedTask::spawn(async move {
                let results = placement
                    .run_piece(&rows, PIECE_ROWS, |scan| chain.plan(scan, true, None))
                    .await?;
                results.try_collect::<Vec<_>>().await
            });
            async {
                let results =
                    task.join().await.map_err(|error| exec_datafusion_err!("{error}"))??;
                PlanResult::Ok(stream::iter(results).map(Ok))
            }
        };
        let piece_rows =
            self.chain.models().map(|it| it.info.batch_size).fold(PIECE_ROWS, usize::min);
        let pieces = self.rows_wanted.div_ceil(piece_rows) + 1;
        in_pieces(decoded, piece_rows)
            .map_ok(send)
            .try_buffer_unordered(pieces)
            .try_flatten()
            .boxed()
    }
}
