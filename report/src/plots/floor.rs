//! How far each row is from the least time that its work takes on that hardware.

use super::{is_floor, rated, twin};
use crate::chart::{Axis, BLUE, Bar, Bars, Figure, GREY, Plot};
use crate::quantity::{Quantity, measured, plausible};
use crate::records::{Record, Row};

/// `times` gives a row's seconds, and the floor's.
fn distance(
    record: &Record,
    (axis, note): (&str, &str),
    times: impl Fn(&Row, f64) -> Option<(f64, f64)>,
) -> Option<Plot> {
    let bar = |(row, rate): (&Row, f64)| {
        let (own, floor) = times(row, rate)?;
        let parts = vec![(GREY, floor.min(own)), (BLUE, (own - floor).max(0.0))];
        Some(Bar::new(&row.name, parts, format!("{}×", Quantity::Rate.show(own / floor))))
    };
    let bars: Vec<Bar> = rated(record).filter(|it| !is_floor(it.0)).filter_map(bar).collect();
    bars.first()?;
    let axis = Axis::new(format!("{axis}, and its multiple of the floor"), Quantity::Seconds);
    let bars = Bars::new(axis, &[("the floor", GREY), ("above it", BLUE)], bars);
    Some(Plot::new("Distance from the floor", note, Figure::Bars(bars)))
}

pub(super) fn bare_loop(record: &Record) -> Option<Plot> {
    let note = "The floor is bare_loop, measured in this run: the same decoder on as many threads, \
        with no order, batches or padding.";
    distance(record, ("time for a sample", note), |row, rate| {
        // Workers elsewhere are other hardware.
        let host = |process: &serde_json::Value| {
            process["name"].as_str()?.rsplit_once('/').map(|(host, _)| host.to_string())
        };
        let processes = crate::quantity::items(&row.json, "/processes");
        let is_here = processes.iter().all(|it| host(it) == host(&processes[0]));
        let (_, floor) = twin(record, row, "bare_loop")?;
        (is_here && row.mode().starts_with("lazy")).then_some((1.0 / rate, 1.0 / floor))
    })
}

pub(super) fn model_alone(record: &Record) -> Option<Plot> {
    let note = "The floor is model_only, measured in this run: the model with its rows at hand. \
        Eager rows include their fill.";
    distance(record, ("time for a sample", note), |row, rate| {
        let rate = measured(&row.json, "/samples_per_s_with_fill").unwrap_or(rate);
        Some((1.0 / rate, 1.0 / twin(record, row, "model_only")?.1))
    })
}

pub(super) fn bandwidth(record: &Record) -> Option<Plot> {
    let note = "The floor is the time to read what a frame needs at the card's nominal bandwidth, \
        which was not measured.";
    distance(record, ("time for a frame", note), |row, _| {
        let of = |pointer| measured(&row.json, pointer);
        Some((of("/frame_s")?, plausible(of("/frame_bytes")? / of("/device_bytes_per_s")?)?))
    })
}
