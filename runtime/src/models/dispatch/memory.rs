//! What the dispatcher does when a model runs out of memory: a new process, and then smaller batches.

use std::time::Duration;

use super::Dispatcher;
use super::recovery::Failure;
use crate::models::state::{Fault, FaultKind, State};
use crate::models::trial::Trial;

/// This batch size is halved if memory runs out before a model has said what its batch is.
const ASSUMED_BATCH: usize = 128;

impl Dispatcher {
    /// `trial` is what the process was trying, if the rows have run out of memory before.
    pub(super) fn ran_out_of_memory(&mut self, failure: Failure, trial: Option<Trial>) {
        let Failure { replica, mut rows, fault, is_process_alive } = failure;
        let slots = self.slots(replica);
        let size = slots.unwrap_or(rows.len());
        let may_have_leaked =
            self.replicas[replica].has_ended_rows() && !self.is_halved() && slots.is_none();
        if size > 1 && !may_have_leaked {
            self.halve(size);
            self.requeue(rows);
            if !is_process_alive {
                self.restart(replica, None, Duration::ZERO);
            }
            return;
        }
        self.requeue(rows.split_off(size.min(rows.len())));
        match trial {
            // The row has run out of memory in a process that had done nothing else.
            Some(trial) => {
                let trial = trial.retrying(rows);
                let is_last_try = trial.rows.iter().all(|row| row.is_on_last_try);
                match self.choose_control(&trial).filter(|_| !is_last_try) {
                    Some(control) if is_process_alive => {
                        self.replicas[replica].trial = Some(trial.after_control(control));
                    }
                    Some(control) => {
                        self.restart(replica, Some(trial.after_control(control)), Duration::ZERO);
                    }
                    None => {
                        self.blame(trial.rows, &fault);
                        self.restart(replica, None, Duration::ZERO);
                    }
                }
            }
            None => {
                self.warn(format_args!("{}; starting it again", fault.cause));
                // If batches were halved down to this row, it or a leak was the cause.
                if slots.is_none() {
                    self.restore_batch();
                }
                self.restart(replica, Some(Trial::default().retrying(rows)), Duration::ZERO);
            }
        }
    }

    /// Fails if memory ran out and batches may not be halved, as in a benchmark of one batch size.
    pub(super) fn check_may_go_on(&self, fault: &Fault) -> Result<(), Fault> {
        let is_final = fault.kind == FaultKind::OutOfMemory && !self.spec.halves_batch;
        if is_final { Err(fault.clone()) } else { Ok(()) }
    }

    /// The batch size of a continuous model, whose memory is that of its slots, however few are in
    /// use.
    pub(super) fn slots(&self, replica: usize) -> Option<usize> {
        let has_slots =
            self.info.as_ref().map_or(!self.spec.is_python(), |info| info.is_continuous);
        has_slots.then(|| self.replicas[replica].batch_size.unwrap_or(ASSUMED_BATCH))
    }

    pub(super) fn is_halved(&self) -> bool {
        self.info.as_ref().is_some_and(|info| self.spec.batch_size < Some(info.batch_size))
    }

    pub(super) fn halve(&mut self, failed: usize) {
        if self.spec.batch_size.is_none_or(|size| size > failed / 2) {
            self.resize(failed / 2);
            self.warn(format_args!("out of memory; going on with batches of {}", failed / 2));
        }
    }

    pub(super) fn restore_batch(&mut self) {
        if let Some(info) = &self.info {
            self.resize(info.batch_size);
        }
    }

    fn resize(&mut self, batch_size: usize) {
        self.spec.batch_size = Some(batch_size);
        self.state.send_modify(|state| {
            if let State::Ready { info, is_halved, .. } = state {
                *is_halved = batch_size < info.batch_size;
            }
        });
    }
}
