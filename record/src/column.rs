//! A column of a table: which field it shows, and how.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::fields::lookup;
use crate::quantity::Quantity;
use crate::units::printable;

/// Which columns go first when a table is too wide. Among equals, the rightmost goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    /// It goes first.
    Minor,
    /// It goes once no minor column is left.
    #[default]
    Usual,
    /// It always stays.
    Essential,
}

/// A column. A table leaves it out if all of its cells are empty.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// What stands above it.
    pub heading: String,
    /// The dotted path of its field in a row. [`Record::finish`](crate::Record::finish) checks it.
    pub path: String,
    /// How its values are written.
    pub quantity: Quantity,
    /// How soon it goes when the table is too wide.
    #[serde(default)]
    pub priority: Priority,
    /// A zero is shown as an empty cell.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_zero: bool,
    /// A bare number with so many decimals is shown, in place of the quantity's own form.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decimals: Option<u8>,
    /// The value is multiplied by this, for a heading that names a unit, such as `GB/s`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
}

impl Column {
    /// A column of the usual priority.
    pub fn new(heading: &str, path: &str, quantity: Quantity) -> Self {
        Self {
            heading: heading.into(),
            path: path.into(),
            quantity,
            priority: Priority::Usual,
            hides_zero: false,
            decimals: None,
            scale: None,
        }
    }

    /// The results' names.
    pub fn name(heading: &str) -> Self {
        Self::new(heading, "name", Quantity::Text).essential()
    }

    /// Says `best` of a sole winner, and `tied` of each result in a tie.
    pub fn rank() -> Self {
        Self::new("rank", "rank", Quantity::Text).essential()
    }

    /// It stays however narrow the terminal is.
    pub fn essential(self) -> Self {
        Self { priority: Priority::Essential, ..self }
    }

    /// It is among the first to go from a narrow terminal.
    pub fn minor(self) -> Self {
        Self { priority: Priority::Minor, ..self }
    }

    /// A zero is an empty cell, so a column of zeros is left out.
    pub fn hiding_zero(self) -> Self {
        Self { hides_zero: true, ..self }
    }

    /// It shows bare numbers with so many decimals.
    pub fn with_decimals(self, decimals: u8) -> Self {
        Self { decimals: Some(decimals), ..self }
    }

    /// It shows its values times `scale`.
    pub fn scaled(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The cell of a row. It is empty if the row has no such value.
    pub fn cell(&self, row: &Value) -> String {
        let value = lookup(row, &self.path).unwrap_or(&Value::Null);
        match (value, value.as_f64().map(|number| number * self.scale.unwrap_or(1.0))) {
            (Value::Null, _) => String::new(),
            (Value::String(text), _) => printable(text),
            (_, Some(0.0)) if self.hides_zero => String::new(),
            (_, Some(number)) => match self.decimals {
                Some(decimals) => format!("{number:.*}", usize::from(decimals)),
                None => self.quantity.show(number),
            },
            (other, None) => printable(&other.to_string()),
        }
    }
}

/// Fails if `path` is no field of any of these rows, or holds what `quantity` can't show.
///
/// A field may be null, but one that is not there at all has been misspelt or renamed.
pub(crate) fn check_path(path: &str, quantity: Quantity, rows: &[&Value]) -> Result<()> {
    let values: Vec<&Value> = rows.iter().filter_map(|row| lookup(row, path)).collect();
    ensure!(rows.is_empty() || !values.is_empty(), "no result has a field `{path}`");
    let is_shown = |value: &Value| match value {
        Value::Null | Value::Number(_) => true,
        Value::String(_) | Value::Bool(_) => quantity == Quantity::Text,
        Value::Array(_) | Value::Object(_) => false,
    };
    match values.into_iter().find(|value| !is_shown(value)) {
        Some(value) => bail!("the field `{path}` holds {value}, which is no {quantity:?}"),
        None => Ok(()),
    }
}
