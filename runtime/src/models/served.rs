//! The handle on one loaded model. Dropping it stops the model's processes.

use std::fs;
use std::io::{Error, ErrorKind, Result};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;
use pipeline_stage::secrets::Secrets;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};

use super::code::SourceFiles;
use super::dispatch::{Dispatcher, Event};
use super::process::System;
use super::queue::{Burst, QueuedRow};
use super::replica::ModelUsage;
use super::state::{FaultKind, State};
use super::tracebacks::Listeners;

/// The most features that wait for each replica, or are in it.
const WAITING_KIB: usize = 2 << 20;
const PLANS_STARTING: usize = 4;
/// After an outage has been waited out in vain, plans fail at once for this long. Otherwise each
/// piece that is passed from worker to worker would sit through the whole wait again.
const OUTAGE_REMEMBERED: Duration = Duration::from_secs(10);

/// A model that is loading or loaded. It takes rows from any number of plans.
pub struct ServedModel {
    /// What must be hidden in any message that comes from it inside its results.
    pub secrets: Secrets,
    /// For a function, the rows in a block, as its latest times call for. It is 0 at first.
    pub block_rows: AtomicUsize,
    events: mpsc::Sender<Event>,
    state: watch::Receiver<State>,
    next_key: AtomicU64,
    sources: Arc<SourceFiles>,
    /// The room for the features of all plans' rows, in KiB.
    memory: OnceLock<Arc<Semaphore>>,
    starts: Semaphore,
    busy_time: Arc<Mutex<Duration>>,
    thread: Option<JoinHandle<()>>,
}

impl ServedModel {
    pub(super) fn start(
        spec: ModelSpec,
        threads: usize,
        listeners: Arc<Listeners>,
    ) -> Result<Self> {
        let counts = [spec.batch_size, spec.batch_tokens, spec.replicas, spec.streams];
        if counts.contains(&Some(0))
            || spec.batch_seconds.is_some_and(|seconds| seconds.is_nan() || seconds <= 0.0)
        {
            return Err(Error::other("a model's batch, replicas and streams must be above 0"));
        }
        let secrets = Secrets::of_model(&spec);
        let (events, incoming) = mpsc::channel();
        let dispatcher =
            Dispatcher::new(spec, threads, Box::new(System), events.clone(), listeners);
        let state = dispatcher.state.subscribe();
        let sources = Arc::clone(&dispatcher.sources);
        let busy_time = Arc::clone(&dispatcher.busy_time);
        let thread = Builder::new()
            .name("model-dispatch".into())
            .spawn(move || dispatcher.run(&incoming))?;
        Ok(Self {
            secrets,
            block_rows: 0.into(),
            events,
            state,
            next_key: 0.into(),
            sources,
            memory: OnceLock::new(),
            starts: Semaphore::new(PLANS_STARTING),
            busy_time,
            thread: Some(thread),
        })
    }

    /// Waits until it has loaded. Also returns the number of replicas.
    pub async fn ready(&self) -> Result<(Arc<ModelInfo>, usize)> {
        let mut state = self.state.clone();
        let settled = state
            .wait_for(|state| !matches!(state, State::Loading))
            .await
            .map(|state| state.clone());
        match settled {
            Ok(State::Ready { info, replicas, .. }) => Ok((info, replicas)),
            _ => Err(self.failure().await),
        }
    }

    /// Whether loading it again would give something else: its files have changed, or its batch has.
    pub(super) fn is_stale(&self, spec: &ModelSpec) -> bool {
        let state = self.state.borrow().clone();
        match state {
            State::Loading => false,
            State::Failed { .. } => true,
            State::Ready { is_halved, .. } => {
                let weights = fs::read_dir(&spec.name).into_iter().flatten().flatten();
                is_halved
                    || self.sources.have_changed()
                    || weights.into_iter().any(|entry| self.sources.is_newer(&entry.path()))
            }
        }
    }

    /// Whether it has failed, and the next plan should load it again.
    pub(super) fn is_spent(&self) -> bool {
        match &*self.state.borrow() {
            State::Failed { fault, at } => {
                fault.kind != FaultKind::Outage || at.elapsed() > OUTAGE_REMEMBERED
            }
            _ => false,
        }
    }

    /// Why rows' sinks closed before their last chunks.
    pub async fn failure(&self) -> Error {
        // The rows that met the fault are dropped a moment before it is made known.
        let mut state = self.state.clone();
        let failed = state.wait_for(|state| matches!(state, State::Failed { .. })).await;
        match failed.map(|state| state.clone()) {
            Ok(State::Failed { fault, .. }) if fault.kind == FaultKind::OutOfMemory => {
                Error::new(ErrorKind::OutOfMemory, fault.cause)
            }
            Ok(State::Failed { fault, .. }) => Error::other(fault.cause),
            _ => Error::other("a model's dispatcher stopped"),
        }
    }

    /// A plan holds this until its first rows have room, so that few decode while there is none.
    pub async fn turn_to_start(&self) -> Option<SemaphorePermit<'_>> {
        self.starts.acquire().await.ok()
    }

    /// Waits for room for features. More than there is room for wait until they are alone.
    pub async fn room_for(&self, bytes: usize, replicas: usize) -> Option<OwnedSemaphorePermit> {
        let all = (replicas * WAITING_KIB).min(u32::MAX as usize >> 4);
        let memory = Arc::clone(self.memory.get_or_init(|| Semaphore::new(all).into()));
        memory.acquire_many_owned((bytes >> 10).min(all) as u32).await.ok()
    }

    /// The first of so many keys that no other row has.
    pub fn reserve_keys(&self, count: usize) -> u64 {
        self.next_key.fetch_add(count as u64, Ordering::Relaxed)
    }

    /// Puts rows in the queue. Their results go to their sinks.
    pub fn submit(&self, rows: Vec<QueuedRow>) {
        _ = self.events.send(Event::Submit(rows));
    }

    /// How long its replicas have had rows since the last call, added up over them. Plans share its
    /// batches, so only the sum of what they all take is exact.
    pub fn take_busy_time(&self) -> Duration {
        std::mem::take(&mut self.busy_time.lock())
    }

    /// Says which rows are on their way, if any are known to be. That stands until the next call.
    pub fn expect(&self, burst: Option<Burst>) {
        _ = self.events.send(Event::Expect(burst));
    }

    /// Cancels the rows whose sinks have closed.
    pub fn abandon(&self) {
        _ = self.events.send(Event::Abandoned);
    }

    /// While held, its processes take in every row and start on none.
    pub fn hold(&self, is_held: bool) {
        _ = self.events.send(Event::Hold { is_held });
    }

    /// A reading of each replica. By the time that they answer, held replicas have every row that
    /// was submitted.
    pub async fn usage(&self, resets_peaks: bool) -> Vec<ModelUsage> {
        let (asker, mut answers) = unbounded_channel();
        let mut all = Vec::new();
        _ = self.events.send(Event::Usage { resets_peaks, asker });
        while answers.recv_many(&mut all, usize::MAX).await > 0 {}
        all
    }
}

impl Drop for ServedModel {
    fn drop(&mut self) {
        _ = self.events.send(Event::Stop);
        // Their memory must be free before another model asks for it.
        self.thread.take().map(JoinHandle::join);
    }
}
