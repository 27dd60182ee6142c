//! Fits help, lists and tables to the terminal, or to `COLUMNS`. A pipe or a file has no limit.

use clap::Command;
use comfy_table::{ColumnConstraint, ContentArrangement, Table};
use pipeline_record::text::{prose, terminal_width};

/// A column that would be narrower than this is harder to read than a table that is too wide.
const MIN_COLUMN_WIDTH: usize = 8;

/// Clap wraps the help, but it would break an example so that it could not be copied.
pub(crate) fn help(command: Command) -> Command {
    fn with_examples_broken(mut command: Command, width: usize) -> Command {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        if let Some((notes, examples)) = help.split_once("Examples:\n") {
            let lines = Vec::from_iter(examples.lines().map(|line| broken(line, width)));
            command = command.after_help(format!("{notes}Examples:\n{}", lines.join("\n")));
        }
        command.mut_subcommands(|subcommand| with_examples_broken(subcommand, width))
    }
    match terminal_width() {
        Some(width) => with_examples_broken(command, width).term_width(width),
        None => command.term_width(0),
    }
}

/// Continues a command on further lines, each of which starts with a flag.
fn broken(command: &str, width: usize) -> String {
    const CONTINUED: &str = " \\";
    let mut parts = command.split(" --");
    let mut text = parts.next().unwrap_or_default().to_string();
    for part in parts {
        let line = text.rsplit('\n').next().unwrap_or_default();
        let joined = format!("{line} --{part}{CONTINUED}");
        if joined.chars().count() > width && !line.trim().is_empty() {
            text += &format!("{CONTINUED}\n   ");
        }
        text += &format!(" --{part}");
    }
    text
}

/// `label`, and then `text` made printable and wrapped in a column of its own.
pub(crate) fn labelled(label: &str, text: &str) -> String {
    let indent = label.chars().count();
    let width = terminal_width().map(|width| width.saturating_sub(indent).max(MIN_COLUMN_WIDTH));
    format!("{label}{}", prose([text], width).replace('\n', &format!("\n{:indent$}", "")))
}

/// Wraps a table's text, so that nothing is lost. A column that has a constraint stays whole.
pub(crate) fn table(table: &mut Table) {
    /// A column's padding and its rule.
    const MARGIN: usize = 3;
    let Some(width) = terminal_width() else { return };
    let widths = table.column_max_content_widths();
    let mut least = 1;
    for (column, content) in table.column_iter_mut().zip(widths.into_iter().map(usize::from)) {
        let is_whole = content <= MIN_COLUMN_WIDTH || column.constraint().is_some();
        if is_whole {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
        least += MARGIN + if is_whole { content } else { MIN_COLUMN_WIDTH };
    }
    if least <= width {
        table.set_content_arrangement(ContentArrangement::Dynamic);
        table.set_width(u16::try_from(width).unwrap_or(u16::MAX));
    }
}
