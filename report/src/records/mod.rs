//! The record of any benchmark or job, read back in one shape.

mod file;
mod rows;
mod sglang;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use pipeline_stage::secrets::{Secrets, hide_in_record, hide_urls};
use serde::Deserialize;
use serde_json::{Map, Value};

pub use self::file::{parse, read};
pub(crate) use self::rows::name as name_rows;
pub use self::rows::{Row, Status};

/// The newest that this release writes, for benchmarks and for jobs.
const SCHEMA: u64 = 1;
const MAX_ROWS: usize = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Lazy,
    Placement,
    Concurrency,
    Rtf,
    Streaming,
    Throughput,
    /// A job's summary, which has no rows.
    Job,
    /// What `benchmarks/compare.py --record` writes. A row's mode is its loader.
    Peers,
    /// The placements that `pipeline tune` tried.
    Tune,
}

impl Kind {
    const BENCHMARKS: [Self; 8] = [
        Self::Lazy,
        Self::Placement,
        Self::Concurrency,
        Self::Rtf,
        Self::Streaming,
        Self::Throughput,
        Self::Peers,
        Self::Tune,
    ];

    /// As a record's `benchmark` has it.
    pub fn name(self) -> &'static str {
        [
            "lazy",
            "placement",
            "concurrency",
            "rtf",
            "streaming",
            "throughput",
            "job",
            "peers",
            "tune",
        ][self as usize]
    }

    /// Of a row's rates, in which more is always better.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Lazy | Self::Placement | Self::Peers | Self::Tune => "samples/s",
            Self::Concurrency | Self::Throughput => "requests/s",
            Self::Rtf => "× real time",
            Self::Streaming => "audio s/s",
            Self::Job => "rows/s",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub cpu: String,
    pub cores: u64,
    pub simd: String,
    pub memory_bytes: u64,
    pub os: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub name: String,
    pub total_bytes: u64,
}

/// What not every record has is `None` or empty.
#[derive(Debug, Clone)]
pub struct Record {
    /// Its file, with the line if that holds several.
    pub source: String,
    pub kind: Kind,
    /// Of the program that wrote it.
    pub version: Option<String>,
    pub command: Vec<String>,
    pub started_unix_s: Option<u64>,
    pub machine: Option<Machine>,
    /// Of all hosts.
    pub gpus: Vec<Gpu>,
    /// A job's is its settings.
    pub workload: Map<String, Value>,
    pub has_random_weights: bool,
    pub rows: Vec<Row>,
    /// All of it. A line of `--output-file` is put in the shape that `--json` has.
    pub json: Value,
    /// Those that it held, if an earlier release wrote it. They are hidden in the other fields.
    pub(crate) secrets: Secrets,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Head {
    command: Vec<String>,
    started_unix_s: Option<u64>,
    machine: Option<Machine>,
    gpus: BTreeMap<String, Vec<Gpu>>,
}

impl Record {
    /// # Errors
    /// If it is no record, or is damaged, or a later release wrote it.
    pub fn new(source: String, mut json: Value) -> Result<Self> {
        if sglang::is_line(&json) {
            json = sglang::as_record(json);
        }
        let secrets = hide_in_record(&mut json);
        let kind = kind_of(&json)?;
        let (head, workload) = match kind {
            Kind::Job => (json.get("run").filter(|run| !run.is_null()), &json["settings"]),
            _ => (Some(&json), &json["workload"]),
        };
        let head = head.map(Head::deserialize).transpose().context("it is damaged")?;
        let Head { command, started_unix_s, machine, gpus } = head.unwrap_or_default();
        let mut workload = workload.as_object().cloned().unwrap_or_default();
        if kind == Kind::Throughput {
            workload.extend(sglang::workload(&json["results"][0]["report"]));
        }
        Ok(Self {
            source: hide_urls(&source),
            kind,
            version: json["version"].as_str().map(String::from),
            command,
            started_unix_s,
            machine,
            gpus: gpus.into_values().flatten().collect(),
            has_random_weights: has_random_weights(&workload),
            workload,
            rows: if kind == Kind::Job { Vec::new() } else { rows_of(kind, &json)? },
            json,
            secrets,
        })
    }
}

fn kind_of(json: &Value) -> Result<Kind> {
    let is_job = json["input_rows"].is_u64() && json["tables"].is_string();
    let Some(schema) = json["schema"].as_u64().filter(|_| is_job || json["benchmark"].is_string())
    else {
        bail!("it is not the record of a benchmark or a job; `--json` prints those");
    };
    ensure!(
        schema <= SCHEMA,
        "its schema is {schema}, from a later release; this one reads up to {SCHEMA}"
    );
    let Some(name) = json["benchmark"].as_str() else { return Ok(Kind::Job) };
    let known = Kind::BENCHMARKS.into_iter().find(|kind| kind.name() == name);
    known.with_context(|| format!("this release has no benchmark named {name:.40}"))
}

fn rows_of(kind: Kind, json: &Value) -> Result<Vec<Row>> {
    let results = json["results"].as_array().context("it has no list of results")?;
    ensure!(results.len() <= MAX_ROWS, "it has over {MAX_ROWS} results");
    let row = |(number, result): (usize, &Value)| {
        Row::new(kind, &json["workload"], result).with_context(|| format!("result {number}"))
    };
    let mut rows = (1..).zip(results).map(row).collect::<Result<Vec<_>>>()?;
    // A search tries few of the placements that it lists.
    rows.retain(|row| kind != Kind::Tune || row.status != Status::Skipped);
    rows::name(kind, &mut rows);
    Ok(rows)
}

fn has_random_weights(workload: &Map<String, Value>) -> bool {
    let models = workload.get("models").and_then(Value::as_array).into_iter().flatten();

    workload.get("weights").is_some_and(|it| it == "random")
        || models.into_iter().any(|model| model["weights"] == "random")
}
