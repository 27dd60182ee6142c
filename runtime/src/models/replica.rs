//! One copy of a model: its process, and the rows that it has been sent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_stage::Device;
use pipeline_stage::protocol::{Chunk, Request, Usage};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use super::encoders::Turn;
use super::process::Process;
use super::queue::Waiting;
use super::trial::Trial;
use crate::process;
use crate::trace::{self, Span};

/// Loading may download or compile in silence, so it gets longer than a batch does.
const LOAD_PATIENCE: u32 = 6;
const MIN_LOAD_TIME: Duration = Duration::from_secs(120);
const KEPT_LATENCIES: usize = 4096;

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
    /// Of its latest rows, newest last: the seconds from being sent to it to their last chunks.
    #[serde(default)]
    pub latencies_s: Vec<f32>,
    /// How many rows it has ended.
    #[serde(default)]
    pub rows: usize,
}

/// A batch that a process has been sent. It is dropped with the last of its rows.
struct Sent {
    at: Instant,
    _span: Span,
}

pub(super) struct Replica {
    pub(super) process: Process,
    /// The id of the process that the model runs in, which may be a child of that one.
    pub(super) model_process: u32,
    /// Tells its replies from those of the process that it replaced.
    pub(super) serial: u64,
    pub(super) device: Device,
    /// What it was loaded with, once that is known.
    pub(super) batch_size: Option<usize>,
    pub(super) is_ready: bool,
    /// It has a row that may have killed another process, and so gets no others.
    pub(super) has_suspect: bool,
    /// While it has one, it gets no other rows.
    pub(super) trial: Option<Trial>,
    pub(super) last_heard: Instant,
    /// When the last of its rows were cancelled, if it may be working on them still.
    pub(super) cancelled_at: Option<Instant>,
    /// Open until it is ready.
    pub(super) loading: Option<Span>,
    /// Each with its part of a batch.
    running: BTreeMap<u64, (Waiting, f64, Arc<Sent>)>,
    load: f64,
    batches_s: f64,
    latencies_s: VecDeque<f32>,
    rows: usize,
    askers: VecDeque<UnboundedSender<ModelUsage>>,
}

impl Replica {
    pub(super) fn new(
        process: Process,
        serial: u64,
        device: Device,
        batch_size: Option<usize>,
        trial: Option<Trial>,
    ) -> Self {
        let (last_heard, running, askers) = (Instant::now(), BTreeMap::new(), VecDeque::new());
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
            last_heard,
            running,
            askers,
            load: 0.0,
            batches_s: 0.0,
            latencies_s: VecDeque::new(),
            rows: 0,
        }
    }

    /// In batches.
    pub(super) fn load(&self) -> f64 {
        if self.running.is_empty() { 0.0 } else { self.load }
    }

    pub(super) fn has_ended_rows(&self) -> bool {
        self.rows > 0
    }

    /// A row that it is working on, and when that was sent.
    pub(super) fn row(&self, key: u64) -> Option<(&Waiting, Instant)> {
        self.running.get(&key).map(|(waiting, _, sent)| (waiting, sent.at))
    }

    /// Sends its trial's next batch once the last is done, or ends the trial.
    pub(super) fn advance_trial(&mut self) {
        if self.is_ready && self.running.is_empty() {
            match self.trial.as_mut().and_then(Trial::next_batch) {
                Some(batch) => {
                    let share = 1.0 / batch.len() as f64;
                    self.send(batch, usize::MAX, |_| share);
                }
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
        (self.last_heard.elapsed() > allowed).then_some(allowed)
    }

    /// Each message has `rows_at_once` of the rows.
    pub(super) fn send(
        &mut self,
        batch: Vec<Waiting>,
        rows_at_once: usize,
        share: impl Fn(&Waiting) -> f64,
    ) {
        if self.running.is_empty() {
            (self.last_heard, self.load) = (Instant::now(), 0.0);
        }
        let span = trace::task("model batch", self.process.id());
        let _span = span.with(|| json!({"rows": batch.len()}));
        for part in batch.chunks(rows_at_once) {
            let (rows, arrays) = part.iter().map(|it| (it.row.clone(), it.audio.clone())).unzip();
            self.process.send(Request::Batch { rows }, arrays);
        }
        let sent = Arc::new(Sent { at: Instant::now(), _span });
        for waiting in batch {
            let share = share(&waiting);
            self.load += share;
            self.running.insert(waiting.row.key, (waiting, share, Arc::clone(&sent)));
        }
    }

    pub(super) fn deliver(&mut self, chunk: Chunk, turn: Option<Turn<'_>>) {
        let (key, is_last) = (chunk.key, chunk.is_last);
        let has_ended =
            self.running.get_mut(&key).is_some_and(|(it, ..)| it.sink.add_encoding(chunk, turn));
        if has_ended && let Some((_, share, sent)) = self.running.remove(&key) {
            if !is_last {
                self.process.send(Request::Cancel { keys: vec![key] }, Vec::new());
            }
            self.latencies_s.drain(..self.latencies_s.len().saturating_sub(KEPT_LATENCIES));
            self.latencies_s.push_back(sent.at.elapsed().as_secs_f32());
            self.rows += 1;
            self.cancelled_at = None;
            self.load -= share;
            self.batches_s += share * sent.at.elapsed().as_secs_f64();
        }
    }

    /// Takes rows back, to be tried again.
    pub(super) fn recall(&mut self, is_chosen: impl Fn(u64) -> bool) -> Vec<Waiting> {
        let recalled = self.running.extract_if(.., |&key, _| is_chosen(key));
        let restart = |(_, (mut waiting, share, _)): (u64, (Waiting, f64, _))| {
            self.load -= share;
            waiting.sink.restart();
            waiting
        };
        recalled.map(restart).collect()
    }

    /// Takes back the batch that it was most likely working on.
    pub(super) fn recall_oldest_batch(&mut self) -> Vec<Waiting> {
        let oldest = self.running.values().map(|(.., sent)| sent).min_by_key(|sent| sent.at);
        let is_in_it = |sent| oldest.is_some_and(|oldest| Arc::ptr_eq(oldest, sent));
        let rows = self.running.iter().filter(|(_, (.., sent))| is_in_it(sent));
        let keys: Vec<u64> = rows.map(|(&key, _)| key).collect();
        self.recall(|key| keys.contains(&key))
    }

    /// Stops work on rows that nobody is waiting for.
    pub(super) fn cancel_abandoned(&mut self) {
        let abandoned = self.running.extract_if(.., |_, (waiting, ..)| waiting.sink.is_closed());
        let keys: Vec<u64> = abandoned
            .inspect(|(_, (_, share, _))| self.load -= share)
            .map(|(key, _)| key)
            .collect();
        if let Some(trial) = &mut self.trial {
            trial.rows.retain(|row| !row.sink.is_closed());
        }
        if !keys.is_empty() {
            if self.running.is_empty() {
                self.cancelled_at.get_or_insert_with(Instant::now);
            }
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
        let (name, peak_memory_bytes) =
            (format!("{}/{id}", process::host()), process::peak_memory(id));
        let usage = ModelUsage {
            name,
            stage: 0,
            busy_s,
            batches_s: self.batches_s,
            peak_memory_bytes,
            peak_gpu_bytes,
            latencies_s: self.latencies_s.iter().copied().collect(),
            rows: self.rows,
        };
        self.askers.pop_front().map(|asker| asker.send(usage));
    }
}
