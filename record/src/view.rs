//! A result as its record's description reads it.

use serde_json::{Value, json};

use crate::column::Column;
use crate::description::Description;
use crate::fields::lookup;
use crate::quantity::Quantity;
use crate::row::Row;
use crate::statistics::plausible;

/// A result, with its fields at hand by their paths.
#[derive(Debug, Clone)]
pub struct RowView<'a> {
    /// Its index in the record's results.
    pub index: usize,
    /// The result.
    pub row: &'a Row,
    pub(crate) json: Value,
    description: &'a Description,
}

impl<'a> RowView<'a> {
    pub(crate) fn new(index: usize, row: &'a Row, description: &'a Description) -> Self {
        Self { index, row, json: json!(row), description }
    }

    /// The field at a dotted path; null if there is none.
    pub fn get(&self, path: &str) -> &Value {
        lookup(&self.json, path).unwrap_or(&Value::Null)
    }

    /// The number at a dotted path, if it is [`plausible`].
    pub fn measured(&self, path: &str) -> Option<f64> {
        plausible(self.get(path).as_f64()?)
    }

    /// The field at a dotted path as text, unless it is null.
    pub fn text(&self, path: &str) -> Option<String> {
        match self.get(path) {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        }
    }

    /// The settings that it has, by their paths.
    pub fn settings(&self) -> Vec<(&'a str, String)> {
        let paths = self.description.settings.iter();
        paths.filter_map(|path| Some((path.as_str(), self.text(path)?))).collect()
    }

    /// Its [`Rate`](crate::Rate). A result that is not `ok` has none.
    pub fn rate(&self) -> Option<f64> {
        self.measured(&self.description.rate.path).filter(|_| self.row.is_ok())
    }

    /// Its rate with its fill if it has one, and otherwise its rate.
    pub fn judged_rate(&self) -> Option<f64> {
        self.rate().map(|rate| self.measured("samples_per_s_with_fill").unwrap_or(rate))
    }

    /// The rate of each trial, in the order that they ran.
    pub fn trial_rates(&self) -> Vec<f64> {
        let amounts = self.row.amounts(self.description.rate.counts).into_iter();
        let rates = amounts.zip(&self.row.trials).map(|(amount, trial)| amount / trial.wall_s);
        rates.filter_map(plausible).collect()
    }

    /// `columns` are all those of the table.
    pub(crate) fn cell(&self, column: &Column, columns: &[Column]) -> String {
        let is_rate = column.path == self.description.rate.path;
        if is_rate && !self.row.is_ok() {
            return self.row.status.to_string();
        }
        let mut cell = column.cell(&self.json);
        if cell.is_empty() {
            return cell;
        }
        if self.row.starred.contains(&column.path) {
            cell.push('*');
        }
        let has_spread_column = columns.iter().any(|other| other.quantity == Quantity::Spread);
        match self.row.spread.filter(|_| is_rate && !has_spread_column) {
            Some(spread) => format!("{cell} ±{:.0}%", 100.0 * spread),
            None => cell,
        }
    }
}
