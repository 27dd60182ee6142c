//! What tuning found, as a record. `docs/tuning.md` describes the JSON.

use anyhow::Result;
use pipeline_operators::Job;
use pipeline_record::statistics::spread;
use pipeline_record::units::counted;
use pipeline_record::{Column, Description, Plot, Quantity, Rate, Record, Row, Status, Verdict};
use pipeline_runtime::models::host::gpus;
use serde::Deserialize;
use serde_json::json;

use super::forecast::add_forecast;
use super::overrides::Overrides;
use super::search::{Search, Tried};
use super::trial::Findings;
use super::{Limits, Options};
use crate::runner::Failure;
use crate::step_load;

pub(super) fn description() -> Description {
    let mut description = Description::new("tune", Rate::of_samples("samples/s"));
    let settings = ["threads", "workers", "batch_size", "replicas", "streams", "features_on"];
    description.settings = settings.map(Into::into).into();
    description.hides_skipped = true;
    description.columns = vec![
        Column::name("placement"),
        Column::new("rows", "rows", Quantity::Count).hiding_zero().minor(),
        description.rate.column(),
        Column::new("whole job", "predicted_s", Quantity::Seconds).essential(),
        Column::new("p99", "p99_s", Quantity::Seconds),
        Column::new("host", "peak_memory_bytes", Quantity::Bytes),
        Column::new("GPU", "peak_gpu_memory_bytes", Quantity::Bytes),
        Column::rank(),
    ];
    description.plots = vec![
        Plot::rates("Throughput by placement"),
        Plot::latency("p99 latency", "p99_s"),
        Plot::memory(),
    ];
    description
}

/// A search that has ended.
pub(super) struct Outcome<'a> {
    pub(super) job: &'a Job,
    pub(super) options: &'a Options,
    pub(super) findings: Findings,
    /// The placements that ran out of memory before the search could start.
    pub(super) unfit: Vec<(Overrides, Failure)>,
    pub(super) search: Search,
    /// Its indices are places in the search's log.
    pub(super) verdict: Option<Verdict>,
    pub(super) wall_s: f64,
}

