//! The steps that take one row from its path to its place in a batch.

use std::cell::RefCell;
use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::physical_plan::metrics::Time;
use pipeline_audio::{Clip, Decoder, Outcome, Ranged, Request, Shape, Source, Span};
use pipeline_datasets::storage::Reader;

use super::WriterTarget;
use super::long::CHANGED;
use super::state::{Audio, Measures, RowState};
use crate::layout::{Layout, Slot};
use crate::resources::Resources;
use crate::steps::row_source::{FileCounts, Requests, RowSource, Stored};
use crate::timing::Stopwatch;
use pipeline_datasets::storage::Recording;
use pipeline_runtime::backlog::Backlog;
use pipeline_runtime::budget::Taker;
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::models::spool::Spool;
use pipeline_runtime::trace;

/// Copying this much costs about as much as opening a file again.
const WORTH_REOPENING: usize = 64 << 10;
/// A larger file is decoded at once, instead of being held until its batch is laid out.
const WORTH_HOLDING: usize = 1 << 20;
/// Files above these sizes are read by range: for a span that starts late, and for one that may
/// end early. So is any file that is too large for a short clip.
const RANGED_FOR_OFFSET: u64 = 128 << 10;
const RANGED_FOR_START: u64 = 4 << 20;
/// A local file is read in pieces of this size, which stay in cache.
const LOCAL_READ_BYTES: usize = 256 << 10;
/// Features of this size are never waited for. Whisper's 80 bands take a little less.
const ALWAYS_SHORT_BYTES: usize = 1 << 20;
/// What such a file counts for while it waits, which also bounds how many are open.
const RANGED_WEIGHT: usize = 4 << 20;
/// Enough for a WAV header, unless it is long with tags.
const HEAD_BYTES: usize = 512;
/// Most clips come whole in the first request for an object.
const FIRST_REQUEST_BYTES: u64 = 1 << 20;
/// Decoded past the part of a voice that is used, so that the resampler sees no edge there.
const VOICE_MARGIN_S: f64 = 1.0;

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// What all the batches of one run share.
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

    pub(super) fn source<'a>(&'a self, rows: &'a RecordBatch, requests: Requests) -> RowSource<'a> {
        RowSource::new(rows, &self.resources.storage, &self.counts, FIRST_REQUEST_BYTES, requests)
    }
}

