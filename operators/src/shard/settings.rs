//! The settings that decide a job's result. They are stored, and a resumed job must match them.

use std::collections::BTreeSet;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use pipeline_audio::{AudioFormat, Channel, FeatureKind, Features};
use pipeline_datasets::input::{Needs, ReadOptions};
use pipeline_datasets::output::Media;
use pipeline_datasets::output::table::OUTPUT_FRAMES;
use pipeline_stage::Precision;
use pipeline_stage::secrets::hide_urls;
use serde::{Deserialize, Serialize};

use super::named_steps::NamedSteps;
use super::options::{Digest, Options};
use crate::chain::Chain;
use crate::error::{Error, Result};
use crate::steps::infer::Infer;
use crate::voice::Voices;
use pipeline_flow::{Format, Output, Source};

/// The flags that a refusal may name, as far as `--model`.
const UP_TO_MODEL: usize = 13;

/// A field that is added needs a default under which older jobs resume.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) features: Features,
    pub(crate) format: Format,
    pub(crate) audio_format: Option<AudioFormat>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) embed_media: bool,
    /// The condition of the last step, if that is a filter. The other SQL steps are among `steps`.
    #[serde(rename = "where")]
    pub(crate) filter: Option<String>,
    /// Only in a job file, and only if `filter` is shown there without the secret of a URL in it.
    #[serde(rename = "secret_digests", default, skip_serializing_if = "Option::is_none")]
    pub(super) filter_digest: Option<Digest>,
    audio_column: Option<String>,
    text_column: Option<String>,
    id_column: Option<String>,
    #[serde(default, skip_serializing_if = "ReadOptions::is_default")]
    reading: ReadOptions,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    models: Vec<ModelSettings>,
    #[serde(default, skip_serializing_if = "NamedSteps::is_empty")]
    pub(crate) steps: NamedSteps,
    #[serde(default, skip_serializing_if = "Voices::is_empty")]
    voices: Voices,
    /// Neither features nor audio are written, so `features` means nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_table_only: bool,
    /// Each row's file is the picture or video that a model made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) writes_frames: bool,
}

/// What decides a model's output, up to rounding. Its placement may change between runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct ModelSettings {
    name: String,
    /// `random`, `real`, or a digest where the model gives one.
    weights: String,
    #[serde(flatten)]
    options: Options,
    dtype: Option<Precision>,
    channel: Channel,
    seed: u64,
    /// With their types, and the rate of any audio.
    outputs: serde_json::Value,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    makes_rows: bool,
}

impl ModelSettings {
    fn of(Infer { spec, info, seed, .. }: &Infer, channel: Channel) -> Self {
        let weights =
            if spec.random_weights { "random" } else { info.revision.as_deref().unwrap_or("real") };
        Self {
            name: spec.name.clone(),
            weights: weights.into(),
            options: Options::new(&spec.options),
            dtype: spec.precision,
            channel,
            seed: *seed,
            outputs: serde_json::json!([info.outputs, info.makes_audio]),
            makes_rows: info.makes_rows,
        }
    }
}

/// The features to use: those `stored` in an input if there are any, which `asked` must then equal.
pub fn stored_features(
    stored: Option<&serde_json::Value>,
    asked: Option<Features>,
) -> Result<Option<Features>> {
    let Some(stored) = stored else { return Ok(asked) };
    let stored = Features::deserialize(stored)
        .map_err(|error| Error::Settings(format!("the input's features are unknown: {error}")))?;
    let Some(asked) = asked else { return Ok(Some(stored)) };
    if Needs::can_stand_for(&stored, &asked) {
        return Ok(Some(stored));
    }
    let mut held = stored.to_string();
    let mut wanted = asked.to_string();
    if held == wanted {
        (held, wanted) = (format!("{:?}", stored.kind), format!("{:?}", asked.kind));
    }
    Err(Error::Settings(format!(
        "the input holds features already ({held}), so it can't give others ({wanted})"
    )))
}

