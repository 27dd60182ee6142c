//! Models in a row. Each hears the latest audio, and sees the columns of those before it.

use std::sync::Arc;

use datafusion::error::Result as PlanResult;
use pipeline_audio::{Channel, FeatureKind, Features};
use pipeline_datasets::Columns;
use pipeline_datasets::output::table;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{AudioInput, ModelInfo, Preset, ValueKind};

use super::Infer;
use crate::error::{Error, Result};
use crate::models::spool::SpoolOrder;
use crate::nodes::decode::Decode;
use crate::nodes::{Node, Plan};
use crate::voice::Voices;

/// The frames in Whisper's 30 s.
const WINDOW_FRAMES: usize = 3000;

/// Every option must mean something to one of the models.
pub(crate) fn check_options<'a>(models: impl Iterator<Item = &'a Infer>) -> Result<()> {
    let models: Vec<&Infer> = models.collect();
    let is_used = |name: &&String| models.iter().any(|it| it.info.used_options.contains(name));
    let unused = models.iter().flat_map(|it| it.spec.options.keys()).find(|name| !is_used(name));
    let names: Vec<&str> = models.iter().map(|it| it.spec.name.as_str()).collect();
    unused.map_or(Ok(()), |name| {
        Err(Error::Settings(format!("{name} is no option of {}", names.join(" or "))))
    })
}

fn features(
    input: &AudioInput,
    channel: Channel,
) -> std::result::Result<Features, pipeline_audio::Error> {
    let preset = match input.features {
        Preset::Waveform => Features::waveform(),
        Preset::Kaldi => Features::kaldi(),
        Preset::Lhotse => Features::lhotse(),
        Preset::Mfcc => Features::mfcc(),
        Preset::Ludwig => Features::ludwig(),
        Preset::Librosa => Features::librosa(),
        Preset::Whisper | Preset::WhisperUnpadded => Features::whisper(),
    };
    let mut features = preset.with_dim(input.dim)?;
    if let FeatureKind::WhisperMel(mel) = &mut features.kind {
        mel.is_one_window = input.features == Preset::Whisper;
    }
    (features.sample_rate, features.channel) = (Some(input.sample_rate), channel);
    features.max_length = input.voice_samples;
    features.validate().map(|()| features)
}

/// Each model, with what is decoded for it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Chain(pub(crate) Vec<(Option<Features>, Arc<Infer>)>);

