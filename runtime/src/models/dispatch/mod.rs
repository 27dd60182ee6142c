//! The thread that owns a model's replicas: it sends them batches, and hears their replies.

mod batches;
mod memory;
mod processes;
mod recovery;
mod replies;
mod scaling;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pipeline_stage::protocol::{ModelInfo, Reply, Request};
use pipeline_stage::{Device, ModelSpec};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use self::processes::Restart;
use self::recovery::Doubted;
use self::scaling::Spares;
use super::clock;
use super::code::SourceFiles;
use super::encoders::Encoders;
use super::process::{self, Backend};
use super::queue::{Burst, QueuedRow};
use super::replica::{ModelUsage, Replica};
use super::state::{Fault, State};
use super::tracebacks::Listeners;
use super::trial::Control;
use crate::backlog::Permit;

/// How often processes are checked for having died or hung.
const TICK: Duration = Duration::from_millis(250);

pub(super) enum Event {
    Submit(Vec<QueuedRow>),
    Expect(Option<Burst>),
    /// Some rows' sinks have closed.
    Abandoned,
    /// While held, replicas get every row and start on none.
    Hold {
        is_held: bool,
    },
    Usage {
        resets_peaks: bool,
        asker: UnboundedSender<ModelUsage>,
    },
    /// A reply from the process with that serial. `None` is its end.
    Reply(u64, Box<Option<Reply>>, Permit),
    Stop,
}

pub(super) struct Dispatcher {
    /// The spec as commands know it.
    asked_spec: ModelSpec,
    /// The spec with its batch and streams as they are now.
    spec: ModelSpec,
    backend: Box<dyn Backend>,
    pub(super) sources: Arc<SourceFiles>,
    listeners: Arc<Listeners>,
    events: Sender<Event>,
    pub(super) state: watch::Sender<State>,
    threads: usize,
    /// Each replica's share of the threads.
    threads_each: usize,
    /// Only a model that makes frames has these.
    encoders: Option<Encoders>,
    /// Replicas start once the first has loaded, so that a download or an error comes once.
    unstarted: Vec<Device>,
    spares: Spares,
    replicas: Vec<Replica>,
    restarts: Vec<Restart>,
    serials: std::ops::RangeFrom<u64>,
    info: Option<ModelInfo>,
    /// The digests of a stage's own files that its info does not list.
    late_imports: BTreeMap<String, String>,
    queue: VecDeque<QueuedRow>,
    /// Parts of batches that failed.
    retries: VecDeque<Vec<QueuedRow>>,
    /// Rows that were in a process when it died. Each is tried with nothing beside it.
    suspects: VecDeque<QueuedRow>,
    /// Rows that could not reach a file or a server, oldest first, until it is known if others can.
    doubted: VecDeque<Doubted>,
    /// One of the rows that have succeeded.
    control: Option<Control>,
    is_held: bool,
    burst: Option<Burst>,
    /// How many processes have died before any row was done. It is `None` once one is.
    early_deaths: Option<u32>,
    failed_loads: u32,
    /// How many rows were given a last try while no row had succeeded.
    last_tries: usize,
    next_check: Instant,
    /// The time in which replicas have had rows, added up over them, until someone takes it.
    pub(super) busy_time: Arc<Mutex<Duration>>,
}

impl Dispatcher {
    pub(super) fn new(
        spec: ModelSpec,
        threads: usize,
        backend: Box<dyn Backend>,
        events: Sender<Event>,
        listeners: Arc<Listeners>,
    ) -> Self {
        Self {
            asked_spec: spec.clone(),
            spares: Spares::of(&spec, threads),
            spec,
            events,
            backend,
            state: watch::Sender::new(State::Loading),
            sources: Arc::new(SourceFiles::new()),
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
            next_check: clock::now(),
            busy_time: Arc::default(),
        }
    }

