//! Waits out an outage of the storage that the client itself reads and writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_datasets::storage::tells_of_outage;
use pipeline_runtime::Notices;
use pipeline_runtime::scheduler::Patience;

use crate::engine::Engine;
use crate::error::{Error, Result};

/// Repeats the client's own blocking work through an outage.
#[derive(Clone)]
pub(super) struct Retrier {
    pub(super) wait: Duration,
    pub(super) notices: Notices,
}

impl Retrier {
    pub(super) fn of(engine: &Engine) -> Self {
        Self { wait: engine.placement().outage_wait, notices: Arc::clone(engine.notices()) }
    }

    pub(super) fn run<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.run_while(tells_of_outage, work)
    }

    /// `may_pass` is asked of each storage error's text.
    pub(super) fn run_while<T>(
        &self,
        may_pass: impl Fn(&str) -> bool,
        mut work: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut patience = Patience::new(self.wait);
        loop {
            let start = Instant::now();
            let cause = match work() {
                Err(Error::Storage(cause)) if may_pass(&cause) => cause,
                result => return result,
            };
            let is_first = patience.is_fresh();
            let Some(pause) = patience.after_failure(start.elapsed()) else {
                return Err(Error::Outage(patience.give_up(&cause)));
            };
            if is_first {
                (self.notices)(patience.notice(&cause));
            }
            std::thread::sleep(pause);
        }
    }
}
