//! A job as a TOML file. Its keys are `pipeline run`'s flags, and are checked as those are.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use toml::{Table, Value};

use super::Arguments;

/// These are relative to the file, so that a job runs the same from anywhere.
pub(super) const PATHS: [&str; 7] =
    ["input", "output", "report", "trace", "audio-root", "voice", "tls-ca"];
/// A flag for one of these sets aside the file's keys for all.
const RIVALS: [&[&str]; 2] = [&["workers", "cluster"], &["overwrite", "retry-errors", "verify"]];
/// In a file, these would give consent anew each time that the same command is run to resume a job.
const CONSENTS: [&str; 2] = ["overwrite", "accept-changes"];

pub(super) fn key_of(argument: &Arg) -> &str {
    argument.get_long().unwrap_or(argument.get_id().as_str())
}

/// The file's job, with any flags on this process's command line in place of its keys.
pub(super) fn arguments(path: &Path) -> Result<Arguments> {
    let read = || {
        let text = std::fs::read(path)?;
        let text =
            String::from_utf8(text).map_err(|_| anyhow!("a TOML file must be saved as UTF-8"))?;
        let command = Arguments::augment_args(Command::new("run")).no_binary_name(true);
        let typed = command
            .clone()
            .try_get_matches_from(pipeline_operators::launch::arguments().into_iter().skip(2))?;
        let (mut keys, mut words, mut input) = (Vec::new(), Vec::new(), None);
        for argument in command.get_arguments().filter(|argument| !argument.is_positional()) {
            let id = argument.get_id().as_str();
            if typed.value_source(id) == Some(ValueSource::CommandLine) {
                let values: Vec<_> = typed.get_raw(id).into_iter().flatten().collect();
                keys.push(key_of(argument));
                match is_repeated(argument) {
                    true => {
                        words.extend(values.into_iter().map(|value| flag(argument, value.into())))
                    }
                    false => words.push(flag(argument, values.join(",".as_ref()))),
                }
            }
        }
        for (key, value) in parse(text.trim_start_matches('\u{feff}'))? {
            let name = key.replace('_', "-");
            if CONSENTS.contains(&&*name) {
                bail!(
                    "{key} would apply to every run of this job; remove it, and give --{name} on the command line when you mean it"
                );
            }
            let Some(argument) = command.get_arguments().find(|argument| key_of(argument) == name)
            else {
                let known: Vec<_> = command
                    .get_arguments()
                    .map(key_of)
                    .filter(|key| !CONSENTS.contains(key))
                    .collect();
                bail!("{key:?} is no setting of a job; the settings are {}", known.join(", "));
            };
            let rivals =
                RIVALS.into_iter().find(|rivals| rivals.contains(&&*name)).unwrap_or_default();
            let text = match (argument.get_action().takes_values(), &value) {
                // Options are merged: of two with one name, the later wins.
                _ if name != "option"
                    && keys.iter().any(|typed| *typed == name || rivals.contains(typed)) =>
                {
                    continue;
                }
                (false, Value::Boolean(false)) => continue,
                (false, Value::Boolean(true)) => String::new(),
                (false, _) => bail!("{key} must be true or false"),
                (true, _) if is_repeated(argument) => {
                    let texts = repeats(&value)
                        .with_context(|| format!("{key} must be text, or a list of texts"))?;
                    for text in texts.into_iter().rev() {
                        let text = if name == "model" { model_beside(path, text) } else { text };
                        words.insert(0, flag(argument, beside(path, &name, text)));
                    }
                    continue;
                }
                (true, Value::Array(_)) if argument.get_value_delimiter().is_none() => {
                    bail!("{key} takes one value, not a list")
                }
                (true, Value::Array(items)) if items.is_empty() => continue,
                (true, Value::Boolean(truth)) if name == "snip-edges" => truth.to_string(),
                (true, Value::String(text)) if text.is_empty() && name != "negative-prompt" => {
                    bail!("{key} is empty")
                }
                (true, _) => text_of(&value)
                    .with_context(|| format!("{key} must be text, a number or a list"))?,
            };
            let text = beside(path, &name, text);
            if argument.is_positional() {
                input = Some(text)
            } else {
                words.push(flag(argument, text))
            }
        }
        words.extend(["--".into(), input.context("it has no `input`")?]);
        let matches = command.try_get_matches_from(words).map_err(|error| {
            let message = error.to_string();
            anyhow!(
                "{}",
                message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default()
            )
        })?;
        Ok(Arguments::from_arg_matches(&matches)?)
    };
    read().with_context(|| path.display().to_string())
}

/// The parser's own error quotes the line, which may hold a secret.
fn parse(text: &str) -> Result<Table> {
    text.parse().map_err(|error: toml::de::Error| {
        let cause = error.message();
        let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
            return anyhow!("TOML parse error: {cause}");
        };
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&character| character != '\n').count() + 1;
        anyhow!("TOML parse error at line {line}, column {column}: {cause}")
    })
}

pub(super) fn beside(job: &Path, key: &str, text: String) -> OsString {
    match PATHS.contains(&key) && !text.contains("://") {
        true => job.with_file_name("").join(text).into(),
        false => text.into(),
    }
}

pub(super) fn is_repeated(argument: &Arg) -> bool {
    matches!(argument.get_action(), ArgAction::Append) && argument.get_value_delimiter().is_none()
}

/// A list gives the flag once for each item, and a table once for each `key=value`.
fn repeats(value: &Value) -> Option<Vec<String>> {
    let pair = |(key, value): (&String, &Value)| {
        Some(format!("{key}={}", text_of(value).or(value.as_bool().map(|it| it.to_string()))?))
    };
    match value {
        Value::Array(items) => items.iter().map(text_of).collect(),
        Value::Table(table) => table.iter().map(pair).collect(),
        _ => Some(vec![text_of(value)?]),
    }
}

/// A model's folder or Python file is sought beside the job's file first.
pub(super) fn model_beside(job: &Path, name: String) -> String {
    let beside = |relative: &str| job.with_file_name("").join(relative);
    match name.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':')) {
        Some((file, class)) if file.ends_with(".py") => {
            format!("python:{}:{class}", beside(file).display())
        }
        None if beside(&name).is_dir() => beside(&name).display().to_string(),
        _ => name,
    }
}

/// One word, so that a value which looks like a flag stays a value.
fn flag(argument: &Arg, value: OsString) -> OsString {
    let mut word = OsString::from(format!("--{}", key_of(argument)));
    if argument.get_action().takes_values() {
        word.extend(["=".into(), value]);
    }
    word
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Array(items) => {
            Some(items.iter().map(text_of).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}
