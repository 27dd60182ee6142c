//! Measures one placement of a training loop's input, in a process of its own.
//!
//! The first epoch gives the time to first batch, warms up, and is inspected. Timed trials follow.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use futures::TryStreamExt;
use pipeline_flow::{Decoding, Flow, Input, Layout, Order, Placement, StepSpec, Workers};
use pipeline_operators::{
    Batch, Batches, Engine, Features, Fill, Job, Manifest, Report, Stage, stored_features,
};
use pipeline_record::Trial;
use pipeline_record::statistics::{is_enough, median};
use pipeline_runtime::trace;
use pipeline_stage::secrets::hide_urls;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bare_loop::BareLoop;
use super::consumer::{Inspection, Tally};
use crate::runner::{Case, Failure, Measure, Measured, Method, Session, isolation, start_workers};

/// The hidden subcommand that must call [`serve_measurement`].
pub const MEASURE_SUBCOMMAND: &str = "measure-placement";
/// Decodes once into a job's Parquet shards, and then replays those.
pub(super) const EAGER_DISK: &str = "eager_disk";
/// The bound: the same decode function in a plain rayon loop, with no engine and no batches.
pub(super) const BARE_LOOP: &str = "bare_loop";

const MAX_FILLS: usize = 25;
const FILL_SECONDS: f64 = 0.5;

/// What is the same for every placement.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Training {
    pub(super) most_rows: usize,
    pub(super) epochs: u64,
    /// With none, trials go on until their median is steady.
    pub(super) trials: Option<usize>,
    pub(super) is_cold: bool,
    pub(super) explains: bool,
    /// Where `eager_disk` writes.
    pub(super) disk: Option<PathBuf>,
    /// The benchmark's temporary folders.
    pub(super) folders: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) training: Training,
    pub(super) case: Case,
    pub(super) label: String,
    /// Just before this process was started.
    pub(super) asked_at: SystemTime,
}

/// What was observed in one placement. Counts are for one epoch.
#[derive(Default, Serialize)]
pub(super) struct Facts {
    frames: u64,
    feature_mean: Option<f64>,
    first_batch_s: Option<f64>,
    cache_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    /// The first is the client.
    processes: Vec<Value>,
    /// The workers' threads in all, if they are not as many as were asked for.
    worker_threads: Option<usize>,
    /// Where each node ran, in the fill and the first epoch.
    stages: Vec<Stage>,
    /// It is summed over all trials.
    stage_cpu_s: Option<BTreeMap<&'static str, f64>>,
    stage_cpu_s_per_sample: Option<BTreeMap<&'static str, f64>>,
    cpu_s_per_sample: Option<f64>,
    fills_s: Vec<f64>,
    plan: Option<String>,
}

/// Answers one request from the benchmark, over standard input and output.
///
/// # Errors
/// If the request is unreadable.
pub fn serve_measurement() -> Result<()> {
    let request: Request = isolation::receive()?;
    trace::join(&request.label);
    // A parent that was killed outright could not remove its folders.
    let folders = request.training.folders.clone();
    isolation::exit_when_stdin_closes(|| {
        folders.into_iter().for_each(|folder| _ = std::fs::remove_dir_all(folder))
    });
    let placement = &request.case.placement;
    let network_threads = match placement.mode.layout {
        Layout::Local => 1,
        _ => placement.client_threads.unwrap_or(1).div_ceil(2),
    };
    isolation::reply(network_threads, answer(request))
}

async fn answer(request: Request) -> Measured {
    let Request { training, mut case, label, asked_at } = request;
    if let Workers::Running { credentials, .. } = &mut case.placement.workers {
        credentials.token = pipeline_settings::token();
    }
    // Each fill has an engine of its own, and all of those share the workers.
    let cluster = match start_workers(&case.placement.workers).await {
        Ok(cluster) => cluster,
        Err(error) => return Failure::from(error).measured(case.row),
    };
    cluster.iter().for_each(|cluster| case.placement.workers = cluster.workers());
    let mut method = Epochs {
        training,
        waiting_since: asked_at,
        files: case.flow.clone(),
        bare_loop: None,
        first: Inspection::default(),
        next_epoch: 1,
        facts: Facts::default(),
    };
    method.measure(case, &label, |_, _| ()).await
}

