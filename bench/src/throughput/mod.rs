//! `pipeline bench throughput`: offline requests to a generating model, as SGLang measures them.
//! Its flags are those of SGLang's `bench_offline_throughput`.

mod batches;
mod console;
mod files;
mod manifest;
mod profiles;
mod requests;
mod results;
mod settings;
mod text_file;
mod vbench;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use pipeline_flow::{Input, ModelPlacement, Prompt};
use pipeline_record::units::counted;
use pipeline_record::{Description, Plot, Rate, Record, Request, Trial};
use pipeline_settings::{BatchSize, CHAIN_FLAGS, Count, TRANSCRIPT_FLAGS, hiding};
use pipeline_stage::protocol::{MemoryEstimate, ModelInfo, Values};
use serde::Deserialize;
use serde_json::json;

use self::batches::Batches;
use self::files::Folder;
use self::requests::{RequestFlags, Requests};
use self::results::{Answer, Configuration, Line, Metadata, Results};
use self::settings::{SIZE, STEPS};
use crate::model::{self, ModelUnderTest, OneModelFlags, Workload};
use crate::progress::say;
use crate::runner::{Benchmark, Case, Method, Plan, Session};

const DEFAULT_MODEL: &str = "wan";
/// What SGLang calls the task of a model that makes video from text.
const VIDEO_TASK: &str = "ModelTaskType.T2V";
/// Asking what a model needs starts a process, so it is asked of only so many sizes.
const SIZES_TRIED: usize = 8;

/// Measure offline requests to a generating model, with the flags and output of SGLang's benchmark
#[derive(Args, Deserialize)]
#[command(args_override_self = true)]
#[command(mut_args = hiding(&[TRANSCRIPT_FLAGS, CHAIN_FLAGS, &["max-wait"]]))]
#[command(after_help = "\
The model is wan unless --model or --model-path names another. It runs with --width 32, --height 32, \
--num-frames 1, --num-inference-steps 20, --guidance-scale 7.5 and --fps 24, unless flags say otherwise.

Examples:
  pipeline bench throughput --weights random --n-samples 256 --batch-size 64
  pipeline bench throughput --model-path Wan-AI/Wan2.1-T2V-1.3B-Diffusers --dataset vbench --width 512 --height 512 --num-frames 16
  pipeline bench throughput --request-manifest requests.jsonl --save-output-dir videos --output-file results.jsonl")]
pub(crate) struct Flags {
    /// A short run: two requests, or one batch, of two steps
    #[arg(long)]
    quick: bool,
    /// Append the results to this file, as SGLang's line of JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output_file: Option<String>,
    /// Keep the requests' files in this folder [default: they are written, and then deleted]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    save_output_dir: Option<String>,
    /// Show no progress
    #[arg(long)]
    disable_tqdm: bool,

    /// Requests to time [default: 10]
    #[arg(long, visible_aliases = ["num-prompts", "requests"], value_name = "N")]
    #[arg(help_heading = "Workload")]
    n_samples: Option<Count<1_000_000>>,
    /// Time the first batch too, from cold
    #[arg(long, help_heading = "Workload")]
    skip_warmup: bool,
    /// The record's task_type, for a model that makes no frames
    #[arg(long, value_name = "NAME", default_value = "unknown", help_heading = "Workload")]
    task_name: String,
    /// Requests that the model gets together
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Placement")]
    batch_size: BatchSize,

    #[command(flatten)]
    requests: RequestFlags,
    #[command(flatten)]
    inert: InertFlags,
    #[command(flatten)]
    subject: OneModelFlags,
}

// SGLang's scripts give these flags, which have nothing to do here.
#[derive(Args, Deserialize)]
#[group(skip)]
struct InertFlags {
    /// It must be 1
    #[arg(long, hide = true, default_value = "1")]
    num_outputs_per_prompt: i64,
    /// It must be 1
    #[arg(long, hide = true, default_value = "1")]
    num_gpus: i64,
    /// Does nothing, as there is no checker
    #[arg(long, hide = true)]
    disable_safety_checker: bool,
    /// Does nothing: --trace writes a timeline, and each stage's time is always reported
    #[arg(long, hide = true)]
    profile: bool,
    /// Does nothing
    #[arg(long, hide = true, default_value = "5")]
    num_profiled_timesteps: i64,
    /// Does nothing
    #[arg(long, hide = true)]
    profile_all_stages: bool,
}

impl InertFlags {
    fn check(&self) -> Result<()> {
        ensure!(self.num_outputs_per_prompt == 1, "--num-outputs-per-prompt must be 1");
        ensure!(self.num_gpus == 1, "--num-gpus must be 1, as this measures one device");
        if self.profile || self.profile_all_stages {
            say("warning: --profile writes no trace here, but --trace FILE does");
        }
        Ok(())
    }

