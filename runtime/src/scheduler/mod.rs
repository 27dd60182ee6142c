//! Gives tasks to whichever worker is free, and gets each done whatever befalls one worker.
//!
//! A task that fails goes to another worker. When nothing else is waiting, a task that is late is
//! also started on an idle worker, and the first to finish wins. So work must be safe to repeat.
//! An outage of storage, or of all workers, is waited out for a while.
//!
//! The scheduler does not know what a task does, or how a worker is reached.

mod failures;
mod patience;
mod roster;
mod task;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::failures::History;
pub use self::patience::Patience;
use self::roster::Roster;
pub use self::roster::Worker;
pub use self::task::{
    AttemptProgress, Demand, Failure, FailureKind, GaveUp, Policy, Repeats, Site, Task,
};
use crate::Notices;

/// How often a running task is checked for being late.
const TICK: Duration = Duration::from_millis(50);
/// With no worker left, this is time enough to try each of them twice.
const RECONNECTION_WAIT: Duration = Duration::from_secs(6);
const MAX_COPIES: usize = 3;

/// `L` is whatever reaches a worker.
pub struct Scheduler<L> {
    roster: Mutex<Roster<L>>,
    /// Tasks that have no slot yet.
    waiting: AtomicUsize,
    changed: Notify,
    notices: Notices,
    outage_wait: Duration,
    /// Why no more work is given out, once some worker is found to have other code or other files.
    conflict: OnceLock<String>,
}

/// Room for one task on one worker.
pub struct Slot<L> {
    /// The worker's number.
    pub worker: usize,
    /// The link that the worker had when the slot was taken.
    pub link: Arc<L>,
}

/// One try at a task. Its slots are free again once it is dropped.
pub struct Attempt<L> {
    scheduler: Arc<Scheduler<L>>,
    /// One for each of the task's sites.
    pub slots: Vec<Slot<L>>,
    /// How far it has got, which tells whether it is late.
    pub progress: AttemptProgress,
}

impl<L> Attempt<L> {
    fn workers(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().map(|slot| slot.worker)
    }
}

impl<L> Drop for Attempt<L> {
    fn drop(&mut self) {
        self.scheduler.update(|all| self.workers().for_each(|worker| all[worker].busy -= 1));
    }
}

