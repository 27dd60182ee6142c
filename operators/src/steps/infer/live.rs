//! Emits a model's audio as it is made: a row out for each chunk, and one for each row's end.
//!
//! The chunks that have come since it was last asked go out as one batch, so that their cost
//! falls as their rate rises. A row whose audio finds too much still unread is cancelled.

use std::fmt;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayBuilder, AsArray, BooleanBuilder, LargeBinaryBuilder, LargeStringBuilder,
    RecordBatch, UInt32Array, UInt32Builder,
};
use arrow::datatypes::{SchemaRef, UInt32Type};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use pipeline_datasets::column;
use pipeline_runtime::models::{Delivery, Route, RowOutput, ServedModel};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::columns::error_of;
use super::{Infer, Submission};
use crate::columns::{BatchStream, batch};
use crate::layout::SAMPLE_RATE;
use crate::step::{Step, StepContext};

/// A request's place among a run's requests (`UInt32`), which says whose a row or a chunk is.
pub(crate) const REQUEST: &str = "request";
/// A chunk's audio, as little-endian floats (`LargeBinary`).
pub(crate) const SAMPLES: &str = "samples";
/// Whether a chunk is its row's end, which has no samples and may have an error (`Boolean`).
pub(crate) const IS_LAST: &str = "is_last";

/// What a consumer may leave unread: 11 minutes of audio at 24 kHz, and 43 s more for each row.
const UNREAD_BYTES: usize = 64 << 20;
const UNREAD_BYTES_PER_ROW: usize = 4 << 20;
const MAX_BATCH_CHUNKS: usize = 128;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LiveInfer(pub(crate) Arc<Infer>);

impl LiveInfer {
    fn chunks(&self, rows: &RecordBatch, deliveries: Vec<Delivery>) -> Result<RecordBatch> {
        let bytes = deliveries.iter().map(|delivery| match delivery {
            Delivery::Audio(_, audio, _) => size_of_val(&audio[..]),
            Delivery::End(..) => 0,
        });
        let mut samples = LargeBinaryBuilder::with_capacity(deliveries.len(), bytes.sum());
        let mut requests = UInt32Builder::new();
        let mut ids = LargeStringBuilder::new();
        let mut ends = BooleanBuilder::new();
        let mut errors = LargeStringBuilder::new();
        for delivery in deliveries {
            let (index, audio, output) = match delivery {
                Delivery::Audio(index, audio, _unread) => (index, audio, None),
                Delivery::End(index, output) => (index, Vec::new(), Some(output?)),
            };
            requests.append_value(rows[REQUEST].as_primitive::<UInt32Type>().value(index));
            ids.append_value(rows[column::ID].as_string::<i64>().value(index));
            samples.append_value(bytemuck::cast_slice::<f32, u8>(&audio));
            ends.append_value(output.is_some());
            errors.append_option(output.and_then(|output| error_of(&self.0, rows, index, &output)));
        }
        let rate = self.0.info.makes_audio.unwrap_or_default();
        batch(vec![
            (SAMPLE_RATE.into(), Arc::new(UInt32Array::from_value(rate, ids.len())) as _),
            (column::ID.into(), Arc::new(ids.finish()) as _),
            (REQUEST.into(), Arc::new(requests.finish()) as _),
            (SAMPLES.into(), Arc::new(samples.finish()) as _),
            (IS_LAST.into(), Arc::new(ends.finish()) as _),
            (column::ERROR.into(), Arc::new(errors.finish()) as _),
        ])
    }

    async fn start(
        self: Arc<Self>,
        served: Arc<ServedModel>,
        rows: RecordBatch,
    ) -> Result<BatchStream> {
        self.0.ready(&served).await?;
        let room = Semaphore::new(UNREAD_BYTES + UNREAD_BYTES_PER_ROW * rows.num_rows());
        let submission =
            Submission::new(&self.0, &served, rows, Vec::new(), &Route::Live(room.into()))?;
        let rows = &submission.rows;
        let failed = (0..rows.num_rows()).filter(|&index| rows[column::ERROR].is_valid(index));
        let failed = failed.map(|index| Delivery::End(index, Ok(RowOutput::default())));
        let failed = self.chunks(rows, failed.collect())?;
        let next = |(live, mut submission): (Arc<Self>, Submission)| async move {
            let deliveries = submission.receive(MAX_BATCH_CHUNKS).await?;
            let chunks = live.chunks(&submission.rows, deliveries)?;
            Ok((chunks.num_rows() > 0).then_some((chunks, (live, submission))))
        };
        let failed = stream::iter((failed.num_rows() > 0).then_some(Ok(failed)));
        Ok(failed.chain(stream::try_unfold((self, submission), next)).boxed())
    }
}

impl Step for LiveInfer {
    const NAME: &'static str = "LiveInferExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(self.chunks(&RecordBatch::new_empty(input), Vec::new())?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let resources = context.resources;
        let with_model = move |rows| {
            let served = resources.models.get(&self.0.spec, resources.threads());
            future::ready(
                served.map(|served| (Arc::clone(&self), served, rows)).map_err(Into::into),
            )
        };
        let started =
            input.and_then(with_model).and_then(|(live, served, rows)| live.start(served, rows));
        Ok(started.try_flatten().boxed())
    }
}

impl fmt::Display for LiveInfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
