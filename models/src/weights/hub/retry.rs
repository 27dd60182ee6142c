//! Tries a request again after a failure that may pass.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};

use crate::weights::Heartbeat;

/// The seconds before each new try. They are huggingface_hub's.
const WAITS: [u64; 5] = [1, 2, 4, 8, 8];
/// The Hub counts requests over five minutes, so it has no cause to ask for much more.
const LONGEST_WAIT: Duration = Duration::from_secs(360);

pub(super) enum Failure {
    /// `wait` is how long the server asked to be left alone.
    Transient {
        cause: Error,
        wait: Option<Duration>,
    },
    Permanent(Error),
}

impl Failure {
    pub(super) fn transient(cause: impl Into<Error>) -> Self {
        Self::Transient { cause: cause.into(), wait: None }
    }

    pub(super) fn permanent(cause: impl Into<Error>) -> Self {
        Self::Permanent(cause.into())
    }
}

pub(super) struct Backoff<'a> {
    failures: usize,
    heartbeat: &'a Heartbeat,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(heartbeat: &'a Heartbeat) -> Self {
        Self { failures: 0, heartbeat }
    }

    pub(super) fn run<T>(mut self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait_after(failure)?,
            }
        }
    }

    /// Forgets the failures so far, since the work has moved on.
    pub(super) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Returns when it is time for the next try, or fails if there is to be none.
    pub(super) fn wait_after(&mut self, failure: Failure) -> Result<()> {
        let (cause, asked) = match failure {
            Failure::Transient { cause, wait } => (cause, wait.unwrap_or_default()),
            Failure::Permanent(cause) => return Err(cause),
        };
        let Some(&seconds) = WAITS.get(self.failures) else {
            return Err(cause.context(format!("it failed {} times in a row", self.failures + 1)));
        };
        if asked > LONGEST_WAIT {
            return Err(cause.context(format!("try again in {} s", asked.as_secs())));
        }
        self.failures += 1;
        let wait = asked.max(Duration::from_secs(seconds));
        _ = writeln!(io::stderr(), "{cause:#}; trying again in {} s", wait.as_secs());
        let start = Instant::now();
        while start.elapsed() < wait {
            (self.heartbeat)();
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }
}
