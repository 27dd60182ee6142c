//! One copy of a model: its process, and the rows that it has been sent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use pipeline_stage::Device;
use pipeline_stage::protocol::{Chunk, Request, Usage};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use super::clock;
use super::encoders::Encoding;
use super::process::Process;
use super::queue::QueuedRow;
use super::trial::Trial;
use crate::process;
use crate::trace::{self, Span};

/// Loading may download or compile in silence, so it gets longer than a batch does.
const LOAD_PATIENCE: u32 = 6;
const MIN_LOAD_TIME: Duration = Duration::from_secs(120);
const KEPT_LATENCIES: usize = 4096;
/// Loads are sums of rows' shares of a batch, which may be off by this much.
pub(super) const ROUNDING: f64 = 1e-6;

/// A reading of one model process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelUsage {
    /// `host/pid`.
    pub name: String,
    /// Its place in the chain.
    pub stage: usize,
    /// The time that it has spent on rows, as a mean over its streams.
    pub busy_s: f64,
    /// The batches that it has held, summed over time. A part of a continuous batch counts as that.
    pub batches_s: f64,
    /// Its highest resident memory.
    pub peak_memory_bytes: Option<u64>,
    /// Its GPU allocator's peak.
    pub peak_gpu_bytes: Option<u64>,
    /// The seconds that each of its latest rows took, from being sent to its last chunk. The newest
    /// is last.
    #[serde(default)]
    pub latencies_s: Vec<f32>,
    /// How many rows it has ended.
    #[serde(default)]
    pub rows: usize,
}

/// A batch that a process has been sent. It is dropped with the last of its rows.
struct Sent {
    at: Instant,
    /// The batches that its process had been sent before it, in all.
    after: f64,
    /// When a stream became free for it.
    begun_at: OnceLock<Instant>,
    _span: Span,
}

/// A row that a process has been sent.
struct Running {
    queued: QueuedRow,
    /// The part of a batch that it takes up.
    share: f64,
    sent: Arc<Sent>,
}

pub(super) struct Replica {
    pub(super) process: Box<dyn Process>,
    /// The id of the process that the model runs in, which may be a child of that one.
    pub(super) model_process: u32,
    /// This tells its replies from those of the process that it replaced.
    pub(super) serial: u64,
    pub(super) device: Device,
    /// The batch size that it was loaded with, once that is known.
    pub(super) batch_size: Option<usize>,
    pub(super) is_ready: bool,
    /// It has a row that may have killed another process, and so gets no others.
    pub(super) has_suspect: bool,
    /// While it has one, it gets no other rows.
    pub(super) trial: Option<Trial>,
    pub(super) last_heard: Instant,
    /// When the last of its rows were cancelled, if it may be working on them still.
    pub(super) cancelled_at: Option<Instant>,
    /// Its span in a trace, until it is ready.
    pub(super) loading: Option<Span>,
    /// Its rows, by their keys.
    running: BTreeMap<u64, Running>,
    /// The batches that it works on at once.
    pub(super) streams: f64,
    /// The batches that wait in its process for a stream, oldest first.
    unbegun: VecDeque<Weak<Sent>>,
    /// The batches that it has been sent, in all.
    sent: f64,
    load: f64,
    batches_s: f64,
    latencies_s: VecDeque<f32>,
    rows: usize,
    askers: VecDeque<UnboundedSender<ModelUsage>>,
}

impl Replica {
    pub(super) fn new(
        process: Box<dyn Process>,
        serial: u64,
        device: Device,
        batch_size: Option<usize>,
        trial: Option<Trial>,
    ) -> Self {
        Self {
            loading: Some(trace::task("load", process.id())),
            model_process: process.id(),
            process,
            trial,
            cancelled_at: None,
            serial,
            device,
            batch_size,
            is_ready: false,
            has_suspect: false,
            last_heard: clock::now(),
            running: BTreeMap::new(),
            askers: VecDeque::new(),
            streams: 1.0,
            unbegun: VecDeque::new(),
            sent: 0.0,
            load: 0.0,
            batches_s: 0.0,
            latencies_s: VecDeque::new(),
            rows: 0,
        }
    }

    /// How many batches it holds.
    pub(super) fn load(&self) -> f64 {
        if self.running.is_empty() { 0.0 } else { self.load }
    }

    /// Whether it may be given rows from the queue.
    pub(super) fn takes_batches(&self) -> bool {
        self.is_ready && self.trial.is_none() && (self.load() == 0.0 || !self.has_suspect)
    }

    pub(super) fn has_ended_rows(&self) -> bool {
        self.rows > 0
    }

    /// A row that it is working on, and when that was sent.
    pub(super) fn row(&self, key: u64) -> Option<(&QueuedRow, Instant)> {
        self.running.get(&key).map(|running| (&running.queued, running.sent.at))
    }

    /// Sends its trial's next batch once the last is done, or ends the trial.
    pub(super) fn advance_trial(&mut self) {
        if self.is_ready && self.running.is_empty() {
            match self.trial.as_mut().and_then(Trial::next_batch) {
                Some(batch) => self.send_whole(batch),
                None => self.trial = None,
            }
        }
    }

    /// How long it was allowed, if it has been silent for longer.
    pub(super) fn overdue(&self, timeout: Duration) -> Option<Duration> {
        let allowed = match self.is_ready {
            true => (!self.running.is_empty()).then_some(timeout)?,
            false => timeout.saturating_mul(LOAD_PATIENCE).max(MIN_LOAD_TIME),
        };
        (clock::since(self.last_heard) > allowed).then_some(allowed)
    }