    /// SGLang's record has these among each request's settings.
    fn echo(&self, answer: &mut Answer) {
        answer.sampling_params.extend([
            ("profile".into(), json!(self.profile)),
            ("num_profiled_timesteps".into(), json!(self.num_profiled_timesteps)),
            ("profile_all_stages".into(), json!(self.profile_all_stages)),
        ]);
    }
}

pub(crate) struct Throughput {
    flags: Flags,
    model: ModelUnderTest,
    workload: Workload,
    /// Those of a request that gives none.
    settings: Values,
    requests: Requests,
    folder: Arc<Folder>,
    output_file: Option<File>,
    /// It is there once the requests have been run.
    line: Option<Line>,
}

fn description() -> Description {
    let mut description = Description::new("bench throughput", Rate::of_samples("requests/s"));
    description.settings = vec!["device".into(), "batch_size".into()];
    description.joins_runs = true;
    description.plots = vec![
        Plot::rates("Throughput by batch size"),
        Plot::request_stages(),
        Plot::latency("p99 latency", "latency_s.p99"),
        Plot::memory(),
        Plot::Requests,
    ];
    description
}

/// What the model needs for the largest of the requests' sizes that it takes and has room for.
/// If it has room for none, that is the smallest.
fn needs(model: &ModelUnderTest, requests: &[Prompt]) -> Result<Option<MemoryEstimate>> {
    let Some(mut needs) = model::needs(&model.spec)? else { return Ok(None) };
    let sizes = requests.iter().filter_map(|request| settings::size(&request.columns));
    let sizes: BTreeSet<_> = sizes.map(|size| (size.iter().product::<u64>(), size)).collect();
    for (_, size) in sizes.iter().rev().take(SIZES_TRIED).chain(sizes.first()) {
        let mut sized = model.spec.clone();
        let options =
            SIZE.into_iter().zip(size).map(|(name, size)| (name.into(), size.to_string()));
        sized.default_options.extend(options);
        if let Ok(Some(sized_needs)) = model::needs(&sized) {
            needs = sized_needs;
            if model.device.shortfall(&needs, &ModelPlacement::from(&sized)).is_none() {
                break;
            }
        }
    }
    Ok(Some(needs))
}

impl Benchmark for Throughput {
    const NAME: &'static str = "throughput";
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        flags.inert.check()?;
        let batch_size = flags.batch_size.0;
        let mut model = ModelUnderTest::here(&flags.subject, DEFAULT_MODEL).await?;
        model.seed = flags.subject.models.seed_or(42);
        model.spec.batch_size = Some(batch_size);
        // A request that is too large for the device must fail alone.
        model.spec.halves_batch = true;
        let mut count = 10;
        if flags.quick {
            model::add_default_options(&mut model.spec, &[("steps", "2")]);
            count = batch_size.max(2);
        }
        let settings = settings::take_from(&mut model.spec, model.seed)?;
        let count = flags.n_samples.map_or(count, usize::from);
        let requests = flags.requests.read(count, &settings, &model.spec).await?;
        // These come before the model loads, so that a slip in a name doesn't cost the whole run.
        let folder = Arc::new(Folder::new(requests::path(&flags.save_output_dir).as_deref())?);
        let open = |path: PathBuf| {
            let file = File::options().create(true).append(true).open(&path);
            file.with_context(|| format!("--output-file {}", path.display()))
        };
        let output_file = requests::path(&flags.output_file).map(open).transpose()?;

        let needs = needs(&model, &requests.all)?;
        let mut spec = model.spec.clone();
        // A speech model's timing is for one stream, and waits for the device.
        if needs.as_ref().is_none_or(|needs| needs.family == "wan") {
            model::add_default_options(&mut spec, &[("timing", "true")]);
        }
        let mode = if batch_size == 1 { "serial" } else { "batched" };
        let mut case = model.case(mode, &spec, Input::Prompts(Arc::clone(&requests.all)))?;
        case.needs = needs;
        if batch_size > 1 {
            case.row.name += &format!(", batch {batch_size}");
        }
        case.row.add(&json!({
            "batch_size": batch_size,
            "rows": requests.all.len(),
            "batches": 0,
            "cold_batches": null,
            "stages": [],
            "report": null,
        }))?;
        let plan = model.plan(Self::NAME, description(), [case].into());
        let workload = model.workload(requests.file.as_deref());
        let line = None;
        Ok((Self { flags, model, workload, settings, requests, folder, output_file, line }, plan))
    }

    fn expected_s(&self, case: &Case, row_s: f64) -> Option<f64> {
        let count = self.requests.all.len();
        Some((count + count.min(case.batch_size())) as f64 * row_s)
    }

    async fn conclude(self, record: &mut Record) -> Result<()> {
        self.workload.describe(record)?;
        let configuration = self.configuration();
        record.add_workload(&json!({
            "dataset": configuration.dataset,
            "num_prompts": configuration.num_prompts,
            "resolution": configuration.resolution,
            "num_inference_steps": configuration.num_inference_steps,
            "guidance_scale": configuration.guidance_scale,
            "request_manifest_sha256": self.requests.manifest_sha256,
        }))?;
        let Some(line) = &self.line else { return Ok(()) };
        if let Some(mut file) = self.output_file.as_ref() {
            // It is one write, so that the lines of runs side by side don't mix.
            let text = serde_json::to_string(line)? + "\n";
            file.write_all(text.as_bytes()).context("--output-file")?;
        }
        let facts = &record.results[0].extra;
        let batches = facts["batches"].as_u64().unwrap_or(0) as usize;
        if facts["cold_batches"].as_u64() > Some(0) {
            let note = "The warm-up was too slow to cover every shape and size of batch.";
            record.notes.push(note.into());
        }
        record.description.findings = console::findings(line, batches, &self.model.place(record));
        record.description.opening = console::table(line, self.flags.requests.dataset_name());
        let requests = line.results.request_results.iter();
        let warnings = Vec::from_iter(requests.filter_map(|request| request.warning.as_deref()));
        if let Some(first) = warnings.first() {
            let count = counted(warnings.len() as u64, "request");
            record.description.problems.push(format!("{count} had a warning, such as: {first}"));
        }
        Ok(())
    }
}

