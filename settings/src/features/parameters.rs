//! The flags that change a preset's parameters. Each suits some presets, and the rest refuse it.

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use pipeline_audio::{FeatureKind, Features, KaldiFbank, LudwigType, Window};
use pipeline_flow::preset::Preset::{self, Kaldi, Lhotse, Librosa, Ludwig, Mfcc};
use pipeline_flow::preset::name;
use serde::Deserialize;

use crate::values::one_of;

const WINDOWS: [&str; 6] = ["hamming", "hann", "blackman", "bartlett", "povey", "rectangular"];

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
enum TypeName {
    Fbank,
    Raw,
    Stft,
    StftPhase,
    GroupDelay,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
enum Norm {
    None,
    PerFile,
}

#[derive(Args, Deserialize, Debug, Clone, Default, PartialEq)]
#[command(next_help_heading = "Parameters of the features")]
#[group(skip)]
pub(super) struct ParameterFlags {
    /// ludwig: its audio type [default: fbank]
    #[arg(long, value_name = "NAME")]
    ludwig_type: Option<TypeName>,
    /// ludwig: per_file gives each column zero mean and unit variance over the clip [default: none]
    #[arg(long, value_name = "NAME")]
    norm: Option<Norm>,
    /// ludwig: what fills a clip up to --max-length [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub(super) padding_value: Option<f32>,
    /// The window's shape [default: povey; hamming for ludwig; hann for librosa]
    #[arg(long, value_name = "NAME", value_parser = one_of::<Window>(WINDOWS))]
    window: Option<Window>,
    /// ludwig, kaldi, lhotse, mfcc: the window's length [default: 0.025; 0.04 for ludwig]
    #[arg(long, value_name = "SECONDS")]
    window_seconds: Option<f64>,
    /// ludwig, kaldi, lhotse, mfcc: the step between windows [default: 0.01; 0.02 for ludwig]
    #[arg(long, value_name = "SECONDS")]
    shift_seconds: Option<f64>,
    /// ludwig, librosa: the FFT size [default: the window's length; 2048 for librosa]
    #[arg(long, value_name = "N")]
    fft_size: Option<usize>,
    /// librosa: the window's length [default: the FFT size]
    #[arg(long, value_name = "SAMPLES")]
    win_length: Option<usize>,
    /// librosa: the step between windows [default: 512]
    #[arg(long, value_name = "SAMPLES")]
    hop_length: Option<usize>,
    /// librosa: give decibels instead of power, as power_to_db does
    #[arg(long)]
    db: bool,
    /// kaldi, lhotse, mfcc, librosa: where the bands start [default: 20; 0 for librosa]
    #[arg(long, value_name = "HZ", allow_negative_numbers = true)]
    low_freq: Option<f64>,
    /// kaldi, lhotse, mfcc, librosa: where they end; 0 or less counts down from half the rate [default: 0; -400 for lhotse]
    #[arg(long, value_name = "HZ", allow_negative_numbers = true)]
    high_freq: Option<f64>,
    /// kaldi, lhotse, mfcc: keep whole windows only, instead of mirroring the ends [default: true; false for lhotse]
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    snip_edges: Option<bool>,
    /// kaldi, lhotse, mfcc: multiply the samples; Kaldi's own programs need 32768 [default: 1]
    #[arg(long, value_name = "X")]
    input_scale: Option<f32>,
    /// kaldi, lhotse, mfcc: the pre-emphasis coefficient [default: 0.97]
    #[arg(long, value_name = "X")]
    preemphasis: Option<f32>,
    /// kaldi, lhotse, mfcc: the deviation of noise added to the scaled samples [default: 0]
    #[arg(long, value_name = "X")]
    dither: Option<f32>,
    /// mfcc: the bands that the cepstra are taken of [default: 23, or --feature-dim if that is more]
    #[arg(long, value_name = "N")]
    mel_bands: Option<usize>,
    /// mfcc: the cepstral lifter, or 0 for none [default: 22]
    #[arg(long, value_name = "X")]
    lifter: Option<f32>,
    /// mfcc: replace the first cepstrum with the frame's log energy
    #[arg(long)]
    use_energy: bool,
}

impl ParameterFlags {
    pub(super) fn apply(&self, preset: Preset, features: &mut Features) -> Result<()> {
        self.check(preset)?;
        if let Some(kind) = self.ludwig_type() {
            features.kind = Features::ludwig_type(kind).kind;
        }
        match &mut features.kind {
            FeatureKind::LudwigFbank(ludwig) | FeatureKind::Ludwig(_, ludwig) => {
                set(&mut ludwig.window, self.window);
                set(&mut ludwig.window_s, self.window_seconds);
                set(&mut ludwig.shift_s, self.shift_seconds);
                set(&mut ludwig.padding_value, self.padding_value);
                ludwig.fft_points = self.fft_size;
                ludwig.normalize = self.norm == Some(Norm::PerFile);
            }
            FeatureKind::KaldiFbank(fbank) => self.apply_kaldi(fbank),
            FeatureKind::KaldiMfcc(mfcc) => {
                self.apply_kaldi(&mut mfcc.fbank);
                set(&mut mfcc.lifter, self.lifter);
                mfcc.use_energy = self.use_energy;
            }
            FeatureKind::LibrosaMel(mel) => {
                set(&mut mel.window, self.window);
                set(&mut mel.fft_points, self.fft_size);
                set(&mut mel.hop_length, self.hop_length);
                set(&mut mel.low_hz, self.low_freq);
                set(&mut mel.high_hz, self.high_freq);
                mel.window_length = self.win_length;
                mel.decibels = self.db;
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn apply_mel_bands(&self, features: &mut Features) {
        if let FeatureKind::KaldiMfcc(mfcc) = &mut features.kind {
            set(&mut mfcc.fbank.bands, self.mel_bands);
        }
    }

    fn apply_kaldi(&self, fbank: &mut KaldiFbank) {
        set(&mut fbank.snip_edges, self.snip_edges);
        set(&mut fbank.low_hz, self.low_freq);
        set(&mut fbank.high_hz, self.high_freq);
        set(&mut fbank.input_scale, self.input_scale);
        set(&mut fbank.frames.window, self.window);
        set(&mut fbank.frames.window_s, self.window_seconds);
        set(&mut fbank.frames.shift_s, self.shift_seconds);
        set(&mut fbank.frames.preemphasis, self.preemphasis);
        set(&mut fbank.frames.dither, self.dither);
    }

    fn check(&self, preset: Preset) -> Result<()> {
        const KALDI: &[Preset] = &[Kaldi, Lhotse, Mfcc];
        let framing: [(&str, bool, &[Preset]); 4] = [
            ("window", self.window.is_some(), &[Ludwig, Kaldi, Lhotse, Mfcc, Librosa]),
            ("window-seconds", self.window_seconds.is_some(), &[Ludwig, Kaldi, Lhotse, Mfcc]),
            ("shift-seconds", self.shift_seconds.is_some(), &[Ludwig, Kaldi, Lhotse, Mfcc]),
            ("fft-size", self.fft_size.is_some(), &[Ludwig, Librosa]),
        ];
        let others: [(&str, bool, &[Preset]); 15] = [
            ("ludwig-type", self.ludwig_type.is_some(), &[Ludwig]),
            ("norm", self.norm.is_some(), &[Ludwig]),
            ("padding-value", self.padding_value.is_some(), &[Ludwig]),
            ("win-length", self.win_length.is_some(), &[Librosa]),
            ("hop-length", self.hop_length.is_some(), &[Librosa]),
            ("db", self.db, &[Librosa]),
            ("low-freq", self.low_freq.is_some(), &[Kaldi, Lhotse, Mfcc, Librosa]),
            ("high-freq", self.high_freq.is_some(), &[Kaldi, Lhotse, Mfcc, Librosa]),
            ("snip-edges", self.snip_edges.is_some(), KALDI),
            ("input-scale", self.input_scale.is_some(), KALDI),
            ("preemphasis", self.preemphasis.is_some(), KALDI),
            ("dither", self.dither.is_some(), KALDI),
            ("mel-bands", self.mel_bands.is_some(), &[Mfcc]),
            ("lifter", self.lifter.is_some(), &[Mfcc]),
            ("use-energy", self.use_energy, &[Mfcc]),
        ];
        for (flag, is_given, presets) in framing.iter().chain(&others) {
            if *is_given && !presets.contains(&preset) {
                let names: Vec<_> = presets.iter().copied().map(name).collect();
                let given = name(preset);
                bail!(
                    "--{flag} means nothing for {given}; it is for --features {}",
                    names.join("|")
                );
            }
        }
        match framing.iter().find(|(_, is_given, _)| *is_given) {
            Some((flag, ..)) if self.ludwig_type == Some(TypeName::Raw) => {
                bail!("--{flag} means nothing for --ludwig-type raw, which has no frames")
            }
            _ => Ok(()),
        }
    }

    fn ludwig_type(&self) -> Option<LudwigType> {
        match self.ludwig_type? {
            TypeName::Fbank => None,
            TypeName::Raw => Some(LudwigType::Raw),
            TypeName::Stft => Some(LudwigType::Stft),
            TypeName::StftPhase => Some(LudwigType::StftPhase),
            TypeName::GroupDelay => Some(LudwigType::GroupDelay),
        }
    }
}

fn set<T>(parameter: &mut T, flag: Option<T>) {
    if let Some(value) = flag {
        *parameter = value;
    }
}
