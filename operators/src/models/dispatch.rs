//! The thread that owns a model's replicas: it sends them batches, and deals with their failures.
//!
//! | What befalls a batch | What is done |
//! |---|---|
//! | An exception | Its halves are tried, until a row fails alone |
//! | Out of memory | Batches are half as large from then on |
//! | A crash or a hang | The process is restarted, and each row is tried with nothing beside it |

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use pipeline_stage::protocol::{Card, Chunk, OWN_BATCH_SIZE, Reply, Request};
use pipeline_stage::{Device, ModelSpec};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::encoders::Encoders;
use super::host;
use super::process::{self, Process};
use super::queue::{Burst, Limits, Waiting, take_batch};
use super::replica::{ModelUsage, Replica};
use super::served::{Fault, State};
use crate::runtime::backlog::{Backlog, Place};

const TICK: Duration = Duration::from_millis(250);
/// One death could be chance.
const DEATHS_TO_FAIL: u32 = 2;
/// With this many deaths before any row is done, it is the model that is at fault.
const DEATHS_TO_GIVE_UP: u32 = 24;
const FAILED_LOADS_TO_GIVE_UP: u32 = 3;
/// What is halved if memory runs out before a model has said what its batch is.
const ASSUMED_BATCH: usize = 128;
const ROUNDING: f64 = 1e-6;
/// The rest of a burst may itself be waiting, for the memory that the first rows hold.
const BURST_PATIENCE: Duration = Duration::from_secs(10);
/// A process waits once it is this far ahead of the dispatcher, as when a disk is slower than it.
const UNHEARD_BYTES: usize = 16 << 20;
/// It also waits once so many of its pixels are yet to be encoded.
const UNENCODED_BYTES: usize = 256 << 20;
/// A batch's voices take tens of milliseconds to send, in which the model can start on the first.
const VOICES_AT_ONCE: usize = 8;

pub(super) enum Event {
    Submit(Vec<Waiting>),
    Expect(Option<Burst>),
    /// Some rows' sinks have closed.
    Abandoned,
    /// While held, replicas get every row and start on none.
    Hold(bool),
    Usage(bool, UnboundedSender<ModelUsage>),
    /// From the process with that serial. `None` is its end.
    Reply(u64, Box<Option<Reply>>, Place),
    Stop,
}

pub(super) struct Dispatcher {
    spec: ModelSpec,
    events: Sender<Event>,
    state: watch::Sender<State>,
    threads: usize,
    /// For each replica.
    threads_each: usize,
    /// If the model makes frames.
    encoders: Option<Encoders>,
    /// Replicas start once the first has loaded, so that a download or an error comes once.
    unstarted: Vec<Device>,
    replicas: Vec<Replica>,
    serials: std::ops::RangeFrom<u64>,
    card: Option<Card>,
    queue: VecDeque<Waiting>,
    /// Parts of batches that failed.
    retries: VecDeque<Vec<Waiting>>,
    suspects: VecDeque<Waiting>,
    is_held: bool,
    burst: Option<Burst>,
    /// `None` once a row is done.
    early_deaths: Option<u32>,
    failed_loads: u32,
}

/// Each replica's device.
fn devices(spec: &ModelSpec) -> Result<Vec<Device>, String> {
    let gpus = if spec.device == Device::Cpu { 0 } else { host::gpu_count() };
    let all: Vec<Device> = match spec.device {
        Device::Cuda(_) if gpus == 0 => return Err("there is no GPU here; try --device cpu".into()),
        Device::Cuda(Some(index)) if index >= gpus => {
            return Err(format!(
                "there is no cuda:{index}; the last GPU here is cuda:{}",
                gpus - 1
            ));
        }
        one @ Device::Cuda(Some(_)) => vec![one],
        _ if gpus == 0 => vec![Device::Cpu],
        _ => (0..gpus).map(|index| Device::Cuda(Some(index))).collect(),
    };
    Ok(all.iter().cycle().take(spec.replicas.unwrap_or(all.len())).copied().collect())
}

impl Dispatcher {
    pub(super) fn new(
        spec: ModelSpec,
        threads: usize,
        events: Sender<Event>,
        state: watch::Sender<State>,
    ) -> Self {
        let (unstarted, replicas, queue, retries, suspects) = Default::default();
        Self {
            spec,
            events,
            state,
            threads,
            threads_each: threads,
            encoders: None,
            unstarted,
            replicas,
            serials: 0..,
            card: None,
            queue,
            retries,
            suspects,
            is_held: false,
            burst: None,
            early_deaths: Some(0),
            failed_loads: 0,
        }
    }

