//! The models and the workers that this process keeps from one call to the next.

use std::sync::Arc;

use parking_lot::Mutex;
use pipeline_operators::{EngineOptions, WarmPool};
use pyo3::prelude::*;

/// The pool, and the id of the process that made it.
static KEPT: Mutex<Option<(u32, Arc<WarmPool>)>> = Mutex::new(None);

/// The options for an engine that uses the kept models and workers, and leaves its own there.
pub(crate) fn options(on_notice: impl Fn(String) + Send + Sync + 'static) -> EngineOptions {
    let mut options = EngineOptions::default();
    options.on_notice = Arc::new(on_notice);
    Python::try_attach(|py| {
        options.warm = take(py).unwrap_or_default();
        *KEPT.lock() = Some((std::process::id(), Arc::clone(&options.warm)));
    });
    options
}

#[pyfunction]
pub(crate) fn release(py: Python<'_>) {
    let pool = take(py);
    py.detach(|| drop(pool));
}

/// Only a thread with the GIL takes the lock, so no fork can find it held.
fn take(_: Python<'_>) -> Option<Arc<WarmPool>> {
    let (process, pool) = KEPT.lock().take()?;
    if process == std::process::id() {
        return Some(pool);
    }
    // A forked child would wait for threads that it lacks, and stop its parent's models.
    std::mem::forget(pool);
    None
}
