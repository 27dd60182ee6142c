//! Decodes a row whose length is not yet known, into a buffer of its own.

use std::sync::atomic::Ordering;

use pipeline_audio::{Outcome, Request, Shape, Span};
use pipeline_runtime::buffers::Pooled;

use super::clock::StageClock;
use super::decoder::{CHANGED, load_short, write_clip};
use super::rows::Rows;
use super::state::{Audio, Measures, RowState};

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
}
