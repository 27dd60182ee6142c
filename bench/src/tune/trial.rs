//! One trial: the job itself, on the sample, in a process of its own.
//!
//! So its set-up starts from nothing, its peak memory is its own, and it can be stopped at any time.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use pipeline_datasets::output::Scratch;
use pipeline_flow::Layout;
use pipeline_operators::{Device, Features, Job, Processes, SampleRun};
use pipeline_record::statistics::quantile;
use pipeline_record::{Status, Trial as Timing};
use pipeline_runtime::models::ModelUsage;
use pipeline_runtime::models::host::gpus;
use serde::{Deserialize, Serialize};

use super::decoding::{self, Decoding};
use super::overrides::{Overrides, local_processes};
use super::pacing::{Effort, Pacing};
use super::sample::{Sample, Survey};
use super::space::{ModelShape, Shape};
use crate::runner::{Case, Failure, Measure, Method, Session, isolation};
use crate::step_load::{self, Room, StepLoad};

const QUOTED_FAILURES: usize = 3;
/// A model that works for this share of the time is what the other steps wait for.
const BUSY_MODEL: f64 = 0.85;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) overrides: Overrides,
    pub(super) effort: Effort,
    pub(super) scratch: String,
    /// In a temporary folder of its own.
    pub(super) sample_file: PathBuf,
    pub(super) rows: Rows,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Rows {
    /// The first trial draws them, and times their decoding in batches of `step_rows`.
    ToDraw {
        drawing_s: f64,
        minds_output: bool,
        decoding_s: f64,
        step_rows: usize,
    },
    Drawn(Survey),
}

/// A job whose output folder is minded, and holds the finished job, is `skipped`.
pub(super) type Reply = Result<(Trial, Option<Findings>), Failure>;

/// What only the first trial finds out.
#[derive(Serialize, Deserialize)]
pub(super) struct Findings {
    pub(super) survey: Survey,
    pub(super) shape: Shape,
    pub(super) device: Option<Device>,
    /// Or why there is none.
    pub(super) decoding: Result<Decoding, String>,
}

/// Its last pass, and what came before that.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Trial {
    /// All that a job does only once: starting, loading, opening the input, warming up and ending.
    pub(super) setup_s: f64,
    pub(super) wall_s: f64,
    pub(super) rows: u64,
    pub(super) errors: u64,
    /// The part of the whole job that its rows are.
    pub(super) job_share: f64,
    pub(super) has_full_batches: bool,
    /// What the whole job would write, by this trial.
    pub(super) job_bytes: f64,
    /// Of the client and the workers, without the models.
    pub(super) engine_cpu_s: f64,
    /// Of the busiest model.
    pub(super) model_busy_s: Option<f64>,
    pub(super) peak_memory_bytes: Option<u64>,
    pub(super) peak_gpu_memory_bytes: Option<u64>,
    pub(super) p99_s: Option<f64>,
    pub(super) failures: Vec<String>,
    pub(super) steps: Vec<StepLoad>,
    /// The step that the others waited for, if one plainly was.
    pub(super) limiting_step: Option<String>,
}

/// Answers one request about `job`, over standard input and output.
pub fn serve_trial(job: Job) -> Result<()> {
    let request: Request = isolation::receive()?;
    // A parent that was killed outright could not remove its folders.
    let scratch = request.scratch.clone();
    let sample_file = request.sample_file.clone();
    isolation::exit_when_stdin_closes(move || {
        _ = Scratch::clear(&scratch);
        _ = std::fs::remove_file(&sample_file);
        _ = sample_file.parent().map(std::fs::remove_dir);
    });
    isolation::reply(1, async {
        answer(job, request).await.unwrap_or_else(|error| Err(error.into()))
    })
}

