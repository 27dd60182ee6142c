//! Keeps readers from getting far ahead of decoders within a batch of large files,
//! and a model from getting far ahead of its dispatcher.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

/// Files that have been read and not yet decoded.
pub struct Backlog {
    waiting: Mutex<Waiting>,
    shrunk: Condvar,
    max_bytes: usize,
    /// This many are let in whatever their size, so that no decode thread goes idle.
    min_files: usize,
}

#[derive(Default)]
struct Waiting {
    files: usize,
    bytes: usize,
}

/// Counts a file in the backlog until it is dropped.
pub struct Permit {
    backlog: Arc<Backlog>,
    bytes: usize,
}

impl Backlog {
    /// A backlog of up to `max_bytes`, or of `min_files` files if that is more.
    pub fn new(max_bytes: usize, min_files: usize) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), shrunk: Condvar::new(), max_bytes, min_files })
    }

    /// Blocks until there is room for a file of `bytes`.
    pub fn enter(self: &Arc<Self>, bytes: usize) -> Permit {
        let mut waiting = self.waiting.lock();
        self.shrunk.wait_while(&mut waiting, |waiting| {
            waiting.files >= self.min_files && waiting.bytes + bytes > self.max_bytes
        });
        waiting.files += 1;
        waiting.bytes += bytes;
        Permit { backlog: Arc::clone(self), bytes }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut waiting = self.backlog.waiting.lock();
        waiting.files -= 1;
        waiting.bytes -= self.bytes;
        self.backlog.shrunk.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_minimum_of_large_files_wait_at_once() {
        let backlog = Backlog::new(100, 2);
        let most = Mutex::new(0);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let _permit = backlog.enter(500);
                    std::thread::sleep(std::time::Duration::from_millis(5));
                    let mut most = most.lock();
                    *most = backlog.waiting.lock().files.max(*most);
                });
            }
        });
        assert!((1..=2).contains(&most.into_inner()));
    }
}
