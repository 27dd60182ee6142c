//! Which plots a record supports. Each function gives `None` if its facts are missing.

mod epochs;
mod floor;
mod job;
mod latency;
mod rates;
mod stages;

use plotters::style::RGBColor;

pub(crate) use self::epochs::break_even;
pub(crate) use self::job::causes;
pub(crate) use self::rates::{is_ours, peer_groups};
use crate::chart::{Plot, colour};
use crate::quantity::plausible;
use crate::records::{Kind, Record, Row};

/// The first is the one that shows the finding.
pub(crate) fn all(record: &Record) -> Vec<Plot> {
    let plots: &[fn(&Record) -> Option<Plot>] = match record.kind {
        Kind::Lazy => &[
            rates::by_row,
            epochs::total_time,
            stages::of_decoding,
            latency::memory,
            floor::bare_loop,
        ],
        Kind::Placement => {
            &[rates::by_row, latency::latency, latency::memory, stages::busy, floor::model_alone]
        }
        Kind::Concurrency => {
            &[rates::by_row, latency::latency, latency::memory, latency::first_audio]
        }
        Kind::Rtf => &[rates::by_row, stages::of_speech, floor::bandwidth, latency::memory],
        Kind::Streaming => {
            &[latency::first_audio, rates::by_row, latency::latency, latency::memory]
        }
        Kind::Throughput if record.rows.len() == 1 => {
            &[stages::of_requests, latency::of_each_request]
        }
        Kind::Throughput => {
            &[rates::by_row, stages::of_requests, latency::latency, latency::memory]
        }
        Kind::Tune => &[rates::by_row, latency::latency, latency::memory],
        Kind::Peers => &[rates::beside_peers, latency::memory],
        Kind::Job => &[job::progress, job::errors, job::workers],
    };
    plots.iter().filter_map(|plot| plot(record)).collect()
}

/// The rows that have a rate, with it.
pub(crate) fn rated(record: &Record) -> impl Iterator<Item = (&Row, f64)> {
    record.rows.iter().filter_map(|row| Some((row, plausible(row.rate?)?)))
}

/// Whether a row only shows a limit, and is no way to run.
pub(crate) fn is_floor(row: &Row) -> bool {
    matches!(row.mode(), "bare_loop" | "model_only")
}

/// The row of that mode whose settings are those of `row`.
fn twin<'a>(record: &'a Record, row: &Row, mode: &str) -> Option<(&'a Row, f64)> {
    rated(record)
        .find(|(other, _)| other.mode() == mode && other.identity[1..] == row.identity[1..])
}

/// Items by a key, with the keys in the order that they first come.
fn grouped<K: PartialEq, T>(items: impl Iterator<Item = (K, T)>) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for (key, item) in items {
        match groups.iter_mut().find(|group| group.0 == key) {
            Some(group) => group.1.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

/// Those of the bars, for the modes that most often share a plot.
fn mode_colour(mode: &str) -> Option<RGBColor> {
    let modes = ["lazy_local", "eager_local", "lazy_cluster", "eager_cluster", "eager_disk"];
    modes.iter().position(|known| *known == mode).map(colour)
}
