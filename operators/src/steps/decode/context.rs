//! What all the batches of one run of Decode share, and how their time is counted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::physical_plan::metrics::Time;
use pipeline_audio::{Error, Outcome, Streamed};
use pipeline_runtime::backlog::Backlog;
use pipeline_runtime::budget::Taker;
use pipeline_runtime::models::spool::Spool;
use pipeline_runtime::trace;

use super::WriterTarget;
use crate::layout::Layout;
use crate::resources::Resources;
use crate::steps::row_source::{FileCounts, ObjectRequests, RowSource};

/// Most clips come whole in the first request for an object.
const FIRST_REQUEST_BYTES: u64 = 1 << 20;

pub(super) struct DecodeContext {
    pub(super) layout: Layout,
    pub(super) is_voice: bool,
    pub(super) writer: Option<Writer>,
    /// See [`Resources::short_clip_bytes`].
    pub(super) short_clip_bytes: usize,
    pub(super) schema: SchemaRef,
    pub(super) resources: Arc<Resources>,
    pub(super) backlog: Arc<Backlog>,
    pub(super) counts: FileCounts,
    pub(super) read_time: Time,
    pub(super) read_wall_time: Time,
    pub(super) decode_time: Time,
    pub(super) resample_time: Time,
    pub(super) features_time: Time,
    pub(super) batch_time: Time,
}

/// The job's writer that takes the batches.
pub(super) struct Writer {
    pub(super) target: WriterTarget,
    pub(super) spool: Arc<Spool>,
}

impl DecodeContext {
    pub(super) fn taker(&self) -> Taker {
        if self.writer.is_some() { Taker::Writer } else { Taker::Unknown }
    }

    pub(super) fn source<'a>(
        &'a self,
        rows: &'a RecordBatch,
        requests: ObjectRequests,
    ) -> RowSource<'a> {
        RowSource::new(rows, &self.resources.storage, &self.counts, FIRST_REQUEST_BYTES, requests)
    }
}

/// Wall time in each stage, over some rows on one thread.
#[derive(Default)]
pub(super) struct StageClock {
    pub(super) read: Duration,
    pub(super) decode: Duration,
    pub(super) resample: Duration,
    pub(super) features: Duration,
}

impl StageClock {
    /// Runs a stream, and splits its time among the stages.
    pub(super) fn stream(
        &mut self,
        work: impl FnOnce() -> Result<Outcome, Error>,
    ) -> Result<Outcome, String> {
        let start = Instant::now();
        let outcome = trace::within("decode", work).map_err(|error| error.to_string())?;
        if let Outcome::Done(Streamed { decode_time, resample_time, .. }) = outcome {
            self.decode += decode_time;
            self.resample += resample_time;
            self.features += start.elapsed().saturating_sub(decode_time + resample_time);
        }
        Ok(outcome)
    }
}
