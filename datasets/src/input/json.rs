//! JSON objects: one on each line, or in an array, or indented one after another.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::header::Header;
use super::listing::{Head, STRETCH_BYTES, end_of_lines};
use super::rows::{Row, RowsBuilder};
use super::text::{DAMAGE, DAMAGED_ROW, LineCounter};
use super::voices::names_audio;
use super::written::{Kind, Table};
use crate::manifest::Columns;

pub(super) fn looks_like_json(text: &str) -> bool {
    let text = text.trim_start();
    // A comment may come first. It becomes a bad row.
    text.starts_with('{')
        || text.lines().take(3).any(|line| line.starts_with("{\"") && line.ends_with('}'))
            && text.starts_with(['#', '/', '`'])
        || text.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']))
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Lines,
    Array,
    Indented,
}

pub(super) struct Json {
    shape: Shape,
    /// The keys in the manifest's head, and their order.
    columns: HashMap<String, usize>,
}

impl Json {
    pub(super) fn of(start: &str, columns: &Columns) -> Result<(Self, Head), String> {
        let first_object = objects(start).next().map_or("", |range| &start[range]);
        let shape = match start.trim_start().as_bytes() {
            [b'[', ..] => Shape::Array,
            _ if first_object.contains('\n') && parse(&without_bare_nan(first_object)).is_ok() => {
                Shape::Indented
            }
            _ => Shape::Lines,
        };
        let mut json = Self { shape, columns: HashMap::new() };
        let (mut names, mut kinds, mut holds_paths) = (Vec::new(), Vec::new(), Vec::new());
        let (mut rows, mut first_fault) = (0, None);
        shape.for_each_object(start, 1, |line, object| {
            rows += 1;
            let fields = object.unwrap_or_else(|cause| {
                first_fault.get_or_insert(format!("line {line}: {cause}"));
                Vec::new()
            });
            for Field { key, text, is_quoted } in fields {
                let column = json.columns.get(&*key).copied().unwrap_or_else(|| {
                    json.columns.insert(key.to_string(), names.len());
                    names.push(key.into_owned());
                    kinds.push(Kind::Empty);
                    holds_paths.push(false);
                    names.len() - 1
                });
                let Some(text) = text else { continue };
                kinds[column].widen(if is_quoted { Kind::Text } else { Kind::of(&text, false) });
                holds_paths[column] =
                    holds_paths[column] || names_audio(&audio_path(text), columns);
            }
        });
        if names.is_empty() {
            return Err(first_fault.unwrap_or("the manifest has no rows".into()));
        }
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let header = Header::find(&names, |column| holds_paths[column], columns)?;
        let table = Table::new(&names, &kinds, &header, false)?;
        Ok((json, Head { header, table, data_start: 0, rows }))
    }

    /// The length of the first `rows` rows, if `text` shows where they end.
    pub(super) fn cut(
        &self,
        text: &str,
        rows: usize,
        is_all: bool,
    ) -> Result<Option<usize>, String> {
        if self.shape == Shape::Lines {
            return Ok(end_of_lines(text, rows, is_all));
        }
        let mut starts = objects(text).map(|range| range.start).enumerate().skip(1);
        match starts.find(|&(count, start)| count == rows || start >= STRETCH_BYTES) {
            Some((_, start)) => Ok(Some(start)),
            None if is_all && self.shape == Shape::Array && !text.trim_end().ends_with(']') => {
                Err("bad JSON: the file ends before its array does".into())
            }
            None => Ok(is_all.then_some(text.len())),
        }
    }

    /// How many rows start on the line that `text` leaves unfinished.
    pub(super) fn rows_on_last_line(&self, text: &str) -> u64 {
        let line_start = text.rfind('\n').map_or(0, |end| end + 1);
        match self.shape {
            Shape::Lines => 0,
            _ => objects(text).filter(|object| object.start >= line_start).count() as u64,
        }
    }

    pub(super) fn read(
        &self,
        text: &str,
        first_line: u64,
        header: &Header,
        rows: &mut RowsBuilder,
    ) {
        self.shape.for_each_object(text, first_line, |line, object| match object {
            Ok(fields) => self.push(line, fields, header, rows),
            Err(cause) => {
                rows.push(Row { line: Some(line), error: Some(cause), ..Row::default() }, |_| None);
            }
        });
    }

    fn push(&self, line: u64, fields: Vec<Field<'_>>, header: &Header, rows: &mut RowsBuilder) {
        let (mut cells, mut warnings) = (vec![None; self.columns.len()], Vec::new());
        let mut header = *header;
        for Field { key, text, .. } in fields {
            match (self.columns.get(&*key), text) {
                (_, None) => {}
                (Some(&at), Some(text)) if Some(at) == header.audio => {
                    cells[at] = Some(audio_path(text))
                }
                (Some(&at), text) => cells[at] = text,
                (None, Some(text)) => {
                    if !header.adopt(&key, cells.len()) {
                        warnings
                            .push(format!("{key} is {text:?}, and earlier rows have no such key"));
                    }
                    cells.push(Some(text));
                }
            }
        }
        let cell = |column: usize| cells[column].as_deref();
        let mut row = header.row(line, cell, false);
        row.warnings.extend(warnings);
        rows.push(row, cell);
    }
}

