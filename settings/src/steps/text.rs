//! A step as one word of a command line: its kind or its name, and then its SQL or its settings.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::keys::{MODEL, text_of};

const USAGE: &str = "expected 'where SQL', 'set NAME = SQL', 'select NAME, …', 'model MODEL KEY=VALUE …' or 'NAME KEY=VALUE …'";

/// The table that the text of a `--step` stands for.
pub(super) fn table_of(step: &str) -> Result<Map<String, Value>> {
    let step = step.trim();
    let (kind, rest) = step.split_once(char::is_whitespace).unwrap_or((step, ""));
    let kind = &*kind.to_ascii_lowercase();
    let value = match kind {
        "where" | "set" | "select" if rest.is_empty() => bail!("nothing follows `{kind}`"),
        "where" => rest.trim().into(),
        "set" => assignments(rest)?.into(),
        "select" => split_outside_quotes(rest, ',').into_iter().map(unquoted).collect(),
        MODEL => return named(MODEL, rest, |text| text.into()),
        "use" => return named("use", rest, typed),
        _ if kind.is_empty() || kind.contains(['=', ':', '(']) => bail!(USAGE),
        _ => return named("use", step, typed),
    };
    Ok(Map::from_iter([(kind.into(), value)]))
}

fn assignments(text: &str) -> Result<Map<String, Value>> {
    let mut columns = Map::new();
    for assignment in split_outside_quotes(text, ',') {
        let name = split_outside_quotes(assignment, '=')[0];
        let sql = assignment[name.len()..].strip_prefix('=');
        let sql = sql.context("expected NAME = SQL after `set`, with commas between several")?;
        let name = unquoted(name);
        ensure!(
            columns.insert(name.clone(), sql.trim().into()).is_none(),
            "it sets {name:?} twice"
        );
    }
    Ok(columns)
}

/// `words` are a name and its `KEY=VALUE` settings, quoted as in a shell. A key that is repeated has a list.
fn named(kind: &str, words: &str, value_of: fn(&str) -> Value) -> Result<Map<String, Value>> {
    let words = shlex::split(words).context("a quote is left open")?;
    let (name, settings) =
        words.split_first().with_context(|| format!("nothing follows `{kind}`"))?;
    let mut table = Map::new();
    for setting in settings {
        let (key, value) = setting.split_once('=').context(
            "expected KEY=VALUE after the name; a step of SQL starts with where, set or select",
        )?;
        match table.get_mut(key) {
            Some(Value::Array(earlier)) => earlier.push(value_of(value)),
            Some(earlier) => *earlier = vec![earlier.take(), value_of(value)].into(),
            None => _ = table.insert(key.into(), value_of(value)),
        }
    }
    ensure!(table.insert(kind.into(), name.as_str().into()).is_none(), "it has `{kind}` twice");
    Ok(table)
}

/// A named step's setting is a number, a truth value or a list if JSON reads it so, and otherwise text.
fn typed(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// Cuts SQL at each `separator` that is in no quotes or brackets.
fn split_outside_quotes(text: &str, separator: char) -> Vec<&str> {
    let mut open_quote = None;
    let mut depth = 0;
    let is_cut = |letter: char| {
        match (open_quote, letter) {
            (Some(quote), _) if quote == letter => open_quote = None,
            (None, '\'' | '"' | '`') => open_quote = Some(letter),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            _ => {}
        }
        letter == separator && open_quote.is_none() && depth == 0
    };
    text.split(is_cut).collect()
}

fn unquoted(name: &str) -> String {
    let name = name.trim();
    let inner = name.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.map_or_else(|| name.into(), |inner| inner.replace("\"\"", "\""))
}

/// A model's step, whose values are all read as text.
pub(super) fn with_settings(first_words: &[&str], settings: &Map<String, Value>) -> String {
    let mut words = Vec::from_iter(first_words.iter().map(|word| shell_word(word)));
    for (key, value) in settings {
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let text = text_of(item).unwrap_or_else(|| item.to_string());
            words.push(format!("{key}={}", shell_word(&text)));
        }
    }
    words.join(" ")
}

/// A named step, whose values keep their types.
pub(super) fn with_typed_settings(name: &str, settings: &Map<String, Value>) -> String {
    let text = |(key, value): (&String, &Value)| {
        let plain = value.as_str().filter(|text| typed(text) == *value);
        (key.replace('_', "-"), plain.map_or_else(|| value.to_string(), String::from).into())
    };
    with_settings(&["use", name], &settings.iter().map(text).collect())
}

fn shell_word(text: &str) -> String {
    let is_plain = |letter: char| !letter.is_whitespace() && !"'\"\\#".contains(letter);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => text.into(),
        false => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
    }
}
