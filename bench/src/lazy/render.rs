//! A record as text.

use super::findings::{is_sweep, overheads, settings};
use crate::agreement::Agreement;
use crate::inference::text;
use crate::record::{Outcome, Record, Status};
use crate::units::{bytes, count, counted, number, printable, seconds};

const SHOWN_FAILURES: usize = 10;

/// The table and what follows from it.
pub fn render(record: &Record) -> String {
    let sections = [
        heading(record),
        rates_table(record),
        disk_line(record),
        overhead_lines(record),
        time_table(record),
        placement_lines(record),
        plans(record),
        problems(record),
        conclusion(record),
    ];
    let sections: Vec<&str> =
        sections.iter().map(|section| section.trim_end()).filter(|text| !text.is_empty()).collect();
    sections.join("\n\n")
}

/// The rows that failed and the placements that did not run, each with its cause. Empty if none.
pub fn problems(record: &Record) -> String {
    let (mut lines, mut listed) = (Vec::new(), None);
    for Outcome { mode, facts, .. } in
        record.results.iter().filter(|outcome| outcome.facts.errors > 0)
    {
        // Placements fail on the same rows, unless workers see other files than the client.
        if listed.replace(facts.errors) == Some(facts.errors) {
            continue;
        }
        let is_common = record
            .results
            .iter()
            .all(|other| other.facts.rows == 0 || other.facts.errors == facts.errors);
        let scope = if is_common { String::new() } else { format!(" in {mode}") };
        lines.push(format!(
            "{} of {} failed{scope}, and count in no rate:",
            count(facts.errors),
            counted(facts.rows, "row")
        ));
        lines.extend(
            facts
                .failures
                .iter()
                .take(SHOWN_FAILURES)
                .map(|failure| format!("  {}", printable(failure))),
        );
        if let Some(more @ 1..) = facts.errors.checked_sub(SHOWN_FAILURES as u64) {
            lines.push(format!(
                "  and {} more; --json names {}",
                count(more),
                count(facts.failures.len() as u64)
            ));
        }
    }
    for outcome in &record.results {
        if let Some(message) = &outcome.message {
            let hint = if message.contains("eager cache would") {
                "; use lazy, fewer --n-samples or a larger --max-cache"
            } else {
                ""
            };
            lines.push(format!(
                "{}: {}: {}{hint}",
                name(record, outcome),
                status(outcome),
                printable(message)
            ));
        }
    }
    lines.join("\n")
}

/// A row in a few words, for progress lines.
pub(super) fn brief(outcome: &Outcome) -> String {
    outcome
        .rates
        .samples_per_s
        .map_or(status(outcome).into(), |rate| format!("{} samples/s", number(rate)))
}

fn status(outcome: &Outcome) -> &'static str {
    match outcome.status {
        Status::Ok => "ok",
        Status::Oom => "oom",
        Status::Error => "error",
        Status::Skipped => "skipped",
    }
}

fn name(record: &Record, outcome: &Outcome) -> String {
    format!("{}{}", outcome.mode, settings(record, outcome))
}

fn heading(record: &Record) -> String {
    let (workload, machine) = (&record.workload, &record.head.machine);
    let input = match &workload.input {
        Some(input) => format!("{} of {}", counted(workload.rows, "row"), printable(input)),
        None => format!("{} of 0.5 s", counted(workload.rows, "generated clip")),
    };
    let mut run = vec![format!("{} in each trial", counted(workload.epochs, "epoch"))];
    if let Some(first) = record.results.first().filter(|_| !is_sweep(record)) {
        run.extend([
            format!("batches of {}", first.batch_size),
            counted(first.threads as u64, "thread"),
        ]);
    }
    run.extend(workload.shuffle.then(|| format!("shuffled with seed {}", workload.seed)));
    run.push(if workload.cold { "cold page cache" } else { "warm page cache" }.into());
    let cores = counted(machine.cores as u64, "core");
    format!(
        "{input}: {}\n{}\n{}, {cores}, {}",
        workload.features,
        run.join(", "),
        machine.cpu,
        machine.simd
    )
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows = rows.map(Vec::from).peekable();
    if rows.peek().is_none() { String::new() } else { text::table(&header, 1, rows) }
}

fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or("-".into(), show)
}