impl Shape {
    fn for_each_object(
        self,
        text: &str,
        first_line: u64,
        mut visit: impl FnMut(u64, Result<Vec<Field<'_>>, String>),
    ) {
        let text = &*without_bare_nan(text);
        if self != Self::Lines {
            let mut lines = LineCounter::new(text, first_line);
            return objects(text).for_each(|at| visit(lines.line_at(at.start), parse(&text[at])));
        }
        for (number, line) in (first_line..).zip(text.lines()) {
            let line = line.trim_start_matches('\u{feff}').trim().trim_end_matches(',');
            match parse(line) {
                _ if line.is_empty() => {}
                // Files joined with `cat` may lack a line end between them.
                Err(_)
                    if objects(line).all(|at| parse(&line[at]).is_ok()) && line.ends_with('}') =>
                {
                    objects(line).for_each(|at| visit(number, parse(&line[at])));
                }
                object => visit(number, object),
            }
        }
    }
}

/// Where each value lies, by its brackets alone, so that a bad one spoils no other.
fn objects(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut bytes = text.bytes().enumerate().peekable();
    std::iter::from_fn(move || {
        while bytes.next_if(|(_, byte)| b" \t\r\n,[]".contains(byte)).is_some() {}
        let start = bytes.peek()?.0;
        let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
        let end = bytes.find_map(|(at, byte)| {
            let was_escaped = std::mem::take(&mut escaped);
            match (in_string, byte) {
                (true, b'\\') => escaped = !was_escaped,
                (true, b'\n') => in_string = false,
                (_, b'"') if !was_escaped => in_string = !in_string,
                (false, b'{') => depth += 1,
                (false, b'}') if depth > 1 => depth -= 1,
                (false, b'}') => return Some(at + 1),
                (false, b',' | b'\n' | b']') if depth == 0 => return Some(at),
                _ => {}
            }
            None
        });
        Some(start..end.unwrap_or(text.len()))
    })
}

struct Field<'a> {
    key: Cow<'a, str>,
    /// `None` for null. Anything but a string stays as written, so a long id keeps its digits.
    text: Option<Cow<'a, str>>,
    is_quoted: bool,
}

#[derive(Deserialize)]
struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

struct Fields;

impl<'a> Visitor<'a> for Fields {
    type Value = Vec<(Borrowed<'a>, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

fn parse(record: &str) -> Result<Vec<Field<'_>>, String> {
    let explain = |error: serde_json::Error| {
        if record.contains(DAMAGE) {
            return DAMAGED_ROW.into();
        }
        // serde counts lines within the record, which would mislead.
        let message = error.to_string();
        format!(
            "bad JSON: {}",
            message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause)
        )
    };
    let mut parser = serde_json::Deserializer::from_str(record);
    let entries = parser.deserialize_map(Fields).map_err(explain)?;
    parser.end().map_err(explain)?;
    let fields = entries.into_iter().map(|(Borrowed(key), value)| {
        let is_quoted = value.get().starts_with('"');
        let text = match value.get() {
            "null" => None,
            text if is_quoted => Some(serde_json::from_str::<Borrowed>(text).map_err(explain)?.0),
            text => Some(text.into()),
        };
        Ok(Field { key, text, is_quoted })
    });
    fields.collect()
}

/// Hugging Face datasets write audio as `{"path": …}`.
pub(super) fn audio_path(text: Cow<'_, str>) -> Cow<'_, str> {
    let nested = || {
        let value = serde_json::from_str::<serde_json::Value>(&text).ok()?;
        Some(value["path"].as_str()?.to_string())
    };
    text.starts_with('{').then(nested).flatten().map_or(text, Cow::Owned)
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become nulls.
fn without_bare_nan(text: &str) -> Cow<'_, str> {
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }
    let (mut out, mut rest) = (String::with_capacity(text.len()), text);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"]
            .into_iter()
            .find(|word| !in_string && rest.starts_with(word));
        let taken = word.map_or(next.len_utf8(), str::len);
        out.push_str(if word.is_some() { "null" } else { &rest[..taken] });
        rest = &rest[taken..];
        // A string never spans lines, so a line cut short doesn't spoil the next.
        in_string = next != '\n' && in_string != (next == '"' && !escaped);
        escaped = in_string && next == '\\' && !escaped;
    }
    out.into()
}
