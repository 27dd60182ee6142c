//! Splits delimited text into records.
//!
//! Transcripts often hold bare quotes. The `csv` crate would drop those, or swallow the rows after
//! an unclosed one, so a line that is not well-formed CSV is split with its quotes as text.

use std::borrow::Cow;
use std::io::Cursor;
use std::ops::Range;

use csv::{Position, ReaderBuilder, StringRecord};

use crate::input::header::is_audio_path;
use crate::text::MARK;

pub(super) type Cells<'a> = Vec<Cow<'a, str>>;

/// What a double quote at the start of a cell means.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quotes {
    /// It encloses the cell, if the row is well formed that way.
    Enclose,
    /// It is text unless some are doubled, as when pandas has saved Common Voice's file again.
    TextUnlessDoubled,
    Text,
}

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub(super) delimiter: char,
    pub(super) quotes: Quotes,
    pub(super) are_prompts: bool,
}

impl Dialect {
    /// Each record's bytes, with its line end, and its cells. Empty lines are passed over.
    pub(super) fn records(self, text: &str) -> impl Iterator<Item = (Range<usize>, Cells<'_>)> {
        let mut reader = ReaderBuilder::new()
            .delimiter(self.delimiter as u8)
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(1 << 10)
            .from_reader(Cursor::new(text));
        let mut parsed = StringRecord::new();
        let mut end = 0;
        std::iter::from_fn(move || {
            let rest = text[end..].trim_start_matches(['\r', '\n', MARK]);
            let start = text.len() - rest.len();
            let line_len = memchr::memchr2(b'\r', b'\n', rest.as_bytes()).unwrap_or(rest.len());
            let line = Some(&rest[..line_len]).filter(|line| !line.is_empty())?;
            let mut read_quoted = || {
                reader.seek(Position::new().set_byte(start as u64).clone()).ok()?;
                reader.read_record(&mut parsed).ok()?;
                let written =
                    text[start..reader.position().byte() as usize].trim_end_matches(['\r', '\n']);
                let cells = || parsed.iter().map(|cell| cell.to_string().into()).collect();
                self.is_well_formed(written, &parsed).then(|| (written, cells()))
            };
            let may_be_quoted = self.quotes != Quotes::Text && line.contains('"');
            let quoted = if may_be_quoted { read_quoted() } else { None };
            let (written, cells) = quoted.unwrap_or_else(|| (line, self.split(line)));
            let after = &rest[written.len()..];
            let line_end = if after.starts_with("\r\n") { 2 } else { after.len().min(1) };
            end = start + written.len() + line_end;
            Some((start..end, cells))
        })
    }

    /// Splits a line at every delimiter. Only quotes that are at both ends of a cell enclose it.
    fn split(self, line: &str) -> Cells<'_> {
        let unquoted = |cell| {
            let inner = str::strip_prefix(cell, '"').and_then(|rest| rest.strip_suffix('"'));
            inner.filter(|inner| self.quotes == Quotes::Enclose && !inner.contains('"'))
        };
        line.split(self.delimiter).map(|cell| unquoted(cell).unwrap_or(cell).into()).collect()
    }

    /// Whether `cells` account for every character of `written`, and hold no rows of their own.
    fn is_well_formed(self, written: &str, cells: &StringRecord) -> bool {
        let rest = cells.iter().try_fold(written, |rest, cell| {
            let after = match rest.strip_prefix('"') {
                Some(inner) => inner.strip_prefix(&cell.replace('"', "\"\""))?.strip_prefix('"')?,
                None => rest.strip_prefix(cell)?,
            };
            Some(after.strip_prefix(self.delimiter).unwrap_or(after))
        });
        rest.is_some()
            && (self.quotes == Quotes::Enclose || written.contains("\"\""))
            && !cells
                .iter()
                .any(|cell| cell.contains('\n') && self.holds_rows(cell, written, cells.len()))
    }

    /// Whether a cell of several lines is really the rows between two stray quotes.
    fn holds_rows(self, cell: &str, written: &str, width: usize) -> bool {
        let delimiter = self.delimiter;
        let has_path =
            |line: &str| line.contains(delimiter) && line.split(delimiter).any(is_audio_path);
        // Prompts have no paths to tell by, but seldom hold tabs.
        let are_tabbed_prompts = self.are_prompts && delimiter == '\t' && cell.contains('\t');
        cell.lines().skip(1).any(has_path)
            || are_tabbed_prompts && written.lines().all(|line| line.split('\t').count() == width)
    }
}

/// Whether nothing but blanks follows the first `width` cells.
pub(super) fn fits(cells: &Cells<'_>, width: usize) -> bool {
    cells.iter().skip(width).all(|extra| extra.trim().is_empty())
}
