//! What ran, and on what.

use chrono::DateTime;
use pipeline_audio::Features;
use pipeline_record::Record;
use pipeline_record::units::{bytes, counted};
use serde::Deserialize;
use serde_json::Value;

use crate::records::Saved;

/// Stands between two commands. No argument can hold it.
pub(super) const THEN: &str = "\0";
const UNKNOWN: &str = "not recorded";

pub(super) fn title(record: &Record) -> String {
    let what = &record.description.title;
    let models = record.workload.get("models").and_then(Value::as_array).into_iter().flatten();
    let names = models.filter_map(|model| model.as_str().or(model["name"].as_str()));
    let input = record.workload.get("input").and_then(Value::as_str);
    let subjects: Vec<&str> = names.chain(input).map(last_part).collect();
    let colon = if subjects.is_empty() { "" } else { ": " };
    format!("pipeline {what}{colon}{}", subjects.join(", "))
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(path)
}

pub(super) fn all(Saved { source, record, .. }: &Saved) -> Vec<(String, String)> {
    let machine = record.machine.as_ref().map(|machine| {
        let cores = counted(machine.cores as u64, "core");
        let memory = bytes(machine.memory_bytes);
        format!("{}, {cores}, {}, {memory}, {}", machine.cpu, machine.simd, machine.os)
    });
    let gpus = record.gpus.values().flatten();
    let gpus = gpus.map(|gpu| format!("{}, {}", gpu.name, bytes(gpu.total_bytes)));
    let started =
        record.started_unix_s.and_then(|start| DateTime::from_timestamp(start.try_into().ok()?, 0));
    let or_unknown = |fact: Option<String>| Some(fact.unwrap_or(UNKNOWN.into()));
    let known = [
        ("command", or_unknown(commands(&record.command))),
        ("machine", or_unknown(machine)),
        ("GPUs", gpus.reduce(|all, next| format!("{all}; {next}"))),
        (
            "version",
            or_unknown(record.version.as_ref().map(|version| format!("pipeline {version}"))),
        ),
        ("other versions", record.extra.get("versions").and_then(words)),
        ("started", started.map(|time| time.format("%Y-%m-%d %H:%M UTC").to_string())),
        ("record", Some(source.clone()).filter(|source| !source.is_empty())),
    ];
    let known = known.into_iter().filter_map(|(name, fact)| Some((name.into(), fact?)));
    let is_table_only = record.workload.contains_key("is_table_only");
    let workload = record.workload.iter().filter_map(|(key, value)| {
        let fact = match key.as_str() {
            "is_table_only" | "writes_frames" => None,
            "features" if is_table_only || record.workload.contains_key("writes_frames") => None,
            "features" => Features::deserialize(value)
                .ok()
                .map(|features| features.to_string())
                .or(words(value)),
            _ => words(value),
        };
        Some((key.replace('_', " "), fact?))
    });
    known.chain(workload).collect()
}

/// As a shell would take them, one on each line.
fn commands(words: &[String]) -> Option<String> {
    let quoted = |word: &String| {
        let is_plain = |c: char| c.is_alphanumeric() || "-_./:=,+@%".contains(c);
        match !word.is_empty() && word.chars().all(is_plain) {
            true => word.clone(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        }
    };
    let line = |words: &[String]| words.iter().map(quoted).collect::<Vec<_>>().join(" ");
    words.first()?;
    Some(words.split(|word| word == THEN).map(line).collect::<Vec<_>>().join("\n"))
}

/// A value without JSON's marks. `None` if it holds nothing.
fn words(value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::Bool(truth) => if *truth { "yes" } else { "no" }.into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().filter_map(words).collect::<Vec<_>>().join("; "),
        Value::Object(fields) => {
            let shown = fields.iter().filter(|(key, _)| *key != "outputs");
            let pairs = shown.filter_map(|(key, value)| Some(format!("{key} {}", words(value)?)));
            pairs.collect::<Vec<_>>().join(", ")
        }
    };
    (!text.is_empty()).then_some(text)
}
