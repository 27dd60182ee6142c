//! One result: a placement, what became of it, and the rates that follow from its trials.

use std::fmt;

use anyhow::Result;
use pipeline_runtime::models::ModelUsage;
use serde::{Deserialize, Serialize};

use crate::fields::{Fields, merged};
use crate::statistics::{Percentiles, median, spread};
use crate::trial::{Amount, Request, Trial};

/// What became of a placement.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It was measured.
    #[default]
    Ok,
    /// It ran out of memory, which is a finding and no fault.
    Oom,
    /// It failed, or gave other outputs than it should.
    Error,
    /// It was not run.
    Skipped,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The peaks of all the processes that a placement used.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Memory {
    /// Resident memory, summed over the engine's processes and the models'.
    pub peak_memory_bytes: Option<u64>,
    /// The GPU allocators' peaks, summed.
    pub peak_gpu_memory_bytes: Option<u64>,
    /// All that the driver shows in use.
    pub gpu_driver_memory_bytes: Option<u64>,
}

impl Memory {
    /// `engines` has the peak of each of the engine's processes.
    pub fn of(engines: impl Iterator<Item = Option<u64>>, models: &[ModelUsage]) -> Self {
        let on_hosts = engines.chain(models.iter().map(|model| model.peak_memory_bytes));
        let on_gpus = models.iter().filter_map(|model| model.peak_gpu_bytes);
        Self {
            peak_memory_bytes: on_hosts.sum(),
            peak_gpu_memory_bytes: on_gpus.reduce(|sum, bytes| sum + bytes),
            gpu_driver_memory_bytes: None,
        }
    }
}

/// One row of any benchmark's table. What does not apply, or was not measured, is `None`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    /// The kind of placement, such as `lazy_local`. Rows of one mode share a colour in plots.
    pub mode: String,
    /// What people call it. If it is left empty, it becomes the mode and the settings that vary.
    pub name: String,
    /// What became of it.
    pub status: Status,
    /// Why the status is not `ok`.
    pub message: Option<String>,
    /// A bound, such as `model_only`, shows a limit. It is no way to run, so it never wins.
    pub is_bound: bool,
    /// The rows or requests in one epoch, failed ones included.
    pub rows: u64,
    /// How many of them failed.
    pub errors: u64,
    /// The seconds of audio in one epoch.
    pub audio_s: Option<f64>,
    /// The epochs in each trial; one if `None`.
    pub epochs: Option<u64>,
    /// The median trial's time.
    pub wall_s: Option<f64>,
    /// Failed rows are not samples.
    pub samples_per_s: Option<f64>,
    /// How widely the trials' times scatter; see [`spread`].
    pub spread: Option<f64>,
    /// The seconds of audio that a second gives.
    pub audio_s_per_s: Option<f64>,
    /// The time that eager decoding took before the first trial.
    pub fill_s: Option<f64>,
    /// The rate of one trial that also pays for the fill. A result is judged by this, if it has it.
    pub samples_per_s_with_fill: Option<f64>,
    /// The time from a request's arrival to its last byte.
    pub latency_s: Option<Percentiles>,
    /// The part of the latency in which the model worked on the request.
    pub service_s: Option<Percentiles>,
    /// The time from a request's arrival to its first chunk.
    pub first_chunk_s: Option<Percentiles>,
    /// Its peaks.
    #[serde(flatten)]
    pub memory: Memory,
    /// Some of the failed rows' errors.
    pub failures: Vec<String>,
    /// The raw timings, in the order that they ran.
    pub trials: Vec<Trial>,
    /// The paths of the figures that tables mark with `*`, which a note should explain.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub starred: Vec<String>,
    /// The benchmark's own fields, such as its settings.
    #[serde(flatten)]
    pub extra: Fields,
}

impl Row {
    /// A result that has no facts yet.
    pub fn new(mode: impl Into<String>) -> Self {
        Self { mode: mode.into(), ..Self::default() }
    }

    /// Adds the fields of a struct or a JSON object, in place of any that have the same names.
    ///
    /// # Errors
    /// If one has the name of a field above, and another type.
    pub fn add(&mut self, fields: &impl Serialize) -> Result<()> {
        *self = merged(self, fields)?;
        Ok(())
    }

    /// Gives it a status other than `ok`, and the reason.
    pub fn fail(&mut self, status: Status, message: impl Into<String>) {
        self.status = status;
        self.message = Some(message.into());
    }

    /// Whether it was measured, and nothing went wrong.
    pub fn is_ok(&self) -> bool {
        self.status == Status::Ok
    }

    /// Its name, status and message in a line, if it has a message.
    pub fn problem(&self) -> Option<String> {
        Some(format!("{}: {}: {}", self.name, self.status, self.message.as_ref()?))
    }