impl Settings {
    pub(crate) fn of(
        source: &Source,
        output: &Output,
        chain: &Chain,
        voices: Voices,
        mut stored: Option<&serde_json::Value>,
    ) -> Result<Self> {
        if let Some(heard) = chain.file_features() {
            stored_features(stored, Some(heard.clone()))?;
        }
        let is_waveform =
            output.features.as_ref().is_none_or(|features| features.kind == FeatureKind::Waveform);
        if output.embed_media && output.format != Format::Parquet {
            return Err(Error::Settings("--embed-media is for --format parquet".into()));
        }
        let writes_frames = chain.makes_frames();
        let has_subtitles = output.format.has_subtitles();
        if has_subtitles && (output.audio_format.is_some() || chain.makes_audio() || writes_frames)
        {
            return Err(Error::Settings("subtitles are for the recordings that a job reads, so it can't write audio or video too; have one job write those, and another read its folder".into()));
        }
        if writes_frames
            && (output.features.is_some()
                || output.audio_format.is_some()
                || output.format.export().is_some())
        {
            return Err(Error::Settings("a model here makes pictures or videos, which are written with --format parquet or webdataset, and with no features or audio".into()));
        }
        let writes_audio = output.format.has_audio_files()
            || output.embed_media && !writes_frames
            || chain.makes_audio() && is_waveform;
        let audio_format = output.audio_format.or(writes_audio.then_some(AudioFormat::Wav));
        let is_table_only =
            (!chain.has_only_filters() || source.columns.are_prompts || has_subtitles)
                && output.features.is_none()
                && audio_format.is_none()
                && (output.format == Format::Parquet || writes_frames || has_subtitles);
        let mut default =
            if audio_format.is_some() { Features::waveform() } else { Features::kaldi() };
        if chain.makes_audio() {
            (stored, default.sample_rate) = (None, None);
        } else if source.columns.are_prompts && !is_table_only {
            return Err(Error::Settings("the rows are prompts and no model makes audio, so there are no features or audio to write".into()));
        }
        let features = stored_features(stored, output.features.clone())?.unwrap_or(default);
        features.validate().map_err(|error| Error::Settings(error.to_string()))?;
        if audio_format.is_some() && features.kind != FeatureKind::Waveform {
            return Err(Error::Settings(format!("audio files hold a waveform, not {features}")));
        }
        Ok(Self {
            features,
            format: output.format,
            audio_format,
            embed_media: output.embed_media,
            filter: chain.last_condition().map(|condition| condition.trim().into()),
            filter_digest: None,
            audio_column: source.columns.audio.clone(),
            text_column: source.columns.text.clone(),
            id_column: source.columns.id.clone(),
            reading: source.columns.options.clone(),
            models: chain.models().map(|infer| ModelSettings::of(infer, source.channel)).collect(),
            steps: NamedSteps::of(chain)?,
            voices,
            is_table_only,
            writes_frames,
        })
    }

    /// What a job file holds.
    pub(crate) fn stored(&self) -> serde_json::Value {
        let filter = self.filter.as_deref().map(hide_urls);
        let secret = self.filter.as_deref().filter(|_| filter != self.filter);
        serde_json::json!(Self { filter, filter_digest: secret.map(Digest::of), ..self.clone() })
    }

    /// Stored settings with their whole filter, if that is the one in `current`.
    pub(crate) fn with_filter_from(mut self, current: &Self) -> Self {
        let digest = self.filter_digest.take();
        if digest.zip(current.filter.as_ref()).is_some_and(|(digest, sql)| digest.is_of(sql)) {
            self.filter.clone_from(&current.filter);
        }
        self
    }

    /// Stored settings with the encoding in `current`, if an earlier release guessed that one.
    pub(crate) fn with_encoding_from(mut self, current: &Self) -> Self {
        self.reading.adopt_encoding(&current.reading);
        self
    }

    /// Stored settings with the outputs in `current` for the models at these places.
    pub(crate) fn with_outputs_from(mut self, current: &Self, places: &[usize]) -> Self {
        for &place in places {
            if let Some((was, is)) = self.models.get_mut(place).zip(current.models.get(place)) {
                was.outputs.clone_from(&is.outputs);
            }
        }
        self
    }

    /// Whether an input row may become several.
    pub(crate) fn splits_rows(&self) -> bool {
        self.steps.split_rows() || self.models.iter().any(|model| model.makes_rows)
    }

    pub(crate) fn has_tars(&self) -> bool {
        self.format == Format::WebDataset
    }

