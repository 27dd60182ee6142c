//! Horizontal bars from zero, each with its name and its value in words.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::canvas::{Area, Canvas, MARGIN, TICKS_HEIGHT};
use super::scale::{Axis, Scale};
use super::text::{HEADING, INK, LABEL, SMALL};

const THICKNESS: i32 = 16;
const GAP: i32 = 7;
const NARROWEST_PANEL: i32 = 380;
const PANEL_GAP: i32 = 24;
const PIXELS_PER_TICK: i32 = 65;

pub(crate) struct Bar {
    pub(crate) name: String,
    /// End to end. A row that has no figure has none.
    pub(crate) parts: Vec<(RGBColor, f64)>,
    pub(crate) whisker: Option<(f64, f64)>,
    pub(crate) label: String,
}

impl Bar {
    pub(crate) fn new(name: &str, parts: Vec<(RGBColor, f64)>, label: String) -> Self {
        Self { name: name.into(), parts, whisker: None, label }
    }

    fn reach(&self) -> f64 {
        let length: f64 = self.parts.iter().map(|part| part.1).sum();
        self.whisker.map_or(length, |(_, end)| end.max(length))
    }
}

pub(crate) struct Bars {
    pub(super) axis: Axis,
    legend: Vec<(String, RGBColor)>,
    /// Each has a heading, which may be empty. All have one scale.
    panels: Vec<(String, Vec<Bar>)>,
}

impl Bars {
    pub(crate) fn new(axis: Axis, legend: &[(&str, RGBColor)], bars: Vec<Bar>) -> Self {
        let legend = legend.iter().map(|&(name, colour)| (name.into(), colour)).collect();
        Self { legend, ..Self::in_panels(axis, vec![(String::new(), bars)]) }
    }

    pub(crate) fn in_panels(axis: Axis, panels: Vec<(String, Vec<Bar>)>) -> Self {
        let axis = axis.reaching(panels.iter().flat_map(|(_, bars)| bars).map(Bar::reach));
        Self { axis, legend: Vec::new(), panels }
    }

    pub(super) fn draw(&self, canvas: &mut Canvas) -> Result<()> {
        canvas.paragraph(&self.axis.title, SMALL)?;
        canvas.legend(&self.legend)?;
        let columns = (canvas.width / NARROWEST_PANEL).min(self.panels.len() as i32).max(1);
        let width = (canvas.width + PANEL_GAP) / columns - PANEL_GAP;
        for row in self.panels.chunks(columns as usize) {
            let top = canvas.y;
            for (column, (heading, bars)) in (0..).zip(row) {
                let mut area =
                    Area { left: MARGIN + column * (width + PANEL_GAP), top, width, height: 0 };
                for line in HEADING.wrap(heading, width) {
                    canvas.text(&line, HEADING, HPos::Left, (area.left, area.top + 10))?;
                    area.top += HEADING.line_height() + 4;
                }
                canvas.y = canvas.y.max(self.draw_panel(canvas, area, bars)?);
            }
        }
        Ok(())
    }

    /// Names go beside the bars if they fit, and otherwise above. Returns where the panel ends.
    fn draw_panel(&self, canvas: &Canvas, whole: Area, bars: &[Bar]) -> Result<i32> {
        let widest = |text: fn(&Bar) -> &str| {
            let all = self.panels.iter().flat_map(|(_, bars)| bars);
            all.map(|bar| LABEL.width(text(bar)) + GAP).max().unwrap_or(0)
        };
        let (names, labels) = (widest(|bar| &bar.name), widest(|bar| &bar.label).max(24));
        let is_beside = whole.width - names - labels >= whole.width * 2 / 5;
        let above = |bar: &Bar| LABEL.wrap(if is_beside { "" } else { &bar.name }, whole.width);
        let pitch = |bar: &Bar| above(bar).len() as i32 * LABEL.line_height() + THICKNESS + GAP;
        let indent = if is_beside { names } else { 4 };
        let area = Area {
            left: whole.left + indent,
            width: (whole.width - indent - labels).max(PIXELS_PER_TICK),
            height: bars.iter().map(pitch).sum::<i32>() + GAP,
            ..whole
        };
        let x = self.axis.scale((area.width / PIXELS_PER_TICK).max(3));
        let mut chart = canvas.chart(area, 0, &x, &Scale::pixels(area.height))?;
        let mut y = area.top + GAP;
        for bar in bars {
            for line in above(bar) {
                canvas.text(&line, LABEL, HPos::Left, (area.left, y + 6))?;
                y += LABEL.line_height();
            }
            let (middle, mut start) = (y + THICKNESS / 2, 0.0);
            let level = |offset: i32| f64::from(area.bottom() - middle - offset);
            chart.draw_series(bar.parts.iter().map(|&(colour, length)| {
                start += length;
                let ends = [(start - length, level(-THICKNESS / 2)), (start, level(THICKNESS / 2))];
                Rectangle::new(ends, colour.filled())
            }))?;
            if let Some((low, high)) = bar.whisker {
                let cap = |at: f64| vec![(at, level(-4)), (at, level(4))];
                let strokes = [cap(low), vec![(low, level(0)), (high, level(0))], cap(high)];
                chart.draw_series(strokes.map(|points| PathElement::new(points, INK)))?;
            }
            if is_beside {
                canvas.text(&bar.name, LABEL, HPos::Right, (area.left - GAP, middle))?;
            }
            let (end, _) = chart.backend_coord(&(bar.reach(), 0.0));
            let kind = if bar.parts.is_empty() { SMALL } else { LABEL };
            canvas.text(&bar.label, kind, HPos::Left, (end + GAP - 2, middle))?;
            y += THICKNESS + GAP;
        }
        Ok(area.bottom() + TICKS_HEIGHT + 4)
    }
}
