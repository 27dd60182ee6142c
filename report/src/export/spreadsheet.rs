//! Every record's figures as CSV, in base units and unrounded.

use anyhow::Result;
use pipeline_record::units::printable_lines;

use crate::section::Section;
use crate::shared_columns::SHARED_COLUMNS;

const FIRST: [&str; 8] =
    ["record", "benchmark", "weights", "name", "status", "message", "unit", "rate"];
const LAST: [&str; 2] = ["rank", "warnings"];

pub(super) fn render(sections: &[Section]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let shared = SHARED_COLUMNS.iter().map(|column| column.key);
    writer.write_record(FIRST.into_iter().chain(shared).chain(LAST))?;
    for Section { saved, .. } in sections {
        let record = &saved.record;
        let weights = match record.workload.contains_key("models") {
            true if saved.has_random_weights() => "random",
            true => "real",
            false => "",
        };
        for view in record.views() {
            let status = view.row.status.to_string();
            let message = view.row.message.as_deref().unwrap_or_default();
            let unit = &record.description.rate.unit;
            let first: [&str; 7] =
                [&saved.source, &record.benchmark, weights, &view.row.name, &status, message, unit];
            let shared =
                SHARED_COLUMNS.iter().map(|column| view.rate().and(view.get(column.path).as_f64()));
            let figures = [view.rate()].into_iter().chain(shared);
            let figures =
                figures.map(|figure| figure.map(|value| value.to_string()).unwrap_or_default());
            let last = [
                as_text(&view.text("rank").unwrap_or_default()),
                as_text(&record.warnings.join(" ")),
            ];
            writer.write_record(first.into_iter().map(as_text).chain(figures).chain(last))?;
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