    /// What the rows' files may be. None, if they have features or nothing.
    pub(crate) fn media(&self) -> &'static [Media] {
        match self.audio_format {
            Some(_) => &[Media::Audio],
            None if self.writes_frames => &[Media::Image, Media::Video],
            None => &[],
        }
    }

    /// Whether those files lie loose in the folder.
    pub(crate) fn has_media(&self) -> bool {
        !self.media().is_empty() && !self.has_tars() && !self.embed_media
    }

    /// Whether audio that a model makes at `rate` goes to loose files, neither cut nor resampled.
    pub(crate) fn writes_as_made(&self, rate: Option<u32>) -> bool {
        let Features { max_length, sample_rate, .. } = self.features;
        rate.is_some() && self.has_media() && max_length.is_none() && sample_rate.or(rate) == rate
    }

    /// That of the media file of a row of the output.
    pub(crate) fn extension(&self, table: &RecordBatch, row: usize) -> Option<&'static str> {
        let count = || table[OUTPUT_FRAMES].as_primitive::<Int64Type>().value(row) as usize;
        let of_frames = self.writes_frames.then(|| pipeline_video::extension(count()));
        of_frames.or(self.audio_format.map(|format| format.extension()))
    }

    /// Each flag that differs from `earlier`, with both values. Empty only if they are equal, but
    /// for their secrets.
    pub(crate) fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let pairs = earlier.flags().into_iter().zip(self.flags());
        // With another model, all that is said of models differs.
        let has_same_models = self
            .models
            .iter()
            .map(|model| &model.name)
            .eq(earlier.models.iter().map(|model| &model.name));
        let mut changes: Vec<_> = pairs
            .take(if has_same_models { usize::MAX } else { UP_TO_MODEL })
            .filter(|(was, is)| was != is)
            .map(|((flag, was), (_, is))| format!("{flag} was {was}, and is now {is}"))
            .chain(self.steps.change_from(&earlier.steps))
            .chain(self.reading.changes_from(&earlier.reading))
            .collect();
        if changes.is_empty() && self != earlier {
            let was = &earlier.features.kind;
            let is = &self.features.kind;
            changes.push(format!("the features were {was:?}, and are now {is:?}"));
        }
        changes
    }

    /// The names of the options whose secret has changed since `earlier`, as a rotated key has.
    pub(crate) fn changed_secrets(&self, earlier: &Self) -> Vec<String> {
        let pairs = self.options().zip(earlier.options());
        let names = pairs.flat_map(|(is, was)| is.changed_secrets(was));
        Vec::from_iter(names.cloned().collect::<BTreeSet<_>>())
    }

    fn options(&self) -> impl Iterator<Item = &Options> {
        self.models.iter().map(|model| &model.options).chain(self.steps.options())
    }

    fn flags(&self) -> [(&'static str, String); 21] {
        fn shown(value: impl Serialize) -> String {
            let value = serde_json::json!(value);
            if value.is_null() { "not given".into() } else { value.to_string() }
        }
        let features = &self.features;
        let preset = features
            .to_string()
            .split([' ', ','])
            .next()
            .map(String::from)
            .filter(|_| !self.is_table_only);
        let models = |part: fn(&ModelSettings) -> String| match &self.models[..] {
            [] => "not given".into(),
            all => all.iter().map(part).collect::<Vec<_>>().join(" then "),
        };
        let channel = match features.channel {
            Channel::Index(index) => index.to_string(),
            _ => "mean".into(),
        };
        [
            ("--features", shown(preset)),
            ("--feature-dim", shown(features.dim())),
            ("--sample-rate", features.sample_rate.map_or("native".into(), shown)),
            ("--channel", channel),
            ("--max-length", shown(features.max_length)),
            ("--format", shown(self.format)),
            ("--audio-format", shown(self.audio_format)),
            ("--embed-media", shown(self.embed_media)),
            ("--where", shown(&self.filter)),
            ("--audio-column", shown(&self.audio_column)),
            ("--text-column", shown(&self.text_column)),
            ("--id-column", shown(&self.id_column)),
            ("--model", models(|model| model.name.clone())),
            ("the weights' digest", models(|model| model.weights.clone())),
            ("the models' set of options", models(|model| shown(model.options.shown()))),
            ("--dtype", models(|model| shown(model.dtype))),
            ("the models' --channel", models(|model| shown(model.channel))),
            ("--seed", models(|model| shown(model.seed))),
            ("--voice", if self.voices.is_empty() { shown(()) } else { self.voices.to_string() }),
            ("the models' list of outputs", models(|model| shown(&model.outputs))),
            ("the models' makes_rows", models(|model| shown(model.makes_rows))),
        ]
    }
}
