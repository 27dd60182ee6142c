//! Gives a function more processes, up to one for each thread, while rows keep waiting for it.

use std::time::{Duration, Instant};

use pipeline_stage::{Device, ModelSpec};

use super::Dispatcher;
use crate::models::clock;
use crate::models::replica::{ROUNDING, Replica};
use crate::models::state::Fault;
use crate::process::{available_memory, peak_memory};

/// Rows must have waited for about as long as another process takes to start.
const BACKLOG_TIME: Duration = Duration::from_millis(40);
/// New processes may take this share of the free memory, if each needs what the largest has.
const SHARE_OF_FREE_MEMORY: f64 = 0.5;

/// The replicas that a model may yet be given.
#[derive(Default)]
pub(super) struct Spares {
    pub(super) count: usize,
    /// When rows began to wait for the replicas that there are.
    backlog_start: Option<Instant>,
}

impl Spares {
    pub(super) fn of(spec: &ModelSpec, threads: usize) -> Self {
        let count = if spec.is_elastic() { threads.saturating_sub(1) } else { 0 };
        Self { count, backlog_start: None }
    }

    /// The time until more may be due.
    pub(super) fn time_left(&self) -> Option<Duration> {
        BACKLOG_TIME.checked_sub(clock::since(self.backlog_start?))
    }
}

impl Dispatcher {
    /// Doubles the replicas if they have been the limit for long enough.
    pub(super) fn scale_up(&mut self) -> Result<(), Fault> {
        if self.spares.count == 0 || !self.has_backlog() {
            self.spares.backlog_start = None;
            return Ok(());
        }
        if clock::since(*self.spares.backlog_start.get_or_insert_with(clock::now)) < BACKLOG_TIME {
            return Ok(());
        }
        self.spares.backlog_start = None;
        let peaks = self.replicas.iter().filter_map(|replica| peak_memory(replica.model_process));
        let room = available_memory() as f64 * SHARE_OF_FREE_MEMORY;
        let fitting = peaks.max().map_or(usize::MAX, |peak| (room / peak as f64) as usize);
        let count = self.spares.count.min(self.replicas.len()).min(fitting);
        self.spares.count -= count;
        (0..count).try_for_each(|_| self.start(Device::Cpu, None))
    }

    fn has_backlog(&self) -> bool {
        let is_settled = self.restarts.is_empty() && !self.is_held;
        let batches =
            self.replicas.iter().map(Replica::load).sum::<f64>() + self.queue.len() as f64;
        let streams: f64 = self.replicas.iter().map(|replica| replica.streams).sum();
        is_settled
            && self.replicas.iter().all(Replica::takes_batches)
            && batches > streams + ROUNDING
    }
}
