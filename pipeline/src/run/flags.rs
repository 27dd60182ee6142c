//! The settings of `pipeline run`, and the job that they describe.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use pipeline_flow::Input;
use pipeline_operators::{ErrorLimit, Job};
use pipeline_runtime::launch;
use pipeline_settings::{FlowFlags, Keys, hiding, job_file, setting};
use serde::Deserialize;

use super::tune_flags::TuneFlags;
use crate::report::ReportFlag;
use crate::trace::TraceFlags;

setting!(
    #[derive(Copy)]
    MaxErrors(ErrorLimit) = str::parse::<ErrorLimit>
);

/// Decode a dataset, or run models over it, and write it as shards; run it again to resume
#[derive(Args, Deserialize)]
#[command(
    override_usage = "pipeline run [OPTIONS] <INPUT>... --output <DIR>\n       pipeline run [OPTIONS] <JOB.toml>"
)]
#[command(allow_negative_numbers = true, mut_args = hiding(&[&["dry-run"]]))]
#[command(after_help = "\
Examples:
  pipeline run train.csv --output features
  pipeline run clips/ --output tars --format webdataset --where 'duration BETWEEN 1 AND 30'
  pipeline run s3://speech/train.jsonl --output s3://speech/fbank --cluster a:50051,b:50051
  pipeline run train.csv --output checked --model openai/whisper-small --where \"wer(text, transcript, 'english') < 0.3\"
  pipeline run clips/ --output text --step 'where duration < 30' --model whisper --step 'set text = transcript'
  pipeline run prompts.csv --output speech --model irodori --voice me.wav
  pipeline run prompts.txt --output videos --model wan --num-frames 33
  pipeline run clips/ --output text --model whisper --placement lazy_split --cluster cpu:50051,gpu:50051
  pipeline run prompts.csv --output checked --model irodori --model whisper --for whisper device=cpu
  pipeline run job.toml --tune --max-memory 8GB
  pipeline run job.toml --verify
  pipeline run job.toml --retry-errors")]
pub(crate) struct Arguments {
    /// A folder, a pattern, a manifest, a corpus, tar shards, prompts, an earlier job's output, or a .toml job;
    /// several inputs are read as one, in order
    #[arg(required = true)]
    input: Vec<PathBuf>,
    /// Take only the input's first rows, for a flow that Python tunes
    #[arg(long, hide = true)]
    limit: Option<u64>,
    /// Print the summary as one JSON record
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) report: ReportFlag,
    #[command(flatten)]
    pub(super) job: JobFlags,
    #[command(flatten)]
    pub(super) tuning: TuneFlags,
    #[command(flatten)]
    pub(super) trace: TraceFlags,
}

/// All of a job but its input.
#[derive(Args, Deserialize)]
#[group(skip)]
pub(crate) struct JobFlags {
    #[command(flatten)]
    pub(super) flow: FlowFlags,
    #[command(flatten)]
    resuming: ResumeFlags,
}

#[derive(Args, Deserialize)]
#[command(next_help_heading = "Failures and resuming")]
#[group(skip)]
struct ResumeFlags {
    /// Stop once more than this many rows, or this share of them, have failed
    #[arg(long, value_name = "N|P%")]
    max_errors: Option<MaxErrors>,
    /// Try all failed rows again, and not only those whose cause may have passed
    #[arg(long)]
    retry_errors: bool,
    /// Follow a changed input or filter: make only the rows that are new or changed, and remove those that are gone
    #[arg(long)]
    update: bool,
    /// Keep the finished rows and go on, though audio files or a stage's code have changed
    #[arg(long)]
    accept_changes: bool,
    /// Check what earlier runs wrote by its checksums, and make again what is damaged
    #[arg(long)]
    verify: bool,
    /// Delete what earlier jobs wrote in DIR, and nothing else, and start again
    #[arg(long, conflicts_with_all = ["retry_errors", "update", "accept_changes", "verify"])]
    overwrite: bool,
}

impl JobFlags {
    /// With no `--output`, the job's folder is the empty path.
    pub(crate) fn job(&self, input: Input) -> Result<Job> {
        let mut job = Job::of_flow(self.flow.flow(input)?, self.flow.placement()?);
        // Tuning may change the workers, and a mode that was not named then follows them.
        job.mode = self.flow.named_mode();
        job.max_errors = self.resuming.max_errors.map(|limit| limit.0);
        job.retry_errors = self.resuming.retry_errors;
        job.update = self.resuming.update;
        job.accept_changes = self.resuming.accept_changes;
        job.verify = self.resuming.verify;
        job.overwrite = self.resuming.overwrite;
        Ok(job)
    }
}

impl Arguments {
    /// If the input is a job file, its job with the `typed` settings in place of its own, and its path.
    pub(super) fn with_file(self, typed: &Keys) -> Result<(Self, Option<PathBuf>)> {
        let Some(file) = self.input.iter().find(|path| job_file::is_job_file(path)) else {
            // Only the keys know in which order `--model` and `--step` came.
            return Ok((if typed.has("step") { typed.read()? } else { self }, None));
        };
        ensure!(self.input.len() == 1, "{} is a job, which names its own inputs", file.display());
        let read = || anyhow::Ok(job_file::read(file, typed)?.read()?);
        Ok((read().with_context(|| file.display().to_string())?, Some(file.clone())))
    }

    pub(super) fn job(&self) -> Result<Job> {
        ensure!(self.job.flow.output.is_some(), "name a folder to write with --output DIR");
        ensure!(!self.input.is_empty(), "name an input");
        let mut job = self.job.job(Input::of_paths(self.input.clone()))?;
        job.limit = self.limit;
        job.command = launch::recorded_arguments();
        Ok(job)
    }

    /// The settings that tuning would change, but that this job has its own reason for.
    pub(super) fn fixed_keys(&self) -> Result<Vec<String>> {
        let mut keys = self.job.flow.steps.own_keys("")?;
        keys.extend(self.job.flow.named_mode().map(|_| "workers".into()));
        Ok(keys)
    }
}

/// Says where in the job's file a step is, if `error` starts by naming one of that file's.
pub(super) fn with_line(error: anyhow::Error, file: &Path, typed: &Keys) -> anyhow::Error {
    let message = error.to_string();
    let number = message.strip_prefix("step ").and_then(|rest| rest.split([' ', ':']).next());
    let index = number.and_then(|number| number.parse().ok());
    let index = index.filter(|_| !typed.has("step") && !typed.has("model"));
    match index.and_then(|index| job_file::line_of_step(file, index)) {
        Some(line) => error.context(format!("{}: line {line}", file.display())),
        None => error,
    }
}
