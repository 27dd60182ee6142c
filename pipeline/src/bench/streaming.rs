//! `pipeline bench streaming`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::streaming::{self, Mode, Options};
use pipeline_settings::{
    BatchSize, ClusterFlags, Count, ModelFlags, OneDeviceFlags, Text, VoiceFlag, WorkerCount,
    setting,
};
use serde::Deserialize;

use crate::report::ReportFlag;

setting!(ModeName(Mode) = str::parse::<Mode>);

/// Measure the time to first audio, and whether streams run dry, at each batch size
#[derive(Args, Deserialize)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
The model is vibevoice unless --model names another. It runs with --ddpm-steps 20, --cfg-scale 1.3,
--seed 42 and a generated voice of 10 s, unless flags say otherwise.

Examples:
  pipeline bench streaming --weights random --quick
  pipeline bench streaming --voice me.wav --batch-sizes 1,32,128 --voice-cache --json
  pipeline bench streaming --model python:voices:Speaker --no-voice --cluster node1:50051")]
pub(crate) struct Arguments {
    /// Run only these: uncached, cached [default: uncached]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    /// Sweep again with the voice cache that jobs use
    #[arg(long, conflicts_with = "modes")]
    voice_cache: bool,
    /// Batches of 1, 2 and 4, one trial and at most 8 frames
    #[arg(long)]
    quick: bool,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    /// What every stream says [default: two Hindi sentences]
    #[arg(long, help_heading = "Workload")]
    text: Option<Text>,
    /// Streams that start together [default: 1,2,4,8,12,16,24,32]
    #[arg(
        long,
        visible_alias = "batch-size",
        value_name = "N,…",
        value_delimiter = ',',
        help_heading = "Workload"
    )]
    batch_sizes: Vec<BatchSize>,
    /// Timed trials [default: 3]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    trials: Option<Count<100_000>>,
    /// Give the model no voice to speak in
    #[arg(long, conflicts_with = "voice", help_heading = "Workload")]
    no_voice: bool,

    #[command(flatten)]
    place: OneDeviceFlags,
    /// Run a batch in each of this many new worker processes [default: 0, in this process]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    workers: Option<WorkerCount>,
    #[command(flatten)]
    running: ClusterFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let both = vec![Mode::Uncached, Mode::Cached];
    let options = Options {
        model: arguments.model.one_or("vibevoice", arguments.place.device)?,
        text: arguments.text.map(|text| text.0),
        voices: Some(arguments.voice.voice).filter(|given| arguments.no_voice || !given.is_empty()),
        seed: arguments.model.seed_or(42),
        modes: if arguments.voice_cache {
            both
        } else {
            arguments.modes.into_iter().map(|mode| mode.0).collect()
        },
        batch_sizes: super::counts(arguments.batch_sizes),
        trials: arguments.trials.map(usize::from),
        is_quick: arguments.quick,
        threads: arguments.place.threads.map(usize::from),
        workers: super::workers(&arguments.running, arguments.workers.map_or(0, usize::from))?,
    };
    super::measure(
        streaming::run(&pipeline_runtime::launch::program()?, options),
        arguments.json,
        &arguments.report,
    )
}
