//! Time limits that leave out the time for which this process was paused, as by Ctrl-Z.

use std::pin::pin;
use std::time::Duration;

/// A pause of any length counts as one of these.
const TICK: Duration = Duration::from_millis(100);

/// The result of `work`, or `None` if this process has waited for `limit` while it was running.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    for _ in 0..limit.as_millis().div_ceil(TICK.as_millis()) {
        if let Ok(result) = tokio::time::timeout(TICK, &mut work).await {
            return Some(result);
        }
    }
    None
}
