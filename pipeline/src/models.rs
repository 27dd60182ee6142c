//! The flags that name models and place them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use pipeline_bench::placement::FeaturesOn;
use pipeline_operators::{Device, ModelSpec, Precision};

use crate::flags::count_up_to;

pub(crate) const MAX_BATCH: usize = 1 << 14;
pub(crate) const MAX_COPIES: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Weights {
    Real,
    Random,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Model")]
#[group(skip)]
pub(crate) struct ModelFlags {
    /// A name such as whisper-tiny or vibevoice, a hub id, a folder or python:MODULE:CLASS; repeat it to chain models
    #[arg(long, value_name = "MODEL", visible_alias = "model-path")]
    model: Vec<String>,
    /// Random weights need no network, and are for timing only [default: real]
    #[arg(long, value_name = "NAME")]
    weights: Option<Weights>,
    /// f32, f16 or bf16 [default: f32 on a CPU, and half precision on a GPU]
    #[arg(long, value_name = "NAME")]
    dtype: Option<Precision>,
    /// The language that is spoken, as a code such as en [default: detected for each row]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Add `segments`: the text in parts, with the times of each
    #[arg(long)]
    timestamps: bool,
    /// A diffusion model's sampling steps
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    #[arg(visible_alias = "num-inference-steps")]
    steps: Option<usize>,
    /// The width of a picture or video
    #[arg(long, value_name = "PIXELS", value_parser = count_up_to(1 << 20))]
    width: Option<usize>,
    /// Its height
    #[arg(long, value_name = "PIXELS", value_parser = count_up_to(1 << 20))]
    height: Option<usize>,
    /// A video's length; 1 makes a picture
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    num_frames: Option<usize>,
    /// A video's frames a second
    #[arg(long, value_name = "RATE", value_parser = parse_fps)]
    fps: Option<f64>,
    /// How strongly a picture or video is steered by its prompt
    #[arg(long, value_name = "SCALE", value_parser = parse_scale)]
    guidance_scale: Option<f64>,
    /// What it is steered away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// The most speech to make for each row
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// How strongly speech is steered by its text
    #[arg(long, value_name = "SCALE", value_parser = parse_scale)]
    text_guidance: Option<f64>,
    /// How strongly speech is steered by its voice
    #[arg(long, value_name = "SCALE", value_parser = parse_scale)]
    speaker_guidance: Option<f64>,
    /// VibeVoice's diffusion steps for each frame
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    ddpm_steps: Option<usize>,
    /// How strongly VibeVoice is steered by its prompt
    #[arg(long, value_name = "SCALE", value_parser = parse_scale)]
    cfg_scale: Option<f64>,
    /// How freely tokens are drawn; 0 takes the likeliest
    #[arg(long, value_name = "T", value_parser = parse_scale)]
    temperature: Option<f64>,
    /// Draw among the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P", value_parser = parse_scale)]
    top_p: Option<f64>,
    /// Draw among this many of the likeliest tokens
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// What is said in the --voice recording, for a model that needs to know
    #[arg(long, value_name = "TEXT")]
    voice_text: Option<String>,
    /// The most tokens or frames to generate for each row
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    max_new: Option<usize>,
    /// Generate exactly this many tokens or frames, for timing
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    forced_length: Option<usize>,
    /// Any other option of a model's, such as task=translate; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_option)]
    option: Vec<(String, String)>,
    /// With a row's id, it gives that row's seed [default: 0, or 42 in `bench streaming` and `bench throughput`]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most audio in a batch, with each row counted as its longest
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    batch_seconds: Option<Duration>,
    /// The same for text, at four bytes to a token
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 30))]
    batch_tokens: Option<usize>,
    /// How long an idle model waits for a batch to fill [default: 50]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(..=3_600_000))]
    max_wait: Option<u64>,
    /// Restart a model that shows no progress for this long [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    model_timeout: Option<Duration>,
}

impl ModelFlags {
    pub(crate) fn are_given(&self) -> bool {
        *self != Self::default()
    }

    pub(crate) fn names_a_model(&self) -> bool {
        !self.model.is_empty()
    }

    /// As it was typed.
    pub(crate) fn first_name(&self) -> Option<&str> {
        self.model.first().map(String::as_str)
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed_or(0)
    }

    pub(crate) fn seed_or(&self, default: u64) -> u64 {
        self.seed.unwrap_or(default)
    }

    /// For a benchmark of one model on one device.
    pub(crate) fn one_or(&self, default: &str, device: Device) -> Result<ModelSpec> {
        let Ok([mut model]) = <[_; 1]>::try_from(self.specs_or(default)) else {
            bail!("this benchmark measures one model, and --model names several");
        };
        ensure!(
            self.batch_seconds.is_none() && self.batch_tokens.is_none(),
            "this benchmark sets the size of each batch, so it takes no --batch-seconds or --batch-tokens"
        );
        model.device = device;
        Ok(model)
    }

