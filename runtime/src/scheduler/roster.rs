//! The scheduler's workers: which are up, which are free, and how fast each has been.
//!
//! This is plain state, with no waiting and no connections. `L` is whatever reaches a worker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::task::{Demand, Policy, Site, Task};

/// A worker that fails this many tasks in a row gets no more.
const MAX_STRIKES: usize = 4;
/// With two tasks, one is decoded while the other is finished.
const MIN_SLOTS: usize = 2;
/// One writer keeps up with so many threads.
const THREADS_PER_SLOT: usize = 4;
/// Starting and committing a shard in a bucket is a dozen requests in a row.
const BUCKET_SLOTS_FACTOR: usize = 3;
/// A copy of a task is started only if it should finish this much sooner.
const HEAD_START: f64 = 1.5;
const MIN_LATENESS_S: f64 = 0.25;
/// What a worker that has finished nothing is assumed to need for a task.
const UNKNOWN_TASK_S: f64 = 2.0;

/// One process that work can be given to.
pub struct Worker<L> {
    /// `None` for the client itself.
    pub address: Option<String>,
    /// Or why it is down.
    link: Result<Arc<L>, String>,
    threads: usize,
    /// How many rows its models want at once.
    pub rows_wanted: usize,
    /// It has been reached again, and is loading its models.
    pub is_rejoining: bool,
    /// It is unset once the worker has failed at what it stood by for.
    pub(super) may_stand_by: bool,
    pub(super) busy: usize,
    strikes: usize,
    /// When it first met an outage, if it has finished no task since.
    outage_since: Option<Instant>,
    pub(super) seconds_per_row: Option<f64>,
}

impl<L> Worker<L> {
    /// A worker that has been reached.
    pub fn up(address: Option<String>, link: Arc<L>, threads: usize) -> Self {
        Self { link: Ok(link), threads, ..Self::down(address, String::new()) }
    }

    /// It is down until it [joins](Self::join).
    pub fn down(address: Option<String>, why_down: String) -> Self {
        Self {
            address,
            link: Err(why_down),
            threads: 0,
            rows_wanted: 0,
            is_rejoining: false,
            may_stand_by: true,
            busy: 0,
            strikes: 0,
            outage_since: None,
            seconds_per_row: None,
        }
    }

    /// Puts it in use, now that it has been reached.
    pub fn join(&mut self, link: Arc<L>, threads: usize) {
        self.link = Ok(link);
        self.threads = threads;
    }

    /// The link, or why it is down.
    pub fn link(&self) -> Result<&Arc<L>, &str> {
        self.link.as_ref().map_err(String::as_str)
    }

    /// Whether it can be given work now.
    pub fn is_up(&self) -> bool {
        self.link.is_ok()
    }

    /// Whether it is worth reaching again while it is down.
    pub fn may_return(&self) -> bool {
        self.strikes < MAX_STRIKES
    }

    /// Its decode threads, or 0 if it has never been reached.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// `cause` with the worker's name before it.
    pub fn blame(&self, cause: &str) -> String {
        self.address.as_ref().map_or(cause.into(), |address| format!("worker {address}: {cause}"))
    }

    /// Takes it out of use until it is reached again.
    pub fn lose(&mut self, cause: &str) {
        self.strikes += 1;
        self.link = Err(self.blame(cause));
    }

    /// Takes it out of use for good.
    pub fn dismiss(&mut self, cause: &str) {
        self.strikes = MAX_STRIKES;
        self.link = Err(self.blame(cause));
    }

    pub(super) fn strike(&mut self, cause: &str) {
        self.strikes += 1;
        if !self.may_return() {
            self.dismiss(cause);
        }
    }

    pub(super) fn forgive(&mut self) {
        self.strikes = 0;
    }

    pub(super) fn succeed(&mut self, seconds_per_row: f64) {
        self.strikes = 0;
        self.seconds_per_row = Some(seconds_per_row);
        self.outage_since = None;
    }

    /// Notes that storage failed it. Returns for how long that has been so, unless this is new.
    pub(super) fn meet_outage(&mut self) -> Option<Duration> {
        let lasted = self.outage_since.map(|since| since.elapsed());
        self.outage_since.get_or_insert_with(Instant::now);
        lasted
    }

    pub(super) fn does_well(&self) -> bool {
        self.is_up() && self.outage_since.is_none() && self.seconds_per_row.is_some()
    }