impl Outcome<'_> {
    /// Fills the record, and returns the winner if anything was within the limits.
    pub(super) fn describe(&self, record: &mut Record) -> Result<Option<Overrides>> {
        self.add_results(record)?;
        self.add_workload(record)?;
        let Self { options, findings, search, .. } = self;
        let offset = self.unfit.len();
        let verdict = self.verdict.as_ref().map(|verdict| Verdict {
            best: offset + verdict.best,
            tied: verdict.tied.iter().map(|index| offset + index).collect(),
            advised: offset + verdict.advised,
        });
        record.set_verdict(verdict.as_ref());
        record.add(&json!({
            "budget_s": options.budget_s,
            "wall_s": self.wall_s,
            "limits": options.limits,
            "winner": record.advised,
        }))?;
        let winner = self.verdict.as_ref().map(|verdict| &search.log[verdict.advised]);
        record.notes = self.notes(record, winner);
        let Some((winner, verdict)) = winner.zip(verdict) else { return Ok(None) };
        record.recommendation = Some(recommendation(record, &verdict));
        add_forecast(record, search, winner, findings, options)?;
        step_load::describe_advised(record)?;
        Ok(Some(search.space.overrides(&winner.point)))
    }

    /// First come the placements that were run, in their order, and then all the others.
    fn add_results(&self, record: &mut Record) -> Result<()> {
        let Search { log, space, .. } = &self.search;
        for (overrides, failure) in &self.unfit {
            record.results.push(self.row(*overrides, Some(failure.clone()))?);
        }
        for tried in log {
            let mut row = self.row(space.overrides(&tried.point), tried.failure.clone())?;
            if row.is_ok() {
                self.add_figures(&mut row, tried)?;
            }
            record.results.push(row);
        }
        for point in space.points() {
            if log.iter().all(|tried| tried.point != point) {
                let failure = Failure::new(Status::Skipped, "the search did not lead to it");
                record.results.push(self.row(space.overrides(&point), Some(failure))?);
            }
        }
        Ok(())
    }

    fn row(&self, overrides: Overrides, failure: Option<Failure>) -> Result<Row> {
        let mut job = self.job.clone();
        overrides.apply(&mut job)?;
        let mut row = Row::new(job.placement().mode);
        row.name = overrides.describe();
        row.add(&overrides)?;
        row.add(&json!({
            "device": self.findings.device,
            "flags": overrides.flags(),
            "predicted_s": null,
            "p99_s": null,
            "over": null,
            "steps": [],
            "limiting_step": null,
        }))?;
        failure.into_iter().for_each(|failure| row.fail(failure.status, failure.message));
        Ok(row)
    }

    fn add_figures(&self, row: &mut Row, tried: &Tried) -> Result<()> {
        let (flag, excess) = self.search.excess(tried);
        let over = (excess > 1.0).then_some(flag);
        let paces = Vec::from_iter(tried.trials.iter().map(|trial| trial.wall_s / trial.job_share));
        row.trials = Vec::deserialize(json!(tried.trials))?;
        row.rows = tried.trials.iter().map(|trial| trial.rows).sum();
        row.errors = tried.trials.iter().map(|trial| trial.errors).sum();
        row.failures = tried.trials[0].failures.clone();
        row.samples_per_s = Some(row.samples() as f64 / tried.sum(|trial| trial.wall_s));
        row.spread = spread(&paces);
        row.memory.peak_memory_bytes = tried.memory().map(|bytes| bytes as u64);
        row.memory.peak_gpu_memory_bytes = tried.gpu_memory().map(|bytes| bytes as u64);
        // The longest trial has the least start-up in its shares.
        let longest = tried.trials.iter().max_by(|a, b| a.wall_s.total_cmp(&b.wall_s));
        row.add(&json!({
            "steps": longest.map(|trial| &trial.steps),
            "limiting_step": longest.and_then(|trial| trial.limiting_step.as_ref()),
            "predicted_s": self.search.job_s(tried),
            "p99_s": tried.peak(|trial| trial.p99_s),
            "over": over,
            "rank": over.map(|_| "over"),
        }))
    }

    fn is_on_gpu(&self) -> bool {
        self.findings.shape.model.as_ref().is_some_and(|model| model.gpus > 0)
    }

    fn add_workload(&self, record: &mut Record) -> Result<()> {
        let survey = &self.findings.survey;
        let input = self.job.input().map(|path| path.display().to_string());
        let models = Vec::from_iter(self.job.models.iter().map(|spec| spec.name.as_str()));
        let first_trial = self.search.log[0].trials.iter().take(1);
        let steps =
            Vec::from_iter(first_trial.flat_map(|trial| &trial.steps).map(|load| &*load.step.name));
        let is_random = self.job.models.first().map(|spec| spec.random_weights);
        let input_rows = survey.census.input_rows as u64;
        let audio_s = (!survey.are_prompts).then(|| (survey.total_length() * 10.0).round() / 10.0);
        let audio =
            audio_s.map(|total| format!(", {} of audio to decode", Quantity::Seconds.show(total)));
        record.description.heading.push(format!(
            "{}{} on {}: {}{}",
            if steps.is_empty() { "Decoding".into() } else { steps.join(" then ") },
            if is_random == Some(true) { " with RANDOM weights, for timing only," } else { "" },
            input.as_deref().unwrap_or_default(),
            counted(input_rows, "row"),
            audio.unwrap_or_default()
        ));
        record.gpus.extend(self.is_on_gpu().then(|| ("client".into(), gpus())));
        record.add_workload(&json!({
            "input": input,
            "models": models,
            "weights": is_random.map(|is_random| if is_random { "random" } else { "real" }),
            "input_rows": input_rows,
            "decoded_rows": survey.census.kept_rows as u64,
            "audio_s": audio_s,
            "sampled_rows": survey.census.lengths.len(),
        }))
    }

    fn notes(&self, record: &Record, winner: Option<&Tried>) -> Vec<String> {
        let census = &self.findings.survey.census;
        let wants_time = |row: &&Row| row.message.iter().any(|why| why.contains("--budget"));
        let more = match record.results.iter().filter(wants_time).count() {
            0 => String::new(),
            more => format!(" A longer --budget would try at least {more} more."),
        };
        let mut notes = vec![format!(
            "Tried {} of {} in {}, on a sample of {}.{more}",
            record.views().len(),
            counted(record.results.len() as u64, "placement"),
            Quantity::Seconds.show(self.wall_s),
            counted(census.lengths.len() as u64, "row")
        )];
        if census.share_seen < 1.0 {
            notes.push(format!(
                "The sample is from the input's first {:.0}%; a longer --budget reads further.",
                100.0 * census.share_seen
            ));
        }
        if let (Some(_), Err(cause)) = (self.options.step_s, &self.findings.decoding) {
            notes.push(format!("Nothing can be said of --step-time: {cause}."));
        }
        let Some(winner) = winner else { return notes };
        if !winner.trials.iter().any(|trial| trial.has_full_batches) {
            let note = "The budget was too short to fill the batches, so the job may be faster than \
                predicted, and take more memory.";
            notes.push(note.into());
        }
        let Limits { max_memory_bytes, max_gpu_memory_bytes, .. } = self.options.limits;
        for (flag, limit, peak) in [
            ("--max-memory", max_memory_bytes, winner.memory()),
            (
                "--max-gpu-memory",
                max_gpu_memory_bytes.filter(|_| self.is_on_gpu()),
                winner.gpu_memory(),
            ),
        ] {
            if limit.is_some() && peak.is_none() {
                notes
                    .push(format!("{flag} was not checked, since that memory can't be read here."));
            }
        }
        notes
    }
}

fn recommendation(record: &Record, verdict: &Verdict) -> String {
    let first = &record.results[0];
    let winner = &record.results[verdict.advised];
    let flags = &winner.name;
    let predicted_s = |row: &Row| row.extra["predicted_s"].as_f64();
    let choice = match (first.extra["over"].as_str(), predicted_s(first).zip(predicted_s(winner))) {
        _ if verdict.advised == 0 => format!("Nothing was clearly faster than {flags}."),
        (Some(flag), _) => format!("Within {flag}, choose {flags}."),
        (None, Some((was, is))) => {
            format!("Choose {flags}: {:.2}× as fast as the job was.", was / is)
        }
        (None, None) => format!("Of those that run, choose {flags}."),
    };
    let limit =
        winner.extra["limiting_step"].as_str().map(|step| format!(" It is limited by {step}."));
    record.tie(verdict).map(|tie| tie + " ").unwrap_or_default()
        + &choice
        + &limit.unwrap_or_default()
}

/// Why there is no winner.
pub(super) fn no_winner(record: &Record) -> String {
    let mut flags =
        Vec::from_iter(record.results.iter().filter_map(|row| row.extra["over"].as_str()));
    flags.sort_unstable();
    flags.dedup();
    match &flags[..] {
        [] => "every placement that was tried has failed".into(),
        _ => format!(
            "no placement that was tried is within {}; raise that, or the --budget",
            flags.join(" and ")
        ),
    }
}
