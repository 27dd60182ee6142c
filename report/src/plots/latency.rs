//! What a rate costs: waiting, and memory.

use super::{grouped, is_floor, mode_colour, rated};
use crate::chart::{Axis, BLUE, Figure, Plot, Point, Points, RED, Series, Stroke, colour};
use crate::quantity::{Quantity, items, measured};
use crate::records::{Kind, Record, Row};

const MOST_REQUESTS: usize = 500;

/// A dot for each row that has the figure, in its mode's colour.
fn against(record: &Record, x: Axis, figure: impl Fn(&Row) -> Option<f64>) -> Option<Figure> {
    let dots = rated(record).filter(|(row, _)| !is_floor(row)).filter_map(|(row, rate)| {
        let rate = measured(&row.json, "/samples_per_s_with_fill").unwrap_or(rate);
        Some((row.mode(), Point { at: (figure(row)?, rate), label: row.name.clone() }))
    });
    let series = |(index, (mode, points)): (usize, (&str, Vec<Point>))| Series {
        name: mode.into(),
        colour: mode_colour(mode).filter(|_| record.kind == Kind::Lazy).unwrap_or(colour(index)),
        stroke: Stroke::Dots,
        points,
    };
    let series: Vec<Series> = grouped(dots).into_iter().enumerate().map(series).collect();
    series.iter().flat_map(|series| &series.points).nth(1)?;
    Some(Figure::Points(Points { x, y: Axis::new(record.kind.unit(), Quantity::Rate), series }))
}

fn corner_note(record: &Record) -> String {
    let has_fill = rated(record).any(|(row, _)| row.json["samples_per_s_with_fill"].is_number());
    let fill = if has_fill { " Eager rates include the fill." } else { "" };
    format!("The top left is best.{fill}")
}

pub(super) fn latency(record: &Record) -> Option<Plot> {
    let (name, pointer) = match record.kind {
        Kind::Streaming => ("longest wait for first audio", "/first_audio_s/max"),
        Kind::Throughput => ("p99 latency", "/report/results/request_latency_p99_seconds"),
        Kind::Tune => ("p99 latency", "/p99_s"),
        _ => ("p99 latency", "/latency_s/p99"),
    };
    let figure =
        against(record, Axis::new(name, Quantity::Seconds), |row| measured(&row.json, pointer))?;
    let mut note = corner_note(record);
    if rated(record).any(|(row, _)| items(&row.json, "/too_few_for").contains(&"p99".into())) {
        note += " With so few requests, the p99 is about the slowest one's latency.";
    }
    Some(Plot::new("Throughput against latency", note, figure))
}

pub(super) fn memory(record: &Record) -> Option<Plot> {
    let of = |name, pointer| {
        against(record, Axis::new(name, Quantity::Bytes), |row| measured(&row.json, pointer))
    };
    let figure = of("peak GPU memory", "/peak_gpu_memory_bytes")
        .or_else(|| of("peak memory of all processes", "/peak_memory_bytes"))?;
    Some(Plot::new("Throughput against memory", corner_note(record), figure))
}

pub(super) fn first_audio(record: &Record) -> Option<Plot> {
    let is_streaming = record.kind == Kind::Streaming;
    let figures = match is_streaming {
        true => [("mean", "/first_audio_s/mean"), ("longest", "/first_audio_s/max")],
        false => [("median", "/first_chunk_s/p50"), ("p99", "/first_chunk_s/p99")],
    };
    let speaking = rated(record).map(|(row, _)| row).filter(|row| {
        measured(&row.json, "/audio_s").is_some() && (is_streaming || row.mode() == "batch")
    });
    let (modes, mut series) = (grouped(speaking.map(|row| (row.mode(), row))), Vec::new());
    let mut dry = Vec::new();
    for (mode, rows) in &modes {
        for (name, pointer) in figures {
            let place =
                |row: &Row| measured(&row.json, "/batch_size").zip(measured(&row.json, pointer));
            let mut points: Vec<Point> =
                rows.iter().filter_map(|it| Some(place(it)?.into())).collect();
            points.sort_by(|a, b| a.at.0.total_cmp(&b.at.0));
            let ran_dry = rows.iter().filter(|row| measured(&row.json, "/dry_streams").is_some());
            dry.extend(ran_dry.filter_map(|row| Some(Point::from(place(row)?))));
            let name = if modes.len() > 1 { format!("{name}, {mode}") } else { name.into() };
            series.push(Series {
                name,
                colour: colour(series.len()),
                stroke: Stroke::Both,
                points,
            });
        }
    }
    series.iter().find(|series| !series.points.is_empty())?;
    if !dry.is_empty() {
        series.push(Series {
            name: "a stream ran dry".into(),
            colour: RED,
            stroke: Stroke::Dots,
            points: dry,
        });
    }
    let (x, y) =
        (Axis::doubling("batch size"), Axis::new("wait; less is better", Quantity::Seconds));
    let note = "From a request's arrival until its first audio reached the consumer.";
    Some(Plot::new(
        "Time to first audio by batch size",
        note,
        Figure::Points(Points { x, y, series }),
    ))
}

pub(super) fn of_each_request(record: &Record) -> Option<Plot> {
    let requests = items(&rated(record).next()?.0.json, "/report/results/request_results");
    let stride = requests.len().div_ceil(MOST_REQUESTS).max(1);
    let answered = (1u32..).zip(requests).step_by(stride).filter(|(_, it)| it["success"] == true);
    let points: Vec<Point> = answered
        .filter_map(|(number, it)| Some((number.into(), measured(it, "/latency_seconds")?).into()))
        .collect();
    points.get(1)?;
    let figure = Points {
        x: Axis::new("request", Quantity::Count),
        y: Axis::new("latency; less is better", Quantity::Seconds),
        series: vec![Series { name: String::new(), colour: BLUE, stroke: Stroke::Dots, points }],
    };
    let thinned =
        if stride > 1 { format!(" One request in {stride} is shown.") } else { String::new() };
    let note = format!("From arrival until the file was written.{thinned}");
    Some(Plot::new("Latency of each request", note, Figure::Points(figure)))
}
