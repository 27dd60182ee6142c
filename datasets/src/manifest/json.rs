//! JSON lines, or one JSON array, of objects.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::Columns;
use super::header::{Header, is_audio_path};
use super::rows::{Row, RowsBuilder};
use super::text::LineCounter;

/// Values as text. Numbers stay as written, so a long id keeps its digits; nulls are left out.
type Object = BTreeMap<String, String>;

pub(super) fn looks_like_json(text: &str) -> bool {
    let text = text.trim_start();
    // A comment may come first. It becomes a bad row.
    text.starts_with('{')
        || text.lines().take(3).any(|line| line.starts_with("{\"") && line.ends_with('}'))
            && text.starts_with(['#', '/', '`'])
        || text.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']))
}

pub(super) fn read(text: &str, columns: &Columns, rows: &mut RowsBuilder) -> Result<(), String> {
    let text = &*without_bare_nan(text);
    let records = records(text)?;

    // Any row may be the first to have a key, so all are seen before the columns are chosen.
    let (mut holds_paths, mut first_fault) = (BTreeMap::new(), None);
    for &(line, record) in &records {
        match parse(record) {
            Ok(object) => {
                for (key, value) in object {
                    let seen = holds_paths.entry(key).or_insert(false);
                    *seen = *seen || is_audio_path(&value);
                }
            }
            Err(cause) => _ = first_fault.get_or_insert(format!("line {line}: {cause}")),
        }
    }
    if holds_paths.is_empty() {
        return Err(first_fault.unwrap_or("the manifest has no rows".into()));
    }
    let names: Vec<&str> = holds_paths.keys().map(String::as_str).collect();
    let header = Header::find(&names, |column| holds_paths[names[column]], columns)?;

    for (line, record) in records {
        match parse(record) {
            Ok(object) => rows.push(header.row(
                line,
                |column| object.get(names[column]).map(String::as_str),
                false,
            )),
            Err(cause) => rows.push(Row { line: Some(line), error: Some(cause), ..Row::default() }),
        }
    }
    Ok(())
}

/// Each record's line and text.
fn records(text: &str) -> Result<Vec<(u64, &str)>, String> {
    let whole_values: Vec<&RawValue> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text).map_err(|error| format!("bad JSON: {error}"))?
    } else if let Ok(values) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        // This also takes objects that are indented over several lines.
        values
    } else {
        let lines = (1..).zip(
            text.lines()
                .map(|line| line.trim_start_matches('\u{feff}').trim_end().trim_end_matches(',')),
        );
        return Ok(lines.filter(|(_, line)| !line.trim().is_empty()).collect());
    };
    let mut lines = LineCounter::new(text);
    let offset = |record: &str| record.as_ptr().addr() - text.as_ptr().addr();
    Ok(whole_values
        .into_iter()
        .map(|value| (lines.line_at(offset(value.get())), value.get()))
        .collect())
}

fn parse(record: &str) -> Result<Object, String> {
    let explain = |error: serde_json::Error| {
        // serde counts lines within the record, which would mislead.
        let message = error.to_string();
        format!(
            "bad JSON: {}",
            message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause)
        )
    };
    let mut object = Object::new();
    for (key, value) in
        serde_json::from_str::<BTreeMap<String, &RawValue>>(record).map_err(explain)?
    {
        let text = match value.get() {
            "null" => continue,
            quoted if quoted.starts_with('"') => serde_json::from_str(quoted).map_err(explain)?,
            // Hugging Face datasets write audio as {"path": …}.
            nested if nested.starts_with('{') => serde_json::from_str::<serde_json::Value>(nested)
                .ok()
                .and_then(|inner| inner["path"].as_str().map(String::from))
                .unwrap_or_else(|| nested.into()),
            other => other.into(),
        };
        object.insert(key, text);
    }
    Ok(object)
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
