//! `pipeline run`.

mod display;
mod job_edit;
mod job_file;
pub(crate) mod tune;
mod tune_flags;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use pipeline_operators::{AudioFormat, Error, ErrorLimit, Format, Job};

use self::display::Display;
use self::tune::Tuning;
use self::tune_flags::TuneFlags;
use crate::features::FeatureFlags;
use crate::flags::{ColumnFlags, PlacementFlags, count_up_to, parse_time};
use crate::interrupt::until_stopped;
use crate::models::{ModelFlags, ModelPlacementFlags, VoiceFlag};
use crate::report::ReportFlag;
use crate::trace::TraceFlags;
use crate::{print, say};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum FormatName {
    Parquet,
    Webdataset,
    Nemo,
    Lhotse,
}

#[derive(Clone, Copy, ValueEnum)]
enum AudioFormatName {
    Wav,
    Flac,
    Wav24,
    Flac24,
}

/// Decode a dataset, or run models over it, and write it as shards; run it again to resume
#[derive(Args)]
#[command(
    override_usage = "pipeline run [OPTIONS] <INPUT> --output <DIR>\n       pipeline run [OPTIONS] <JOB.toml>"
)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
Examples:
  pipeline run train.csv --output features
  pipeline run clips/ --output tars --format webdataset --where 'duration BETWEEN 1 AND 30'
  pipeline run s3://speech/train.jsonl --output s3://speech/fbank --cluster a:50051,b:50051
  pipeline run train.csv --output checked --model openai/whisper-small --where 'wer(text, transcript) < 0.3'
  pipeline run prompts.csv --output speech --model irodori --voice me.wav
  pipeline run prompts.txt --output videos --model wan --num-frames 33
  pipeline run job.toml --tune --max-memory 8GB
  pipeline run job.toml --verify
  pipeline run job.toml --retry-errors")]
pub(crate) struct Arguments {
    /// A folder, a pattern, a manifest, a corpus, tar shards, prompts, an earlier job's output, or a .toml job
    input: PathBuf,
    /// The folder, or s3:// prefix, to write
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// What to write: Parquet or tar shards, or audio files with a NeMo or lhotse manifest
    #[arg(long, value_name = "NAME", default_value = "parquet")]
    format: FormatName,
    /// Write audio files instead of features [default: wav for nemo and lhotse]
    #[arg(long, value_name = "NAME")]
    audio_format: Option<AudioFormatName>,
    /// Put audio, pictures or videos in the Parquet rows, as Hugging Face datasets reads them, instead of in _media/
    #[arg(long)]
    embed_media: bool,
    /// Keep only the rows that meet this condition, and those that fail
    #[arg(long = "where", value_name = "SQL")]
    filter: Option<String>,
    /// Stop once more than this many rows, or this share of them, have failed
    #[arg(long, value_name = "N|P%")]
    max_errors: Option<ErrorLimit>,
    /// Try all failed rows again, and not only those whose cause may have passed
    #[arg(long)]
    retry_errors: bool,
    /// Keep the finished rows and go on, though audio files or a stage's code have changed
    #[arg(long)]
    accept_changes: bool,
    /// Check what earlier runs wrote by its checksums, and make again what is damaged
    #[arg(long)]
    verify: bool,
    /// How long to wait for storage that is away, or a stage that lacks disk or memory [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    outage_wait: Option<f64>,
    /// Delete what earlier jobs wrote in DIR, and nothing else, and start again
    #[arg(long, conflicts_with_all = ["retry_errors", "accept_changes", "verify"])]
    overwrite: bool,
    /// Input rows in each shard [default: from 64, or 8 for videos, to 1024, by the input's size]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    shard_rows: Option<usize>,
    /// Rows decoded together, or the most in a model's batch [default: 32, or the model's]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    batch_size: Option<usize>,
    /// Print the summary as one JSON record
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
    #[command(flatten)]
    model_placement: ModelPlacementFlags,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    tuning: TuneFlags,
    #[command(flatten)]
    trace: TraceFlags,
}

