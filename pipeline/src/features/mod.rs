//! The flags that say what to compute from each clip.

mod parameters;

use anyhow::Result;
use clap::{Args, ValueEnum};
use pipeline_operators::{Channel, FeatureKind, Features};

use self::parameters::ParameterFlags;

/// What Ludwig's lazy-decode benchmark uses.
const LUDWIG_BENCHMARK_DIM: usize = 8;
const LUDWIG_BENCHMARK_LENGTH: usize = 23;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Preset {
    Waveform,
    Ludwig,
    Kaldi,
    Lhotse,
    Mfcc,
    Whisper,
    Librosa,
}

#[derive(Clone, Copy, PartialEq)]
enum SampleRate {
    Native,
    Hertz(u32),
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Features")]
#[group(skip)]
pub(crate) struct FeatureFlags {
    /// What to compute [default: kaldi; ludwig in a benchmark with no INPUT]
    #[arg(long, value_name = "NAME")]
    features: Option<Preset>,
    /// Mel bands, or cepstra for mfcc [default: 80; 13 for mfcc; 8 in a benchmark with no INPUT]
    #[arg(long, value_name = "N")]
    feature_dim: Option<usize>,
    /// Keep at most this many frames of each clip; ludwig also pads to it [default: all; 23 in a benchmark with no INPUT]
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// Resample to this rate [default: 16000; native for ludwig, and for samples that a model or a job made]
    #[arg(long, value_name = "HZ|native", value_parser = parse_sample_rate)]
    sample_rate: Option<SampleRate>,
    /// Average the channels, or take one, counted from 0 [default: mean; 0 for ludwig]
    #[arg(long, value_name = "mean|N", value_parser = parse_channel)]
    channel: Option<Channel>,
    #[command(flatten)]
    parameters: ParameterFlags,
}

impl FeatureFlags {
    pub(crate) fn are_given(&self) -> bool {
        *self != Self::default()
    }

    /// `None` leaves the choice to the job.
    pub(crate) fn for_job(&self, writes_audio: bool) -> Result<Option<Features>> {
        let default = if writes_audio { Preset::Waveform } else { Preset::Kaldi };
        self.are_given().then(|| self.stored(default)).transpose()
    }

    pub(crate) fn names_a_rate(&self) -> bool {
        self.sample_rate.is_some()
    }

    pub(crate) fn channel(&self) -> Channel {
        self.channel.unwrap_or(Channel::Mean)
    }

    /// With a model, `--channel` is what that hears, and asks for no features by itself.
    pub(crate) fn for_model_job(&self, writes_samples: bool) -> Result<Option<Features>> {
        let asks = writes_samples && self.are_given()
            || *self != Self { channel: self.channel, ..Self::default() };
        let has_bands = self.feature_dim.is_some() || self.parameters != ParameterFlags::default();
        let default = if has_bands { Preset::Kaldi } else { Preset::Waveform };
        asks.then(|| self.stored(default)).transpose()
    }

    /// With no input, the defaults are those of Ludwig's benchmark.
    pub(crate) fn for_benchmark(&self, has_input: bool) -> Result<Features> {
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
        let preset = self.features.unwrap_or(default);
        let mut features = match preset {
            Preset::Waveform => Features::waveform(),
            Preset::Ludwig => Features::ludwig(),
            Preset::Kaldi => Features::kaldi(),
            Preset::Lhotse => Features::lhotse(),
            Preset::Mfcc => Features::mfcc(),
            Preset::Whisper => Features::whisper(),
            Preset::Librosa => Features::librosa(),
        };
        features.channel = self.channel.unwrap_or(features.channel);
        features.sample_rate = match self.sample_rate {
            Some(SampleRate::Hertz(rate)) => Some(rate),
            Some(SampleRate::Native) => None,
            None => features.sample_rate,
        };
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

fn parse_sample_rate(text: &str) -> Result<SampleRate, &'static str> {
    match text {
        "native" => Ok(SampleRate::Native),
        _ => text
            .parse()
            .map(SampleRate::Hertz)
            .map_err(|_| "expected a rate in Hz, such as 16000, or `native`"),
    }
}

pub(crate) fn parse_channel(text: &str) -> Result<Channel, &'static str> {
    match text {
        "mean" => Ok(Channel::Mean),
        _ => text
            .parse()
            .map(Channel::Index)
            .map_err(|_| "expected `mean`, or a channel's number from 0"),
    }
}
