//! The flags of `bench placement`, and the settings and sizes that follow from them.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pipeline_flow::{Decoding, Flow, Input, Layout, Mode, Sink, Source, StepSpec};
use pipeline_operators::{Device, LoadedSteps, ModelSpec};
use pipeline_record::units::counted;
use pipeline_settings::{
    BatchSize, Chain, ChannelName, ColumnFlags, Copies, Count, FRAME_FLAGS, FeaturesOn, StepFlags,
    Streams, Threads, VoiceFlag, hiding, setting,
};
use pipeline_stage::protocol::ModelInfo;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::flags::{ModeFlags, RowCount, TrialFlags};
use crate::model;

const DEFAULT_MODEL: &str = "whisper";
/// The bound: the rows are in the model's process before the clock starts.
pub(super) const MODEL_ONLY: &str = "model_only";
/// The rows of a trial are drawn from so many at the input's start.
const READ_ROWS: usize = 4096;

// `None` is the bound.
setting!(pub(super) ModeName(Option<Mode>) = parse_mode);

fn parse_mode(text: &str) -> Result<Option<Mode>, String> {
    let names = || String::from_iter(Mode::all().map(|mode| format!(", {mode}")));
    let mode = (text.trim() != MODEL_ONLY).then(|| text.trim().parse()).transpose();
    mode.map_err(|_| format!("the modes are {MODEL_ONLY}{}", names()))
}

/// Measure a model, or any steps, under each placement of decoding, features and inference
#[derive(Args, Deserialize)]
#[command(mut_args = hiding(&[FRAME_FLAGS]))]
#[command(after_help = "\
Lists are crossed with each other and with the modes. With none, every mode is run, and then one \
setting at a time is varied. The model is whisper unless --model or --step is given.

Examples:
  pipeline bench placement clips/ --model openai/whisper-tiny --quick
  pipeline bench placement clips/ --weights random --forced-length 32 --batch-size 1,64,256 --modes lazy_local
  pipeline bench placement job.toml --modes lazy_local,lazy_cluster
  pipeline bench placement prompts.txt --model python:voices:Speaker --replicas 1,2,4 --json")]
pub(crate) struct Flags {
    /// A folder of audio, a manifest, prompts or any table; or a .toml job, for its input and its steps
    #[arg(required = true)]
    pub(super) input: Vec<PathBuf>,
    /// Take only the input's first rows, for a flow that Python measures
    #[arg(long, hide = true)]
    limit: Option<usize>,
    /// End with this filter, as `pipeline run` does
    #[arg(long = "where", value_name = "SQL")]
    filter: Option<String>,
    /// Run only these: model_only, and lazy_ or eager_ with local, feed, cluster or split
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub(super) modes: Vec<ModeName>,
    #[command(flatten)]
    pub(super) effort: TrialFlags,

    /// Use INPUT's first N rows [default: 32 on a CPU, or more for quick steps; on a GPU 16 batches, or 2 of speech]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    pub(super) n_samples: Option<RowCount>,
    /// Passes over the rows in each trial [default: enough for 3 seconds]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    pub(super) epochs: Option<Count<1_000_000>>,
    /// Average the channels, or take one, counted from 0
    #[arg(long, value_name = "mean|N", default_value = "mean", help_heading = "Workload")]
    pub(super) channel: ChannelName,

    /// Where the model computes: auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    pub(super) device: Vec<Device>,
    /// Where its features are computed [default: cpu]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    pub(super) features_on: Vec<FeaturesOn>,
    /// The most rows in a batch [default: the model's]
    #[arg(long, alias = "batch-sizes", value_name = "N,…", value_delimiter = ',')]
    #[arg(help_heading = "Placement")]
    pub(super) batch_size: Vec<BatchSize>,
    /// Model processes wherever the model runs [default: 1, or one for each GPU]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    pub(super) replicas: Vec<Copies>,
    /// Batches that each process works on at once [default: the model's]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    pub(super) streams: Vec<Streams>,
    /// Threads, which local workers divide among them [default: one for each core]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    pub(super) threads: Option<Threads>,
    #[command(flatten)]
    pub(super) room: ModeFlags,

    #[command(flatten)]
    pub(super) columns: ColumnFlags,
    #[command(flatten)]
    pub(super) steps: StepFlags,
    #[command(flatten)]
    pub(super) voices: VoiceFlag,
}

/// One value of a swept flag.
#[derive(Clone, Copy)]
pub(super) enum Setting {
    Device(Device),
    FeaturesOn(FeaturesOn),
    BatchSize(usize),
    Replicas(usize),
    Streams(usize),
}

impl Setting {
    pub(super) fn apply(self, spec: &mut ModelSpec) {
        match self {
            Self::Device(device) => spec.device = device,
            Self::FeaturesOn(place) => spec.features_on_device = place == FeaturesOn::Gpu,
            Self::BatchSize(size) => spec.batch_size = Some(size),
            Self::Replicas(count) => spec.replicas = Some(count),
            Self::Streams(count) => spec.streams = Some(count),
        }
    }

