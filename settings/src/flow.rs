//! The settings that say what a job makes and where it runs, and the flow and placement that they give.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use pipeline_audio::{AudioFormat, Features};
use pipeline_flow::{Flow, Format, Input, Mode, Output, Placement, Sink, Source, StepSpec};
use serde::Deserialize;

use crate::features::FeatureFlags;
use crate::input::ColumnFlags;
use crate::models::{Chain, ModelPlacementFlags, VoiceFlag};
use crate::steps::StepFlags;
use crate::values::{Count, Size, Time, one_of};
use crate::workers::{JobMode, WorkerFlags};

type Rows = Count<{ 1 << 20 }>;

const FORMATS: [&str; 6] = ["parquet", "webdataset", "nemo", "lhotse", "srt", "vtt"];
const AUDIO_FORMATS: [&str; 4] = ["wav", "flac", "wav24", "flac24"];

/// All of a job's flow but its input, and its placement.
#[derive(Args, Deserialize)]
#[group(skip)]
pub struct FlowFlags {
    /// The folder, or s3:// prefix, to write
    #[arg(long, short, value_name = "DIR", display_order = 0)]
    pub output: Option<PathBuf>,
    /// What to write: Parquet or tar shards, audio files with a NeMo or lhotse manifest, or subtitles for each recording
    #[arg(long, value_name = "NAME", default_value = "parquet", value_parser = one_of::<Format>(FORMATS))]
    format: Format,
    /// Write audio files instead of features [default: wav for nemo and lhotse]
    #[arg(long, value_name = "NAME", value_parser = one_of::<AudioFormat>(AUDIO_FORMATS))]
    audio_format: Option<AudioFormat>,
    /// Put audio, pictures or videos in the Parquet rows, as Hugging Face datasets reads them, instead of in _media/
    #[arg(long)]
    embed_media: bool,
    /// After all other steps, keep only the rows that meet this condition, and those that fail
    #[arg(long = "where", value_name = "SQL")]
    filter: Option<String>,
    /// How long to wait for storage that is away, or a stage that lacks disk or memory [default: 15s]
    #[arg(long, value_name = "TIME")]
    outage_wait: Option<Time>,
    /// Input rows in each shard [default: from 64, or 8 for videos, to 1024, by the input's size]
    #[arg(long, value_name = "N")]
    shard_rows: Option<Rows>,
    /// Rows decoded together, or the most in a model's batch [default: 32, or the model's]
    #[arg(long, value_name = "N")]
    batch_size: Option<Rows>,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
    /// The steps, models included.
    #[command(flatten)]
    pub steps: StepFlags,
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
}

impl FlowFlags {
    /// It ends in shards. With no `--output`, their folder is the empty path.
    pub fn flow(&self, input: Input) -> Result<Flow> {
        let steps = self.chain()?.steps();
        let output = Output {
            features: self.features(&steps)?,
            keeps_model_rate: !self.features.names_a_rate(),
            filter: self.filter.clone(),
            format: self.format,
            audio_format: self.audio_format,
            embed_media: self.embed_media,
            shard_rows: self.shard_rows.map(usize::from),
            ..Output::new(self.output.clone().unwrap_or_default())
        };
        let mut source = Source::new(input);
        source.columns = self.columns.columns()?;
        source.voices.clone_from(&self.voice.voice);
        if steps.iter().any(may_hear_audio) {
            source.channel = self.features.channel();
        }
        Ok(Flow {
            source,
            steps,
            sink: Sink::Shards(output.into()),
            seed: self.steps.models.seed(),
        })
    }

    /// Where the flow runs.
    pub fn placement(&self) -> Result<Placement> {
        let mut placement = Placement::new(match self.named_mode() {
            Some(mode) => self.workers.for_mode(mode)?,
            None => self.workers.workers()?,
        });
        // A lazy mode takes the limit too, so that a flag can change the mode of a job file.
        ensure!(
            self.placement.is_some() || self.max_cache.is_none(),
            "--max-cache is for an eager --placement"
        );
        placement.mode = self.named_mode().unwrap_or(placement.mode);
        placement.cache_limit = self.max_cache.map(|size| size.0);
        placement.models = self.chain()?.placements();
        if let Some(Count(rows)) = self.batch_size.filter(|_| placement.models.is_empty()) {
            placement.batch_size = rows;
        }
        if let Some(Time(seconds)) = self.outage_wait {
            placement.outage_wait = Duration::from_secs_f64(seconds);
        }
        Ok(placement)
    }

    /// `--placement`, if it is given.
    pub fn named_mode(&self) -> Option<Mode> {
        self.placement.map(|mode| mode.0)
    }

    fn chain(&self) -> Result<Chain> {
        let batch_size = self.batch_size.map(usize::from);
        let chain = self.steps.chain(|spec| self.model_placement.apply(spec, batch_size))?;
        ensure!(
            !chain.specs.is_empty()
                || !self.steps.models.are_given() && !self.model_placement.are_given(),
            "the model's flags need a --model"
        );
        Ok(chain)
    }

    /// What is to be written of each row's audio. `None` leaves that to the job.
    fn features(&self, steps: &[StepSpec]) -> Result<Option<Features>> {
        let writes_audio =
            self.audio_format.is_some() || self.embed_media || self.format.has_audio_files();
        match steps.iter().any(may_hear_audio) {
            true => self.features.for_model_job(writes_audio),
            false => self.features.for_job(writes_audio),
        }
    }
}

fn may_hear_audio(step: &StepSpec) -> bool {
    matches!(step, StepSpec::Model(_) | StepSpec::Use { .. })
}
