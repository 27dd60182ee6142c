//! The engine of one call from Python, and the `_progress.Watcher` that hears how its work goes.

use std::sync::Arc;

use parking_lot::Mutex;
use pipeline_operators::flow::Placement;
use pipeline_operators::{Engine, Error, Progress};
use pyo3::prelude::*;

use crate::errors::of_engine;
use crate::waiting::{Runtime, cores};
use crate::warm;

/// Its threads go when it is dropped. Models and workers stay, for the next call.
pub(crate) struct Call {
    pub(crate) engine: Engine,
    pub(crate) runtime: Runtime,
    watcher: Py<PyAny>,
    notices: Arc<Mutex<Vec<String>>>,
    progress: Mutex<Progress>,
}

impl Call {
    pub(crate) fn start(placement: &Placement, watcher: Py<PyAny>) -> PyResult<Self> {
        let notices = Arc::new(Mutex::new(Vec::new()));
        let heard = Arc::clone(&notices);
        let options = warm::options(move |notice| heard.lock().push(notice));
        let engine = Engine::with_options(placement.clone(), options).map_err(of_engine)?;
        let runtime = Runtime::new(cores())?;
        Ok(Self { engine, runtime, watcher, notices, progress: Mutex::default() })
    }

    /// Notes what [`Self::wait`] is to tell the watcher.
    pub(crate) fn advance(&self, progress: Progress) {
        *self.progress.lock() = progress;
    }

    /// To be called without the GIL. An exception from the watcher or a signal cancels the work.
    pub(crate) fn wait<T>(&self, work: impl Future<Output = Result<T, Error>>) -> PyResult<T> {
        self.wait_asking(|| *self.progress.lock(), work)
    }

    /// [`Self::wait`], for work that has to be asked for its progress.
    pub(crate) fn wait_asking<T>(
        &self,
        progress: impl Fn() -> Progress,
        work: impl Future<Output = Result<T, Error>>,
    ) -> PyResult<T> {
        let tell = |py: Python<'_>| self.tell(py, progress());
        let result = self.runtime.wait_calling(async { work.await.map_err(of_engine) }, tell);
        // Ctrl-C also kills our workers, and it is then the truer cause of their error.
        Python::try_attach(|py| py.check_signals().and_then(|()| tell(py))).transpose()?;
        result
    }

    fn tell(&self, py: Python<'_>, progress: Progress) -> PyResult<()> {
        let notices = std::mem::take(&mut *self.notices.lock());
        for notice in notices {
            self.watcher.call_method1(py, "notice", (notice,))?;
        }
        let counts = (progress.rows, progress.total_rows, progress.errors, progress.dropped_rows);
        self.watcher.call_method1(py, "advance", counts).map(drop)
    }

    /// Ends it, and gives work that was cancelled a moment to tidy up.
    pub(crate) fn finish(self) {
        let Self { engine, runtime, .. } = self;
        runtime.within(|| drop(engine));
        runtime.finish();
    }
}
