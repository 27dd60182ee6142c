//! `pipeline bench streaming`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::streaming::{self, Mode, Options};

use crate::flags::{ClusterFlags, count_up_to};
use crate::models::{MAX_BATCH, ModelFlags, OneDeviceFlags, VoiceFlag, parse_text};
use crate::report::ReportFlag;

/// Measure the time to first audio, and whether streams run dry, at each batch size
#[derive(Args)]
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
    modes: Vec<Mode>,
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
    #[arg(long, value_parser = parse_text, help_heading = "Workload")]
    text: Option<String>,
    /// Streams that start together [default: 1,2,4,8,12,16,24,32]
    #[arg(long, visible_alias = "batch-size", value_name = "N,…", value_delimiter = ',', value_parser = count_up_to(MAX_BATCH), help_heading = "Workload")]
    batch_sizes: Vec<usize>,
    /// Timed trials [default: 3]
    #[arg(long, value_name = "N", value_parser = count_up_to(100_000), help_heading = "Workload")]
    trials: Option<usize>,
    /// Give the model no voice to speak in
    #[arg(long, conflicts_with = "voice", help_heading = "Workload")]
    no_voice: bool,

    #[command(flatten)]
    place: OneDeviceFlags,
    /// Run a batch in each of this many new worker processes [default: 0, in this process]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=256), help_heading = "Placement")]
    workers: Option<u16>,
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
        text: arguments.text,
        voices: Some(arguments.voice.voice).filter(|given| arguments.no_voice || !given.is_empty()),
        seed: arguments.model.seed_or(42),
        modes: if arguments.voice_cache { both } else { arguments.modes },
        batch_sizes: arguments.batch_sizes,
        trials: arguments.trials,
        is_quick: arguments.quick,
        threads: arguments.place.threads,
        workers: arguments.running.or_local(arguments.workers.unwrap_or(0)),
    };
    super::measure(
        streaming::run(&pipeline_operators::launch::program()?, options),
        arguments.json,
        &arguments.report,
    )
}
