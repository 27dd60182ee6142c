//! The settings of `pipeline run`, and the job that they describe.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pipeline_operators::{AudioFormat, ErrorLimit, Format, Job};
use pipeline_runtime::launch;
use pipeline_settings::{
    ColumnFlags, Count, FeatureFlags, JobMode, Keys, ModelFlags, ModelPlacementFlags, Size, Time,
    VoiceFlag, WorkerFlags, hiding, job_file, one_of, setting,
};
use serde::Deserialize;

use super::tune_flags::TuneFlags;
use crate::report::ReportFlag;
use crate::trace::TraceFlags;

type Rows = Count<{ 1 << 20 }>;

const FORMATS: [&str; 4] = ["parquet", "webdataset", "nemo", "lhotse"];
const AUDIO_FORMATS: [&str; 4] = ["wav", "flac", "wav24", "flac24"];

setting!(
    #[derive(Copy)]
    MaxErrors(ErrorLimit) = str::parse::<ErrorLimit>
);

/// Decode a dataset, or run models over it, and write it as shards; run it again to resume
#[derive(Args, Deserialize)]
#[command(
    override_usage = "pipeline run [OPTIONS] <INPUT> --output <DIR>\n       pipeline run [OPTIONS] <JOB.toml>"
)]
#[command(allow_negative_numbers = true, mut_args = hiding(&[&["dry-run"]]))]
#[command(after_help = "\
Examples:
  pipeline run train.csv --output features
  pipeline run clips/ --output tars --format webdataset --where 'duration BETWEEN 1 AND 30'
  pipeline run s3://speech/train.jsonl --output s3://speech/fbank --cluster a:50051,b:50051
  pipeline run train.csv --output checked --model openai/whisper-small --where 'wer(text, transcript) < 0.3'
  pipeline run prompts.csv --output speech --model irodori --voice me.wav
  pipeline run prompts.txt --output videos --model wan --num-frames 33
  pipeline run clips/ --output text --model whisper --placement lazy_split --cluster cpu:50051,gpu:50051
  pipeline run prompts.csv --output checked --model irodori --model whisper --for whisper device=cpu
  pipeline run job.toml --tune --max-memory 8GB
  pipeline run job.toml --verify
  pipeline run job.toml --retry-errors")]
pub(crate) struct Arguments {
    /// A folder, a pattern, a manifest, a corpus, tar shards, prompts, an earlier job's output, or a .toml job
    input: PathBuf,
    /// The folder, or s3:// prefix, to write
    #[arg(long, short, value_name = "DIR")]
    pub(super) output: Option<PathBuf>,
    /// What to write: Parquet or tar shards, or audio files with a NeMo or lhotse manifest
    #[arg(long, value_name = "NAME", default_value = "parquet", value_parser = one_of::<Format>(FORMATS))]
    format: Format,
    /// Write audio files instead of features [default: wav for nemo and lhotse]
    #[arg(long, value_name = "NAME", value_parser = one_of::<AudioFormat>(AUDIO_FORMATS))]
    audio_format: Option<AudioFormat>,
    /// Put audio, pictures or videos in the Parquet rows, as Hugging Face datasets reads them, instead of in _media/
    #[arg(long)]
    embed_media: bool,
    /// Keep only the rows that meet this condition, and those that fail
    #[arg(long = "where", value_name = "SQL")]
    filter: Option<String>,
    /// Stop once more than this many rows, or this share of them, have failed
    #[arg(long, value_name = "N|P%")]
    max_errors: Option<MaxErrors>,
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
    #[arg(long, value_name = "TIME")]
    outage_wait: Option<Time>,
    /// Delete what earlier jobs wrote in DIR, and nothing else, and start again
    #[arg(long, conflicts_with_all = ["retry_errors", "accept_changes", "verify"])]
    overwrite: bool,
    /// Input rows in each shard [default: from 64, or 8 for videos, to 1024, by the input's size]
    #[arg(long, value_name = "N")]
    shard_rows: Option<Rows>,
    /// Rows decoded together, or the most in a model's batch [default: 32, or the model's]
    #[arg(long, value_name = "N")]
    batch_size: Option<Rows>,
    /// Print the summary as one JSON record
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) report: ReportFlag,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    pub(super) model: ModelFlags,
    #[command(flatten)]
    voice: VoiceFlag,
    #[command(flatten)]
    model_placement: ModelPlacementFlags,
    #[command(flatten)]
    workers: WorkerFlags,
    /// When and where to decode: lazy_ or eager_, with local, feed, cluster or split, as `bench placement` measures them;
    /// a mode that needs workers starts 2 unless told
    /// [default: lazy_local, or lazy_cluster with workers]
    #[arg(long, value_name = "MODE", help_heading = "Placement")]
    placement: Option<JobMode>,
    /// The most memory that an eager job decodes ahead into, such as 8GiB [default: 80% of what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    max_cache: Option<Size>,
    #[command(flatten)]
    pub(super) tuning: TuneFlags,
    #[command(flatten)]
    pub(super) trace: TraceFlags,
}

