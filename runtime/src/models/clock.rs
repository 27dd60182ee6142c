//! The time as the dispatcher reads it. Tests move it by hand, so that they need not wait.

use std::time::{Duration, Instant};

#[cfg(not(test))]
pub(super) fn now() -> Instant {
    Instant::now()
}

pub(super) fn since(start: Instant) -> Duration {
    now().saturating_duration_since(start)
}

#[cfg(test)]
thread_local!(static NOW: std::cell::Cell<Instant> = Instant::now().into());

/// No two readings are the same, as on a real clock.
#[cfg(test)]
pub(super) fn now() -> Instant {
    advance(Duration::from_nanos(1));
    NOW.get()
}

#[cfg(test)]
pub(super) fn advance(time: Duration) {
    NOW.set(NOW.get() + time);
}
