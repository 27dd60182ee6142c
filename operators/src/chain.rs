//! A flow's steps, loaded and placed. Each hears the latest audio, and sees the columns of those
//! before it.

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_audio::{Channel, FeatureKind, Features};
use pipeline_datasets::Columns;
use pipeline_datasets::column::DURATION;
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::output::table;
use pipeline_flow::StepSpec;
use pipeline_runtime::scheduler::Site;
use pipeline_stage::Role;
use pipeline_stage::protocol::{AudioInput, ModelInfo, Preset, ValueKind};

use crate::error::{Error, Result};
use crate::step::{AnyStep, DynStep, Rows};
use crate::steps::infer::Infer;
use crate::voice::Voices;

/// The frames in Whisper's 30 s.
const WINDOW_FRAMES: usize = 3000;
/// A step that gives one of these is likely meant to choose other audio.
const PATH_NAMES: [&str; 4] = ["path", "audio_path", "audio_filepath", "offset"];

/// Every option must mean something to one of the models that were given it.
pub(crate) fn check_options<'a>(models: impl Iterator<Item = &'a Infer>) -> Result<()> {
    let models = Vec::from_iter(models);
    for (name, value) in models.iter().flat_map(|model| &model.spec.options) {
        let given = models.iter().filter(|model| model.spec.options.get(name) == Some(value));
        if !given.clone().any(|model| model.info.used_options.contains(name)) {
            let names = Vec::from_iter(given.map(|model| model.spec.name.as_str()));
            return Err(Error::Settings(format!("{name} is no option of {}", names.join(" or "))));
        }
    }
    Ok(())
}

fn features(
    input: &AudioInput,
    channel: Channel,
) -> std::result::Result<Features, pipeline_audio::Error> {
    let mut features = pipeline_flow::preset::features(input.features).with_dim(input.dim)?;
    if let FeatureKind::WhisperMel(mel) = &mut features.kind {
        mel.is_one_window = input.features == Preset::Whisper;
    }
    (features.sample_rate, features.channel) = (Some(input.sample_rate), channel);
    features.max_length = input.voice_samples;
    features.validate().map(|()| features)
}

/// One step of a flow, with what is decoded for it.
#[derive(Debug, Clone)]
pub(crate) struct Stage {
    pub(crate) features: Option<Features>,
    /// Whether that audio is a voice to speak in, of which a row may have none or several.
    pub(crate) is_voice: bool,
    pub(crate) work: Work,
    /// Which of the chain's sites it runs at.
    pub(crate) site: usize,
}

#[derive(Debug, Clone)]
pub(crate) enum Work {
    /// None but the decoding, whose features go on to the sink.
    Decode,
    Model(Arc<Infer>),
    Named(AnyStep),
    Sql(Arc<Sql>),
}

/// A `where`, a `set` or a `select`.
#[derive(Debug, Clone)]
pub(crate) struct Sql {
    pub(crate) spec: StepSpec,
    /// What its errors start with.
    pub(crate) label: String,
    pub(crate) step: AnyStep,
    /// The names in it, in lower case.
    pub(crate) reads: BTreeSet<String>,
}

impl Sql {
    /// Whether it needs to know how long the row's audio is.
    pub(crate) fn reads_length(&self) -> bool {
        [DURATION, table::SAMPLE_RATE, table::NUM_SAMPLES]
            .iter()
            .any(|&name| self.reads.contains(name))
    }

    /// Whether that length must be the real one, and not just any that the input states.
    pub(crate) fn tests_length(&self) -> bool {
        self.reads_length() && !matches!(self.spec, StepSpec::Select(_))
    }

    /// Whether it reads a column that decoding the row's audio would change.
    fn reads_decoding(&self) -> bool {
        let others = [table::NUM_FRAMES, table::FEATURES, table::ERROR, table::WARNING];
        self.reads_length() || others.iter().any(|&name| self.reads.contains(name))
    }
}

