//! The parts that the tables of all models' benchmarks have.

use std::collections::BTreeSet;

use comfy_table::{CellAlignment, Table};
use pipeline_operators::inference::Gpu;
use pipeline_operators::{Device, Precision};

use super::record::{Verdict, Workload};
use crate::record::{Machine, Status};
use crate::units::{counted, number, printable};

/// Rates closer than this are not told apart.
pub(crate) const NOISE: f64 = 0.03;

/// What was run, and on what.
pub(crate) fn title<'a>(
    workload: &Workload,
    machine: &Machine,
    gpus: impl Iterator<Item = &'a Gpu>,
) -> String {
    let weights = match workload.weights {
        "random" => "RANDOM weights, for timing only",
        _ => "real weights",
    };
    let options = workload.options.iter().map(|(name, value)| format!(", {name} {value:.40}"));
    let options: String =
        options.chain(workload.voice.iter().map(|it| format!(", voice {it}"))).collect();
    let cards: String = gpus.map(|gpu| format!(", {}", gpu.name)).collect();
    let input = workload.input.as_deref().unwrap_or("the built-in prompts");
    let input = if workload.is_one_text { String::new() } else { format!(", on {input}") };
    let lines = [
        format!("{} with {weights}{options}{input}", workload.models.join(" then ")),
        format!("{}, {}{cards}", machine.cpu, counted(machine.cores as u64, "core")),
    ];
    lines.map(|line| printable(&line)).join("\n")
}

/// Such as `on cpu in f32`.
pub(crate) fn place(device: Device, dtype: Option<Precision>) -> String {
    format!("on {device}{}", dtype.map_or(String::new(), |dtype| format!(" in {dtype}")))
}

/// Columns from `first_figure` on are set to the right.
pub fn table(
    headings: &[&str],
    first_figure: usize,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(headings).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < first_figure {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

/// A rate with its spread, or the status that stands in its place.
pub(crate) fn rate(status: Status, rate: Option<f64>, spread: Option<f64>) -> Option<String> {
    let spread = spread.map_or(String::new(), |spread| format!(" ±{:.0}%", 100.0 * spread));
    match (status, rate) {
        (Status::Ok, Some(rate @ ..0.1)) => Some(format!("{rate:.3}{spread}")),
        (Status::Ok, _) => rate.map(|rate| number(rate) + &spread),
        _ => Some(format!("{status:?}").to_lowercase()),
    }
}

/// From each result's name, verdict and failed rows.
pub(crate) fn problems<'a>(
    results: impl Iterator<Item = (String, &'a Verdict, &'a [String])>,
) -> String {
    let (mut lines, mut all_failures) = (Vec::new(), BTreeSet::new());
    for (name, Verdict { status, message }, failures) in results {
        lines.extend(message.as_ref().map(|message| format!("{name} ({status:?}): {message}")));
        all_failures.extend(failures);
    }
    lines.extend(all_failures.into_iter().map(|it| format!("A row failed: {it}")));
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

/// Empty ones are left out.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