    /// Its keyword in Python, and its value.
    pub(super) fn keyword(self) -> (&'static str, Value) {
        match self {
            Self::Device(device) => ("device", json!(device)),
            Self::FeaturesOn(place) => ("features_on", json!(place)),
            Self::BatchSize(size) => ("batch_size", json!(size)),
            Self::Replicas(count) => ("replicas", json!(count)),
            Self::Streams(count) => ("streams", json!(count)),
        }
    }

    /// As it follows a mode in a name.
    pub(super) fn phrase(self) -> String {
        match self {
            Self::Device(device) => format!(", {device}"),
            Self::FeaturesOn(FeaturesOn::Cpu) => ", features on cpu".into(),
            Self::FeaturesOn(FeaturesOn::Gpu) => ", features on gpu".into(),
            Self::BatchSize(size) => format!(", batch {size}"),
            Self::Replicas(count) => format!(", {}", counted(count as u64, "replica")),
            Self::Streams(count) => format!(", {}", counted(count as u64, "stream")),
        }
    }
}

impl Flags {
    /// The steps, with these `settings` for every model that has none of its own.
    pub(super) fn chain(&self, settings: &[Setting]) -> Result<Chain> {
        self.steps.chain_or(DEFAULT_MODEL, |spec| {
            settings.iter().for_each(|setting| setting.apply(spec));
            spec.halves_batch = false;
            // A trial repeats its rows, and no result may be reused.
            model::add_default_options(spec, &[("voice_cache", "false")]);
        })
    }

    pub(super) fn flow(&self, chain: &Chain) -> Result<Flow> {
        let source = Source {
            columns: self.columns.columns()?,
            voices: self.voices.voice.clone(),
            channel: self.channel.0,
            ..Source::new(Input::of_paths(self.input.clone()))
        };
        let steps = chain.steps().into_iter().chain(self.filter.clone().map(StepSpec::Where));
        Ok(Flow { seed: self.steps.models.seed(), ..Flow::new(source, steps, Sink::Rows) })
    }

    /// The lists of settings, with `auto` as the best device that there is.
    pub(super) fn sweeps(&self, best_device: Device) -> [Vec<Setting>; 5] {
        let settled = |&device| if device == Device::Auto { best_device } else { device };
        let mut devices = Vec::from_iter(self.device.iter().map(settled).map(Setting::Device));
        if devices.is_empty() {
            devices.push(Setting::Device(best_device));
        }
        [
            devices,
            self.features_on.iter().copied().map(Setting::FeaturesOn).collect(),
            self.batch_size.iter().map(|size| Setting::BatchSize(size.0)).collect(),
            self.replicas.iter().map(|count| Setting::Replicas(count.0)).collect(),
            self.streams.iter().map(|count| Setting::Streams(count.0)).collect(),
        ]
    }

    /// How many of the input's first rows the trials' rows are drawn from.
    pub(super) fn rows_to_read(&self) -> usize {
        self.n_samples.map_or(READ_ROWS, usize::from).min(self.limit.unwrap_or(usize::MAX))
    }

    pub(super) fn modes(&self) -> impl Iterator<Item = Option<Mode>> {
        let is_quick = |mode: Mode| mode.decoding == Decoding::Lazy || mode.layout == Layout::Local;
        [None].into_iter().chain(Mode::all().map(Some)).filter(move |&mode| match self.modes[..] {
            [] => !self.effort.quick || mode.is_none_or(is_quick),
            _ => self.modes.contains(&ModeName(mode)),
        })
    }

    /// A trial repeats its rows until it takes about this long.
    pub(super) fn trial_s(&self) -> f64 {
        self.effort.usual_or_quick(3.0, 0.5)
    }

    /// How many different rows a trial has at least.
    pub(super) fn rows_for(&self, steps: &LoadedSteps) -> usize {
        let usual = self.effort.usual_or_quick(32, 8);
        let Some((spec, &ModelInfo { batch_size, streams, .. })) = steps.models().next() else {
            return self.n_samples.map_or(usual, usize::from);
        };
        let most_on_gpu = self.effort.usual_or_quick(READ_ROWS, 512);
        if let Some(rows) = self.n_samples {
            rows.0
        } else if spec.device == Device::Cpu {
            let largest = self.batch_size.iter().map(|size| size.0).max().unwrap_or(0);
            let streams = self.streams.iter().map(|count| count.0).max().unwrap_or(streams);
            let replicas = self.replicas.iter().map(|count| count.0).max().unwrap_or(1);
            usual.max(largest * streams * replicas)
        } else if steps.models().any(|(_, info)| info.makes_audio.is_some()) {
            // Speech takes far longer for each row.
            (2 * batch_size * streams * spec.replicas.unwrap_or(1)).clamp(8, most_on_gpu)
        } else {
            (16 * batch_size).clamp(128, most_on_gpu)
        }
    }
}
