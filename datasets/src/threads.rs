//! Threads for work that waits on storage.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Maps `items` on up to `threads` threads, keeping their order. It stops at the first error.
pub fn map_on_threads<I: Sync, T: Send, E: Send>(
    items: &[I],
    threads: usize,
    work: impl Fn(&I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let (next, results) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
    let take_items = || {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&at| at < items.len());
        while let Some(index) = claim() {
            let result = work(&items[index]);
            if result.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            results.lock().push((index, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // If no thread can be had, the others do its part.
            _ = std::thread::Builder::new().spawn_scoped(scope, take_items);
        }
        take_items();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