/// Counts a task as waiting until it is dropped.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<L> Scheduler<L> {
    /// Workers are numbered in the order of `workers`. An outage is waited out for `outage_wait`.
    pub fn new(workers: Vec<Worker<L>>, outage_wait: Duration, notices: Notices) -> Arc<Self> {
        Arc::new(Self {
            roster: Mutex::new(Roster(workers)),
            waiting: AtomicUsize::new(0),
            changed: Notify::new(),
            notices,
            outage_wait,
            conflict: OnceLock::new(),
        })
    }

    /// Looks at the workers.
    pub fn read<T>(&self, look: impl FnOnce(&[Worker<L>]) -> T) -> T {
        look(&self.roster.lock().0)
    }

    /// Changes the workers, and has waiting tasks look at them again.
    pub fn update<T>(&self, change: impl FnOnce(&mut [Worker<L>]) -> T) -> T {
        let result = change(&mut self.roster.lock().0);
        self.changed.notify_waiters();
        result
    }

    /// Gives out no more work.
    pub fn halt(&self, conflict: String) {
        _ = self.conflict.set(conflict);
        self.changed.notify_waiters();
    }

    /// How many tasks it takes to keep every worker at these sites busy.
    pub fn capacity(&self, sites: &[Site], demand: Demand) -> usize {
        self.read(|all| {
            let slots =
                |site: &Site| site.workers.iter().map(|&worker| all[worker].slots(demand)).sum();
            sites.iter().map(slots).fold(1, usize::max)
        })
    }

    /// The workers of `site` that can be given work now.
    pub fn usable(&self, site: &Site) -> Vec<usize> {
        self.roster.lock().usable(site, &[])
    }

    /// Fails with every worker's cause if one of the sites has no worker up.
    pub fn check_sites(&self, sites: &[Site]) -> Result<(), String> {
        let roster = self.roster.lock();
        let Some(workers) = roster.stranded(sites) else { return Ok(()) };
        let causes = Vec::from_iter(workers.iter().filter_map(|worker| worker.link().err()));
        Err(format!("no worker is usable: {}", causes.join("; ")))
    }

    /// Calls `work` until an attempt succeeds. Those still running are then dropped.
    pub async fn run<T, E, F: Future<Output = Result<T, Failure<E>>>>(
        self: &Arc<Self>,
        task: Task<'_>,
        work: impl Fn(Arc<Attempt<L>>) -> F,
    ) -> Result<T, GaveUp<E>> {
        let mut running: Vec<Arc<Attempt<L>>> = Vec::new();
        let mut results = FuturesUnordered::new();
        let mut history = History::new(self.outage_wait);
        let may_copy = task.repeats == Repeats::WhenLate && task.policy == Policy::Balanced;
        loop {
            let next = match running.is_empty() {
                true => {
                    Some(self.acquire(&task, &history.failed_on).await.map_err(GaveUp::Workers)?)
                }
                false => self.copy_if_late(&task, &running, &history.failed_on),
            };
            if let Some(attempt) = next.map(Arc::new) {
                running.push(Arc::clone(&attempt));
                let result = work(Arc::clone(&attempt));
                results.push(async move { (result.await, attempt) });
            }
            let ended = match may_copy {
                true => tokio::time::timeout(TICK, results.next()).await.ok().flatten(),
                false => results.next().await,
            };
            let Some((result, attempt)) = ended else { continue };
            running.retain(|other| !Arc::ptr_eq(other, &attempt));
            let failure = match result {
                Ok(value) => {
                    self.credit(&task, &attempt, &running);
                    return Ok(value);
                }
                Err(failure) => failure,
            };
            let pause = self.judge(&task, &attempt, failure, running.is_empty(), &mut history)?;
            drop(attempt);
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
        }
    }

    /// Waits for slots. A client that was paused finds all its connections closed, so this also
    /// waits for them to be made again.
    async fn acquire(
        self: &Arc<Self>,
        task: &Task<'_>,
        shunned: &[usize],
    ) -> Result<Attempt<L>, String> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        let mut patience = Patience::new(RECONNECTION_WAIT);
        loop {
            let changed = self.changed.notified();
            if let Some(conflict) = self.conflict.get() {
                return Err(conflict.clone());
            }
            if let Some(attempt) = self.take(|roster| roster.choose(task, shunned)) {
                return Ok(attempt);
            }
            let Err(cause) = self.check_sites(task.sites) else {
                changed.await;
                continue;
            };
            let pause = match self.roster.lock().stranded(task.sites) {
                None => Some(Duration::ZERO),
                Some(down) if down.iter().any(|worker| worker.is_rejoining) => Some(TICK),
                Some(down) if down.iter().any(|worker| worker.may_return()) => {
                    patience.after_failure(Duration::ZERO)
                }
                Some(_) => None,
            };
            tokio::time::sleep(pause.ok_or(cause)?).await;
        }
    }

    fn copy_if_late(
        self: &Arc<Self>,
        task: &Task,
        running: &[Arc<Attempt<L>>],
        failed_on: &[usize],
    ) -> Option<Attempt<L>> {
        if running.len() >= MAX_COPIES || self.waiting.load(Ordering::Relaxed) > 0 {
            return None;
        }
        let left = running.iter().map(|attempt| attempt.progress.seconds_left(task.rows));
        let seconds = left.fold(f64::MAX, f64::min);
        let mut taken = failed_on.to_vec();
        taken.extend(running.iter().flat_map(|attempt| attempt.workers()));
        self.take(|roster| roster.choose_for_copy(task, seconds, &taken))
    }

    fn take(
        self: &Arc<Self>,
        choose: impl FnOnce(&Roster<L>) -> Option<Vec<usize>>,
    ) -> Option<Attempt<L>> {
        let mut roster = self.roster.lock();
        let slot = |&worker: &usize| {
            Some(Slot { worker, link: Arc::clone(roster.0[worker].link().ok()?) })
        };
        let slots: Vec<_> = choose(&roster)?.iter().map(slot).collect::<Option<_>>()?;
        slots.iter().for_each(|slot| roster.0[slot.worker].busy += 1);
        Some(Attempt { scheduler: Arc::clone(self), slots, progress: AttemptProgress::new() })
    }

    /// Notes the pace of the attempt that won, and of any that it overtook.
    fn credit(&self, task: &Task, winner: &Attempt<L>, others: &[Arc<Attempt<L>>]) {
        winner.progress.reach(task.rows);
        let all = &mut self.roster.lock().0;
        winner.workers().for_each(|worker| all[worker].succeed(winner.progress.seconds_per_row()));
        for loser in others.iter().filter(|other| other.progress.start < winner.progress.start) {
            let pace = loser.progress.seconds_per_row();
            loser.workers().for_each(|worker| all[worker].seconds_per_row = Some(pace));
        }
    }
}
