//! A running flow, whose rows or chunks Python takes one batch at a time.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use parking_lot::Mutex;
use pipeline_operators::{AudioChunk, Run};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::rows::{Array, Rows};

/// The fields of `pipeline.Chunk`.
type Chunk = (String, Array, u32, bool, Option<String>);

struct Running {
    run: Run,
    call: Call,
}

/// Closing it or dropping it cancels the work.
#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Reader {
    running: Mutex<Option<Running>>,
    process: u32,
}

#[pymethods]
impl Reader {
    /// A table's columns.
    fn no_rows(&self, py: Python<'_>) -> PyResult<Rows> {
        let schema = self.with(py, |Running { run, .. }| Ok(run.schema()))?;
        Ok(Rows(RecordBatch::new_empty(schema.unwrap_or_else(|| Schema::empty().into()))))
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<Rows>> {
        let rows =
            self.with(py, |Running { run, call }| call.wait_asking(run.watch(), run.next_batch()))?;
        Ok(rows.map(Rows))
    }

    fn next_chunks(&self, py: Python<'_>) -> PyResult<Option<Vec<Chunk>>> {
        let chunks = self.with(py, |Running { run, call }| call.wait(run.next_chunks()))?;
        let fields = |chunk: AudioChunk| {
            let shape = vec![chunk.samples.len() / size_of::<f32>()];
            let samples = Array::of_floats(chunk.samples, shape);
            (chunk.id, samples, chunk.sample_rate, chunk.is_last, chunk.error)
        };
        Ok(chunks.map(|chunks| chunks.into_iter().map(fields).collect()))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.stop());
    }
}

impl Reader {
    pub(crate) fn new(run: Run, call: Call) -> Self {
        Self { running: Mutex::new(Some(Running { run, call })), process: std::process::id() }
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Running) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        if self.process != std::process::id() {
            let advice =
                "a flow's iterator can't go on in a forked child; run the flow again there";
            return Err(PyRuntimeError::new_err(advice));
        }
        py.detach(|| match self.running.try_lock().as_deref_mut() {
            Some(Some(running)) => work(running),
            _ => Err(PyRuntimeError::new_err("a flow's iterator serves one thread at a time")),
        })
    }

    fn stop(&self) {
        let running = self.running.try_lock().and_then(|mut running| running.take());
        let Some(Running { run, call }) = running else { return };
        if self.process == std::process::id() {
            call.runtime.within(|| drop(run));
        } else {
            // A forked child would wait for threads that it lacks, and stop its parent's models.
            std::mem::forget((run, call));
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.stop();
    }
}
