//! Waiting out an outage of storage or of workers.

use std::fmt::Display;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A failed try counts for no more than this, in case the process itself was paused during it.
const LONGEST_TRY: Duration = Duration::from_secs(10);
/// Storage retries a read for about 7 s, and two such tries should use up 15 s.
const SHARE_THAT_IS_ENOUGH: f64 = 0.9;

/// How much longer one piece of work may be tried.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    wait: Duration,
    waited: Duration,
    pause: Duration,
}

impl Patience {
    /// Patience for about so long a `wait`.
    pub fn new(wait: Duration) -> Self {
        Self { wait, waited: Duration::ZERO, pause: FIRST_PAUSE }
    }

    /// Whether no failure has been counted yet.
    pub fn is_fresh(&self) -> bool {
        self.waited.is_zero()
    }

    /// Counts a try that failed after `took`. Returns the pause before the next, if there is to be one.
    pub fn after_failure(&mut self, took: Duration) -> Option<Duration> {
        self.waited += took.min(LONGEST_TRY);
        if self.waited >= self.wait.mul_f64(SHARE_THAT_IS_ENOUGH) {
            return None;
        }
        let pause = self.pause;
        self.waited += pause;
        self.pause = LONGEST_PAUSE.min(2 * pause);
        Some(pause)
    }

    /// What a user is told when the waiting starts.
    pub fn notice(&self, cause: &dyn Display) -> String {
        format!("{cause}; trying again for up to {:.0} s", self.wait.as_secs_f64().ceil())
    }

    /// What a user is told when the waiting ends in vain.
    pub fn give_up(&self, cause: &dyn Display) -> String {
        format!(
            "{cause}. It was still so after {:.0} s, and no row was failed for it; run the same command again once that is mended",
            self.waited.as_secs_f64()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Duration = Duration::from_secs(15);

    /// The seconds until it gives up, if each try takes `took`.
    fn seconds_tried(took: f64) -> f64 {
        let mut patience = Patience::new(WAIT);
        let mut seconds = took;
        while let Some(pause) = patience.after_failure(Duration::from_secs_f64(took)) {
            seconds += pause.as_secs_f64() + took;
        }
        seconds
    }

    #[test]
    fn it_lasts_about_as_long_however_slowly_tries_fail() {
        for took in [0.0, 0.01, 1.0, 7.2, 9.0] {
            assert!((13.0..20.0).contains(&seconds_tried(took)), "{took}");
        }
    }

    #[test]
    fn a_long_pause_of_the_process_leaves_another_try() {
        let mut patience = Patience::new(WAIT);
        assert!(patience.after_failure(Duration::from_secs(3600)).is_some());
    }
}
