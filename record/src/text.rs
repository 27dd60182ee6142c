//! A record as text for a terminal.

use std::io::stdout;

use terminal_size::{Width, terminal_size_of};

use crate::grid::{Grid, wrap};
use crate::record::Record;
use crate::row::Row;
use crate::units::{count, counted, printable, printable_lines};

const SHOWN_FAILURES: usize = 10;

/// The width to fit: `COLUMNS`, or else the terminal's. A pipe or a file has no limit.
pub fn terminal_width() -> Option<usize> {
    let asked = std::env::var("COLUMNS").ok().and_then(|columns| columns.trim().parse().ok());
    let actual = || terminal_size_of(stdout()).map(|(Width(width), _)| usize::from(width));
    asked.filter(|&width| width > 0).or_else(actual)
}

/// Joins the parts with blank lines, and leaves out the empty ones.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n")
}

/// Makes each line printable, and wraps those that are not indented to fit `width`.
pub fn prose(lines: impl IntoIterator<Item = impl AsRef<str>>, width: Option<usize>) -> String {
    Vec::from_iter(lines.into_iter().map(|line| wrap(line.as_ref(), width))).join("\n")
}

impl Record {
    /// Everything that the command prints, fitted to `width`; see [`terminal_width`].
    pub fn text(&self, width: Option<usize>) -> String {
        let description = &self.description;
        let heading = prose(description.heading.iter().cloned().chain(self.hardware()), width);
        let grids = [self.grid(&description.columns)].into_iter().chain(self.further_grids());
        let tables = grids.map(|grid: Grid| grid.text(width));
        let details = description.details.iter().map(|detail| prose(detail.lines(), width));
        let warnings = self.warnings.iter().map(|warning| format!("Warning: {warning}"));
        let recommendation = self.recommendation.iter().flat_map(|lines| lines.lines());
        let ending = [
            prose(&self.notes, width),
            prose(self.problem_lines(), width),
            prose(warnings, width),
            prose(description.findings.iter().map(String::as_str).chain(recommendation), width),
        ];
        let opening = printable_lines(&description.opening);
        paragraphs([opening, heading].into_iter().chain(tables).chain(details).chain(ending))
    }

    /// The processor and the GPUs, in a line.
    pub fn hardware(&self) -> Option<String> {
        let machine = self.machine.as_ref()?;
        let gpus =
            String::from_iter(self.gpus.values().flatten().map(|gpu| format!(", {}", gpu.name)));
        let cores = counted(machine.cores as u64, "core");
        Some(format!("{}, {cores}, {}{gpus}", machine.cpu, machine.simd))
    }

    /// Which rows failed, and why results have no figures. It goes beside `--json`, which has no table.
    pub fn problems(&self) -> String {
        Vec::from_iter(self.problem_lines().iter().map(|line| printable(line))).join("\n")
    }

    fn problem_lines(&self) -> Vec<String> {
        let rows = Vec::from_iter(self.views().into_iter().map(|view| view.row));
        let mut lines = Vec::new();
        // Results mostly fail on the same rows, which are then listed once.
        let mut listed = Vec::new();
        for row in rows.iter().filter(|row| row.errors > 0) {
            if !listed.contains(&row.errors) {
                listed.push(row.errors);
                let is_common =
                    rows.iter().all(|other| other.rows == 0 || other.errors == row.errors);
                let scope = if is_common { String::new() } else { format!(" in {}", row.name) };
                lines.extend(failed_rows(row, &scope));
            }
        }
        lines.extend(rows.iter().filter_map(|row| row.problem()));
        lines.extend(self.description.problems.iter().cloned());
        lines
    }
}