impl Arguments {
    /// If the input is a job file, its job with the `typed` settings in place of its own, and its path.
    pub(super) fn with_file(self, typed: &Keys) -> Result<(Self, Option<PathBuf>)> {
        if !job_file::is_job_file(&self.input) {
            return Ok((self, None));
        }
        let read = || anyhow::Ok(job_file::read(&self.input, typed)?.read()?);
        Ok((read().with_context(|| self.input.display().to_string())?, Some(self.input)))
    }

    pub(super) fn job(&self) -> Result<Job> {
        let output = self.output.as_ref().context("name a folder to write with --output DIR")?;
        let mut job = Job::new(&self.input, output);
        job.format = self.format;
        job.audio_format = self.audio_format;
        job.embed_media = self.embed_media;
        job.keeps_model_rate = !self.features.names_a_rate();
        job.columns = self.columns.columns()?;
        job.filter = self.filter.clone();
        job.voices = self.voice.voice.clone();
        job.shard_rows = self.shard_rows.map(usize::from);
        job.max_errors = self.max_errors.map(|limit| limit.0);
        job.retry_errors = self.retry_errors;
        job.accept_changes = self.accept_changes;
        job.verify = self.verify;
        job.overwrite = self.overwrite;
        if let Some(Time(seconds)) = self.outage_wait {
            job.outage_wait = Duration::from_secs_f64(seconds);
        }
        job.command = launch::recorded_arguments();
        self.add_steps(&mut job)?;
        self.place(&mut job)?;
        Ok(job)
    }

    /// Adds the models and the features.
    fn add_steps(&self, job: &mut Job) -> Result<()> {
        let writes_audio = job.audio_format.is_some()
            || job.embed_media
            || matches!(job.format, Format::Nemo | Format::Lhotse);
        let batch_size = self.batch_size.map(usize::from);
        if !self.model.names_a_model() {
            ensure!(
                !self.model.are_given() && !self.model_placement.are_given(),
                "the model's flags need a --model"
            );
            job.features = self.features.for_job(writes_audio)?;
            job.batch_size = batch_size.unwrap_or(job.batch_size);
            return Ok(());
        }
        let chain = self.model.chain_or("", |spec| self.model_placement.apply(spec, batch_size))?;
        job.models = chain.specs;
        job.sites = chain.sites;
        job.seed = self.model.seed();
        job.model_channel = self.features.channel();
        job.features = self.features.for_model_job(writes_audio)?;
        Ok(())
    }

    fn place(&self, job: &mut Job) -> Result<()> {
        job.mode = self.placement.map(|mode| mode.0);
        job.workers = match job.mode {
            Some(mode) => self.workers.for_mode(mode)?,
            None => self.workers.workers()?,
        };
        job.cache_limit = self.max_cache.map(|size| size.0);
        // A lazy mode takes the limit too, so that a flag can change the mode of a job file.
        ensure!(
            job.mode.is_some() || job.cache_limit.is_none(),
            "--max-cache is for an eager --placement"
        );
        Ok(())
    }

    /// The settings that tuning would change, but that this job has its own reason for.
    pub(super) fn fixed_keys(&self) -> Result<Vec<String>> {
        let mut keys = self.model.own_keys("")?;
        keys.extend(self.placement.map(|_| "workers".into()));
        Ok(keys)
    }
}
