//! How long requests wait.

use pipeline_record::statistics::plausible;
use pipeline_record::{Curve, Quantity, Request, RowView};

use super::sheet::{Sheet, grouped};
use crate::chart::{Axis, Chart, Figure, Point, Points, RED, Series, Stroke};

const MOST_REQUESTS: usize = 500;

pub(super) fn by_batch_size(
    sheet: &Sheet,
    waits: &[Curve],
    modes: &[String],
    alarm: Option<&Curve>,
) -> Option<Figure> {
    let is_shown = |view: &&RowView| {
        view.measured("audio_s").is_some() && (modes.is_empty() || modes.contains(&view.row.mode))
    };
    let groups = grouped(sheet.rated().filter(is_shown), |view| view.row.mode.clone());
    let mut series = Vec::new();
    let mut alarming = Vec::new();
    for (mode, views) in &groups {
        for Curve { label, path } in waits {
            let point = |view: &&RowView| {
                Some(Point::from((view.measured("batch_size")?, view.measured(path)?)))
            };
            let is_alarming =
                |view: &&&RowView| alarm.is_some_and(|alarm| view.measured(&alarm.path).is_some());
            alarming.extend(views.iter().filter(is_alarming).filter_map(point));
            let mut points: Vec<Point> = views.iter().filter_map(point).collect();
            points.sort_by(|a, b| a.at.0.total_cmp(&b.at.0));
            let name = if groups.len() > 1 { format!("{label}, {mode}") } else { label.clone() };
            series.push(Series { colour: sheet.colour(&name), name, stroke: Stroke::Both, points });
        }
    }
    series.iter().find(|series| !series.points.is_empty())?;
    if let Some(Curve { label, .. }) = alarm.filter(|_| !alarming.is_empty()) {
        series.push(Series {
            name: label.clone(),
            colour: RED,
            stroke: Stroke::Dots,
            points: alarming,
        });
    }
    let y = Axis::new("wait; less is better", Quantity::Seconds);
    Some(Figure::Points(Points::new(Axis::doubling("batch size"), y, series)))
}

pub(super) fn of_each_request(sheet: &Sheet) -> Option<Chart> {
    let view = sheet.rated().next().filter(|_| sheet.views.len() == 1)?;
    let requests = &view.row.trials.first()?.requests;
    let stride = requests.len().div_ceil(MOST_REQUESTS).max(1);
    let point = |(number, request): (u32, &Request)| {
        let latency_s = plausible(request.latency_s()).filter(|_| !request.failed)?;
        Some(Point::from((number.into(), latency_s)))
    };
    let points: Vec<Point> = (1..).zip(requests).step_by(stride).filter_map(point).collect();
    points.get(1)?;
    let series =
        Series { name: String::new(), colour: sheet.colour_of(view), stroke: Stroke::Dots, points };
    let x = Axis::new("request", Quantity::Count);
    let y = Axis::new("latency; less is better", Quantity::Seconds);
    let mut note = String::from("From its arrival to its last byte.");
    if stride > 1 {
        note += &format!(" One request in {stride} is shown.");
    }
    Some(Chart::new(
        "Latency of each request",
        note,
        Figure::Points(Points::new(x, y, vec![series])),
    ))
}
