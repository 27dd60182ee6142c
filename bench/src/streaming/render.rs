//! A record as text.

use std::collections::BTreeMap;

use super::options::Mode;
use super::record::{Outcome, Record};
use crate::inference::record::ModelRecord;
use crate::inference::text;
use crate::record::Status;
use crate::units::{bytes, count, counted, number, seconds};

const HEADINGS: [&str; 15] = [
    "batch",
    "status",
    "errors",
    "time",
    "audio s",
    "audio s/s",
    "first: min",
    "mean",
    "max",
    "p99 gap",
    "ran dry",
    "stall",
    "GPU",
    "driver",
    "same",
];

fn caption(mode: Mode) -> &'static str {
    match mode {
        Mode::Uncached => "With no voice cache",
        Mode::Cached => "With the voice cache, as in a job",
    }
}

pub(super) fn name(mode: Mode, batch_size: usize) -> String {
    format!("batch {batch_size}{}", if mode == Mode::Cached { ", cached" } else { "" })
}

pub(super) fn recommendation(
    results: &[Outcome],
    largest: &BTreeMap<Mode, Option<usize>>,
) -> Option<String> {
    largest.first_key_value()?;
    if results.iter().all(|it| it.rates.gap_s.is_none()) {
        return Some("Each row's audio came as one chunk, so the model does not stream.".into());
    }
    let finding = |(&mode, size): (&Mode, &Option<usize>)| match size {
        Some(size) => {
            // A model that serves its rows in turn never runs dry either, and only this shows it.
            let row = results.iter().find(|it| (it.mode, it.batch_size) == (mode, *size));
            let wait = row
                .and_then(|it| it.rates.first_audio_s)
                .map(|it| format!(" Its last listener waits {} for a sound.", seconds(it.max)));
            format!(
                "{}, the largest batch that never runs dry is {size}.{}",
                caption(mode),
                wait.unwrap_or_default()
            )
        }
        None => format!("{}, a stream runs dry or fails in every batch.", caption(mode)),
    };
    Some(largest.iter().map(finding).collect::<Vec<_>>().join("\n"))
}

fn cells(Outcome { batch_size, verdict, rates, facts, .. }: &Outcome) -> Vec<String> {
    let (flow, first) = (&rates.throughput, rates.first_audio_s);
    let cells = [
        Some(batch_size.to_string()),
        text::rate(verdict.status, None, None).or(Some("ok".into())),
        flow.wall_s.map(|_| count(flow.errors)),
        flow.wall_s.map(seconds),
        flow.audio_s.map(number),
        text::rate(Status::Ok, flow.audio_s_per_s, flow.spread),
        first.map(|it| seconds(it.min)),
        first.map(|it| seconds(it.mean)),
        first.map(|it| seconds(it.max)),
        rates.gap_s.map(|it| seconds(it.p99)),
        rates.dry_streams.map(|dry| format!("{dry}/{}", flow.rows)),
        rates.longest_stall_s.filter(|&it| it > 0.0).map(seconds),
        facts.memory.peak_gpu_memory_bytes.map(bytes),
        facts.memory.gpu_driver_memory_bytes.map(bytes),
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
            rows.map(|it| (name(it.mode, it.batch_size), &it.verdict, &it.facts.failures[..])),
        )
    }

    fn render(&self) -> String {
        let Record { head, gpus, workload, results, recommendation, .. } = self;
        let workers = match workload.workers {
            0 => String::new(),
            count => format!(", with a batch on each of {}", counted(count as u64, "worker")),
        };
        let title = format!(
            "{}\n{}, {} after a warm-up, {}{workers}",
            text::title(&workload.model, &head.machine, gpus.values().flatten()),
            counted(workload.text.chars().count() as u64, "character"),
            counted(workload.trials as u64, "trial"),
            text::place(results[0].device, results.iter().find_map(|it| it.facts.dtype)),
        );
        let tables = results.chunk_by(|a, b| a.mode == b.mode).map(|rows| {
            format!(
                "{}:\n{}",
                caption(rows[0].mode),
                text::table(&HEADINGS, 2, rows.iter().map(cells))
            )
        });
        let ending = [self.problems(), recommendation.clone().unwrap_or_default()];
        text::paragraphs([title].into_iter().chain(tables).chain(ending))
    }
}
