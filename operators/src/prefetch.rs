//! Prefetch that is bounded in bytes, keeps order, and stops when its stream is dropped.
//!
//! ```text
//! inputs ─ admit ─┬─ job ─┐
//!            ▲    ├─ job ─┼─ in order ─ consumer
//!            │    └─ job ─┘                │
//!            └──────── bytes freed ────────┘
//! ```
//!
//! A batch's size is known only once it is made, so it is admitted at the size of the largest
//! recent one. The first batch runs alone until it can say how large it will be, and a batch
//! larger than the whole budget always runs alone.
//!
//! A window may also draw on the process's [budget](super::budget), and deliver a batch in parts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::RecordBatch;
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use datafusion::physical_plan::metrics::Gauge;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, mpsc, oneshot};

use pipeline_runtime::budget::{BUDGET, Budget, Grant, Need, PlanId};

pub(crate) struct Limits {
    pub(crate) bytes: usize,
    /// More small batches than this would add nothing but cache misses.
    pub(crate) batches: usize,
    /// Records the most bytes ever held.
    pub(crate) peak_bytes: Gauge,
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    batches: usize,
    next_batch_bytes: Option<usize>,
    /// What the process's budget has been told of `bytes`, if they count towards it.
    budgeted_bytes: Option<usize>,
    admitted: u64,
    /// The numbers of the jobs that may still ask for a grant.
    asking: BTreeSet<u64>,
}

struct Window {
    limits: Limits,
    usage: Mutex<Usage>,
    changed: Notify,
    turn_passed: Condvar,
    plan: PlanId,
    budget: &'static Budget,
    cancelled: Arc<AtomicBool>,
}

impl Window {
    async fn admit(self: &Arc<Self>) -> Lease {
        loop {
            if let Some(lease) = self.try_admit() {
                return lease;
            }
            self.changed.notified().await;
        }
    }

    fn try_admit(self: &Arc<Self>) -> Option<Lease> {
        let mut usage = self.usage.lock();
        let fits = usage.next_batch_bytes.is_some_and(|next| {
            usage.bytes + next <= self.limits.bytes
                && (usage.budgeted_bytes.is_none() || self.budget.can_prefetch(next))
        });
        if usage.batches > 0 && !(fits && usage.batches < self.limits.batches) {
            return None;
        }
        let bytes = usage.next_batch_bytes.unwrap_or(0);
        usage.bytes += bytes;
        usage.batches += 1;
        self.tell_budget(&mut usage);
        Some(Lease { window: Arc::clone(self), bytes })
    }

    fn tell_budget(&self, usage: &mut Usage) {
        if let Some(told) = &mut usage.budgeted_bytes
            && self.budget.is_this_process()
        {
            self.budget.note_prefetched(std::mem::replace(told, usage.bytes), usage.bytes);
        }
    }

    fn next_turn(self: &Arc<Self>) -> Turn {
        let mut usage = self.usage.lock();
        let number = usage.admitted;
        usage.admitted += 1;
        usage.asking.insert(number);
        Turn { window: Arc::clone(self), number }
    }

    fn update(&self, change: impl FnOnce(&mut Usage)) {
        let mut usage = self.usage.lock();
        change(&mut usage);
        self.tell_budget(&mut usage);
        self.limits.peak_bytes.set_max(usage.bytes);
        // Waking the driver costs a context switch, so it is spared those that can't help.
        let has_room = usage.batches < self.limits.batches;
        drop(usage);
        if has_room {
            self.changed.notify_one();
        }
    }
}

/// A batch's part of the budget, held until the consumer takes the batch.
struct Lease {
    window: Arc<Window>,
    bytes: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.window.update(|usage| {
            usage.bytes -= self.bytes;
            usage.batches -= 1;
        });
    }
}

