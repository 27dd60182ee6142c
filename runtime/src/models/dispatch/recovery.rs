//! What the dispatcher does about a failure. A row fails only once it is shown to be at fault.
//!
//! | What befalls a batch | What is done |
//! |---|---|
//! | An exception | Its halves are tried, until a row fails alone |
//! | A missing file or server | The same, but that row fails only if it does again after a later one succeeds |
//! | An outage, such as a full disk | New processes try it, until one succeeds or the wait is over |
//! | Out of memory | A new process tries it, which cures a leak. If that fails too, batches are halved |
//! | A crash or a hang | The process is restarted, and each row is tried with nothing beside it |
//!
//! A lone row that runs out of memory in a new process, or has stopped two, is tried once more, just
//! after a [`Control`]. If the control fails, that is an outage. A function's block of several rows is
//! handed back to be divided, and all this applies once it has come down to single rows.

use std::time::{Duration, Instant};

use pipeline_stage::protocol::Unreachable;

use super::Dispatcher;
use crate::models::clock;
use crate::models::queue::QueuedRow;
use crate::models::replica::Replica;
use crate::models::state::{Fault, FaultKind, State};
use crate::models::trial::{Control, Phase, Trial};

/// A lone row is suspected once it has stopped so many processes, since one death could be chance.
const DEATHS_TO_SUSPECT: u32 = 2;
/// With this many deaths before any row is done, it is the model that is at fault.
const DEATHS_TO_GIVE_UP: u32 = 24;
/// The most rows that are blamed with no row succeeding. More that all fail are an outage.
const MAX_LAST_TRIES: usize = 12;
const FAILED_LOADS_TO_GIVE_UP: u32 = 3;

/// A batch that failed, and the replica that it failed on.
pub(super) struct Failure {
    pub(super) replica: usize,
    pub(super) rows: Vec<QueuedRow>,
    pub(super) fault: Fault,
    pub(super) is_process_alive: bool,
}

/// A row that could not reach a file or a server when it was tried alone.
pub(super) struct Doubted {
    pub(super) row: QueuedRow,
    fault: Fault,
    failed_at: Instant,
}

/// Takes out the blocks, and ends them so that their owners divide them.
fn hand_back_blocks(rows: &mut Vec<QueuedRow>, fault: &Fault) {
    rows.extract_if(.., |row| row.is_divisible).for_each(|row| row.fail(fault.cause.clone()));
}

impl Dispatcher {
    /// A process has handed back some rows, and lives on.
    pub(super) fn rows_failed(
        &mut self,
        replica: usize,
        keys: &[u64],
        fault: Fault,
    ) -> Result<(), Fault> {
        if !self.replicas[replica].is_ready {
            return self.load_failed(replica, fault);
        }
        let mut rows = self.replicas[replica].recall(keys);
        hand_back_blocks(&mut rows, &fault);
        let is_unreachable = matches!(fault.kind, FaultKind::Unreachable(_));
        let needs_inquiry = match fault.kind {
            FaultKind::OutOfMemory | FaultKind::Outage => true,
            FaultKind::Unreachable(_) => self.has_control(replica),
            FaultKind::Other => false,
        };
        if needs_inquiry && !rows.is_empty() {
            return self.investigate(Failure { replica, rows, fault, is_process_alive: true });
        }
        if rows.len() > 1 {
            let second = rows.split_off(rows.len() / 2);
            self.retries.extend([rows, second]);
        } else if let Some(row) = rows.pop() {
            self.early_deaths = None;
            if is_unreachable && !row.is_on_last_try {
                self.doubted.push_back(Doubted { row, fault, failed_at: clock::now() });
            } else {
                row.fail(fault.cause);
            }
        }
        Ok(())
    }

    /// A row that was `sent` at that time has succeeded, so any earlier outage is over.
    pub(super) fn retry_doubted_before(&mut self, sent: Instant) {
        while let Some(mut doubted) = self.doubted.pop_front_if(|doubted| doubted.failed_at < sent)
        {
            doubted.row.is_on_last_try = true;
            self.retries.push_back(vec![doubted.row]);
        }
    }

