//! Opens a row's files, and reads as much of them as is worth holding until they are decoded.

use std::io;
use std::sync::atomic::Ordering;

use pipeline_audio::{Request, Span};
use pipeline_datasets::storage::{Reader, Recording};

use super::rows::Rows;
use super::state::{Audio, Measures, RowState};
use crate::steps::row_source::Stored;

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
/// A file that is read by range counts for this much in the backlog, which also
/// bounds how many are open.
const RANGED_WEIGHT: usize = 4 << 20;
/// Enough for a WAV header, unless it is long with tags.
const HEAD_BYTES: usize = 512;

impl Rows<'_> {
    /// Does all of the row's waiting for storage, so that no decode thread has to.
    pub(super) fn fetch(&self, row: usize) -> RowState {
        // A SQL step may have dropped or failed the row since its clip was made.
        if let (None, Some((sample_rate, num_samples))) =
            (self.source.error(row), self.source.spooled(row))
        {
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
        let len = stored.frames * self.context.layout.features.dim();
        let mut values = self.context.resources.row_buffers.take(len)?;
        self.fetched_bytes.fetch_add(size_of_val(&values[..]), Ordering::Relaxed);
        self.source.read_stored(row, stored, &mut values)?;
        Ok(RowState::Decoded(values, stored.into()))
    }

    fn fetch_audio(&self, row: usize) -> io::Result<RowState> {
        let file = self.source.open(row)?;
        let request = self.request_for(row);
        let weight = self.count(&file, &request);
        if self.context.is_voice
            && let voices = self.source.more_voices(row)
            && !voices.is_empty()
        {
            return self.fetch_voices(row, file, weight, voices);
        }
        // Copying from the page cache is CPU work, and is cheapest on the thread that then decodes.
        let mut head = [0; HEAD_BYTES];
        let len = file.size() as usize;
        if len > WORTH_REOPENING
            && file.read_head_if_cached(&mut head)
            && let Some(frames) = request.known_frames(&head, len)
        {
            if self.is_short(frames) {
                return Ok(RowState::Sized { frames, bytes: None });
            }
            // A long row is only measured for now.
            let _permit = self.context.backlog.enter(RANGED_WEIGHT);
            let audio = self.ranged(row, file, &request);
            return Ok(RowState::Undecoded { audio, more_voices: Vec::new(), _permit });
        }
        let _permit = self.context.backlog.enter(weight);
        Ok(match self.read(row, file, &request)? {
            Audio::Held(bytes) if len <= WORTH_HOLDING => match request
                .known_frames(&bytes, len)
                .filter(|&frames| self.is_short(frames))
            {
                Some(frames) => RowState::Sized { frames, bytes: Some(bytes) },
                None => {
                    RowState::Undecoded { audio: Audio::Held(bytes), more_voices: vec![], _permit }
                }
            },
            audio => RowState::Undecoded { audio, more_voices: Vec::new(), _permit },
        })
    }

    fn fetch_voices(
        &self,
        row: usize,
        first: Reader,
        weight: usize,
        others: Vec<String>,
    ) -> io::Result<RowState> {
        let _permit = self.context.backlog.enter(weight * (1 + others.len()));
        let audio = self.read(row, first, &self.request_for(row))?;
        let mut more_voices = Vec::new();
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
        Ok(RowState::Undecoded { audio, more_voices, _permit })
    }

    /// Counts an opened file in the metrics, and returns the memory that it will take. The bytes of a
    /// file that is read by range are counted later, once they are known.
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

    pub(super) fn is_ranged(&self, size: u64, request: &Request<'_>) -> bool {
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

    pub(super) fn read(
        &self,
        row: usize,
        file: Reader,
        request: &Request<'_>,
    ) -> io::Result<Audio> {
        if self.is_ranged(file.size(), request) {
            return Ok(self.ranged(row, file, request));
        }
        let mut bytes = self.context.resources.file_buffers.take(file.size() as usize)?;
        file.read_at(&mut bytes, 0).map(|()| Audio::Held(bytes))
    }
}
