//! One row of a benchmark's table: which it is, and how fast each of its trials was.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::Kind;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Oom,
    Error,
    Skipped,
}

impl Status {
    pub fn name(self) -> &'static str {
        ["ok", "oom", "error", "skipped"][self as usize]
    }
}

#[derive(Debug, Clone)]
pub struct Row {
    /// Its mode, then its settings, by their keys in the JSON. Null ones are left out.
    pub identity: Vec<(&'static str, String)>,
    /// Its mode, with the settings that vary within its record.
    pub name: String,
    pub status: Status,
    /// Why the status is not `ok`.
    pub message: Option<String>,
    /// As the benchmark's table has it, in [`Kind::unit`]. `None` unless the status is `ok`.
    pub rate: Option<f64>,
    /// In the same unit, and in the order that they ran. All are finite and above zero.
    pub trial_rates: Vec<f64>,
    pub json: Value,
}

#[derive(Deserialize)]
struct Stored {
    mode: String,
    status: Status,
    #[serde(flatten)]
    facts: Facts,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Facts {
    message: Option<String>,
    rows: u64,
    errors: u64,
    epochs: Option<u64>,
    samples_per_s: Option<f64>,
    audio_s_per_s: Option<f64>,
    times_real_time: Option<f64>,
    trials_s: Vec<f64>,
    runs_samples_per_s: Vec<f64>,
    trials: Vec<Timing>,
    runs: Vec<Timing>,
}

/// A trial, a request in one, or a run.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Timing {
    wall_s: f64,
    generate_s: Option<f64>,
    audio_s: f64,
    failed: bool,
    rows: f64,
    errors: f64,
    requests: Vec<Timing>,
}

impl Facts {
    fn trial_rates(&self, kind: Kind, workload: &Value) -> Vec<f64> {
        let epochs = self.epochs.or(workload["epochs"].as_u64()).unwrap_or(1);
        let samples = self.rows.saturating_sub(self.errors) as f64 * epochs as f64;
        let per_second = |amount: fn(&Timing) -> f64| {
            let rate = |trial: &Timing| {
                let answered = trial.requests.iter().filter(|request| !request.failed);
                answered.map(amount).sum::<f64>() / trial.wall_s
            };
            self.trials.iter().map(rate).collect()
        };
        match kind {
            Kind::Lazy => self.trials.iter().map(|trial| samples / trial.wall_s).collect(),
            Kind::Tune => self.trials.iter().map(|it| (it.rows - it.errors) / it.wall_s).collect(),
            Kind::Placement => self.trials_s.iter().map(|wall_s| samples / wall_s).collect(),
            Kind::Concurrency => per_second(|_| 1.0),
            Kind::Streaming => per_second(|request| request.audio_s),
            Kind::Rtf => {
                let sound = self.runs.iter().filter(|run| !run.failed);
                sound.map(|run| run.audio_s / run.generate_s.unwrap_or(run.wall_s)).collect()
            }
            Kind::Peers => self.runs_samples_per_s.clone(),
            Kind::Throughput | Kind::Job => self.samples_per_s.into_iter().collect(),
        }
    }
}

impl Row {
    pub(super) fn new(kind: Kind, workload: &Value, json: &Value) -> Result<Self> {
        let Stored { mode, status, facts } = Stored::deserialize(json)?;
        ensure!(facts.errors <= facts.rows, "it has more errors than rows");
        let rate = match kind {
            Kind::Rtf => facts.times_real_time,
            Kind::Streaming => facts.audio_s_per_s,
            _ => facts.samples_per_s,
        };
        let counts = |rate: &f64| status == Status::Ok && rate.is_finite() && *rate > 0.0;
        let settings =
            setting_keys(kind).iter().filter_map(|&key| Some((key, setting(json, key)?)));
        Ok(Self {
            identity: [("mode", mode.clone())].into_iter().chain(settings).collect(),
            name: mode,
            status,
            rate: rate.filter(counts),
            trial_rates: facts.trial_rates(kind, workload).into_iter().filter(counts).collect(),
            message: facts.message,
            json: json.clone(),
        })
    }

    /// One part of its identity.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.identity.iter().find(|(name, _)| *name == key).map(|(_, value)| value.as_str())
    }

    pub fn mode(&self) -> &str {
        &self.identity[0].1
    }
}

fn setting_keys(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Lazy => &["threads", "batch_size"],
        Kind::Placement => &["device", "features_on", "batch_size", "replicas", "streams"],
        Kind::Concurrency => &["device", "replicas", "streams", "batch_size"],
        Kind::Streaming | Kind::Throughput => &["device", "batch_size"],
        Kind::Rtf | Kind::Job => &["device"],
        Kind::Tune => &["threads", "workers", "batch_size", "replicas", "streams", "features_on"],
        Kind::Peers => &["format"],
    }
}

fn setting(row: &Value, key: &str) -> Option<String> {
    let places = [row, &row["report"]["configuration"], &row["report"]["metadata"]];
    let value = places.into_iter().map(|place| &place[key]).find(|value| !value.is_null())?;
    Some(value.as_str().map_or_else(|| value.to_string(), String::from))
}

pub(crate) fn name(kind: Kind, rows: &mut [Row]) {
    let varies = |key: &&str| {
        let mut values = rows.iter().filter_map(|row| row.setting(key));
        values.next().is_some_and(|first| values.any(|value| value != first))
    };
    let is_shown = |key: &&str| match kind {
        Kind::Concurrency => *key == "device" && varies(key),
        Kind::Streaming | Kind::Throughput => *key == "batch_size" || varies(key),
        // Its rows have threads only if they use fewer than all.
        Kind::Tune => *key == "threads" || varies(key),
        _ => varies(key),
    };
    let shown: Vec<&str> = setting_keys(kind).iter().copied().filter(is_shown).collect();
    for row in rows {
        let mode = if kind == Kind::Concurrency { strategy(row) } else { row.mode().into() };
        let settings = shown.iter().filter_map(|&key| Some(phrase(key, row.setting(key)?)));
        row.name = [mode].into_iter().chain(settings).collect::<Vec<_>>().join(", ");
    }
}

fn phrase(key: &str, value: &str) -> String {
    match key {
        "device" | "format" => value.into(),
        "batch_size" => format!("batch {value}"),
        "features_on" => format!("features on {value}"),
        _ if value == "1" => format!("1 {}", key.trim_end_matches('s')),
        _ => format!("{value} {key}"),
    }
}

fn strategy(row: &Row) -> String {
    let (mode, count) = (row.mode(), |key| row.setting(key).unwrap_or("1"));
    match mode {
        "batch" => format!("{mode} {}", count("batch_size")),
        "instances" => format!("{mode} {}", count("replicas")),
        "instances_batch" => format!("{mode} {}x{}", count("replicas"), count("batch_size")),
        "streams" => format!("{mode} {}", count("streams")),
        _ => mode.into(),
    }
}