    /// Serves until it is stopped or the model fails. Rows that are left then lose their sinks.
    pub(super) fn run(mut self, events: &Receiver<Event>) {
        if let Err(mut fault) = self.serve(events) {
            fault.cause = format!("{}: {}", self.spec.name, fault.cause);
            self.state.send_replace(State::Failed { fault, at: Instant::now() });
        }
    }

    fn serve(&mut self, events: &Receiver<Event>) -> Result<(), Fault> {
        self.start_first()?;
        let mut woke_at = clock::now();
        loop {
            let event = events.recv_timeout(self.time_to_sleep());
            let woke_before = std::mem::replace(&mut woke_at, clock::now());
            let busy = self.replicas.iter().filter(|replica| replica.load() > 0.0).count();
            *self.busy_time.lock() += (woke_at - woke_before) * busy as u32;
            match event {
                Ok(Event::Stop) => break,
                Ok(event) => self.handle(event)?,
                Err(_) => {}
            }
            self.advance()?;
        }
        process::let_exit(&Vec::from_iter(self.replicas.iter().map(|replica| &*replica.process)));
        Ok(())
    }

    /// The time until something may be due, if no event comes first.
    fn time_to_sleep(&self) -> Duration {
        let waited = self.queue.front().map(|oldest| clock::since(oldest.since));
        let until_batch = waited.and_then(|waited| self.max_wait().checked_sub(waited));
        until_batch.into_iter().chain(self.spares.time_left()).fold(TICK, Duration::min)
    }

    /// Does whatever is due.
    fn advance(&mut self) -> Result<(), Fault> {
        if clock::now() >= self.next_check {
            self.excuse_pause(clock::since(self.next_check));
            self.check_processes()?;
            self.next_check = clock::now() + TICK;
        }
        self.start_due()?;
        self.replicas.iter_mut().for_each(Replica::advance_trial);
        self.send_due();
        self.settle_doubt_if_idle();
        self.scale_up()
    }

    fn handle(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Submit(rows) => {
                self.queue.extend(rows);
                if let Some(burst) = &mut self.burst {
                    burst.submissions = burst.submissions.saturating_sub(1);
                }
            }
            Event::Expect(burst) => self.burst = burst,
            Event::Abandoned => self.drop_abandoned(),
            Event::Hold { is_held } => {
                self.is_held = is_held;
                for replica in &mut self.replicas {
                    replica.last_heard = clock::now();
                    replica.process.send(Request::Hold { is_held }, Vec::new());
                }
            }
            Event::Usage { resets_peaks, asker } => {
                if self.is_held {
                    self.send_all();
                }
                let ready = self.replicas.iter_mut().filter(|replica| replica.is_ready);
                ready.for_each(|replica| replica.ask_usage(resets_peaks, asker.clone()));
            }
            Event::Reply(serial, reply, permit) => {
                let is_sender = |replica: &Replica| replica.serial == serial;
                if let Some(index) = self.replicas.iter().position(is_sender) {
                    self.hear(index, *reply, &Arc::new(permit))?;
                }
            }
            Event::Stop => {}
        }
        Ok(())
    }

    fn drop_abandoned(&mut self) {
        let is_wanted = |row: &QueuedRow| !row.sink.is_closed();
        self.queue.retain(is_wanted);
        self.suspects.retain(is_wanted);
        self.doubted.retain(|doubted| is_wanted(&doubted.row));
        self.retries.iter_mut().for_each(|rows| rows.retain(is_wanted));
        self.retries.retain(|rows| !rows.is_empty());
        self.replicas.iter_mut().for_each(Replica::cancel_abandoned);
        let trials = self.restarts.iter_mut().flat_map(|restart| &mut restart.trial);
        trials.for_each(|trial| trial.rows.retain(is_wanted));
    }

    fn warn(&self, words: std::fmt::Arguments<'_>) {
        let line = format!("warning: {}: {words}", self.spec.name);
        self.backend.warn(&line.replace(char::is_control, " "));
    }
}
