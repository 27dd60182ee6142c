//! Decodes one row: into a buffer of its own while its length is unknown, or else into its slot.

use std::cell::RefCell;
use std::sync::atomic::Ordering;
use std::time::Instant;

use pipeline_audio::{Clip, Decoder, Outcome, Ranged, Request, Shape, Source, Span};
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::trace;

use super::context::StageClock;
use super::rows::Rows;
use super::state::{Audio, Measures, RowState};
use crate::layout::Slot;

pub(super) const CHANGED: &str = "the file changed while it was being read";

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// What came of decoding a clip whose place in the batch is not yet known.
enum Extracted {
    Short(Pooled<f32>, Measures),
    Long(Shape),
}

impl Rows<'_> {
    /// Decodes a row whose place in the batch is not yet known, or measures it if it is long.
    pub(super) fn decode(&self, row: usize, state: &mut RowState, clock: &mut StageClock) {
        let RowState::Undecoded { audio, more_voices, _permit } =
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
                .join_voices(row, values, measures, &more_voices, clock)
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
        first: Pooled<f32>,
        mut measures: Measures,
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
                        let measures = Measures::of_stream(shape, done.warning);
                        return Ok(Extracted::Short(values, measures));
                    }
                    Outcome::Reshaped(found) => shape = found,
                }
            }
            Err(CHANGED.into())
        })
    }

    /// Fills the row's slot, and leaves it written or failed. A long row whose header was wrong is
    /// left as it is: see [`Self::write_long`].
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
                let start = Instant::now();
                let _span = trace::span("read");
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
