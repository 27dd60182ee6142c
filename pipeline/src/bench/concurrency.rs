//! `pipeline bench concurrency`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::concurrency::{self, Mode, Options};
use pipeline_settings::{
    BatchSize, ColumnFlags, Copies, Count, Latency, ModelFlags, OneDeviceFlags, VoiceFlag, setting,
};
use serde::Deserialize;

use crate::report::ReportFlag;

setting!(ArrivalRate(f64) = parse_arrival_rate);
setting!(Pair((usize, usize)) = parse_pair);
setting!(ModeName(Mode) = str::parse::<Mode>);

/// Measure serial requests, batches, copies of a model and streams, on one device
#[derive(Args, Deserialize)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
The model is irodori unless --model names another. It then runs with 30 steps, 30 seconds, text
guidance 3 and no speaker guidance, unless flags say otherwise.

Examples:
  pipeline bench concurrency --weights random --quick
  pipeline bench concurrency --modes serial,batch --batch-size 4,32 --json
  pipeline bench concurrency --modes serial,batch --batch-size 8 --rate 8 --requests 100 --max-p99 1.5s
  pipeline bench concurrency --model python:voices:Speaker --prompts prompts.csv")]
pub(crate) struct Arguments {
    /// Run only these: serial, batch, instances, instances_batch, streams, or their letters A to E
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    /// A small sweep, few requests, short outputs and one trial
    #[arg(long)]
    quick: bool,
    /// Name the best row among those whose p99 latency is within this, such as 250ms or 2s
    #[arg(long, value_name = "TIME")]
    max_p99: Option<Latency>,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    /// Prompts as CSV, JSONL or one on each line [default: 16 short Japanese sentences]
    #[arg(long = "prompts", value_name = "FILE", help_heading = "Workload")]
    input: Option<PathBuf>,
    /// Requests in each trial; the prompts repeat [default: every prompt, and twice the widest row]
    #[arg(long, visible_alias = "num-prompts", value_name = "N", help_heading = "Workload")]
    requests: Option<Count<100_000>>,
    /// Timed trials [default: 3]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    trials: Option<Count<100_000>>,
    /// Send this many requests a second, as Poisson arrivals [default: all at once]
    #[arg(long, value_name = "R", help_heading = "Workload")]
    rate: Option<ArrivalRate>,

    /// B: rows in a batch [default: 1,2,4,8,16]
    #[arg(
        long,
        visible_alias = "batch-sizes",
        value_name = "N,…",
        value_delimiter = ',',
        help_heading = "Sweeps"
    )]
    batch_size: Vec<BatchSize>,
    /// C: model processes [default: 1,2,4]
    #[arg(
        long,
        visible_alias = "replicas",
        value_name = "N,…",
        value_delimiter = ',',
        help_heading = "Sweeps"
    )]
    instances: Vec<Copies>,
    /// D: processes, and rows in the batch of each [default: 2x4,2x8,4x4]
    #[arg(long, value_name = "NxB,…", value_delimiter = ',', help_heading = "Sweeps")]
    instances_batch: Vec<Pair>,
    /// E: streams that share one copy of the weights [default: 2,4]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Sweeps")]
    streams: Vec<Copies>,

    #[command(flatten)]
    place: OneDeviceFlags,
    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
}

fn parse_arrival_rate(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (1e-3..=1e9).contains(number));
    number.ok_or("expected a number from 0.001 to 1000000000")
}

fn parse_pair(text: &str) -> Result<(usize, usize), String> {
    let (count, size) =
        text.split_once(['x', 'X', '×']).ok_or("expected processes x batch size, as in 2x8")?;
    Ok((count.parse::<Copies>()?.0, size.parse::<BatchSize>()?.0))
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = Options {
        model: arguments.model.one_or("irodori", arguments.place.device)?,
        columns: arguments.columns.columns_of(arguments.input.as_deref())?,
        prompts: arguments.input,
        voices: arguments.voice.voice,
        seed: arguments.model.seed(),
        modes: arguments.modes.into_iter().map(|mode| mode.0).collect(),
        batch_sizes: super::counts(arguments.batch_size),
        replicas: super::counts(arguments.instances),
        replicas_and_batch_sizes: arguments.instances_batch.iter().map(|pair| pair.0).collect(),
        streams: super::counts(arguments.streams),
        requests: arguments.requests.map(usize::from),
        trials: arguments.trials.map(usize::from),
        rate: arguments.rate.map(|rate| rate.0),
        max_p99_s: arguments.max_p99.map(|time| time.0),
        is_quick: arguments.quick,
        threads: arguments.place.threads.map(usize::from),
    };
    super::measure(concurrency::run(options), arguments.json, &arguments.report)
}
