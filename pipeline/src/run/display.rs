//! A job as its user sees it: a bar on a terminal, plain lines elsewhere, and the outcome.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use pipeline_operators::{Event, Progress, Summary};
use pipeline_record::text::{prose, terminal_width};
use pipeline_record::units::{bytes, count, counted, number, printable, seconds};
use pipeline_record::{Column, Grid, Quantity};
use serde_json::json;

use crate::say;

const FIRST_LINE_AFTER: Duration = Duration::from_secs(1);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const SHOWN_FAILURES: usize = 10;

pub(super) struct Display {
    bar: Option<ProgressBar>,
    /// When the first progress came, which is after the input was opened and checked.
    start: OnceLock<Instant>,
    /// Counted from `start`.
    next_line: Mutex<Duration>,
}

impl Display {
    /// Models draw their own bars while they load, so then this one waits for the first rows.
    pub(super) fn new(has_models: bool) -> Self {
        let has_bar = std::io::stderr().is_terminal() && !ProgressBar::new(1).is_hidden();
        let bar = has_bar.then(|| {
            let style = ProgressStyle::with_template("{bar:12} {wide_msg}");
            ProgressBar::new(1).with_style(style.unwrap_or(ProgressStyle::default_bar()))
        });
        bar.iter().filter(|_| !has_models).for_each(|bar| bar.set_message("reading the input"));
        Self { bar, start: OnceLock::new(), next_line: Mutex::new(FIRST_LINE_AFTER) }
    }

    pub(super) fn show(&self, event: Event) {
        match event {
            Event::Progress(progress) => self.advance(&progress),
            Event::Notice(notice) => self.note(&format!("warning: {}", printable(&notice))),
            _ => {}
        }
    }

    pub(super) fn clear(&self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }

    fn note(&self, line: &str) {
        match &self.bar {
            Some(bar) => bar.suspend(|| say(line)),
            None => say(line),
        }
    }

    fn advance(&self, progress: &Progress) {
        if self.start.get().is_none() && progress.resumed_rows > 0 {
            self.note(&format!("resuming, with {} done", counted(progress.resumed_rows, "row")));
        }
        let elapsed = self.start.get_or_init(Instant::now).elapsed();
        if let Some(bar) = &self.bar {
            bar.update(|state| {
                state.set_len(progress.total_rows);
                state.set_pos(progress.rows);
            });
            bar.set_message(status(progress, elapsed));
        } else if let Ok(mut next) = self.next_line.lock()
            && elapsed >= *next
        {
            *next = elapsed + LINE_INTERVAL;
            say(&status(progress, elapsed));
        }
    }
}

fn status(progress: &Progress, elapsed: Duration) -> String {
    let Progress { rows, resumed_rows, total_rows, errors, audio_s, .. } = *progress;
    let rate = (rows - resumed_rows) as f64 / elapsed.as_secs_f64().max(1e-3);
    let left = Duration::try_from_secs_f64((total_rows - rows) as f64 / rate);
    let audio = (audio_s > 0.0).then(|| format!("{} h of audio, ", number(audio_s / 3600.0)));
    format!(
        "{}/{} rows, {} rows/s, {}{}, {} left",
        count(rows),
        count(total_rows),
        number(rate),
        audio.unwrap_or_default(),
        counted(errors, "error"),
        left.map_or("?".into(), |left| format!("{:#}", HumanDuration(left))),
    )
}

pub(super) fn outcome(summary: &Summary, output: &Path) -> String {
    let audio = match summary.audio_s {
        0.0 => String::new(),
        ..360.0 => format!(" ({} s of audio)", number(summary.audio_s)),
        long => format!(" ({} h of audio)", number(long / 3600.0)),
    };
    let holds = format!(
        "{} holds {}{audio} in {}, {}.",
        output.display(),
        counted(summary.rows, "row"),
        counted(summary.shards, "shard"),
        bytes(summary.bytes)
    );
    let mut lines = vec![match &summary.run {
        Some(run) => {
            let rate = number(run.rows as f64 / run.wall_s);
            format!(
                "Finished {} in {}, {rate} rows/s.",
                counted(run.rows, "row"),
                seconds(run.wall_s)
            )
        }
        None => "The job is already complete; nothing was done.".into(),
    }];
    if let Some(update) = summary.run.as_ref().and_then(|run| run.update) {
        lines.push(format!(
            "The update kept {}, made {} and removed {}.",
            counted(update.kept, "row"),
            count(update.made),
            count(update.removed)
        ));
    }
    lines.push(holds);
    // Otherwise the table of steps says so.
    if summary.filtered > 0 && summary.steps.is_empty() {
        lines.push(format!(
            "--where dropped {} of {}.",
            count(summary.filtered),
            counted(summary.input_rows, "row")
        ));
    }
    // The problems are left whole, since they have commands to copy.
    let fitted = prose(lines, terminal_width());
    [vec![fitted], Vec::from_iter(steps(summary)), problems(summary, output)]
        .concat()
        .join("\n")
        .trim_end()
        .into()
}

/// A table of what each step did, between blank lines. A job that only decodes has none.
fn steps(summary: &Summary) -> Option<String> {
    let mut rows = Vec::from_iter(summary.steps.iter().map(|step| json!(step)));
    if rows.is_empty() {
        return None;
    }
    for (name, time_s) in [("decoding", summary.decode_s), ("writing", summary.write_s)] {
        rows.extend(
            time_s
                .filter(|&time_s| time_s > 0.0)
                .map(|time_s| json!({"name": name, "seconds": time_s})),
        );
    }
    let counts = ["took", "gave", "dropped", "failed"];
    let mut columns = vec![Column::name("step")];
    columns.extend(counts.map(|count| Column::new(count, count, Quantity::Count).essential()));
    columns.push(Column::new("time", "seconds", Quantity::Seconds).essential());
    let grid = Grid::new(&columns, &rows, |row, column| column.cell(row));
    Some(format!("\n{}\n", grid.text(terminal_width())))
}

pub(super) fn problems(summary: &Summary, output: &Path) -> Vec<String> {
    let listing = |column: &str| {
        let folder = printable(&output.to_string_lossy()).replace('\'', "''");
        let sql = format!(
            "SELECT id, {column} FROM read_manifest('{folder}') WHERE {column} IS NOT NULL"
        );
        let is_plain = !sql.contains(['"', '$', '`', '\\', '!']);
        let quoted = if is_plain {
            format!("\"{sql}\"")
        } else {
            format!("'{}'", sql.replace('\'', "'\\''"))
        };
        format!("pipeline sql {quoted}")
    };
    let mut lines = Vec::new();
    if summary.errors > 0 {
        lines.push(format!(
            "{} failed, with the cause in `error`; --retry-errors tries again:",
            counted(summary.errors, "row")
        ));
        let shown = &summary.failures[..summary.failures.len().min(SHOWN_FAILURES)];
        lines.extend(shown.iter().map(|failure| format!("  {}", printable(failure))));
        if let more @ 1.. = summary.errors - shown.len() as u64 {
            lines.push(format!("  and {} more: {}", count(more), listing("error")));
        }
    }
    if summary.filtered > 0 && summary.rows == summary.errors {
        lines.push(
            "Every row was dropped. A condition drops those where a column that it tests is null."
                .into(),
        );
    }
    if summary.warnings > 0 {
        lines.push(format!(
            "{} with a warning: {}",
            counted(summary.warnings, "row"),
            listing("warning")
        ));
    }
    lines
}
