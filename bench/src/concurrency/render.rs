//! A record as text.

use super::record::{Outcome, Record, Traffic};
use crate::inference::record::ModelRecord;
use crate::inference::text;
use crate::record::Status;
use crate::units::{bytes, count, counted, number, seconds};

const HEADINGS: [&str; 15] = [
    "strategy",
    "requests",
    "errors",
    "wall",
    "audio s",
    "requests/s",
    "× real time",
    "mean",
    "p50",
    "p99",
    "host",
    "GPU",
    "driver",
    "speed-up",
    "same",
];
const TOO_FEW: &str = "* Too few requests for this percentile, which is then about the slowest one's latency. See --requests.";

fn percentile(outcome: &Outcome, name: &str, value: f64) -> String {
    seconds(value) + if outcome.rates.too_few_for.contains(&name) { "*" } else { "" }
}

pub(super) fn recommendation(
    results: &[Outcome],
    best: Option<usize>,
    traffic: &Traffic,
) -> Option<String> {
    let bound =
        traffic.max_p99_s.map_or(String::new(), |it| format!(" with a p99 within {}", seconds(it)));
    let Some(best) = best.map(|index| &results[index]) else {
        let all = results.iter().filter_map(|it| Some((it.strategy, it.score()?.1)));
        let (nearest, p99) = all.min_by(|a, b| a.1.total_cmp(&b.1))?;
        return Some(format!(
            "There is no row{bound}. The nearest is {nearest}, at {}.",
            seconds(p99)
        ));
    };
    let (rate, p99) = best.score()?;
    let gain = best
        .rates
        .speed_up
        .filter(|_| best.strategy.width() > 1)
        .map_or(String::new(), |it| format!(", {it:.2}× serial"));
    Some(format!(
        "The best{bound} is {}: {} requests/s{gain}, with a p99 of {}.",
        best.strategy,
        text::rate(Status::Ok, Some(rate), None)?,
        percentile(best, "p99", p99)
    ))
}

fn cells(outcome: &Outcome) -> Vec<String> {
    let Outcome { strategy, rates, facts, .. } = outcome;
    let flow = &rates.throughput;
    let cells = [
        Some(format!("{}. {strategy}", strategy.mode.letter())),
        flow.wall_s.map(|_| count(flow.rows)),
        flow.wall_s.map(|_| count(flow.errors)),
        flow.wall_s.map(seconds),
        flow.audio_s.filter(|&it| it > 0.0).map(number),
        text::rate(outcome.verdict.status, flow.samples_per_s, flow.spread),
        text::rate(Status::Ok, flow.audio_s_per_s.filter(|&it| it > 0.0), None),
        rates.latency_s.map(|it| seconds(it.mean)),
        rates.latency_s.map(|it| percentile(outcome, "p50", it.p50)),
        rates.latency_s.map(|it| percentile(outcome, "p99", it.p99)),
        facts.memory.peak_memory_bytes.map(bytes),
        facts.memory.peak_gpu_memory_bytes.map(bytes),
        facts.memory.gpu_driver_memory_bytes.map(bytes),
        rates.speed_up.map(|it| format!("{it:.2}×")),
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
        text::problems(
            rows.map(|it| (it.strategy.to_string(), &it.verdict, &it.facts.failures[..])),
        )
    }

    fn render(&self) -> String {
        let Record { head, gpus, workload, results, recommendation, .. } = self;
        let arrivals = workload
            .rate
            .map_or("in one burst".into(), |rate| format!("arriving at random, {rate} a second"));
        let title = format!(
            "{}\n{} {arrivals}, {}",
            text::title(&workload.model, &head.machine, gpus.values().flatten()),
            counted(workload.requests as u64, "request"),
            text::place(results[0].device, results.iter().find_map(|it| it.facts.dtype))
        );
        let is_marked = results
            .iter()
            .any(|it| it.rates.latency_s.is_some() && !it.rates.too_few_for.is_empty());
        text::paragraphs([
            title,
            text::table(&HEADINGS, 1, results.iter().map(cells)),
            if is_marked { TOO_FEW.into() } else { String::new() },
            self.problems(),
            recommendation.clone().unwrap_or_default(),
        ])
    }
}
