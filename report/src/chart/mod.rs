//! Charts, and drawing them as SVG at any width.

mod bars;
mod canvas;
mod palette;
mod points;
mod scale;
mod text;

use std::collections::HashMap;

use anyhow::Result;
use maud::{PreEscaped, html};
use plotters::prelude::*;

pub(crate) use self::bars::{Bar, Bars};
use self::canvas::Canvas;
pub(crate) use self::palette::{GREY, Palette, RED, tint};
pub(crate) use self::points::{Point, Points, Series, Stroke};
pub(crate) use self::scale::Axis;

/// Turns the fixed colours of every plot into those of the reader's theme.
pub(crate) const THEME: &str = include_str!("theme.css");
pub(crate) const RANDOM_WEIGHTS: &str = "Random weights, for timing only";
/// A plot is drawn downwards on a sheet this long, which is then cut.
const SHEET: u32 = 1 << 24;

pub(crate) struct Chart {
    pub(crate) title: String,
    /// How to read it.
    pub(crate) note: String,
    pub(crate) figure: Figure,
}

pub(crate) enum Figure {
    Bars(Bars),
    Points(Points),
}

/// What surrounds a plot where it is shown.
pub(crate) struct Frame<'a> {
    pub(crate) width: i32,
    pub(crate) has_random_weights: bool,
    /// For a plot that is a file of its own: what ran, and where.
    pub(crate) origin: Option<&'a str>,
}

/// Gives one range to the axes that are the same in the charts of one group, so that they compare.
pub(crate) fn share_axes<'a>(groups: impl Iterator<Item = (&'a str, &'a mut Vec<Chart>)>) {
    let mut alike: HashMap<_, Vec<&mut Axis>> = HashMap::new();
    for (group, charts) in groups {
        for Chart { title, figure, .. } in charts {
            let axes = match figure {
                Figure::Bars(bars) => vec![&mut bars.axis],
                Figure::Points(points) => vec![&mut points.x, &mut points.y],
            };
            for axis in axes {
                alike.entry((group, title.clone(), axis.title.clone())).or_default().push(axis);
            }
        }
    }
    for axes in alike.into_values() {
        let ends = Vec::from_iter(axes.iter().flat_map(|axis| axis.ends()));
        for axis in axes {
            *axis = axis.clone().reaching(ends.iter().copied());
        }
    }
}

impl Chart {
    pub(crate) fn new(title: impl Into<String>, note: impl Into<String>, figure: Figure) -> Self {
        Self { title: title.into(), note: note.into(), figure }
    }

    /// It has a background of its own, so it is legible on any page.
    pub(crate) fn svg(&self, frame: &Frame) -> Result<String> {
        let (width, mut sheet) = (frame.width, String::new());
        let backend = SVGBackend::with_string(&mut sheet, (width as u32, SHEET));
        let height = self.draw(Canvas::new(backend.into_drawing_area(), width), frame)?;
        let drawn = sheet.split_once('\n').map_or("", |(_opening, rest)| rest);
        let marks = frame.has_random_weights.then_some(RANDOM_WEIGHTS);
        let name: Vec<&str> = [self.title.as_str()].into_iter().chain(marks).collect();
        let svg = html! {
            svg class="pipeline-plot" xmlns="http://www.w3.org/2000/svg" width=(width) height=(height)
                viewBox={ "0 0 " (width) " " (height) } role="img"
                aria-label=(text::tidy(&name.join(". "))) {
                @if frame.origin.is_some() { style { (PreEscaped(THEME)) } }
                rect class="card" x="0.5" y="0.5" width=(width - 1) height=(height - 1) rx="8"
                    fill="#FFFFFF" stroke="#D8DEE4" {}
                (PreEscaped(drawn.trim_end().trim_end_matches("</svg>")))
            }
        };
        Ok(svg.into_string())
    }

    /// Returns its height.
    fn draw(&self, mut canvas: Canvas, frame: &Frame) -> Result<i32> {
        canvas.paragraph(&self.title, text::TITLE)?;
        if frame.has_random_weights {
            canvas.paragraph(RANDOM_WEIGHTS, text::WARNING)?;
        }
        match &self.figure {
            Figure::Bars(bars) => bars.draw(&mut canvas)?,
            Figure::Points(points) => points.draw(&mut canvas)?,
        }
        canvas.y += 6;
        for line in [self.note.as_str()].into_iter().chain(frame.origin) {
            canvas.paragraph(line, text::SMALL)?;
        }
        Ok(canvas.y + canvas::MARGIN - 4)
    }
}
