//! What tuning found. `docs/tuning.md` describes the JSON.

use std::collections::BTreeMap;

use pipeline_operators::inference::{Gpu, gpus};
use pipeline_operators::{Device, Job};
use serde::Serialize;

use super::forecast::Forecast;
use super::placement::Placement;
use super::search::{Search, Tried};
use super::trial::{Findings, Trial};
use super::{Limits, Options};
use crate::inference::record::Verdict;
use crate::record::{Head, Status};
use crate::statistics::spread;

/// It serialises as the `--json` output.
#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub(super) head: Head,
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
    pub(super) workload: Workload,
    budget_s: f64,
    /// What tuning took.
    pub(super) wall_s: f64,
    limits: Limits,
    /// Every placement that could have been chosen: first those that were run, in their order.
    pub(super) results: Vec<Outcome>,
    /// Its place in `results`. Null, with no forecast, if nothing was within the limits.
    pub(super) winner: Option<usize>,
    #[serde(flatten)]
    pub(super) forecast: Option<Forecast>,
    pub(super) recommendation: Option<String>,
    /// What the figures should be read with.
    pub(super) notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Workload {
    pub(super) input: Option<String>,
    pub(super) models: Vec<String>,
    /// `real` or `random`, or null without a model.
    pub(super) weights: Option<&'static str>,
    pub(super) input_rows: u64,
    /// Without those that `--where` drops before decoding.
    pub(super) decoded_rows: u64,
    /// Null for prompts.
    pub(super) audio_s: Option<f64>,
    pub(super) sampled_rows: usize,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Outcome {
    mode: &'static str,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    device: Option<Device>,
    #[serde(flatten)]
    pub(super) placement: Placement,
    flags: Vec<String>,
    /// Over all its trials.
    pub(super) rows: u64,
    errors: u64,
    pub(super) samples_per_s: Option<f64>,
    pub(super) spread: Option<f64>,
    /// The whole job's time.
    pub(super) predicted_s: Option<f64>,
    pub(super) peak_memory_bytes: Option<u64>,
    pub(super) peak_gpu_memory_bytes: Option<u64>,
    pub(super) p99_s: Option<f64>,
    /// The flag of a limit that it breaks.
    pub(super) over: Option<&'static str>,
    pub(super) trials: Vec<Trial>,
}

impl Outcome {
    fn unmeasured(findings: &Findings, placement: Placement, verdict: Verdict) -> Self {
        let has_workers = placement.workers.unwrap_or(findings.shape.workers) > 0;
        let mode = if has_workers { "lazy_cluster" } else { "lazy_local" };
        let (device, flags) = (findings.device, placement.flags());
        Self { mode, verdict, device, placement, flags, ..Self::default() }
    }

    fn of(findings: &Findings, search: &Search, tried: &Tried) -> Self {
        let verdict = Verdict { message: tried.verdict.message.clone(), ..tried.verdict };
        let blank = Self::unmeasured(findings, search.space.placement(&tried.point), verdict);
        if !tried.verdict.is_ok() {
            return blank;
        }
        let (rows, errors) = (tried.sum(|it| it.rows as f64), tried.sum(|it| it.errors as f64));
        let paces: Vec<f64> = tried.trials.iter().map(|it| it.wall_s / it.job_share).collect();
        let (flag, excess) = search.excess(tried);
        Self {
            rows: rows as u64,
            errors: errors as u64,
            samples_per_s: Some((rows - errors) / tried.sum(|it| it.wall_s)),
            spread: spread(&paces),
            predicted_s: Some(search.job_s(tried)),
            peak_memory_bytes: tried.memory().map(|it| it as u64),
            peak_gpu_memory_bytes: tried.gpu_memory().map(|it| it as u64),
            p99_s: tried.peak(|it| it.p99_s),
            over: (excess > 1.0).then_some(flag),
            trials: tried.trials.clone(),
            ..blank
        }
    }
}

fn notes(findings: &Findings, winner: Option<&Outcome>, options: &Options) -> Vec<String> {
    let (seen, mut notes) = (findings.survey.census.share_seen, Vec::new());
    if seen < 1.0 {
        notes.push(format!(
            "The sample is from the input's first {:.0}%; a longer --budget reads further.",
            100.0 * seen
        ));
    }
    if let (Some(_), Err(cause)) = (options.step_s, &findings.decoding) {
        notes.push(format!("Nothing can be said of --step-time: {cause}."));
    }
    let Some(winner) = winner else { return notes };
    if !winner.trials.iter().any(|it| it.has_full_batches) {
        notes.push(
            "The budget was too short to fill the batches, so the job may be faster than predicted, and take more memory."
                .into(),
        );
    }
    let is_on_gpu = findings.shape.model.as_ref().is_some_and(|it| it.gpus > 0);
    let Limits { max_memory_bytes, max_gpu_memory_bytes, .. } = options.limits;
    for (flag, limit, peak) in [
        ("--max-memory", max_memory_bytes, winner.peak_memory_bytes),
        (
            "--max-gpu-memory",
            max_gpu_memory_bytes.filter(|_| is_on_gpu),
            winner.peak_gpu_memory_bytes,
        ),
    ] {
        if limit.is_some() && peak.is_none() {
            notes.push(format!("{flag} was not checked, since that memory can't be read here."));
        }
    }
    if let Some(failure) = winner.trials.iter().flat_map(|it| &it.failures).next() {
        notes.push(format!("{} of {} rows failed, such as: {failure}", winner.errors, winner.rows));
    }
    notes
}

impl Record {
    /// `winner` is a place in the search's log. `unfit` are placements that ran out of memory before it.
    pub(super) fn new(
        head: Head,
        job: &Job,
        options: &Options,
        (findings, unfit): (Findings, Vec<(Placement, Verdict)>),
        (search, winner): (Search, Option<usize>),
        wall_s: f64,
    ) -> Self {
        let blank = |placement, verdict| Outcome::unmeasured(&findings, placement, verdict);
        let mut results: Vec<_> = unfit.into_iter().map(|it| blank(it.0, it.1)).collect();
        let place = winner.map(|index| results.len() + index);
        results.extend(search.log.iter().map(|tried| Outcome::of(&findings, &search, tried)));
        for point in search.space.points() {
            if search.log.iter().all(|tried| tried.point != point) {
                let verdict = Verdict::new(Status::Skipped, "the search did not lead to it");
                results.push(blank(search.space.placement(&point), verdict));
            }
        }
        let (survey, best) = (&findings.survey, place.map(|it| &results[it]));
        let forecast = winner.map(|index| {
            let decoding = findings.decoding.clone().ok();
            Forecast::new(&search, &search.log[index], survey, decoding, options)
        });
        let weights =
            job.models.first().map(|it| if it.random_weights { "random" } else { "real" });
        let is_on_gpu = search.shape.model.as_ref().is_some_and(|it| it.gpus > 0);
        Self {
            head,
            gpus: is_on_gpu.then(|| ("client".into(), gpus())).into_iter().collect(),
            workload: Workload {
                input: job.input().map(|path| path.display().to_string()),
                models: job.models.iter().map(|spec| spec.name.clone()).collect(),
                weights,
                input_rows: survey.census.input_rows as u64,
                decoded_rows: survey.census.kept_rows as u64,
                audio_s: (!survey.are_prompts)
                    .then(|| (survey.total_length() * 10.0).round() / 10.0),
                sampled_rows: survey.census.lengths.len(),
            },
            budget_s: options.budget_s,
            wall_s,
            limits: options.limits,
            recommendation: best.map(|best| super::render::recommendation(best, &results)),
            notes: notes(&findings, best, options),
            winner: place,
            forecast,
            results,
        }
    }

    /// The winner.
    ///
    /// # Errors
    /// If nothing that was tried is within the limits.
    pub fn winner(&self) -> anyhow::Result<Placement> {
        let winner = self.winner.map(|place| self.results[place].placement);
        winner.ok_or_else(|| anyhow::anyhow!(super::render::no_winner(self)))
    }
}
