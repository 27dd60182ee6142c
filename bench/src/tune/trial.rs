//! One trial: the job itself, on the sample, in a process of its own.
//!
//! So its set-up starts from nothing, its peak memory is its own, and it can be stopped at any time.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use pipeline_datasets::output::Scratch;
use pipeline_operators::inference::{ModelUsage, gpus};
use pipeline_operators::rehearsal::{Pass, Rehearsal};
use pipeline_operators::{Device, Job, ProcessStatus};
use serde::{Deserialize, Serialize};

use super::decoding::{self, Decoding};
use super::pacing::{Effort, Pacing};
use super::placement::{Placement, local_processes};
use super::sample::{Sample, Survey};
use super::space::{ModelShape, Shape};
use crate::inference::record::Memory;
use crate::isolation;
use crate::record::Status;
use crate::statistics::quantile;

const QUOTED_FAILURES: usize = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) placement: Placement,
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

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Measured(Box<Trial>, Option<Box<Findings>>),
    Failed(Status, String),
    /// The output folder holds the finished job.
    NothingToDo,
}

/// What only the first trial finds out.
#[derive(Serialize, Deserialize)]
pub(super) struct Findings {
    pub(super) survey: Survey,
    pub(super) shape: Shape,
    pub(super) device: Option<Device>,
    /// Or why there is none.
    pub(super) decoding: std::result::Result<Decoding, String>,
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
}

/// Answers one request about `job`, over standard input and output.
pub fn serve_trial(job: Job) -> Result<()> {
    let request: Request = isolation::receive()?;
    // A parent that was killed outright could not remove its folders.
    let (scratch, sample_file) = (request.scratch.clone(), request.sample_file.clone());
    isolation::exit_when_stdin_closes(move || {
        _ = Scratch::clear(&scratch);
        _ = std::fs::remove_file(&sample_file);
        _ = sample_file.parent().map(std::fs::remove_dir);
    });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let reply = runtime
        .block_on(answer(job, request))
        .unwrap_or_else(|error| Reply::Failed(Status::of_failure(&error), format!("{error:#}")));
    // The cluster library panics in tasks that see their siblings cancelled by the shutdown.
    std::panic::set_hook(Box::new(|_| ()));
    runtime.shutdown_background();
    isolation::reply(&reply)
}

struct Reading {
    processes: Vec<ProcessStatus>,
    models: Vec<ModelUsage>,
}

impl Reading {
    async fn take(rehearsal: &Rehearsal) -> Result<Self> {
        Ok(Self { processes: rehearsal.processes().await?, models: rehearsal.usage().await? })
    }

    fn cpu_s(&self) -> f64 {
        self.processes.iter().map(|it| it.cpu_time.as_secs_f64()).sum()
    }

    /// For each model, its replicas' mean busy time and their rows' p99 since `earlier`.
    fn stages_since(&self, earlier: &Self) -> Vec<(f64, f64)> {
        let of_stage = |stage: usize| {
            let (mut replicas, mut busy_s, mut latencies) = (0.0, 0.0, Vec::new());
            for now in self.models.iter().filter(|it| it.stage == stage) {
                let then = earlier.models.iter().find(|it| it.name == now.name);
                let rows = now.rows.saturating_sub(then.map_or(0, |it| it.rows));
                latencies.extend(now.latencies_s.iter().rev().take(rows).map(|&it| f64::from(it)));
                busy_s += now.busy_s - then.map_or(0.0, |it| it.busy_s);
                replicas += 1.0;
            }
            Some((busy_s / replicas, quantile(&latencies, 0.99)?))
        };
        let stages = self.models.iter().map(|it| it.stage + 1).max().unwrap_or(0);
        (0..stages).filter_map(of_stage).collect()
    }
}

fn shape_of(job: &Job, rehearsal: &Rehearsal, reading: &Reading, counts_gpus: bool) -> Shape {
    let (is_cluster, workers) = (local_processes(job).is_none(), reading.processes.len() - 1);
    let threads = reading.processes.iter().map(|it| it.threads).sum();
    let (infos, specs) = (rehearsal.infos(), rehearsal.specs());
    let widest = infos.iter().enumerate().max_by_key(|(_, it)| it.batch_size * it.streams);
    let model = widest.map(|(stage, info)| {
        let processes = reading.models.iter().filter(|it| it.stage == stage).count();
        let replicas = (processes / workers.max(1)).max(1);
        let gpus = match specs[stage].device {
            Device::Cuda(None) if specs[stage].replicas.is_none() => replicas,
            Device::Cuda(None) if counts_gpus && !is_cluster => gpus().len().max(1),
            Device::Cuda(_) => 1,
            _ => 0,
        };
        ModelShape {
            replicas,
            gpus,
            streams: info.streams,
            features_on_gpu: specs[stage].features_on_device,
            can_make_features: infos.iter().any(|it| it.can_make_features),
            is_python: specs.iter().any(|it| it.is_python()),
            is_chain: infos.len() > 1,
        }
    });
    let batch_size = widest.map_or(job.batch_size, |(_, info)| info.batch_size);
    Shape { threads, workers, is_cluster, batch_size, model }
}

