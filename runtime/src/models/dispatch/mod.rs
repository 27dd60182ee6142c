//! The thread that owns a model's replicas: it sends them batches, and hears their replies.

mod recovery;

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use pipeline_stage::protocol::{Chunk, ModelInfo, OWN_BATCH_SIZE, Reply, Request};
use pipeline_stage::{Device, ModelSpec};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use self::recovery::Doubted;
use super::code::{SourceFiles, check_code, code_changed};
use super::encoders::Encoders;
use super::host;
use super::process::{self, Process};
use super::queue::{Burst, Limits, Waiting, take_batch};
use super::replica::{ModelUsage, Replica};
use super::served::{Fault, FaultKind, State};
use super::tracebacks::Listeners;
use super::trial::{Control, Trial};
use crate::backlog::{Backlog, Place};

const TICK: Duration = Duration::from_millis(250);
/// A Python stage that works on for this long after all its rows were cancelled is restarted.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);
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

/// A replica that is between processes.
struct Restart {
    at: Instant,
    device: Device,
    trial: Option<Trial>,
}

pub(super) struct Dispatcher {
    /// As commands know it.
    asked_spec: ModelSpec,
    /// With its batch and streams as they are now.
    spec: ModelSpec,
    sources: Arc<SourceFiles>,
    listeners: Arc<Listeners>,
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
    restarts: Vec<Restart>,
    serials: std::ops::RangeFrom<u64>,
    info: Option<ModelInfo>,
    /// The digests of a stage's own files that its card does not list.
    late_imports: BTreeMap<String, String>,
    queue: VecDeque<Waiting>,
    /// Parts of batches that failed.
    retries: VecDeque<Vec<Waiting>>,
    suspects: VecDeque<Waiting>,
    /// Rows that could not reach a file or a server, oldest first, until it is known if others can.
    doubted: VecDeque<Doubted>,
    /// One of the rows that have succeeded.
    control: Option<Control>,
    is_held: bool,
    burst: Option<Burst>,
    /// `None` once a row is done.
    early_deaths: Option<u32>,
    failed_loads: u32,
    /// How many rows were given a last try while no row had succeeded.
    last_tries: usize,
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
        sources: Arc<SourceFiles>,
        listeners: Arc<Listeners>,
    ) -> Self {
        Self {
            asked_spec: spec.clone(),
            spec,
            events,
            state,
            sources,
            listeners,
            threads,
            threads_each: threads,
            encoders: None,
            unstarted: Vec::new(),
            replicas: Vec::new(),
            restarts: Vec::new(),
            serials: 0..,
            info: None,
            late_imports: BTreeMap::new(),
            queue: VecDeque::new(),
            retries: VecDeque::new(),
            suspects: VecDeque::new(),
            doubted: VecDeque::new(),
            control: None,
            is_held: false,
            burst: None,
            early_deaths: Some(0),
            failed_loads: 0,
            last_tries: 0,
        }
    }

    pub(super) fn run(mut self, events: &Receiver<Event>) {
        if let Err(mut fault) = self.serve(events) {
            fault.cause = format!("{}: {}", self.spec.name, fault.cause);
            self.state.send_replace(State::Failed { fault, at: Instant::now() });
        }
    }

    fn serve(&mut self, events: &Receiver<Event>) -> Result<(), Fault> {
        self.unstarted = devices(&self.spec)?;
        self.threads_each = (self.threads / self.unstarted.len()).max(1);
        let first = self.unstarted.remove(0);
        self.start(first, None)?;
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
                self.excuse_pause(next_check.elapsed());
                self.check_processes()?;
                next_check = Instant::now() + TICK;
            }
            let is_due = |restart: &mut Restart| restart.at <= Instant::now();
            for restart in self.restarts.extract_if(.., is_due).collect::<Vec<_>>() {
                self.start(restart.device, restart.trial)?;
            }
            self.replicas.iter_mut().for_each(Replica::advance_trial);
            while self.send_next(false) {}
            self.settle_doubt_if_idle();
        }
    }

    fn start(&mut self, device: Device, trial: Option<Trial>) -> Result<(), Fault> {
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
            trial,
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
                self.doubted.retain(|doubted| is_wanted(&doubted.row));
                self.retries.iter_mut().for_each(|rows| rows.retain(is_wanted));
                self.retries.retain(|rows| !rows.is_empty());
                self.replicas.iter_mut().for_each(Replica::cancel_abandoned);
                let trials = self.restarts.iter_mut().flat_map(|restart| &mut restart.trial);
                trials.for_each(|trial| trial.rows.retain(is_wanted));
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
            Some(Reply::Alive) => {}
            Some(Reply::Idle) => replica.cancelled_at = None,
            Some(Reply::Forked { pid }) => replica.model_process = pid,
            Some(Reply::Usage { usage }) => replica.answer_usage(usage),
            Some(Reply::Traceback { traceback }) => {
                self.listeners.tell(&self.asked_spec, &traceback);
            }
            Some(Reply::Imported { name, digest, path }) => {
                self.sources.watch(path);
                if *self.late_imports.entry(name.clone()).or_insert(digest.clone()) != digest {
                    return Err(code_changed(&[name]).into());
                }
            }
            Some(Reply::Chunks { chunks }) => {
                let turn = self.encoders.as_ref().map(|encoders| (encoders, place));
                let mut latest_success = None;
                for chunk in chunks {
                    if chunk.is_last {
                        self.early_deaths = None;
                        if let (Some((row, sent)), None) = (replica.row(chunk.key), &chunk.error) {
                            Control::keep_smaller(&mut self.control, row);
                            latest_success = latest_success.max(Some(sent));
                        }
                    }
                    replica.deliver(chunk, turn);
                }
                if let Some(sent) = latest_success {
                    self.retry_doubted_before(sent);
                }
            }
            Some(Reply::Ready { info }) => self.loaded(index, info)?,
            Some(Reply::Failed { keys, cause, is_out_of_memory, unreachable }) => {
                let mut fault = Fault::reported(cause, is_out_of_memory);
                if let (FaultKind::Other, Some(what)) = (fault.kind, unreachable) {
                    fault.kind = FaultKind::Unreachable(what);
                }
                self.rows_failed(index, &keys, fault)?;
            }
            Some(Reply::Outage { keys, cause }) => {
                self.rows_failed(index, &keys, Fault { cause, kind: FaultKind::Outage })?;
            }
            Some(Reply::Fatal { cause, is_out_of_memory }) => {
                self.process_failed(index, Fault::reported(cause, is_out_of_memory))?;
            }
            None => {
                let ending = replica.process.stop();
                self.process_failed(index, ending)?;
            }
        }
        Ok(())
    }

    fn loaded(&mut self, index: usize, mut info: ModelInfo) -> Result<(), Fault> {
        if let Some(first) = &self.info {
            check_code(&info, &first.code)?;
            if info.revision != first.revision {
                return Err(String::from("its weights have changed since the job began").into());
            }
        } else if info.makes_frames {
            Encoders::add_outputs(&mut info);
            self.encoders = Some(Encoders::new(self.threads)?);
        }
        info.sources.iter().for_each(|path| self.sources.watch(path.clone()));
        let replica = &mut self.replicas[index];
        replica.loading = None;
        replica.is_ready = true;
        replica.batch_size = Some(info.batch_size);
        self.failed_loads = 0;
        // Later replicas would choose by the memory that earlier ones have left.
        if self.spec.batch_size.is_none() {
            self.spec.batch_size = Some(info.batch_size);
            self.spec.default_options.insert(OWN_BATCH_SIZE.into(), "true".into());
        }
        self.spec.streams.get_or_insert(info.streams);
        let info = self.info.get_or_insert(info).clone();
        for device in std::mem::take(&mut self.unstarted) {
            self.start(device, None)?;
        }
        if self.restarts.is_empty() && self.replicas.iter().all(|replica| replica.is_ready) {
            self.state.send_replace(State::Ready {
                info: info.into(),
                replicas: self.replicas.len(),
                is_halved: self.is_halved(),
            });
        }
        Ok(())
    }

    /// A check that is this `late` follows a pause of this process, in which no model could be heard.
    fn excuse_pause(&mut self, late: Duration) {
        if late > TICK {
            for replica in &mut self.replicas {
                replica.last_heard = Instant::now().min(replica.last_heard + late);
            }
            let running = self.replicas.iter_mut().flat_map(|replica| &mut replica.trial);
            let resting = self.restarts.iter_mut().flat_map(|restart| &mut restart.trial);
            running.chain(resting).for_each(|trial| trial.excuse_pause(late));
        }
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
                self.process_failed(index, cause.into())?;
            } else if self.spec.is_python()
                && replica.cancelled_at.is_some_and(|at| at.elapsed() > CANCEL_PATIENCE)
            {
                self.restart(index, None, Duration::ZERO);
            }
        }
        Ok(())
    }

    fn warn(&self, words: std::fmt::Arguments<'_>) {
        let line = format!("warning: {}: {words}", self.spec.name);
        _ = writeln!(std::io::stderr(), "{}", line.replace(char::is_control, " "));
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
        let Self { spec, info: Some(info), replicas, queue, .. } = self else { return false };
        if queue.is_empty() && self.retries.is_empty() && self.suspects.is_empty() {
            return false;
        }
        let loads = replicas.iter_mut().map(|replica| (replica.load(), replica));
        let open = loads.filter(|(load, it)| {
            it.is_ready && it.trial.is_none() && (*load == 0.0 || !it.has_suspect)
        });
        let Some((load, replica)) = open.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        let rows = even_batch.or(spec.batch_size).unwrap_or(info.batch_size);
        let limits = Limits { rows, seconds: spec.batch_seconds, tokens: spec.batch_tokens };
        // One batch more than its streams hold is on its way while they work.
        let (streams, has_suspect) = (info.streams as f64, !self.suspects.is_empty());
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
        let (is_continuous, equal_share) = (info.is_continuous, 1.0 / batch.len() as f64);
        replica.has_suspect = has_suspect;
        let has_voices = info.takes_audio.as_ref().is_some_and(|it| it.voice_samples.is_some());
        let is_long =
            has_voices && !spec.is_python() && batch.iter().any(|it| !it.audio.is_empty());
        let rows_at_once = if is_continuous && is_long { VOICES_AT_ONCE } else { usize::MAX };
        replica.send(batch, rows_at_once, |row| {
            if is_continuous { limits.share(row) } else { equal_share }
        });
        true
    }
}