/// A job's place among those that may ask for grants. Later jobs wait until it is dropped.
struct Turn {
    window: Arc<Window>,
    number: u64,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.window.usage.lock().asking.remove(&self.number);
        self.window.turn_passed.notify_all();
    }
}

/// A job's place in the order. Dropping it unfinished fails the stream.
pub(crate) struct Ticket {
    lease: Lease,
    turn: Turn,
    reply: oneshot::Sender<Reply>,
}

struct Reply {
    batch: Result<RecordBatch>,
    /// It is held until the consumer comes back for more.
    grant: Option<Grant>,
    then: Then,
}

enum Then {
    /// The job's next part comes through this.
    More(oneshot::Receiver<Reply>),
    End {
        _lease: Lease,
    },
}

/// The place in the order of one part of a job's result.
pub(crate) struct Part {
    reply: oneshot::Sender<Reply>,
    grant: Grant,
    then: Then,
}

impl Part {
    pub(crate) fn finish(self, batch: Result<RecordBatch>) {
        self.grant.deliver();
        _ = self.reply.send(Reply { batch, grant: Some(self.grant), then: self.then });
    }
}

impl Ticket {
    /// Set once nobody is waiting for the result.
    pub(crate) fn cancelled(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.lease.window.cancelled)
    }

    /// Says how much memory the job takes at its largest.
    pub(crate) fn measure(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.lease.bytes, bytes);
        self.lease.window.update(|usage| {
            usage.bytes = usage.bytes - before + bytes;
            // One outlier is forgotten over the next few batches.
            let recent = usage.next_batch_bytes.map_or(0, |next| next - next / 8);
            usage.next_batch_bytes = Some(bytes.max(recent));
        });
    }

    /// Says that `bytes` of what was measured have been freed.
    pub(crate) fn release(&mut self, bytes: usize) {
        self.lease.bytes -= bytes;
        self.lease.window.update(|usage| usage.bytes -= bytes);
    }

    /// From now on, the whole window counts towards the process's budget.
    pub(crate) fn share_budget(&self) {
        self.lease.window.update(|usage| _ = usage.budgeted_bytes.get_or_insert(0));
    }

    /// Blocks until earlier jobs have had their grants, and then until there is room. Returns `None`
    /// once nobody is waiting for the result.
    pub(crate) fn grant(&self, need: Need) -> Option<Grant> {
        let window = &self.lease.window;
        let is_early = |usage: &mut Usage| usage.asking.first() != Some(&self.turn.number);
        window.turn_passed.wait_while(&mut window.usage.lock(), is_early);
        window.budget.grant(window.plan, need, &window.cancelled)
    }

    /// Takes the place of the result's next part. More must follow.
    pub(crate) fn part(&mut self, grant: Grant) -> Part {
        let (next, rest) = oneshot::channel();
        Part { reply: std::mem::replace(&mut self.reply, next), grant, then: Then::More(rest) }
    }

    pub(crate) fn last_part(self, grant: Grant) -> Part {
        Part { reply: self.reply, grant, then: Then::End { _lease: self.lease } }
    }

    pub(crate) fn finish(self, batch: Result<RecordBatch>) {
        _ = self.reply.send(Reply { batch, grant: None, then: Then::End { _lease: self.lease } });
    }
}

struct CancelOnDrop(Arc<Window>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }
}

