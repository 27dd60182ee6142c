//! What differs between runs, apart from their speed.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_record::{Record, RowView};
use serde_json::Value;

/// These say how long to measure, or what to advise, and leave the work as it is.
const NOT_WORKLOAD: [&str; 4] = ["trials", "runs", "warm_ups", "max_p99_s"];
/// One machine's memory varies a little from boot to boot.
const GIB: f64 = (1u64 << 30) as f64;

/// Values by their dotted names.
pub(super) type Facts = BTreeMap<String, String>;

fn add(facts: &mut Facts, name: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::String(text) => _ = facts.insert(name.into(), text.clone()),
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| add(facts, &format!("{name}.{key}"), value));
        }
        _ => _ = facts.insert(name.into(), value.to_string()),
    }
}

pub(super) fn machine(record: &Record) -> Facts {
    let mut facts = Facts::new();
    if let Some(machine) = &record.machine {
        let known = [
            ("cpu", machine.cpu.clone()),
            ("cores", machine.cores.to_string()),
            ("simd", machine.simd.clone()),
            ("memory", format!("{:.0} GiB", machine.memory_bytes as f64 / GIB)),
            ("os", machine.os.clone()),
        ];
        facts.extend(known.map(|(name, value)| (name.into(), value)));
    }
    let names: Vec<&str> = record.gpus.values().flatten().map(|gpu| gpu.name.as_str()).collect();
    if !names.is_empty() {
        facts.insert("gpus".into(), names.join(", "));
    }
    facts
}

pub(super) fn workload(record: &Record) -> Facts {
    let mut facts = Facts::new();
    for (name, value) in &record.workload {
        if !NOT_WORKLOAD.contains(&name.as_str()) {
            add(&mut facts, name, value);
        }
    }
    facts
}

pub(super) fn settings(view: &RowView) -> Facts {
    view.settings().into_iter().map(|(path, value)| (path.into(), value)).collect()
}

/// How a row was run, beyond what its record's workload says.
pub(super) fn setup(record: &Record, view: &RowView) -> Facts {
    let mut facts = settings(view);
    for path in &record.description.conditions {
        add(&mut facts, path, view.get(path));
    }
    if let Some(processes) = view.get("processes").as_array() {
        facts.insert("workers".into(), processes.len().saturating_sub(1).to_string());
    }
    facts
}

fn values<'a>(all: impl IntoIterator<Item = &'a Facts>, name: &str) -> BTreeSet<&'a str> {
    all.into_iter().map(|facts| facts.get(name).map_or("none", String::as_str)).collect()
}

/// The names whose values are not the same in all.
pub(super) fn varying<'a>(all: impl Iterator<Item = &'a Facts> + Clone) -> Vec<&'a str> {
    let names: BTreeSet<&str> = all.clone().flat_map(Facts::keys).map(String::as_str).collect();
    names.into_iter().filter(|name| values(all.clone(), name).len() > 1).collect()
}

/// Such as `cores 2 → 8; simd avx2 → avx2 or avx512`. `None` if all are alike.
pub(super) fn between(old: &[Facts], new: &[Facts]) -> Option<String> {
    let listed = |side: &[Facts], name: &str| Vec::from_iter(values(side, name)).join(" or ");
    let change = |name| format!("{name} {} → {}", listed(old, name), listed(new, name));
    let changes: Vec<String> = varying(old.iter().chain(new)).into_iter().map(change).collect();
    (!changes.is_empty()).then(|| changes.join("; "))
}
