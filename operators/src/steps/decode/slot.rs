//! Puts one row's features into its slot in a batch that has been laid out.

use std::time::Instant;

use pipeline_audio::{Outcome, Shape};
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::trace;

use super::clock::StageClock;
use super::decoder::{CHANGED, load_short, write_clip};
use super::rows::Rows;
use super::state::{Audio, Measures, RowState};
use crate::layout::Slot;

impl Rows<'_> {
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
}
