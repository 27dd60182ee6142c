//! Keeps secrets out of what is stored or printed: job files, summaries, records, reports and traces.
//!
//! A secret is a model's option that looks like one, or the password or query of a URL. Hiding a
//! harmless value costs little, so the rules err on that side.

mod options;
#[cfg(test)]
mod tests;
mod urls;

use serde_json::{Map, Value};

pub use self::options::hide_option;
pub use self::urls::hide_urls;
use crate::protocol::Reply;
use crate::spec::ModelSpec;

/// What stands in a secret's place.
pub const HIDDEN: &str = "***";
/// The field of a job's settings that holds the digests of its hidden options.
const DIGESTS: &str = "secret_digests";
/// The fields of a record that may quote what a model said.
const QUOTING_FIELDS: [&str; 5] = ["failures", "causes", "message", "errors", "plan"];
/// A shorter secret would be found inside ordinary words and numbers, so it must be a whole word.
const MIN_EMBEDDED_BYTES: usize = 6;
/// Any shorter value, or part of one, is too common a word to be sought in messages.
const MIN_VALUE_BYTES: usize = 2;
const MIN_PART_BYTES: usize = 4;
const OPTION_FLAG: &str = "--option";
const STEP_FLAG: &str = "--step";
/// A `--step` that starts with one of these words is SQL, and not `KEY=VALUE` settings.
const SQL_STEPS: [&str; 3] = ["where", "set", "select"];

/// The secrets among some options, to be hidden wherever a message repeats them.
#[derive(Clone, Default)]
pub struct Secrets {
    /// The longest come first, since one may hold another.
    values: Vec<String>,
}

impl Secrets {
    /// Takes each option's name and value.
    pub fn of_options(
        options: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        let mut secrets = Self::default();
        for (name, value) in options {
            secrets.add(name.as_ref(), value.as_ref());
        }
        secrets
    }

    /// Those among a model's options, and among the strings that its code has captured.
    pub fn of_model(spec: &ModelSpec) -> Self {
        let contents = spec.code.iter().flat_map(|code| &code.contents);
        Self::of_options(spec.options.iter().chain(contents.flat_map(|contents| &contents.texts)))
    }

    fn add(&mut self, name: &str, value: &str) {
        let shown = hide_option(name, value);
        // A message may quote only a part, such as the token of `Bearer TOKEN`.
        let parts = value.split(|character| !options::is_token_character(character));
        let whole = (shown == HIDDEN && value.len() >= MIN_VALUE_BYTES).then_some(value);
        let sought = parts.filter(|part| part.len() >= MIN_PART_BYTES).chain(whole);
        self.values.extend(sought.filter(|part| !shown.contains(part)).map(String::from));
        self.values.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }

    /// `text` without these secrets, and without those of any URL in it.
    pub fn hide(&self, text: &str) -> String {
        let hide_one = |text: String, secret: &String| hide_secret(&text, secret);
        hide_urls(&self.values.iter().fold(text.into(), hide_one))
    }

    /// Hides them in a model's errors and warnings, which end up in rows and summaries.
    pub fn hide_in_reply(&self, reply: &mut Reply) {
        match reply {
            Reply::Failed { cause, .. }
            | Reply::Fatal { cause, .. }
            | Reply::Outage { cause, .. } => *cause = self.hide(cause),
            Reply::Traceback { traceback } => traceback.text = self.hide(&traceback.text),
            Reply::Chunks { chunks } => {
                for chunk in chunks {
                    for message in chunk.error.iter_mut().chain(&mut chunk.warning) {
                        *message = self.hide(message);
                    }
                }
            }
            _ => {}
        }
    }

    fn hide_command(&mut self, words: &[String]) -> Vec<String> {
        let mut shown: Vec<String> = Vec::new();
        for word in words {
            let is_step = shown.last().is_some_and(|last| last == STEP_FLAG);
            if let Some(step) = word.strip_prefix("--step=").or(is_step.then_some(word)) {
                shown.push(format!("{}{}", &word[..word.len() - step.len()], self.hide_step(step)));
                continue;
            }
            let follows_flag = shown.last().is_some_and(|last| last == OPTION_FLAG);
            // One model's option has no dashes, as in `--for MODEL option=NAME=VALUE`.
            let joined = word.trim_start_matches('-').strip_prefix("option=");
            let option = if follows_flag { Some(word.as_str()) } else { joined };
            shown.push(match option.and_then(|option| option.split_once('=')) {
                Some((name, value)) => {
                    self.add(name, value);
                    let before_value = &word[..word.len() - value.len()];
                    format!("{before_value}{}", hide_option(name, value))
                }
                None => urls::hide_logins(&hide_urls(word)),
            });
        }
        shown
    }

