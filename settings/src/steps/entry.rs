//! One step, as a table: a `[[step]]` of a job file, a dict in Python, or what a `--step` stands for.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use pipeline_flow::StepSpec;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::text;
use crate::keys::{KeyError, MODEL, Spelling, text_of};
use crate::models::ModelEntry;

/// A step's table has exactly one of these keys.
const KINDS: [&str; 5] = ["use", MODEL, "where", "set", "select"];

#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
#[expect(clippy::large_enum_variant, reason = "a flow has only a few steps")]
pub(crate) enum StepEntry {
    /// It still lacks the settings that all the models share.
    Model(ModelEntry),
    Other(StepSpec),
}

impl StepEntry {
    /// Reads a table, or the text of a `--step`.
    pub(crate) fn of_value(value: Value, spelling: Spelling) -> Result<Self> {
        let mut table = match value {
            Value::Object(table) => table,
            Value::String(step) => {
                return Self::of_value(text::table_of(&step)?.into(), Spelling::Key);
            }
            _ => bail!("expected a table with one of {}", KINDS.join(", ")),
        };
        table.retain(|_, value| !value.is_null());
        let kind =
            match Vec::from_iter(KINDS.into_iter().filter(|&kind| table.contains_key(kind)))[..] {
                [kind] => kind,
                [] => bail!("it needs one of {}", KINDS.join(", ")),
                [one, other, ..] => bail!("it has both `{one}` and `{other}`; make them two steps"),
            };
        if kind == MODEL {
            return ModelEntry::of_value(table.into(), spelling).map(Self::Model);
        }
        let value = table.remove(kind).unwrap_or_default();
        if let Some(key) = table.keys().next().filter(|_| kind != "use") {
            bail!(KeyError::Unknown(format!(
                "{key:?} is no setting of a `{kind}` step, which has none"
            )));
        }
        let step = match kind {
            "use" => named_step(&value, table),
            "where" => sql_of(&value).map(StepSpec::Where),
            "set" => assignments(&value).map(StepSpec::Set),
            _ => names(&value).map(StepSpec::Select),
        };
        step.map(Self::Other).context(kind)
    }

    pub(super) fn model(&self) -> Option<&ModelEntry> {
        if let Self::Model(model) = self { Some(model) } else { None }
    }

    /// The table that [`Self::of_value`] reads.
    pub(crate) fn into_value(self) -> Value {
        match self {
            Self::Model(model) => model.into_value(),
            Self::Other(StepSpec::Where(condition)) => json!({"where": condition}),
            Self::Other(StepSpec::Set(columns)) => json!({"set": Value::from_iter(columns)}),
            Self::Other(StepSpec::Select(names)) => json!({"select": names}),
            Self::Other(StepSpec::Use { name, settings }) => {
                let settings = settings.as_object().into_iter().flatten();
                let keys = settings.map(|(key, value)| (key.replace('_', "-"), value.clone()));
                keys.chain([("use".into(), name.into())]).collect()
            }
            Self::Other(StepSpec::Decode(_) | StepSpec::Model(_)) => Value::Null,
        }
    }

    /// As `--step` takes it.
    pub(crate) fn text(&self) -> String {
        match self {
            Self::Model(model) => text::with_settings(&[MODEL, &model.name], &model.own.values),
            Self::Other(StepSpec::Use { name, settings }) => {
                text::with_typed_settings(name, settings.as_object().unwrap_or(&Map::new()))
            }
            Self::Other(step) => step.sql().unwrap_or_default(),
        }
    }
}

/// The step's fields have underscores, where a file's keys have dashes.
fn named_step(name: &Value, table: Map<String, Value>) -> Result<StepSpec> {
    let name = name.as_str().filter(|name| !name.is_empty()).context("expected a step's name")?;
    let settings = table.into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect();
    Ok(StepSpec::Use { name: name.into(), settings })
}

/// A number or a truth value is its own SQL.
fn sql_of(value: &Value) -> Result<String> {
    match value {
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        other => other.as_str().map(String::from).context("expected SQL, as text"),
    }
}

fn assignments(value: &Value) -> Result<Vec<(String, String)>> {
    let columns = value.as_object();
    let columns =
        columns.context("expected a table of columns, such as { text = \"transcript\" }")?;
    let assign =
        |(name, sql): (&String, &Value)| Ok((name.clone(), sql_of(sql).context(name.clone())?));
    columns.iter().map(assign).collect()
}

fn names(value: &Value) -> Result<Vec<String>> {
    let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    listed.iter().map(text_of).collect::<Option<_>>().context("expected a list of columns' names")
}

impl FromStr for StepEntry {
    type Err = String;

    fn from_str(step: &str) -> Result<Self, String> {
        Self::of_value(step.into(), Spelling::Key).map_err(|error| format!("{error:#}"))
    }
}

impl TryFrom<Value> for StepEntry {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        Self::of_value(value, Spelling::Keyword).map_err(|error| format!("{error:#}"))
    }
}