impl Stage {
    /// `channel` is what the model hears of its audio.
    pub(crate) fn of_model(infer: Infer, channel: Channel, site: usize) -> Result<Self> {
        let fault = |cause: String| Error::Settings(format!("{}: {cause}", infer.spec.name));
        let is_taken = |(name, kind): &&(String, ValueKind)| {
            let is_text = name == table::TEXT && *kind == ValueKind::Text;
            let mut reserved = table::NAMES.iter().chain(&["audio", ""]);
            !is_text && reserved.any(|reserved| reserved.eq_ignore_ascii_case(name))
        };
        if let Some((name, _)) = infer.info.outputs.iter().find(is_taken) {
            return Err(fault(format!("an output can't be named {name:?}")));
        }
        let input = infer.info.takes_audio.as_ref();
        if infer.takes_voice() && input.is_some_and(|input| input.features != Preset::Waveform) {
            return Err(fault("a voice must be taken as a waveform".into()));
        }
        let features = input.map(|input| features(input, channel));
        let features = features.transpose().map_err(|error| fault(error.to_string()))?;
        Ok(Self {
            features,
            is_voice: infer.takes_voice(),
            work: Work::Model(Arc::new(infer)),
            site,
        })
    }

    /// Puts in the same model, now that more is known of its outputs.
    pub(crate) fn set_model(&mut self, infer: Infer) -> Result<()> {
        self.work = Self::of_model(infer, Channel::Mean, self.site)?.work;
        Ok(())
    }

    pub(crate) fn decoding(features: Features, site: usize) -> Self {
        Self { features: Some(features), is_voice: false, work: Work::Decode, site }
    }

    pub(crate) fn named(step: AnyStep, channel: Channel, site: usize) -> Self {
        let step = step.with_own_decoding(channel).unwrap_or(step);
        let mut features = step.heard_features();
        features.iter_mut().for_each(|features| features.channel = channel);
        Self { features, is_voice: false, work: Work::Named(step), site }
    }

    pub(crate) fn of_sql(sql: Sql, site: usize) -> Self {
        Self { features: None, is_voice: false, work: Work::Sql(Arc::new(sql)), site }
    }

    pub(crate) fn sql(&self) -> Option<&Sql> {
        if let Work::Sql(sql) = &self.work { Some(sql) } else { None }
    }

    /// Its SQL, if it is a `where`.
    pub(crate) fn condition(&self) -> Option<&str> {
        if let StepSpec::Where(condition) = &self.sql()?.spec { Some(condition) } else { None }
    }

    /// How many rows it gives for each that it takes.
    pub(crate) fn rows(&self) -> Rows {
        match &self.work {
            Work::Decode => Rows::Same,
            Work::Model(infer) => infer.output_rows(),
            Work::Named(step) => step.output_rows(),
            Work::Sql(sql) => sql.step.output_rows(),
        }
    }

    /// Whether its step decodes the audio that it hears, so that none is decoded for it.
    pub(crate) fn decodes_itself(&self) -> bool {
        self.named_step().is_some_and(|step| step.with_own_decoding(Channel::Mean).is_some())
    }

    /// What a node before its step decodes.
    pub(crate) fn decoded(&self) -> Option<&Features> {
        self.features.as_ref().filter(|_| !self.decodes_itself())
    }

    /// Whether the rows that leave it have the length of the audio that it heard or made.
    pub(crate) fn has_audio(&self) -> bool {
        self.features.is_some() || self.makes_audio()
    }

    pub(crate) fn model(&self) -> Option<&Infer> {
        if let Work::Model(infer) = &self.work { Some(infer) } else { None }
    }

    pub(crate) fn named_step(&self) -> Option<&AnyStep> {
        if let Work::Named(step) = &self.work { Some(step) } else { None }
    }

    /// What a summary calls it. A stage that only decodes is not listed there.
    pub(crate) fn title(&self) -> Option<String> {
        match &self.work {
            Work::Decode => None,
            Work::Model(infer) => Some(infer.spec.name.clone()),
            Work::Sql(sql) => Some(sql.step.to_string()),
            Work::Named(step) => Some(step.name().into()),
        }
    }

    pub(crate) fn makes_audio(&self) -> bool {
        self.model().is_some_and(|infer| infer.info.makes_audio.is_some())
    }
}