    /// From a `--step`'s first secret setting on, all is hidden, since its value may have spaces.
    fn hide_step(&mut self, step: &str) -> String {
        let mut shown = Vec::new();
        let kind = step.split_whitespace().next().unwrap_or_default();
        let is_sql = SQL_STEPS.iter().any(|sql| sql.eq_ignore_ascii_case(kind));
        let mut has_secret = false;
        for word in step.split_whitespace().filter(|_| !is_sql) {
            let unquoted = word.replace(['\'', '"'], "");
            let setting = unquoted.strip_prefix("option=").unwrap_or(&unquoted);
            match setting.split_once('=') {
                Some((name, value)) if hide_option(name, value) != value => {
                    self.add(name, value);
                    if !has_secret {
                        shown
                            .push(format!("{}{HIDDEN}", &unquoted[..unquoted.len() - value.len()]));
                    }
                    has_secret = true;
                }
                _ if has_secret => {}
                _ => shown.push(word.to_string()),
            }
        }
        urls::hide_logins(&hide_urls(&if has_secret { shown.join(" ") } else { step.into() }))
    }

    /// Hides the secrets in every `command` and `options`, and takes note of them.
    fn hide_settings(&mut self, json: &mut Value) {
        match json {
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_settings(item)),
            Value::Object(fields) => {
                fields.remove(DIGESTS);
                for (key, field) in fields {
                    match (key.as_str(), field) {
                        ("options", Value::Object(options)) => self.hide_options(options),
                        ("command", command) => {
                            if let Ok(words) = serde_json::from_value::<Vec<_>>(command.clone()) {
                                *command = self.hide_command(&words).into();
                            }
                        }
                        (_, other) => self.hide_settings(other),
                    }
                }
            }
            _ => {}
        }
    }

    fn hide_options(&mut self, options: &mut Map<String, Value>) {
        for (name, option) in options {
            if let Value::String(value) = option {
                self.add(name, value);
                *value = hide_option(name, value);
            }
        }
    }

    /// Hides URLs' secrets in all the text of `json`, and these secrets wherever a model is quoted.
    fn hide_in_text(&self, json: &mut Value, is_quoting: bool) {
        let hide = |text: &str| if is_quoting { self.hide(text) } else { hide_urls(text) };
        match json {
            Value::String(text) => *text = hide(text),
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.hide_in_text(item, is_quoting));
            }
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    let holds_quotes = is_quoting || QUOTING_FIELDS.contains(&key.as_str());
                    self.hide_in_text(&mut field, holds_quotes);
                    // Failed rows are counted by cause, and two causes may now read the same.
                    let key = hide(&key);
                    let earlier = fields.get(&key).and_then(Value::as_u64);
                    let sum = earlier.zip(field.as_u64()).map(|(a, b)| a.saturating_add(b));
                    fields.insert(key, sum.map_or(field, Value::from));
                }
            }
            _ => {}
        }
    }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secrets")
    }
}

fn hide_secret(text: &str, secret: &str) -> String {
    let is_in_word = |character: char| character.is_ascii_alphanumeric();
    let mut shown = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(secret) {
        let end = start + secret.len();
        let is_word = !text[..start].ends_with(is_in_word) && !text[end..].starts_with(is_in_word);
        if is_word || secret.len() >= MIN_EMBEDDED_BYTES {
            shown.extend([&text[copied..start], HIDDEN]);
            copied = end;
        }
    }
    shown + &text[copied..]
}

/// A command line without its secrets.
pub fn hide_command(words: &[String]) -> Vec<String> {
    Secrets::default().hide_command(words)
}

/// Hides the secrets in a benchmark's record or a job's summary, and returns those that it held.
pub fn hide_in_record(record: &mut Value) -> Secrets {
    let mut secrets = Secrets::default();
    secrets.hide_settings(record);
    secrets.hide_in_text(record, false);
    secrets
}
