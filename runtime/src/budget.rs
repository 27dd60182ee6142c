//! The one memory budget that all of a process's threads and plans decode within.
//!
//! Two things draw on it. Batches that are made ahead of their consumer are *prefetched*, and the
//! next is put off while there is no room. Long rows wait for a [`Grant`] before their output is
//! allocated. The largest grant is not counted, so the process holds the budget and one row.
//!
//! Waiting can't deadlock. A plan asks for its grants in the order in which it delivers them, and
//! a plan that holds none waits only for grants that will end whatever other plans do.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pipeline_audio::forks::PerProcess;

/// The docs promise 300 MB beyond one row. The rest of that is the program itself, the decode
/// threads' own buffers and the writers' row groups. It is enough for a second hour of 80 bands.
const BUDGET_BYTES: usize = 128 << 20;
/// Prefetch leaves the rest of the budget to long rows.
const PREFETCH_BYTES: usize = 96 << 20;
/// How often a waiter looks whether it has been cancelled.
const CANCEL_INTERVAL: Duration = Duration::from_millis(50);

/// This process's budget.
pub static BUDGET: PerProcess<Budget> = PerProcess::new(|| Budget::new(BUDGET_BYTES));

/// Tells one run of a plan from the others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PlanId(u64);

impl PlanId {
    /// An id that no other run has.
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Who takes a plan's batches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Taker {
    /// A job's writer, which takes each as soon as it can.
    Writer,
    /// Anyone else, who may first be waiting for another plan.
    Unknown,
}

/// What a plan asks for.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    /// The memory for its rows.
    pub bytes: usize,
    /// Who takes those rows once they are made.
    pub taker: Taker,
    /// The machine is short of memory, so the other grants must end first.
    pub is_exclusive: bool,
}

struct Entry {
    number: u64,
    plan: PlanId,
    bytes: usize,
    /// Whether it is worth waiting for, because no other plan can hold it up.
    is_progressing: bool,
}

#[derive(Default)]
struct State {
    prefetched: usize,
    granted: Vec<Entry>,
    /// The requests for grants, in order of arrival.
    waiting: Vec<Entry>,
    next_number: u64,
}

impl State {
    /// What would be counted with one more grant of `bytes`.
    fn used_with(&self, bytes: usize) -> usize {
        let sizes = self.granted.iter().map(|grant| grant.bytes).chain([bytes]);
        self.prefetched + sizes.clone().sum::<usize>() - sizes.max().unwrap_or(0)
    }

    fn holds_nothing(&self, plan: PlanId) -> bool {
        self.granted.iter().all(|grant| grant.plan != plan)
    }
}

/// The memory that prefetched batches and long rows hold.
pub struct Budget {
    process: u32,
    bytes: usize,
    state: Mutex<State>,
    changed: Condvar,
}

impl Budget {
    fn new(bytes: usize) -> Self {
        Self {
            process: std::process::id(),
            bytes,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// A forked child must leave its parent's budget alone: the lock may be held by a thread that
    /// is not there.
    pub fn is_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Whether `bytes` that are no part of it could be held as well.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.state.lock().used_with(0) + bytes <= self.bytes
    }

    /// Whether there is room to make a batch of `bytes` ahead of its consumer.
    pub fn can_prefetch(&self, bytes: usize) -> bool {
        let state = self.state.lock();
        state.prefetched + bytes <= PREFETCH_BYTES && state.used_with(0) + bytes <= self.bytes
    }

    /// Says that a plan which had prefetched `before` bytes now has `after`.
    pub fn note_prefetched(&self, before: usize, after: usize) {
        let mut state = self.state.lock();
        state.prefetched = (state.prefetched + after).saturating_sub(before);
        self.changed.notify_all();
    }

    /// Blocks until there is room. Returns `None` if `cancelled` is set first.
    pub fn grant(&'static self, plan: PlanId, need: Need, cancelled: &AtomicBool) -> Option<Grant> {
        let mut state = self.state.lock();
        let number = state.next_number;
        state.next_number += 1;
        state.waiting.push(Entry { number, plan, bytes: need.bytes, is_progressing: true });
        loop {
            let position = state.waiting.partition_point(|waiter| waiter.number < number);
            // A plan with nothing to deliver is not overtaken, or a large row could wait forever.
            let is_next =
                !state.waiting[..position].iter().any(|waiter| state.holds_nothing(waiter.plan));
            let fits = !need.is_exclusive && state.used_with(need.bytes) <= self.bytes;
            let is_stuck = state.holds_nothing(plan)
                && !state.granted.iter().any(|grant| grant.is_progressing);
            let is_cancelled = cancelled.load(Ordering::Relaxed);
            if is_cancelled || is_next && (fits || is_stuck) {
                let entry = state.waiting.remove(position);
                self.changed.notify_all();
                return (!is_cancelled).then(|| {
                    state.granted.push(entry);
                    Grant { budget: self, number, taker: need.taker }
                });
            }
            self.changed.wait_for(&mut state, CANCEL_INTERVAL);
        }
    }
}

/// Room for some rows' output, until it is dropped.
pub struct Grant {
    budget: &'static Budget,
    number: u64,
    taker: Taker,
}

impl Grant {
    /// Says that the rows are made, and that only their taker is now waited for.
    pub fn deliver(&self) {
        let mut state = self.budget.state.lock();
        for grant in state.granted.iter_mut().filter(|grant| grant.number == self.number) {
            grant.is_progressing = self.taker == Taker::Writer;
        }
        self.budget.changed.notify_all();
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.budget.is_this_process() {
            self.budget.state.lock().granted.retain(|grant| grant.number != self.number);
            self.budget.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget_of(bytes: usize) -> &'static Budget {
        Box::leak(Budget::new(bytes).into())
    }

    /// `None` if it would have to wait.
    fn ask(budget: &'static Budget, plan: PlanId, bytes: usize, taker: Taker) -> Option<Grant> {
        let cancelled = AtomicBool::new(false);
        let need = Need { bytes, taker, is_exclusive: false };
        std::thread::scope(|threads| {
            let asking = threads.spawn(|| budget.grant(plan, need, &cancelled));
            while !asking.is_finished() && budget.state.lock().waiting.is_empty() {
                std::thread::sleep(Duration::from_millis(1));
            }
            cancelled.store(true, Ordering::Relaxed);
            asking.join().unwrap()
        })
    }

    #[test]
    fn plans_share_the_budget_and_one_row_of_any_size() {
        let budget = budget_of(100);
        let [first, second] = [PlanId::next(), PlanId::next()];
        let huge = ask(budget, first, 5000, Taker::Writer).unwrap();
        let _small = ask(budget, first, 60, Taker::Writer).unwrap();
        huge.deliver();
        assert!(ask(budget, second, 60, Taker::Writer).is_none());
        assert!(ask(budget, second, 40, Taker::Writer).is_some());
        assert!(ask(budget, second, 5000, Taker::Writer).is_none());
        drop(huge);
        assert!(ask(budget, second, 5000, Taker::Writer).is_some());
    }

    #[test]
    fn a_plan_that_nobody_reads_does_not_block_another() {
        let budget = budget_of(100);
        let [idle, wanted] = [PlanId::next(), PlanId::next()];
        let unread = ask(budget, idle, 5000, Taker::Unknown).unwrap();
        assert!(ask(budget, wanted, 5000, Taker::Unknown).is_none(), "it is still being decoded");
        unread.deliver();
        assert!(ask(budget, idle, 5000, Taker::Unknown).is_none());
        assert!(ask(budget, wanted, 5000, Taker::Unknown).is_some());
    }
}
