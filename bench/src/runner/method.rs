//! How every case is measured: it is loaded, warmed up, timed, weighed and unloaded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use pipeline_operators::{Device, Engine, EngineOptions, Precision};
use pipeline_record::{Memory, Row, Status, Trial};
use serde_json::json;

use super::case::{Case, Failure, Measured};
use super::session::Session;
use crate::outputs::Outputs;
use crate::progress::{Progress, warn_once};

/// The parts of a measurement that differ between benchmarks, in the order that they are called.
pub(crate) trait Method {
    /// Checks what the loaded models can do, and readies the source. A case whose row this fails is
    /// not measured.
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        session.read_input(usize::MAX)
    }

    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        self.trial(session).await.map(drop)
    }

    /// Whether a case that has had these trials gets another.
    fn wants_trial(&self, trials: &[Trial]) -> bool;

    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        Ok(session.pass(|_| ()).await?.trial)
    }

    /// Adds the benchmark's own figures to a row that has its trials and its memory.
    async fn summarize(&mut self, _session: &mut Session) -> Result<()> {
        Ok(())
    }

    /// Whether the driver's figure is for all of a host's GPUs, and not only for those in use.
    fn counts_every_gpu(&self) -> bool {
        false
    }

    fn shows_progress(&self) -> bool {
        true
    }

    fn shows_warnings(&self) -> bool {
        true
    }
}

/// What a warm-up showed of a case's pace.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) load_s: f64,
    pub(crate) row_s: f64,
}

/// Measures a case in this process, on an engine of its own.
pub(super) async fn measure<M: Method>(
    method: &mut M,
    case: Case,
    label: &str,
    on_warm: impl FnOnce(&M, Pace),
) -> Measured {
    let blank = case.row.clone();
    let start = Instant::now();
    let mut session = match load(method, case, label).await {
        Ok(session) => session,
        Err(error) => return Failure::from(error).measured(blank),
    };
    let load_s = start.elapsed().as_secs_f64();
    let mut result = method.prepare(&mut session).await;
    let was_ready = result.is_ok();
    if was_ready && session.row.is_ok() {
        result = time(method, &mut session, load_s, on_warm).await;
    }
    let unloaded = session.engine.unload().await;
    let Session { mut row, outputs, .. } = session;
    if let Err(error) = result.and(unloaded.map_err(Into::into)) {
        row = Failure::from(error).measured(row).row;
    }
    Measured { row, outputs, was_ready }
}

async fn load(method: &impl Method, case: Case, label: &str) -> Result<Session> {
    let Case { mut row, flow, placement, .. } = case;
    let mut progress = Progress::new(label);
    progress.is_hidden = !method.shows_progress();
    let mut options = EngineOptions::default();
    if method.shows_warnings() {
        options.on_notice = Arc::new(warn_once);
    }
    let engine = Engine::with_options(placement, options)?;
    engine.reset_peak_memory().await?;
    let start = Instant::now();
    let steps = progress.during("loading", engine.load(&flow)).await?;
    if let Some((_, info)) = steps.models().next() {
        row.add(&json!({"load_s": start.elapsed().as_secs_f64(), "dtype": info.precision}))?;
    }
    let mut outputs = Outputs::default();
    outputs.is_exact = steps.models().all(|(spec, info)| {
        spec.device == Device::Cpu && info.precision.is_none_or(|dtype| dtype == Precision::F32)
    });
    Ok(Session { engine, steps, flow, row, outputs, progress, rows_done: 0 })
}

async fn time<M: Method>(
    method: &mut M,
    session: &mut Session,
    load_s: f64,
    on_warm: impl FnOnce(&M, Pace),
) -> Result<()> {
    session.progress.begin("warming up");
    let start = Instant::now();
    method.warm_up(session).await?;
    let warm_up_s = start.elapsed().as_secs_f64();
    if session.rows_done > 0 {
        session.row.add(&json!({"warm_up_s": warm_up_s}))?;
        on_warm(method, Pace { load_s, row_s: warm_up_s / session.rows_done as f64 });
        session.row.failures.clear();
    }
    let mut trials = Vec::new();
    while method.wants_trial(&trials) {
        session.progress.begin(&format!("trial {}", trials.len() + 1));
        trials.push(method.trial(session).await?);
    }
    session.progress.begin("ending");
    session.row.memory = memory(method, session).await?;
    session.row.set_trials(trials);
    method.summarize(session).await?;
    check_some_succeeded(&mut session.row);
    Ok(())
}

/// The peaks of every process since the case began to load.
async fn memory(method: &impl Method, session: &Session) -> Result<Memory> {
    let Session { engine, steps, .. } = session;
    let models = engine.model_usage(steps, false).await?;
    let engines = engine.processes().await?.all();
    let mut memory = Memory::of(engines.iter().map(|process| process.peak_memory_bytes), &models);
    let is_used = |index: usize| {
        steps.models().any(|(spec, _)| match spec.device {
            Device::Cuda(named) => {
                method.counts_every_gpu() || named.is_none_or(|named| named == index)
            }
            _ => false,
        })
    };
    if steps.models().any(|(spec, _)| spec.device != Device::Cpu) {
        let mut hosts = BTreeMap::from_iter(engine.gpus().await?);
        hosts.retain(|host, _| {
            models.iter().any(|model| model.name.starts_with(&format!("{host}/")))
        });
        let gpus = hosts.values().flat_map(|gpus| gpus.iter().enumerate());
        let used = gpus.filter(|(index, _)| is_used(*index)).map(|(_, gpu)| gpu.used_bytes);
        memory.gpu_driver_memory_bytes = used.reduce(|sum, bytes| sum + bytes);
    }
    Ok(memory)
}

fn check_some_succeeded(row: &mut Row) {
    if let Some(first) = row.failures.first().filter(|_| row.is_ok() && row.samples() == 0) {
        let has_requests = row.trials.iter().any(|trial| !trial.requests.is_empty());
        let message =
            format!("every {} failed: {first}", if has_requests { "request" } else { "row" });
        row.fail(Status::Error, message);
    }
}
