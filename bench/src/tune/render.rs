//! A record as text.

use super::forecast::Forecast;
use super::projection::Projection;
use super::record::{Outcome, Record};
use crate::inference::text;
use crate::record::Status;
use crate::units::{bytes, count, counted, number, printable, seconds};

const HEADINGS: [&str; 8] =
    ["", "placement", "rows", "samples/s", "whole job", "p99", "host", "GPU"];

fn duration(value: f64) -> String {
    match value {
        ..120.0 => seconds(value),
        ..7200.0 => format!("{} min", number(value / 60.0)),
        _ => format!("{} h", number(value / 3600.0)),
    }
}

fn money(value: f64) -> String {
    if value < 0.1 { format!("{value:.4}") } else { format!("{value:.2}") }
}

fn cores(value: f64) -> String {
    if value < 0.1 { "under 0.1".into() } else { number(value) }
}

pub(super) fn recommendation(winner: &Outcome, results: &[Outcome]) -> String {
    let (first, flags) = (&results[0], winner.placement.describe());
    match (first.over, first.predicted_s.zip(winner.predicted_s)) {
        _ if std::ptr::eq(first, winner) => format!("Nothing was clearly faster than {flags}."),
        (Some(flag), _) => format!("The fastest within {flag} is {flags}."),
        (None, Some((was, is))) => {
            format!("The fastest is {flags}: {:.2}× as fast as the job was.", was / is)
        }
        (None, None) => format!("The fastest that runs is {flags}."),
    }
}

