//! Keeps readers from getting far ahead of decoders within a batch of large files,
//! and a model from getting far ahead of its dispatcher.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

/// Files that have been read and not yet decoded.
pub struct Backlog {
    /// Their count, and their bytes.
    waiting: Mutex<(usize, usize)>,
    shrunk: Condvar,
    max_bytes: usize,
    /// This many are let in whatever their size, so that no decode thread goes idle.
    min_files: usize,
}

/// A file's place in the backlog, given up when it is dropped.
pub struct Place {
    backlog: Arc<Backlog>,
    bytes: usize,
}

impl Backlog {
    pub fn new(max_bytes: usize, min_files: usize) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), shrunk: Condvar::new(), max_bytes, min_files })
    }

    /// Blocks until there is room for a file of `bytes`.
    pub fn enter(self: &Arc<Self>, bytes: usize) -> Place {
        let mut waiting = self.waiting.lock();
        self.shrunk.wait_while(&mut waiting, |&mut (files, held)| {
            files >= self.min_files && held + bytes > self.max_bytes
        });
        *waiting = (waiting.0 + 1, waiting.1 + bytes);
        Place { backlog: Arc::clone(self), bytes }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut waiting = self.backlog.waiting.lock();
        *waiting = (waiting.0 - 1, waiting.1 - self.bytes);
        self.backlog.shrunk.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_minimum_of_large_files_wait_at_once() {
        let (backlog, most) = (Backlog::new(100, 2), Mutex::new(0));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let _place = backlog.enter(500);
                    std::thread::sleep(std::time::Duration::from_millis(5));
                    let mut most = most.lock();
                    *most = backlog.waiting.lock().0.max(*most);
                });
            }
        });
        assert!((1..=2).contains(&most.into_inner()));
    }
}
