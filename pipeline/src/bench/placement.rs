//! `pipeline bench placement`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::placement::{self, FeaturesOn, Mode, Options};
use pipeline_operators::{Channel, Device};

use crate::features::parse_channel;
use crate::flags::{ClusterFlags, ColumnFlags, count_up_to};

use crate::models::{MAX_BATCH, MAX_COPIES, ModelFlags, VoiceFlag, parse_features_on};
use crate::report::ReportFlag;

/// Measure a model under each placement of decoding, features and inference
#[derive(Args)]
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
    modes: Vec<Mode>,
    /// Fewer placements and rows, and one short trial of each
    #[arg(long)]
    quick: bool,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    /// Use INPUT's first N rows [default: 32 on a CPU; on a GPU 16 batches, or 2 of speech]
    #[arg(long, value_name = "N", value_parser = count_up_to(u32::MAX as usize), help_heading = "Workload")]
    n_samples: Option<usize>,
    /// Passes over the rows in each trial [default: enough for 3 seconds]
    #[arg(long, value_name = "N", value_parser = count_up_to(1_000_000), help_heading = "Workload")]
    epochs: Option<usize>,
    /// Timed trials [default: 3]
    #[arg(long, value_name = "N", value_parser = count_up_to(100_000), help_heading = "Workload")]
    trials: Option<usize>,
    /// Average the channels, or take one, counted from 0
    #[arg(long, value_name = "mean|N", default_value = "mean", value_parser = parse_channel, help_heading = "Workload")]
    channel: Channel,

    /// Where the model computes: auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    device: Vec<Device>,
    /// Where its features are computed: cpu or gpu [default: cpu]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = parse_features_on, help_heading = "Placement")]
    features_on: Vec<FeaturesOn>,
    /// The most rows in a batch [default: the model's]
    #[arg(long, visible_alias = "batch-sizes", value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_BATCH), help_heading = "Placement")]
    batch_size: Vec<usize>,
    /// Model processes wherever the model runs [default: 1, or one for each GPU]
    #[arg(long, value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_COPIES), help_heading = "Placement")]
    replicas: Vec<usize>,
    /// Batches that each process works on at once [default: the model's]
    #[arg(long, value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_COPIES), help_heading = "Placement")]
    streams: Vec<usize>,
    /// Threads, which local workers divide among them [default: one for each core]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024), help_heading = "Placement")]
    threads: Option<usize>,
    /// Worker processes to start on loopback; 0 skips the modes that need them
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(..=256), help_heading = "Placement")]
    workers: u16,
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
    let (json, program) = (arguments.json, pipeline_operators::launch::program()?);
    let options = Options {
        input: arguments.input,
        columns: arguments.columns.columns()?,
        channel: arguments.channel,
        voices: arguments.voice.voice,
        models: arguments.model.specs_or("whisper"),
        seed: arguments.model.seed(),
        modes: arguments.modes,
        devices: arguments.device,
        features_on: arguments.features_on,
        batch_sizes: arguments.batch_size,
        replicas: arguments.replicas,
        streams: arguments.streams,
        n_samples: arguments.n_samples,
        epochs: arguments.epochs.map(|epochs| epochs as u64),
        trials: arguments.trials,
        is_quick: arguments.quick,
        threads: arguments.threads,
        workers: arguments.running.or_local(arguments.workers),
    };
    super::measure(placement::run(&program, options), json, &arguments.report)
}