fn rates_table(record: &Record) -> String {
    let header = [
        "mode",
        "samples/s",
        "spread",
        "audio s/s",
        "first batch",
        "fill",
        "with fill",
        "CPU/sample",
        "peak memory",
    ];
    let row = |outcome @ Outcome { rates, .. }: &Outcome| {
        [
            name(record, outcome),
            rates.samples_per_s.map_or(status(outcome).into(), number),
            or_dash(rates.spread, |spread| format!("±{:.1}%", 100.0 * spread)),
            or_dash(rates.audio_s_per_s, number),
            or_dash(rates.samples_per_s.and(outcome.facts.first_batch_s), seconds),
            or_dash(rates.fill_s, seconds),
            or_dash(rates.samples_per_s_with_fill, number),
            or_dash(rates.cpu_s_per_sample, seconds),
            or_dash(rates.peak_memory_bytes, bytes),
        ]
    };
    table(header, record.results.iter().map(row))
}

fn disk_line(record: &Record) -> String {
    let size = record.results.iter().find_map(|outcome| outcome.facts.disk_bytes);
    size.map_or(String::new(), |size| {
        format!("eager_disk's features take {} on disk.", bytes(size))
    })
}

fn overhead_lines(record: &Record) -> String {
    let percent = |fraction: f64| {
        format!("{}{}%", if fraction >= 0.0 { "+" } else { "" }, number(100.0 * fraction))
    };
    let rows = overheads(record).into_iter().map(|overhead| {
        let place = format!("{}{}", overhead.place, settings(record, overhead.lazy));
        [place, percent(overhead.against_replay), percent(overhead.with_fill)]
    });
    table(["lazy's overhead", "against eager's replay", "against eager with its fill"], rows)
}

fn time_table(record: &Record) -> String {
    let header = [
        "CPU µs/sample",
        "read",
        "decode",
        "resample",
        "features",
        "batch",
        "consume",
        "transfer, other",
    ];
    let mut notes = String::new();
    let rows = record.results.iter().filter(|outcome| outcome.status == Status::Ok).filter_map(
        |outcome| {
            let (facts, name) = (&outcome.facts, name(record, outcome));
            let (time, samples) = (
                facts.stage_cpu_s?,
                facts.samples() * (record.workload.epochs * facts.trials.len() as u64) as f64,
            );
            if record.workload.cold && outcome.rates.fill_s.is_none() {
                notes += &format!(
                    "\n{name}: reading a file took {} by the clock",
                    seconds(time.read_wall / samples)
                );
            }
            let [read, decode, resample, features, batch, consume, transfer] = [
                time.read,
                time.decode,
                time.resample,
                time.features,
                time.batch,
                time.consume,
                time.transfer,
            ]
            .map(|total| or_dash(Some(total * 1e6 / samples).filter(|&each| each >= 0.05), number));
            Some([name, read, decode, resample, features, batch, consume, transfer])
        },
    );
    table(header, rows) + &notes
}

/// One line for each placement: its nodes, grouped by the processes that reported running them.
fn placement_lines(record: &Record) -> String {
    let mut lines = vec!["Where each stage ran (host/pid):".to_string()];
    for outcome in record.results.iter().filter(|outcome| !outcome.facts.stages.is_empty()) {
        let (stages, client) = (&outcome.facts.stages, outcome.facts.processes.first());
        let mut places = Vec::new();
        for is_client in [false, true] {
            let here = stages.iter().filter(|stage| {
                client.is_some_and(|client| client.name == stage.process) == is_client
            });
            let nodes = distinct(here.clone().map(|stage| stage.node.trim_end_matches("Exec")));
            let processes = distinct(here.map(|stage| stage.process.as_str()));
            let role = if is_client {
                "the client".into()
            } else {
                counted(processes.len() as u64, "worker")
            };
            if !nodes.is_empty() {
                places.push(format!(
                    "{} on {role} ({})",
                    nodes.join(", "),
                    printable(&processes.join(", "))
                ));
            }
        }
        lines.push(format!("  {}: {}", name(record, outcome), places.join("; ")));
    }
    if lines.len() > 1 { lines.join("\n") } else { String::new() }
}

fn distinct<'a>(items: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    items.filter(|item| seen.insert(*item)).collect()
}

fn plans(record: &Record) -> String {
    let plan = |outcome: &Outcome| {
        Some(format!(
            "{}, first epoch:\n{}",
            name(record, outcome),
            outcome.facts.plan.as_ref()?.trim_end()
        ))
    };
    record.results.iter().filter_map(plan).collect::<Vec<_>>().join("\n\n")
}

fn conclusion(record: &Record) -> String {
    let agreement =
        record.agreement.filter(|_| record.succeeded()).map(|agreement| match agreement {
            Agreement::BitForBit => "All modes that ran delivered the same values, bit for bit.",
            Agreement::WithinRounding => {
                "All modes that ran delivered the same values, within rounding."
            }
        });
    agreement.into_iter().chain(record.recommendation.as_deref()).collect::<Vec<_>>().join("\n")
}
