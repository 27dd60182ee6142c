//! Where a row's chunks go. The dispatcher puts them there as they come, and never waits for a
//! consumer, so a slow one holds up no other's rows.

use std::io::Result;
use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, Frames, Values};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::encoders::{Turn, add_file};
use super::spool::{BLOCK_SAMPLES, LongClip, Scratch, Spool};
use crate::process::now;

/// What a WAV header can describe, and some 12 hours at 24 kHz.
const MAX_SAMPLES: usize = (1 << 30) - 64;
/// A longer clip goes to the spool: 8 MiB, or 87 s at 24 kHz.
const HELD_SAMPLES: usize = 1 << 21;
/// What an unread chunk counts as. A tiny one still takes memory, and a huge one must get through.
const CHUNK_BYTES: (usize, usize) = (256, 16 << 20);
const FRAMES_TWICE: &str = "it gave frames twice; give all of a row's frames in one result";
const FELL_BEHIND: &str = "it was cancelled, as its consumer fell too far behind";

/// What becomes of a row's audio.
#[derive(Clone)]
pub enum Route {
    Memory,
    /// It is dropped, as only whether the row succeeds is of interest.
    Nowhere,
    /// Memory too, unless it grows long.
    Spool(Arc<Spool>, Arc<Scratch>),
    /// It is passed on at once. The permits are the bytes that its consumer may leave unread.
    Live(Arc<Semaphore>),
}

/// Each names its row by its index in the submission.
pub enum Delivery {
    Audio(usize, Vec<f32>, OwnedSemaphorePermit),
    /// An error here is no fault of the row's, such as a full disk.
    End(usize, Result<Outcome>),
}

/// A row's chunks, added up.
#[derive(Default)]
pub struct Outcome {
    pub values: Values,
    /// All that were made, wherever they went.
    pub samples: usize,
    pub audio: Vec<f32>,
    /// The clip's number, if it is in the spool instead.
    pub spooled: Option<u64>,
    /// Its frames, as a PNG or an MP4.
    pub file: Option<Vec<u8>>,
    pub encode_s: f64,
    pub warnings: Vec<String>,
    pub error: Option<String>,
    pub first_chunk_at: Option<u64>,
}

pub struct Sink {
    index: usize,
    route: Route,
    consumer: UnboundedSender<Delivery>,
    so_far: Outcome,
    long: Option<LongClip>,
    frames: Option<Frames>,
    /// The samples that a live consumer has been sent, in any attempt.
    sent: usize,
}

