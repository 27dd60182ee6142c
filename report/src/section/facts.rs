//! What ran, and on what.

use chrono::DateTime;
use pipeline_audio::Features;
use serde::Deserialize;
use serde_json::Value;

use crate::quantity::items;
use crate::records::{Kind, Record};
use crate::units::{bytes, counted};

/// Stands between two commands. No argument can hold it.
pub(super) const THEN: &str = "\0";
const UNKNOWN: &str = "not recorded";

pub(super) fn title(record: &Record) -> String {
    let what = match record.kind {
        Kind::Job => "run".into(),
        Kind::Tune => "tune".into(),
        Kind::Lazy => "bench --lazy".into(),
        Kind::Peers => "beside other loaders".into(),
        kind => format!("bench {}", kind.name()),
    };
    let models = record.workload.get("models").map_or(&[][..], |models| items(models, ""));
    let names = models.iter().filter_map(|model| model.as_str().or(model["name"].as_str()));
    let input = record.workload.get("input").unwrap_or(&record.json["input"]).as_str();
    let subjects: Vec<&str> = names.chain(input).map(last_part).collect();
    let colon = if subjects.is_empty() { "" } else { ": " };
    format!("pipeline {what}{colon}{}", subjects.join(", "))
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(path)
}

pub(super) fn origin(record: &Record) -> String {
    let machine =
        record.machine.iter().map(|it| format!("{}, {}", it.cpu, counted(it.cores, "core")));
    let gpus = record.gpus.iter().map(|gpu| gpu.name.clone());
    let version = record.version.iter().map(|version| format!("version {version}"));
    [title(record)]
        .into_iter()
        .chain(machine)
        .chain(gpus)
        .chain(version)
        .collect::<Vec<_>>()
        .join(" · ")
}

pub(super) fn all(record: &Record) -> Vec<(String, String)> {
    let machine = record.machine.as_ref().map(|it| {
        let (cores, memory) = (counted(it.cores, "core"), bytes(it.memory_bytes));
        format!("{}, {cores}, {}, {memory}, {}", it.cpu, it.simd, it.os)
    });
    let gpus = record.gpus.iter().map(|gpu| format!("{}, {}", gpu.name, bytes(gpu.total_bytes)));
    let started =
        record.started_unix_s.and_then(|it| DateTime::from_timestamp(it.try_into().ok()?, 0));
    let or_unknown = |fact: Option<String>| Some(fact.unwrap_or(UNKNOWN.into()));
    let known = [
        ("command", or_unknown(commands(&record.command))),
        ("machine", or_unknown(machine)),
        ("GPUs", gpus.reduce(|all, next| format!("{all}; {next}"))),
        ("version", or_unknown(record.version.as_ref().map(|it| format!("pipeline {it}")))),
        ("other versions", words(&record.json["versions"])),
        ("started", started.map(|time| time.format("%Y-%m-%d %H:%M UTC").to_string())),
        ("record", Some(record.source.clone()).filter(|source| !source.is_empty())),
        ("input", words(&record.json["input"])),
    ];
    let known = known.into_iter().filter_map(|(name, fact)| Some((name.into(), fact?)));
    let is_table_only = record.workload.contains_key("is_table_only");
    let workload = record.workload.iter().filter_map(|(key, value)| {
        let fact = match key.as_str() {
            "is_table_only" | "writes_frames" => None,
            "features" if is_table_only || record.workload.contains_key("writes_frames") => None,
            "features" => {
                Features::deserialize(value).ok().map(|it| it.to_string()).or(words(value))
            }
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