    /// When no other row is left to show whether there is an outage, a control has to.
    pub(super) fn settle_doubt_if_idle(&mut self) {
        let is_idle = |replica: &Replica| replica.takes_batches() && replica.load() == 0.0;
        if self.doubted.is_empty()
            || !self.queue.is_empty()
            || !self.restarts.is_empty()
            || !self.replicas.iter().all(is_idle)
        {
            return;
        }
        let control = self.choose_control(&Trial::default());
        while let Some(Doubted { row, fault, .. }) = self.doubted.pop_front() {
            // If no row has found its file, that is likelier a wrong path than a mount that is away.
            let is_file = fault.kind == FaultKind::Unreachable(Unreachable::File);
            let needs_control = !row.is_on_last_try && (self.control.is_some() || !is_file);
            if needs_control && let Some(control) = control {
                let trial = Trial::default().retrying(vec![row]).after_control(control);
                self.replicas[0].trial = Some(trial);
                return self.replicas[0].advance_trial();
            }
            row.fail(fault.cause);
        }
    }

    fn has_control(&self, replica: usize) -> bool {
        self.replicas[replica].trial.as_ref().is_some_and(|trial| trial.phase != Phase::Retry)
    }

    /// A process has ended, or must be ended.
    pub(super) fn process_failed(&mut self, index: usize, fault: Fault) -> Result<(), Fault> {
        if !self.replicas[index].is_ready {
            return self.load_failed(index, fault);
        }
        if fault.kind == FaultKind::Other && !self.has_control(index) {
            return self.crashed(index, fault);
        }
        let mut rows = self.replicas[index].recall_oldest_batch();
        hand_back_blocks(&mut rows, &fault);
        self.investigate(Failure { replica: index, rows, fault, is_process_alive: false })
    }

    fn load_failed(&mut self, replica: usize, fault: Fault) -> Result<(), Fault> {
        self.check_may_go_on(&fault)?;
        let trial = self.replicas[replica].trial.take();
        let is_out_of_memory = fault.kind == FaultKind::OutOfMemory;
        if is_out_of_memory && let Some(slots @ 2..) = self.slots(replica) {
            self.halve(slots);
            self.restart(replica, trial, Duration::ZERO);
            return Ok(());
        }
        let has_served = matches!(*self.state.borrow(), State::Ready { .. });
        if fault.kind == FaultKind::Outage || has_served && (is_out_of_memory || trial.is_some()) {
            return self.wait_out(replica, trial.unwrap_or_default(), fault);
        }
        if !has_served {
            return Err(fault);
        }
        self.failed_loads += 1;
        self.crashed(replica, fault)
    }

    fn crashed(&mut self, replica: usize, fault: Fault) -> Result<(), Fault> {
        self.early_deaths = self.early_deaths.map(|deaths| deaths + 1);
        if self.early_deaths >= Some(DEATHS_TO_GIVE_UP)
            || self.failed_loads >= FAILED_LOADS_TO_GIVE_UP
        {
            return Err(format!("it keeps dying, whatever its rows: {}", fault.cause).into());
        }
        self.warn(format_args!("{}; starting it again", fault.cause));
        let mut rows = self.replicas[replica].recall_all();
        let mut trial = None;
        if let [only] = &mut rows[..] {
            only.deaths += 1;
            if only.deaths >= DEATHS_TO_SUSPECT {
                let rows = std::mem::take(&mut rows);
                match self.control.clone() {
                    Some(control) => {
                        trial = Some(Trial::default().retrying(rows).after_control(control));
                    }
                    None => self.blame(rows, &fault),
                }
            }
        }
        hand_back_blocks(&mut rows, &fault);
        rows.into_iter().rev().for_each(|row| self.suspects.push_front(row));
        self.restart(replica, trial, Duration::ZERO);
        Ok(())
    }