struct Epochs {
    training: Training,
    /// It moves on by the time of the benchmark's own chores, which no user would wait for.
    waiting_since: SystemTime,
    /// The flow over the input's own files. The session's may be over stored features.
    files: Flow,
    bare_loop: Option<BareLoop>,
    first: Inspection,
    next_epoch: u64,
    facts: Facts,
}

impl Method for Epochs {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        let source = &mut session.flow.source;
        let (Input::Path(path), Order::Epochs { shuffle_seed, .. }) =
            (&source.input, &source.order)
        else {
            bail!("the flow has no epochs over an input");
        };
        let rows = Manifest::open_head(path, &source.columns, self.training.most_rows)?;
        if session.row.mode == BARE_LOOP {
            let threads = session.engine.placement().client_threads.unwrap_or(1);
            let features = features_of(&self.files)?.clone();
            self.bare_loop = Some(BareLoop::new(&rows, features, *shuffle_seed, threads)?);
        }
        source.input = Input::Rows(rows);
        self.files = session.flow.clone();
        Ok(())
    }

    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        let fill = if is_eager(session) { self.fill(session).await? } else { None };
        self.evict_if_epochs_read_files(session).await?;
        match &self.bare_loop {
            Some(bare_loop) => bare_loop.inspect(&mut self.first),
            None => self.inspect(session, fill).await?,
        }
        let Tally { rows, values, sum } = self.first.tally;
        self.facts.frames = values / features_of(&self.files)?.dim() as u64;
        self.facts.feature_mean = (values > 0).then(|| sum / values as f64);
        self.read_processes(session).await?;
        let row = &mut session.row;
        row.rows = rows;
        row.errors = self.first.errors;
        row.audio_s = Some(self.first.audio_s);
        row.epochs = Some(self.training.epochs);
        row.failures = self.first.failures.iter().map(|failure| hide_urls(failure)).collect();
        row.add(&self.facts)?;
        session.outputs.features = std::mem::take(&mut self.first.fingerprints);
        ensure!(row.errors < rows, "none of the rows could be decoded");
        Ok(())
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        let walls_s = || Vec::from_iter(trials.iter().map(|trial| trial.wall_s));
        self.training.trials.map_or_else(|| !is_enough(&walls_s()), |asked| trials.len() < asked)
    }

    /// One stream of all the epochs, or one for each if the files are evicted between them.
    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        let epochs = self.training.epochs;
        let at_once = if self.epochs_are_cold(session) { 1 } else { epochs };
        session.progress.expect(session.row.rows * epochs);
        let mut wall = Duration::ZERO;
        let mut cpu = Duration::ZERO;
        for _ in 0..epochs / at_once {
            self.evict_if_epochs_read_files(session).await?;
            let range = self.next_epoch..self.next_epoch + at_once;
            self.next_epoch = range.end;
            let (own_wall, own_cpu) = self.stream(session, range).await?;
            wall += own_wall;
            cpu += own_cpu;
        }
        let mut trial = Trial::timed(wall.as_secs_f64());
        trial.extra.insert("cpu_s".into(), json!(cpu.as_secs_f64()));
        Ok(trial)
    }

    async fn summarize(&mut self, session: &mut Session) -> Result<()> {
        self.read_processes(session).await?;
        // The first fill also paid for a cold process and page cache, which lazy's trials do not.
        let wants_more = |fills: &[f64]| {
            fills.len() < 3 || fills.len() < MAX_FILLS && fills.iter().sum::<f64>() < FILL_SECONDS
        };
        while is_eager(session) && wants_more(&self.facts.fills_s) {
            // The first showed that it fits, and its memory may not have been given back yet.
            let usual = session.engine.placement().clone();
            session.engine = Engine::new(Placement { cache_limit: Some(u64::MAX), ..usual })?;
            session.engine.connect().await?;
            self.fill(session).await?;
        }
        let row = &mut session.row;
        let trials = std::mem::take(&mut row.trials);
        let samples = (row.samples() * self.training.epochs) as f64 * trials.len() as f64;
        let cpu_s: f64 = trials.iter().filter_map(|trial| trial.extra["cpu_s"].as_f64()).sum();
        self.facts.cpu_s_per_sample = Some(cpu_s / samples);
        self.facts.stage_cpu_s_per_sample = self.facts.stage_cpu_s.clone();
        let stages = self.facts.stage_cpu_s_per_sample.iter_mut().flat_map(BTreeMap::values_mut);
        stages.for_each(|time_s| *time_s /= samples);
        row.fill_s = median(&self.facts.fills_s);
        row.set_trials(trials);
        row.add(&self.facts)
    }
}

