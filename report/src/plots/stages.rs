//! Where the time goes.

use super::{is_floor, rated};
use crate::chart::{Axis, BLUE, Bar, Bars, Figure, ORANGE, Plot, colour};
use crate::quantity::{Quantity, items, measured, plausible};
use crate::records::{Record, Row};

const TITLE: &str = "Where the time goes";

/// Each stage has a name and a key under `prefix`. Its seconds are divided by a row's `divisor`.
fn stacked(
    record: &Record,
    (title, prefix): (&str, &str),
    stages: &[(&str, &str)],
    divisor: impl Fn(&Row) -> Option<f64>,
) -> Option<Figure> {
    let bar = |(row, _): (&Row, f64)| {
        let divisor = plausible(divisor(row)?)?;
        let part = |(index, (_, key)): (usize, &(&str, &str))| {
            Some((colour(index), measured(&row.json, &format!("{prefix}/{key}"))? / divisor))
        };
        let parts: Vec<_> = stages.iter().enumerate().filter_map(part).collect();
        let total = plausible(parts.iter().map(|part| part.1).sum())?;
        Some(Bar::new(&row.name, parts, Quantity::Seconds.show(total)))
    };
    let bars: Vec<Bar> = rated(record).filter_map(bar).collect();
    bars.first()?;
    let legend: Vec<_> = stages.iter().enumerate().map(|(at, it)| (it.0, colour(at))).collect();
    Some(Figure::Bars(Bars::new(Axis::new(title, Quantity::Seconds), &legend, bars)))
}

pub(super) fn of_decoding(record: &Record) -> Option<Plot> {
    let stages = ["read", "decode", "resample", "features", "batch", "consume"].map(|it| (it, it));
    let stages = [&stages[..], &[("transfer and the rest", "transfer")]].concat();
    let samples = |row: &Row| {
        let each = measured(&row.json, "/rows")? - measured(&row.json, "/errors").unwrap_or(0.0);
        let trials = items(&row.json, "/trials").len() as f64;
        Some(each * trials * measured(&record.json, "/workload/epochs")?)
    };
    let figure = stacked(record, ("CPU time for a sample", "/stage_cpu_s"), &stages, samples)?;
    Some(Plot::new(
        TITLE,
        "Summed over all threads and processes. An eager mode's fill is left out.",
        figure,
    ))
}

pub(super) fn of_speech(record: &Record) -> Option<Plot> {
    let stages = [("generating", "seconds"), ("codec", "codec_s")];
    let audio_s = |row: &Row| measured(&row.json, "/codec_s").and(measured(&row.json, "/audio_s"));
    let figure = stacked(record, ("time for a second of audio", ""), &stages, audio_s)?;
    Some(Plot::new(
        TITLE,
        "In each mode's best run. The real-time factor leaves out the codec.",
        figure,
    ))
}

pub(super) fn of_requests(record: &Record) -> Option<Plot> {
    let stages = [
        ("text", "text"),
        ("denoising", "denoise"),
        ("decoding", "decode"),
        ("encoding", "encode"),
        ("writing", "write"),
    ];
    let place = ("a request's mean time", "/report/results/stage_mean_seconds");
    let figure = stacked(record, place, &stages, |_| Some(1.0))?;
    Some(Plot::new(
        TITLE,
        "Only the stages that were timed. Waiting between them is left out.",
        figure,
    ))
}

/// A model and its decoding overlap, so their shares don't stack.
pub(super) fn busy(record: &Record) -> Option<Plot> {
    let panel = |heading: &str, colour, key: &str, busy: fn(f64) -> f64| {
        let bar = |(row, _): (&Row, f64)| {
            let share = busy(row.json[key].as_f64()?).clamp(0.0, 1.0);
            Some(Bar::new(&row.name, vec![(colour, share)], Quantity::Share.show(share)))
        };
        let bars: Vec<Bar> = rated(record).filter(|it| !is_floor(it.0)).filter_map(bar).collect();
        (!bars.is_empty()).then(|| (heading.to_string(), bars))
    };
    let panels = [
        panel("The busiest model had rows", BLUE, "model_waiting", |waiting| 1.0 - waiting),
        panel("The decode threads worked", ORANGE, "decode_busy", |busy| busy),
    ];
    let panels: Vec<_> = panels.into_iter().flatten().collect();
    panels.first()?;
    let bars =
        Bars { axis: Axis::new("share of the time", Quantity::Share), legend: Vec::new(), panels };
    let note = "The two run side by side. One that is near 100% is the limit.";
    Some(Plot::new(TITLE, note, Figure::Bars(bars)))
}
