//! A table's cells as text, and their layout for a terminal of any width.

use comfy_table::{CellAlignment, ContentArrangement, Table, presets};

use crate::column::{Column, Priority};
use crate::quantity::Quantity;
use crate::units::printable;

const GAP: u16 = 2;
/// A figure that is missing keeps its place, so the eye and `awk` can follow the columns.
const NO_FIGURE: &str = "-";

/// A table in which every column has a cell that is not empty.
#[derive(Debug, Clone)]
pub struct Grid {
    /// The line above it, which may be empty.
    pub caption: String,
    /// Its columns.
    pub columns: Vec<Column>,
    /// A cell for each column, in each row.
    pub rows: Vec<Vec<String>>,
}

impl Grid {
    /// Leaves out the empty columns. `cell` gives the text of a row in a column.
    pub fn new<R>(columns: &[Column], rows: &[R], cell: impl Fn(&R, &Column) -> String) -> Self {
        let is_used = |column: &&Column| rows.iter().any(|row| !cell(row, column).is_empty());
        let columns: Vec<Column> = columns.iter().filter(is_used).cloned().collect();
        let cells = |row| columns.iter().map(|column| printable(&cell(row, column))).collect();
        Self { caption: String::new(), rows: rows.iter().map(cells).collect(), columns }
    }

    /// The table in at most `width` characters. Columns go by their [`Priority`] until it fits, and
    /// a last line names them. If the essential ones still don't fit, their cells are wrapped.
    pub fn text(&self, width: Option<usize>) -> String {
        if self.columns.is_empty() {
            return String::new();
        }
        let all: Vec<usize> = (0..self.columns.len()).collect();
        let widths = self.table(&all).column_max_content_widths();
        let is_too_wide = |shown: &[usize]| {
            let padded: usize =
                shown.iter().map(|&at| usize::from(widths[at]) + usize::from(GAP)).sum();
            width.is_some_and(|width| padded > width + usize::from(GAP))
        };
        let mut shown = all.clone();
        while is_too_wide(&shown) {
            let priority = |place: &usize| self.columns[shown[*place]].priority;
            let least = (1..shown.len()).rev().min_by_key(priority);
            let Some(place) = least.filter(|place| priority(place) < Priority::Essential) else {
                break;
            };
            shown.remove(place);
        }
        let mut table = self.table(&shown);
        if let Some(width) = width.filter(|_| is_too_wide(&shown)) {
            table.set_content_arrangement(ContentArrangement::Dynamic);
            table.set_width(u16::try_from(width).unwrap_or(u16::MAX));
        }
        let dropped = all.iter().filter(|at| !shown.contains(at));
        let dropped = Vec::from_iter(dropped.map(|&at| self.columns[at].heading.as_str()));
        let note = match dropped[..] {
            [] => String::new(),
            _ => format!("Too narrow for {}; widen it, or use --json.", dropped.join(", ")),
        };
        let parts = [wrap(&self.caption, width), table.trim_fmt(), wrap(&note, width)];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
    }

    fn table(&self, shown: &[usize]) -> Table {
        let is_text = |at: usize| self.columns[at].quantity == Quantity::Text;
        let mut table = Table::new();
        table.load_preset(presets::NOTHING);
        table.set_header(shown.iter().map(|&at| printable(&self.columns[at].heading)));
        for row in &self.rows {
            let is_missing = |at: usize| row[at].is_empty() && !is_text(at);
            table
                .add_row(shown.iter().map(|&at| if is_missing(at) { NO_FIGURE } else { &row[at] }));
        }
        for (column, &at) in table.column_iter_mut().zip(shown) {
            column.set_padding((0, if shown.last() == Some(&at) { 0 } else { GAP }));
            column.set_cell_alignment(match is_text(at) {
                true => CellAlignment::Left,
                false => CellAlignment::Right,
            });
        }
        table
    }
}

/// Makes a line printable, and breaks it between words to fit `width`. An indented line, such as a
/// command, is left whole so that it can be copied.
pub(crate) fn wrap(line: &str, width: Option<usize>) -> String {
    let line = printable(line);
    let Some(width) = width.filter(|_| !line.starts_with(' ')) else { return line };
    let mut lines: Vec<String> = Vec::new();
    for word in line.split(' ') {
        match lines.last_mut() {
            Some(last) if last.chars().count() + word.chars().count() < width => {
                last.push(' ');
                last.push_str(word);
            }
            _ => lines.push(word.into()),
        }
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn grid() -> Grid {
        let columns = [
            Column::name("mode"),
            Column::new("errors", "errors", Quantity::Count).hiding_zero(),
            Column::new("load", "load_s", Quantity::Seconds).minor(),
            Column::new("rate", "rate", Quantity::Number).essential(),
            Column::new("GPU", "gpu", Quantity::Bytes),
            Column::new("p50", "wait.p50", Quantity::Seconds),
            Column::new("host", "host", Quantity::Bytes),
        ];
        let rows = [
            json!({"name": "a long name", "errors": 0, "load_s": 2, "rate": 1500, "host": 64e6}),
            json!({"name": "b\u{1b}", "rate": 0.5, "wait": {"p50": 0.25}, "gpu": null}),
        ];
        Grid::new(&columns, &rows, |row, column| column.cell(row))
    }

    #[test]
    fn empty_columns_are_left_out_and_text_stays_text() {
        let lines = [
            "mode           load   rate     p50   host",
            "a long name  2.00 s  1,500       -  64 MB",
            "b\\u{1b}           -  0.500  250 ms      -",
        ];
        assert_eq!(grid().text(None), lines.join("\n"));
        assert_eq!(grid().text(Some(41)), lines.join("\n"));
    }

    #[test]
    fn the_least_important_columns_go_first_and_are_named() {
        let text = |width| grid().text(Some(width)).replace('\n', " ");
        assert!(text(40).contains("Too narrow for load;"));
        assert!(text(32).contains("Too narrow for load, host;"));
        for width in 12..50 {
            let text = grid().text(Some(width));
            assert!(text.lines().all(|line| line.chars().count() <= width), "{width}:\n{text}");
            assert!(text.contains("1,500"), "{width}:\n{text}");
        }
    }
}
