//! A record as text.

use std::collections::BTreeSet;

use comfy_table::{CellAlignment, Table};

use super::options::FeaturesOn;
use super::record::{Outcome, Record};
use crate::record::Status;
use crate::units::{bytes, counted, number, printable, seconds};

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
/// Rates closer than this are not told apart.
const NOISE: f64 = 0.03;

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
        it.rates
            .samples_per_s_with_fill
            .or(it.rates.samples_per_s)
            .filter(|_| it.status == Status::Ok)
    };
    let (alone, jobs): (Vec<_>, Vec<_>) = results.iter().partition(|it| it.mode == "model_only");
    let fastest = jobs.iter().filter_map(|it| rate(it)).reduce(f64::max)?;
    // Of those that tie, the earliest is the simplest.
    let best =
        jobs.into_iter().find(|it| rate(it).is_some_and(|rate| rate >= fastest * (1.0 - NOISE)))?;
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
    let spread = rates.spread.map_or(String::new(), |spread| format!(" ±{:.0}%", 100.0 * spread));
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
        match outcome.status {
            Status::Ok => rates.samples_per_s.map(|rate| number(rate) + &spread),
            status => Some(format!("{status:?}").to_lowercase()),
        },
        rates.audio_s_per_s.filter(|&rate| rate > 0.0).map(number),
        facts.latency_s.map(|it| seconds(it.p50)),
        facts.latency_s.map(|it| seconds(it.p99)),
        facts.peak_memory_bytes.map(bytes),
        facts.peak_gpu_memory_bytes.map(bytes),
        facts.model_waiting.map(|share| format!("{:.0}%", 100.0 * share)),
        facts.limited_by.as_deref().map(printable),
        facts.agreement.as_ref().map(|it| format!("{}/{}", it.equal, it.rows)),
    ];
    cells.map(Option::unwrap_or_default).into()
}

/// Why placements have no figures, and which rows failed.
pub fn problems(record: &Record) -> String {
    let message = |it: &Outcome| {
        Some(format!("{} ({:?}): {}", describe(it), it.status, it.message.as_ref()?))
    };
    let failures: BTreeSet<&String> =
        record.results.iter().flat_map(|it| &it.facts.failures).collect();
    let lines = record
        .results
        .iter()
        .filter_map(message)
        .chain(failures.into_iter().map(|it| format!("A row failed: {it}")));
    lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}

pub fn render(record: &Record) -> String {
    let Record { head, gpus, workload, results, recommendation } = record;
    let mut table = Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(HEADINGS)
        .add_rows(results.iter().map(cells));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < FIRST_FIGURE {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    let weights = if workload.weights == "random" {
        "RANDOM weights, for timing only"
    } else {
        "real weights"
    };
    let options: String =
        workload.options.iter().map(|(name, value)| format!(", {name} {value}")).collect();
    let cards: String = gpus.values().flatten().map(|gpu| format!(", {}", gpu.name)).collect();
    let title = [
        format!(
            "{} with {weights}{options}, on {}",
            workload.models.join(" then "),
            workload.input
        ),
        format!("{}, {}{cards}", head.machine.cpu, counted(head.machine.cores as u64, "core")),
    ];
    let fill = |it: &Outcome| {
        let (fill, rate) = (it.facts.fill_s?, it.rates.samples_per_s_with_fill?);
        Some(format!(
            "{} filled in {}, which makes it {} samples/s for one pass.",
            it.mode,
            seconds(fill),
            number(rate)
        ))
    };
    let parts = [
        title.map(|line| printable(&line)).join("\n"),
        table.trim_fmt(),
        results.iter().filter_map(fill).collect::<Vec<_>>().join("\n"),
        problems(record),
        recommendation.as_deref().map(printable).unwrap_or_default(),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