impl Epochs {
    /// Whether each epoch reads files that must be dropped from the page cache first.
    fn epochs_are_cold(&self, session: &Session) -> bool {
        self.training.is_cold && session.engine.placement().mode.decoding == Decoding::Lazy
    }

    async fn evict_if_epochs_read_files(&mut self, session: &Session) -> Result<()> {
        if self.epochs_are_cold(session) { self.evict(session).await } else { Ok(()) }
    }

    async fn evict(&mut self, session: &Session) -> Result<()> {
        let start = Instant::now();
        session.engine.evict_files(&session.flow).await?;
        self.waiting_since += start.elapsed();
        Ok(())
    }

    /// Returns the cache, unless the features went to disk.
    async fn fill(&mut self, session: &mut Session) -> Result<Option<Fill>> {
        session.flow = self.files.clone();
        if self.training.is_cold {
            self.evict(session).await?;
        }
        let Some(folder) = self.training.disk.as_ref().filter(|_| session.row.mode == EAGER_DISK)
        else {
            let start = Instant::now();
            let filling = session.engine.fill(&session.flow);
            let fill = session.progress.during("filling the cache", filling).await?;
            self.facts.fills_s.push(start.elapsed().as_secs_f64());
            self.facts.cache_bytes = Some(fill.bytes());
            return Ok(Some(fill));
        };
        // This fill is a whole job, synced to disk, and then opening what it wrote.
        _ = std::fs::remove_dir_all(folder);
        let Input::Rows(rows) = &self.files.source.input else { bail!("the input is unread") };
        let mut job = Job::over_rows(rows.clone(), folder.clone());
        job.features = Some(features_of(&self.files)?.clone());
        job.workers = session.engine.placement().workers.clone();
        let features = job.features.clone();
        let start = Instant::now();
        let summary = session.progress.during("writing the features", job.run(|_| ())).await?;
        let written = Manifest::open(folder)?;
        let stored = stored_features(written.stored_features(), features)?;
        session.flow.steps = stored.map(StepSpec::Decode).into_iter().collect();
        session.flow.source.input = Input::Rows(written);
        self.facts.fills_s.push(start.elapsed().as_secs_f64());
        self.facts.disk_bytes = Some(summary.bytes);
        Ok(None)
    }

    async fn inspect(&mut self, session: &mut Session, fill: Option<Fill>) -> Result<()> {
        let padding = features_of(&self.files)?.padding_value();
        session.progress.begin("first epoch");
        session.progress.expect(session.rows_in_pass()? as u64);
        let mut batches = Batches::from(session.engine.run(&session.flow).await?);
        while let Some(batch) = batches.try_next().await? {
            let waited = self.waiting_since.elapsed().unwrap_or_default();
            self.facts.first_batch_s.get_or_insert(waited.as_secs_f64());
            ensure!(is_padded_with(&batch, padding), "a batch has stray values in its padding");
            for row in batch.rows() {
                self.first.add(row.id(), row.features(), row.seconds(), row.error());
            }
            session.progress.advance(batch.rows().len());
        }
        let mut reports = Vec::new();
        if let Some(fill) = fill {
            reports.push(fill.report().await?);
        }
        reports.push(batches.report().await?);
        let plans = Vec::from_iter(reports.iter().map(|report| report.plan.as_str()));
        self.facts.plan = self.training.explains.then(|| plans.join("\n"));
        self.facts.stages = reports.into_iter().flat_map(|report| report.stages).collect();
        Ok(())
    }

