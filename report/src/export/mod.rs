//! A report in each of its formats.

mod markdown;
mod page;
mod spreadsheet;

use anyhow::{Context, Result};

use crate::chart::Frame;
use crate::section::Section;

/// That of a plot on a wide page, and in a file of its own.
const WIDE: i32 = 840;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Html,
    Markdown,
    Csv,
    Svg,
}

impl Format {
    pub(crate) fn of(extension: &str) -> Option<Self> {
        match extension {
            "html" | "htm" => Some(Self::Html),
            "md" | "markdown" => Some(Self::Markdown),
            "csv" => Some(Self::Csv),
            "svg" => Some(Self::Svg),
            _ => None,
        }
    }

    /// How every report starts, and no other file does.
    pub(crate) fn opening(self) -> &'static str {
        match self {
            Self::Html => "<!DOCTYPE html><html class=\"pipeline-report\"",
            Self::Markdown => markdown::OPENING,
            Self::Csv => "record,benchmark,weights,name,status,",
            Self::Svg => "<svg class=\"pipeline-plot\"",
        }
    }

    pub(crate) fn render(self, sections: &[Section]) -> Result<String> {
        match self {
            Self::Html => page::render(sections),
            Self::Markdown => Ok(markdown::render(sections)),
            Self::Csv => spreadsheet::render(sections),
            Self::Svg => leading_plot(sections),
        }
    }
}

fn leading_plot(sections: &[Section]) -> Result<String> {
    let leading = sections.iter().find_map(|section| Some((section, section.charts.first()?)));
    let (section, plot) = leading.context("there is nothing to plot, as no row has a figure")?;
    let has_random_weights = section.saved.has_random_weights();
    let origin = section.origin();
    Ok(plot.svg(&Frame { width: WIDE, has_random_weights, origin: Some(&origin) })? + "\n")
}
