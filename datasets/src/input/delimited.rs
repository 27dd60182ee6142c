//! CSV and its relatives, with the delimiter and the header row worked out from the text.

use std::io::{Chain, Read};

use csv::{Reader, ReaderBuilder, StringRecord};

use super::header::{Header, is_audio_path, names_an_id, names_main_column};
use super::listing::{Head, end_of_lines};
use super::options::NO_DELIMITER;
use super::rows::RowsBuilder;
use super::text::{DAMAGE, DAMAGED_ROW, LineCounter};
use super::voices::names_audio;
use super::written::{Kind, Table};
use crate::manifest::Columns;

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// How far down the header may be, under titles and notes.
const HEAD_ROWS: usize = 40;
/// A quote that is still open after this much is a stray one.
const MAX_QUOTED_BYTES: usize = 4 << 20;
const PATHS_TRIED: usize = 16;

/// What a double quote at the start of a cell means.
#[derive(Clone, Copy, PartialEq)]
enum Quotes {
    /// It encloses the cell, if the row is well formed that way.
    Enclose,
    /// The same, unless the lines between two would do as rows. Prompts have no paths to tell by.
    EncloseUnlessRows,
    /// It is text, unless some are doubled, as when pandas has saved the file again.
    TextUnlessDoubled,
    Text,
}

pub(super) struct Delimited {
    pub(super) delimiter: char,
    quotes: Quotes,
    /// Paths are relative to `clips/`, as Common Voice's are.
    pub(super) has_clips_folder: bool,
    /// Blank if the file has no header.
    names: StringRecord,
    /// Whether a lone `""` is a row, whose text is missing.
    keeps_empty_rows: bool,
}

impl Delimited {
    /// `exists` says whether a path, as the manifest would write it, is a file.
    pub(super) fn of(
        start: &str,
        exists: &dyn Fn(&str) -> bool,
        columns: &Columns,
    ) -> Result<(Self, Head), String> {
        let named = columns.options.delimiter;
        let delimiters =
            named.into_iter().chain(DELIMITERS.into_iter().rev().filter(|_| named.is_none()));
        let layouts =
            delimiters.filter_map(|delimiter| Layout::under(start, delimiter, exists, columns));
        let Some(mut layout) = layouts.max_by_key(Layout::plausibility) else {
            return Err("the manifest is empty".into());
        };
        // A file's name may hold a comma.
        if layout.evidence == Evidence::AudioPaths
            && named.is_none()
            && let Some(list) = Layout::under(start, NO_DELIMITER, exists, columns)
            && list.sample.iter().all(|cells| is_audio_path(&cells[0]))
            && (list.sample.iter().find(|cells| cells[0].contains(layout.delimiter)))
                .is_none_or(|cells| exists(&cells[0]))
            && list.evidence == Evidence::AudioPaths
        {
            layout = list;
        }
        let Layout { delimiter, ref sample, .. } = layout;
        let has = |name| layout.names.iter().any(|it| it.trim().eq_ignore_ascii_case(name));
        let is_common_voice = has("sentence") && has("path");
        let quotes = match () {
            _ if columns.options.literal_quotes => Quotes::Text,
            _ if is_common_voice
                && has("client_id")
                && delimiter == '\t'
                && !start.starts_with('"') =>
            {
                Quotes::TextUnlessDoubled
            }
            _ if columns.are_prompts && delimiter == '\t' => Quotes::EncloseUnlessRows,
            _ => Quotes::Enclose,
        };
        let names: Vec<&str> = layout.names.iter().collect();
        let holds_paths = |column| {
            let is_path = |cells: &StringRecord| {
                cells.get(column).is_some_and(|cell| names_audio(cell, columns))
            };
            // The first prompt with a voice may be far down.
            let (mut records, mut cells) = (Records::new(start, delimiter, 1), StringRecord::new());
            let mut all = std::iter::from_fn(|| records.next(&mut cells).map(|_| is_path(&cells)));
            sample.iter().any(is_path) || columns.have_voices && all.any(|is_path| is_path)
        };
        let hint = |cause| match names[..] {
            [only] if only.contains([' ', ':']) => format!("{cause}, or give the --delimiter"),
            _ => cause,
        };
        let mut header = Header::find(&names, holds_paths, columns).map_err(hint)?;
        let audio = header.audio.unwrap_or_default();
        if layout.rows_above_data == 0 && names.len() == 2 {
            let is_sentence = |cells: &StringRecord| {
                cells
                    .get(1 - audio)
                    .is_some_and(|cell| cell.trim().contains(' ') && !is_audio_path(cell))
            };
            header = header.or_text(sample.iter().any(is_sentence).then_some(1 - audio));
        }
        let paths = || sample.iter().take(PATHS_TRIED).filter_map(|cells| cells.get(audio));
        let has_clips_folder = is_common_voice
            && header.audio.is_some()
            && paths().any(|path| !path.contains('/') && exists(&format!("clips/{path}")))
            && !paths().any(exists);

        let (mut records, mut cells) = (Records::new(start, delimiter, 1), StringRecord::new());
        records.quotes = quotes;
        for _ in 0..layout.rows_above_data {
            records.next(&mut cells);
        }
        let (data_start, decimal_comma) = (records.end_of_line(), delimiter == ';');
        let first_kind = |name| if names_an_id(name) { Kind::Text } else { Kind::Empty };
        let (mut kinds, mut rows) = (layout.names.iter().map(first_kind).collect::<Vec<_>>(), 0);
        while records.next(&mut cells).is_some() {
            if is_header(&cells, &layout.names) {
                continue;
            }
            rows += 1;
            // A row with too many cells has them in the wrong columns.
            let open = kinds.iter_mut().zip(&cells).filter(|_| fits(&cells, names.len()));
            for (kind, cell) in open.filter(|(kind, _)| **kind != Kind::Text) {
                kind.widen(Kind::of(cell.trim(), decimal_comma));
            }
        }
        let table = Table::new(&names, &kinds, &header, decimal_comma)?;
        let syntax = Self {
            delimiter,
            quotes,
            has_clips_folder,
            names: layout.names,
            keeps_empty_rows: columns.have_voices,
        };
        Ok((syntax, Head { header, table, data_start, rows }))
    }