    /// Consumes some epochs. Returns their time by the clock, and the CPU time of all processes.
    async fn stream(
        &mut self,
        session: &mut Session,
        range: Range<u64>,
    ) -> Result<(Duration, Duration)> {
        if let Order::Epochs { epochs, .. } = &mut session.flow.source.order {
            *epochs = range.clone();
        }
        let mut tally = Tally::default();
        let mut consumer_cpu = Duration::ZERO;
        let mut stream = None;
        let workers_before = worker_cpu_time(&session.engine).await?;
        let cpu_before = cpu_time(ClockId::ProcessCPUTime);
        let start = Instant::now();
        if let Some(bare_loop) = &self.bare_loop {
            tally = bare_loop.consume(range.clone());
        } else {
            let batches = stream.insert(Batches::from(session.engine.run(&session.flow).await?));
            while let Some(batch) = batches.try_next().await? {
                let before = cpu_time(ClockId::ThreadCPUTime);
                let span = trace::span("consume");
                tally = batch.rows().map(|row| Tally::of(row.features())).fold(tally, Tally::plus);
                drop(span);
                consumer_cpu += cpu_time(ClockId::ThreadCPUTime) - before;
                session.progress.advance(batch.rows().len());
            }
        }
        let wall = start.elapsed();
        let own_cpu = cpu_time(ClockId::ProcessCPUTime) - cpu_before;
        let cpu = own_cpu + worker_cpu_time(&session.engine).await?.saturating_sub(workers_before);
        self.first.confirm(tally, range.end - range.start)?;
        if let Some(batches) = stream {
            self.add_stage_times(&batches.report().await?, consumer_cpu, cpu);
        }
        Ok((wall, cpu))
    }

    fn add_stage_times(&mut self, report: &Report, consumer: Duration, all: Duration) {
        let times = report.times;
        let parts = [
            ("read", times.read),
            ("decode", times.decode),
            ("resample", times.resample),
            ("features", times.features),
            ("batch", times.batch),
            ("consume", consumer),
        ];
        // What is left is transfer, on a cluster, and scheduling.
        let rest = all.saturating_sub(parts.iter().map(|(_, time)| time).sum());
        for (name, time) in
            parts.into_iter().chain([("transfer", rest), ("read_wall", times.read_wall)])
        {
            *self.facts.stage_cpu_s.get_or_insert_default().entry(name).or_default() +=
                time.as_secs_f64();
        }
    }

    async fn read_processes(&mut self, session: &Session) -> Result<()> {
        let processes = session.engine.processes().await?;
        let on_workers = processes.workers.iter().map(|worker| worker.threads).sum();
        self.facts.worker_threads =
            Some(on_workers).filter(|&threads| threads > 0 && threads != processes.client.threads);
        let facts = processes.all().into_iter().map(|process| {
            json!({
                "name": process.name,
                "threads": process.threads,
                "peak_memory_bytes": process.peak_memory_bytes,
            })
        });
        self.facts.processes = facts.collect();
        Ok(())
    }
}

fn is_eager(session: &Session) -> bool {
    session.engine.placement().mode.decoding == Decoding::Eager || session.row.mode == EAGER_DISK
}

fn features_of(flow: &Flow) -> Result<&Features> {
    match flow.steps.first() {
        Some(StepSpec::Decode(features)) => Ok(features),
        _ => bail!("the flow decodes nothing"),
    }
}

async fn worker_cpu_time(engine: &Engine) -> Result<Duration> {
    Ok(engine.processes().await?.workers.iter().map(|worker| worker.cpu_time).sum())
}

fn cpu_time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

fn is_padded_with(batch: &Batch, padding: f32) -> bool {
    let [_, frames, dim] = batch.shape();
    let mut rows = batch.padded().chunks((frames * dim).max(1)).zip(batch.rows());
    rows.all(|(values, row)| values[row.features().len()..].iter().all(|&value| value == padding))
}
