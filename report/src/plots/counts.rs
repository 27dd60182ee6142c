//! Plots that hold their own numbers, as a job's do.

use pipeline_record::Quantity;
use pipeline_record::statistics::plausible;
use pipeline_record::units::count;

use super::sheet::Sheet;
use crate::chart::{Axis, Bar, Bars, Chart, Figure, Point, Points, RED, Series, Stroke};

const FAILED: &str = "failed";
/// Whatever is counted and did not fail has the colour of this.
const DONE: &str = "dealt with";

pub(super) fn bars(
    sheet: &Sheet,
    axis: &str,
    counts: &[(String, u64)],
    are_failures: bool,
) -> Option<Figure> {
    let bar = |(label, amount): &(String, u64)| {
        let colour = if are_failures || label == FAILED { RED } else { sheet.colour(DONE) };
        Bar::new(label, vec![(colour, *amount as f64)], count(*amount))
    };
    counts.first()?;
    Some(Figure::Bars(Bars::new(
        Axis::new(axis, Quantity::Count),
        &[],
        counts.iter().map(bar).collect(),
    )))
}

pub(super) fn progress(sheet: &Sheet, note: &str, moments: &[(f64, u64, u64)]) -> Chart {
    let series = |name: &str, colour, rows: fn(&(f64, u64, u64)) -> u64| {
        let point = |moment: &(f64, u64, u64)| {
            Point::from((plausible(moment.0).unwrap_or(0.0), rows(moment) as f64))
        };
        let points = moments.iter().map(point).collect();
        let has_rows = moments.iter().any(|moment| rows(moment) > 0);
        has_rows.then(|| Series { name: name.into(), colour, stroke: Stroke::Line, points })
    };
    let series = [
        series(DONE, sheet.colour(DONE), |moment| moment.1),
        series(FAILED, RED, |moment| moment.2),
    ];
    let x = Axis::new("time since the run began", Quantity::Seconds);
    let y = Axis::new("input rows", Quantity::Count);
    let points = Points::new(x, y, series.into_iter().flatten().collect());
    Chart::new("Progress over time", note, Figure::Points(points))
}
