//! What is made: a source, steps and a sink.

use std::collections::BTreeMap;

use pipeline_audio::Features;
use pipeline_stage::{Code, ModelSpec, Precision};
use serde::{Deserialize, Serialize};

use crate::sink::Sink;
use crate::source::Source;

/// A piece of work. It alone decides the result, and it knows nothing of where it runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Flow {
    /// The rows, and how they arrive.
    pub source: Source,
    /// What each row passes through, in order.
    pub steps: Vec<StepSpec>,
    /// Where the rows end.
    pub sink: Sink,
    /// With a row's id, it gives the seed that models use for that row.
    pub seed: u64,
}

impl Flow {
    /// A flow with a seed of 0.
    pub fn new(source: Source, steps: impl IntoIterator<Item = StepSpec>, sink: Sink) -> Self {
        Self { source, steps: steps.into_iter().collect(), sink, seed: 0 }
    }

    /// The steps that are models, in order.
    pub fn models(&self) -> impl Iterator<Item = &Model> {
        self.steps.iter().filter_map(StepSpec::model)
    }
}

/// One step of a flow. Models and named steps decode the audio that they need by themselves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepSpec {
    /// Adds these features of each row's audio, for the sink.
    Decode(Features),
    /// Adds a model's outputs.
    Model(Model),
    /// Runs the step that is registered under a name.
    Use {
        /// The name that it is registered under.
        name: String,
        /// What the step is deserialised from.
        settings: serde_json::Value,
    },
    /// Drops the rows that don't meet this SQL condition. A row that has failed stays.
    Where(String),
    /// Adds or replaces columns, each by its name and its SQL. All see the row as it was before the step.
    Set(Vec<(String, String)>),
    /// Keeps only these of the input's columns and the earlier steps' outputs.
    Select(Vec<String>),
}

impl StepSpec {
    /// The model, if it is one.
    pub fn model(&self) -> Option<&Model> {
        if let Self::Model(model) = self { Some(model) } else { None }
    }

    /// The step as `--step` takes it, such as `where snr > 5`, if it is one of SQL.
    pub fn sql(&self) -> Option<String> {
        Some(match self {
            Self::Where(condition) => format!("where {}", condition.trim()),
            Self::Set(columns) => {
                let assign =
                    |(name, sql): &(String, String)| format!("{} = {}", quoted(name), sql.trim());
                format!("set {}", Vec::from_iter(columns.iter().map(assign)).join(", "))
            }
            Self::Select(names) => {
                format!(
                    "select {}",
                    Vec::from_iter(names.iter().map(|name| quoted(name))).join(", ")
                )
            }
            Self::Decode(_) | Self::Model(_) | Self::Use { .. } => return None,
        })
    }
}

/// A column's name, in SQL's quotes unless it is one word.
fn quoted(name: &str) -> String {
    let is_word =
        !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    if is_word { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

/// What decides a model's outputs, up to rounding. The rest of a [`ModelSpec`] is its placement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// A model's name, a hub id, a folder's whole path, or `python:MODULE:NAME`.
    pub name: String,
    /// The function or class that it is, if that came from the caller's own script.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    /// Draws the weights from a seed, for timing only.
    pub random_weights: bool,
    /// The model's own settings, such as `language`.
    pub options: BTreeMap<String, String>,
    /// Settings that give way to `options`, and that the model need not know.
    pub default_options: BTreeMap<String, String>,
    /// `None` is half precision on a GPU, and `F32` on a CPU.
    pub precision: Option<Precision>,
}

impl From<&ModelSpec> for Model {
    fn from(spec: &ModelSpec) -> Self {
        Self {
            name: spec.name.clone(),
            code: spec.code.clone(),
            random_weights: spec.random_weights,
            options: spec.options.clone(),
            default_options: spec.default_options.clone(),
            precision: spec.precision,
        }
    }
}

impl From<&ModelSpec> for StepSpec {
    fn from(spec: &ModelSpec) -> Self {
        Self::Model(spec.into())
    }
}
