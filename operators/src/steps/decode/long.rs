//! Rows that are too long to hold as samples. They are streamed: into their place in a batch, or,
//! if a job writes them as audio, into a file on its disk.

use std::io::{self, BufWriter};

use pipeline_audio::{AudioFormat, Decoder, Error, Outcome, Ranged, Request, Shape, Source};
use pipeline_datasets::output::table::MAX_ROW_BYTES;
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::models::spool::{EncodedFile, Spooled};
use pipeline_runtime::trace;

use super::clip::CHANGED;
use super::context::StageClock;
use super::rows::Rows;
use super::state::{Audio, LongRow, Measures, RowState};
use crate::layout::Destination;

/// What a stream holds besides its output and what it has read: blocks of samples, and a codec.
const STREAM_BYTES: usize = 1 << 20;
/// A clip with this many bytes of samples is encoded as it is decoded, and is never held.
const ENCODED_APART_BYTES: usize = 8 << 20;
/// Such a clip counts for this much of the budget, which bounds how many files wait on disk.
const ENCODING_BYTES: usize = 3 << 20;
const FILE_BUFFER_BYTES: usize = 256 << 10;
/// An object up to this size is fetched at once, with many requests side by side.
const WHOLE_OBJECT_BYTES: u64 = 64 << 20;

impl Rows<'_> {
    pub(super) fn long_row(&self, row: usize, shape: Shape, audio: Audio) -> RowState {
        let request = self.request_for(row);
        let is_whole = request.span.offset == 0.0 && !request.may_stop_early();
        let object_bytes = match &audio {
            Audio::Ranged(recording)
                if is_whole
                    && self.source.is_remote(row)
                    && recording.size() <= WHOLE_OBJECT_BYTES =>
            {
                recording.size() as usize
            }
            _ => 0,
        };
        let format = self.context.writer.as_ref().and_then(|writer| writer.target.audio_format);
        RowState::Long(Box::new(LongRow {
            shape,
            // Thousands of rows may be waiting, so only what was downloaded is kept.
            audio: Some(audio)
                .filter(|audio| matches!(audio, Audio::Held(_)) && self.source.is_remote(row)),
            object_bytes,
            format: format.filter(|_| shape.frames * size_of::<f32>() >= ENCODED_APART_BYTES),
            is_reshaped: false,
        }))
    }

    /// The memory that the row's output takes, in its batch or in the writer.
    pub(super) fn output_bytes(&self, state: &RowState) -> usize {
        let holds_files =
            self.context.writer.as_ref().is_some_and(|writer| writer.target.holds_files);
        match state.format_apart() {
            Some(format) if holds_files => format.most_bytes(state.frames()),
            Some(_) => 0,
            None => self.feature_bytes(state.frames()),
        }
    }

    /// Fails a row whose output is over a table's limit for one row.
    pub(super) fn fail_if_too_large(&self, row: usize, state: &mut RowState) {
        if self.context.layout.destination == Destination::Table
            && self.output_bytes(state) > MAX_ROW_BYTES
        {
            let what =
                if state.format_apart().is_some() { "its file is" } else { "its features are" };
            let cause = format!(
                "{what} over the limit of {} MiB; cut it up with --segment",
                MAX_ROW_BYTES >> 20
            );
            *state = self.failure(row, cause);
        }
    }

    /// The memory that it takes to make the row's output.
    pub(super) fn working_bytes(&self, state: &RowState) -> usize {
        let RowState::Long(long) = state else { return 0 };
        STREAM_BYTES + long.object_bytes + long.format.map_or(0, |_| ENCODING_BYTES)
    }

    /// Fetches long rows' objects, so that no decode thread waits for them.
    pub(super) fn reopen_objects(&self, states: &mut [RowState], first_row: usize) {
        for (row, state) in (first_row..).zip(states) {
            let RowState::Long(long) = state else { continue };
            if long.object_bytes == 0 || self.is_cancelled() {
                continue;
            }
            let fetch = || {
                let object = self.source.open(row)?;
                let mut bytes = Pooled::mapped(object.size() as usize)?;
                object.read_at(&mut bytes, 0)?;
                self.context.counts.bytes_read.add(object.size() as usize);
                io::Result::Ok(Audio::Held(bytes))
            };
            match trace::within("read", fetch) {
                Ok(audio) => long.audio = Some(audio),
                Err(error) => *state = self.failure(row, self.source.explain(row, error)),
            }
        }
    }

    /// Streams the row into `out` or its file. With `None`, its header was wrong: `long` then has
    /// the true shape, and its batch must be laid out again.
    pub(super) fn write_long(
        &self,
        row: usize,
        long: &mut LongRow,
        out: &mut [f32],
        clock: &mut StageClock,
    ) -> Result<Option<Measures>, String> {
        let request = self.request_for(row);
        let audio = match long.audio.take() {
            Some(audio) => audio,
            None if self.is_cancelled() => return Err("cancelled".into()),
            None => {
                let file =
                    self.source.open(row).map_err(|error| self.source.explain(row, error))?;
                self.ranged(row, file, &request)
            }
        };
        let mut encoded_file = None;
        let outcome = self.with_source(row, &audio, |decoder, source| {
            clock.stream(|| match long.format {
                Some(format) => {
                    let (outcome, number) =
                        self.encode(decoder, source, &request, long.shape, format)?;
                    encoded_file = number;
                    Ok(outcome)
                }
                None => decoder.stream(source, &request, long.shape, out),
            })
        })?;
        match outcome {
            Outcome::Done(done) => {
                Ok(Some(Measures { encoded_file, ..Measures::of_stream(long.shape, done.warning) }))
            }
            Outcome::Reshaped(_) if long.is_reshaped => Err(CHANGED.into()),
            Outcome::Reshaped(shape) => {
                long.shape = shape;
                long.is_reshaped = true;
                Ok(None)
            }
        }
    }

    /// Streams the row into a file, and also returns that file's number in the writer's spool. If
    /// the disk fails, so does the batch.
    fn encode(
        &self,
        decoder: &mut Decoder,
        source: Source<'_>,
        request: &Request<'_>,
        shape: Shape,
        format: AudioFormat,
    ) -> Result<(Outcome, Option<u64>), Error> {
        let writer = self.context.writer.as_ref().expect("only a writer's rows have a format");
        let lease = &writer.target.spool.lease;
        let disk_failed = |error: io::Error| {
            let cause = format!("{}: can't keep a long clip on disk: {error}", lease.root);
            self.disk_fault.get_or_init(|| io::Error::new(error.kind(), cause));
            Error::Cancelled
        };
        let file = lease
            .scratch_file(&self.context.resources.storage)
            .map_err(io::Error::other)
            .map_err(disk_failed)?;
        let mut buffered = BufWriter::with_capacity(FILE_BUFFER_BYTES, &file);
        let mut encoder =
            format.writer(&mut buffered, shape.frames, shape.sample_rate).map_err(disk_failed)?;
        let mut written = Ok(());
        let outcome = decoder.stream_frames(source, request, shape, &mut |samples| {
            if written.is_ok() {
                written = encoder.push(samples);
            }
        })?;
        written.map_err(disk_failed)?;
        if let Outcome::Reshaped(_) = outcome {
            return Ok((outcome, None));
        }
        let clipped = encoder.finish().map_err(disk_failed)?;
        buffered.into_inner().map_err(|error| disk_failed(error.into_error()))?;
        Ok((outcome, Some(writer.spool.put(Spooled::Encoded(EncodedFile { file, clipped })))))
    }
}