/// Calls `start` for each input as the budget allows, whether or not the result is being polled.
pub(crate) fn prefetch<T: Send + 'static>(
    inputs: impl Stream<Item = Result<T>> + Send + 'static,
    limits: Limits,
    start: impl Fn(T, Ticket) + Send + 'static,
) -> BoxStream<'static, Result<RecordBatch>> {
    let window = Arc::new(Window {
        limits,
        usage: Mutex::default(),
        changed: Notify::new(),
        turn_passed: Condvar::new(),
        plan: PlanId::next(),
        budget: &BUDGET,
        cancelled: Arc::default(),
    });
    let guard = CancelOnDrop(Arc::clone(&window));
    let (queue, replies) = mpsc::unbounded_channel();
    let driver = SpawnedTask::spawn(async move {
        let mut inputs = std::pin::pin!(inputs);
        while let Some(input) = inputs.next().await {
            let (input, lease) = (input?, window.admit().await);
            let (reply, receiver) = oneshot::channel();
            // With nobody to wait for, this loop would never yield, and so never be aborted.
            if queue.send(receiver).is_err() {
                break;
            }
            start(input, Ticket { lease, turn: window.next_turn(), reply });
        }
        Ok(())
    });
    stream::try_unfold(
        (None, None::<Grant>, replies, driver, guard),
        |(rest, last_grant, mut replies, driver, guard)| async move {
            drop(last_grant);
            let next = if rest.is_some() { rest } else { replies.recv().await };
            let Some(reply) = next else {
                let ended: Result<()> =
                    driver.join().await.map_err(|error| exec_datafusion_err!("{error}"))?;
                return ended.map(|()| None);
            };
            let Reply { batch, grant, then } =
                reply.await.map_err(|_| exec_datafusion_err!("a decode thread panicked"))?;
            let rest = match then {
                Then::More(rest) => Some(rest),
                Then::End { .. } => None,
            };
            Ok(Some((batch?, (rest, grant, replies, driver, guard))))
        },
    )
    .boxed()
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, AsArray, UInt32Array};
    use arrow::datatypes::UInt32Type;
    use futures::TryStreamExt;

    use super::*;

    type Started = Arc<Mutex<Vec<(u32, Ticket)>>>;

    /// Jobs of 30 bytes each, which the test finishes by hand.
    fn window_of(bytes: usize) -> (BoxStream<'static, Result<RecordBatch>>, Started) {
        let started = Started::default();
        let jobs = Arc::clone(&started);
        let limits = Limits { bytes, batches: 100, peak_bytes: Gauge::new() };
        let batches = prefetch(stream::iter((0..10).map(Ok)), limits, move |number, mut ticket| {
            ticket.measure(30);
            jobs.lock().push((number, ticket));
        });
        (batches, started)
    }

    async fn settle() {
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
    }

    fn finish_in_reverse(started: &Started) {
        for (number, ticket) in started.lock().drain(..).rev() {
            let column: ArrayRef = Arc::new(UInt32Array::from(vec![number]));
            ticket.finish(Ok(RecordBatch::try_from_iter([("number", column)]).unwrap()));
        }
    }

    #[tokio::test]
    async fn jobs_wait_for_the_consumer_and_keep_their_order() {
        let (mut batches, started) = window_of(100);
        settle().await;
        assert_eq!(started.lock().len(), 3);
        finish_in_reverse(&started);
        settle().await;
        assert_eq!(started.lock().len(), 0, "finished batches still count");
        for expected in 0..10 {
            let batch = batches.try_next().await.unwrap().unwrap();
            assert_eq!(batch.column(0).as_primitive::<UInt32Type>().value(0), expected);
            settle().await;
            assert_eq!(started.lock().len(), usize::from(expected < 7));
            finish_in_reverse(&started);
        }
        assert!(batches.try_next().await.unwrap().is_none());
    }

    #[tokio::test]
    async fn an_oversized_job_runs_alone_and_dropping_the_stream_cancels_it() {
        let (batches, started) = window_of(10);
        settle().await;
        let is_cancelled = || started.lock()[0].1.cancelled().load(Ordering::Relaxed);
        assert!(!is_cancelled());
        drop(batches);
        settle().await;
        assert!(is_cancelled());
        assert_eq!(started.lock().len(), 1);
    }

    #[tokio::test]
    async fn a_lost_job_is_an_error_not_a_hang() {
        let (mut batches, started) = window_of(100);
        settle().await;
        started.lock().clear();
        assert!(batches.try_next().await.is_err());
    }
}
