//! Running the engine's futures for a Python thread.

use std::pin::pin;
use std::time::Duration;

use pyo3::prelude::*;
use tokio::runtime::Builder;

/// How long Ctrl-C may wait.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// How long an idle reader thread stays.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// How long a cancelled job's writers have to remove what they had begun.
const TIDYING_TIME: Duration = Duration::from_secs(3);

/// Dropping it waits for nothing, since a read may be stuck.
pub(crate) struct Runtime(Option<tokio::runtime::Runtime>);

impl Runtime {
    pub(crate) fn new(threads: usize) -> PyResult<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("pipeline").thread_keep_alive(KEEP_ALIVE);
        Ok(Self(Some(builder.enable_all().build()?)))
    }

    fn runtime(&self) -> &tokio::runtime::Runtime {
        self.0.as_ref().expect("it is taken only on drop")
    }

    /// To be called without the GIL. An exception from a signal's handler cancels the work.
    pub(crate) fn wait<T>(&self, work: impl Future<Output = PyResult<T>>) -> PyResult<T> {
        self.wait_calling(work, |_| Ok(()))
    }

    /// [`Self::wait`], with a call of `meanwhile` several times a second. Its error cancels the work too.
    pub(crate) fn wait_calling<T>(
        &self,
        work: impl Future<Output = PyResult<T>>,
        meanwhile: impl Fn(Python<'_>) -> PyResult<()>,
    ) -> PyResult<T> {
        // Work that is cancelled may spawn a task as it goes.
        let _inside = self.runtime().enter();
        let mut work = pin!(work);
        loop {
            let slice = async { tokio::time::timeout(SIGNAL_INTERVAL, &mut work).await };
            if let Ok(result) = self.runtime().block_on(slice) {
                return result;
            }
            Python::try_attach(|py| py.check_signals().and_then(|()| meanwhile(py))).transpose()?;
        }
    }

    /// For dropping what may spawn a task as it goes.
    pub(crate) fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let _inside = self.runtime().enter();
        work()
    }

    /// Waits a little for its tasks to end, so that a job's folder is free again.
    pub(crate) fn finish(mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_timeout(TIDYING_TIME);
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
