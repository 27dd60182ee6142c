//! One batch of rows, and what every phase of its decoding needs to know of them.

use std::fmt::Display;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use pipeline_audio::{Request, Span};

use super::context::{DecodeContext, StageClock};
use super::state::RowState;
use crate::steps::row_source::{ObjectRequests, RowSource};
use crate::timing::Stopwatch;

/// Features of this size are never waited for. Whisper's 80 bands take a little less.
const ALWAYS_SHORT_BYTES: usize = 1 << 20;
/// A voice is decoded this far past the part that is used, so that the resampler sees no edge there.
const VOICE_MARGIN_S: f64 = 1.0;

/// One batch of a manifest's rows.
pub(super) struct Rows<'a> {
    pub(super) context: &'a DecodeContext,
    cancelled: &'a AtomicBool,
    pub(super) source: RowSource<'a>,
    /// The size of the files fetched so far.
    pub(super) fetched_bytes: AtomicUsize,
    /// The size of the features made from them, while those wait for their place.
    pub(super) decoded_bytes: AtomicUsize,
    /// Why a long row's file could not be written. That is no fault of the row.
    pub(super) disk_fault: OnceLock<io::Error>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(
        context: &'a DecodeContext,
        input: &'a RecordBatch,
        requests: ObjectRequests,
        cancelled: &'a AtomicBool,
    ) -> Self {
        let source = context.source(input, requests);
        Self {
            context,
            cancelled,
            source,
            fetched_bytes: 0.into(),
            decoded_bytes: 0.into(),
            disk_fault: OnceLock::new(),
        }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
            || self.source.has_outage()
            || self.disk_fault.get().is_some()
    }

    /// Fails if something has happened that would befall any row.
    pub(super) fn check(&self) -> datafusion::error::Result<()> {
        self.source.check()?;
        let copy = |fault: &io::Error| io::Error::new(fault.kind(), fault.to_string());
        self.disk_fault.get().map_or(Ok(()), |fault| Err(copy(fault).into()))
    }

    pub(super) fn feature_bytes(&self, frames: usize) -> usize {
        frames * self.context.layout.features.dim() * size_of::<f32>()
    }

    /// Whether the row's output must wait for room in the process's budget.
    pub(super) fn is_long(&self, state: &RowState) -> bool {
        match state {
            RowState::Long(_) => true,
            RowState::Stored(stored) => !self.is_short(stored.frames),
            _ => false,
        }
    }

    pub(super) fn has_long_rows(&self, states: &[RowState]) -> bool {
        states.iter().any(|state| self.is_long(state))
    }

    pub(super) fn is_short(&self, frames: usize) -> bool {
        // The usual features take half as much as their samples.
        self.feature_bytes(frames) <= (self.context.short_clip_bytes / 2).max(ALWAYS_SHORT_BYTES)
    }

    /// Runs `work`, and adds its CPU time to the stages' metrics.
    pub(super) fn timed(&self, work: impl FnOnce(&mut StageClock)) {
        let context = self.context;
        let stopwatch = Stopwatch::start();
        let mut clock = StageClock::default();
        work(&mut clock);
        let parts = [
            (&context.read_time, clock.read),
            (&context.decode_time, clock.decode),
            (&context.resample_time, clock.resample),
            (&context.features_time, clock.features),
        ];
        stopwatch.stop(&parts, &context.batch_time);
    }

    pub(super) fn request_for(&self, row: usize) -> Request<'a> {
        let mut request = self.request(self.source.span(row));
        request.channel = self.source.channel(row);
        request.speed = self.source.speed(row);
        request
    }

    pub(super) fn request(&self, span: Span) -> Request<'a> {
        let features = &self.context.layout.features;
        let mut request = Request::new(features);
        request.span = span;
        if let Some((samples, rate)) = features.max_length.zip(features.sample_rate)
            && self.context.is_voice
        {
            let longest_s = samples as f64 / f64::from(rate) + VOICE_MARGIN_S;
            let duration = request.span.duration.unwrap_or(longest_s);
            request.span.duration = Some(duration.clamp(f64::MIN, longest_s));
        }
        request.cancelled = Some(self.cancelled);
        request
    }

    pub(super) fn failure(&self, row: usize, cause: impl Display) -> RowState {
        RowState::Failed(self.source.failure(row, cause))
    }
}
