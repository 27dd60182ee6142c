//! `pipeline bench concurrency`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::concurrency::{self, Mode, Options};

use crate::flags::{ColumnFlags, count_up_to};

use crate::models::{MAX_BATCH, MAX_COPIES, ModelFlags, OneDeviceFlags, VoiceFlag};
use crate::report::ReportFlag;

/// Measure serial requests, batches, copies of a model and streams, on one device
#[derive(Args)]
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
    modes: Vec<Mode>,
    /// A small sweep, few requests, short outputs and one trial
    #[arg(long)]
    quick: bool,
    /// Name the best row among those whose p99 latency is within this, such as 250ms or 2s
    #[arg(long, value_name = "TIME", value_parser = crate::flags::parse_latency)]
    max_p99: Option<f64>,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    /// Prompts as CSV, JSONL or one on each line [default: 16 short Japanese sentences]
    #[arg(long = "prompts", value_name = "FILE", help_heading = "Workload")]
    input: Option<PathBuf>,
    /// Requests in each trial; the prompts repeat [default: every prompt, and twice the widest row]
    #[arg(long, visible_alias = "num-prompts", value_name = "N", value_parser = count_up_to(100_000), help_heading = "Workload")]
    requests: Option<usize>,
    /// Timed trials [default: 3]
    #[arg(long, value_name = "N", value_parser = count_up_to(100_000), help_heading = "Workload")]
    trials: Option<usize>,
    /// Send this many requests a second, as Poisson arrivals [default: all at once]
    #[arg(long, value_name = "R", value_parser = parse_arrival_rate, help_heading = "Workload")]
    rate: Option<f64>,

    /// B: rows in a batch [default: 1,2,4,8,16]
    #[arg(long, visible_alias = "batch-sizes", value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_BATCH), help_heading = "Sweeps")]
    batch_size: Vec<usize>,
    /// C: model processes [default: 1,2,4]
    #[arg(long, visible_alias = "replicas", value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_COPIES), help_heading = "Sweeps")]
    instances: Vec<usize>,
    /// D: processes, and rows in the batch of each [default: 2x4,2x8,4x4]
    #[arg(long, value_name = "NxB,…", value_delimiter = ',', value_parser = parse_pair, help_heading = "Sweeps")]
    instances_batch: Vec<(usize, usize)>,
    /// E: streams that share one copy of the weights [default: 2,4]
    #[arg(long, value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_COPIES), help_heading = "Sweeps")]
    streams: Vec<usize>,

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
    Ok((count_up_to(MAX_COPIES)(count)?, count_up_to(MAX_BATCH)(size)?))
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = Options {
        model: arguments.model.one_or("irodori", arguments.place.device)?,
        prompts: arguments.input,
        columns: arguments.columns.columns()?,
        voices: arguments.voice.voice,
        seed: arguments.model.seed(),
        modes: arguments.modes,
        batch_sizes: arguments.batch_size,
        replicas: arguments.instances,
        replicas_and_batch_sizes: arguments.instances_batch,
        streams: arguments.streams,
        requests: arguments.requests,
        trials: arguments.trials,
        rate: arguments.rate,
        max_p99_s: arguments.max_p99,
        is_quick: arguments.quick,
        threads: arguments.place.threads,
    };
    super::measure(concurrency::run(options), arguments.json, &arguments.report)
}