    pub(super) fn kind(&self) -> &'static str {
        match self.delimiter {
            _ if self.has_clips_folder => "Common Voice",
            NO_DELIMITER => "list of paths",
            '\t' => "TSV",
            _ => "CSV",
        }
    }

    /// The length of the rows that start in the first `lines` lines, if `text` shows where they end.
    pub(super) fn cut(&self, text: &str, lines: usize, is_all: bool) -> Option<usize> {
        let end = end_of_lines(text, lines, is_all)?;
        if !text[..end].contains('"') {
            return Some(end);
        }
        if !is_all && text.len() < end + MAX_QUOTED_BYTES {
            return None;
        }
        let in_view = &text[..text.floor_char_boundary(end + MAX_QUOTED_BYTES)];
        let (mut records, mut cells) =
            (Records::new(in_view, self.delimiter, 1), StringRecord::new());
        records.quotes = self.quotes;
        while records.end_of_line() < end && records.next_or_blank(&mut cells).is_some() {}
        let end = records.end_of_line().max(end);
        // The last row may run on past what was in view.
        let line_end = memchr::memchr(b'\n', &text.as_bytes()[end - 1..]).map(|at| end + at);
        line_end.or(is_all.then_some(text.len()))
    }

    pub(super) fn read(
        &self,
        text: &str,
        first_line: u64,
        header: &Header,
        rows: &mut RowsBuilder,
    ) {
        let (delimiter, expected) = (self.delimiter, self.names.len());
        let mut records = Records::new(text, delimiter, first_line);
        let (mut cells, is_damaged) = (StringRecord::new(), text.contains(DAMAGE));
        (records.keeps_empty, records.quotes) = (self.keeps_empty_rows, self.quotes);
        while let Some(line) = records.next(&mut cells) {
            if is_header(&cells, &self.names) {
                continue;
            }
            let mut row = header.row(line, |column| cells.get(column), delimiter != ',');
            if is_damaged && cells.as_slice().contains(DAMAGE) {
                row.error = Some(DAMAGED_ROW.into());
            } else if !fits(&cells, expected) {
                let found = cells.len();
                row.error = Some(format!(
                    "{found} fields, not {expected}; a field that holds {delimiter:?} needs quotes"
                ));
            }
            rows.push(row, |column| cells.get(column));
        }
    }
}

/// Files joined with `cat` repeat their header, and any byte order mark.
fn is_header(cells: &StringRecord, names: &StringRecord) -> bool {
    cells.iter().map(|cell| cell.trim_start_matches('\u{feff}')).eq(names)
}

