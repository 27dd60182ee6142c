//! What a failed attempt means for its task, and for the worker that is to blame.

use std::sync::Arc;
use std::time::Duration;

use super::patience::Patience;
use super::task::{Failure, FailureKind, GaveUp, Policy, Repeats, Task};
use super::{Attempt, Scheduler};

/// A task may fail on every worker, and this many times more.
const SPARE_FAILURES: usize = 2;

impl<L> Scheduler<L> {
    /// Decides whether a task goes on after a failure. Returns any pause before its next attempt.
    pub(super) fn judge<E>(
        &self,
        task: &Task,
        attempt: &Attempt<L>,
        failure: Failure<E>,
        was_last: bool,
        history: &mut History,
    ) -> Result<Option<Duration>, GaveUp<E>> {
        let Failure { worker, kind, cause, error } = failure;
        let (message, is_client) =
            self.read(|all| (all[worker].blame(&cause), all[worker].address.is_none()));
        let is_tried_again = match task.policy {
            Policy::Balanced => !is_client || kind == FailureKind::Outage,
            Policy::Pinned(_) => kind == FailureKind::Lost,
        };
        // A pinned task may last for days, so losses that it has got past are not held against it.
        if task.policy != Policy::Balanced && attempt.progress.has_begun() {
            *history = History::new(self.outage_wait);
            self.update(|all| all[worker].forgive());
        }
        if task.repeats == Repeats::Never || !is_tried_again {
            if kind == FailureKind::Lost {
                self.note_failure(task, attempt, worker, kind, &cause);
            }
            return Err(GaveUp::Failed(error));
        }
        // A standby may lack the model or the files, and still be good at its own part.
        let mut roles = task.sites.iter().zip(&attempt.slots);
        let stood_in =
            roles.any(|(site, slot)| slot.worker == worker && !site.workers.contains(&worker));
        if stood_in && kind == FailureKind::Other {
            self.update(|all| all[worker].may_stand_by = false);
            return Ok(None);
        }
        history.failed_on.push(worker);
        if kind == FailureKind::Outage {
            self.note_outage(task, worker, &cause);
            // The outage may be that worker's alone.
            let may_move = peers(task, worker).any(|peer| {
                !history.failed_on.contains(&peer) && self.read(|all| all[peer].is_up())
            });
            if !was_last || may_move {
                return Ok(None);
            }
            let History { patience, .. } = history;
            let progress = &attempt.progress;
            let took =
                if patience.is_fresh() { progress.quiet_for() } else { progress.start.elapsed() };
            let pause = patience.after_failure(took);
            return pause.map(Some).ok_or_else(|| GaveUp::Outage(patience.give_up(&message)));
        }
        if kind == FailureKind::Conflict {
            self.halt(message.clone());
        }
        self.note_failure(task, attempt, worker, kind, &cause);
        history.other_failures += 1;
        let workers = task.sites.iter().map(|site| site.workers.len()).sum::<usize>();
        if was_last && history.other_failures >= workers + SPARE_FAILURES {
            return Err(GaveUp::Workers(message));
        }
        Ok(None)
    }

    /// Holds a failure against a worker.
    fn note_failure(
        &self,
        task: &Task,
        attempt: &Attempt<L>,
        number: usize,
        kind: FailureKind,
        cause: &str,
    ) {
        let notice = self.update(|all| {
            let worker = &mut all[number];
            // A worker's other tasks fail with it, perhaps after it is back.
            let link = worker.link().ok()?;
            attempt.slots.iter().find(|slot| Arc::ptr_eq(&slot.link, link))?;
            match kind {
                FailureKind::Lost => worker.lose(cause),
                _ => worker.strike(cause),
            }
            Some(format!("{}; going on without it", worker.link().err()?))
        });
        let goes_on = task.repeats != Repeats::Never && self.check_sites(task.sites).is_ok();
        if let Some(notice) = notice.filter(|_| goes_on) {
            (self.notices)(notice);
        }
    }

    /// A worker whose outage outlasts the wait, while one of its peers does well, gets no more work.
    fn note_outage(&self, task: &Task, number: usize, cause: &str) {
        let notice = self.update(|all| {
            let has_healthy_peer = peers(task, number).any(|peer| all[peer].does_well());
            let worker = &mut all[number];
            let message = worker.blame(cause);
            match worker.meet_outage() {
                None => Some(Patience::new(self.outage_wait).notice(&message)),
                Some(lasted) if lasted > self.outage_wait && has_healthy_peer && worker.is_up() => {
                    worker.dismiss(cause);
                    Some(format!("{message}; going on without it"))
                }
                Some(_) => None,
            }
        });
        notice.into_iter().for_each(&*self.notices);
    }
}

/// What has befallen one task so far.
pub(super) struct History {
    pub(super) failed_on: Vec<usize>,
    /// The failures that were no outage.
    other_failures: usize,
    patience: Patience,
}

impl History {
    pub(super) fn new(outage_wait: Duration) -> Self {
        Self { failed_on: Vec::new(), other_failures: 0, patience: Patience::new(outage_wait) }
    }
}

/// The other workers that could take `worker`'s part in the task.
fn peers(task: &Task, worker: usize) -> impl Iterator<Item = usize> {
    let sites = task.sites.iter().filter(move |site| site.workers.contains(&worker));
    sites.flat_map(|site| &site.workers).copied().filter(move |&peer| peer != worker)
}