    /// The named models, or else `default`.
    pub(crate) fn specs_or(&self, default: &str) -> Vec<ModelSpec> {
        let named = [
            ("language", self.language.clone()),
            ("timestamps", self.timestamps.then(|| "true".into())),
            ("forced_length", self.forced_length.map(|length| length.to_string())),
            ("steps", self.steps.map(|steps| steps.to_string())),
            ("width", self.width.map(|pixels| pixels.to_string())),
            ("height", self.height.map(|pixels| pixels.to_string())),
            ("num_frames", self.num_frames.map(|count| count.to_string())),
            ("fps", self.fps.map(|rate| rate.to_string())),
            ("guidance_scale", self.guidance_scale.map(|scale| scale.to_string())),
            ("negative_prompt", self.negative_prompt.clone()),
            ("seconds", self.seconds.map(|it| (it.as_nanos() as f64 / 1e9).to_string())),
            ("text_guidance", self.text_guidance.map(|scale| scale.to_string())),
            ("speaker_guidance", self.speaker_guidance.map(|scale| scale.to_string())),
            ("ddpm_steps", self.ddpm_steps.map(|steps| steps.to_string())),
            ("cfg_scale", self.cfg_scale.map(|scale| scale.to_string())),
            ("temperature", self.temperature.map(|heat| heat.to_string())),
            ("top_p", self.top_p.map(|share| share.to_string())),
            ("top_k", self.top_k.map(|count| count.to_string())),
            ("voice_text", self.voice_text.clone()),
            ("max_new_tokens", self.max_new.map(|count| count.to_string())),
        ];
        let mut spec = ModelSpec::new(default);
        spec.options = self.option.iter().cloned().collect();
        spec.options
            .extend(named.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        (spec.random_weights, spec.precision) = (self.weights == Some(Weights::Random), self.dtype);
        spec.batch_seconds = self.batch_seconds.map(|seconds| seconds.as_secs_f64());
        spec.batch_tokens = self.batch_tokens;
        spec.max_wait = self.max_wait.map_or(spec.max_wait, Duration::from_millis);
        spec.timeout = self.model_timeout.unwrap_or(spec.timeout);
        match self.names_a_model() {
            true => self.model.iter().map(|name| spec.clone().renamed(name)).collect(),
            false => vec![spec],
        }
    }
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Model")]
#[group(skip)]
pub(crate) struct ModelPlacementFlags {
    /// auto, cpu, cuda for every GPU, or cuda:N [default: auto]
    #[arg(long, value_name = "NAME")]
    device: Option<Device>,
    /// cpu, or gpu to have the model compute its features on its own device [default: cpu]
    #[arg(long, value_name = "NAME", value_parser = parse_features_on)]
    features_on: Option<FeaturesOn>,
    /// Model processes, here or on each worker [default: 1, or one for each GPU]
    #[arg(long, value_name = "N", value_parser = count_up_to(MAX_COPIES))]
    replicas: Option<usize>,
    /// Batches that each process works on at once, with one copy of the weights [default: the model's]
    #[arg(long, value_name = "N", value_parser = count_up_to(MAX_COPIES))]
    streams: Option<usize>,
}

impl ModelPlacementFlags {
    pub(crate) fn are_given(&self) -> bool {
        *self != Self::default()
    }

    pub(crate) fn place(
        &self,
        mut specs: Vec<ModelSpec>,
        batch_size: Option<usize>,
    ) -> Vec<ModelSpec> {
        for spec in &mut specs {
            spec.device = self.device.unwrap_or(Device::Auto);
            spec.features_on_device = self.features_on == Some(FeaturesOn::Gpu);
            (spec.replicas, spec.streams) = (self.replicas, self.streams);
            spec.batch_size = batch_size.map(|size| size.min(MAX_BATCH));
        }
        specs
    }
}

#[derive(Args)]
#[command(next_help_heading = "Placement")]
#[group(skip)]
pub(crate) struct OneDeviceFlags {
    /// The one device to measure: auto, cpu, cuda or cuda:N
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub(crate) device: Device,
    /// Threads, which the model's processes divide among them [default: one for each core]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    pub(crate) threads: Option<usize>,
}

#[derive(Args)]
#[group(skip)]
pub(crate) struct VoiceFlag {
    /// A recording of the voice to speak in, for rows that name none; repeat it for further speakers
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    pub(crate) voice: Vec<PathBuf>,
}

pub(crate) fn parse_features_on(text: &str) -> Result<FeaturesOn, &'static str> {
    match text {
        "cpu" => Ok(FeaturesOn::Cpu),
        "gpu" | "cuda" => Ok(FeaturesOn::Gpu),
        _ => Err("expected cpu or gpu"),
    }
}

pub(crate) fn parse_text(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.into()).ok_or("expected something to say")
}

fn parse_option(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.replace('-', "_"), value.into()))
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (1e-3..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to 10000000")
}

fn parse_fps(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.01..=1000.0).contains(rate));
    rate.ok_or("expected a number, from 0.01 to 1000")
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale: &f64| scale.is_finite() && *scale >= 0.0);
    scale.ok_or("expected a number, 0 or more")
}
