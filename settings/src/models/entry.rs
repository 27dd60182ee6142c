//! One model of a chain, with the settings that are its own.

use std::convert::Infallible;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pipeline_flow::Site;
use pipeline_stage::{Code, ModelSpec};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::options::OptionFlags;
use super::placement::ModelPlacementFlags;
use crate::keys::{Keys, Spelling, text_of};
use crate::values::BatchSize;

/// The key of a model's own that says where it runs. A command's `workers` says how many to start.
pub(crate) const SITE: &str = "workers";
const CLIENT: &str = "client";
const OTHER_STEPS: [&str; 4] = ["use", "where", "set", "select"];

/// All that may differ between the models of a chain.
#[derive(Args, Deserialize)]
struct OwnSettings {
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    placement: ModelPlacementFlags,
    #[arg(long)]
    batch_size: Option<BatchSize>,
    #[arg(long, value_delimiter = ',')]
    workers: Vec<String>,
}

/// A `--model`, a step that is a model, or a name or a dict in Python.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct ModelEntry {
    pub(crate) name: String,
    pub(crate) own: Keys,
    /// A function or class from a Python script. It may hold secrets, so it is never written out.
    code: Option<Code>,
}

impl ModelEntry {
    pub(super) fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            own: Keys::none(Keys::command_of::<OwnSettings>(), Spelling::Key),
            code: None,
        }
    }

    /// Reads a name, or a table with `model` and that model's own settings.
    pub(crate) fn of_value(value: Value, spelling: Spelling) -> Result<Self> {
        let Value::Object(mut table) = value else {
            return Ok(Self::named(&text_of(&value).context("expected a model's name")?));
        };
        if let Some(kind) = OTHER_STEPS.iter().find(|&&kind| table.contains_key(kind)) {
            bail!("a model can't have `{kind}`; give the models and the other steps as `step`");
        }
        let name = table.remove("model").as_ref().and_then(text_of);
        let mut entry = Self::named(&name.context("it needs `model`, with one model's name")?);
        entry.code = table.remove("code").map(Code::deserialize).transpose().context("code")?;
        entry.set(table, spelling)?;
        Ok(entry)
    }

    /// Checks some settings, and takes them in place of any that the model has.
    pub(super) fn set(&mut self, mut table: Map<String, Value>, spelling: Spelling) -> Result<()> {
        // A switch that is off counts as not given, but this one must undo the chain's.
        if table.get("timestamps") == Some(&false.into()) {
            table.insert("timestamps".into(), "false".into());
        }
        let keys = Keys::of_table(&Keys::command_of::<OwnSettings>(), table, spelling)?;
        site(keys.read::<OwnSettings>()?.workers)?;
        keys.override_in(&mut self.own);
        Ok(())
    }

    /// Whether `name` is the model's, or the end of it, as a Python stage's class is.
    pub(super) fn is_called(&self, name: &str) -> bool {
        let start = self.name.trim_end_matches('/').strip_suffix(name.trim_end_matches('/'));
        start.is_some_and(|start| start.is_empty() || start.ends_with(['/', ':']))
    }

    /// Changes what the model sets for itself, and says where it runs.
    pub(super) fn apply(&self, spec: &mut ModelSpec) -> Result<Site> {
        let own: OwnSettings = self.own.read()?;
        if self.own.has("timestamps") {
            spec.options.remove("timestamps");
        }
        spec.code.clone_from(&self.code);
        own.options.apply(spec);
        own.placement.apply(spec, own.batch_size.map(usize::from));
        site(own.workers)
    }

    /// The table that [`Self::of_value`] reads.
    pub(crate) fn into_value(self) -> Value {
        let mut table = self.own.values;
        table.insert("model".into(), self.name.into());
        table.into()
    }
}

fn site(workers: Vec<String>) -> Result<Site> {
    if workers == [CLIENT] {
        return Ok(Site::Client);
    }
    ensure!(
        workers.iter().all(|worker| worker != CLIENT && !worker.is_empty()),
        "{SITE}: expected workers' addresses, their numbers from 0, or `{CLIENT}` alone"
    );
    Ok(if workers.is_empty() { Site::Auto } else { Site::Workers(workers) })
}

impl FromStr for ModelEntry {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(Self::named(name))
    }
}

impl TryFrom<Value> for ModelEntry {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        Self::of_value(value, Spelling::Keyword)
    }
}
