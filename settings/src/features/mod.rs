//! The flags that say what to compute from each clip.

mod parameters;

use anyhow::Result;
use clap::Args;
use pipeline_audio::{Channel, FeatureKind, Features};
use pipeline_flow::preset::{self, Preset};
use serde::Deserialize;

use self::parameters::ParameterFlags;
use crate::setting;
use crate::values::{ChannelName, one_of};

/// What Ludwig's lazy-decode benchmark uses.
const LUDWIG_BENCHMARK_DIM: usize = 8;
const LUDWIG_BENCHMARK_LENGTH: usize = 23;

setting!(
    #[derive(Copy)]
    PresetName(Preset) = preset::named
);
setting!(
    /// `None` is each file's own rate.
    #[derive(Copy)]
    SampleRate(Option<u32>) = parse_sample_rate
);

/// What to compute from each clip.
#[derive(Args, Deserialize, Debug, Clone, Default, PartialEq)]
#[command(next_help_heading = "Features")]
#[group(skip)]
pub struct FeatureFlags {
    /// What to compute [default: kaldi; ludwig in a benchmark with no INPUT]
    #[arg(long, value_name = "NAME", value_parser = one_of::<PresetName>(preset::names()))]
    features: Option<PresetName>,
    /// Mel bands, or cepstra for mfcc [default: 80; 13 for mfcc; 8 in a benchmark with no INPUT]
    #[arg(long, value_name = "N")]
    feature_dim: Option<usize>,
    /// Keep at most this many frames of each clip; ludwig also pads to it [default: all; 23 in a benchmark with no INPUT]
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// Resample to this rate [default: 16000; native for ludwig, and for samples that a model or a job made]
    #[arg(long, value_name = "HZ|native")]
    sample_rate: Option<SampleRate>,
    /// Average the channels, or take one, counted from 0 [default: mean; 0 for ludwig]
    #[arg(long, value_name = "mean|N")]
    channel: Option<ChannelName>,
    #[command(flatten)]
    parameters: ParameterFlags,
}

impl FeatureFlags {
    /// Whether any of these flags is given.
    pub fn are_given(&self) -> bool {
        *self != Self::default()
    }

    /// `None` leaves the choice to the job.
    pub fn for_job(&self, writes_audio: bool) -> Result<Option<Features>> {
        let default = if writes_audio { Preset::Waveform } else { Preset::Kaldi };
        self.are_given().then(|| self.stored(default)).transpose()
    }

    /// Whether `--sample-rate` is given.
    pub fn names_a_rate(&self) -> bool {
        self.sample_rate.is_some()
    }

    /// What models hear of a file with several channels.
    pub fn channel(&self) -> Channel {
        self.channel.map_or(Channel::Mean, |channel| channel.0)
    }

    /// With a model, `--channel` is what that hears, and asks for no features by itself.
    pub fn for_model_job(&self, writes_samples: bool) -> Result<Option<Features>> {
        let asks = writes_samples && self.are_given()
            || *self != Self { channel: self.channel, ..Self::default() };
        let has_bands = self.feature_dim.is_some() || self.parameters != ParameterFlags::default();
        let default = if has_bands { Preset::Kaldi } else { Preset::Waveform };
        asks.then(|| self.stored(default)).transpose()
    }

    /// With no input, the defaults are those of Ludwig's benchmark.
    pub fn for_benchmark(&self, has_input: bool) -> Result<Features> {
        self.features(if has_input { Preset::Kaldi } else { Preset::Ludwig }, has_input)
    }

    /// A job's rows keep their own lengths, unless a value to pad them with is given.
    fn stored(&self, default: Preset) -> Result<Features> {
        let mut features = self.features(default, true)?;
        features.is_padded =
            features.fixed_length().is_some() && self.parameters.padding_value.is_some();
        Ok(features)
    }

    fn features(&self, default: Preset, has_input: bool) -> Result<Features> {
        let preset = self.features.map_or(default, |name| name.0);
        let mut features = preset::features(preset);
        features.channel = self.channel.map_or(features.channel, |channel| channel.0);
        features.sample_rate = self.sample_rate.map_or(features.sample_rate, |rate| rate.0);
        self.parameters.apply(preset, &mut features)?;

        let like_ludwig = !has_input && preset != Preset::Waveform;
        let has_bands = !matches!(features.kind, FeatureKind::Ludwig(..));
        let default_dim = (like_ludwig && has_bands).then_some(LUDWIG_BENCHMARK_DIM);
        if let Some(dim) = self.feature_dim.or(default_dim) {
            features = features.with_dim(dim)?;
        }
        // `with_dim` raises the bands to the cepstra's number, and a flag wins over that.
        self.parameters.apply_mel_bands(&mut features);
        features.max_length = self.max_length.or(like_ludwig.then_some(LUDWIG_BENCHMARK_LENGTH));
        Ok(features)
    }
}

fn parse_sample_rate(text: &str) -> Result<Option<u32>, &'static str> {
    if text == "native" {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|_| "expected a rate in Hz, such as 16000, or `native`")
}
