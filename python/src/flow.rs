//! A flow with its placement, and the sinks that run it. `pipeline/_flow.py` is its public form.

use std::path::PathBuf;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use pipeline_operators::flow::{self, Input, Placement, Sink, StepSpec, TableSink};
use pipeline_operators::{Error, WriteOptions};
use pyo3::prelude::*;

use crate::call::Call;
use crate::collected::Collected;
use crate::errors::{self, of_keywords};
use crate::reader::Reader;
use crate::rows::Rows;
use crate::source::input_of;

/// The option that has a model send its audio as it is made, if it knows the option.
const STREAM_OPTION: &str = "stream";

#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Flow {
    /// It ends in shards, whichever sink will be called.
    flow: flow::Flow,
    placement: Placement,
    options: WriteOptions,
    /// For each `.limit`, how many steps come before it, and its rows.
    limits: Vec<(usize, u64)>,
}

#[pymethods]
impl Flow {
    #[new]
    fn new(source: &Bound<'_, PyAny>, keywords: &str, limits: Vec<(usize, u64)>) -> PyResult<Self> {
        let job = pipeline::embed::job(input_of(source)?, keywords).map_err(of_keywords)?;
        let options = job.write_options();
        let mut flow = job.flow();
        // A limit before any step also holds for the trials that `no_rows` and `explain` start.
        let on_input = limits.iter().filter(|&&(steps, _)| steps == 0).map(|&(_, rows)| rows);
        flow.source.limit = on_input.chain(flow.source.limit).min();
        Ok(Self { flow, placement: job.placement(), options, limits })
    }

    #[staticmethod]
    fn check(keywords: &str) -> PyResult<()> {
        pipeline::embed::job(Input::Path(PathBuf::new()), keywords).map(drop).map_err(of_keywords)
    }

    /// Returns the summary, as JSON.
    fn write(&self, py: Python<'_>, watcher: Py<PyAny>) -> PyResult<String> {
        let summary = py.detach(|| {
            let call = Call::start(&self.placement, watcher)?;
            let summary = call.wait(async {
                let flow = self.limited(&call, self.flow.clone()).await?;
                call.engine.write(&flow, self.options.clone(), |now| call.advance(now)).await
            });
            call.finish();
            summary
        })?;
        serde_json::to_string(&summary).map_err(|error| errors::Error::new_err(error.to_string()))
    }

    fn rows(&self, py: Python<'_>, watcher: Py<PyAny>) -> PyResult<Reader> {
        py.detach(|| self.start(self.as_table(), watcher))
    }

    fn chunks(&self, py: Python<'_>, watcher: Py<PyAny>) -> PyResult<Reader> {
        let mut flow = flow::Flow { sink: Sink::Chunks, ..self.flow.clone() };
        if let Some(StepSpec::Model(model)) = flow.steps.last_mut() {
            model.default_options.insert(STREAM_OPTION.into(), "true".into());
        }
        py.detach(|| self.start(flow, watcher))
    }

    /// Returns the rows for a loader, and the names of the columns that the steps made.
    fn collect(&self, py: Python<'_>, watcher: Py<PyAny>) -> PyResult<(Collected, Vec<String>)> {
        let flow = flow::Flow { sink: Sink::Batches { batch_size: 1 }, ..self.flow.clone() };
        let (rows, made) = py.detach(|| {
            let call = Call::start(&self.placement, watcher)?;
            call.wait(async {
                let flow = self.limited(&call, flow).await?;
                call.engine.collect(&flow, |now| call.advance(now)).await
            })
        })?;
        Ok((Collected(rows), made))
    }

    /// The table's columns.
    fn no_rows(&self, py: Python<'_>, watcher: Py<PyAny>) -> PyResult<Rows> {
        let schema = py.detach(|| {
            let call = Call::start(&self.placement, watcher)?;
            call.wait(async {
                let mut flow = self.as_table();
                call.engine.load(&flow).await?;
                flow.source.limit = Some(0);
                Ok(call.engine.run(&flow).await?.schema())
            })
        })?;
        Ok(Rows(RecordBatch::new_empty(schema.unwrap_or_else(|| Schema::empty().into()))))
    }

    fn explain(&self, py: Python<'_>, watcher: Py<PyAny>) -> PyResult<String> {
        py.detach(|| {
            let call = Call::start(&self.placement, watcher)?;
            call.wait(call.engine.explain(&self.as_table()))
        })
    }
}

impl Flow {
    fn as_table(&self) -> flow::Flow {
        let mut table = TableSink::default();
        if let Sink::Shards(output) = &self.flow.sink {
            table.features.clone_from(&output.features);
        }
        flow::Flow { sink: Sink::Table(table.into()), ..self.flow.clone() }
    }

    async fn limited(&self, call: &Call, mut flow: flow::Flow) -> Result<flow::Flow, Error> {
        for &(steps, rows) in &self.limits {
            flow = call.engine.limited(&flow, steps, rows, |now| call.advance(now)).await?;
        }
        Ok(flow)
    }

    fn start(&self, flow: flow::Flow, watcher: Py<PyAny>) -> PyResult<Reader> {
        let call = Call::start(&self.placement, watcher)?;
        let run = call.wait(async { call.engine.run(&self.limited(&call, flow).await?).await })?;
        Ok(Reader::new(run, call))
    }
}
