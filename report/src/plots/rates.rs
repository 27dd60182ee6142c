//! Throughput, row by row.

use super::{grouped, is_floor, rated};
use crate::chart::{Axis, BLUE, Bar, Bars, Figure, GREY, ORANGE, Plot, SAND};
use crate::quantity::{Quantity, measured, plausible, quantile};
use crate::records::{Kind, Record, Row, Status};

const SPREAD: &str = "Whiskers run from the 10th to the 90th percentile of trials.";

/// From the quantile `tail` of its trials to the opposite one.
fn whisker(row: &Row, tail: f64) -> Option<(f64, f64)> {
    let at = |fraction| plausible(quantile(&row.trial_rates, fraction)?);
    at(tail).zip(at(1.0 - tail)).filter(|_| row.trial_rates.len() > 1)
}

/// An eager row has two, since its replay alone would flatter it.
fn bars_of(kind: Kind, row: &Row) -> Vec<Bar> {
    let bar =
        |name: &str, colour, rate| Bar::new(name, vec![(colour, rate)], Quantity::Rate.show(rate));
    let Some(rate) = row.rate.and_then(plausible) else {
        let label = if row.status == Status::Oom { "out of memory" } else { "failed" };
        return vec![Bar::new(&row.name, Vec::new(), label.into())];
    };
    let whisker = whisker(row, if kind == Kind::Rtf { 0.0 } else { 0.1 });
    match measured(&row.json, "/samples_per_s_with_fill") {
        Some(with_fill) => vec![
            bar(&format!("{}, with fill", row.name), ORANGE, with_fill),
            Bar { whisker, ..bar(&format!("{}, replay", row.name), SAND, rate) },
        ],
        None => {
            vec![Bar { whisker, ..bar(&row.name, if is_floor(row) { GREY } else { BLUE }, rate) }]
        }
    }
}

pub(super) fn by_row(record: &Record) -> Option<Plot> {
    rated(record).next()?;
    let (kind, tried) = (record.kind, record.rows.iter().filter(|it| it.status != Status::Skipped));
    let bars: Vec<Bar> = tried.flat_map(|row| bars_of(kind, row)).collect();
    let mut notes = Vec::new();
    if bars.iter().any(|bar| bar.whisker.is_some()) {
        let of_runs = "A bar is the best run. Its whisker reaches the slowest.";
        notes.push(if kind == Kind::Rtf { of_runs } else { SPREAD }.to_string());
    }
    if rated(record).any(|(row, _)| row.mode().starts_with("eager_")) && kind != Kind::Rtf {
        let epochs = record.workload.get("epochs").and_then(|it| it.as_u64()).unwrap_or(1);
        notes.push(format!(
            "The fill is charged once over {}.",
            crate::units::counted(epochs, "epoch")
        ));
    }
    let (title, legend): (_, &[_]) = match kind {
        Kind::Lazy | Kind::Placement => (
            "Throughput by placement",
            &[
                ("lazy", BLUE),
                ("eager, with its fill", ORANGE),
                ("eager, replay alone", SAND),
                ("a limit, not a placement", GREY),
            ],
        ),
        Kind::Tune => ("Throughput by placement", &[]),
        Kind::Concurrency => ("Throughput by strategy", &[]),
        Kind::Rtf => ("Speed by execution mode", &[]),
        _ => ("Throughput by batch size", &[]),
    };
    let axis = Axis::new(format!("{}; more is better", kind.unit()), Quantity::Rate);
    Some(Plot::new(title, notes.join(" "), Figure::Bars(Bars::new(axis, legend, bars))))
}

pub(crate) fn is_ours(row: &Row) -> bool {
    row.json["is_ours"] == true
}

/// The loaders of each format, the fastest first.
pub(crate) fn peer_groups(record: &Record) -> Vec<(&str, Vec<(&Row, f64)>)> {
    let mut groups = grouped(rated(record).map(|it| (it.0.setting("format").unwrap_or(""), it)));
    groups.iter_mut().for_each(|(_, rows)| rows.sort_by(|a, b| b.1.total_cmp(&a.1)));
    groups
}

pub(super) fn beside_peers(record: &Record) -> Option<Plot> {
    rated(record).next()?;
    let panel = |(format, rows): (&str, Vec<(&Row, f64)>)| {
        let best_peer = rows.iter().find(|(row, _)| !is_ours(row)).map(|(_, rate)| *rate);
        let bar = |&(row, rate): &(&Row, f64)| {
            let gain =
                best_peer.filter(|_| is_ours(row)).map(|peer| format!(" ({:.1}×)", rate / peer));
            let label = Quantity::Rate.show(rate) + &gain.unwrap_or_default();
            let parts = vec![(if is_ours(row) { BLUE } else { GREY }, rate)];
            Bar { whisker: whisker(row, 0.1), ..Bar::new(row.mode(), parts, label) }
        };
        (format.to_string(), rows.iter().map(bar).collect())
    };
    let bars = Bars {
        axis: Axis::new("samples/s; more is better", Quantity::Rate),
        legend: Vec::new(),
        panels: peer_groups(record).into_iter().map(panel).collect(),
    };
    let note = "Each format has its own scale. Multiples are of the fastest other loader. \
        Whiskers run from the 10th to the 90th percentile of runs, where there were several.";
    Some(Plot::new("From audio files to batches of features", note, Figure::Bars(bars)))
}
