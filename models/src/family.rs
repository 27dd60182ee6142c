//! The built-in architectures, and which of them a name or its files stand for.

use std::sync::Arc;

use anyhow::Result;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{AudioInput, MemoryEstimate, ModelInfo, Preset};
use pipeline_stage::serve::Model;

use crate::backend::Backend;
use crate::weights::{Checkpoint, Files, Heartbeat};
use crate::{audio8, irodori, vibevoice, wan, whisper};

/// A family's short names, each with its repository on the Hub.
pub(crate) struct Names(pub(crate) &'static [(&'static str, &'static str)]);

impl Names {
    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|&(short, id)| name == short || name == id)
    }

    /// Any other name is a folder or a repository.
    pub(crate) fn open(&self, name: &str, heartbeat: &Heartbeat) -> Result<Files> {
        Files::open(
            self.0.iter().find(|it| it.0 == name).map_or(name, |it| it.1),
            Arc::clone(heartbeat),
        )
    }
}

/// A model whose weights are on its device.
pub(crate) struct Loaded {
    pub(crate) info: ModelInfo,
    pub(crate) backend: Backend,
    /// Whether our own CPU kernels do most of its work.
    pub(crate) runs_on_rayon: bool,
    /// Called on each stream's own thread.
    pub(crate) new_stream: Box<dyn Fn() -> Box<dyn Model> + Send + Sync>,
}

/// A model, and what came with its weights.
pub(crate) struct Stored<M> {
    pub(crate) model: M,
    pub(crate) revision: Option<String>,
    pub(crate) warnings: Vec<String>,
}

/// For random weights.
impl<M> From<M> for Stored<M> {
    fn from(model: M) -> Self {
        Self { model, revision: None, warnings: Vec::new() }
    }
}

/// The start of a speaking model's info. It takes so many `voices`, of so many `samples`.
pub(crate) fn speech_card(
    spec: &ModelSpec,
    backend: Backend,
    sample_rate: u32,
    [samples, voices]: [usize; 2],
    usual_batch: usize,
) -> ModelInfo {
    let (voice_samples, extra_voices) = (Some(samples), voices - 1);
    let voice =
        AudioInput { features: Preset::Waveform, dim: 1, sample_rate, voice_samples, extra_voices };
    ModelInfo {
        takes_audio: Some(voice),
        makes_audio: Some(sample_rate),
        ..info(spec, backend, usual_batch)
    }
}

/// The start of any info: it takes text, and makes nothing.
pub(crate) fn info(spec: &ModelSpec, backend: Backend, usual_batch: usize) -> ModelInfo {
    ModelInfo {
        takes_audio: None,
        outputs: Vec::new(),
        makes_audio: None,
        makes_frames: false,
        shape_columns: Vec::new(),
        device: spec.device,
        precision: Some(backend.precision()),
        batch_size: spec.batch_size.unwrap_or(usual_batch),
        streams: spec.streams.unwrap_or(1),
        is_continuous: false,
        can_make_features: false,
        revision: None,
        sources: Vec::new(),
        code: Default::default(),
        used_options: Vec::new(),
        warnings: Vec::new(),
    }
}

/// What a checkpoint is, and any warning.
type Checked = (String, Option<String>);

const FAMILIES: [Family; 5] =
    [whisper::FAMILY, irodori::FAMILY, audio8::FAMILY, vibevoice::FAMILY, wan::FAMILY];

pub(crate) struct Family {
    /// Whether this is one of its published models.
    pub(crate) is_named: fn(&str) -> bool,
    /// One that no other family's checkpoints have.
    pub(crate) tensor: &'static str,
    /// Checks a checkpoint without its data.
    pub(crate) check: fn(&str) -> Result<Checked>,
    pub(crate) needs: fn(&ModelSpec) -> Result<MemoryEstimate>,
    /// It is also told how many threads it has.
    pub(crate) load: fn(&ModelSpec, usize, &Heartbeat) -> Result<Loaded>,
}

impl Family {
    /// A published model's name is enough, so that random weights need no network.
    pub(crate) fn of(name: &str, heartbeat: &Heartbeat) -> Result<Self> {
        if let Some(family) = FAMILIES.into_iter().find(|family| (family.is_named)(name)) {
            return Ok(family);
        }
        let files = Files::open(name, Arc::clone(heartbeat))?;
        if files.at_hand(wan::INDEX).is_some() {
            return Ok(wan::FAMILY);
        }
        let config: serde_json::Value = files.json("config.json")?.unwrap_or_default();
        let is_told = config["model_type"] == "whisper" || !Checkpoint::is_in(&files)?;
        // diffusers keeps each part in a folder, and names a class in each part's config.
        if is_told && config.is_null() && files.has(wan::INDEX)?
            || config["_class_name"].is_string()
        {
            return Ok(wan::FAMILY);
        }
        let checkpoint = (!is_told).then(|| Checkpoint::open(&files)).transpose()?;
        let holds =
            |family: &Self| checkpoint.as_ref().is_some_and(|it| it.shape(family.tensor).is_some());
        // Whisper says what is wrong with anything else.
        Ok(FAMILIES.into_iter().find(holds).unwrap_or(whisper::FAMILY))
    }
}
