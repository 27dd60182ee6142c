//! `pipeline compare`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pipeline_record::text::{paragraphs, prose, terminal_width};
use pipeline_record::units::{counted, number, printable};
use pipeline_record::{Column, Grid, Quantity};
use pipeline_report::compare::{
    CONFIDENCE, Comparison, Options, Outcome, RUNS_TO_MEASURE_NOISE, Verdict, compare,
};
use pipeline_report::records::{self, Saved};
use serde_json::json;

use crate::{print, say};

/// Say which rows of a benchmark got faster or slower, and by how much
#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
Runs differ more than the trials within one do. For a gate, give each side five runs or more, made in
turns: append each run's --json to that side's file.

Examples:
  pipeline compare old.json new.json
  pipeline compare main.jsonl branch.jsonl --fail-below 0.95
  pipeline compare baseline/ tonight.json --json")]
pub(crate) struct Arguments {
    /// A file of one or more records, as --json prints them, or a folder of such files
    old: PathBuf,
    /// The same, for the runs to judge
    new: PathBuf,
    /// Exit with 1 if a row's ratio is below this and not by chance, or a row failed or is missing
    #[arg(long, value_name = "R", value_parser = parse_ratio)]
    fail_below: Option<f64>,
    /// The least standard deviation between runs to assume, if neither side has three
    #[arg(long, value_name = "P%", default_value = "3%", value_parser = parse_percentage)]
    noise: f64,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
}

fn parse_ratio(text: &str) -> Result<f64, &'static str> {
    let ratio = text.parse().ok().filter(|&ratio| ratio > 0.0 && ratio <= 10.0);
    ratio.ok_or("expected the new rate over the old, such as 0.95, above 0 and up to 10")
}

fn parse_percentage(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let share = percent.map(|it| it / 100.0).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("expected a percentage, from 0% to 100%")
}

fn read(path: &Path) -> Result<Vec<Saved>> {
    if !path.is_dir() {
        return records::read(path);
    }
    let entries = path.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let entries = entries.with_context(|| format!("can't read {}", path.display()))?;
    let mut files: Vec<PathBuf> = entries.iter().map(|entry| entry.path()).collect();
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = name.trim_end_matches(".gz");
        !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".jsonl"))
    });
    files.sort();
    ensure!(!files.is_empty(), "{} has no .json or .jsonl file", path.display());
    Ok(files.iter().map(|file| records::read(file)).collect::<Result<Vec<_>>>()?.concat())
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { old, new, fail_below, noise, json } = arguments;
    let comparison = compare(&read(&old)?, &read(&new)?, Options { fail_below, noise })?;
    comparison.warnings.iter().for_each(|it| say(&format!("warning: {}", printable(it))));
    print(&if json { serde_json::to_string(&comparison)? } else { render(&comparison) })?;
    Ok(if comparison.passed == Some(false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Its name in the JSON, with spaces.
fn verdict(outcome: &Outcome) -> String {
    json!(outcome.verdict).as_str().unwrap_or_default().replace('_', " ")
}

fn table(results: &[Outcome]) -> Grid {
    let columns = [
        Column::name("row"),
        Column::new("verdict", "verdict", Quantity::Text).essential(),
        Column::new("unit", "unit", Quantity::Text).minor(),
        Column::new("old", "old.rate", Quantity::Number),
        Column::new("new", "new.rate", Quantity::Number),
        Column::new("ratio", "ratio", Quantity::Number).with_decimals(3).essential(),
        Column::new("interval", "interval", Quantity::Text).essential(),
        Column::new("runs", "runs", Quantity::Text).minor(),
    ];
    let row = |outcome: &Outcome| {
        let mut row = json!(outcome);
        row["verdict"] = json!(verdict(outcome));
        row["interval"] =
            json!(outcome.ratio.map(|ratio| format!("{:.3} to {:.3}", ratio.low, ratio.high)));
        row["runs"] = json!(format!("{}, {}", outcome.old.runs, outcome.new.runs));
        row
    };
    Grid::new(&columns, &Vec::from_iter(results.iter().map(row)), |row, column| column.cell(row))
}

fn method(Comparison { results, options, .. }: &Comparison) -> String {
    let level = 100.0 * CONFIDENCE;
    let usual = format!("Ratios are new over old, and the intervals hold together at {level:.0}%.");
    if !results.iter().filter_map(|it| it.ratio).any(|it| it.is_noise_assumed) {
        return usual;
    }
    let noise = number(100.0 * options.noise);
    format!(
        "{usual}\nThey assume that runs vary by {noise}% (--noise), or more if trials scatter.\n\
         With {RUNS_TO_MEASURE_NOISE} runs on each side, that is measured instead."
    )
}

fn gate(Comparison { results, options, passed, .. }: &Comparison) -> Option<String> {
    let least = options.fail_below?;
    let failing = results.iter().filter(|it| it.fails_gate);
    let line = |it: &Outcome| match (it.verdict, it.ratio) {
        (Verdict::Failed, _) | (_, None) => format!("\n  {}: {}", printable(&it.name), verdict(it)),
        (_, Some(found)) => format!("\n  {}: {:.3}", printable(&it.name), found.ratio),
    };
    Some(match (passed, failing.clone().count() as u64) {
        (Some(true), _) => format!("The gate at {least} passed."),
        (_, 0) => format!("The gate at {least} failed, since nothing was compared."),
        (_, count) => {
            let lines: String = failing.map(line).collect();
            format!("The gate at {least} failed on {}:{lines}", counted(count, "row"))
        }
    })
}

fn render(comparison: &Comparison) -> String {
    let width = terminal_width();
    let failure =
        |outcome: &Outcome| Some(format!("{}: {}", outcome.name, outcome.message.as_ref()?));
    paragraphs([
        table(&comparison.results).text(width),
        prose(comparison.results.iter().filter_map(failure), width),
        prose(method(comparison).lines(), width),
        prose(gate(comparison).unwrap_or_default().lines(), width),
    ])
}
