//! What a row asks for: the job's options, and the row's own columns over those.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Result, ensure};
use pipeline_stage::Precision;
use pipeline_stage::protocol::Row;

use super::config::Config;
use crate::options::Options;
use crate::rows;

pub(super) const SHAPE_COLUMNS: [&str; 3] = ["width", "height", "num_frames"];
pub(super) const SHIFTS: RangeInclusive<f64> = 0.01..=100.0;
const MAX_SIDE: i64 = 4096;
/// What the engine can write as MP4, either way up.
const MAX_VIDEO: (i64, i64) = (3840, 2160);
const MAX_FRAMES: i64 = 1025;
/// A little over 1920 × 1088 × 121.
const MAX_TOKENS: i64 = 1 << 18;
const MAX_STEPS: usize = 1000;
const SGLANG_NEGATIVE_PROMPT: &str = "Bright tones, overexposed, static, blurred details, \
    subtitles, style, works, paintings, images, static, overall gray, worst quality, low quality, \
    JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands, poorly drawn \
    faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, \
    three legs, many people in the background, walking backwards";

/// Whose sigmas, rounding and defaults to follow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Conventions {
    Sglang,
    Diffusers,
}

impl FromStr for Conventions {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "sglang" => Ok(Self::Sglang),
            "diffusers" => Ok(Self::Diffusers),
            _ => Err("expected sglang or diffusers"),
        }
    }
}

/// A video's size, as the model can make it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Shape {
    /// Each of these is in frames, rows and columns.
    pub(super) pixels: [i64; 3],
    pub(super) latent: [i64; 3],
    pub(super) patches: [i64; 3],
}

impl Shape {
    pub(super) fn tokens(&self) -> i64 {
        self.patches.iter().product()
    }
}

/// What each row may set for itself.
#[derive(Debug, Clone)]
pub(super) struct Request {
    /// As it was asked for, in frames, rows and columns.
    size: [i64; 3],
    pub(super) steps: usize,
    pub(super) guidance: f64,
    pub(super) negative_prompt: String,
    pub(super) fps: f64,
}

impl Request {
    fn with(&self, options: &Options) -> Result<Self> {
        let side = |name| options.within(name, 1..=MAX_SIDE);
        let steps = |name| options.within(name, 1..=MAX_STEPS);
        Ok(Self {
            size: [
                options.within("num_frames", 1..=MAX_FRAMES)?.unwrap_or(self.size[0]),
                side("height")?.unwrap_or(self.size[1]),
                side("width")?.unwrap_or(self.size[2]),
            ],
            steps: steps("steps")?.or(steps("num_inference_steps")?).unwrap_or(self.steps),
            guidance: options.within("guidance_scale", 0.0..=1000.0)?.unwrap_or(self.guidance),
            negative_prompt: options
                .get("negative_prompt")?
                .unwrap_or_else(|| self.negative_prompt.clone()),
            fps: options.within("fps", 0.01..=1000.0)?.unwrap_or(self.fps),
        })
    }

    pub(super) fn is_guided(&self) -> bool {
        self.guidance > 1.0
    }
}

pub(super) struct Settings {
    pub(super) conventions: Conventions,
    pub(super) flow_shift: f64,
    pub(super) vae_precision: Precision,
    pub(super) is_timed: bool,
    /// For rows that say nothing.
    pub(super) usual: Request,
}

impl Settings {
    pub(super) fn new(options: &Options, config: &Config) -> Result<Self> {
        let conventions = options.get("conventions")?.unwrap_or(Conventions::Sglang);
        let (guidance, negative_prompt) = match conventions {
            Conventions::Sglang => (3.0, SGLANG_NEGATIVE_PROMPT.into()),
            Conventions::Diffusers => (5.0, String::new()),
        };
        let native =
            Request { size: [81, 480, 832], steps: 50, guidance, negative_prompt, fps: 16.0 };
        let settings = Self {
            conventions,
            flow_shift: options
                .within("flow_shift", SHIFTS)?
                .unwrap_or(config.scheduler.flow_shift),
            vae_precision: options.get("vae_dtype")?.unwrap_or(Precision::F32),
            is_timed: options.get("timing")?.unwrap_or(false),
            usual: native.with(options)?,
        };
        settings.shape(&settings.usual, config).map(|_| settings)
    }

    pub(super) fn request(&self, row: &Row) -> Result<Request> {
        let numbers = ["steps", "num_inference_steps", "guidance_scale", "fps"];
        let number =
            |name: &str| (name.into(), rows::without_decimals(&rows::column(row, name)).into());
        let mut own: BTreeMap<String, String> =
            SHAPE_COLUMNS.into_iter().chain(numbers).map(number).collect();
        own.insert("negative_prompt".into(), rows::column(row, "negative_prompt"));
        own.retain(|_, value| !value.is_empty());
        self.usual.with(&Options::new(own))
    }

    /// Also returns a warning if the size had to be rounded.
    pub(super) fn shape(
        &self,
        request: &Request,
        config: &Config,
    ) -> Result<(Shape, Option<String>)> {
        let ([frames, height, width], patch) = (request.size, config.dit.patch_size);
        let (time, space) = (config.vae.time_factor(), config.vae.space_factor());
        let (tall, wide) = (space * patch[1], space * patch[2]);
        ensure!(
            height >= tall && width >= wide,
            "{width}x{height} is under the smallest size, {wide}x{tall}"
        );
        let first = i64::from(self.conventions == Conventions::Sglang);
        let patches = [(frames - first) / time + 1, height / tall, width / wide];
        let latent = std::array::from_fn(|axis| patches[axis] * patch[axis]);
        let pixels = [(latent[0] - 1) * time + 1, latent[1] * space, latent[2] * space];
        let (shape, asked) =
            (Shape { pixels, latent, patches }, format!("{width}x{height}x{frames}"));
        let (tokens, positions) = (shape.tokens(), config.dit.rope_max_seq_len);
        let ((long, short), [_, tall_side, wide_side]) = (MAX_VIDEO, pixels);
        let is_writable =
            pixels[0] == 1 || tall_side.max(wide_side) <= long && tall_side.min(wide_side) <= short;
        ensure!(is_writable, "{asked} is over the limit of {long}x{short} for a video");
        ensure!(tokens <= MAX_TOKENS, "{asked} is {tokens} tokens, over the limit of {MAX_TOKENS}");
        ensure!(
            patches.iter().all(|&count| count <= positions),
            "{asked} is over the model's {positions} positions along an axis"
        );
        let warning = (pixels != request.size).then(|| {
            let [frames, height, width] = pixels;
            format!("{asked} was rounded to {width}x{height}x{frames}, as sides are multiples of {wide} and frames one more than a multiple of {time}")
        });
        Ok((shape, warning))
    }
}