impl Chain {
    /// `channel` is what models hear of the rows' own files.
    pub(crate) fn new(
        specs: Vec<ModelSpec>,
        infos: Vec<ModelInfo>,
        seed: u64,
        mut channel: Channel,
    ) -> Result<Self> {
        let media = infos.iter().flat_map(|it| [it.makes_frames, it.makes_audio.is_some()]);
        if infos.iter().any(|it| it.makes_frames) && media.filter(|&is_made| is_made).count() > 1 {
            return Err(Error::Settings(
                "a row has one file, so where a model makes frames, no more frames or audio can be made".into(),
            ));
        }
        let stage = |(spec, info): (ModelSpec, ModelInfo)| {
            let fault = |cause: String| Error::Settings(format!("{}: {cause}", spec.name));
            let is_taken = |(name, kind): &&(String, ValueKind)| {
                let is_text = name == table::TEXT && *kind == ValueKind::Text;
                !is_text
                    && table::NAMES
                        .iter()
                        .chain(&["audio", ""])
                        .any(|it| it.eq_ignore_ascii_case(name))
            };
            if let Some((name, _)) = info.outputs.iter().find(is_taken) {
                return Err(fault(format!("an output can't be named {name:?}")));
            }
            let is_odd_voice =
                |it: &AudioInput| it.voice_samples.is_some() && it.features != Preset::Waveform;
            if info.takes_audio.as_ref().is_some_and(is_odd_voice) {
                return Err(fault("a voice must be taken as a waveform".into()));
            }
            let input = info.takes_audio.as_ref().map(|input| features(input, channel));
            let input = input.transpose().map_err(|error| fault(error.to_string()))?;
            if info.makes_audio.is_some() {
                channel = Channel::Mean;
            }
            let infer = Infer { spec, info, seed, spool: None, usual_voice: None, is_timed: false };
            Ok((input, Arc::new(infer)))
        };
        specs.into_iter().zip(infos).map(stage).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &Infer> {
        self.0.iter().map(|(_, infer)| &**infer)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.models().flat_map(|it| {
            it.info.warnings.iter().map(|warning| format!("{}: {warning}", it.spec.name))
        })
    }

    /// The first model that hears or makes audio.
    fn first_with_audio(&self) -> Option<&(Option<Features>, Arc<Infer>)> {
        self.0.iter().find(|(input, infer)| input.is_some() || infer.info.makes_audio.is_some())
    }

    /// What is first decoded from the rows' own files. With none, the rows are prompts.
    pub(crate) fn file_features(&self) -> Option<&Features> {
        self.first_with_audio().filter(|(_, infer)| !infer.takes_voice())?.0.as_ref()
    }

    /// What is decoded from the voices that rows name, if they may name any.
    pub(crate) fn voice_features(&self) -> Option<&Features> {
        self.first_with_audio().filter(|(_, infer)| infer.takes_voice())?.0.as_ref()
    }

    /// How an input is to be read for these models.
    pub(crate) fn columns(&self, named: &Columns, voices: &Voices) -> Result<Columns> {
        let mut columns = named.clone();
        columns.are_prompts = !self.0.is_empty() && self.file_features().is_none();
        columns.have_voices = self.first_with_audio().is_some_and(|(_, infer)| infer.takes_voice());
        columns.default_voices = voices.locations();
        // Models after the first that makes audio take that as their voice.
        let hearers = 1 + self.models().take_while(|it| it.info.makes_audio.is_none()).count();
        let takers = self.models().take(hearers).filter(|it| it.takes_voice());
        columns.extra_voices = takers
            .filter_map(|it| Some(it.info.takes_audio.as_ref()?.extra_voices))
            .min()
            .unwrap_or(0);
        if !voices.is_empty() && !columns.have_voices {
            let cause = match self.models().any(Infer::takes_voice) {
                true => "in this chain, the voice is the audio that an earlier model heard or made",
                false => "no model here takes a voice",
            };
            return Err(Error::Settings(format!("--voice: {cause}")));
        }
        match (columns.default_voices.len(), 1 + columns.extra_voices) {
            (count, most) if count > most => Err(Error::Settings(format!(
                "--voice is given {count} times, and the model takes {most} at most"
            ))),
            _ => Ok(columns),
        }
    }

    pub(crate) fn with_usual_voice(mut self, location: Option<String>) -> Self {
        self.0.iter_mut().for_each(|(_, it)| Arc::make_mut(it).usual_voice.clone_from(&location));
        self
    }

    pub(crate) fn timed(mut self) -> Self {
        self.0.iter_mut().for_each(|(_, infer)| Arc::make_mut(infer).is_timed = true);
        self
    }

    /// If a job's own features keep no more than Whisper's window, models that take one window
    /// hear the start of a longer clip. They get the whole window, since they can take no less.
    pub(crate) fn cropped_like(mut self, written: Option<&Features>) -> Self {
        let kept = written.and_then(|features| features.max_length);
        if kept.is_some_and(|frames| frames <= WINDOW_FRAMES) {
            for heard in self.0.iter_mut().filter_map(|(features, _)| features.as_mut()) {
                if matches!(&heard.kind, FeatureKind::WhisperMel(mel) if mel.is_one_window) {
                    heard.max_length = Some(WINDOW_FRAMES);
                }
            }
        }
        self
    }

    /// If the last model makes audio at a `rate` that will do, its long clips go to that spool.
    pub(crate) fn spooling(mut self, spool: SpoolOrder, rate: Option<u32>) -> Self {
        if let Some((_, last)) = self.0.last_mut()
            && last.info.makes_audio.is_some_and(|own| rate.is_none_or(|rate| rate == own))
        {
            Arc::make_mut(last).spool = Some(spool);
        }
        self
    }

    pub(crate) fn makes_audio(&self) -> bool {
        self.models().any(|infer| infer.info.makes_audio.is_some())
    }

    pub(crate) fn makes_frames(&self) -> bool {
        self.models().any(|infer| infer.info.makes_frames)
    }

    /// If `is_decoded`, the first model's features are there already.
    pub(crate) fn plan(
        &self,
        mut plan: Plan,
        mut is_decoded: bool,
        prefetch_bytes: Option<usize>,
    ) -> PlanResult<Plan> {
        for (input, infer) in &self.0 {
            if !std::mem::take(&mut is_decoded)
                && let Some(features) = input
            {
                let decode = Decode {
                    is_voice: infer.takes_voice(),
                    ..Decode::for_table(features, prefetch_bytes)
                };
                plan = Node::<Decode>::plan(decode, Some(plan))?;
            }
            plan = Node::<Infer>::plan(Arc::clone(infer), Some(plan))?;
        }
        Ok(plan)
    }
}
