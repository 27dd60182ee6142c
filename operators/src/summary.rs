//! What a finished job did. `docs/jobs.md` describes the JSON.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use pipeline_datasets::input::hides_rows;
use pipeline_datasets::output::{
    AcceptedChange, Causes, JobFile, Receipt, StepTotals, Tally, UpdateStart,
};
use pipeline_datasets::storage::Checksum;
use pipeline_stage::secrets;
use serde::{Deserialize, Serialize};
use serde_json::json;

use pipeline_runtime::machine::Machine;
use pipeline_runtime::models::host::{Gpu, gpus};

use crate::step_summary::StepSummary;

/// Fields may be added within a version, but none is removed or changes its meaning.
const SCHEMA: u32 = 1;
const LISTED_FAILURES: usize = 100;
const MAX_MOMENTS: usize = 100;

/// The whole job, over all the runs that it took. It is kept as `_summary.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    schema: u32,
    version: String,
    /// Where the rows came from.
    pub input: String,
    /// The folder of the Parquet files.
    pub tables: String,
    /// The rows of the input. Unless a step splits rows, that is `rows` and `filtered` together.
    pub input_rows: u64,
    /// In the output, failed ones included.
    pub rows: u64,
    /// Rows that failed.
    pub errors: u64,
    /// The rows that the filter or a step dropped. Once a row is split, each part counts as one.
    pub filtered: u64,
    /// Rows that have a warning.
    pub warnings: u64,
    /// Seconds of audio in the output's rows.
    pub audio_s: f64,
    /// How many shards there are.
    pub shards: u64,
    /// The size of the shards, with their tars or media files.
    pub bytes: u64,
    /// What each step did, in order. It is empty if a release that did not count wrote any shard.
    #[serde(default)]
    pub steps: Vec<StepSummary>,
    /// The CPU time of reading and decoding audio. It is `None` if steps were not counted.
    #[serde(default)]
    pub decode_s: Option<f64>,
    /// The time of encoding and writing rows, without closing their shards. It is `None` likewise.
    #[serde(default)]
    pub write_s: Option<f64>,
    /// The errors of some of the first rows that failed.
    pub failures: Vec<String>,
    #[serde(default)]
    causes: Causes,
    /// The errors of some of the failed rows that each stand for an unknown number of lost ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<String>,
    /// How many of the filtered rows were decoded before they were dropped.
    #[serde(skip)]
    dropped_late: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) accepted_changes: Vec<AcceptedChange>,
    /// The checksum of the manifest for other tools, if the job has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) export: Option<Checksum>,
    settings: serde_json::Value,
    /// The run that finished the job. `None` if it was finished already.
    pub run: Option<RunSummary>,
}

/// One run of a job.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// From its start to its end.
    pub wall_s: f64,
    #[serde(skip)]
    pub(crate) latencies_s: Vec<f64>,
    /// From its start until the first rows had been decoded and written.
    pub first_batch_s: Option<f64>,
    /// The input rows that it dealt with.
    pub rows: u64,
    /// The shards that it wrote.
    pub shards: u64,
    /// How many of them each worker wrote. Empty if there were no workers.
    pub workers: BTreeMap<String, u64>,
    /// Only if it finished an update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<UpdateSummary>,
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    started_unix_s: Option<u64>,
    /// The client's, as are the GPUs.
    #[serde(default)]
    machine: Option<Machine>,
    #[serde(default)]
    gpus: BTreeMap<String, Vec<Gpu>>,
    #[serde(default)]
    pub(crate) progress: History,
}

/// What an update did, in rows of the job's table. A row that changed was removed and made.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UpdateSummary {
    /// Those that were there before, and still are.
    pub kept: u64,
    /// The others that are there now.
    pub made: u64,
    /// The others that were there before.
    pub removed: u64,
}

impl UpdateSummary {
    /// The job has so many `rows` now.
    pub(crate) fn new(UpdateStart { kept, removed }: UpdateStart, rows: u64) -> Self {
        Self { kept: kept.min(rows), made: rows.saturating_sub(kept), removed }
    }
}

/// Seconds, rows and errors at moments spread over a run, which are few however long it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct History(Vec<(f64, u64, u64)>);

impl History {
    pub(crate) fn note(&mut self, elapsed: Duration, rows: u64, errors: u64) {
        let moments = &mut self.0;
        moments.push(((elapsed.as_secs_f64() * 1e3).round() / 1e3, rows, errors));
        if moments.len() > MAX_MOMENTS {
            let gap = |&at: &usize| moments[at + 1].0 - moments[at - 1].0;
            let crowded = (1..MAX_MOMENTS).min_by(|a, b| gap(a).total_cmp(&gap(b)));
            moments.remove(crowded.unwrap_or(1));
        }
    }
}