async fn answer(mut job: Job, request: Request) -> Result<Reply> {
    let start = Instant::now();
    request.overrides.apply(&mut job)?;
    // Then a batch that is too large is a finding, and not a smaller batch under its name.
    job.models.iter_mut().for_each(|spec| spec.halves_batch = false);
    let case = Case::new("trial", job.flow(), job.placement())?;
    let mut passes =
        Passes { job, request, start, ready: None, done: Vec::new(), trial: Trial::default() };
    let row = passes.measure(case, "trial", |_, _| ()).await.row;
    if let Some(message) = row.message {
        return Ok(Err(Failure::new(row.status, message)));
    }
    let Passes { job, request, start, ready, mut trial, .. } = passes;
    let Ready { sample, shape, device, features, .. } = ready.context("no sample was drawn")?;
    trial.setup_s += start.elapsed().as_secs_f64();
    trial.peak_memory_bytes = row.memory.peak_memory_bytes;
    trial.peak_gpu_memory_bytes = row.memory.peak_gpu_memory_bytes;
    let Rows::ToDraw { step_rows, decoding_s, .. } = request.rows else {
        return Ok(Ok((trial, None)));
    };
    let threads = local_processes(&job.workers).map(|(threads, _)| threads);
    let decoding = match features {
        None => Err("the rows are prompts".into()),
        Some(_) if sample.survey.total_length() == 0.0 => Err("no file can be read here".into()),
        Some(features) => decoding::measure(&sample, features, threads, step_rows, decoding_s)
            .await
            .map_err(|error| format!("{error:#}")),
    };
    Ok(Ok((trial, Some(Findings { survey: sample.survey, shape, device, decoding }))))
}

/// Runs the job on more and more rows until a pass will do. Only that last pass counts.
struct Passes {
    job: Job,
    request: Request,
    /// When the job began to start, and once its passes are over, when it began to end.
    start: Instant,
    ready: Option<Ready>,
    /// Each pass, with its rows and the part of the whole job that they are.
    done: Vec<(SampleRun, usize, f64)>,
    /// The last pass's.
    trial: Trial,
}

/// What is known once the models have loaded.
struct Ready {
    sample: Sample,
    shape: Shape,
    pacing: Pacing,
    device: Option<Device>,
    /// What the job decodes. Only the trial that draws the sample knows.
    features: Option<Features>,
    starting_s: f64,
}

impl Passes {
    fn next_rows(&self) -> Option<usize> {
        let sizes = self.done.iter().map(|(run, rows, _)| (*rows, run.working.as_secs_f64()));
        self.ready.as_ref()?.pacing.next_rows(&Vec::from_iter(sizes))
    }
}