/// Wall time in each stage, over some rows on one thread.
#[derive(Default)]
pub(super) struct StageClock {
    read: Duration,
    pub(super) decode: Duration,
    pub(super) resample: Duration,
    pub(super) features: Duration,
}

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
        requests: Requests,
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

    /// Whether its output must wait for room in the process's budget.
    pub(super) fn is_long(&self, state: &RowState) -> bool {
        match state {
            RowState::Long(_) => true,
            RowState::Stored(stored) => !self.is_short(stored.frames),
            _ => false,
        }
    }

    fn is_short(&self, frames: usize) -> bool {
        // The usual features take half as much as their samples.
        self.feature_bytes(frames) <= (self.context.short_clip_bytes / 2).max(ALWAYS_SHORT_BYTES)
    }

    /// Does the row's waiting for storage.
    pub(super) fn fetch(&self, row: usize) -> RowState {
        if let Some((sample_rate, num_samples)) = self.source.spooled(row) {
            return RowState::Written(Measures { sample_rate, num_samples, ..Measures::default() });
        }
        let fetched = match (self.source.error(row), self.source.stored(row)) {
            (Some(error), _) if self.source.errors_are_named() => {
                return RowState::Failed(error.into());
            }
            (Some(error), _) => return self.failure(row, error),
            (None, _) if self.context.is_voice && !self.source.has_audio(row) => {
                return RowState::Absent;
            }
            (None, Some(stored)) => self.fetch_stored(row, stored),
            (None, None) => self.fetch_audio(row),
        };
        fetched.unwrap_or_else(|error| self.failure(row, self.source.explain(row, error)))
    }

    fn fetch_stored(&self, row: usize, stored: Stored) -> io::Result<RowState> {
        if !self.source.is_remote(row) || !self.is_short(stored.frames) {
            return Ok(RowState::Stored(stored));
        }
        let mut values = self
            .context
            .resources
            .row_buffers
            .take(stored.frames * self.context.layout.features.dim())?;
        self.fetched_bytes.fetch_add(size_of_val(&values[..]), Ordering::Relaxed);
        self.source.read_stored(row, stored, &mut values)?;
        Ok(RowState::Decoded(values, stored.into()))
    }

    fn fetch_audio(&self, row: usize) -> io::Result<RowState> {
        let (file, request) = (self.source.open(row)?, self.request_for(row));
        let weight = self.count(&file, &request);
        if self.context.is_voice
            && let voices = self.source.more_voices(row)
            && !voices.is_empty()
        {
            return self.fetch_voices(row, (file, weight), voices);
        }
        // Copying from the page cache is CPU work, and is cheapest on the thread that then decodes.
        let (mut head, len) = ([0; HEAD_BYTES], file.size() as usize);
        if len > WORTH_REOPENING
            && file.read_head_if_cached(&mut head)
            && let Some(frames) = request.known_frames(&head, len)
        {
            if self.is_short(frames) {
                return Ok(RowState::Sized { frames, bytes: None });
            }
            // For now it is only measured.
            let _place = self.context.backlog.enter(RANGED_WEIGHT);
            let audio = self.ranged(row, file, &request);
            return Ok(RowState::Undecoded { audio, more_voices: Vec::new(), _place });
        }
        let _place = self.context.backlog.enter(weight);
        Ok(match self.read(row, file, &request)? {
            Audio::Held(bytes) if len <= WORTH_HOLDING => match request
                .known_frames(&bytes, len)
                .filter(|&frames| self.is_short(frames))
            {
                Some(frames) => RowState::Sized { frames, bytes: Some(bytes) },
                None => {
                    RowState::Undecoded { audio: Audio::Held(bytes), more_voices: vec![], _place }
                }
            },
            audio => RowState::Undecoded { audio, more_voices: Vec::new(), _place },
        })
    }

    fn fetch_voices(
        &self,
        row: usize,
        (first, weight): (Reader, usize),
        others: Vec<String>,
    ) -> io::Result<RowState> {
        let _place = self.context.backlog.enter(weight * (1 + others.len()));
        let (audio, mut more_voices) = (self.read(row, first, &self.request_for(row))?, Vec::new());
        let request = self.request(Span::default());
        for path in others {
            let file = self.source.open_voice(&path).inspect(|file| _ = self.count(file, &request));
            match file.and_then(|file| self.read(row, file, &request)) {
                Ok(audio) => more_voices.push((path, audio)),
                Err(error) => {
                    let cause = self.source.explain_at(&path, error);
                    return Ok(RowState::Failed(self.source.failure_at(row, &path, cause)));
                }
            }
        }
        Ok(RowState::Undecoded { audio, more_voices, _place })
    }

    /// Returns the memory that it will take. What is read by range is counted once that is known.
    fn count(&self, file: &Reader, request: &Request<'_>) -> usize {
        self.context.counts.files_read.add(1);
        if self.is_ranged(file.size(), request) {
            return RANGED_WEIGHT;
        }
        let len = file.size() as usize;
        self.context.counts.bytes_read.add(len);
        self.fetched_bytes.fetch_add(len, Ordering::Relaxed);
        len
    }

    fn is_ranged(&self, size: u64, request: &Request<'_>) -> bool {
        size > self.context.short_clip_bytes.max(WORTH_HOLDING) as u64
            || size > RANGED_FOR_START && request.may_stop_early()
            || size > RANGED_FOR_OFFSET && request.span.offset > 0.0
    }

    pub(super) fn ranged(&self, row: usize, file: Reader, request: &Request<'_>) -> Audio {
        let read_bytes = if self.source.is_remote(row) {
            self.context.short_clip_bytes
        } else {
            LOCAL_READ_BYTES
        };
        let recording = Recording::new(file).with_read_bytes(read_bytes);
        let is_whole = request.span.offset == 0.0 && !request.may_stop_early();
        Audio::Ranged(Box::new(if is_whole { recording.without_index() } else { recording }))
    }

    fn read(&self, row: usize, file: Reader, request: &Request<'_>) -> io::Result<Audio> {
        if self.is_ranged(file.size(), request) {
            return Ok(self.ranged(row, file, request));
        }
        let mut bytes = self.context.resources.file_buffers.take(file.size() as usize)?;
        file.read_at(&mut bytes, 0).map(|()| Audio::Held(bytes))
    }

    /// Decodes a row whose place in the batch is not yet known, or measures it if it is long.
    pub(super) fn decode(&self, row: usize, state: &mut RowState, clock: &mut StageClock) {
        let RowState::Undecoded { audio, more_voices, _place } =
            std::mem::replace(state, RowState::Unread)
        else {
            unreachable!("only rows that have been read are decoded")
        };
        *state = match self.extract(row, &self.request_for(row), &audio, clock) {
            Ok(Extracted::Long(shape)) => self.long_row(row, shape, audio),
            Ok(Extracted::Short(values, measures)) if more_voices.is_empty() => {
                RowState::Decoded(values, measures)
            }
            Ok(Extracted::Short(values, measures)) => self
                .join_voices(row, (values, measures), &more_voices, clock)
                .unwrap_or_else(RowState::Failed),
            Err(cause) => self.failure(row, cause),
        };
    }

    fn buffer(&self, len: usize) -> Result<Pooled<f32>, String> {
        self.decoded_bytes.fetch_add(len * size_of::<f32>(), Ordering::Relaxed);
        self.context.resources.row_buffers.take(len).map_err(|error| error.to_string())
    }

    /// Decodes the other voices, and puts them all one after another.
    fn join_voices(
        &self,
        row: usize,
        (first, mut measures): (Pooled<f32>, Measures),
        others: &[(String, Audio)],
        clock: &mut StageClock,
    ) -> Result<RowState, String> {
        let mut all = first.to_vec();
        measures.voice_lengths.push(all.len());
        let request = self.request(Span::default());
        for (path, audio) in others {
            let decoded = self.extract(row, &request, audio, clock);
            let decoded = decoded.map_err(|cause| self.source.failure_at(row, path, cause))?;
            let Extracted::Short(samples, other) = decoded else {
                unreachable!("a voice is cut short")
            };
            let warning = other.warning.map(|warning| format!("{path}: {warning}"));
            measures.warning = measures.warning.or(warning);
            measures.voice_lengths.push(samples.len());
            all.extend_from_slice(&samples);
        }
        let mut values = self.buffer(all.len()).map_err(|cause| self.source.failure(row, cause))?;
        values.copy_from_slice(&all);
        Ok(RowState::Decoded(values, Measures { frames: all.len(), ..measures }))
    }

    /// Fills the row's slot, and leaves it written or failed. See [`Self::write_long`] for the exception.
    pub(super) fn write(
        &self,
        row: usize,
        state: &mut RowState,
        slot: &mut Slot<'_>,
        clock: &mut StageClock,
    ) {
        let written = match state {
            RowState::Sized { frames, bytes } => {
                self.decode_into(row, bytes.take(), *frames, slot, clock)
            }
            RowState::Long(long) => {
                match self.write_long(row, long, slot.frames(), clock).transpose() {
                    Some(written) => written,
                    None => return,
                }
            }
            RowState::Stored(stored) => {
                let start = Instant::now();
                let read = self.source.read_stored(row, *stored, slot.frames());
                clock.read += start.elapsed();
                read.map(|()| (*stored).into()).map_err(|error| self.source.explain(row, error))
            }
            RowState::Decoded(values, measures) => {
                slot.frames().copy_from_slice(values);
                Ok(measures.clone())
            }
            _ => return slot.clear(),
        };
        match written {
            Ok(_) => slot.pad(),
            Err(_) => slot.clear(),
        }
        *state = written.map_or_else(|cause| self.failure(row, cause), RowState::Written);
    }

    fn decode_into(
        &self,
        row: usize,
        bytes: Option<Pooled<u8>>,
        frames: usize,
        slot: &mut Slot<'_>,
        clock: &mut StageClock,
    ) -> Result<Measures, String> {
        let request = self.request_for(row);
        let audio = match bytes {
            Some(bytes) => Audio::Held(bytes),
            None if self.is_cancelled() => return Err("cancelled".into()),
            None => {
                let (start, _span) = (Instant::now(), trace::span("read"));
                let read = self.source.open(row).and_then(|file| self.read(row, file, &request));
                clock.read += start.elapsed();
                read.map_err(|error| self.source.explain(row, error))?
            }
        };
        self.with_source(row, &audio, |decoder, source| {
            if let Some(clip) =
                load_short(decoder, source, &request, self.context.short_clip_bytes)?
            {
                let is_unchanged = clip.frames() == frames;
                return is_unchanged
                    .then(|| write_clip(clip, slot.frames(), clock))
                    .ok_or_else(|| CHANGED.into());
            }
            let shape = Shape::of(source, &request).map_err(|error| error.to_string())?;
            if shape.frames != frames {
                return Err(CHANGED.into());
            }
            match clock.stream(|| decoder.stream(source, &request, shape, slot.frames()))? {
                Outcome::Done(done) => Ok(Measures::of_stream(shape, done.warning)),
                Outcome::Reshaped(_) => Err(CHANGED.into()),
            }
        })
    }

    fn extract(
        &self,
        row: usize,
        request: &Request<'_>,
        audio: &Audio,
        clock: &mut StageClock,
    ) -> Result<Extracted, String> {
        let features = request.features;
        // Padding can make a long row of a short clip.
        let padded_frames = features.max_length.filter(|_| features.is_padded).unwrap_or(0);
        self.with_source(row, audio, |decoder, source| {
            if self.is_short(padded_frames)
                && let Some(clip) =
                    load_short(decoder, source, request, self.context.short_clip_bytes)?
            {
                let mut values = self.buffer(clip.frames() * features.dim())?;
                let measures = write_clip(clip, &mut values, clock);
                return Ok(Extracted::Short(values, measures));
            }
            let mut shape = Shape::of(source, request).map_err(|error| error.to_string())?;
            // The first try may show that the file's header is wrong.
            for _ in 0..2 {
                if !self.is_short(shape.frames) && !self.context.is_voice {
                    return Ok(Extracted::Long(shape));
                }
                let mut values = self.buffer(shape.frames * features.dim())?;
                match clock.stream(|| decoder.stream(source, request, shape, &mut values))? {
                    Outcome::Done(done) => {
                        return Ok(Extracted::Short(
                            values,
                            Measures::of_stream(shape, done.warning),
                        ));
                    }
                    Outcome::Reshaped(found) => shape = found,
                }
            }
            Err(CHANGED.into())
        })
    }

    /// Runs `work` with this thread's decoder. If the storage failed meanwhile, that is the error.
    pub(super) fn with_source<T>(
        &self,
        row: usize,
        audio: &Audio,
        work: impl FnOnce(&mut Decoder, Source<'_>) -> Result<T, String>,
    ) -> Result<T, String> {
        let source = match audio {
            Audio::Held(bytes) => Source::of_bytes(bytes),
            Audio::Ranged(recording) => recording.source(),
        };
        let result = DECODER.with_borrow_mut(|decoder| work(decoder, source));
        if let Audio::Ranged(recording) = audio {
            // A smaller file was counted when it was opened.
            if self.is_ranged(recording.size(), &self.request_for(row)) {
                self.context.counts.bytes_read.add(recording.bytes_read());
            }
            recording.take_fault().map_or(Ok(()), |fault| Err(self.source.explain(row, fault)))?;
        }
        result
    }

    /// Runs `work`, and adds its CPU time to the stages' metrics.
    pub(super) fn timed(&self, work: impl FnOnce(&mut StageClock)) {
        let (context, stopwatch, mut clock) =
            (self.context, Stopwatch::start(), StageClock::default());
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

    fn request(&self, span: Span) -> Request<'a> {
        let features = &self.context.layout.features;
        let mut request = Request::new(features);
        request.span = span;
        if let Some((samples, rate)) = features.max_length.zip(features.sample_rate)
            && self.context.is_voice
        {
            let most = samples as f64 / f64::from(rate) + VOICE_MARGIN_S;
            request.span.duration =
                Some(request.span.duration.unwrap_or(most).clamp(f64::MIN, most));
        }
        request.cancelled = Some(self.cancelled);
        request
    }

    pub(super) fn failure(&self, row: usize, cause: impl Display) -> RowState {
        RowState::Failed(self.source.failure(row, cause))
    }
}

/// What came of decoding a clip whose place in the batch is not yet known.
enum Extracted {
    Short(Pooled<f32>, Measures),
    Long(Shape),
}

/// Decodes the clip whole, unless it is too long for that.
fn load_short<'a>(
    decoder: &'a mut Decoder,
    source: Source<'_>,
    request: &Request<'_>,
    most_bytes: usize,
) -> Result<Option<Clip<'a>>, String> {
    trace::within("decode", || decoder.load_short(source, request, most_bytes))
        .map_err(|error| error.to_string())
}

fn write_clip(mut clip: Clip<'_>, out: &mut [f32], clock: &mut StageClock) -> Measures {
    let start = Instant::now();
    trace::within("features", || clip.write(out));
    clock.features += start.elapsed();
    clock.decode += clip.decode_time();
    clock.resample += clip.resample_time();
    Measures {
        frames: clip.frames(),
        sample_rate: clip.sample_rate(),
        num_samples: clip.num_samples(),
        warning: clip.warning().map(String::from),
        ..Measures::default()
    }
}
