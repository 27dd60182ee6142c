//! How a job went.

use pipeline_datasets::output::Causes;
use serde::Deserialize;

use crate::chart::{Axis, BLUE, Bar, Bars, Figure, GREY, Plot, Point, Points, RED, Series, Stroke};
use crate::quantity::{Quantity, items, measured};
use crate::records::Record;
use crate::units::count;

const UNKNOWN: &str = "not recorded; see the table's error column";
const MOST_CAUSES: usize = 12;

pub(super) fn progress(record: &Record) -> Option<Plot> {
    let moments = items(&record.json, "/run/progress");
    if moments.len() < 2 {
        return outcome(record);
    }
    let series = |name: &str, colour, pointer| {
        let point = |it| {
            Point::from((measured(it, "/0").unwrap_or(0.0), measured(it, pointer).unwrap_or(0.0)))
        };
        let points: Vec<Point> = moments.iter().map(point).collect();
        let is_empty = points.iter().all(|point| point.at.1 == 0.0);
        (!is_empty).then(|| Series { name: name.into(), colour, stroke: Stroke::Line, points })
    };
    let series = [series("dealt with", BLUE, "/1"), series("failed", RED, "/2")];
    let figure = Points {
        x: Axis::new("time since the run began", Quantity::Seconds),
        y: Axis::new("input rows", Quantity::Count),
        series: series.into_iter().flatten().collect(),
    };
    let note = measured(&moments[0], "/1").map(|rows| {
        format!("This is the last run. Earlier ones had done {} rows.", count(rows as u64))
    });
    Some(Plot::new("Progress over time", note.unwrap_or_default(), Figure::Points(figure)))
}

fn counts(title: &str, unit: &str, note: &str, bars: Vec<Bar>) -> Option<Plot> {
    bars.first()?;
    let bars = Bars::new(Axis::new(unit, Quantity::Count), &[], bars);
    Some(Plot::new(title, note, Figure::Bars(bars)))
}

fn bar(name: &str, colour: plotters::style::RGBColor, amount: u64) -> Bar {
    Bar::new(name, vec![(colour, amount as f64)], count(amount))
}

fn outcome(record: &Record) -> Option<Plot> {
    let of = |key| record.json[key].as_u64().unwrap_or(0);
    let bars = vec![
        bar("written", BLUE, of("rows").saturating_sub(of("errors"))),
        bar("failed", RED, of("errors")),
        bar("dropped by --where", GREY, of("filtered")),
    ];
    counts("What became of the rows", "input rows", "This record has no progress over time.", bars)
}

/// The commonest first. A job from before causes were counted has only its listed failures.
pub(crate) fn causes(record: &Record) -> Vec<(String, u64)> {
    let mut causes = Causes::deserialize(&record.json["causes"]).unwrap_or_default();
    if causes.is_empty() {
        let failures = items(&record.json, "/failures").iter().filter_map(|it| it.as_str());
        failures.for_each(|failure| causes.count(failure));
    }
    let mut ranked = causes.ranked();
    let errors = record.json["errors"].as_u64().unwrap_or(0);
    let unknown = ranked.iter().fold(errors, |left, (_, rows)| left.saturating_sub(*rows));
    ranked.extend((unknown > 0).then(|| (UNKNOWN.into(), unknown)));
    ranked
}

pub(super) fn errors(record: &Record) -> Option<Plot> {
    let mut causes = causes(record);
    if causes.len() > MOST_CAUSES {
        let rest = causes.drain(MOST_CAUSES - 1..).fold(0, |sum, it| it.1.saturating_add(sum));
        causes.push(("all the rest".into(), rest));
    }
    let bars = causes.iter().map(|(cause, rows)| bar(cause, RED, *rows)).collect();
    let note = "Errors that differ only in a path, a number or a quoted value are one cause.";
    counts("Errors by cause", "failed rows", note, bars)
}

pub(super) fn workers(record: &Record) -> Option<Plot> {
    let workers = record.json["run"]["workers"].as_object()?.iter();
    let bars = workers.filter_map(|(name, shards)| Some(bar(name, BLUE, shards.as_u64()?)));
    counts("Shards by worker", "shards in the last run", "", bars.collect())
}