impl RunSummary {
    /// With how long the run took, and what ran it.
    pub(crate) fn closed(
        mut self,
        command: &[String],
        has_models: bool,
        elapsed: Duration,
    ) -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().ok();
        self.wall_s = elapsed.as_secs_f64();
        self.started_unix_s = since_epoch.map(|now| now.saturating_sub(elapsed).as_secs());
        self.command = command.to_vec();
        self.machine = Some(Machine::this());
        if has_models {
            self.gpus.insert("client".into(), gpus());
        }
        self
    }
}

impl Summary {
    /// `titles` are the names of the job's steps.
    pub(crate) fn new<'a>(
        job: &JobFile,
        titles: &[String],
        tables: String,
        receipts: impl Iterator<Item = &'a Receipt> + Clone,
    ) -> Self {
        let (mut total, mut failures) = (Tally::default(), Vec::new());
        let mut causes = Causes::default();
        for receipt in receipts.clone() {
            total += receipt.tally;
            causes.merge(&receipt.causes);
            failures
                .extend(receipt.failures.iter().take(LISTED_FAILURES - failures.len()).cloned());
        }
        let work = receipts.clone().try_fold(StepTotals::default(), |mut work, receipt| {
            work += receipt.steps.as_ref()?;
            Some(work)
        });
        let Tally { shards, rows, errors, filtered, warnings, audio_s, bytes, .. } = total;
        Self {
            schema: SCHEMA,
            version: env!("CARGO_PKG_VERSION").into(),
            input: job.input.location.clone(),
            tables,
            input_rows: total.input_rows(),
            rows,
            errors,
            filtered,
            warnings,
            audio_s,
            shards,
            bytes,
            steps: work.iter().flat_map(|work| StepSummary::all(titles, work)).collect(),
            decode_s: work.as_ref().map(|work| work.times.decode.0.as_secs_f64()),
            write_s: work.as_ref().map(|work| work.times.write.0.as_secs_f64()),
            failures,
            causes,
            settings: job.settings.clone(),
            gaps: Vec::new(),
            dropped_late: 0,
            accepted_changes: job.accepted_changes.clone(),
            export: None,
            run: None,
        }
        .with_losses(receipts)
    }

    /// The summary of a job that was finished already, as a run with nothing to do gives it.
    pub(crate) fn as_found<'a>(
        &self,
        tables: String,
        receipts: impl Iterator<Item = &'a Receipt> + Clone,
    ) -> Self {
        Self { tables, run: None, ..self.clone() }.with_losses(receipts)
    }

    fn with_losses<'a>(mut self, receipts: impl Iterator<Item = &'a Receipt> + Clone) -> Self {
        // The shards of earlier releases list no gaps, but may quote one among their failures.
        let of_shard = |receipt: &'a Receipt| {
            let errors = if receipt.gaps.is_empty() { &receipt.failures } else { &receipt.gaps };
            errors.iter().filter(|error| hides_rows(error))
        };
        let gaps = receipts.clone().flat_map(of_shard).take(LISTED_FAILURES);
        self.gaps = gaps.map(|error| secrets::hide_urls(error).to_string()).collect();
        self.dropped_late = receipts.map(|receipt| receipt.dropped_late).sum();
        self.without_secrets()
    }

    /// Why the job, though it has written all that it can, must not pass for a good one.
    pub(crate) fn shortfall(&self) -> Option<String> {
        match (self.gaps.first(), self.failures.first()) {
            (Some(gap), _) => {
                Some(format!("damage to the input hid an unknown number of rows: {gap}"))
            }
            (_, Some(failure)) if self.errors == self.rows && self.dropped_late == 0 => {
                Some(format!("no row succeeded. The first to fail was {failure}"))
            }
            _ => None,
        }
    }

    /// Failures quote their rows' URLs, and the files of release 0.1.0 hold options in the clear.
    fn without_secrets(self) -> Self {
        let mut json =
            json!({"settings": self.settings, "failures": self.failures, "causes": self.causes});
        secrets::hide_in_record(&mut json);
        Self {
            failures: Vec::deserialize(&json["failures"]).unwrap_or_default(),
            causes: Causes::deserialize(&json["causes"]).unwrap_or_default(),
            settings: json["settings"].take(),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_keeps_its_ends_and_stays_even() {
        let mut history = History::default();
        for rows in 0..=20_000 {
            history.note(Duration::from_secs(rows), rows, 0);
        }
        let moments = history.0;
        assert_eq!((moments.len(), moments[0].1, moments[99].1), (MAX_MOMENTS, 0, 20_000));
        assert!(moments.windows(2).all(|pair| pair[1].0 - pair[0].0 < 450.0));
    }
}