impl Sink {
    pub fn new(index: usize, route: Route, consumer: UnboundedSender<Delivery>) -> Self {
        Self {
            index,
            route,
            consumer,
            so_far: Outcome::default(),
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
        (self.so_far, self.long, self.frames) = (Outcome::default(), None, None);
    }

    /// Says whether the row has ended, which may be before its last chunk.
    pub(super) fn add(&mut self, chunk: Chunk) -> bool {
        self.add_encoding(chunk, None)
    }

    /// The same, for a model that may make frames. Their row is delivered once they are a file.
    pub(super) fn add_encoding(&mut self, chunk: Chunk, turn: Option<Turn<'_>>) -> bool {
        let has_frames_twice = self.frames.is_some() && chunk.frames.is_some();
        self.frames = chunk.frames.or(self.frames.take());
        let outcome = &mut self.so_far;
        outcome.first_chunk_at.get_or_insert_with(now);
        outcome.error = chunk.error.or_else(|| has_frames_twice.then(|| FRAMES_TWICE.into()));
        outcome.warnings.extend(chunk.warning.filter(|it| !outcome.warnings.contains(it)));
        for (name, value) in chunk.values {
            match (outcome.values.entry(name).or_insert(Value::Null), value) {
                (Value::String(text), Value::String(more)) => *text += &more,
                (Value::Array(numbers), Value::Array(more)) => numbers.extend(more),
                (_, Value::Null) => {}
                (earlier, value) => *earlier = value,
            }
        }
        let kept = self.add_audio(chunk.audio, chunk.is_last);
        let has_ended = chunk.is_last || self.so_far.error.is_some() || kept.is_err();
        if has_ended {
            let mut outcome = std::mem::take(&mut self.so_far);
            if let (Route::Spool(spool, _), None) = (&self.route, &outcome.error) {
                outcome.spooled = self.long.take().map(|clip| spool.put(clip));
            }
            let (index, consumer) = (self.index, self.consumer.clone());
            match self.frames.take().zip(turn).filter(|_| outcome.error.is_none()) {
                Some((frames, (encoders, place))) => {
                    let place = Arc::clone(place);
                    encoders.spawn(move || {
                        if !consumer.is_closed() {
                            add_file(&mut outcome, frames);
                        }
                        drop(place);
                        _ = consumer.send(Delivery::End(index, kept.map(|()| outcome)));
                    });
                }
                None => _ = consumer.send(Delivery::End(index, kept.map(|()| outcome))),
            }
        }
        has_ended
    }

    fn add_audio(&mut self, mut audio: Vec<f32>, is_last: bool) -> Result<()> {
        let outcome = &mut self.so_far;
        outcome.samples += audio.len();
        match &self.route {
            _ if outcome.error.is_some() => {}
            Route::Nowhere => {}
            // A row that is tried again has the same seed, so its listener goes on from where it was.
            Route::Live(_) if outcome.samples <= self.sent => {}
            Route::Live(room) => {
                audio.drain(..audio.len() - (outcome.samples - self.sent));
                self.sent = outcome.samples;
                let bytes = size_of_val(&audio[..]).clamp(CHUNK_BYTES.0, CHUNK_BYTES.1);
                match Arc::clone(room).try_acquire_many_owned(bytes as u32) {
                    Ok(room) => _ = self.consumer.send(Delivery::Audio(self.index, audio, room)),
                    Err(_) => outcome.error = Some(FELL_BEHIND.into()),
                }
            }
            _ if outcome.samples > MAX_SAMPLES => {
                outcome.error = Some(format!("it made over {MAX_SAMPLES} samples"));
            }
            _ if outcome.audio.is_empty() => outcome.audio = audio,
            _ => outcome.audio.extend(audio),
        }
        if let Route::Spool(_, scratch) = &self.route
            && outcome.samples > HELD_SAMPLES
            && (is_last || outcome.audio.len() >= BLOCK_SAMPLES)
        {
            let held = std::mem::take(&mut outcome.audio);
            // Decode finds these in a short clip. With no early exit, this vectorises.
            if !held.iter().fold(true, |all, sample| all & sample.is_finite()) {
                outcome.error.get_or_insert("it made a sample that is NaN or infinite".into());
            }
            self.long.get_or_insert_with(|| LongClip::new(scratch)).append(&held)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    fn chunk(samples: std::ops::Range<usize>) -> Chunk {
        Chunk { audio: samples.map(|it| it as f32).collect(), ..Chunk::default() }
    }

    #[test]
    fn a_listener_gets_each_sample_once_however_its_row_is_cut_and_tried_again() {
        for seed in 1..100usize {
            let (consumer, mut deliveries) = unbounded_channel();
            let mut sink = Sink::new(0, Route::Live(Semaphore::new(1 << 20).into()), consumer);
            for (attempt, len) in [seed * 37 % 500, seed * 101 % 500, 500].into_iter().enumerate() {
                let step = 1 + (seed * 13 + attempt * 29) % 60;
                sink.restart();
                (0..len)
                    .step_by(step)
                    .for_each(|at| assert!(!sink.add(chunk(at..len.min(at + step)))));
            }
            let mut heard = Vec::new();
            while let Ok(Delivery::Audio(_, audio, _)) = deliveries.try_recv() {
                heard.extend(audio);
            }
            assert_eq!(heard, chunk(0..500).audio);
        }
    }

    #[test]
    fn only_what_is_unread_counts_against_a_listener() {
        let (consumer, mut deliveries) = unbounded_channel();
        let mut sink = Sink::new(0, Route::Live(Semaphore::new(8000).into()), consumer);
        for _ in 0..10 {
            assert!(!sink.add(chunk(0..1000)) && deliveries.try_recv().is_ok());
        }
        assert_eq!([(); 3].map(|()| sink.add(chunk(0..1000))), [false, false, true]);
        let last = std::iter::from_fn(|| deliveries.try_recv().ok()).last();
        assert!(
            matches!(last, Some(Delivery::End(0, Ok(it))) if it.error.as_deref() == Some(FELL_BEHIND))
        );
    }
}