impl Method for Throughput {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        self.workload.add_used_defaults(&session.steps);
        ensure!(
            session.steps.columns().are_prompts,
            "this benchmark is for a model that generates from text, and {} takes audio",
            self.model.spec.name
        );
        Ok(())
    }

    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        // What loading took for a moment is not the model's memory, and what a warm-up captures is.
        session.engine.model_usage(&session.steps, true).await?;
        if self.flags.skip_warmup {
            return Ok(());
        }
        let cold_batches = self.batches(session).warm_up(session).await?;
        session.row.add(&json!({"cold_batches": cold_batches}))
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.is_empty()
    }

    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        let batches = self.batches(session);
        let (mut answers, run) = batches.time(session, &self.folder).await?;
        let usage = session.engine.model_usage(&session.steps, false).await?;
        let peaks =
            usage.iter().filter_map(|model| model.peak_gpu_bytes.or(model.peak_memory_bytes));
        answers.iter_mut().for_each(|answer| self.flags.inert.echo(answer));
        let failed = answers.iter().filter(|answer| !answer.success);
        failed.for_each(|answer| session.quote_failure(&answer.error));
        let trial = Trial::of(answers.iter().map(request_of).collect());
        let line = Line {
            metadata: self.metadata(&session.info()?),
            configuration: self.configuration(),
            results: Results::new(answers, trial.wall_s, peaks.sum()),
        };
        let stages = run.report().await?.stages;
        session
            .row
            .add(&json!({"batches": batches.groups.len(), "stages": stages, "report": line}))?;
        self.line = Some(line);
        Ok(trial)
    }

    fn shows_progress(&self) -> bool {
        !self.flags.disable_tqdm
    }
}

fn request_of(answer: &Answer) -> Request {
    Request {
        arrival_s: answer.arrival_seconds,
        last_chunk_s: answer.arrival_seconds + answer.latency_seconds,
        audio_s: answer.audio_s,
        failed: !answer.success,
        ..Request::default()
    }
}

impl Throughput {
    fn batches(&self, session: &Session) -> Batches {
        Batches::new(session, &self.requests.all, self.flags.batch_size.0)
    }

    fn metadata(&self, info: &ModelInfo) -> Metadata {
        let Requests { file, manifest_sha256, .. } = &self.requests;
        let manifest = file.as_ref().filter(|_| manifest_sha256.is_some());
        Metadata {
            timestamp: chrono::Local::now().format("%Y-%m-%dT%H:%M:%S").to_string(),
            model_path: self.flags.subject.models.first_name().unwrap_or(DEFAULT_MODEL).into(),
            task_type: if info.makes_frames { VIDEO_TASK } else { &self.flags.task_name }.into(),
            backend: "engine",
            request_manifest: manifest.map(|path| path.display().to_string()),
            request_manifest_sha256: manifest_sha256.clone(),
            engine: concat!("pipeline ", env!("CARGO_PKG_VERSION")),
            random_weights: self.model.spec.random_weights,
            device: info.device,
            dtype: info.precision,
        }
    }

    fn configuration(&self) -> Configuration {
        let Self { flags, settings, requests, .. } = self;
        let has_manifest = requests.manifest_sha256.is_some();
        Configuration {
            num_inference_steps: settings[STEPS].clone(),
            guidance_scale: settings["guidance_scale"].clone(),
            seed: self.model.seed,
            batch_size: flags.batch_size.0,
            num_prompts: requests.all.len(),
            resolution: SIZE.map(|name| settings[name].to_string()).join("x"),
            dataset: if has_manifest { "request_manifest" } else { flags.requests.dataset_name() },
            save_output_dir: self.folder.kept().map(|path| path.display().to_string()),
        }
    }
}