    /// Stores the trials and works out the rates.
    ///
    /// Set `epochs` and `fill_s` first. Trials of requests also give the counts and the waits;
    /// for other trials, set `rows`, `errors` and `audio_s` first too.
    pub fn set_trials(&mut self, trials: Vec<Trial>) {
        self.trials = trials;
        let walls: Vec<f64> = self.trials.iter().map(|trial| trial.wall_s).collect();
        self.wall_s = median(&walls);
        self.spread = spread(&walls);
        let samples = median(&self.amounts(Amount::Samples));
        let ratio = |amount: Option<f64>, seconds: Option<f64>| Some(amount? / seconds?);
        let with_fill_s = self.fill_s.zip(self.wall_s).map(|(fill_s, wall_s)| fill_s + wall_s);
        self.samples_per_s = ratio(samples, self.wall_s);
        self.samples_per_s_with_fill = ratio(samples, with_fill_s);
        self.audio_s_per_s = ratio(median(&self.amounts(Amount::Audio)), self.wall_s);
        if self.trials.iter().any(|trial| !trial.requests.is_empty()) {
            self.count_requests();
        }
    }

    fn count_requests(&mut self) {
        let failed = |trial: &Trial| trial.requests.len() - trial.answered().count();
        let waits = |wait: fn(&Request) -> Option<f64>| {
            let answered = self.trials.iter().flat_map(Trial::answered);
            Percentiles::of(&Vec::from_iter(answered.filter_map(wait)))
        };
        self.latency_s = waits(|request| Some(request.latency_s()));
        self.service_s = waits(|request| request.service_s);
        self.first_chunk_s = waits(|request| Some(request.first_chunk_s? - request.arrival_s));
        self.rows = self.trials.iter().map(|trial| trial.requests.len()).max().unwrap_or(0) as u64;
        self.errors = self.trials.iter().map(failed).max().unwrap_or(0) as u64;
        self.audio_s = median(&self.amounts(Amount::Audio));
        // Trials of requests may differ in what they did, so each has a rate of its own.
        let [samples, audio] = [Amount::Samples, Amount::Audio].map(|amount| {
            let each = self.amounts(amount).into_iter().zip(&self.trials);
            median(&Vec::from_iter(each.map(|(amount, trial)| amount / trial.wall_s)))
        });
        self.samples_per_s = samples;
        self.audio_s_per_s = audio;
    }

    /// The rows of one epoch that did not fail.
    pub fn samples(&self) -> u64 {
        self.rows.saturating_sub(self.errors)
    }

    /// How much each trial did. It is empty if that is unknown.
    pub fn amounts(&self, amount: Amount) -> Vec<f64> {
        let in_epoch = match amount {
            Amount::Samples => Some(self.samples() as f64),
            Amount::Audio => self.audio_s,
        };
        let usual = in_epoch.map(|each| each * self.epochs.unwrap_or(1) as f64);
        let amounts = self.trials.iter().map(|trial| trial.amount(amount).or(usual));
        amounts.collect::<Option<_>>().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rates_leave_out_failed_rows_and_charge_eager_one_fill() {
        let mut row = Row { rows: 110, errors: 10, audio_s: Some(700.0), ..Row::default() };
        row.epochs = Some(3);
        row.fill_s = Some(4.0);
        row.set_trials([1.0, 2.0, 6.0].map(Trial::timed).into());
        assert_eq!(row.samples_per_s, Some(150.0));
        assert_eq!(row.audio_s_per_s, Some(1050.0));
        assert_eq!(row.samples_per_s_with_fill, Some(50.0));
    }

    #[test]
    fn rates_leave_out_failed_requests_and_latency_runs_from_arrival() {
        let request = |arrival_s, last_chunk_s| Request {
            arrival_s,
            first_chunk_s: Some(arrival_s + 0.25),
            last_chunk_s,
            audio_s: 10.0,
            ..Request::default()
        };
        let failed = Request { failed: true, ..request(0.5, 0.5) };
        let trial = |end| Trial::of(vec![request(0.0, 1.0), failed.clone(), request(1.0, end)]);
        let mut row = Row::default();
        row.set_trials([2.0, 9.0, 4.0].map(trial).into());
        assert_eq!((row.rows, row.errors, row.wall_s), (3, 1, Some(4.0)));
        assert_eq!((row.samples_per_s, row.audio_s_per_s), (Some(0.5), Some(5.0)));
        assert_eq!(row.latency_s.map(|latency| (latency.mean, latency.p50)), Some((2.5, 1.0)));
        assert_eq!(row.first_chunk_s.map(|wait| wait.p99), Some(0.25));
    }

    #[test]
    fn an_added_field_goes_to_its_typed_place_if_it_has_one() {
        let mut row = Row::new("lazy_local");
        row.add(&json!({"rows": 3, "peak_memory_bytes": 5, "threads": 2})).unwrap();
        assert_eq!((row.rows, row.memory.peak_memory_bytes), (3, Some(5)));
        assert_eq!(json!(row.extra), json!({"threads": 2}));
        assert!(row.add(&json!({"rows": "many"})).unwrap_err().to_string().starts_with("rows: "));
    }
}
