//! When a batch is due, and which replica gets it.

use std::time::Duration;

use super::Dispatcher;
use crate::models::clock;
use crate::models::queue::{Burst, Fullness, Limits, take_batch};
use crate::models::replica::ROUNDING;

/// The rest of a burst may itself be waiting, for the memory that the first rows hold.
const BURST_PATIENCE: Duration = Duration::from_secs(10);
/// A batch's voices take tens of milliseconds to send, in which the model can start on the first.
const VOICES_AT_ONCE: usize = 8;

impl Dispatcher {
    /// How long the oldest row waits for its batch to fill.
    pub(super) fn max_wait(&self) -> Duration {
        match self.burst {
            None => self.spec.max_wait,
            Some(Burst { submissions: 0, .. }) => Duration::ZERO,
            Some(_) => BURST_PATIENCE,
        }
    }

    /// Sends the batches that are full or have waited long enough, as far as there is room.
    pub(super) fn send_due(&mut self) {
        while self.send_next(Fullness::Full) {}
    }

    /// Sends part batches too, however short their wait has been.
    pub(super) fn send_all(&mut self) {
        while self.send_next(Fullness::Any) {}
    }

    /// Sends one batch to the least loaded replica, and says whether it did. A batch that has waited
    /// for an idle stream need not have the `fullness`.
    fn send_next(&mut self, fullness: Fullness) -> bool {
        let oldest = self.queue.front();
        let has_waited = oldest.is_some_and(|row| clock::since(row.since) >= self.max_wait());
        let even_batch = self.burst.and_then(|burst| burst.even_batch);
        let Self { spec, info: Some(info), replicas, queue, .. } = self else { return false };
        if queue.is_empty() && self.retries.is_empty() && self.suspects.is_empty() {
            return false;
        }
        let open = replicas.iter_mut().filter(|replica| replica.takes_batches());
        let Some(replica) = open.min_by(|a, b| a.load().total_cmp(&b.load())) else { return false };
        let load = replica.load();
        let streams = info.streams as f64;
        let rows = even_batch.or(spec.batch_size).unwrap_or(info.batch_size);
        // Each entry in a function's queue is a whole block already.
        let rows = if spec.is_function() { 1 } else { rows };
        let limits = Limits { rows, seconds: spec.batch_seconds, tokens: spec.batch_tokens };
        let has_suspect = !self.suspects.is_empty();
        let batch = if has_suspect {
            self.suspects.pop_front_if(|_| load == 0.0).map(|row| vec![row])
        } else if load > streams + ROUNDING && !self.is_held {
            // One batch more than its streams hold is on its way while they work.
            None
        } else if even_batch.is_some() && !has_waited {
            self.retries.pop_front()
        } else {
            let has_idle_stream = load < streams - ROUNDING && !self.is_held;
            let fullness = if has_waited && has_idle_stream { Fullness::Any } else { fullness };
            self.retries.pop_front().or_else(|| take_batch(queue, limits, fullness))
        };
        let Some(batch) = batch else { return false };
        replica.has_suspect = has_suspect;
        replica.streams = streams;
        if !info.is_continuous {
            replica.send_whole(batch);
            return true;
        }
        let has_voices =
            info.takes_audio.as_ref().is_some_and(|input| input.voice_samples.is_some());
        let is_long =
            has_voices && !spec.is_python() && batch.iter().any(|row| !row.audio.is_empty());
        let rows_at_once = if is_long { VOICES_AT_ONCE } else { usize::MAX };
        replica.send(batch, rows_at_once, |row| limits.share(row));
        true
    }
}
