//! One saved record, checked and without its secrets.

use anyhow::{Context, Result, bail, ensure};
use pipeline_record::{Record, SCHEMA};
use pipeline_stage::secrets::{Secrets, hide_in_record, hide_urls};
use serde_json::Value;

use super::{job, sglang, upgrade};

const MAX_RESULTS: usize = 2000;

/// A record, with where it came from.
#[derive(Debug, Clone)]
pub struct Saved {
    /// Its file, with the line if that holds several.
    pub source: String,
    pub record: Record,
    /// The secrets that it held, if an earlier release wrote it. They are hidden in `record`.
    pub(crate) secrets: Secrets,
}

impl Saved {
    /// # Errors
    /// If it is no record, or is damaged, or a later release wrote it.
    pub fn new(source: &str, mut json: Value) -> Result<Self> {
        if sglang::is_line(&json) {
            json = sglang::as_record(json);
        }
        let secrets = hide_in_record(&mut json);
        let is_job = job::is_summary(&json);
        let Some(schema) =
            json["schema"].as_u64().filter(|_| is_job || json["benchmark"].is_string())
        else {
            bail!("it is not the record of a benchmark or a job; `--json` prints those");
        };
        ensure!(
            schema <= u64::from(SCHEMA),
            "its schema is {schema}, from a later release; this one reads up to {SCHEMA}"
        );
        if is_job {
            json = job::as_record(&json);
        } else {
            check_results(&json)?;
        }
        if json["description"].is_null() {
            upgrade::describe(&mut json);
        }
        let mut record: Record = serde_path_to_error::deserialize(json).context("it is damaged")?;
        record.name_results();
        Ok(Self { source: hide_urls(source), record, secrets })
    }

    /// Whether any of its models had random weights. A job lists its models' settings.
    pub(crate) fn has_random_weights(&self) -> bool {
        let workload = &self.record.workload;
        let mut models = workload.get("models").and_then(Value::as_array).into_iter().flatten();
        workload.get("weights").is_some_and(|weights| weights == "random")
            || models.any(|model| model["weights"] == "random")
    }
}

fn check_results(json: &Value) -> Result<()> {
    let results = json["results"].as_array().context("it has no list of results")?;
    ensure!(results.len() <= MAX_RESULTS, "it has over {MAX_RESULTS} results");
    for (number, result) in (1..).zip(results) {
        for key in ["mode", "status"] {
            ensure!(result[key].is_string(), "result {number} has no {key}");
        }
        let count = |key| result[key].as_u64().unwrap_or(0);
        ensure!(count("errors") <= count("rows"), "result {number} has more errors than rows");
    }
    Ok(())
}