/// The place of the stage at `index` among those that are counted.
pub(crate) fn step_number(stages: &[Stage], index: usize) -> usize {
    stages[..index].iter().filter(|stage| !matches!(stage.work, Work::Decode)).count()
}

#[derive(Debug, Clone)]
pub(crate) struct Chain {
    pub(crate) stages: Vec<Stage>,
    /// The first is where the rows set out, and where the first stage's audio is decoded.
    pub(crate) sites: Vec<Site>,
    /// Which of them writes a job's shards.
    pub(crate) writer_site: usize,
    /// The rows have been through so many of the first stages already, so plans leave those out.
    pub(crate) done: usize,
}

impl Chain {
    pub(crate) fn check(&self) -> Result<()> {
        let media = |info: &ModelInfo| {
            usize::from(info.makes_frames) + usize::from(info.makes_audio.is_some())
        };
        if self.makes_frames() && self.models().map(|infer| media(&infer.info)).sum::<usize>() > 1 {
            return Err(Error::Settings(
                "a row has one file, so where a model makes frames, no more frames or audio can be made".into(),
            ));
        }
        for infer in self.models().filter(|_| self.splits_rows()) {
            let is_taken = |name: &&String| {
                PartColumns::NAMES.iter().any(|ours| ours.eq_ignore_ascii_case(name))
            };
            if let Some(name) = infer.info.outputs.iter().map(|(name, _)| name).find(is_taken) {
                return Err(Error::Settings(format!(
                    "{}: where a step splits rows, an output can't be named {name:?}",
                    infer.spec.name
                )));
            }
        }
        Ok(())
    }

    /// Adds the decoding of what a sink takes. It comes last, so that it is not held meanwhile and
    /// no dropped row pays for it, but before any last SQL steps that read its columns.
    pub(crate) fn add_sink_decoding(&mut self, features: Features) {
        let last_sql = self.stages.iter().enumerate().skip(self.done).rev();
        let last_sql = last_sql.map_while(|(index, stage)| Some((index, stage.sql()?)));
        let first_reader = last_sql.filter(|(_, sql)| sql.reads_decoding()).last();
        let place = first_reader.map_or(self.stages.len(), |(index, _)| index);
        self.stages[place..].iter_mut().for_each(|stage| stage.site = self.writer_site);
        self.stages.insert(place, Stage::decoding(features, self.writer_site));
    }

    /// Whether it has no step but `where`. A job then writes features unless told otherwise.
    pub(crate) fn has_only_filters(&self) -> bool {
        self.stages.iter().all(|stage| stage.condition().is_some())
    }

    /// The SQL of its last step, if that is a `where`.
    pub(crate) fn last_condition(&self) -> Option<&str> {
        self.stages.last()?.condition()
    }

    /// The index of the SQL stage that needs the rows' lengths before any audio is heard or made.
    pub(crate) fn first_to_measure(&self) -> Option<usize> {
        let mut unheard = self.stages.iter().take_while(|stage| !stage.has_audio());
        let first = unheard.position(|stage| stage.sql().is_some_and(Sql::reads_length));
        // A prompt's file is a voice, whose length is not the row's.
        first.filter(|_| self.voice_features().is_none())
    }

    /// Just `stage`, where this chain's rows set out.
    pub(crate) fn with_only(&self, stage: Option<Stage>) -> Self {
        let stages = Vec::from_iter(stage.map(|stage| Stage { site: 0, ..stage }));
        Self { stages, sites: self.sites[..1].to_vec(), writer_site: 0, done: 0 }
    }