impl Method for Passes {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        let starting_s = self.start.elapsed().as_secs_f64();
        let Request { effort, sample_file, rows, .. } = &self.request;
        let mut features = None;
        let sample = match *rows {
            Rows::Drawn(ref survey) => Sample::open(survey.clone(), sample_file)?,
            Rows::ToDraw { drawing_s, minds_output, .. } => {
                let time = Duration::from_secs_f64(drawing_s);
                let options = minds_output.then(|| self.job.write_options());
                let Some(drawn) = session.engine.sample_input(&session.flow, time, options).await?
                else {
                    session.row.fail(Status::Skipped, "the job is finished");
                    return Ok(());
                };
                features = drawn.features.clone();
                Sample::save(drawn, sample_file)?
            }
        };
        let shape = shape_of(session, &Reading::take(session).await?, rows);
        let own = Overrides::default();
        let pacing = Pacing {
            effort: Effort { waves: effort.waves.max(shape.least_waves()), ..*effort },
            batches: shape.batches(&own),
            wave: shape.wave(&own),
            job_rows: sample.survey.census.kept_rows as usize,
        };
        let device = session.steps.models().next().map(|(spec, _)| spec.device);
        self.ready = Some(Ready { sample, shape, pacing, device, features, starting_s });
        Ok(())
    }

    fn wants_trial(&self, _trials: &[Timing]) -> bool {
        self.next_rows().is_some()
    }

    async fn trial(&mut self, session: &mut Session) -> Result<Timing> {
        let (Some(Ready { sample, pacing, .. }), Some(rows)) = (&self.ready, self.next_rows())
        else {
            bail!("no pass is due");
        };
        // The warm-up has other rows, so that the timed ones are no warmer than the job's.
        let skipped = if self.done.is_empty() { sample.len() / 2 } else { 0 };
        let first = (pacing.effort.first_row + skipped) % sample.len();
        let stretch = sample.stretch(first, rows)?;
        let scratch = self.request.scratch.clone();
        let before = Reading::take(session).await?;
        let start = Instant::now();
        let shard_rows = sample.survey.shard_rows;
        let run = session.engine.write_sample(&session.flow, stretch, shard_rows, &scratch).await?;
        let setup_s = (start.elapsed() - run.working).as_secs_f64();
        let after = Reading::take(session).await?;
        tokio::task::spawn_blocking(move || Scratch::clear(&scratch)).await??;

        let stages = after.stages_since(&before);
        let in_models_s = stages.iter().map(|(_, p99_s)| *p99_s).reduce(|sum, next| sum + next);
        let room = Room {
            wall_s: run.working.as_secs_f64(),
            threads: session.engine.decode_threads(&session.steps).await?,
            replicas: &after.models,
        };
        let summary = &run.summary;
        let other_s = summary.decode_s.unwrap_or(0.0) + summary.write_s.unwrap_or(0.0);
        let steps = step_load::loads(&session.flow, &summary.steps, other_s, &room);
        // Where rows are split, it is their parts that fail, and the rate is of input rows.
        let outcomes = (summary.rows + summary.filtered).max(rows as u64);
        self.trial = Trial {
            limiting_step: limiting_step(&steps, &stages, other_s, &room),
            steps,
            setup_s,
            wall_s: run.working.as_secs_f64(),
            rows: rows as u64,
            errors: summary.errors * rows as u64 / outcomes,
            job_share: sample.survey.share(first, rows),
            has_full_batches: rows >= pacing.wave.min(pacing.job_rows),
            engine_cpu_s: after.cpu_s() - before.cpu_s(),
            model_busy_s: stages.iter().map(|(busy_s, _)| *busy_s).reduce(f64::max),
            p99_s: in_models_s.or_else(|| quantile(&run.latencies_s, 0.99)),
            failures: summary.failures.iter().take(QUOTED_FAILURES).cloned().collect(),
            ..Trial::default()
        };
        self.done.push((run, rows, self.trial.job_share));
        Ok(Timing::timed(self.trial.wall_s))
    }

    async fn summarize(&mut self, _session: &mut Session) -> Result<()> {
        let Ready { sample, starting_s, .. } =
            self.ready.as_ref().context("no sample was drawn")?;
        let trial = &mut self.trial;
        if trial.errors == trial.rows {
            bail!(
                "every sampled row failed: {}",
                trial.failures.first().map_or("", String::as_str)
            );
        }
        let (warm_up, _, its_share) = &self.done[0];
        let when_warm_s = its_share * trial.wall_s / trial.job_share;
        let warming_s = (warm_up.working.as_secs_f64() - when_warm_s).max(0.0);
        trial.setup_s += starting_s + sample.survey.opening_s + warming_s;
        trial.job_bytes = job_bytes(&self.done, &sample.survey);
        self.start = Instant::now();
        Ok(())
    }

    fn shows_progress(&self) -> bool {
        false
    }

    /// Every trial would repeat them, and so would the job itself.
    fn shows_warnings(&self) -> bool {
        false
    }
}

/// `models` is from [`Reading::stages_since`], and `other_s` is the time of decoding and writing.
fn limiting_step(
    loads: &[StepLoad],
    models: &[(f64, f64)],
    other_s: f64,
    room: &Room<'_>,
) -> Option<String> {
    let no_step = ("", other_s / (room.threads as f64 * room.wall_s));
    if let Some(name) = step_load::thread_limit(loads, &[no_step]) {
        return (!name.is_empty()).then(|| name.into());
    }
    let busiest = loads.iter().filter(|load| load.model.is_some());
    let busiest = busiest.max_by(|a, b| a.busy.total_cmp(&b.busy))?;
    // A process that always has a row may still have idle streams, which only it can tell.
    let has_busy_streams = models.iter().any(|(busy_s, _)| *busy_s > BUSY_MODEL * room.wall_s);
    (busiest.busy > BUSY_MODEL && has_busy_streams).then(|| busiest.step.name.clone())
}

struct Reading {
    processes: Processes,
    models: Vec<ModelUsage>,
}

impl Reading {
    async fn take(Session { engine, steps, .. }: &Session) -> Result<Self> {
        Ok(Self {
            processes: engine.processes().await?,
            models: engine.model_usage(steps, false).await?,
        })
    }

