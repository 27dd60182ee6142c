//! Measures one placement, in a process of its own.
//!
//! The first epoch gives the time to first batch, warms up, and is inspected. Timed trials follow.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use pipeline_operators::secrets::hide_urls;
use pipeline_operators::{
    Batch, Cluster, Job, Manifest, Pipeline, PipelineBuilder, Report, Workers, trace,
};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::bare_loop::BareLoop;
use super::consumer::{Inspection, Tally};
use super::options::{Mode, Options};
use crate::agreement::Fingerprint;
use crate::isolation;
use crate::progress::Progress;
use crate::record::{Facts, Process, StageSeconds, Status, Trial};
use crate::statistics::is_enough;

/// The hidden subcommand that must call [`serve_measurement`].
pub const MEASURE_SUBCOMMAND: &str = "measure-placement";

const MAX_FILLS: usize = 25;
const FILL_SECONDS: f64 = 0.5;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) options: Options,
    pub(super) mode: Mode,
    pub(super) threads: usize,
    pub(super) batch_size: usize,
    pub(super) label: String,
    /// The temporary folder of generated clips, if there is one.
    pub(super) generated: Option<PathBuf>,
    /// The temporary folder for `eager_disk`.
    pub(super) disk: Option<PathBuf>,
    /// Just before this process was started.
    pub(super) asked_at: SystemTime,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Measured {
    pub(super) status: Status,
    pub(super) message: Option<String>,
    pub(super) facts: Facts,
    pub(super) fingerprints: Vec<Fingerprint>,
}

impl Measured {
    pub(super) fn failed(status: Status, message: String) -> Self {
        Self { status, message: Some(message), ..Self::default() }
    }
}

/// Answers one request from [`run`](super::run), over standard input and output.
///
/// # Errors
/// If the request is unreadable.
pub fn serve_measurement() -> Result<()> {
    let request: Request = isolation::receive()?;
    trace::join(&request.label);
    // A parent that was killed outright could not remove its folders.
    let folders = [request.generated.clone(), request.disk.clone()].into_iter().flatten();
    isolation::exit_when_stdin_closes(|| {
        folders.for_each(|folder| _ = std::fs::remove_dir_all(folder))
    });

    let network_threads = if request.mode.is_cluster() { request.threads.div_ceil(2) } else { 1 };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(network_threads)
        .enable_all()
        .build()?;
    let mut facts = Facts::default();
    let (status, message, fingerprints) = match runtime.block_on(measure(&request, &mut facts)) {
        Ok(fingerprints) => (Status::Ok, None, fingerprints),
        Err(error) => {
            facts.trials.clear();
            (Status::of_failure(&error), Some(format!("{error:#}")), Vec::new())
        }
    };
    runtime.shutdown_background();
    isolation::reply(&Measured { status, message, facts, fingerprints })
}

async fn measure(request: &Request, facts: &mut Facts) -> Result<Vec<Fingerprint>> {
    let options = &request.options;
    let mut session = Session::open(request).await?;
    if request.mode.is_eager() {
        session.fill(options.max_cache, facts).await?;
    }
    let first = session.inspect(facts).await?;
    facts.processes = session.processes().await?;
    ensure!(first.errors < first.tally.rows, "none of the rows could be decoded");

    let mut walls = Vec::new();
    while !options.trials.map_or_else(|| is_enough(&walls), |trials| walls.len() >= trials) {
        session.progress.begin(format!("trial {}", walls.len() + 1), facts.rows * options.epochs);
        let start = 1 + walls.len() as u64 * options.epochs;
        let trial = session.trial(start..start + options.epochs, &first, facts).await?;
        session.progress.end();
        walls.push(trial.wall_s);
        facts.trials.push(trial);
    }
    facts.processes = session.processes().await?;

    // The first fill also paid for a cold process and page cache, which lazy's trials do not.
    let wants_more = |fills: &[f64]| {
        fills.len() < 3 || fills.len() < MAX_FILLS && fills.iter().sum::<f64>() < FILL_SECONDS
    };
    while request.mode.is_eager() && wants_more(&facts.fills_s) {
        session.fill(Some(u64::MAX), facts).await?;
    }
    Ok(first.fingerprints)
}

struct Session<'a> {
    request: &'a Request,
    manifest: Manifest,
    builder: PipelineBuilder,
    /// With a bare loop, it only evicts files and reads the process's status.
    pipeline: Pipeline,
    bare_loop: Option<BareLoop>,
    progress: Progress,
    rows: u64,
    /// Time spent on the benchmark's own chores, which no user would wait for.
    chores: Duration,
}

