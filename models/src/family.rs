//! The built-in architectures, and which of them a name or its files stand for.

use std::sync::Arc;

use anyhow::Result;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{Card, Needs};
use pipeline_stage::serve::Model;

use crate::backend::Backend;
use crate::weights::{Beat, Checkpoint, Files};
use crate::{irodori, whisper};

/// A model whose weights are on its device.
pub(crate) struct Loaded {
    pub(crate) card: Card,
    pub(crate) backend: Backend,
    /// Whether our own CPU kernels do most of its work.
    pub(crate) runs_on_rayon: bool,
    /// Called on each stream's own thread.
    pub(crate) new_stream: Box<dyn Fn() -> Box<dyn Model> + Send + Sync>,
}

/// What a checkpoint is, and any warning.
type Checked = (String, Option<String>);

pub(crate) struct Family {
    /// Checks a checkpoint without its data.
    pub(crate) check: fn(&str) -> Result<Checked>,
    pub(crate) needs: fn(&ModelSpec) -> Result<Needs>,
    /// It is also told how many threads it has.
    pub(crate) load: fn(&ModelSpec, usize, &Beat) -> Result<Loaded>,
}

impl Family {
    /// A published model's name is enough, so that random weights need no network.
    pub(crate) fn of(name: &str, beat: &Beat) -> Result<Self> {
        if irodori::is_named(name) {
            return Ok(irodori::FAMILY);
        }
        if whisper::is_named(name) {
            return Ok(whisper::FAMILY);
        }
        let files = Files::open(name, Arc::clone(beat))?;
        let config: serde_json::Value = files.json("config.json")?.unwrap_or_default();
        let is_from_transformers = config.get("model_type").or(config.get("d_model")).is_some();
        let is_irodori = !is_from_transformers
            && Checkpoint::is_in(&files)?
            && irodori::is_in(&Checkpoint::open(&files)?);
        // Whisper says what is wrong with anything else.
        Ok(if is_irodori { irodori::FAMILY } else { whisper::FAMILY })
    }
}
