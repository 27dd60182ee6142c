//! The settings of a model's weights, its options and its batches.

use std::time::Duration;

use clap::{Args, ValueEnum};
use pipeline_stage::{ModelSpec, Precision};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::keys::text_of;
use crate::setting;
use crate::values::Count;

/// The flags for models that transcribe.
pub const TRANSCRIPT_FLAGS: &[&str] = &["language", "timestamps"];
/// The flags for models that make pictures or videos.
pub const FRAME_FLAGS: &[&str] =
    &["width", "height", "num-frames", "fps", "guidance-scale", "negative-prompt"];

type Amount = Count<{ 1 << 20 }>;

#[derive(Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Weights {
    Real,
    Random,
}

setting!(
    #[derive(Copy)]
    Dtype(Precision) = str::parse::<Precision>
);
setting!(
    #[derive(Copy, Serialize)]
    Seconds(f64) = parse_seconds
);
setting!(
    #[derive(Copy, Serialize)]
    FrameRate(f64) = parse_fps
);
setting!(
    #[derive(Copy, Serialize)]
    Scale(f64) = parse_scale
);
setting!(NamedValue((String, String)) = parse_option);

#[derive(Args, Deserialize, Clone, Default, PartialEq)]
#[command(next_help_heading = "Model")]
#[group(skip)]
pub(super) struct OptionFlags {
    /// Random weights need no network, and are for timing only [default: real]
    #[arg(long, value_name = "NAME")]
    weights: Option<Weights>,
    /// f32, f16 or bf16 [default: f32 on a CPU, and half precision on a GPU]
    #[arg(long, value_name = "NAME")]
    dtype: Option<Dtype>,
    #[command(flatten)]
    named: NamedOptions,
    /// Any other option of a model's, such as task=translate; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    option: Vec<NamedValue>,
    /// The most audio in a batch, with each row counted as its longest
    #[arg(long, value_name = "SECONDS")]
    batch_seconds: Option<Seconds>,
    /// The same for text, at four bytes to a token
    #[arg(long, value_name = "N")]
    batch_tokens: Option<Count<{ 1 << 30 }>>,
    /// How long an idle model waits for a batch to fill [default: 50]
    #[arg(long, value_name = "MS")]
    max_wait: Option<Count<3_600_000, 0>>,
    /// Restart a model that shows no progress for this long [default: 300]
    #[arg(long, value_name = "SECONDS")]
    model_timeout: Option<Seconds>,
}

/// The options that have flags of their own. A model knows each by its field's name.
#[derive(Args, Serialize, Deserialize, Clone, Default, PartialEq)]
#[group(skip)]
struct NamedOptions {
    /// The language that is spoken, as a code such as en [default: detected for each row]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Add `segments`: the text in parts, with the times of each
    #[arg(long)]
    timestamps: bool,
    /// A diffusion model's sampling steps
    #[arg(long, value_name = "N")]
    #[arg(visible_alias = "num-inference-steps")]
    steps: Option<Amount>,
    /// The width of a picture or video
    #[arg(long, value_name = "PIXELS")]
    width: Option<Amount>,
    /// Its height
    #[arg(long, value_name = "PIXELS")]
    height: Option<Amount>,
    /// A video's length; 1 makes a picture
    #[arg(long, value_name = "N")]
    num_frames: Option<Amount>,
    /// A video's frames a second
    #[arg(long, value_name = "RATE")]
    fps: Option<FrameRate>,
    /// How strongly a picture or video is steered by its prompt
    #[arg(long, value_name = "SCALE")]
    guidance_scale: Option<Scale>,
    /// What it is steered away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// The most speech to make for each row
    #[arg(long, value_name = "SECONDS")]
    seconds: Option<Seconds>,
    /// How strongly speech is steered by its text
    #[arg(long, value_name = "SCALE")]
    text_guidance: Option<Scale>,
    /// How strongly speech is steered by its voice
    #[arg(long, value_name = "SCALE")]
    speaker_guidance: Option<Scale>,
    /// VibeVoice's diffusion steps for each frame
    #[arg(long, value_name = "N")]
    ddpm_steps: Option<Amount>,
    /// How strongly VibeVoice is steered by its prompt
    #[arg(long, value_name = "SCALE")]
    cfg_scale: Option<Scale>,
    /// How freely tokens are drawn; 0 takes the likeliest
    #[arg(long, value_name = "T")]
    temperature: Option<Scale>,
    /// Draw among the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P")]
    top_p: Option<Scale>,
    /// Draw among this many of the likeliest tokens
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// What is said in the --voice recording, for a model that needs to know
    #[arg(long, value_name = "TEXT")]
    voice_text: Option<String>,
    /// The most tokens or frames to generate for each row
    #[arg(long, value_name = "N")]
    #[serde(rename(serialize = "max_new_tokens"))]
    max_new: Option<Amount>,
    /// Generate exactly this many tokens or frames, for timing
    #[arg(long, value_name = "N")]
    forced_length: Option<Amount>,
}

impl OptionFlags {
    /// Changes what these flags give, and leaves the rest.
    pub(super) fn apply(&self, spec: &mut ModelSpec) {
        spec.options.extend(self.option.iter().map(|option| option.0.clone()));
        for (name, value) in json!(self.named).as_object().into_iter().flatten() {
            let text = text_of(value).or((*value == Value::Bool(true)).then(|| "true".into()));
            spec.options.extend(text.map(|text| (name.clone(), text)));
        }
        if let Some(weights) = self.weights {
            spec.random_weights = weights == Weights::Random;
        }
        spec.precision = self.dtype.map(|dtype| dtype.0).or(spec.precision);
        spec.batch_seconds = self.batch_seconds.map(|seconds| seconds.0).or(spec.batch_seconds);
        spec.batch_tokens = self.batch_tokens.map(usize::from).or(spec.batch_tokens);
        if let Some(Count(milliseconds)) = self.max_wait {
            spec.max_wait = Duration::from_millis(milliseconds as u64);
        }
        spec.timeout =
            self.model_timeout.map_or(spec.timeout, |time| Duration::from_secs_f64(time.0));
    }
}

fn parse_option(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.replace('-', "_"), value.into()))
}

fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (1e-3..=1e7).contains(seconds));
    // Jobs store these as whole nanoseconds, and compare them when they resume.
    let rounded = seconds.map(|seconds| Duration::from_secs_f64(seconds).as_nanos() as f64 / 1e9);
    rounded.ok_or("expected seconds, from 0.001 to 10000000")
}

fn parse_fps(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.01..=1000.0).contains(rate));
    rate.ok_or("expected a number, from 0.01 to 1000")
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale: &f64| scale.is_finite() && *scale >= 0.0);
    scale.ok_or("expected a number, 0 or more")
}
