//! Finds a table's delimiter and its header row, which may be under a title, or absent.

use super::dialect::{Cells, Dialect, Quotes, fits};
use crate::input::header::{is_audio_path, names_main_column};
use crate::input::options::NO_DELIMITER;
use crate::manifest::Columns;

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// How far down the header may be.
const HEAD_ROWS: usize = 40;

/// What tells that a layout is the right one, weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    None,
    AudioPaths,
    MainColumnName,
}

/// The top of the file, as one delimiter would have it.
pub(super) struct Layout<'a> {
    pub(super) delimiter: char,
    evidence: Evidence,
    /// They are blank if the file has no header.
    pub(super) names: Vec<String>,
    pub(super) data_start: usize,
    pub(super) first_rows: Vec<Cells<'a>>,
}

impl<'a> Layout<'a> {
    /// `exists` says whether a path, as the manifest would write it, is a file.
    pub(super) fn of(
        text: &'a str,
        exists: &dyn Fn(&str) -> bool,
        columns: &Columns,
    ) -> Option<Self> {
        let under = |delimiter| Self::under(delimiter, text, exists, columns);
        if let Some(named) = columns.options.delimiter {
            return under(named);
        }
        let best = DELIMITERS.into_iter().rev().filter_map(under).max_by_key(Self::plausibility)?;
        // In a plain list of paths, a file's name may hold a comma.
        let list = under(NO_DELIMITER).filter(|list| {
            let mut paths = list.first_rows.iter().map(|cells| &*cells[0]);
            [best.evidence, list.evidence] == [Evidence::AudioPaths; 2]
                && paths.clone().all(is_audio_path)
                && paths.find(|path| path.contains(best.delimiter)).is_none_or(exists)
        });
        list.or(Some(best))
    }

    fn plausibility(&self) -> (Evidence, bool, usize, usize) {
        let width = self.names.len();
        let rows = || self.first_rows.iter();
        let is_table =
            width > 1 && 2 * rows().filter(|cells| cells.len() == width).count() > rows().len();
        let with_paths =
            rows().filter(|cells| cells.iter().any(|cell| is_audio_path(cell))).count();
        (self.evidence, is_table, with_paths, width)
    }

    fn under(
        delimiter: char,
        text: &'a str,
        exists: &dyn Fn(&str) -> bool,
        columns: &Columns,
    ) -> Option<Self> {
        let dialect =
            Dialect { delimiter, quotes: Quotes::Enclose, are_prompts: columns.are_prompts };
        let filled = dialect.records(text).filter(|(_, cells)| !fits(cells, 0));
        let (spans, mut rows): (Vec<_>, Vec<_>) = filled.take(HEAD_ROWS).unzip();
        let names_audio = rows.iter().flatten().any(|cell| is_audio_path(cell));
        let (evidence, header) = match columns.text_is_optional {
            true if names_audio => find_header(&rows, exists, &columns.for_audio()),
            true => find_any_header(&rows, columns),
            false => find_header(&rows, exists, columns),
        };
        let (names, data_start) = match header {
            HeaderRow::At(row) => {
                let end = spans.get(row)?.end;
                (rows.drain(..=row).next_back()?.into_iter().map(String::from).collect(), end)
            }
            HeaderRow::Absent { width } => (vec![String::new(); width], 0),
        };
        Some(Self { delimiter, evidence, names, data_start, first_rows: rows })
    }
}

enum HeaderRow {
    At(usize),
    Absent { width: usize },
}

/// The first row that is no title. Any cell below it may be the word `text`, so names decide nothing.
fn find_any_header(rows: &[Cells<'_>], columns: &Columns) -> (Evidence, HeaderRow) {
    let filled = |cells: &Cells<'_>| cells.iter().filter(|cell| !cell.trim().is_empty()).count();
    let mut counts = Vec::from_iter(rows.iter().map(filled));
    counts.sort_unstable();
    let usual = counts.get(counts.len() / 2).copied().unwrap_or(0);
    let has_name = |cells: &Cells<'_>| names_main_column(cells.iter().map(|cell| &**cell), columns);
    // pandas gives its index no name, so its header starts with a blank.
    let is_header = |cells: &Cells<'_>| {
        2 * filled(cells) > usual || cells[0].trim().is_empty() || has_name(cells)
    };
    let mut row = rows.iter().position(is_header).unwrap_or(0);
    // A row of headings may group the columns whose names are below it.
    if let [above, below, ..] = &rows[row..] {
        let is_heading = !has_name(above) && !above[0].trim().is_empty();
        row += usize::from(is_heading && filled(above) < filled(below) && has_name(below));
    }
    let is_named = rows.get(row).is_some_and(|cells| cells.len() > 1 && has_name(cells));
    (if is_named { Evidence::MainColumnName } else { Evidence::None }, HeaderRow::At(row))
}

fn find_header(
    rows: &[Cells<'_>],
    exists: &dyn Fn(&str) -> bool,
    columns: &Columns,
) -> (Evidence, HeaderRow) {
    let is_name = |cell: &str| names_main_column([cell].into_iter(), columns);
    let has_name = |cells: &Cells<'_>| cells.iter().any(|cell| is_name(cell));
    // A column that the user names may be called `mic.wav`.
    let is_path = |cell: &str| !columns.are_prompts && is_audio_path(cell) && !is_name(cell);
    let path_column = |cells: &Cells<'_>| cells.iter().position(|cell| is_path(cell));
    let Some((row, column)) = (0..rows.len()).find_map(|row| Some((row, path_column(&rows[row])?)))
    else {
        // No header is among the data, even where only another delimiter would show its paths.
        let is_data =
            |cells: &Cells<'_>| cells.iter().flat_map(|cell| cell.split(DELIMITERS)).any(is_path);
        let named = rows.iter().take_while(|cells| !is_data(cells)).position(has_name);
        let evidence = if named.is_some() { Evidence::MainColumnName } else { Evidence::None };
        return (evidence, HeaderRow::At(named.unwrap_or(0)));
    };
    // The data may start with files that have no extension.
    let is_file = |cell: &str| !cell.is_empty() && !is_name(cell) && exists(cell);
    let data =
        rows[..row].iter().position(|cells| cells.get(column).is_some_and(|cell| is_file(cell)));
    let (above, below) = rows.split_at(data.unwrap_or(row));
    // A title might name the column too, so the lowest row that does is the header.
    let named = above.iter().rposition(|cells| cells.get(column).is_some_and(|cell| is_name(cell)));
    if let Some(row) = named.or_else(|| above.iter().rposition(has_name)) {
        return (Evidence::MainColumnName, HeaderRow::At(row));
    }
    // A spreadsheet pads a title with empty cells, so the fullest row is the header.
    let width = below[0].len();
    let filled = |&row: &usize| above[row].iter().filter(|cell| !cell.trim().is_empty()).count();
    let fullest =
        (0..above.len()).rev().filter(|&row| above[row].len() == width).max_by_key(filled);
    (Evidence::AudioPaths, fullest.map_or(HeaderRow::Absent { width }, HeaderRow::At))
}