    /// Deals with a failure that may be the machine's, or the process's, or a row's.
    fn investigate(&mut self, mut failure: Failure) -> Result<(), Fault> {
        self.check_may_go_on(&failure.fault)?;
        let replica = &mut self.replicas[failure.replica];
        // A trial that has got some of its rows done starts afresh with the rest.
        let is_new = !replica.has_ended_rows();
        let trial = replica.trial.take().filter(|trial| is_new || trial.phase != Phase::Retry);
        match trial {
            Some(trial) if trial.phase == Phase::Control => {
                let trial = match self.choose_control(&trial) {
                    Some(control) => trial.after_control(control),
                    None => Trial::default(),
                };
                self.wait_out(failure.replica, trial, failure.fault)
            }
            trial if failure.fault.kind == FaultKind::Outage => {
                // Fewer rows may need less disk, or fewer open files.
                if trial.is_some() && failure.rows.len() > 1 {
                    self.retries.push_front(failure.rows.split_off(failure.rows.len() / 2));
                }
                let trial = trial.unwrap_or_default().retrying(failure.rows);
                self.wait_out(failure.replica, trial, failure.fault)
            }
            Some(trial) if trial.phase == Phase::Verdict => {
                self.blame(failure.rows, &failure.fault);
                if !failure.is_process_alive {
                    self.restart(failure.replica, None, Duration::ZERO);
                }
                Ok(())
            }
            trial => {
                self.ran_out_of_memory(failure, trial);
                Ok(())
            }
        }
    }

    /// Until some row has succeeded, only time can tell bad rows from an outage. If few enough are
    /// left when the wait is over, they are taken to be bad, or their job could never end.
    fn give_last_tries(&mut self, trial: &mut Trial) -> bool {
        let mut rows: Vec<&mut QueuedRow> = trial.rows.iter_mut().chain(&mut self.queue).collect();
        rows.extend(self.retries.iter_mut().flatten());
        rows.extend(self.doubted.iter_mut().map(|doubted| &mut doubted.row));
        self.last_tries += rows.iter().filter(|row| !row.is_on_last_try).count();
        let are_few = self.control.is_none() && self.last_tries <= MAX_LAST_TRIES;
        if are_few {
            rows.into_iter().for_each(|row| row.is_on_last_try = true);
        }
        are_few
    }

    /// A row that has succeeded, or until one has, the waiting rows in turn from the smallest.
    pub(super) fn choose_control(&self, trial: &Trial) -> Option<Control> {
        self.control.clone().or_else(|| {
            let doubted = self.doubted.iter().map(|doubted| &doubted.row);
            let retries = self.retries.iter().flatten().chain(doubted);
            let mut rows: Vec<&QueuedRow> = self.queue.iter().rev().chain(retries).collect();
            if rows.is_empty() {
                rows.extend(&trial.rows);
            }
            rows.sort_by(|a, b| a.length().total_cmp(&b.length()));
            let turn = (trial.outages as usize).checked_rem(rows.len())?;
            Some(Control::of(rows[turn]))
        })
    }

    /// Gives the trial to a new process after a pause, unless the outage has lasted too long.
    fn wait_out(&mut self, replica: usize, mut trial: Trial, fault: Fault) -> Result<(), Fault> {
        let patience_s = self.spec.outage_wait_s;
        let Some(pause) = trial.pause_for_outage(patience_s) else {
            let may_be_rows = self.replicas[replica].is_ready && fault.kind != FaultKind::Outage;
            if may_be_rows && self.give_last_tries(&mut trial) {
                self.restart(replica, Some(Trial::default().retrying(trial.rows)), Duration::ZERO);
                return Ok(());
            }
            let cause = format!("{}; restarts did not help in {patience_s} s", fault.cause);
            return Err(Fault { cause, kind: FaultKind::Outage });
        };
        if trial.outages == 1 {
            self.warn(format_args!("{}; starting it again", fault.cause));
        }
        self.restart(replica, Some(trial), pause);
        Ok(())
    }

    pub(super) fn blame(&mut self, rows: Vec<QueuedRow>, fault: &Fault) {
        let cause = match fault.kind {
            FaultKind::OutOfMemory => {
                // It was this row that didn't fit, and not the batches that were halved to find it.
                self.restore_batch();
                format!("this row runs out of memory by itself: {}", fault.cause)
            }
            FaultKind::Unreachable(_) => fault.cause.clone(),
            _ => format!("this row keeps stopping the model: {}", fault.cause),
        };
        rows.into_iter().for_each(|row| row.fail(cause.clone()));
    }

    pub(super) fn requeue(&mut self, rows: Vec<QueuedRow>) {
        rows.into_iter().rev().for_each(|row| self.queue.push_front(row));
    }
}