    /// The first decoding of the files that rows name, without the step that it is for.
    pub(crate) fn first_reading(&self) -> Option<Stage> {
        let stage = self.first_with_audio().filter(|stage| stage.features.is_some())?;
        let mut reading = Stage { work: Work::Decode, ..stage.clone() };
        // Such a step takes recordings that are too long to hold, so only their start is read.
        if let Some(features) = reading.features.as_mut().filter(|_| stage.decodes_itself()) {
            features.max_length = features.sample_rate.map(|one_second| one_second as usize);
        }
        Some(reading)
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &Infer> {
        self.stages.iter().filter_map(Stage::model)
    }

    /// The names of the steps that are counted, in order.
    pub(crate) fn titles(&self) -> Vec<String> {
        self.stages.iter().filter_map(Stage::title).collect()
    }

    /// What is decoded for its first stage other than SQL, which is all that eager decoding keeps.
    pub(crate) fn first_features(&self) -> Option<&Features> {
        self.stages.iter().find(|stage| stage.sql().is_none())?.decoded()
    }

    /// Whether every row that goes in comes out once.
    pub(crate) fn keeps_rows(&self) -> bool {
        self.stages.iter().all(|stage| stage.rows() == Rows::Same)
    }

    /// Whether a row that goes in may come out as several.
    pub(crate) fn splits_rows(&self) -> bool {
        self.stages.iter().any(|stage| stage.rows() == Rows::Many)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.models().flat_map(|infer| {
            infer.info.warnings.iter().map(|warning| format!("{}: {warning}", infer.spec.name))
        })
    }

    /// The largest batch that is asked for a function whose rows are still the input's. No batch
    /// spans two pieces, so each piece should be a multiple of this.
    pub(crate) fn function_batch(&self) -> usize {
        let unsplit = self.stages.iter().take_while(|stage| stage.rows() != Rows::Many);
        let specs = unsplit.filter_map(|stage| Some(&stage.model()?.spec));
        let of_batches = specs.filter(|spec| spec.role() == Some(Role::MapBatches));
        of_batches.filter_map(|spec| spec.batch_size).max().unwrap_or(1)
    }

    /// Warns of a step that names other audio, which later steps will not hear.
    pub(crate) fn unheard_path(&self) -> Option<String> {
        let last_hearer = self.stages.iter().rposition(|stage| stage.features.is_some())?;
        self.stages[..last_hearer].iter().find_map(|stage| {
            let names: Vec<&String> = match (stage.model(), stage.sql().map(|sql| &sql.spec)) {
                (Some(infer), _) => infer.info.outputs.iter().map(|(name, _)| name).collect(),
                (_, Some(StepSpec::Set(columns))) => columns.iter().map(|(name, _)| name).collect(),
                _ => return None,
            };
            let name = names.into_iter().find(|name| PATH_NAMES.contains(&name.as_str()))?;
            Some(format!(
                "{} gives `{name}`, but later steps still hear the audio that the input names; \
                 to hear other audio, make a table of these rows and read that",
                stage.title()?
            ))
        })
    }

    /// The first stage that hears or makes audio.
    fn first_with_audio(&self) -> Option<&Stage> {
        self.stages.iter().find(|stage| stage.has_audio())
    }

    /// What is first decoded from the rows' own files. With none, the rows are prompts.
    pub(crate) fn file_features(&self) -> Option<&Features> {
        self.first_with_audio().filter(|stage| !stage.is_voice)?.features.as_ref()
    }

    /// What is decoded from the voices that rows name, if they may name any.
    pub(crate) fn voice_features(&self) -> Option<&Features> {
        self.first_with_audio().filter(|stage| stage.is_voice)?.features.as_ref()
    }

    /// The `named` columns, with the voices that these models take.
    pub(crate) fn columns(&self, named: &Columns, voices: &Voices) -> Result<Columns> {
        let mut columns = named.clone();
        columns.have_voices = self.voice_features().is_some();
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

    /// If a job's own features keep no more than Whisper's window, models that take one window
    /// hear the start of a longer clip. They get the whole window, since they can take no less.
    pub(crate) fn cropped_like(mut self, written: Option<&Features>) -> Self {
        let kept = written.and_then(|features| features.max_length);
        if kept.is_some_and(|frames| frames <= WINDOW_FRAMES) {
            for heard in self.stages.iter_mut().filter_map(|stage| stage.features.as_mut()) {
                if matches!(&heard.kind, FeatureKind::WhisperMel(mel) if mel.is_one_window) {
                    heard.max_length = Some(WINDOW_FRAMES);
                }
            }
        }
        self
    }

    pub(crate) fn makes_audio(&self) -> bool {
        self.models().any(|infer| infer.info.makes_audio.is_some())
    }

    pub(crate) fn makes_frames(&self) -> bool {
        self.models().any(|infer| infer.info.makes_frames)
    }
}
