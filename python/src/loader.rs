//! The engine's loader. `pipeline/_loader.py` keeps the position, and decides when these live.

use std::sync::Arc;

use clap::Args;
use parking_lot::Mutex;
use pipeline_operators::Workers;
use pipeline_operators::flow::Input;
use pipeline_operators::loader::{self, Augment, Batching, Loader, Position, Settings};
use pipeline_settings::{ColumnFlags, FeatureFlags, Size, WorkerFlags};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use serde::Deserialize;

use crate::collected::Collected;
use crate::errors::{of_engine, of_flags};
use crate::keywords;
use crate::rows::Rows;
use crate::source::input_of;
use crate::waiting::{Runtime, cores};

/// The keywords that a loader has in common with `pipeline bench --lazy`.
#[derive(Args, Deserialize)]
struct Reading {
    #[arg(long)]
    max_cache: Option<Size>,
    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    workers: WorkerFlags,
}

/// `_loader.Options`.
#[derive(FromPyObject)]
struct Options {
    batch_size: Option<usize>,
    max_seconds: Option<f64>,
    bucket: bool,
    drop_last: bool,
    shuffle: bool,
    seed: u64,
    crop: Option<f64>,
    speed: Vec<f64>,
    rank: usize,
    world_size: usize,
    local_ranks: usize,
    condition: Option<String>,
    columns: Vec<String>,
    skips: bool,
    eager: bool,
}

impl Options {
    fn settings(self, input: Input, reading: Reading) -> anyhow::Result<Settings> {
        let features = reading.features.are_given().then(|| reading.features.for_benchmark(true));
        Ok(Settings {
            input,
            columns: reading.columns.columns()?,
            filter: self.condition,
            carried: self.columns,
            features: features.transpose()?,
            batching: Batching {
                rows: self.batch_size,
                seconds: self.max_seconds,
                is_bucketed: self.bucket,
                drops_last: self.drop_last,
                is_shuffled: self.shuffle,
                seed: self.seed,
                ranks: self.world_size,
            },
            rank: self.rank,
            augment: Augment { crop: self.crop, speeds: self.speed },
            skips_failures: self.skips,
            is_eager: self.eager,
            cache_limit: reading.max_cache.map(|size| size.0),
            workers: match reading.workers.workers()? {
                Workers::Threads(None) => {
                    Workers::Threads(Some(cores().div_ceil(self.local_ranks.max(1))))
                }
                chosen => chosen,
            },
        })
    }
}

/// It has no threads or locks, so a forked child may go on using it.
#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Dataset(Arc<loader::Dataset>);

#[pymethods]
impl Dataset {
    #[new]
    fn new(source: &Bound<'_, PyAny>, keywords: &str, options: Options) -> PyResult<Self> {
        let input = match source.cast::<Collected>() {
            Ok(rows) => Input::Rows(rows.get().0.clone()),
            Err(_) => input_of(source)?,
        };
        let settings = options.settings(input, keywords::read(keywords)?).map_err(of_flags)?;
        let open = async { loader::Dataset::open(settings).await.map_err(of_engine) };
        source.py().detach(|| Runtime::new(1)?.wait(open)).map(|dataset| Self(Arc::new(dataset)))
    }

    #[staticmethod]
    fn check(keywords: &str) -> PyResult<()> {
        keywords::read::<Reading>(keywords).map(drop)
    }

    fn rows(&self) -> usize {
        self.0.rows()
    }

    fn dim(&self) -> usize {
        self.0.features().dim()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings().into()
    }

    /// Of the ids, and of the lengths.
    fn digests(&self, py: Python<'_>) -> (String, Option<String>) {
        py.detach(|| (self.0.digest(), self.0.lengths_digest()))
    }

    fn batches(&self, py: Python<'_>, epoch: u64) -> usize {
        py.detach(|| self.0.plan(epoch).len())
    }
}

struct Running {
    loader: Loader,
    runtime: Runtime,
}

/// Threads, workers and any cache.
#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Session {
    running: Mutex<Option<Running>>,
    process: u32,
    /// What the engine has survived since the last batch, such as a lost worker.
    warnings: Arc<Mutex<Vec<String>>>,
}

/// The rows, and the batch and the group of the place after them.
type Step = (Rows, usize, usize);
/// A row's id, a message, and whether it failed.
type Notice = (String, String, bool);

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, dataset: &Dataset) -> PyResult<Self> {
        py.detach(|| {
            let is_local = matches!(dataset.0.settings().workers, Workers::Threads(_));
            let runtime = Runtime::new(if is_local { 1 } else { cores().div_ceil(2).min(8) })?;
            let warnings = Arc::new(Mutex::new(Vec::new()));
            let heard = Arc::clone(&warnings);
            let start =
                Loader::start(Arc::clone(&dataset.0), move |notice| heard.lock().push(notice));
            let loader = runtime.wait(async { start.await.map_err(of_engine) })?;
            let running = Mutex::new(Some(Running { loader, runtime }));
            Ok(Self { running, process: std::process::id(), warnings })
        })
    }

    fn seek(&self, py: Python<'_>, epoch: u64, batch: usize, group: usize) -> PyResult<()> {
        let position = Position { epoch, batch, group };
        self.with(py, |Running { loader, runtime }| {
            runtime.wait(async { loader.seek(position).await.map_err(of_engine) })
        })
    }

    fn next(&self, py: Python<'_>) -> PyResult<(Option<Step>, Vec<Notice>)> {
        let (delivery, notices) = self.with(py, |Running { loader, runtime }| {
            runtime.wait(async { loader.next().await.map_err(of_engine) })
        })?;
        let step = delivery.map(|it| (Rows(it.rows), it.position.batch, it.position.group));
        Ok((step, notices.into_iter().map(|it| (it.id, it.message, it.is_failure)).collect()))
    }

    fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |Running { loader, runtime }| {
            runtime.within(|| loader.stop());
            Ok(())
        })
    }
}

impl Session {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Running) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| match self.running.try_lock().as_deref_mut() {
            Some(Some(running)) => work(running),
            _ => Err(PyRuntimeError::new_err("a loader serves one thread at a time")),
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(Running { loader, runtime }) = self.running.get_mut().take() else { return };
        if self.process == std::process::id() {
            runtime.within(|| drop(loader));
        } else {
            // A forked child would wait for threads that it lacks, and kill its parent's workers.
            std::mem::forget((loader, runtime));
        }
    }
}
