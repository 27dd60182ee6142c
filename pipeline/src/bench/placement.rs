//! `pipeline bench placement`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::placement::{self, Mode, Options};
use pipeline_operators::Device;
use pipeline_settings::{
    BatchSize, ChannelName, ClusterFlags, ColumnFlags, Copies, Count, FeaturesOn, ModelFlags,
    Threads, VoiceFlag, WorkerCount, setting,
};
use serde::Deserialize;

use crate::report::ReportFlag;

setting!(ModeName(Mode) = str::parse::<Mode>);

/// Measure a model under each placement of decoding, features and inference
#[derive(Args, Deserialize)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
Lists are crossed with each other and with the modes. With none, every mode is run, and then one
setting at a time is varied. The model is whisper unless --model names another.

Examples:
  pipeline bench placement clips/ --model openai/whisper-tiny --quick
  pipeline bench placement clips/ --weights random --forced-length 32 --batch-size 1,64,256 --modes lazy_local
  pipeline bench placement prompts.txt --model python:voices:Speaker --replicas 1,2,4 --json")]
pub(crate) struct Arguments {
    /// A folder of audio or a manifest; or prompts as CSV, JSONL or one on each line
    input: PathBuf,
    /// Run only these: model_only, and lazy_ or eager_ with local, feed, cluster or split
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    /// Fewer placements and rows, and one short trial of each
    #[arg(long)]
    quick: bool,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    /// Use INPUT's first N rows [default: 32 on a CPU; on a GPU 16 batches, or 2 of speech]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    n_samples: Option<Count<{ u32::MAX as usize }>>,
    /// Passes over the rows in each trial [default: enough for 3 seconds]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    epochs: Option<Count<1_000_000>>,
    /// Timed trials [default: 3]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    trials: Option<Count<100_000>>,
    /// Average the channels, or take one, counted from 0
    #[arg(long, value_name = "mean|N", default_value = "mean", help_heading = "Workload")]
    channel: ChannelName,

    /// Where the model computes: auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    device: Vec<Device>,
    /// Where its features are computed: cpu or gpu [default: cpu]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    features_on: Vec<FeaturesOn>,
    /// The most rows in a batch [default: the model's]
    #[arg(
        long,
        visible_alias = "batch-sizes",
        value_name = "N,…",
        value_delimiter = ',',
        help_heading = "Placement"
    )]
    batch_size: Vec<BatchSize>,
    /// Model processes wherever the model runs [default: 1, or one for each GPU]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    replicas: Vec<Copies>,
    /// Batches that each process works on at once [default: the model's]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    streams: Vec<Copies>,
    /// Threads, which local workers divide among them [default: one for each core]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    threads: Option<Threads>,
    /// Worker processes to start on loopback; 0 skips the modes that need them
    #[arg(long, value_name = "N", default_value = "2", help_heading = "Placement")]
    workers: WorkerCount,
    #[command(flatten)]
    running: ClusterFlags,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let (json, program) = (arguments.json, pipeline_runtime::launch::program()?);
    let options = Options {
        input: arguments.input,
        columns: arguments.columns.columns()?,
        channel: arguments.channel.0,
        voices: arguments.voice.voice,
        models: arguments.model.chain_or("whisper", |_| ())?.specs,
        seed: arguments.model.seed(),
        modes: arguments.modes.into_iter().map(|mode| mode.0).collect(),
        devices: arguments.device,
        features_on: arguments
            .features_on
            .iter()
            .map(|place| match place {
                FeaturesOn::Cpu => placement::FeaturesOn::Cpu,
                FeaturesOn::Gpu => placement::FeaturesOn::Gpu,
            })
            .collect(),
        batch_sizes: super::counts(arguments.batch_size),
        replicas: super::counts(arguments.replicas),
        streams: super::counts(arguments.streams),
        n_samples: arguments.n_samples.map(usize::from),
        epochs: arguments.epochs.map(|epochs| epochs.0 as u64),
        trials: arguments.trials.map(usize::from),
        is_quick: arguments.quick,
        threads: arguments.threads.map(usize::from),
        workers: super::workers(&arguments.running, arguments.workers.0)?,
    };
    super::measure(placement::run(&program, options), json, &arguments.report)
}
