//! A record as text.

use super::options::FeaturesOn;
use super::record::{Outcome, Record};
use crate::inference::record::ModelRecord;
use crate::inference::text;
use crate::record::Status;
use crate::units::{bytes, number, printable, seconds};

const HEADINGS: [&str; 16] = [
    "mode",
    "device",
    "features",
    "batch",
    "replicas",
    "streams",
    "rows",
    "samples/s",
    "audio s/s",
    "p50",
    "p99",
    "host",
    "GPU",
    "waiting",
    "limit",
    "same",
];
const FIRST_FIGURE: usize = 3;

pub(super) fn describe(outcome: &Outcome) -> String {
    let counts = [
        ("batch", outcome.batch_size),
        ("replicas", outcome.replicas),
        ("streams", outcome.streams),
    ];
    let counts =
        counts.into_iter().filter_map(|(name, count)| Some(format!(", {name} {}", count?)));
    let features =
        if outcome.features_on == FeaturesOn::Gpu { ", features on the GPU" } else { "" };
    format!("{} on {}{features}{}", outcome.mode, outcome.device, counts.collect::<String>())
}

/// Eager placements pay for their fill, since a job passes over its rows once.
pub(super) fn recommendation(results: &[Outcome]) -> Option<String> {
    let rate = |it: &Outcome| {
        it.rates.samples_per_s_with_fill.or(it.rates.samples_per_s).filter(|_| it.verdict.is_ok())
    };
    let (alone, jobs): (Vec<_>, Vec<_>) = results.iter().partition(|it| it.mode == "model_only");
    let fastest = jobs.iter().filter_map(|it| rate(it)).reduce(f64::max)?;
    // Of those that tie, the earliest is the simplest.
    let best = jobs
        .into_iter()
        .find(|it| rate(it).is_some_and(|rate| rate >= fastest * (1.0 - text::NOISE)))?;
    let (best_rate, settings) = (rate(best)?, |it: &Outcome| {
        (it.device, it.features_on, it.batch_size, it.replicas, it.streams)
    });
    let ceiling = alone.into_iter().find(|it| settings(it) == settings(best)).and_then(rate);
    let share = ceiling
        .map(|ceiling| format!(", {:.0}% of the model's own rate", 100.0 * best_rate / ceiling));
    Some(format!(
        "The best for one pass is {}: {} samples/s{}, limited by {}.",
        describe(best),
        number(best_rate),
        share.unwrap_or_default(),
        best.facts.limited_by.as_deref()?
    ))
}

fn cells(outcome: &Outcome) -> Vec<String> {
    let (Outcome { rates, facts, .. }, count) =
        (outcome, |count: Option<usize>| count.map(|it| it.to_string()));
    let cells = [
        Some(outcome.mode.clone()),
        Some(
            outcome.device.to_string()
                + &outcome.dtype.map_or(String::new(), |it| format!(" {it}")),
        ),
        Some(format!("{:?}", outcome.features_on).to_lowercase()),
        count(outcome.batch_size),
        count(outcome.replicas),
        count(outcome.streams),
        count(Some(facts.rows as usize).filter(|&rows| rows > 0)),
        text::rate(outcome.verdict.status, rates.samples_per_s, rates.spread),
        rates.audio_s_per_s.filter(|&rate| rate > 0.0).map(number),
        facts.latency_s.map(|it| seconds(it.p50)),
        facts.latency_s.map(|it| seconds(it.p99)),
        facts.memory.peak_memory_bytes.map(bytes),
        facts.memory.peak_gpu_memory_bytes.map(bytes),
        facts.model_waiting.map(|share| format!("{:.0}%", 100.0 * share)),
        facts.limited_by.as_deref().map(printable),
        facts.agreement.as_ref().map(ToString::to_string),
    ];
    cells.map(Option::unwrap_or_default).into()
}

impl ModelRecord for Record {
    fn succeeded(&self) -> bool {
        Status::all_went_well(self.results.iter().map(|it| it.verdict.status))
    }

    fn problems(&self) -> String {
        let rows = self.results.iter();
        text::problems(rows.map(|it| (describe(it), &it.verdict, &it.facts.failures[..])))
    }

    fn render(&self) -> String {
        let Record { head, gpus, workload, results, recommendation } = self;
        let fill = |it: &Outcome| {
            let (fill, rate) = (it.facts.fill_s?, it.rates.samples_per_s_with_fill?);
            Some(format!(
                "{} filled in {}, which makes it {} samples/s for one pass.",
                it.mode,
                seconds(fill),
                number(rate)
            ))
        };
        text::paragraphs([
            text::title(workload, &head.machine, gpus.values().flatten()),
            text::table(&HEADINGS, FIRST_FIGURE, results.iter().map(cells)),
            results.iter().filter_map(fill).collect::<Vec<_>>().join("\n"),
            self.problems(),
            recommendation.as_deref().map(printable).unwrap_or_default(),
        ])
    }
}