fn fits(cells: &StringRecord, columns: usize) -> bool {
    cells.iter().skip(columns).all(|extra| extra.trim().is_empty())
}

/// How sure a layout is to be the right one, weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    None,
    AudioPaths,
    MainColumnName,
}

/// The top of the file, as one delimiter would have it.
struct Layout {
    delimiter: char,
    evidence: Evidence,
    /// Blank if the file has no header.
    names: StringRecord,
    rows_above_data: usize,
    sample: Vec<StringRecord>,
}

impl Layout {
    fn plausibility(&self) -> (Evidence, bool, usize, usize) {
        let (width, rows) = (self.names.len(), self.sample.iter());
        let is_table =
            width > 1 && 2 * rows.clone().filter(|cells| cells.len() == width).count() > rows.len();
        let rows_with_paths = rows.filter(|cells| cells.iter().any(is_audio_path)).count();
        (self.evidence, is_table, rows_with_paths, width)
    }

    fn under(
        text: &str,
        delimiter: char,
        exists: &dyn Fn(&str) -> bool,
        columns: &Columns,
    ) -> Option<Self> {
        let (mut records, mut cells, mut head) =
            (Records::new(text, delimiter, 1), StringRecord::new(), Vec::new());
        while head.len() < HEAD_ROWS && records.next(&mut cells).is_some() {
            head.push(cells.clone());
        }
        let is_header = |cells: &StringRecord| names_main_column(cells.iter(), columns);
        let is_name = |cell: &str| names_main_column([cell].into_iter(), columns);
        // A column that the user names may be called `mic.wav`.
        let is_path = |cell: &str| !columns.are_prompts && is_audio_path(cell) && !is_name(cell);
        let first_path = (head.iter().enumerate())
            .find_map(|(row, cells)| Some((row, cells.iter().position(is_path)?)));
        // Files with no extension may come before it.
        let first_path = first_path.map(|(row, column)| {
            let is_file = |cell: &str| !cell.is_empty() && !is_name(cell) && exists(cell);
            let earlier = head[..row].iter().position(|it| it.get(column).is_some_and(is_file));
            (earlier.unwrap_or(row), column)
        });
        // No header is among the data, even where another delimiter would show its paths.
        let is_data =
            |cells: &StringRecord| cells.iter().flat_map(|it| it.split(DELIMITERS)).any(is_path);
        let named = match first_path {
            // The lowest row that names the column: a title might name it too.
            Some((data, column)) => (head[..data].iter())
                .rposition(|cells| cells.get(column).is_some_and(is_name))
                .or_else(|| head[..data].iter().rposition(is_header)),
            None => head.iter().take_while(|cells| !is_data(cells)).position(is_header),
        };
        let first_path = first_path.map(|(row, _)| row);
        let (evidence, rows_above_data) = match (named, first_path) {
            (Some(header), _) => (Evidence::MainColumnName, header + 1),
            (None, Some(data)) => {
                // A spreadsheet pads a title with empty cells.
                let filled =
                    |row: &usize| head[*row].iter().filter(|it| !it.trim().is_empty()).count();
                let as_wide = (0..data).rev().filter(|&row| head[row].len() == head[data].len());
                let header = as_wide.max_by_key(filled);
                (Evidence::AudioPaths, header.map_or(0, |header| header + 1))
            }
            (None, None) => (Evidence::None, 1),
        };
        let names = match rows_above_data {
            0 => vec![""; head[first_path?].len()].into(),
            rows => head.get(rows - 1)?.clone(),
        };
        Some(Self {
            delimiter,
            evidence,
            names,
            rows_above_data,
            sample: head.split_off(rows_above_data),
        })
    }
}

/// The non-blank records of a text.
///
/// Transcripts often hold bare quotes. A CSV reader would drop those, or swallow the rows that
/// follow an unclosed one, so a line that is not well-formed CSV is split with quotes as text.
struct Records<'a> {
    text: &'a str,
    delimiter: char,
    reader: Reader<Chain<&'a [u8], &'a [u8]>>,
    /// Where in the text the reader started.
    reader_start: usize,
    lines: LineCounter<'a>,
    keeps_empty: bool,
    quotes: Quotes,
}