impl<'a> Session<'a> {
    async fn open(request: &'a Request) -> Result<Self> {
        let Request { options, mode, threads, .. } = request;
        let (manifest, seed) = (options.manifest()?, options.shuffle.then_some(options.seed));
        let bare_loop = (*mode == Mode::BareLoop)
            .then(|| BareLoop::new(&manifest, options.features.clone(), seed, *threads));
        let rows = manifest.len() as u64;
        let mut builder = builder(request, manifest.clone());
        if mode.is_cluster() {
            builder = builder.cluster(cluster(request).await?);
        }
        let (pipeline, progress) =
            (builder.clone().build().await?, Progress::new(request.label.clone()));
        Ok(Self {
            request,
            manifest,
            builder,
            pipeline,
            bare_loop: bare_loop.transpose()?,
            progress,
            rows,
            chores: Duration::ZERO,
        })
    }

    /// Whether each epoch reads files that must be dropped from the page cache first.
    fn epochs_are_cold(&self) -> bool {
        let mode = self.request.mode;
        self.request.options.cold && (!mode.is_eager() || mode == Mode::EagerDisk)
    }

    async fn evict(&mut self) -> Result<()> {
        let start = Instant::now();
        self.pipeline.evict_files().await?;
        self.chores += start.elapsed();
        Ok(())
    }

    /// Replaces the pipeline by a freshly filled eager one.
    async fn fill(&mut self, limit: Option<u64>, facts: &mut Facts) -> Result<()> {
        if !facts.fills_s.is_empty() {
            self.pipeline = self.builder.clone().build().await?;
        }
        if self.request.options.cold {
            self.evict().await?;
        }
        if let Some(folder) =
            self.request.disk.as_ref().filter(|_| self.request.mode == Mode::EagerDisk)
        {
            return self.fill_disk(folder.join("features"), facts).await;
        }
        let mut builder = self.builder.clone().eager();
        if let Some(limit) = limit {
            builder = builder.cache_limit(limit);
        }
        let start = Instant::now();
        let eager = self.progress.during("filling the cache", builder.build()).await?;
        facts.fills_s.push(start.elapsed().as_secs_f64());
        facts.cache_bytes = eager.cache_bytes();
        self.pipeline = eager;
        Ok(())
    }

    /// The fill is a whole job, synced to disk, and then opening what it wrote.
    async fn fill_disk(&mut self, folder: PathBuf, facts: &mut Facts) -> Result<()> {
        _ = std::fs::remove_dir_all(&folder);
        let mut job = Job::over_rows(self.manifest.clone(), folder.clone());
        job.features = Some(self.request.options.features.clone());
        job.workers = Workers::Threads(Some(self.request.threads));
        let start = Instant::now();
        let summary = self.progress.during("writing the features", job.run(|_| ())).await?;
        self.pipeline = builder(self.request, Manifest::open(folder)?).build().await?;
        facts.fills_s.push(start.elapsed().as_secs_f64());
        facts.disk_bytes = Some(summary.bytes);
        Ok(())
    }

    async fn inspect(&mut self, facts: &mut Facts) -> Result<Inspection> {
        if self.epochs_are_cold() {
            self.evict().await?;
        }
        let (features, mut seen) = (&self.request.options.features, Inspection::default());
        if let Some(bare_loop) = &self.bare_loop {
            bare_loop.inspect(&mut seen);
        } else {
            self.progress.begin("first epoch".into(), self.rows);
            let mut batches = self.pipeline.epochs(0..1).await?;
            while let Some(batch) = batches.try_next().await? {
                let waited = self.request.asked_at.elapsed()?.saturating_sub(self.chores);
                facts.first_batch_s.get_or_insert(waited.as_secs_f64());
                ensure!(
                    is_padded_with(&batch, features.padding_value()),
                    "a batch has stray values in its padding"
                );
                batch
                    .rows()
                    .for_each(|row| seen.add(row.id(), row.features(), row.seconds(), row.error()));
                self.progress.advance(batch.rows().len() as u64);
            }
            let reports: Vec<Report> = self
                .pipeline
                .fill_report()
                .await?
                .into_iter()
                .chain([batches.report().await?])
                .collect();
            facts.plan = self.request.options.explain.then(|| {
                reports.iter().map(|report| report.plan.as_str()).collect::<Vec<_>>().join("\n")
            });
            facts.stages = reports.into_iter().flat_map(|report| report.stages).collect();
        }
        let Tally { rows, values, sum } = seen.tally;
        (facts.rows, facts.errors, facts.audio_s) = (rows, seen.errors, seen.audio_s);
        facts.frames = values / features.dim() as u64;
        facts.feature_mean = (values > 0).then(|| sum / values as f64);
        facts.failures = seen.failures.iter().map(|failure| hide_urls(failure)).collect();
        Ok(seen)
    }

