//! The built-in architectures, and which of them a name or its files stand for.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{AudioInput, MemoryEstimate, ModelInfo, Preset};
use pipeline_stage::serve::Model;
use serde_json::Value;

use crate::backend::Backend;
use crate::weights::{Checkpoint, Files, Heartbeat};
use crate::{audio8, irodori, vibevoice, wan, wav2vec2, whisper};

/// A family's short names, each with its repository on the Hub.
pub(crate) struct Names(pub(crate) &'static [(&'static str, &'static str)]);

impl Names {
    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|&(short, id)| name == short || name == id)
    }

    /// Opens the repository of a short name. Any other name is itself a folder or a repository.
    pub(crate) fn open(&self, name: &str, heartbeat: &Heartbeat) -> Result<Files> {
        let id = self.0.iter().find(|(short, _)| *short == name).map_or(name, |&(_, id)| id);
        Files::open(id, Arc::clone(heartbeat))
    }
}

/// A model whose weights are on its device.
pub(crate) struct Loaded {
    pub(crate) info: ModelInfo,
    pub(crate) backend: Backend,
    /// Whether our own CPU kernels do most of its work.
    pub(crate) runs_on_rayon: bool,
    /// Makes a stream's state, and is called on that stream's own thread.
    pub(crate) new_stream: Box<dyn Fn() -> Box<dyn Model> + Send + Sync>,
}

/// A model, and what came with its weights.
pub(crate) struct Stored<M> {
    pub(crate) model: M,
    pub(crate) revision: Option<String>,
    pub(crate) warnings: Vec<String>,
}

/// Random weights have no revision and no warnings.
impl<M> From<M> for Stored<M> {
    fn from(model: M) -> Self {
        Self { model, revision: None, warnings: Vec::new() }
    }
}

/// The recordings that a speaking model imitates.
pub(crate) struct VoiceInput {
    /// The most samples that it uses of each.
    pub(crate) samples: usize,
    /// The most that a row may have.
    pub(crate) count: usize,
}

/// [`base_info`] for a model that takes voices and makes speech.
pub(crate) fn speech_info(
    spec: &ModelSpec,
    backend: Backend,
    sample_rate: u32,
    voices: VoiceInput,
    usual_batch: usize,
) -> ModelInfo {
    let voice = AudioInput {
        features: Preset::Waveform,
        dim: 1,
        sample_rate,
        voice_samples: Some(voices.samples),
        extra_voices: voices.count - 1,
    };
    ModelInfo {
        takes_audio: Some(voice),
        makes_audio: Some(sample_rate),
        ..base_info(spec, backend, usual_batch)
    }
}

/// Describes a model that takes text and makes nothing. Each family overrides what differs.
pub(crate) fn base_info(spec: &ModelSpec, backend: Backend, usual_batch: usize) -> ModelInfo {
    ModelInfo {
        takes_audio: None,
        takes_only_columns: false,
        outputs: Vec::new(),
        makes_audio: None,
        makes_frames: false,
        makes_rows: false,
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

/// Wan comes first, since a cached copy of it is known without asking the Hub for a `config.json`.
const FAMILIES: [Family; 6] = [
    wan::FAMILY,
    whisper::FAMILY,
    wav2vec2::FAMILY,
    irodori::FAMILY,
    audio8::FAMILY,
    vibevoice::FAMILY,
];

pub(crate) struct Family {
    pub(crate) name: &'static str,
    /// Whether this is one of its published models.
    pub(crate) is_named: fn(&str) -> bool,
    /// Whether a model's configs alone show that it is of this family.
    pub(crate) has_config: fn(&Files) -> Result<bool>,
    /// The name of a tensor that no other family's checkpoints have.
    pub(crate) tensor: &'static str,
    /// Checks a checkpoint without its data.
    pub(crate) check: fn(&str) -> Result<Checked>,
    pub(crate) estimate_memory: fn(&ModelSpec) -> Result<MemoryEstimate>,
    /// Loads the model, which may use so many threads.
    pub(crate) load: fn(&ModelSpec, usize, &Heartbeat) -> Result<Loaded>,
}

impl Family {
    /// Tells a model's family by its name, so that random weights need no network. Failing that, it
    /// goes by the configs, and then by the names of the tensors.
    pub(crate) fn of(name: &str, heartbeat: &Heartbeat) -> Result<Self> {
        if let Some(family) = FAMILIES.into_iter().find(|family| (family.is_named)(name)) {
            return Ok(family);
        }
        let files = Files::open(name, Arc::clone(heartbeat))?;
        for family in FAMILIES {
            if (family.has_config)(&files)? {
                return Ok(family);
            }
        }
        let config: Value = files.json("config.json")?.unwrap_or_default();
        // With no `model_type` to tell of, a lack of weights is the more useful error.
        if config["model_type"].is_string() && !Checkpoint::is_in(&files)? {
            return Err(not_built_in(&config));
        }
        let checkpoint = Checkpoint::open(&files)?;
        let has_tensor = |family: &Self| checkpoint.shape(family.tensor).is_some();
        FAMILIES.into_iter().find(has_tensor).ok_or_else(|| not_built_in(&config))
    }
}

/// The error for a model of no family, given its `config.json`.
pub(crate) fn not_built_in(config: &Value) -> Error {
    let kind = config["model_type"].as_str().map_or(String::new(), |kind| format!(" ({kind})"));
    let families = FAMILIES.map(|family| family.name).join(", ");
    anyhow!(
        "its architecture{kind} is not built in, or it lacks its weights. The built-in ones are {families}; any model can run as python:MODULE:CLASS"
    )
}