fn failed_rows(row: &Row, scope: &str) -> Vec<String> {
    let end = if row.failures.is_empty() { "." } else { ":" };
    let all = counted(row.rows, "row");
    let mut lines =
        vec![format!("{} of {all} failed{scope}, and count in no rate{end}", count(row.errors))];
    lines.extend(row.failures.iter().take(SHOWN_FAILURES).map(|failure| format!("  {failure}")));
    if row.failures.len() > SHOWN_FAILURES {
        let more = count(row.errors.saturating_sub(SHOWN_FAILURES as u64));
        lines.push(format!("  and {more} more; --json names {}", count(row.failures.len() as u64)));
    }
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Column, Description, Quantity, Rate, Status, Table, Trial};

    fn measured(mode: &str, batch_size: u64, walls_s: [f64; 3]) -> Row {
        let mut row = Row { rows: 100, ..Row::new(mode) };
        row.set_trials(walls_s.map(Trial::timed).into());
        row.add(&json!({"batch_size": batch_size, "gap_s": {"p99": 0.5}})).unwrap();
        row
    }

    fn record() -> Record {
        let mut description = Description::new("bench toy", Rate::of_samples("rows/s"));
        let gap = Column::new("gap", "gap_s.p99", Quantity::Seconds);
        description.columns =
            vec![Column::name("mode"), description.rate.column(), gap, Column::rank()];
        description.settings = vec!["batch_size".into()];
        let mut full = Row::new("d\u{1b}");
        full.fail(Status::Oom, "too\nlarge");
        let results = vec![
            Row { is_bound: true, ..measured("bound", 1, [0.1; 3]) },
            measured("a", 1, [4.0; 3]),
            measured("b", 1, [1.05; 3]),
            measured("b", 2, [1.0; 3]),
            full,
        ];
        Record { results, description, ..Record::default() }
    }

    #[test]
    fn a_tie_is_shown_and_survives_json() {
        let mut record = record();
        record.recommendation = record.judge(|_| true).map(|verdict| record.advice(&verdict));
        record.finish().unwrap();
        assert_eq!(
            (record.best, &record.tied[..], record.advised),
            (Some(3), &[2, 3][..], Some(2))
        );
        let expected = "\
mode               rows/s     gap  rank
bound, batch 1  1,000 ±0%  500 ms
a, batch 1       25.0 ±0%  500 ms
b, batch 1       95.2 ±0%  500 ms  tied
b, batch 2        100 ±0%  500 ms  tied
d\\u{1b}               oom       -

d\\u{1b}: oom: too\\nlarge

It is a tie: b, batch 1 and b, batch 2 are within the noise of the fastest. \
Choose b, batch 1, the simplest: 95.2 rows/s.";
        assert_eq!(record.text(None), expected);
        let read: Record = serde_json::from_value(json!(record)).unwrap();
        assert_eq!(read.text(None), expected);
        assert!(record.text(Some(32)).lines().all(|line| line.chars().count() <= 32));
    }

    #[test]
    fn a_result_is_judged_with_its_fill() {
        let mut record = record();
        record.results[3].fill_s = Some(2.0);
        record.results[3].set_trials([0.001, 0.01, 0.1].map(Trial::timed).into());
        let verdict = record.judge(|_| true).unwrap();
        assert_eq!(record.advice(&verdict), "The fastest is b, batch 1: 95.2 rows/s.");
    }

    #[test]
    fn a_busy_machine_and_a_wide_spread_are_warned_of() {
        let mut record = Record { other_load: Some(0.4), ..record() };
        record.results[1] = measured("a", 1, [3.0, 4.0, 5.0]);
        record.finish().unwrap();
        let warnings = "Warning: The machine was busy: other processes took 40% of its CPUs.\n\
            Warning: The spread is wide, up to ±20.0%, in a, batch 1.";
        assert!(record.text(None).ends_with(warnings), "{}", record.text(None));
    }

    #[test]
    fn a_misspelt_field_is_an_error_and_no_empty_cell() {
        let error = |change: fn(&mut Description)| {
            let mut record = record();
            change(&mut record.description);
            format!("{:#}", record.finish().unwrap_err())
        };
        assert!(
            error(|own| own.columns[2].path = "gap_s.p999".into()).ends_with("field `gap_s.p999`")
        );
        assert!(error(|own| own.columns[2].path = "gap_s".into()).ends_with("is no Seconds"));
        assert!(error(|own| own.settings[0] = "batch".into()).ends_with("field `batch`"));
        let missing_list = |own: &mut Description| {
            own.tables.push(Table { rows: Some("gone".into()), ..Table::default() });
        };
        assert!(error(missing_list).contains("no list"));
    }
}
