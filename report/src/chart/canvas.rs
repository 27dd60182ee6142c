//! A sheet that is filled from the top down.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::scale::Scale;
use super::text::{self, Type};

pub(super) const MARGIN: i32 = 16;
/// Under a chart, for the labels of its ticks.
pub(super) const TICKS_HEIGHT: i32 = 22;
/// `theme.css` names it by value.
const GRID: RGBColor = RGBColor(0xe1, 0xe6, 0xeb);
const SWATCH: i32 = 10;

pub(super) type Axes<'a> = ChartContext<'static, SVGBackend<'a>, Cartesian2d<Scale, Scale>>;

#[derive(Clone, Copy)]
pub(super) struct Area {
    pub(super) left: i32,
    pub(super) top: i32,
    pub(super) width: i32,
    pub(super) height: i32,
}

impl Area {
    pub(super) fn right(&self) -> i32 {
        self.left + self.width
    }

    pub(super) fn bottom(&self) -> i32 {
        self.top + self.height
    }
}

pub(super) struct Canvas<'a> {
    sheet: DrawingArea<SVGBackend<'a>, Shift>,
    /// Between the margins.
    pub(super) width: i32,
    /// All above this is taken.
    pub(super) y: i32,
}

impl<'a> Canvas<'a> {
    pub(super) fn new(sheet: DrawingArea<SVGBackend<'a>, Shift>, width: i32) -> Self {
        Self { sheet, width: width - 2 * MARGIN, y: MARGIN - 4 }
    }

    /// One line, whose middle is at the height of `at`.
    pub(super) fn text(&self, line: &str, kind: Type, side: HPos, at: (i32, i32)) -> Result<()> {
        Ok(self.sheet.draw_text(&text::tidy(line), &kind.style(side), at)?)
    }

    pub(super) fn paragraph(&mut self, words: &str, kind: Type) -> Result<()> {
        for line in kind.wrap(words, self.width) {
            self.text(&line, kind, HPos::Left, (MARGIN, self.y + kind.line_height() / 2))?;
            self.y += kind.line_height();
        }
        Ok(())
    }

    pub(super) fn legend(&mut self, entries: &[(String, RGBColor)]) -> Result<()> {
        let (mut x, line_height) = (self.width, text::LABEL.line_height() + 3);
        for (name, colour) in entries {
            let name = text::LABEL.wrap(name, self.width - 2 * SWATCH).into_iter().next();
            let name = name.unwrap_or_default();
            let width = SWATCH + 5 + text::LABEL.width(&name);
            if x + width > self.width {
                (x, self.y) = (0, self.y + line_height);
            }
            let (left, middle) = (MARGIN + x, self.y - line_height / 2 + 3);
            let corners = [(left, middle - SWATCH / 2), (left + SWATCH, middle + SWATCH / 2)];
            self.sheet.draw(&Rectangle::new(corners, colour.filled()))?;
            self.text(&name, text::LABEL, HPos::Left, (left + SWATCH + 5, middle))?;
            x += width + 14;
        }
        self.y += 8;
        Ok(())
    }

    /// The grid in `area`, with labels below it and in `gutter` pixels to its left.
    pub(super) fn chart(&self, area: Area, gutter: i32, x: &Scale, y: &Scale) -> Result<Axes<'a>> {
        let size = (area.width + gutter + 1, area.height + TICKS_HEIGHT + 1);
        let part = self.sheet.clone().shrink((area.left - gutter, area.top), size);
        let mut chart = ChartBuilder::on(&part)
            .x_label_area_size(TICKS_HEIGHT)
            .y_label_area_size(gutter)
            .build_cartesian_2d(x.clone(), y.clone())?;
        chart
            .configure_mesh()
            .bold_line_style(GRID)
            .axis_style(TRANSPARENT)
            .set_all_tick_mark_size(3)
            .label_style(text::SMALL.style(HPos::Center))
            .x_label_formatter(&|&tick| x.label(tick))
            .y_label_formatter(&|&tick| y.label(tick))
            .draw()?;
        Ok(chart)
    }
}