pub(super) fn no_winner(record: &Record) -> String {
    let mut flags: Vec<&str> = record.results.iter().filter_map(|it| it.over).collect();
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

fn title(record: &Record) -> String {
    let (workload, machine) = (&record.workload, &record.head.machine);
    let weights = match workload.weights {
        Some("random") => " with RANDOM weights, for timing only,",
        _ => "",
    };
    let work =
        if workload.models.is_empty() { "Decoding".into() } else { workload.models.join(" then ") };
    let audio = workload.audio_s.map(|it| format!(", {} of audio to decode", duration(it)));
    let cards: String = record.gpus.values().flatten().map(|it| format!(", {}", it.name)).collect();
    let lines = [
        format!(
            "{work}{weights} on {}: {}{}",
            workload.input.as_deref().unwrap_or_default(),
            counted(workload.input_rows, "row"),
            audio.unwrap_or_default()
        ),
        format!("{}, {}{cards}", machine.cpu, counted(machine.cores as u64, "core")),
    ];
    lines.map(|line| printable(&line)).join("\n")
}

fn placements(record: &Record) -> String {
    let was_run = |(_, it): &(usize, &Outcome)| it.verdict.status != Status::Skipped;
    let run: Vec<_> = record.results.iter().enumerate().filter(was_run).collect();
    let cells = |&(place, it): &(usize, &Outcome)| -> Vec<String> {
        let mark = it.over.map(|_| "over").or((record.winner == Some(place)).then_some("best"));
        let cells = [
            mark.map(String::from),
            Some(it.placement.describe()),
            (it.rows > 0).then(|| count(it.rows)),
            text::rate(it.verdict.status, it.samples_per_s, it.spread),
            it.predicted_s.map(duration),
            it.p99_s.map(seconds),
            it.peak_memory_bytes.map(bytes),
            it.peak_gpu_memory_bytes.map(bytes),
        ];
        cells.map(Option::unwrap_or_default).into()
    };
    let problems = run.iter().map(|(_, it)| (it.placement.describe(), &it.verdict, &[][..]));
    let wants_time = |it: &&Outcome| it.verdict.message.iter().any(|it| it.contains("--budget"));
    let more = match record.results.iter().filter(wants_time).count() {
        0 => String::new(),
        more => format!(" A longer --budget would try at least {more} more."),
    };
    let tally = format!(
        "Tried {} of {} in {}, on a sample of {}.{more}",
        run.len(),
        counted(record.results.len() as u64, "placement"),
        duration(record.wall_s),
        counted(record.workload.sampled_rows as u64, "row")
    );
    let table = text::table(&HEADINGS, 2, run.iter().map(cells));
    text::paragraphs([table, text::problems(problems), tally])
}

fn findings(forecast: &Forecast) -> String {
    let Forecast { prediction, stages, feeding, training, .. } = forecast;
    let mut lines = vec![format!(
        "Predicted: {} for the whole job, of which {} is set-up, and {} of output.{}",
        duration(prediction.wall_s),
        duration(prediction.setup_s),
        bytes(prediction.output_bytes),
        prediction.cost.map(|it| format!(" It costs {}.", money(it))).unwrap_or_default()
    )];
    let parts = stages.decoding.as_ref().map(|it| {
        let [read, decode, features] =
            [it.read_s_per_row, it.decode_s_per_row, it.features_s_per_row].map(seconds);
        format!(" (reading {read}, decoding {decode}, features {features})")
    });
    lines.push(format!(
        "A mean row takes {} of a core{}{}.",
        seconds(stages.engine_cpu_s_per_row),
        parts.unwrap_or_default(),
        stages
            .model_s_per_row
            .map(|it| format!(", and {} of the model", seconds(it)))
            .unwrap_or_default()
    ));
    lines.extend(feeding.as_ref().map(|it| match it.decode_cores_per_gpu {
        Some(each) => format!("Keeping one GPU busy takes {} decode cores.", cores(each)),
        None => format!("Keeping the model busy takes {} decode cores.", cores(it.decode_cores)),
    }));
    lines.extend(training.as_ref().zip(stages.decoding.as_ref()).map(|(it, decoding)| {
        let verdict = match it.starves {
            true => format!("will starve the loop, for {:.0}% of its time", 100.0 * it.waiting),
            false => "will not starve the loop".into(),
        };
        format!(
            "Lazy decode {verdict}: it gives {} rows/s on {}, and {} every {} is {} rows/s, which takes {} cores.",
            number(decoding.rows_per_s),
            counted(decoding.threads as u64, "thread"),
            counted(it.step_rows as u64, "row"),
            seconds(it.step_s),
            number(it.needed_rows_per_s),
            cores(it.decode_cores)
        )
    }));
    lines.join("\n")
}

fn projection(projection: &Projection) -> String {
    let has_costs = projection.rows.iter().any(|it| it.cost.is_some());
    let headings = ["workers", "rows/s", "whole job", "limit", if has_costs { "cost" } else { "" }];
    let rows = projection.rows.iter().map(|it| {
        let (rate, cost) = (number(it.rows_per_s), it.cost.map(money).unwrap_or_default());
        vec![count(it.workers.into()), rate, duration(it.wall_s), it.limited_by.into(), cost]
    });
    let first = match projection.saturates_first {
        "shards" => "the job runs out of shards (see --shard-rows)",
        "client" => "the client's reading of the input saturates",
        "requests" => "the storage's requests saturate",
        _ => "the storage saturates",
    };
    let capacities = &projection.capacities;
    let unstated = [
        ("--network-limit", capacities.network_bytes_per_s),
        ("--storage-limit", capacities.storage_bytes_per_s.or(capacities.storage_requests_per_s)),
    ];
    let unstated: Vec<_> = unstated.iter().filter(|it| it.1.is_none()).map(|it| it.0).collect();
    let caveat = match &unstated[..] {
        [] => String::new(),
        _ => format!(" No {} was given, so none is counted.", unstated.join(" or ")),
    };
    format!(
        "Projections, not measurements. Each worker is a machine like the one measured.\n{}\nFirst {first}, at about {}.{caveat}",
        text::table(&headings, 0, rows),
        counted(projection.saturates_at_workers.round() as u64, "worker")
    )
}

impl Record {
    /// The placements that were run, the winner, and what follows for the whole job.
    pub fn render(&self) -> String {
        let forecast = self.forecast.as_ref();
        let decision = self.recommendation.iter().cloned().chain(forecast.map(findings));
        text::paragraphs([
            title(self),
            placements(self),
            decision.collect::<Vec<_>>().join("\n"),
            forecast.map(|it| projection(&it.projection)).unwrap_or_default(),
            self.notes.iter().map(|note| printable(note)).collect::<Vec<_>>().join("\n"),
        ])
    }
}