    /// One stream of all the epochs, or one for each if the files are evicted between them.
    async fn trial(
        &mut self,
        epochs: Range<u64>,
        first: &Inspection,
        facts: &mut Facts,
    ) -> Result<Trial> {
        let step = if self.epochs_are_cold() { 1 } else { epochs.end - epochs.start };
        let mut trial = Trial::default();
        for start in epochs.step_by(step as usize) {
            if self.epochs_are_cold() {
                self.evict().await?;
            }
            let workers_before = self.worker_cpu_time().await?;
            let (cpu_before, clock) = (cpu_time(ClockId::ProcessCPUTime), Instant::now());
            let (mut tally, mut consumer_time, mut stream) =
                (Tally::default(), Duration::ZERO, None);
            if let Some(bare_loop) = &self.bare_loop {
                tally = bare_loop.consume(start..start + step);
            } else {
                let batches = stream.insert(self.pipeline.epochs(start..start + step).await?);
                while let Some(batch) = batches.try_next().await? {
                    let (before, span) = (cpu_time(ClockId::ThreadCPUTime), trace::span("consume"));
                    tally =
                        batch.rows().map(|row| Tally::of(row.features())).fold(tally, Tally::plus);
                    drop(span);
                    consumer_time += cpu_time(ClockId::ThreadCPUTime) - before;
                    self.progress.advance(batch.rows().len() as u64);
                }
            }
            trial.wall_s += clock.elapsed().as_secs_f64();
            let own_cpu = cpu_time(ClockId::ProcessCPUTime) - cpu_before;
            let cpu = own_cpu + self.worker_cpu_time().await?.saturating_sub(workers_before);
            trial.cpu_s += cpu.as_secs_f64();
            first.confirm(tally, step)?;
            if let Some(batches) = stream {
                add_stage_times(
                    facts.stage_cpu_s.get_or_insert_default(),
                    &batches.report().await?,
                    consumer_time,
                    cpu,
                );
            }
        }
        Ok(trial)
    }

    async fn processes(&self) -> Result<Vec<Process>> {
        let statuses = self.pipeline.processes().await?.into_iter();
        Ok(statuses
            .map(|status| Process {
                name: status.name,
                threads: status.threads,
                peak_memory_bytes: status.peak_memory_bytes,
            })
            .collect())
    }

    async fn worker_cpu_time(&self) -> Result<Duration> {
        Ok(self.pipeline.processes().await?.iter().skip(1).map(|worker| worker.cpu_time).sum())
    }
}

fn builder(request: &Request, manifest: Manifest) -> PipelineBuilder {
    let Request { options, batch_size, threads, .. } = request;
    let builder = Pipeline::builder(manifest)
        .features(options.features.clone())
        .batch_size(*batch_size)
        .threads(*threads);
    if options.shuffle { builder.shuffle(options.seed) } else { builder }
}

async fn cluster(request: &Request) -> Result<Cluster> {
    let options = &request.options;
    if options.cluster.is_empty() {
        let threads_each = request.threads.div_ceil(options.workers);
        return Ok(Cluster::spawn(
            &pipeline_operators::launch::program()?,
            options.workers,
            threads_each,
        )
        .await?);
    }
    let cluster = options.connect().await?;
    cluster.reset_peak_memory().await?;
    Ok(cluster)
}

fn cpu_time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

fn is_padded_with(batch: &Batch, padding: f32) -> bool {
    let [_, frames, dim] = batch.shape();
    let mut rows = batch.padded().chunks((frames * dim).max(1)).zip(batch.rows());
    rows.all(|(values, row)| values[row.features().len()..].iter().all(|&value| value == padding))
}

fn add_stage_times(total: &mut StageSeconds, report: &Report, consumer: Duration, all: Duration) {
    let times = report.times;
    let mut rest = all;
    for (sum, time) in [
        (&mut total.read, times.read),
        (&mut total.decode, times.decode),
        (&mut total.resample, times.resample),
        (&mut total.features, times.features),
        (&mut total.batch, times.batch),
        (&mut total.consume, consumer),
    ] {
        *sum += time.as_secs_f64();
        rest = rest.saturating_sub(time);
    }
    total.transfer += rest.as_secs_f64();
    total.read_wall += times.read_wall.as_secs_f64();
}