    /// The tasks that keep its threads busy.
    pub fn decode_slots(&self, writes_to_bucket: bool) -> usize {
        let factor = if writes_to_bucket { BUCKET_SLOTS_FACTOR } else { 1 };
        (self.threads / THREADS_PER_SLOT).max(MIN_SLOTS * factor)
    }

    /// The tasks that keep its threads and its models busy.
    pub fn slots(&self, demand: Demand) -> usize {
        // A task keeps its slot until its last row is done. A model batches rows by their lengths, so
        // by then the others are long done, and only about half of the rows under way are still to do.
        let rows = self.rows_wanted * 5 / 2;
        let for_models = rows.div_ceil(demand.rows.max(1)) + 1;
        self.decode_slots(demand.writes_to_bucket).max(for_models.min(demand.most_for_models))
    }

    fn is_free(&self, demand: Demand) -> bool {
        self.busy < self.slots(demand)
    }

    /// When one more task would end there. Untried workers come first, so that each gets a pace.
    fn cost(&self) -> f64 {
        (self.busy + 1) as f64 * self.seconds_per_row.unwrap_or(1e-9)
    }
}

/// Every worker, by its number.
pub(super) struct Roster<L>(pub(super) Vec<Worker<L>>);

impl<L> Roster<L> {
    /// The workers of `site` that can be given work now. Those in `shunned` are a last resort.
    pub(super) fn usable(&self, site: &Site, shunned: &[usize]) -> Vec<usize> {
        let up = |workers: &[usize]| {
            Vec::from_iter(workers.iter().copied().filter(|&worker| self.0[worker].is_up()))
        };
        let mut usable = up(&site.workers);
        if usable.is_empty() {
            usable = up(&site.standby);
            usable.retain(|&worker| self.0[worker].may_stand_by);
        }
        if usable.iter().any(|worker| !shunned.contains(worker)) {
            usable.retain(|worker| !shunned.contains(worker));
        }
        usable
    }

    /// A worker for each of the task's sites, or `None` if it must wait.
    ///
    /// A task may start as soon as any one of its sites has a free slot. Otherwise a few workers
    /// with models would leave many that decode for them idle, or the other way round.
    pub(super) fn choose(&self, task: &Task, shunned: &[usize]) -> Option<Vec<usize>> {
        let best = |site| self.best(self.usable(site, shunned), task.demand);
        let mut chosen: Vec<usize> = task.sites.iter().map(best).collect::<Option<_>>()?;
        match task.policy {
            Policy::Pinned(worker) if self.0[worker].is_up() => chosen[0] = worker,
            Policy::Pinned(_) => {}
            Policy::Balanced
                if chosen.iter().any(|&worker| self.0[worker].is_free(task.demand)) => {}
            Policy::Balanced => return None,
        }
        Some(chosen)
    }

    /// Idle workers, none of them `taken`, that should do the task well within `seconds`.
    /// A site that has only one worker keeps it, so that a slow worker at another site is overtaken.
    pub(super) fn choose_for_copy(
        &self,
        task: &Task,
        seconds: f64,
        taken: &[usize],
    ) -> Option<Vec<usize>> {
        let is_sooner = |&number: &usize| {
            let worker = &self.0[number];
            let needs =
                worker.seconds_per_row.map_or(UNKNOWN_TASK_S, |each| each * task.rows as f64);
            !taken.contains(&number)
                && worker.is_free(task.demand)
                && seconds > MIN_LATENESS_S.max(HEAD_START * needs)
        };
        let best = |site| match self.usable(site, &[])[..] {
            [only] if task.sites.len() > 1 => Some(only),
            ref usable => self.best(usable.iter().copied().filter(is_sooner), task.demand),
        };
        let chosen: Vec<usize> = task.sites.iter().map(best).collect::<Option<_>>()?;
        chosen.iter().any(is_sooner).then_some(chosen)
    }

    fn best(&self, workers: impl IntoIterator<Item = usize>, demand: Demand) -> Option<usize> {
        workers.into_iter().min_by(|&a, &b| {
            let [a, b] = [&self.0[a], &self.0[b]];
            b.is_free(demand).cmp(&a.is_free(demand)).then(a.cost().total_cmp(&b.cost()))
        })
    }

    /// The workers of the first site that has none up.
    pub(super) fn stranded(&self, sites: &[Site]) -> Option<Vec<&Worker<L>>> {
        let site = sites.iter().find(|site| self.usable(site, &[]).is_empty())?;
        Some(site.workers.iter().chain(&site.standby).map(|&worker| &self.0[worker]).collect())
    }
}
