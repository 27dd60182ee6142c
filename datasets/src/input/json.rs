//! JSON objects: one on each line, or in an array, or indented one after another.

use std::borrow::Cow;
use std::ops::Range;

use serde::de::IgnoredAny;

use super::NO_ROWS;
use super::header::{Header, names_main_column};
use super::lhotse::{Lhotse, NARROWED};
use super::listing::{Head, STRETCH_BYTES, end_of_lines};
use super::objects::{Borrowed, entries};
use super::records::{Field, Keys, Record, with_own_names};
use super::rows::RowsBuilder;
use super::text::{DAMAGED_ROW, LineCounter};
use crate::manifest::Columns;
use crate::text::{self, DAMAGE, MARK, count_lines};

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
    let only = without_bare_nan(only);
    let Ok(fields) = parse(&only) else { return false };
    let opens = |field: &Field<'_>, bracket| {
        !field.is_quoted && field.text.as_ref().is_some_and(|text| text.starts_with(bracket))
    };
    let has = |key, bracket| fields.iter().any(|field| field.key == key && opens(field, bracket));
    let is_audio = |field: &Field<'_>| {
        (fields.len() == 1 || names_main_column([&*field.key].into_iter(), columns))
            && field.text.as_deref().is_some_and(|text| audio_path(text.into()) != text)
    };
    has("data", '[') && (has("columns", '[') || has("schema", '{'))
        || !fields.is_empty()
            && fields.iter().all(|field| opens(field, '{'))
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
    /// The keys in the manifest's head.
    keys: Keys,
    lhotse: Option<Lhotse>,
}

/// Calls `visit` with each object's line and fields.
pub(super) fn for_each_object(text: &str, visit: impl FnMut(u64, Result<Vec<Field<'_>>, String>)) {
    Shape::of(text).for_each_object(text, 1, visit);
}

/// Which of lhotse's manifests it is, if any.
pub(super) fn dialect(start: &str) -> Option<Lhotse> {
    // A comment or a bad line may come first.
    let mut first = objects(start).take(1).chain(start.lines().take(3)).map(without_bare_nan);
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
        let mut json = Self { shape: Shape::of(start), keys: Keys::default(), lhotse };
        // A fault that hides the rows after it is reported before any work is done.
        json.cut(start, 1, usize::MAX, false)?;
        let mut keys = if json.lhotse.is_some() { Keys::default() } else { Keys::with_nesting() };
        let mut rows = 0;
        let mut first_fault = None;
        let mut has_narrowed_rows = false;
        json.for_each_record(start, 1, |Record { line, fields, error, .. }| {
            rows += 1;
            has_narrowed_rows |= error.as_ref().is_some_and(|error| error.starts_with(NARROWED));
            first_fault = first_fault.take().or(line.zip(error));
            keys.learn(fields, columns);
        });
        if keys.is_empty() {
            let fault = first_fault.map(|(line, cause)| format!("line {line}: {cause}"));
            return Err(fault.unwrap_or(NO_ROWS[0].into()));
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
        first_line: u64,
        rows: usize,
        is_all: bool,
    ) -> Result<Option<usize>, String> {
        if self.shape == Shape::Lines {
            return Ok(end_of_lines(text, rows, is_all));
        }
        // A block may end inside a bare word, which is no fault.
        let text = if is_all { text } else { text.trim_end_matches(char::is_alphabetic) };
        for (count, (Range { start, .. }, fault)) in values(text).enumerate() {
            if count > 0 && (count == rows || start >= STRETCH_BYTES) {
                return Ok(Some(start));
            }
            if let Some(error) = fault.filter(|error| !error.is_eof()) {
                let line = first_line + count_lines(&text[..start]) + error.line() as u64 - 1;
                return Err(format!("line {line}: {}", bad_json(&error)));
            }
        }
        if is_all && self.shape == Shape::Array && !text.trim_end().ends_with(']') {
            return Err("bad JSON: the file ends before its array does".into());
        }
        Ok(is_all.then_some(text.len()))
    }

    /// How many rows start on the line that `text` leaves unfinished.
    pub(super) fn rows_on_last_line(&self, text: &str) -> u64 {
        let line_start = text.rfind('\n').map_or(0, |end| end + 1);
        match self.shape {
            Shape::Lines => 0,
            _ => values(text).filter(|(range, _)| range.start >= line_start).count() as u64,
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
        let first_object = objects(start).next().unwrap_or_default();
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
            return values(text)
                .for_each(|(at, _)| visit(lines.line_at(at.start), parse(&text[at])));
        }
        for (number, line) in text::lines(text, first_line) {
            let line = line.trim().trim_end_matches(',');
            match parse(line) {
                _ if line.is_empty() => {}
                // Files joined with `cat` may lack a line end between them.
                Err(_)
                    if line.ends_with('}') && objects(line).all(|object| parse(object).is_ok()) =>
                {
                    objects(line).for_each(|object| visit(number, parse(object)));
                }
                object => visit(number, object),
            }
        }
    }
}

/// Where each value lies, among commas and an array's brackets. One that is not JSON takes all the
/// rest of the text, since nothing tells where it ends.
fn values(text: &str) -> impl Iterator<Item = (Range<usize>, Option<serde_json::Error>)> {
    // Stand-ins of the same length let serde pass over bare `NaN`, and over damage in a string.
    let stand_ins = [("NaN", "111"), ("Infinity", "11111111"), ("\0", " ")];
    let text = stand_ins.iter().fold(Cow::from(text), |text, (word, stand_in)| {
        if text.contains(word) { text.replace(word, stand_in).into() } else { text }
    });
    let mut end = 0;
    std::iter::from_fn(move || {
        let rest = text[end..].trim_start_matches([' ', '\t', '\r', '\n', ',', '[', ']', MARK]);
        let start = text.len() - rest.len();
        let mut stream = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let fault = stream.next()?.err();
        end = if fault.is_some() { text.len() } else { start + stream.byte_offset() };
        Some((start..end, fault))
    })
}

/// The text of each of those values.
fn objects(text: &str) -> impl Iterator<Item = &str> {
    values(text).map(|(range, _)| &text[range])
}

/// Leaves out serde's line and column, which count from the start of one value.
fn bad_json(error: &serde_json::Error) -> String {
    let message = error.to_string();
    format!("bad JSON: {}", message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
}

pub(super) fn parse(record: &str) -> Result<Vec<Field<'_>>, String> {
    let explain =
        |error| if record.contains(DAMAGE) { DAMAGED_ROW.into() } else { bad_json(&error) };
    let fields = entries(record).map_err(explain)?.into_iter().map(|(key, value)| {
        let is_quoted = value.starts_with('"');
        let text = match value {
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
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut escaped = false;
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
