//! A piece of work as the scheduler sees it, and how an attempt at it can go.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The workers that can do one part of a task, by their numbers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Site {
    /// The workers that share the work.
    pub workers: Vec<usize>,
    /// These take over while none of `workers` is up.
    pub standby: Vec<usize>,
}

impl Site {
    /// A site with no standby.
    pub fn of(workers: impl IntoIterator<Item = usize>) -> Self {
        Self { workers: workers.into_iter().collect(), standby: Vec::new() }
    }
}

/// What decides how many tasks a worker takes at once.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// The usual rows in a task. A worker gets as many tasks as it takes to fill its models' batches.
    pub rows: usize,
    /// The most tasks that a worker gets for that reason.
    pub most_for_models: usize,
    /// Tasks that write to a bucket wait for it, so a worker takes more of them.
    pub writes_to_bucket: bool,
}

impl Demand {
    /// Tasks so large that one fills any model, so a worker takes only what keeps its threads busy.
    pub const THREADS: Self = Self::of(usize::MAX);

    /// Tasks of so many `rows`. Each may hold a shard's files open, so a worker takes only so many.
    pub const fn of(rows: usize) -> Self {
        Self { rows, most_for_models: 64, writes_to_bucket: false }
    }
}

/// How a task's workers are chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Policy {
    /// It waits for a free slot, and goes to whichever worker should finish it soonest. It is
    /// tried elsewhere after any failure.
    Balanced,
    /// It starts at once, with this worker at its first site, for the sake of a cache there or of
    /// its arrival time. It goes elsewhere only if that worker is lost.
    Pinned(usize),
}

/// A piece of work.
#[derive(Debug, Clone, Copy)]
pub struct Task<'a> {
    /// An attempt has one worker from each.
    pub sites: &'a [Site],
    /// How many rows it has.
    pub rows: usize,
    /// What decides whether a worker has room for it.
    pub demand: Demand,
    /// How its workers are chosen.
    pub policy: Policy,
    /// Whether it may have more than one attempt.
    pub repeats: Repeats,
}

/// When a task may have more than one attempt.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Repeats {
    /// It has one attempt.
    Never,
    /// Another starts once one has failed.
    AfterFailure,
    /// Also at the same time, if an attempt is late and another worker is idle.
    WhenLate,
}

/// Why an attempt failed.
#[derive(Debug)]
pub struct Failure<E> {
    /// The worker that is to blame.
    pub worker: usize,
    /// What the failure says of that worker.
    pub kind: FailureKind,
    /// As a user should read it, without the worker's name.
    pub cause: String,
    /// The error itself, for a task that is not tried again.
    pub error: E,
}

/// The kinds of failure that the scheduler treats differently.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FailureKind {
    /// The worker died, hung or was cut off.
    Lost,
    /// Storage was out of reach, which may pass.
    Outage,
    /// The worker has other code or other files than the rest, so no result can be trusted.
    Conflict,
    /// Anything else. It counts as a strike against the worker.
    Other,
}

/// Why a task was given up.
#[derive(Debug, PartialEq)]
pub enum GaveUp<E> {
    /// An attempt failed in a way that is not tried again.
    Failed(E),
    /// No worker could do it.
    Workers(String),
    /// Storage stayed out of reach.
    Outage(String),
}

/// How far one attempt has got.
pub struct AttemptProgress {
    pub(super) start: Instant,
    /// The rows done, and when that last changed.
    latest: Mutex<(usize, Instant)>,
}

impl AttemptProgress {
    pub(super) fn new() -> Self {
        let start = Instant::now();
        Self { start, latest: Mutex::new((0, start)) }
    }

    /// Says that so many rows are done in all.
    pub fn reach(&self, rows: usize) {
        *self.latest.lock() = (rows, Instant::now());
    }

    pub(super) fn seconds_per_row(&self) -> f64 {
        self.start.elapsed().as_secs_f64() / self.latest.lock().0.max(1) as f64
    }

    pub(super) fn has_begun(&self) -> bool {
        self.latest.lock().0 > 0
    }

    pub(super) fn quiet_for(&self) -> Duration {
        self.latest.lock().1.elapsed()
    }

    /// An attempt that has gone quiet is expected to stay so for as long again.
    pub(super) fn seconds_left(&self, rows: usize) -> f64 {
        let (done, since) = *self.latest.lock();
        let at_its_rate =
            if done > 0 { self.seconds_per_row() * rows.saturating_sub(done) as f64 } else { 0.0 };
        at_its_rate.max(since.elapsed().as_secs_f64())
    }
}