    pub(super) fn run(mut self, events: &Receiver<Event>) {
        if let Err(mut fault) = self.serve(events) {
            fault.cause = format!("{}: {}", self.spec.name, fault.cause);

            self.state.send_replace(State::Failed(fault));
        }
    }

    fn serve(&mut self, events: &Receiver<Event>) -> Result<(), Fault> {
        self.unstarted = devices(&self.spec)?;
        self.threads_each = (self.threads / self.unstarted.len()).max(1);
        let first = self.unstarted.remove(0);
        self.start(first)?;
        let mut next_check = Instant::now();
        loop {
            let due =
                self.queue.front().and_then(|it| self.max_wait().checked_sub(it.since.elapsed()));
            match events.recv_timeout(due.unwrap_or(TICK).min(TICK)) {
                Ok(Event::Stop) => {
                    process::let_exit(self.replicas.iter().map(|it| &it.process));
                    return Ok(());
                }
                Ok(event) => self.handle(event)?,
                Err(_) => {}
            }
            if Instant::now() >= next_check {
                self.check_processes()?;
                next_check = Instant::now() + TICK;
            }
            while self.send_next(false) {}
        }
    }

    fn start(&mut self, device: Device) -> Result<(), Fault> {
        let (mut spec, events) = (self.spec.clone(), self.events.clone());
        let serial = self.serials.next().unwrap_or_default();
        spec.device = device;
        let [unheard, unencoded] = [UNHEARD_BYTES, UNENCODED_BYTES].map(|it| Backlog::new(it, 2));
        let on_reply = move |reply: Option<Reply>| {
            let chunks =
                if let Some(Reply::Chunks { chunks }) = &reply { &chunks[..] } else { &[] };
            let has_frames = chunks.iter().any(|chunk| chunk.frames.is_some());
            let backlog = if has_frames { &unencoded } else { &unheard };
            let place = backlog.enter(chunks.iter().map(Chunk::bytes).sum());
            _ = events.send(Event::Reply(serial, reply.into(), place));
        };
        self.replicas.push(Replica::new(
            Process::start(spec, self.threads_each, on_reply)?,
            serial,
            device,
            self.spec.batch_size,
        ));
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Submit(rows) => {
                self.queue.extend(rows);
                self.burst
                    .iter_mut()
                    .for_each(|it| it.submissions = it.submissions.saturating_sub(1));
            }
            Event::Expect(burst) => self.burst = burst,
            Event::Abandoned => {
                let is_wanted = |row: &Waiting| !row.sink.is_closed();
                self.queue.retain(is_wanted);
                self.suspects.retain(is_wanted);
                self.retries.iter_mut().for_each(|rows| rows.retain(is_wanted));
                self.retries.retain(|rows| !rows.is_empty());
                self.replicas.iter_mut().for_each(Replica::cancel_abandoned);
            }
            Event::Hold(is_held) => {
                self.is_held = is_held;
                for replica in &mut self.replicas {
                    replica.last_heard = Instant::now();
                    replica.process.send(Request::Hold { is_held }, Vec::new());
                }
            }
            Event::Usage(resets_peaks, asker) => {
                while self.is_held && self.send_next(true) {}
                let ready = self.replicas.iter_mut().filter(|replica| replica.is_ready);
                ready.for_each(|replica| replica.ask_usage(resets_peaks, asker.clone()));
            }
            Event::Reply(serial, reply, place) => {
                if let Some(index) = self.replicas.iter().position(|it| it.serial == serial) {
                    self.hear(index, *reply, &Arc::new(place))?;
                }
            }
            Event::Stop => {}
        }
        Ok(())
    }

    fn hear(
        &mut self,
        index: usize,
        reply: Option<Reply>,
        place: &Arc<Place>,
    ) -> Result<(), Fault> {
        let replica = &mut self.replicas[index];
        if !matches!(reply, Some(Reply::Usage { .. })) {
            replica.last_heard = Instant::now();
        }
        match reply {
            Some(
                Reply::Alive
                | Reply::Outage { .. }
                | Reply::Forked { .. }
                | Reply::Traceback { .. }
                | Reply::Imported { .. }
                | Reply::Idle,
            ) => {}
            Some(Reply::Usage { usage }) => replica.answer_usage(usage),
            Some(Reply::Chunks { chunks }) => {
                if chunks.iter().any(|chunk| chunk.is_last) {
                    self.early_deaths = None;
                }
                let turn = self.encoders.as_ref().map(|encoders| (encoders, place));
                chunks.into_iter().for_each(|chunk| replica.deliver(chunk, turn));
            }
            Some(Reply::Ready { mut card }) => {
                replica.loading = None;
                if card.makes_frames && self.card.is_none() {
                    Encoders::add_outputs(&mut card);
                    self.encoders = Some(Encoders::new(self.threads)?);
                }
                (replica.is_ready, replica.batch_size, self.failed_loads) =
                    (true, Some(card.batch_size), 0);
                // Later replicas would choose by the memory that earlier ones have left.
                if self.spec.batch_size.is_none() {
                    self.spec.batch_size = Some(card.batch_size);
                    self.spec.offers.insert(OWN_BATCH_SIZE.into(), "true".into());
                }
                self.spec.streams.get_or_insert(card.streams);
                let card = self.card.get_or_insert(card).clone();
                std::mem::take(&mut self.unstarted)
                    .into_iter()
                    .try_for_each(|it| self.start(it))?;
                if self.replicas.iter().all(|replica| replica.is_ready) {
                    let is_halved = self.spec.batch_size < Some(card.batch_size);
                    self.state.send_replace(State::Ready {
                        card: card.into(),
                        replicas: self.replicas.len(),
                        is_halved,
                    });
                }
            }
            Some(Reply::Failed { keys, cause, is_out_of_memory }) => {
                let rows = replica.recall(|key| keys.contains(&key));
                self.retry(rows, Fault { cause, is_out_of_memory })?;
            }
            Some(Reply::Fatal { cause, is_out_of_memory }) => {
                self.restart(index, Fault { cause, is_out_of_memory })?;
            }
            None => {
                let ending = replica.process.stop();
                self.restart(index, ending)?;
            }
        }
        Ok(())
    }

    fn check_processes(&mut self) -> Result<(), Fault> {
        for index in (0..self.replicas.len()).rev() {
            let replica = &self.replicas[index];
            if replica.process.has_exited() {
                replica.process.hang_up();
            } else if let Some(allowed) =
                replica.overdue(self.spec.timeout).filter(|_| !self.is_held)
            {
                let cause = format!("it made no progress for {allowed:?} (see --model-timeout)");
                self.restart(index, cause.into())?;
            }
        }
        Ok(())
    }

    fn warn(&self, words: std::fmt::Arguments<'_>) {
        let line = format!("warning: {}: {words}", self.spec.name);
        _ = writeln!(std::io::stderr(), "{}", line.replace(char::is_control, " "));
    }

    /// Says whether smaller batches than `failed` will now be tried.
    fn halve(&mut self, failed: usize, fault: &Fault) -> Result<bool, Fault> {
        if fault.is_out_of_memory && !self.spec.halves_batch {
            return Err(fault.clone());
        }
        let halves = fault.is_out_of_memory && failed > 1;
        if halves && self.spec.batch_size.is_none_or(|size| size > failed / 2) {
            self.resize(failed / 2);
            self.warn(format_args!("out of memory; going on with batches of {}", failed / 2));
        }
        Ok(halves)
    }

    fn resize(&mut self, batch_size: usize) {
        self.spec.batch_size = Some(batch_size);
        self.state.send_modify(|state| {
            if let State::Ready { card, is_halved, .. } = state {
                *is_halved = batch_size < card.batch_size;
            }
        });
    }

    fn fail(&mut self, row: Waiting, fault: Fault) {
        // It was this row that didn't fit, and not the batches that were halved to find it.
        if fault.is_out_of_memory
            && let Some(card) = &self.card
        {
            self.resize(card.batch_size);
        }
        row.fail(fault.cause);
    }

    fn requeue(&mut self, rows: Vec<Waiting>) {
        rows.into_iter().rev().for_each(|row| self.queue.push_front(row));
    }

    fn retry(&mut self, mut rows: Vec<Waiting>, fault: Fault) -> Result<(), Fault> {
        if self.halve(rows.len(), &fault)? {
            self.requeue(rows);
        } else if rows.len() > 1 {
            let second = rows.split_off(rows.len() / 2);
            self.retries.extend([rows, second]);
        } else if let Some(row) = rows.pop() {
            self.early_deaths = None;
            self.fail(row, fault);
        }
        Ok(())
    }

    fn restart(&mut self, index: usize, fault: Fault) -> Result<(), Fault> {
        let mut replica = self.replicas.remove(index);
        let mut rows = replica.recall(|_| true);
        let (device, was_ready, slots) = (replica.device, replica.is_ready, replica.batch_size);
        drop(replica);
        // A continuous model's memory is that of its slots, however few are in use.
        let has_slots =
            self.card.as_ref().map_or(!self.spec.is_python(), |card| card.is_continuous);
        let size = if has_slots {
            slots.unwrap_or(ASSUMED_BATCH)
        } else {
            rows.len().min(self.spec.batch_size.unwrap_or(1))
        };
        if self.halve(size, &fault)? {
            self.requeue(rows);
            return self.start(device);
        }
        self.early_deaths = self.early_deaths.map(|deaths| deaths + 1);
        self.failed_loads += u32::from(!was_ready);
        if !matches!(*self.state.borrow(), State::Ready { .. }) {
            return Err(fault);
        }
        if self.early_deaths >= Some(DEATHS_TO_GIVE_UP)
            || self.failed_loads >= FAILED_LOADS_TO_GIVE_UP
        {
            return Err(Fault {
                cause: format!("it keeps dying, whatever its rows: {}", fault.cause),
                ..fault
            });
        }
        self.warn(format_args!("{}; starting it again", fault.cause));
        if let [only] = &mut rows[..] {
            only.deaths += 1;
        }
        for row in rows.into_iter().rev() {
            match row.deaths {
                DEATHS_TO_FAIL.. => {
                    let cause = format!("this row keeps stopping the model: {}", fault.cause);
                    self.fail(row, Fault { cause, ..fault });
                }
                _ => self.suspects.push_front(row),
            }
        }
        self.start(device)
    }

    fn max_wait(&self) -> Duration {
        match self.burst {
            None => self.spec.max_wait,
            Some(Burst { submissions: 0, .. }) => Duration::ZERO,
            Some(_) => BURST_PATIENCE,
        }
    }

    /// Sends one batch to the least loaded replica, if one is due and there is room.
    fn send_next(&mut self, flushes: bool) -> bool {
        let has_waited =
            self.queue.front().is_some_and(|row| row.since.elapsed() >= self.max_wait());
        let even_batch = self.burst.and_then(|burst| burst.even_batch);
        let Self { spec, card: Some(card), replicas, queue, .. } = self else { return false };
        if queue.is_empty() && self.retries.is_empty() && self.suspects.is_empty() {
            return false;
        }
        let loads = replicas.iter_mut().map(|replica| (replica.load(), replica));
        let open = loads.filter(|(load, it)| it.is_ready && (*load == 0.0 || !it.has_suspect));
        let Some((load, replica)) = open.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        let rows = even_batch.or(spec.batch_size).unwrap_or(card.batch_size);
        let limits = Limits { rows, seconds: spec.batch_seconds, tokens: spec.batch_tokens };
        // One batch more than its streams hold is on its way while they work.
        let (streams, has_suspect) = (card.streams as f64, !self.suspects.is_empty());
        let batch = if has_suspect {
            self.suspects.pop_front_if(|_| load == 0.0).map(|row| vec![row])
        } else if load > streams + ROUNDING && !self.is_held {
            None
        } else if even_batch.is_some() && !has_waited {
            self.retries.pop_front()
        } else {
            let takes_part = flushes || has_waited && load < streams - ROUNDING && !self.is_held;
            self.retries.pop_front().or_else(|| take_batch(queue, limits, takes_part))
        };
        let Some(batch) = batch else { return false };
        let (is_continuous, equal_share) = (card.is_continuous, 1.0 / batch.len() as f64);
        replica.has_suspect = has_suspect;
        let has_voices = card.takes_audio.as_ref().is_some_and(|it| it.voice_samples.is_some());
        let is_long =
            has_voices && !spec.is_python() && batch.iter().any(|it| !it.audio.is_empty());
        let rows_at_once = if is_continuous && is_long { VOICES_AT_ONCE } else { usize::MAX };
        replica.send(batch, rows_at_once, |row| {
            if is_continuous { limits.share(row) } else { equal_share }
        });
        true
    }
}
