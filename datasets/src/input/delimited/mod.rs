//! CSV and its relatives as rows of a manifest.

mod dialect;
mod layout;

use self::dialect::{Cells, Dialect, Quotes, fits};
use self::layout::Layout;
use super::NO_ROWS;
use super::header::{Header, is_audio_path, names_an_id};
use super::listing::{Head, end_of_lines};
use super::options::NO_DELIMITER;
use super::rows::RowsBuilder;
use super::text::{DAMAGED_ROW, LineCounter};
use super::voices::names_audio;
use super::written::{Kind, Table};
use crate::manifest::Columns;
use crate::text::DAMAGE;

/// A quote that is still open after this much is a stray one.
const MAX_QUOTED_BYTES: usize = 4 << 20;
const PATHS_TRIED: usize = 16;

pub(super) struct Delimited {
    dialect: Dialect,
    /// Paths are relative to `clips/`, as Common Voice's are.
    pub(super) has_clips_folder: bool,
    /// They are blank if the file has no header.
    names: Vec<String>,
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
        let Layout { delimiter, names, data_start, first_rows, .. } =
            Layout::of(start, exists, columns).ok_or(NO_ROWS[1])?;
        let has = |wanted| names.iter().any(|name| name.trim().eq_ignore_ascii_case(wanted));
        let is_common_voice = has("sentence") && has("path");
        let is_as_published = has("client_id") && delimiter == '\t' && !start.starts_with('"');
        let quotes = match columns.options.literal_quotes {
            true => Quotes::Text,
            false if is_common_voice && is_as_published => Quotes::TextUnlessDoubled,
            false => Quotes::Enclose,
        };
        let dialect = Dialect { delimiter, quotes, are_prompts: columns.are_prompts };
        let mut delimited =
            Self { dialect, has_clips_folder: false, names, keeps_empty_rows: columns.have_voices };
        let data = &start[data_start..];
        let header = delimited.header(data, &first_rows, columns)?;
        let paths =
            || first_rows.iter().take(PATHS_TRIED).filter_map(|cells| cells.get(header.audio?));
        delimited.has_clips_folder = is_common_voice
            && paths().any(|path| !path.contains('/') && exists(&format!("clips/{path}")))
            && !paths().any(|path| exists(path));

        let decimal_comma = delimiter == ';';
        let names: Vec<&str> = delimited.names.iter().map(String::as_str).collect();
        let first_kind = |name: &&str| if names_an_id(name) { Kind::Text } else { Kind::Empty };
        let mut kinds: Vec<Kind> = names.iter().map(first_kind).collect();
        let mut rows = 0;
        for (_, cells) in delimited.rows(data).filter(|(_, cells)| !fits(cells, 0)) {
            rows += 1;
            // A row with too many cells has them in the wrong columns.
            let typed = kinds.iter_mut().zip(&cells).filter(|_| fits(&cells, names.len()));
            for (kind, cell) in typed.filter(|(kind, _)| **kind != Kind::Text) {
                kind.widen(Kind::of(cell.trim(), decimal_comma));
            }
        }
        let table = Table::new(&names, &kinds, &header, decimal_comma)?;
        Ok((delimited, Head { header, table, data_start, rows }))
    }

    fn header(
        &self,
        data: &str,
        first_rows: &[Cells<'_>],
        columns: &Columns,
    ) -> Result<Header, String> {
        let names: Vec<&str> = self.names.iter().map(String::as_str).collect();
        let holds_paths = |column: usize| {
            let has_path = |cells: &Cells<'_>| {
                cells.get(column).is_some_and(|cell| names_audio(cell, columns))
            };
            // The first prompt with a voice may be far down.
            first_rows.iter().any(has_path)
                || columns.have_voices && self.rows(data).any(|(_, cells)| has_path(&cells))
        };
        let header =
            Header::find(&names, holds_paths, columns).map_err(|cause| match names[..] {
                [only] if only.contains([' ', ':']) => format!("{cause}, or give the --delimiter"),
                _ => cause,
            })?;
        if names != ["", ""] {
            return Ok(header);
        }
        // Of two columns with no names, the one beside the audio is the text if it has sentences.
        let other = 1 - header.audio.unwrap_or_default();
        let mut cells = first_rows.iter().filter_map(|cells| cells.get(other));
        let has_sentences = cells.any(|cell| cell.trim().contains(' ') && !is_audio_path(cell));
        Ok(header.or_text(has_sentences.then_some(other)))
    }

    pub(super) fn delimiter(&self) -> char {
        self.dialect.delimiter
    }

    pub(super) fn kind(&self) -> &'static str {
        match self.delimiter() {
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
        let mut record_ends = self.dialect.records(in_view).map(|(span, _)| span.end);
        let end = record_ends.find(|&record_end| record_end >= end).unwrap_or(end);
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
        let delimiter = self.delimiter();
        let width = self.names.len();
        let mut lines = LineCounter::new(text, first_line);
        for (start, cells) in self.rows(text) {
            let cell = |column: usize| cells.get(column).map(|cell| &**cell);
            let mut row = header.row(lines.line_at(start), cell, delimiter != ',');
            if cells.iter().any(|cell| cell.contains(DAMAGE)) {
                row.error = Some(DAMAGED_ROW.into());
            } else if !fits(&cells, width) {
                let found = cells.len();
                row.error = Some(format!(
                    "{found} fields, not {width}; a field that holds {delimiter:?} needs quotes"
                ));
            }
            rows.push(row, cell);
        }
    }

    /// Each row's offset and cells. Files that were joined with `cat` repeat their header.
    fn rows<'a>(&self, text: &'a str) -> impl Iterator<Item = (usize, Cells<'a>)> {
        let records = self.dialect.records(text).map(|(span, cells)| (span.start, cells));
        records.filter(|(_, cells)| {
            (self.keeps_empty_rows && cells.len() == 1 || !fits(cells, 0)) && *cells != self.names
        })
    }
}
