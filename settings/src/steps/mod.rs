//! The settings that list a flow's steps, of any kind and in order.

mod entry;
#[cfg(test)]
mod tests;
mod text;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pipeline_stage::ModelSpec;
use serde::Deserialize;

pub(crate) use self::entry::StepEntry;
use crate::keys::{KeyError, Keys, STEP};
use crate::models::{Chain, ModelFlags};

/// `--step`, and the flags of the models among the steps.
#[derive(Args, Deserialize, Clone, Default)]
#[group(skip)]
pub struct StepFlags {
    /// A step: 'where SQL', 'set NAME = SQL, …', 'select NAME, …', 'model MODEL KEY=VALUE …', or a built-in one's 'NAME KEY=VALUE …';
    /// repeat it for more, which run in the order given, as does each --model among them
    #[arg(long, value_name = "STEP", help_heading = "Steps")]
    step: Vec<StepEntry>,
    /// `--model`, and what the models share.
    #[command(flatten)]
    pub models: ModelFlags,
}

impl StepFlags {
    /// Checks each step among `keys`, so that an error says which, and whether a key was unknown.
    pub fn check(keys: &Keys) -> Result<(), KeyError> {
        let steps = keys.values.get(STEP).and_then(|steps| steps.as_array());
        for (index, step) in steps.into_iter().flatten().enumerate() {
            let entry = StepEntry::of_value(step.clone(), keys.spelling);
            entry.with_context(|| format!("step {index}")).map_err(KeyError::of_any)?;
        }
        Ok(())
    }

    /// Whether any step is named.
    pub fn names_a_step(&self) -> bool {
        !self.step.is_empty() || self.models.names_a_model()
    }

    /// Whether any of the steps is a model.
    pub fn names_a_model(&self) -> bool {
        self.model_flags().names_a_model()
    }

    /// The named steps. Each model gets the shared flags, then whatever `place` sets, and then its
    /// own settings.
    pub fn chain(&self, place: impl Fn(&mut ModelSpec)) -> Result<Chain> {
        let mut chain = Chain { specs: Vec::new(), sites: Vec::new(), others: Vec::new() };
        if self.names_a_model() {
            chain = self.model_flags().chain_or("", place)?;
        }
        for (index, entry) in self.entries()?.into_iter().enumerate() {
            if let StepEntry::Other(step) = entry {
                chain.others.push((index, step));
            }
        }
        Ok(chain)
    }

    /// As [`Self::chain`], but the model `default` if no step is named.
    pub fn chain_or(&self, default: &str, place: impl Fn(&mut ModelSpec)) -> Result<Chain> {
        if self.names_a_step() { self.chain(place) } else { self.models.chain_or(default, place) }
    }

    /// The long names of the settings that any model has for itself.
    pub fn own_keys(&self, default: &str) -> Result<Vec<String>> {
        self.model_flags().own_keys(default)
    }

    /// Each step, with what `--for` gives the models.
    pub(crate) fn entries(&self) -> Result<Vec<StepEntry>> {
        ensure!(
            self.step.is_empty() || !self.models.names_a_model(),
            "both `model` and `step` are given, so their order is unknown; make each model a step"
        );
        let models =
            if self.names_a_model() { self.model_flags().entries("")? } else { Vec::new() };
        let mut models = models.into_iter().map(StepEntry::Model);
        if self.step.is_empty() {
            return Ok(models.collect());
        }
        let settled = |step: &StepEntry| match step {
            StepEntry::Model(_) => models.next(),
            other => Some(other.clone()),
        };
        Ok(self.step.iter().filter_map(settled).collect())
    }

    /// The models' flags, as if those among the steps had been given as `--model`.
    fn model_flags(&self) -> ModelFlags {
        match self.step.is_empty() {
            true => self.models.clone(),
            false => self
                .models
                .with_models(self.step.iter().filter_map(StepEntry::model).cloned().collect()),
        }
    }
}
