//! Every record's figures as CSV, in base units and unrounded.

use anyhow::Result;

use crate::section::{COLUMNS, Section};
use crate::units::printable_lines;

const FIRST: [&str; 8] =
    ["record", "benchmark", "weights", "name", "status", "message", "unit", "rate"];

pub(super) fn render(sections: &[Section]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(FIRST.into_iter().chain(COLUMNS.iter().map(|column| column.key)))?;
    for Section { record, table, .. } in sections {
        let weights = match record.workload.contains_key("models") {
            true if record.has_random_weights => "random",
            true => "real",
            false => "",
        };
        for line in &table.lines {
            let (source, kind) = (record.source.as_str(), record.kind.name());
            let words = [source, kind, weights, &line.name, line.status, &line.message, table.unit];
            let figures = [&line.rate].into_iter().chain(&line.figures);
            let figures = figures.map(|figure| figure.map(|it| it.to_string()).unwrap_or_default());
            writer.write_record(words.into_iter().map(as_text).chain(figures))?;
        }
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet takes a cell that starts with an apostrophe for text.
fn as_text(cell: &str) -> String {
    let is_formula =
        cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']);
    let cell = printable_lines(cell);
    if is_formula { format!("'{cell}") } else { cell }
}
