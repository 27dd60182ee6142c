//! Where a row's chunks go. The dispatcher puts them there as they come, and never waits for a
//! consumer, so a slow one holds up no other's rows.

use std::io::Result;
use std::sync::Arc;
use std::time::Duration;

use pipeline_stage::protocol::{Chunk, Frames};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::encoders::{Encoding, add_file};
use super::output::RowOutput;
use super::spool::{BLOCK_SAMPLES, LongClip, Scratch, Spool, Spooled};
use crate::process::now;

/// A WAV header can describe no more. It is some 12 hours at 24 kHz.
const MAX_SAMPLES: usize = (1 << 30) - 64;
/// A longer clip goes to the spool: 8 MiB, or 87 s at 24 kHz.
const HELD_SAMPLES: usize = 1 << 21;
/// An unread chunk counts as at least this much, since a tiny one still takes memory.
const LEAST_CHUNK_BYTES: usize = 256;
/// It counts as at most this much, since a huge one must get through.
const MOST_CHUNK_BYTES: usize = 16 << 20;
const FRAMES_TWICE: &str = "it gave frames twice; give all of a row's frames in one result";
const FELL_BEHIND: &str = "it was cancelled, as its consumer fell too far behind";

/// What becomes of a row's audio.
#[derive(Clone)]
pub enum Route {
    /// It is kept in memory until the row ends.
    Memory,
    /// It is dropped, as only whether the row succeeds is of interest.
    Nowhere,
    /// It is kept in memory, and goes to the spool if it grows long.
    Spool(Arc<Spool>, Arc<Scratch>),
    /// It is passed on at once. The permits are the bytes that its consumer may leave unread.
    Live(Arc<Semaphore>),
}

/// What a consumer gets. Each names its row by its index in the submission.
pub enum Delivery {
    /// Live audio. It counts as unread until the permit is dropped.
    Audio(usize, Vec<f32>, OwnedSemaphorePermit),
    /// The row's end. An error here is no fault of the row's, such as a full disk.
    End(usize, Result<RowOutput>),
}

/// Adds up one row's chunks, and delivers them.
pub struct Sink {
    index: usize,
    route: Route,
    consumer: UnboundedSender<Delivery>,
    so_far: RowOutput,
    long: Option<LongClip>,
    frames: Option<Frames>,
    /// The samples that a live consumer has been sent, in any attempt.
    sent: usize,
}

impl Sink {
    /// A sink for the row at `index` of a submission.
    pub fn new(index: usize, route: Route, consumer: UnboundedSender<Delivery>) -> Self {
        Self {
            index,
            route,
            consumer,
            so_far: RowOutput::default(),
            long: None,
            frames: None,
            sent: 0,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.consumer.is_closed()
    }

    /// The row is being tried again, so its chunks so far are void.
    pub(super) fn restart(&mut self) {
        self.so_far = RowOutput::default();
        self.long = None;
        self.frames = None;
    }

    /// Says whether the row has ended, which may be before its last chunk. A model that may make
    /// frames has an `encoding`.
    pub(super) fn add(&mut self, chunk: Chunk, encoding: Option<Encoding<'_>>) -> bool {
        let has_frames_twice = self.frames.is_some() && chunk.frames.is_some();
        self.frames = chunk.frames.or(self.frames.take());
        let output = &mut self.so_far;
        output.first_chunk_at.get_or_insert_with(now);
        output.error = chunk.error.or_else(|| has_frames_twice.then(|| FRAMES_TWICE.into()));
        output.warnings.extend(chunk.warning.filter(|warning| !output.warnings.contains(warning)));
        output.add_values(chunk.values);
        match output.data.is_empty() {
            true => output.data = chunk.data,
            false => output.data.extend(chunk.data),
        }
        let kept = self.add_audio(chunk.audio, chunk.is_last);
        let has_ended = chunk.is_last || self.so_far.error.is_some() || kept.is_err();
        if has_ended {
            self.end(kept, encoding);
        }
        has_ended
    }

    /// Notes how long the model has worked on the row so far.
    pub(super) fn set_service(&mut self, time: Duration) {
        self.so_far.service_s = Some(time.as_secs_f64());
    }

    /// `kept` says whether the audio could be kept. A row with frames is delivered once they are
    /// a file.
    fn end(&mut self, kept: Result<()>, encoding: Option<Encoding<'_>>) {
        let mut output = std::mem::take(&mut self.so_far);
        if let (Route::Spool(spool, _), None) = (&self.route, &output.error) {
            output.spooled = self.long.take().map(|clip| spool.put(Spooled::Samples(clip)));
        }
        let index = self.index;
        let frames = self.frames.take().filter(|_| output.error.is_none());
        let Some((frames, Encoding { encoders, permit })) = frames.zip(encoding) else {
            _ = self.consumer.send(Delivery::End(index, kept.map(|()| output)));
            return;
        };
        let consumer = self.consumer.clone();
        let permit = Arc::clone(permit);
        encoders.spawn(move || {
            if !consumer.is_closed() {
                add_file(&mut output, frames);
            }
            drop(permit);
            _ = consumer.send(Delivery::End(index, kept.map(|()| output)));
        });
    }

    fn add_audio(&mut self, mut audio: Vec<f32>, is_last: bool) -> Result<()> {
        let output = &mut self.so_far;
        output.samples += audio.len();
        match &self.route {
            _ if output.error.is_some() => {}
            Route::Nowhere => {}
            // A row that is tried again has the same seed, so its listener goes on from where it was.
            Route::Live(_) if output.samples <= self.sent => {}
            Route::Live(room) => {
                audio.drain(..audio.len() - (output.samples - self.sent));
                self.sent = output.samples;
                let bytes = size_of_val(&audio[..]).clamp(LEAST_CHUNK_BYTES, MOST_CHUNK_BYTES);
                match Arc::clone(room).try_acquire_many_owned(bytes as u32) {
                    Ok(room) => _ = self.consumer.send(Delivery::Audio(self.index, audio, room)),
                    Err(_) => output.error = Some(FELL_BEHIND.into()),
                }
            }
            _ if output.samples > MAX_SAMPLES => {
                output.error = Some(format!("it made over {MAX_SAMPLES} samples"));
            }
            _ if output.audio.is_empty() => output.audio = audio,
            _ => output.audio.extend(audio),
        }
        if let Route::Spool(_, scratch) = &self.route
            && output.samples > HELD_SAMPLES
            && (is_last || output.audio.len() >= BLOCK_SAMPLES)
        {
            let held = std::mem::take(&mut output.audio);
            // Decode finds these in a short clip. With no early exit, this vectorises.
            if !held.iter().fold(true, |all, sample| all & sample.is_finite()) {
                output.error.get_or_insert("it made a sample that is NaN or infinite".into());
            }
            self.long.get_or_insert_with(|| LongClip::new(scratch)).append(&held)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