    fn cpu_s(&self) -> f64 {
        let Processes { client, workers, .. } = &self.processes;
        workers.iter().chain([client]).map(|process| process.cpu_time.as_secs_f64()).sum()
    }

    /// For each model, its replicas' mean busy time and their rows' p99 since `earlier`.
    fn stages_since(&self, earlier: &Self) -> Vec<(f64, f64)> {
        let of_stage = |stage: usize| {
            let mut replicas = 0.0;
            let mut busy_s = 0.0;
            let mut latencies = Vec::new();
            for now in self.models.iter().filter(|model| model.stage == stage) {
                let then = earlier.models.iter().find(|then| then.name == now.name);
                let rows = now.rows.saturating_sub(then.map_or(0, |then| then.rows));
                latencies.extend(
                    now.latencies_s.iter().rev().take(rows).map(|&latency| f64::from(latency)),
                );
                busy_s += now.busy_s - then.map_or(0.0, |then| then.busy_s);
                replicas += 1.0;
            }
            Some((busy_s / replicas, quantile(&latencies, 0.99)?))
        };
        let stages = self.models.iter().map(|model| model.stage + 1).max().unwrap_or(0);
        (0..stages).filter_map(of_stage).collect()
    }
}

fn shape_of(session: &Session, reading: &Reading, rows: &Rows) -> Shape {
    let placement = session.engine.placement();
    let is_cluster = local_processes(&placement.workers).is_none();
    let Processes { client, workers, .. } = &reading.processes;
    let threads = workers.iter().map(|worker| worker.threads).reduce(|sum, next| sum + next);
    let models = Vec::from_iter(session.steps.models());
    let widest =
        models.iter().enumerate().max_by_key(|(_, (_, info))| info.batch_size * info.streams);
    let model = widest.map(|(stage, (spec, info))| {
        let processes = reading.models.iter().filter(|model| model.stage == stage).count();
        let hosts = if placement.mode.layout == Layout::Cluster { workers.len().max(1) } else { 1 };
        let replicas = (processes / hosts).max(1);
        // Asking the driver takes a moment, and only the first trial's shape makes the space.
        let counts_gpus = matches!(rows, Rows::ToDraw { .. }) && !is_cluster;
        let gpus = match spec.device {
            Device::Cuda(None) if spec.replicas.is_none() => replicas,
            Device::Cuda(None) if counts_gpus => gpus().len().max(1),
            Device::Cuda(_) => 1,
            _ => 0,
        };
        ModelShape {
            replicas,
            hosts,
            gpus,
            streams: info.streams,
            features_on_gpu: spec.features_on_device,
            can_make_features: models.iter().any(|(_, info)| info.can_make_features),
            is_python: models.iter().any(|(spec, _)| spec.is_python()),
            is_chain: models.len() > 1,
            has_no_batch: models.iter().all(|(spec, _)| spec.is_row_function()),
        }
    });
    Shape {
        threads: threads.unwrap_or(client.threads),
        workers: workers.len(),
        is_cluster,
        batch_size: widest.map_or(placement.batch_size, |(_, (_, info))| info.batch_size),
        model,
    }
}

/// A shard has a footer however few its rows, and two passes of unlike size tell that from the rest.
fn job_bytes(passes: &[(SampleRun, usize, f64)], survey: &Survey) -> f64 {
    let facts = |(pass, _, share): &(SampleRun, usize, f64)| {
        (pass.summary.bytes as f64, pass.summary.shards as f64, *share)
    };
    let (few_bytes, few_shards, few_share) = facts(&passes[0]);
    let (bytes, shards, share) = facts(&passes[passes.len() - 1]);
    let per_shard =
        (few_bytes * share - bytes * few_share) / (few_shards * share - shards * few_share);
    let is_told = share / shards > 2.0 * few_share / few_shards;
    let per_shard = if is_told { per_shard.clamp(0.0, bytes / shards) } else { 0.0 };
    let job_shards = (survey.census.input_rows / survey.shard_rows as f64).ceil();
    (bytes - per_shard * shards) / share + per_shard * job_shards
}
