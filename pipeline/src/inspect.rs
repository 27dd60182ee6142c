//! `pipeline inspect`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use pipeline_operators::inspect::{Options, Report, Row, Share, Spread, inspect};
use pipeline_operators::secrets::hide_urls;
use pipeline_record::text::terminal_width;
use pipeline_record::units::{count, counted, printable};
use pipeline_record::{Column, Grid};
use pipeline_settings::{ColumnFlags, Threads};

use crate::{fit, print};

const BAR_WIDTH: u64 = 40;
/// The characters before a histogram's bar.
const BAR_START: usize = 33;
const CELL_WIDTH: usize = 56;
const SHOWN_WARNINGS: usize = 20;

/// Say how an input is read, what its audio holds, and which files are bad
#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
Examples:
  pipeline inspect train.csv
  pipeline inspect 'shards/train-{000..127}.tar' --deep
  pipeline inspect podcasts/ --segment 30 --json")]
pub(crate) struct Arguments {
    /// A folder, a pattern, a manifest, a corpus, tar shards, prompts, or a job's output
    input: PathBuf,
    /// Decode every row, and not only read its headers
    #[arg(long)]
    deep: bool,
    /// Read the rows as prompts, even if a column names audio [default: if none does]
    #[arg(long, conflicts_with = "audio_column")]
    prompts: bool,
    /// How many of the first rows to show
    #[arg(long, value_name = "N", default_value = "10")]
    rows: usize,
    /// Files read at once [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<Threads>,
    /// Print the report as one JSON record
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    columns: ColumnFlags,
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { input, deep, prompts, rows, threads, json, columns } = arguments;
    let threads = threads.map(usize::from);
    let mut options =
        Options { columns: columns.columns()?, first_rows: rows, is_deep: deep, threads };
    options.columns.are_prompts = prompts;
    let style = ProgressStyle::with_template("{human_pos} of about {human_len} rows")?;
    let progress = ProgressBar::no_length().with_style(style);
    let report = inspect(&input, &options, |done, total| {
        progress.set_length(total.max(done));
        progress.set_position(done);
    });
    progress.finish_and_clear();
    let report = without_secrets(report?);
    print(&if json { serde_json::to_string(&report)? } else { render(&report) })?;
    Ok(ExitCode::SUCCESS)
}

fn without_secrets(mut report: Report) -> Report {
    let rows = [&mut report.first_rows, &mut report.bad_rows, &mut report.warned_rows];
    for row in rows.into_iter().flatten() {
        let others = [&mut row.path, &mut row.text, &mut row.error, &mut row.warning];
        for text in others.into_iter().flatten().chain([&mut row.id]) {
            *text = hide_urls(text);
        }
    }
    for note in &mut report.description.notes {
        *note = hide_urls(note);
    }
    report
}

