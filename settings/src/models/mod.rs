//! The flags that name a chain of models, and give each its settings.

mod entry;
mod options;
mod placement;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pipeline_flow::{ModelPlacement, Site, StepSpec};
use pipeline_stage::{Device, ModelSpec};
use serde::Deserialize;
use serde_json::Map;

pub(crate) use self::entry::{ModelEntry, SITE};
use self::options::OptionFlags;
pub use self::options::{FRAME_FLAGS, TRANSCRIPT_FLAGS};
pub use self::placement::{FeaturesOn, ModelPlacementFlags, OneDeviceFlags};
use crate::keys::Spelling;

/// The flags that [`ModelFlags::one_or`] refuses.
pub const CHAIN_FLAGS: &[&str] = &["for", "batch-seconds", "batch-tokens"];

/// The steps that each row passes through in turn.
#[derive(Debug, Clone)]
pub struct Chain {
    /// Each model, with its options and its placement.
    pub specs: Vec<ModelSpec>,
    /// The processes that run each.
    pub sites: Vec<Site>,
    /// The steps that are no models, each with its index among all the steps.
    pub(crate) others: Vec<(usize, StepSpec)>,
}

impl Chain {
    /// All the steps, as a flow has them.
    pub fn steps(&self) -> Vec<StepSpec> {
        let mut steps = Vec::from_iter(self.specs.iter().map(StepSpec::from));
        self.others.iter().for_each(|(index, step)| steps.insert(*index, step.clone()));
        steps
    }

    /// What a placement needs of the models.
    pub fn placements(&self) -> Vec<ModelPlacement> {
        let placed = self.specs.iter().zip(&self.sites);
        placed.map(|(spec, site)| ModelPlacement { site: site.clone(), ..spec.into() }).collect()
    }
}

/// The models, the settings that they share, and those of each.
#[derive(Args, Deserialize, Clone, Default)]
#[command(next_help_heading = "Model")]
#[group(skip)]
pub struct ModelFlags {
    /// A name such as whisper-tiny or vibevoice, a hub id, a folder or python:MODULE:NAME; in jobs, queries and bench placement, repeat it to chain models
    #[arg(long, value_name = "MODEL", visible_alias = "model-path")]
    model: Vec<ModelEntry>,
    /// Set one of a chain's models apart, by its name or its number from 0, as in --for whisper device=cpu;
    /// KEY is a model's flag, or `workers` for those that run it; may be repeated
    #[arg(long = "for", num_args = 2, value_names = ["MODEL", "KEY=VALUE"])]
    own: Vec<String>,
    /// With a row's id, it gives that row's seed [default: 0, or 42 in `bench streaming` and `bench throughput`]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    shared: OptionFlags,
}

impl ModelFlags {
    /// Whether any of these flags is given.
    pub fn are_given(&self) -> bool {
        self.names_a_model()
            || !self.own.is_empty()
            || self.seed.is_some()
            || self.shared != OptionFlags::default()
    }

    /// The same flags, for these models in place of any `--model`.
    pub(crate) fn with_models(&self, model: Vec<ModelEntry>) -> Self {
        Self { model, ..self.clone() }
    }

    /// Whether `--model` is given.
    pub fn names_a_model(&self) -> bool {
        !self.model.is_empty()
    }

    /// The first model's name, as it was typed.
    pub fn first_name(&self) -> Option<&str> {
        self.model.first().map(|entry| entry.name.as_str())
    }

    /// `--seed`, or else 0.
    pub fn seed(&self) -> u64 {
        self.seed_or(0)
    }

    /// `--seed`, or else `default`.
    pub fn seed_or(&self, default: u64) -> u64 {
        self.seed.unwrap_or(default)
    }

    /// The named models, or else `default`. Each gets the shared flags, then whatever `place`
    /// sets, and then its own settings.
    pub fn chain_or(&self, default: &str, place: impl Fn(&mut ModelSpec)) -> Result<Chain> {
        let mut chain = Chain { specs: Vec::new(), sites: Vec::new(), others: Vec::new() };
        for entry in self.entries(default)? {
            let mut spec = ModelSpec::new(&entry.name);
            self.shared.apply(&mut spec);
            place(&mut spec);
            chain.sites.push(entry.apply(&mut spec)?);
            chain.specs.push(spec);
        }
        Ok(chain)
    }

    /// For a benchmark of one model on one device.
    pub fn one_or(&self, default: &str, device: Device) -> Result<ModelSpec> {
        let chain = self.chain_or(default, |spec| spec.device = device)?;
        let Ok([model]) = <[_; 1]>::try_from(chain.specs) else {
            bail!("this benchmark measures one model, and --model names several");
        };
        ensure!(
            self.own_keys(default)?.is_empty(),
            "this benchmark measures one model, so its settings are the benchmark's own flags"
        );
        ensure!(
            model.batch_seconds.is_none() && model.batch_tokens.is_none(),
            "this benchmark sets the size of each batch, so it takes no --batch-seconds or --batch-tokens"
        );
        Ok(model)
    }

    /// The long names of the settings that any model has for itself.
    pub fn own_keys(&self, default: &str) -> Result<Vec<String>> {
        let entries = self.entries(default)?;
        Ok(entries.iter().flat_map(|entry| entry.own.names()).map(String::from).collect())
    }

    /// Each model, with what `--for` gives it.
    pub(crate) fn entries(&self, default: &str) -> Result<Vec<ModelEntry>> {
        let mut entries = if self.names_a_model() {
            self.model.clone()
        } else {
            vec![ModelEntry::named(default)]
        };
        for words in self.own.chunks(2) {
            let model = &words[0];
            let mut set = || {
                let setting = words.get(1).and_then(|setting| setting.split_once('='));
                let (key, value) = setting.context("expected KEY=VALUE after the model")?;
                let index = position(&entries, model)?;
                entries[index].set(Map::from_iter([(key.into(), value.into())]), Spelling::Key)
            };
            set().with_context(|| format!("--for {model}"))?;
        }
        Ok(entries)
    }
}

/// The place in the chain of the model that has this number or name.
fn position(entries: &[ModelEntry], model: &str) -> Result<usize> {
    if let Some(number) = model.parse().ok().filter(|&number| number < entries.len()) {
        return Ok(number);
    }
    let called: Vec<usize> =
        (0..entries.len()).filter(|&at| entries[at].is_called(model)).collect();
    let listed = entries.iter().enumerate().map(|(at, entry)| format!("{at} is {}", entry.name));
    let listing = listed.collect::<Vec<_>>().join(", ");
    match called[..] {
        [only] => Ok(only),
        [] => bail!("the chain has no such model; {listing}"),
        _ => bail!("several models have that name, so give a number; {listing}"),
    }
}

/// The voices for models that take one.
#[derive(Args, Deserialize, Debug, Clone, Default)]
#[group(skip)]
pub struct VoiceFlag {
    /// A recording of the voice to speak in, for rows that name none; repeat it for further speakers
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    pub voice: Vec<PathBuf>,
}