fn is_job_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

impl Arguments {
    /// If the input is a job file, its job and its path.
    fn with_file(self) -> Result<(Self, Option<PathBuf>)> {
        match is_job_file(&self.input) {
            true => Ok((job_file::arguments(&self.input)?, Some(self.input))),
            false => Ok((self, None)),
        }
    }

    fn job(self) -> Result<Job> {
        let output = self.output.context("name a folder to write with --output DIR")?;
        let mut job = Job::new(self.input, output);
        job.format = match self.format {
            FormatName::Parquet => Format::Parquet,
            FormatName::Webdataset => Format::WebDataset,
            FormatName::Nemo => Format::Nemo,
            FormatName::Lhotse => Format::Lhotse,
        };
        job.audio_format = self.audio_format.map(|name| match name {
            AudioFormatName::Wav => AudioFormat::Wav,
            AudioFormatName::Flac => AudioFormat::Flac,
            AudioFormatName::Wav24 => AudioFormat::Wav24,
            AudioFormatName::Flac24 => AudioFormat::Flac24,
        });
        job.embed_media = self.embed_media;
        let writes_audio = job.audio_format.is_some()
            || job.embed_media
            || matches!(job.format, Format::Nemo | Format::Lhotse);
        if self.model.names_a_model() {
            job.models = self.model_placement.place(self.model.specs_or(""), self.batch_size);
            (job.seed, job.model_channel) = (self.model.seed(), self.features.channel());
            job.features = self.features.for_model_job(writes_audio)?;
        } else {
            ensure!(
                !self.model.are_given() && !self.model_placement.are_given(),
                "the model's flags need a --model"
            );
            job.features = self.features.for_job(writes_audio)?;
            job.batch_size = self.batch_size.unwrap_or(job.batch_size);
        }
        job.keeps_model_rate = !self.features.names_a_rate();
        job.columns = self.columns.columns()?;
        job.filter = self.filter;
        job.voices = self.voice.voice;
        job.shard_rows = self.shard_rows;
        job.max_errors = self.max_errors;
        job.retry_errors = self.retry_errors;
        job.accept_changes = self.accept_changes;
        job.verify = self.verify;
        job.outage_wait = self.outage_wait.map_or(job.outage_wait, Duration::from_secs_f64);
        job.overwrite = self.overwrite;
        job.workers = self.placement.workers()?;
        job.command = pipeline_operators::launch::recorded_arguments();
        Ok(job)
    }
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let (mut arguments, source) = arguments.with_file()?;
    std::mem::take(&mut arguments.trace).record("run", || run_job(arguments, source))
}

fn run_job(arguments: Arguments, source: Option<PathBuf>) -> Result<ExitCode> {
    let tuning = Tuning::for_run(&arguments.tuning, source.as_deref())?;
    let (json, output) = (arguments.json, arguments.output.clone().unwrap_or_default());
    let report = arguments.report.clone();
    let mut job = arguments.job()?;
    if let Some(ControlFlow::Break(code)) = tuning.map(|it| it.place(&mut job)).transpose()? {
        return Ok(code);
    }
    let display = Arc::new(Display::new(!job.models.is_empty()));
    let shown = Arc::clone(&display);
    let finished = until_stopped(1, async {
        match job.run(move |event| shown.show(event)).await {
            Err(Error::Incomplete { cause, summary }) => Ok((*summary, Some(cause))),
            outcome => Ok((outcome?, None)),
        }
    });
    display.clear();
    let (summary, shortfall) = match finished? {
        Ok(outcome) => outcome,
        Err(code) => {
            say("Stopped. Run the job again, without --overwrite, to resume it.");
            return Ok(code);
        }
    };
    if json {
        display::problems(&summary, &output).iter().for_each(|line| say(line));
        print(&serde_json::to_string(&summary)?)?;
    } else {
        print(&display::outcome(&summary, &output))?;
    }
    report.of_job(&output)?;
    shortfall.map_or(Ok(ExitCode::SUCCESS), |cause| Err(anyhow!(cause)))
}
