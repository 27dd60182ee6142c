//! A job's named steps and SQL steps as it stores them, so that a resumed job can be held to them.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use pipeline_audio::Features;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::options::Options;
use super::stored_sql::StoredSql;
use crate::chain::{Chain, Stage};
use crate::error::{Error, Result};
use crate::row_columns::outputs_of;
use crate::step::{AnyStep, Rows};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NamedSteps {
    list: Vec<NamedStep>,
    /// All but a last filter, which is stored as `where`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) sql: Vec<StoredSql>,
    /// The name and type of each column that they and the models add, since all shards must agree.
    outputs: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct NamedStep {
    name: String,
    /// How many of the job's models come before it.
    after_models: usize,
    rows: Rows,
    hears: Option<Features>,
    /// Its settings, with their defaults filled in.
    #[serde(flatten)]
    options: Options,
}

impl NamedSteps {
    pub(super) fn of(chain: &Chain) -> Result<Self> {
        let mut list = Vec::new();
        let mut after_models = 0;
        for stage in &chain.stages {
            after_models += usize::from(stage.model().is_some());
            let Some(step) = stage.named_step() else { continue };
            let settings = settings_of(step).map_err(|error| {
                Error::Settings(format!("the settings of step {}: {error}", step.name()))
            })?;
            list.push(NamedStep {
                name: step.name().into(),
                after_models,
                rows: step.output_rows(),
                hears: stage.features.clone(),
                options: Options::new(&settings),
            });
        }
        let stored = chain.stages.len() - usize::from(chain.last_condition().is_some());
        let store =
            |(index, stage): (usize, &Stage)| Some(StoredSql::new(index, stage.sql()?.spec.sql()?));
        let sql = chain.stages[..stored].iter().enumerate().filter_map(store).collect();
        Ok(Self { list, sql, outputs: Vec::new() })
    }

    /// `schema` is that of the rows which reach the writer.
    pub(crate) fn note_outputs(&mut self, schema: SchemaRef) {
        if !self.is_empty() {
            let outputs = outputs_of(&RecordBatch::new_empty(schema)).into_iter();
            self.outputs =
                outputs.map(|(name, array)| format!("{name}: {}", array.data_type())).collect();
        }
    }

    pub(super) fn retain_sql(&mut self, is_kept: impl Fn(&StoredSql) -> bool) {
        self.sql.retain(is_kept);
        if self.is_empty() {
            self.outputs.clear();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty() && self.sql.is_empty()
    }

    /// Whether an input row may become several.
    pub(crate) fn split_rows(&self) -> bool {
        self.list.iter().any(|step| step.rows == Rows::Many)
    }

    pub(super) fn options(&self) -> impl Iterator<Item = &Options> {
        self.list.iter().map(|step| &step.options)
    }

    /// The plainest way in which they differ from `earlier`, but for their options' secrets.
    pub(super) fn change_from(&self, earlier: &Self) -> Option<String> {
        type Show = fn(&NamedSteps) -> String;
        let aspects: [(&str, Show); 4] = [
            ("the steps", |steps| steps.described(NamedStep::call)),
            ("the SQL steps", |steps| in_turn(steps.sql.iter().map(|step| format!("{step:?}")))),
            ("the outputs", |steps| steps.outputs.join(", ")),
            ("the steps", |steps| steps.described(|step| serde_json::json!(step).to_string())),
        ];
        if self == earlier {
            return None;
        }
        let mut shown = aspects.into_iter().map(|(what, show)| (what, show(earlier), show(self)));
        Some(match shown.find(|(_, was, is)| was != is) {
            Some((what, was, is)) => format!("{what} were {was}, and are now {is}"),
            None => "a URL in a step's SQL has changed".into(),
        })
    }

    fn described(&self, describe: fn(&NamedStep) -> String) -> String {
        in_turn(self.list.iter().map(describe))
    }
}

fn in_turn(steps: impl Iterator<Item = String>) -> String {
    let steps = Vec::from_iter(steps);
    if steps.is_empty() { "none".into() } else { steps.join(" then ") }
}

impl NamedStep {
    /// As in `vad(max_seconds=30.0)`.
    fn call(&self) -> String {
        let settings = self.options.shown().iter().map(|(name, value)| format!("{name}={value}"));
        format!("{}({})", self.name, Vec::from_iter(settings).join(", "))
    }
}

/// Each is text, as a model's options are, so that secrets are hidden in the same way.
fn settings_of(step: &AnyStep) -> serde_json::Result<BTreeMap<String, String>> {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    Ok(match serde_json::from_str(&step.to_json()?)? {
        Value::Object(fields) => {
            fields.into_iter().map(|(name, value)| (name, text(value))).collect()
        }
        Value::Null => BTreeMap::new(),
        other => BTreeMap::from([("value".into(), text(other))]),
    })
}
