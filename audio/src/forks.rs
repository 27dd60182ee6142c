//! Statics that a forked child does not share with its parent.
//!
//! A child has none of its parent's other threads. It would wait forever for a lock that one of
//! them held, or for a value that one was making.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Deeper descendants share the last value.
const GENERATIONS: usize = 8;

static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// To be called in the child, right after a fork.
pub fn note_fork() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A `LazyLock` that is made again after [`note_fork`].
pub struct PerProcess<T> {
    values: [OnceLock<Box<T>>; GENERATIONS],
    make: fn() -> T,
}

impl<T> PerProcess<T> {
    /// `make` runs on first use.
    pub const fn new(make: fn() -> T) -> Self {
        Self { values: [const { OnceLock::new() }; GENERATIONS], make }
    }
}

impl<T> Deref for PerProcess<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let generation = GENERATION.load(Ordering::Relaxed).min(GENERATIONS - 1);
        self.values[generation].get_or_init(|| Box::new((self.make)()))
    }
}
