//! What a benchmark of models says of its work, in its record and above its table.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pipeline_operators::{LoadedSteps, ModelSpec};
use pipeline_record::Record;
use pipeline_stage::secrets::{hide_option, hide_urls};
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Workload {
    /// It is null for a benchmark's own prompts.
    input: Option<String>,
    models: Vec<String>,
    weights: &'static str,
    options: BTreeMap<String, String>,
    pub(crate) voice: Option<String>,
    seed: u64,
    /// The benchmark's own, which count as options once a model has taken them.
    #[serde(skip)]
    default_options: BTreeMap<String, String>,
}

impl Workload {
    /// The options are those of the first model.
    pub(crate) fn new(
        input: Option<&Path>,
        models: &[ModelSpec],
        seed: u64,
        voices: &[PathBuf],
    ) -> Self {
        let no_model = ModelSpec::new("");
        let first = models.first().unwrap_or(&no_model);
        let shown = |(name, value): (&String, &String)| (name.clone(), hide_option(name, value));
        let located = |voice: &PathBuf| {
            hide_urls(&voice.canonicalize().as_ref().unwrap_or(voice).to_string_lossy())
        };
        Self {
            input: input.map(|path| path.display().to_string()),
            models: models.iter().map(|spec| spec.name.clone()).collect(),
            weights: if first.random_weights { "random" } else { "real" },
            options: first.options.iter().map(shown).collect(),
            voice: voices.iter().map(located).reduce(|all, next| format!("{all}, {next}")),
            seed,
            default_options: first.default_options.clone(),
        }
    }

    /// Counts the default options that these models took among the options.
    pub(crate) fn add_used_defaults(&mut self, steps: &LoadedSteps) {
        for name in steps.models().flat_map(|(_, info)| &info.used_options) {
            if let Some(value) = self.default_options.get(name) {
                self.options.entry(name.clone()).or_insert(value.clone());
            }
        }
    }

    /// Puts it in the record, with the first line of the heading.
    pub(crate) fn describe(&self, record: &mut Record) -> Result<()> {
        let weights = match self.weights {
            "random" => "RANDOM weights, for timing only",
            _ => "real weights",
        };
        let mut parts = vec![match &self.models[..] {
            [] => "Steps with no model".into(),
            models => format!("{} with {weights}", models.join(" then ")),
        }];
        parts.extend(self.options.iter().map(|(name, value)| format!("{name} {value:.40}")));
        parts.extend(self.voice.iter().map(|voice| format!("voice {voice}")));
        parts.extend(self.input.iter().map(|input| format!("on {input}")));
        record.description.heading.push(parts.join(", "));
        record.add_workload(self)
    }
}