    /// Sends rows that count as one whole batch, however few they are.
    pub(super) fn send_whole(&mut self, batch: Vec<QueuedRow>) {
        let share = 1.0 / batch.len() as f64;
        self.send(batch, usize::MAX, |_| share);
    }

    /// Sends a batch, of which each row takes up its `share`. Each message has `rows_at_once` of
    /// the rows.
    pub(super) fn send(
        &mut self,
        batch: Vec<QueuedRow>,
        rows_at_once: usize,
        share: impl Fn(&QueuedRow) -> f64,
    ) {
        if self.running.is_empty() {
            self.last_heard = clock::now();
            self.load = 0.0;
        }
        let span = trace::task("model batch", self.process.id());
        let _span = span.with(|| json!({"rows": batch.len()}));
        for part in batch.chunks(rows_at_once) {
            let rows = part.iter().map(|queued| queued.row.clone()).collect();
            let arrays = part.iter().map(|queued| queued.audio.clone()).collect();
            self.process.send(Request::Batch { rows }, arrays);
        }
        let sent =
            Arc::new(Sent { at: clock::now(), after: self.sent, begun_at: OnceLock::new(), _span });
        self.unbegun.push_back(Arc::downgrade(&sent));
        for queued in batch {
            let share = share(&queued);
            self.load += share;
            self.sent += share;
            self.running.insert(queued.row.key, Running { queued, share, sent: Arc::clone(&sent) });
        }
        self.note_begun_batches();
    }

    /// A batch begins once less is ahead of it than the streams hold.
    fn note_begun_batches(&mut self) {
        let ended = self.sent - self.load();
        while let Some(next) = self.unbegun.front().map(Weak::upgrade) {
            if let Some(sent) = next {
                if sent.after - ended > self.streams - ROUNDING {
                    return;
                }
                sent.begun_at.get_or_init(clock::now);
            }
            self.unbegun.pop_front();
        }
    }

    /// Gives a chunk to its row's sink. A chunk for a row that it no longer has is dropped.
    pub(super) fn deliver(&mut self, chunk: Chunk, encoding: Option<Encoding<'_>>) {
        let Chunk { key, is_last, .. } = chunk;
        let running = self.running.get_mut(&key);
        let has_ended = running.is_some_and(|Running { queued, sent, .. }| {
            queued.sink.set_service(clock::since(*sent.begun_at.get().unwrap_or(&sent.at)));
            queued.sink.add(chunk, encoding)
        });
        if has_ended && let Some(Running { share, sent, .. }) = self.running.remove(&key) {
            if !is_last {
                self.process.send(Request::Cancel { keys: vec![key] }, Vec::new());
            }
            let latency = clock::since(sent.at);
            self.latencies_s.drain(..self.latencies_s.len().saturating_sub(KEPT_LATENCIES));
            self.latencies_s.push_back(latency.as_secs_f32());
            self.rows += 1;
            self.cancelled_at = None;
            self.load -= share;
            self.batches_s += share * latency.as_secs_f64();
            self.note_begun_batches();
        }
    }

    /// Takes rows back, with their chunks so far made void.
    fn take_back(&mut self, is_chosen: impl Fn(&Running) -> bool) -> Vec<QueuedRow> {
        let chosen = self.running.extract_if(.., |_, running| is_chosen(running));
        let restart = |(_, mut running): (u64, Running)| {
            self.load -= running.share;
            running.queued.sink.restart();
            running.queued
        };
        chosen.map(restart).collect()
    }

    /// Takes back the rows with these keys, to be tried again.
    pub(super) fn recall(&mut self, keys: &[u64]) -> Vec<QueuedRow> {
        self.take_back(|running| keys.contains(&running.queued.row.key))
    }

    pub(super) fn recall_all(&mut self) -> Vec<QueuedRow> {
        self.take_back(|_| true)
    }

    /// Takes back the batch that it was most likely working on.
    pub(super) fn recall_oldest_batch(&mut self) -> Vec<QueuedRow> {
        let batches = self.running.values().map(|running| &running.sent);
        let Some(oldest) = batches.min_by_key(|sent| sent.at).cloned() else { return Vec::new() };
        self.take_back(|running| Arc::ptr_eq(&running.sent, &oldest))
    }

    /// Stops work on rows that nobody is waiting for.
    pub(super) fn cancel_abandoned(&mut self) {
        let abandoned = self.take_back(|running| running.queued.sink.is_closed());
        if let Some(trial) = &mut self.trial {
            trial.rows.retain(|row| !row.sink.is_closed());
        }
        if !abandoned.is_empty() {
            if self.running.is_empty() {
                self.cancelled_at.get_or_insert_with(clock::now);
            }
            let keys = abandoned.iter().map(|queued| queued.row.key).collect();
            self.process.send(Request::Cancel { keys }, Vec::new());
        }
    }

    pub(super) fn ask_usage(&mut self, resets_peaks: bool, asker: UnboundedSender<ModelUsage>) {
        if resets_peaks {
            process::reset_peak_memory(self.model_process);
        }
        self.askers.push_back(asker);
        self.process.send(Request::Usage { resets_peaks }, Vec::new());
    }

    pub(super) fn answer_usage(&mut self, Usage { busy_s, peak_gpu_bytes }: Usage) {
        let id = self.model_process;
        let usage = ModelUsage {
            name: format!("{}/{id}", process::host()),
            stage: 0,
            busy_s,
            batches_s: self.batches_s,
            peak_memory_bytes: process::peak_memory(id),
            peak_gpu_bytes,
            latencies_s: self.latencies_s.iter().copied().collect(),
            rows: self.rows,
        };
        self.askers.pop_front().map(|asker| asker.send(usage));
    }
}
