//! JSON objects: one on each line, or in an array, or indented one after another.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::header::{Header, names_main_column};
use super::lhotse::{Lhotse, NARROWED};
use super::listing::{Head, STRETCH_BYTES, end_of_lines};
use super::records::{Field, Keys, Record, with_own_names};
use super::rows::RowsBuilder;
use super::text::{DAMAGE, DAMAGED_ROW, LineCounter};
use crate::manifest::Columns;

pub(super) fn looks_like_json(text: &str) -> bool {
    let text = text.trim_start();
    // A comment may come first. It becomes a bad row.
    text.starts_with('{')
        || text.lines().take(3).any(|line| line.starts_with("{\"") && line.ends_with('}'))
            && text.starts_with(['#', '/', '`'])
        || text.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']))
        || is_array_of_strings(text) && text.trim_end().ends_with(']')
}

fn is_array_of_strings(text: &str) -> bool {
    text.trim_start().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

/// Whether the text is one object that holds all the rows, as pandas writes by default.
fn is_table_in_one_object(text: &str, columns: &Columns) -> bool {
    let mut all = objects(text);
    let (Some(only), None) = (all.next(), all.next()) else { return false };
    let only = without_bare_nan(&text[only]);
    let Ok(fields) = parse(&only) else { return false };
    let opens = |field: &Field<'_>, bracket| {
        !field.is_quoted && field.text.as_ref().is_some_and(|it| it.starts_with(bracket))
    };
    let has = |key, bracket| fields.iter().any(|it| it.key == key && opens(it, bracket));
    let is_audio = |field: &Field<'_>| {
        (fields.len() == 1 || names_main_column([&*field.key].into_iter(), columns))
            && field.text.as_deref().is_some_and(|it| audio_path(it.into()) != it)
    };
    has("data", '[') && (has("columns", '[') || has("schema", '{'))
        || !fields.is_empty()
            && fields.iter().all(|it| opens(it, '{'))
            && !fields.iter().any(is_audio)
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Lines,
    Array,
    Indented,
}

pub(super) struct Json {
    shape: Shape,
    /// Those in the manifest's head.
    keys: Keys,
    lhotse: Option<Lhotse>,
}

/// Calls `visit` with each object's line and fields.
pub(super) fn for_each_object(text: &str, visit: impl FnMut(u64, Result<Vec<Field<'_>>, String>)) {
    Shape::of(text).for_each_object(text, 1, visit);
}

/// Which of lhotse's manifests it is, if any.
pub(super) fn dialect(start: &str) -> Option<Lhotse> {
    let mut first = objects(start).take(3).map(|at| without_bare_nan(&start[at]));
    first.find_map(|object| Some(Lhotse::of(&parse(&object).ok()?)))?
}

impl Json {
    pub(super) fn of(
        start: &str,
        lhotse: Option<Lhotse>,
        columns: &Columns,
    ) -> Result<(Self, Head), String> {
        if is_array_of_strings(start) {
            return Err("this is a JSON array of strings; give an array of objects, or a text file with one on each line".into());
        } else if is_table_in_one_object(start, columns) {
            return Err("this JSON is one object, and not one for each row; in pandas, save it with orient=\"records\"".into());
        }
        let (mut json, mut keys) =
            (Self { shape: Shape::of(start), keys: Keys::default(), lhotse }, Keys::default());
        let (mut rows, mut first_fault) = (0, None);
        let mut has_narrowed_rows = false;
        json.for_each_record(start, 1, |Record { line, fields, error, .. }| {
            rows += 1;
            has_narrowed_rows |= error.as_ref().is_some_and(|error| error.starts_with(NARROWED));
            first_fault = first_fault.take().or(line.zip(error));
            keys.learn(fields, columns);
        });
        if keys.is_empty() {
            let fault = first_fault.map(|(line, cause)| format!("line {line}: {cause}"));
            return Err(fault.unwrap_or("the manifest has no rows".into()));
        }
        let (header, mut table) = match json.lhotse {
            Some(_) => keys.columns(&with_own_names(columns), true)?,
            None => keys.columns(columns, true)?,
        };
        table.has_channels |= json.lhotse.is_some();
        table.has_revised_spans |= has_narrowed_rows;
        json.keys = keys;
        Ok((json, Head { header, table, data_start: 0, rows }))
    }

    pub(super) fn kind(&self) -> &'static str {
        let own = if self.shape == Shape::Lines { "JSON lines" } else { "JSON" };
        self.lhotse.as_ref().map_or(own, Lhotse::kind)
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
        self.for_each_record(text, first_line, |record| self.keys.push(record, header, rows));
    }

    fn for_each_record(&self, text: &str, first_line: u64, mut visit: impl FnMut(Record<'_>)) {
        self.shape.for_each_object(text, first_line, |line, object| {
            let record = match (object, &self.lhotse) {
                (Ok(fields), None) => Record { fields, ..Record::default() },
                (Ok(fields), Some(lhotse)) => lhotse.flatten(&fields),
                (Err(cause), _) => Record { error: Some(cause), ..Record::default() },
            };
            visit(Record { line: Some(line), ..record });
        });
    }
}

impl Shape {
    fn of(start: &str) -> Self {
        let first_object = objects(start).next().map_or("", |range| &start[range]);
        match start.trim_start().as_bytes() {
            [b'[', ..] => Self::Array,
            _ if first_object.contains('\n') && parse(&without_bare_nan(first_object)).is_ok() => {
                Self::Indented
            }
            _ => Self::Lines,
        }
    }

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

pub(super) fn parse(record: &str) -> Result<Vec<Field<'_>>, String> {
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
