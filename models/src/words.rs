//! The `words` column, which is the same for every model that times words.

use pipeline_stage::protocol::ValueKind;
use serde::Serialize;

pub(crate) const COLUMN: &str = "words";
/// The option that asks for the column.
pub(crate) const OPTION: &str = "word_timestamps";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Word {
    pub(crate) word: String,
    /// Times are in seconds from the row's start.
    pub(crate) start: f64,
    pub(crate) end: f64,
    /// The model's confidence, from 0 to 1.
    pub(crate) score: f64,
}

/// The column's name and type.
pub(crate) fn output() -> (String, ValueKind) {
    let numbers = ["start", "end", "score"].map(|name| (name.into(), ValueKind::Float));
    let members = [("word".into(), ValueKind::Text)].into_iter().chain(numbers).collect();
    (COLUMN.into(), ValueKind::List(ValueKind::Struct(members).into()))
}
