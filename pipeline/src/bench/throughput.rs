//! `pipeline bench throughput`. Its flags are those of SGLang's `bench_offline_throughput`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, ValueHint};
use pipeline_bench::throughput::{self, Dataset, Options};
use pipeline_settings::{BatchSize, Count, ModelFlags, OneDeviceFlags, VoiceFlag};
use serde::Deserialize;
use serde_json::Value;

use crate::report::ReportFlag;
use crate::say;

const DEFAULT_MODEL: &str = "wan";

#[derive(Clone, Copy, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DatasetName {
    Random,
    Vbench,
}

/// Measure offline requests to a generating model, with the flags and output of SGLang's benchmark
#[derive(Args, Deserialize)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(after_help = "\
The model is wan unless --model or --model-path names another. It runs with --width 32, --height 32,
--num-frames 1, --num-inference-steps 20, --guidance-scale 7.5 and --fps 24, unless flags say otherwise.

Examples:
  pipeline bench throughput --weights random --num-prompts 256 --batch-size 64
  pipeline bench throughput --model-path Wan-AI/Wan2.1-T2V-1.3B-Diffusers --dataset vbench --width 512 --height 512 --num-frames 16
  pipeline bench throughput --request-manifest requests.jsonl --save-output-dir videos --output-file results.jsonl")]
pub(crate) struct Arguments {
    /// Two requests, or one batch, of two steps
    #[arg(long)]
    quick: bool,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,
    /// Append the results to this file, as SGLang's line of JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output_file: Option<String>,
    /// Keep the requests' files in this folder [default: they are written, and then deleted]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    save_output_dir: Option<String>,
    /// Show no progress
    #[arg(long)]
    disable_tqdm: bool,

    /// Numbered prompts, or VBench's
    #[arg(long, value_name = "NAME", default_value = "random", help_heading = "Workload")]
    dataset: DatasetName,
    /// For vbench, a prompt on each line, or VBench's JSON [default: its public list, downloaded once]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Workload")]
    dataset_path: Option<String>,
    /// Requests to time [default: 10]
    #[arg(long, visible_alias = "requests", value_name = "N", help_heading = "Workload")]
    num_prompts: Option<Count<1_000_000>>,
    /// Requests that the model gets together
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Workload")]
    batch_size: BatchSize,
    /// Kinds of request to draw from, such as '[{"weight": 3, "width": 64}, {"weight": 1, "width": 256}]'
    #[arg(long, value_name = "JSON", help_heading = "Workload")]
    random_request_config: Option<String>,
    /// Seeds that draw
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Workload")]
    random_request_seed: i64,
    /// A request on each line, as JSON, in place of the dataset
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Workload")]
    request_manifest: Option<String>,
    /// Time the first batch too, from cold
    #[arg(long, help_heading = "Workload")]
    skip_warmup: bool,
    /// The record's task_type, for a model that makes no frames
    #[arg(long, value_name = "NAME", default_value = "unknown", help_heading = "Workload")]
    task_name: String,

    #[command(flatten)]
    inert: InertFlags,
    #[command(flatten)]
    place: OneDeviceFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
}

#[derive(Args, Deserialize)]
#[command(next_help_heading = "Accepted for SGLang's sake")]
#[group(skip)]
struct InertFlags {
    /// It must be 1
    #[arg(long, value_name = "N", default_value = "1")]
    num_outputs_per_prompt: i64,
    /// It must be 1
    #[arg(long, value_name = "N", default_value = "1")]
    num_gpus: i64,
    /// Does nothing, as there is no checker
    #[arg(long)]
    disable_safety_checker: bool,
    /// Does nothing: --trace writes a timeline, and each stage's time is always reported
    #[arg(long)]
    profile: bool,
    /// Does nothing
    #[arg(long, value_name = "N", default_value = "5")]
    num_profiled_timesteps: i64,
    /// Does nothing
    #[arg(long)]
    profile_all_stages: bool,
}

/// As in SGLang, an empty path is none, and `~` is the home folder.
fn path(typed: Option<String>) -> Option<PathBuf> {
    let path = PathBuf::from(typed.filter(|it| !it.is_empty())?);
    let at_home = || Some(std::env::home_dir()?.join(path.strip_prefix("~").ok()?));
    Some(at_home().unwrap_or(path))
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let InertFlags { profile, num_profiled_timesteps, profile_all_stages, .. } = arguments.inert;
    ensure!(arguments.inert.num_outputs_per_prompt == 1, "--num-outputs-per-prompt must be 1");
    ensure!(arguments.inert.num_gpus == 1, "--num-gpus must be 1, as this measures one device");
    if profile || profile_all_stages {
        say("warning: --profile writes no trace here, but --trace FILE does");
    }
    let echoed = [
        ("profile", Value::from(profile)),
        ("num_profiled_timesteps", num_profiled_timesteps.into()),
        ("profile_all_stages", profile_all_stages.into()),
    ];
    let options = Options {
        model: arguments.model.one_or(DEFAULT_MODEL, arguments.place.device)?,
        model_path: arguments.model.first_name().unwrap_or(DEFAULT_MODEL).into(),
        voices: arguments.voice.voice,
        seed: arguments.model.seed_or(42),
        dataset: match arguments.dataset {
            DatasetName::Random => Dataset::Random,
            DatasetName::Vbench => Dataset::Vbench,
        },
        dataset_path: path(arguments.dataset_path),
        task_name: arguments.task_name,
        num_prompts: arguments.num_prompts.map(usize::from),
        batch_size: arguments.batch_size.0,
        profiles: arguments.random_request_config.filter(|json| !json.is_empty()),
        profile_seed: arguments.random_request_seed,
        manifest: path(arguments.request_manifest),
        echoed: echoed.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        skips_warm_up: arguments.skip_warmup,
        output_file: path(arguments.output_file),
        save_output_dir: path(arguments.save_output_dir),
        shows_progress: !arguments.disable_tqdm,
        is_quick: arguments.quick,
        threads: arguments.place.threads.map(usize::from),
    };
    super::measure(throughput::run(options), arguments.json, &arguments.report)
}