fn render(report: &Report) -> String {
    let spread = match report.are_prompts {
        true => report
            .text_lengths
            .as_ref()
            .map(|it| histogram("Length", it, |it| format!("{it:.0}"), " characters")),
        false => report.durations.as_ref().map(|it| histogram("Duration", it, duration, "")),
    };
    let sections = [
        Some(labelled(reading(report))),
        first_rows(report),
        Some(labelled(totals(report))),
        spread,
        problems("warning", report.warnings, &report.warned_rows, SHOWN_WARNINGS, |row| {
            &row.warning
        }),
        problems("bad row", report.errors, &report.bad_rows, usize::MAX, |row| &row.error),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn labelled(lines: Vec<(&str, String)>) -> String {
    let filled = lines.into_iter().filter(|(_, text)| !text.is_empty());
    filled
        .map(|(label, text)| fit::labelled(&format!("{label:<11}"), &text))
        .collect::<Vec<_>>()
        .join("\n")
}

fn listed(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn reading(report: &Report) -> Vec<(&str, String)> {
    let description = &report.description;
    let roles = &description.columns;
    let kind = [
        Some(description.kind.into()),
        (report.are_prompts && !description.kind.contains("prompts"))
            .then(|| "as prompts with no audio".into()),
        description.files.map(|files| counted(files as u64, "file")),
        description.is_gzipped.then(|| "gzipped".into()),
        description.segment.map(|seconds| format!("cut every {seconds} s")),
    ];
    let chosen = [
        ("id", &roles.id),
        ("audio", &roles.audio),
        ("text", &roles.text),
        ("offset", &roles.offset),
        ("duration", &roles.duration),
    ];
    let others =
        roles.all.iter().filter(|name| !chosen.iter().any(|(_, role)| role.as_ref() == Some(name)));
    let mut lines = vec![
        ("Input", report.input.clone()),
        ("Read as", listed(kind)),
        ("Encoding", description.encoding.unwrap_or_default().into()),
        ("Delimiter", description.delimiter.clone().unwrap_or_default()),
        (
            "Columns",
            listed(chosen.map(|(role, name)| Some(format!("{role} = {:?}", name.as_ref()?)))),
        ),
        ("Others", listed(others.map(|name| Some(name.clone())))),
        ("Paths from", description.audio_root.clone().unwrap_or_default()),
    ];
    lines.extend(description.notes.iter().map(|note| ("Note", note.clone())));
    lines
}

fn totals(report: &Report) -> Vec<(&str, String)> {
    fn shares<K: Display>(shares: &BTreeMap<K, Share>, unit: &str) -> String {
        let mut shares: Vec<_> = shares.iter().collect();
        shares.sort_by_key(|(_, share)| std::cmp::Reverse(share.rows));
        listed(
            shares
                .iter()
                .map(|(name, it)| Some(format!("{name}{unit} ({})", counted(it.rows, "row")))),
        )
    }
    let total = report.durations.as_ref().map(|_| match report.hours {
        ..1.0 => format!("{:.4} hours ({})", report.hours, duration(report.hours * 3600.0)),
        _ => format!("{:.2} hours", report.hours),
    });
    let estimated = (report.estimated_rows > 0)
        .then(|| format!("estimated for {}", counted(report.estimated_rows, "row")));
    let checked = match report.is_deep {
        _ if report.codecs.is_empty() => "",
        true => "every row was decoded",
        false => "headers only; --deep decodes every row",
    };
    vec![
        ("Rows", format!("{}, of which {} bad", count(report.rows), count(report.errors))),
        ("Audio", listed([total, estimated])),
        ("Codecs", shares(&report.codecs, "")),
        ("Rates", shares(&report.sample_rates, " Hz")),
        ("Channels", shares(&report.channels, "")),
        ("Checked", checked.into()),
    ]
}

fn duration(seconds: f64) -> String {
    let (value, unit) = match seconds {
        ..60.0 => (seconds, "s"),
        ..3600.0 => (seconds / 60.0, "min"),
        _ => (seconds / 3600.0, "h"),
    };
    format!("{} {unit}", (value * 100.0).round() / 100.0)
}

fn histogram(title: &str, spread: &Spread, show: fn(f64) -> String, unit: &str) -> String {
    let [min, median, mean, max] = [spread.min, spread.median, spread.mean, spread.max].map(show);
    let summary = format!("{min} to {max}{unit}, median {median}, mean {mean}");
    let mut lines = vec![labelled(vec![(title, summary)])];
    let room = terminal_width().map_or(u64::MAX, |width| width.saturating_sub(BAR_START) as u64);
    let most = spread.histogram.iter().map(|bin| bin.rows).max().unwrap_or(1);
    for bin in &spread.histogram {
        let to = bin.to.map_or("or more".into(), |to| format!("to {}", show(to)));
        let bar = "█".repeat((bin.rows * BAR_WIDTH.min(room)).div_ceil(most) as usize);
        lines.push(
            format!("{:>9} {to:<10}{:>11}  {bar}", show(bin.from), count(bin.rows))
                .trim_end()
                .into(),
        );
    }
    lines.join("\n")
}

fn first_rows(report: &Report) -> Option<String> {
    let root = report.description.audio_root.as_ref().unwrap_or(&report.input);
    let path = |row: &Row| {
        let path = row.path.as_deref()?;
        let path = path.strip_prefix(root).and_then(|it| it.strip_prefix('/')).unwrap_or(path);
        // The end of a path says most.
        let start = path.char_indices().rev().nth(CELL_WIDTH).map(|(start, _)| start);
        Some(start.map_or(path.into(), |start| format!("…{}", &path[start..])))
            .filter(|it| *it != row.id)
    };
    let text = |row: &Row| {
        let text = row.text.as_deref().filter(|text| !text.is_empty())?;
        let width = if report.are_prompts { 2 * CELL_WIDTH } else { CELL_WIDTH };
        Some(
            text.char_indices()
                .nth(width)
                .map_or(text.into(), |(end, _)| format!("{}…", &text[..end])),
        )
    };
    type Cell<'a> = &'a dyn Fn(&Row) -> Option<String>;
    let columns: [(&str, Cell<'_>); 6] = [
        ("id", &|row| Some(row.id.clone())),
        ("audio", &path),
        ("offset", &|row| Some(format!("{:.3}", row.offset?))),
        ("seconds", &|row| {
            row.duration.map(|it| format!("{it:.3}")).or(row.error.as_ref().map(|_| "bad".into()))
        }),
        ("channel", &|row| Some(row.channel?.to_string())),
        ("text", &text),
    ];
    let headings = columns.map(|(name, _)| Column::name(name));
    let grid = Grid::new(&headings, &report.first_rows, |row, column| {
        let found = columns.iter().find(|(name, _)| *name == column.heading);
        found.and_then(|(_, cell)| cell(row)).unwrap_or_default()
    });
    (!report.first_rows.is_empty()).then(|| grid.text(terminal_width()))
}

fn problems(
    noun: &str,
    total: u64,
    rows: &[Row],
    most: usize,
    cause: fn(&Row) -> &Option<String>,
) -> Option<String> {
    let mut lines = vec![format!("{}:", counted(total, noun))];
    lines.extend(rows.iter().take(most).map(|row| {
        let name = row.path.clone().or((!row.id.is_empty()).then(|| row.id.clone()));
        let parts = [row.line.map(|line| format!("line {line}")), name, cause(row).clone()];
        format!("  {}", printable(&parts.into_iter().flatten().collect::<Vec<_>>().join(": ")))
    }));
    let left = total - rows.len().min(most) as u64;
    lines.extend((left > 0).then(|| format!("  and {} more", count(left))));
    (total > 0).then(|| lines.join("\n"))
}
