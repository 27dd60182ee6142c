//! What a record says of itself, so that its readers need not know its benchmark.

use serde::{Deserialize, Serialize};

use crate::column::Column;
use crate::plot::Plot;
use crate::quantity::Quantity;
use crate::trial::Amount;

/// The figure that results are ranked and compared by. More is better.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    /// The dotted path of its field in a row.
    pub path: String,
    /// Such as `samples/s`.
    pub unit: String,
    /// What a trial's own rate counts.
    pub counts: Amount,
}

impl Rate {
    /// The field `samples_per_s`.
    pub fn of_samples(unit: &str) -> Self {
        Self { path: "samples_per_s".into(), unit: unit.into(), counts: Amount::Samples }
    }

    /// Seconds of audio in a second, at `path`.
    pub fn of_audio(unit: &str, path: &str) -> Self {
        Self { path: path.into(), unit: unit.into(), counts: Amount::Audio }
    }

    /// Its column, which also has the spread, or the status of a result that is not `ok`.
    pub fn column(&self) -> Column {
        Column::new(&self.unit, &self.path, Quantity::Number).essential()
    }
}

impl Default for Rate {
    fn default() -> Self {
        Self::of_samples("samples/s")
    }
}

/// A table beside the main one. Its rows that have nothing after their first cell are left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    /// The line above it, which may be empty.
    pub caption: String,
    /// The dotted path of its list of rows in the record, or `None` for the results that are `ok`.
    pub rows: Option<String>,
    /// Its columns.
    pub columns: Vec<Column>,
}

/// How to show and compare a record.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    /// The command without its program and flags, such as `bench rtf`.
    pub title: String,
    /// Text that only the command prints, before all else, such as a table in another tool's form.
    #[serde(skip)]
    pub opening: String,
    /// The lines above the text table, which say what ran. The machine's line follows them.
    pub heading: Vec<String>,
    /// The figure that results are ranked and compared by.
    pub rate: Rate,
    /// The fields that, with its mode, tell a result from the others, such as `batch_size`.
    pub settings: Vec<String>,
    /// Other fields that bear on a result's rate. `pipeline compare` warns if they differ.
    pub conditions: Vec<String>,
    /// The columns of the main table. With none, the text has no such table.
    pub columns: Vec<Column>,
    /// Further tables.
    pub tables: Vec<Table>,
    /// The plots of a report. The first that can be drawn should show the finding.
    pub plots: Vec<Plot>,
    /// Sentences on what the figures mean, which go with the recommendation.
    pub findings: Vec<String>,
    /// What went wrong, apart from what the results say.
    pub problems: Vec<String>,
    /// Paragraphs that only the text has, such as plans. Their lines are never wrapped.
    #[serde(skip)]
    pub details: Vec<String>,
    /// Skipped results are left out of tables, as for a search that lists more than it tries.
    pub hides_skipped: bool,
    /// Each record is one point of a sweep, so a report puts those of one workload in one table.
    pub joins_runs: bool,
}

impl Description {
    /// A description with no columns yet, and with a plot of the rates.
    pub fn new(title: &str, rate: Rate) -> Self {
        Self {
            title: title.into(),
            rate,
            plots: vec![Plot::rates("Throughput")],
            ..Self::default()
        }
    }
}
