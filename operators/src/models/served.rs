//! The handle on one loaded model. Dropping it stops the model's processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::Card;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};

use super::dispatch::{Dispatcher, Event};
use super::queue::{Burst, Waiting};
use super::replica::ModelUsage;

/// The most features that wait for each replica, or are in it.
const WAITING_KIB: usize = 2 << 20;
const PLANS_STARTING: usize = 4;

/// Why a model can't go on.
#[derive(Debug, Clone)]
pub(super) struct Fault {
    pub(super) cause: String,
    pub(super) is_out_of_memory: bool,
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { cause, is_out_of_memory: false }
    }
}

#[derive(Clone)]
pub(super) enum State {
    Loading,

    Ready { card: Arc<Card>, replicas: usize, is_halved: bool },
    Failed(Fault),
}

pub(crate) struct Served {
    events: mpsc::Sender<Event>,
    state: watch::Receiver<State>,
    next_key: AtomicU64,
    started: SystemTime,
    /// In KiB, for the features of all plans' rows.
    memory: OnceLock<Arc<Semaphore>>,
    starts: Semaphore,
    thread: Option<JoinHandle<()>>,
}

impl Served {
    pub(super) fn start(spec: ModelSpec, threads: usize) -> Result<Self> {
        let counts = [spec.batch_size, spec.batch_tokens, spec.replicas, spec.streams];
        if counts.contains(&Some(0))
            || spec.batch_seconds.is_some_and(|it| it.is_nan() || it <= 0.0)
        {
            return exec_err!("a model's batch, replicas and streams must be above 0");
        }
        let ((events, incoming), (status, state)) =
            (mpsc::channel(), watch::channel(State::Loading));
        let dispatcher = Dispatcher::new(spec, threads, events.clone(), status);
        let thread = Builder::new()
            .name("model-dispatch".into())
            .spawn(move || dispatcher.run(&incoming))?;
        Ok(Self {
            events,
            state,
            next_key: 0.into(),
            started: SystemTime::now(),
            memory: OnceLock::new(),
            starts: Semaphore::new(PLANS_STARTING),
            thread: Some(thread),
        })
    }

    /// Waits until it has loaded. Also returns the number of replicas.
    pub(crate) async fn ready(&self) -> Result<(Arc<Card>, usize)> {
        let mut state = self.state.clone();
        let settled =
            state.wait_for(|state| !matches!(state, State::Loading)).await.map(|it| it.clone());
        match settled {
            Ok(State::Ready { card, replicas, .. }) => Ok((card, replicas)),
            _ => Err(self.failure().await),
        }
    }

    /// Whether loading it again would give something else: its files have changed, or its batch has.
    pub(super) fn is_stale(&self, spec: &ModelSpec) -> bool {
        let State::Ready { card, is_halved, .. } = self.state.borrow().clone() else {
            return false;
        };
        let weights =
            fs::read_dir(&spec.name).into_iter().flatten().flatten().map(|entry| entry.path());
        // The time of its last change of any kind, which copying and renaming can't keep.
        let changed = |file: fs::Metadata| {
            UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
        };
        is_halved
            || weights
                .chain(card.sources.iter().cloned())
                .filter_map(|path| path.metadata().ok())
                .any(|file| changed(file) > self.started)
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        if let State::Failed(fault) = &*self.state.borrow() { Some(fault.clone()) } else { None }
    }

    /// Why rows' sinks closed before their last chunks.
    pub(crate) async fn failure(&self) -> DataFusionError {
        // The rows that met the fault are dropped a moment before it is made known.
        _ = self.state.clone().wait_for(|state| matches!(state, State::Failed(_))).await.map(drop);
        match self.fault() {
            Some(Fault { cause, is_out_of_memory: true }) => {
                DataFusionError::ResourcesExhausted(cause)
            }
            Some(Fault { cause, .. }) => DataFusionError::Execution(cause),
            None => exec_datafusion_err!("a model's dispatcher stopped"),
        }
    }

    /// A plan holds this until its first rows have room, so that few decode while there is none.
    pub(crate) async fn turn_to_start(&self) -> Option<SemaphorePermit<'_>> {
        self.starts.acquire().await.ok()
    }

    /// Waits for room for features. More than there is room for wait until they are alone.
    pub(crate) async fn room_for(
        &self,
        bytes: usize,
        replicas: usize,
    ) -> Option<OwnedSemaphorePermit> {
        let all = (replicas * WAITING_KIB).min(u32::MAX as usize >> 4);
        let memory = Arc::clone(self.memory.get_or_init(|| Semaphore::new(all).into()));
        memory.acquire_many_owned((bytes >> 10).min(all) as u32).await.ok()
    }

    /// The first of so many keys that no other row has.
    pub(crate) fn reserve_keys(&self, count: usize) -> u64 {
        self.next_key.fetch_add(count as u64, Ordering::Relaxed)
    }

    pub(crate) fn submit(&self, rows: Vec<Waiting>) {
        _ = self.events.send(Event::Submit(rows));
    }

    /// It stands until the next call.
    pub(crate) fn expect(&self, burst: Option<Burst>) {
        _ = self.events.send(Event::Expect(burst));
    }

    /// Cancels the rows whose sinks have closed.
    pub(crate) fn abandon(&self) {
        _ = self.events.send(Event::Abandoned);
    }

    /// While held, its processes take in every row and start on none.
    pub(crate) fn hold(&self, is_held: bool) {
        _ = self.events.send(Event::Hold(is_held));
    }

    /// By the time that they answer, held replicas have every row that was submitted.
    pub(crate) async fn usage(&self, resets_peaks: bool) -> Vec<ModelUsage> {
        let ((asker, mut answers), mut all) = (unbounded_channel(), Vec::new());
        _ = self.events.send(Event::Usage(resets_peaks, asker));
        while answers.recv_many(&mut all, usize::MAX).await > 0 {}
        all
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.events.send(Event::Stop);
        // Their memory must be free before another model asks for it.
        self.thread.take().map(JoinHandle::join);
    }
}