impl<'a> Records<'a> {
    fn new(text: &'a str, delimiter: char, first_line: u64) -> Self {
        let reader = Self::reader(text, delimiter);
        let lines = LineCounter::new(text, first_line);
        Self {
            text,
            delimiter,
            reader,
            reader_start: 0,
            lines,
            keeps_empty: false,
            quotes: Quotes::Enclose,
        }
    }

    fn reader(text: &'a str, delimiter: char) -> Reader<Chain<&'a [u8], &'a [u8]>> {
        // Given three bytes at once, it would drop a byte order mark that begins a cell.
        let (first, rest) = text.as_bytes().split_at(text.len().min(1));
        ReaderBuilder::new()
            .delimiter(delimiter as u8)
            .has_headers(false)
            .flexible(true)
            .from_reader(first.chain(rest))
    }

    fn offset(&self) -> usize {
        self.reader_start + self.reader.position().byte() as usize
    }

    /// The same, but past the `\n` of a `\r\n`.
    fn end_of_line(&self) -> usize {
        let (read, rest) = self.text.split_at(self.offset());
        let line_end = ["\r\n", "\n"]
            .into_iter()
            .find(|end| !read.is_empty() && !read.ends_with('\n') && rest.starts_with(end));
        read.len() + line_end.map_or(0, str::len)
    }

    /// Reads the next record into `cells`, and returns its line.
    fn next(&mut self, cells: &mut StringRecord) -> Option<u64> {
        loop {
            let start = self.next_or_blank(cells)?;
            if self.keeps_empty && cells.len() == 1 || !fits(cells, 0) {
                return Some(self.lines.line_at(start));
            }
        }
    }

    /// Returns the record's offset.
    fn next_or_blank(&mut self, cells: &mut StringRecord) -> Option<usize> {
        let rest = self.text[self.offset()..].trim_start_matches(['\r', '\n']);
        let start = self.text.len() - rest.len();
        // It reads valid UTF-8 from memory and takes any field count, so it can't fail.
        if !self.reader.read_record(cells).ok()? {
            return None;
        }
        let written = &self.text[start..self.offset()];
        let may_enclose = || match self.quotes {
            Quotes::Enclose | Quotes::EncloseUnlessRows => true,
            Quotes::TextUnlessDoubled => written.contains("\"\""),
            Quotes::Text => false,
        };
        if written.contains('"') && !(may_enclose() && self.is_well_formed(written, cells)) {
            let line = &rest[..rest.find(['\r', '\n']).unwrap_or(rest.len())];
            let bare = |cell| {
                if matches!(self.quotes, Quotes::Enclose | Quotes::EncloseUnlessRows) {
                    unquoted(cell)
                } else {
                    cell
                }
            };
            *cells = line.split(self.delimiter).map(bare).collect();
            self.reader_start = start + line.len();
            self.reader = Self::reader(&self.text[self.reader_start..], self.delimiter);
        }
        Some(start)
    }

    /// Whether writing `cells` out again would give `written`.
    fn is_well_formed(&self, mut written: &str, cells: &StringRecord) -> bool {
        // Lines that each have the same tabs are rows, between two stray quotes.
        let tabs = || {
            written.trim_end_matches(['\r', '\n']).lines().map(|line| line.matches('\t').count())
        };
        if self.quotes == Quotes::EncloseUnlessRows
            && cells.iter().any(|cell| cell.contains('\t') && cell.contains('\n'))
            && tabs().all(|count| count + 1 == cells.len())
        {
            return false;
        }
        cells.iter().all(|cell| {
            // Two stray quotes on different lines make one cell of the rows between them.
            let holds_rows = || {
                cell.lines().skip(1).any(|line| {
                    line.contains(self.delimiter) && line.split(self.delimiter).any(is_audio_path)
                })
            };
            let rest = match written.strip_prefix('"') {
                Some(_) if holds_rows() => None,
                Some(inner) => inner
                    .strip_prefix(&cell.replace('"', "\"\""))
                    .and_then(|end| end.strip_prefix('"')),
                None => written.strip_prefix(cell),
            };
            rest.map(|rest| written = rest.strip_prefix(self.delimiter).unwrap_or(rest)).is_some()
        })
    }
}

/// Strips the quotes from a cell that has them at its ends and nowhere else.
fn unquoted(cell: &str) -> &str {
    let inner = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.filter(|inner| !inner.contains('"')).unwrap_or(cell)
}