/// A shard has a footer however few its rows, and two passes of unlike size tell that from the rest.
fn job_bytes(passes: &[(Pass, f64)], survey: &Survey) -> f64 {
    let facts = |(pass, share): &(Pass, f64)| {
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

/// Runs passes until one will do. Its `setup_s` is only what the passes showed of that.
async fn measure(
    rehearsal: &Rehearsal,
    sample: &Sample,
    pacing: Pacing,
    scratch: &str,
) -> Result<Trial> {
    let (mut passes, mut sizes) = (Vec::<(Pass, f64)>::new(), Vec::new());
    let (mut trial, survey) = (Trial::default(), &sample.survey);
    while let Some(rows) = pacing.next_rows(&sizes) {
        // The warm-up has other rows, so that the timed ones are no warmer than the job's.
        let skipped = if passes.is_empty() { sample.len() / 2 } else { 0 };
        let first = (pacing.effort.first_row + skipped) % sample.len();
        let (stretch, before) = (sample.stretch(first, rows)?, Reading::take(rehearsal).await?);
        let start = Instant::now();
        let pass = rehearsal.pass(stretch, survey.shard_rows, scratch).await?;
        let (setup_s, after) =
            ((start.elapsed() - pass.working).as_secs_f64(), Reading::take(rehearsal).await?);
        let folder = scratch.to_string();
        tokio::task::spawn_blocking(move || Scratch::clear(&folder)).await??;

        let (stages, summary) = (after.stages_since(&before), &pass.summary);
        let memory =
            Memory::of(after.processes.iter().map(|it| it.peak_memory_bytes), &after.models);
        let in_models = stages.iter().map(|it| it.1).reduce(|a, b| a + b);
        trial = Trial {
            setup_s,
            wall_s: pass.working.as_secs_f64(),
            rows: rows as u64,
            errors: summary.errors,
            job_share: survey.share(first, rows),
            has_full_batches: rows >= pacing.wave.min(pacing.job_rows),
            job_bytes: 0.0,
            engine_cpu_s: after.cpu_s() - before.cpu_s(),
            model_busy_s: stages.iter().map(|it| it.0).reduce(f64::max),
            peak_memory_bytes: memory.peak_memory_bytes,
            peak_gpu_memory_bytes: memory.peak_gpu_memory_bytes,
            p99_s: in_models.or_else(|| quantile(&pass.latencies_s, 0.99)),
            failures: summary.failures.iter().take(QUOTED_FAILURES).cloned().collect(),
        };
        sizes.push((rows, trial.wall_s));
        passes.push((pass, trial.job_share));
    }
    if trial.errors == trial.rows {
        bail!("every sampled row failed: {}", trial.failures.first().map_or("", String::as_str));
    }
    let (warm_up, its_share) = &passes[0];
    let when_warm_s = its_share * trial.wall_s / trial.job_share;
    trial.setup_s += (warm_up.working.as_secs_f64() - when_warm_s).max(0.0);
    Ok(Trial { job_bytes: job_bytes(&passes, survey), ..trial })
}

async fn answer(mut job: Job, request: Request) -> Result<Reply> {
    let (start, Request { placement, effort, scratch, sample_file, rows }) =
        (Instant::now(), request);
    placement.apply(&mut job)?;
    // Then a batch that is too large is a finding, and not a smaller batch under its name.
    job.models.iter_mut().for_each(|spec| spec.halves_batch = false);
    let rehearsal = Rehearsal::start(job.clone()).await?;
    let starting_s = start.elapsed().as_secs_f64();
    let (sample, to_decode) = match rows {
        Rows::Drawn(survey) => (Sample::open(survey, &sample_file)?, None),
        Rows::ToDraw { drawing_s, minds_output, decoding_s, step_rows } => {
            let drawn = rehearsal.draw(Duration::from_secs_f64(drawing_s), minds_output).await?;
            let Some(drawn) = drawn else { return Ok(Reply::NothingToDo) };
            let features = drawn.features.clone();
            (Sample::save(drawn, &sample_file)?, Some((features, step_rows, decoding_s)))
        }
    };
    let reading = Reading::take(&rehearsal).await?;
    let (shape, own) =
        (shape_of(&job, &rehearsal, &reading, to_decode.is_some()), Placement::default());
    let job_rows = sample.survey.census.kept_rows as usize;
    let effort = Effort { waves: effort.waves.max(shape.least_waves()), ..effort };
    let pacing = Pacing { effort, batches: shape.batches(&own), wave: shape.wave(&own), job_rows };
    let mut trial = measure(&rehearsal, &sample, pacing, &scratch).await?;
    let (device, ending) = (rehearsal.specs().first().map(|it| it.device), Instant::now());
    drop(rehearsal);
    trial.setup_s += starting_s + sample.survey.opening_s + ending.elapsed().as_secs_f64();

    let Some((features, step_rows, decoding_s)) = to_decode else {
        return Ok(Reply::Measured(trial.into(), None));
    };
    let threads = local_processes(&job).map(|(threads, _)| threads);
    let decoding = match features {
        None => Err("the rows are prompts".into()),
        Some(_) if sample.survey.total_length() == 0.0 => Err("no file can be read here".into()),
        Some(features) => decoding::measure(&sample, features, threads, step_rows, decoding_s)
            .await
            .map_err(|error| format!("{error:#}")),
    };
    let findings = Findings { survey: sample.survey, shape, device, decoding };
    Ok(Reply::Measured(trial.into(), Some(findings.into())))
}
