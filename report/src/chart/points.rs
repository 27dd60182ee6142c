//! Lines and dots on two axes.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::canvas::{Area, Canvas, MARGIN, TICKS_HEIGHT};
use super::scale::Axis;
use super::text::{LABEL, SMALL};

const RADIUS: i32 = 4;
/// Past the furthest point.
const HEADROOM: f64 = 1.06;

pub(crate) struct Point {
    pub(crate) at: (f64, f64),
    /// Shown if there is room.
    pub(crate) label: String,
}

impl From<(f64, f64)> for Point {
    fn from(at: (f64, f64)) -> Self {
        Self { at, label: String::new() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stroke {
    Line,
    Dots,
    Both,
}

pub(crate) struct Series {
    pub(crate) name: String,
    pub(crate) colour: RGBColor,
    pub(crate) stroke: Stroke,
    pub(crate) points: Vec<Point>,
}

pub(crate) struct Points {
    pub(super) x: Axis,
    pub(super) y: Axis,
    series: Vec<Series>,
}

impl Points {
    pub(crate) fn new(x: Axis, y: Axis, series: Vec<Series>) -> Self {
        let points = || series.iter().flat_map(|series| &series.points);
        let x = x.reaching(points().map(|point| point.at.0));
        let y = y.reaching(points().map(|point| point.at.1 * HEADROOM));
        Self { x, y, series }
    }

    fn points(&self) -> impl Iterator<Item = &Point> {
        self.series.iter().flat_map(|series| &series.points)
    }

    pub(super) fn draw(&self, canvas: &mut Canvas) -> Result<()> {
        let named = self.series.iter().filter(|series| !series.name.is_empty());
        canvas.legend(&named.map(|it| (it.name.clone(), it.colour)).collect::<Vec<_>>())?;
        canvas.paragraph(&self.y.title, SMALL)?;
        let y = self.y.scale(6);
        let gutter = 8 + y.ticks.iter().map(|&it| SMALL.width(&y.label(it))).max().unwrap_or(0);
        let area = Area {
            left: MARGIN + gutter,
            top: canvas.y + 10,
            width: canvas.width - gutter - 12,
            height: (canvas.width * 2 / 3).min(270),
        };
        let x = self.x.scale((area.width / 55).min(10));
        let mut chart = canvas.chart(area, gutter, &x, &y)?;
        for Series { colour, stroke, points, .. } in &self.series {
            let places = || points.iter().map(|point| point.at);
            if *stroke != Stroke::Dots {
                chart.draw_series(LineSeries::new(places(), colour.stroke_width(2)))?;
            }
            if *stroke != Stroke::Line {
                chart.draw_series(places().map(|at| Circle::new(at, RADIUS, colour.filled())))?;
            }
        }
        let labelled = self.points().filter(|point| !point.label.is_empty());
        let labels = labelled.map(|point| (chart.backend_coord(&point.at), point.label.as_str()));
        for (place, label) in place_labels(area, labels.collect()) {
            canvas.text(label, LABEL, HPos::Left, (place.left, place.top + place.height / 2))?;
        }
        canvas.y = area.bottom() + TICKS_HEIGHT + SMALL.line_height();
        canvas.text(&self.x.title, SMALL, HPos::Center, (area.left + area.width / 2, canvas.y - 8))
    }
}

/// Each beside its dot, the highest first, where it covers no dot and no other label.
fn place_labels(area: Area, mut labels: Vec<((i32, i32), &str)>) -> Vec<(Area, &str)> {
    labels.sort_by_key(|((_, y), _)| *y);
    let (side, gap) = (2 * RADIUS, RADIUS + 3);
    let dot = |(x, y)| Area { left: x - RADIUS, top: y - RADIUS, width: side, height: side };
    let mut taken: Vec<Area> = labels.iter().map(|(at, _)| dot(*at)).collect();
    let place = |((x, y), label): ((i32, i32), _)| {
        let (width, height) = (LABEL.width(label), LABEL.line_height() - 2);
        let (level, centre) = (y - height / 2, (x - width / 2).min(area.right() - width));
        let corners = [
            (x + gap, level),
            (x - gap - width, level),
            (centre, y - gap - height),
            (centre, y + gap),
        ];
        let is_free = |it: &Area| {
            let meets = |other: &Area| {
                it.left < other.right()
                    && other.left < it.right()
                    && it.top < other.bottom()
                    && other.top < it.bottom()
            };
            let is_inside = it.left >= area.left
                && it.right() <= area.right()
                && it.top >= area.top - 8
                && it.bottom() <= area.bottom();
            is_inside && !taken.iter().any(meets)
        };
        let free = corners
            .map(|(left, top)| Area { left, top, width, height })
            .into_iter()
            .find(is_free)?;
        taken.push(free);
        Some((free, label))
    };
    labels.into_iter().filter_map(place).collect()
}
