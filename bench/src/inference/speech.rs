//! What the benchmarks share that have a speech model say one text.

use std::io::Write;

use anyhow::{Result, ensure};
use pipeline_operators::inference::Voices;
use pipeline_operators::{Columns, Manifest, ModelSpec};
use serde_json::json;

use super::stand::Loaded;

pub(crate) const FRAME_CAP: &str = "max_new_tokens";
/// For quick runs. Under a cap alone, a model might end before its first frame.
pub(crate) const FORCED_LENGTH: &str = "forced_length";

/// The model alone in one process and one stream, with settings of the benchmark's.
pub(crate) fn place(
    model: &ModelSpec,
    batch_size: usize,
    default_options: &[(&str, &str)],
) -> ModelSpec {
    let mut spec = model.clone();
    (spec.batch_size, spec.replicas, spec.streams) = (Some(batch_size), Some(1), Some(1));
    spec.halves_batch = false;
    spec.default_options
        .extend(default_options.iter().map(|&(name, value)| (name.into(), value.into())));
    spec
}

/// Offers a length under the name `option`, unless the user has asked for one of either kind.
pub(crate) fn offer_length(model: &mut ModelSpec, option: &str, frames: usize) {
    if ![FRAME_CAP, FORCED_LENGTH].iter().any(|&name| model.options.contains_key(name)) {
        model.default_options.insert(option.into(), frames.to_string());
    }
}

/// The text as an input of one row, read as a job would read it.
pub(crate) fn prompt(
    name: &str,
    Loaded { inference, info, .. }: &Loaded,
    text: &str,
    voices: &Voices,
) -> Result<Manifest> {
    let columns = inference.columns(&Columns::default(), voices)?;
    ensure!(
        columns.are_prompts && info.makes_audio.is_some(),
        "this benchmark is for a model that makes audio from text, and {name} does not"
    );
    one_row(&columns, text)
}

pub(crate) fn one_row(columns: &Columns, text: &str) -> Result<Manifest> {
    let mut file = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
    writeln!(file, "{}", json!({"text": text}))?;
    Ok(Manifest::open_for_models(file.path(), columns, 1)?)
}
