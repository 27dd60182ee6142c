//! `pipeline bench rtf`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use pipeline_bench::rtf::{self, Options};
use pipeline_settings::{Count, ModelFlags, OneDeviceFlags, Text, VoiceFlag};
use serde::Deserialize;

use crate::report::ReportFlag;

/// Measure one stream of a speech model in each of its execution modes
#[derive(Args, Deserialize)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
The model is audio8 unless --model names another. It runs with --max-new 400, --temperature 0.7,
--top-p 0.9 and --top-k 50, unless flags say otherwise.

Examples:
  pipeline bench rtf --weights random --quick
  pipeline bench rtf --modes eager,maxat --forced-length 150 --json
  pipeline bench rtf --model python:voices:Speaker --text \"Good morning.\" --voice me.wav")]
pub(crate) struct Arguments {
    /// Run only these; Audio8 has stock, fast-ar, eager, graph, compile and maxat
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<String>,
    /// One warm-up, one run and at most 16 frames
    #[arg(long)]
    quick: bool,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    /// What to say [default: an English sentence]
    #[arg(long, help_heading = "Workload")]
    text: Option<Text>,
    /// Runs of each mode that are not timed [default: 3]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    warmup: Option<u16>,
    /// Timed runs of each mode [default: 3]
    #[arg(long, visible_alias = "trials", value_name = "N", help_heading = "Workload")]
    runs: Option<Count<100_000>>,

    #[command(flatten)]
    place: OneDeviceFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = Options {
        model: arguments.model.one_or("audio8", arguments.place.device)?,
        text: arguments.text.map(|text| text.0),
        voices: arguments.voice.voice,
        seed: arguments.model.seed(),
        modes: arguments.modes,
        warm_ups: arguments.warmup.map(usize::from),
        runs: arguments.runs.map(usize::from),
        is_quick: arguments.quick,
        threads: arguments.place.threads.map(usize::from),
    };
    super::measure(rtf::run(options), arguments.json, &arguments.report)
}
