//! One page that holds all that it shows, and has no script.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use pipeline_record::Grid;
use pipeline_record::units::printable_lines;

use super::WIDE;
use crate::chart::{Chart, Frame, THEME};
use crate::samples::{Media, Sample};
use crate::section::Section;

/// Each plot is also drawn for a phone, since shrinking it would shrink its text.
const NARROW: i32 = 350;
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:";

pub(super) fn render(sections: &[Section]) -> Result<String> {
    let is_alone = sections.len() == 1;
    let title = if is_alone { &sections[0].title } else { "pipeline report" };
    let page = html! {
        (DOCTYPE)
        html class="pipeline-report" lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                link rel="icon" href="data:,";
                style { (PreEscaped(include_str!("page.css"))) (PreEscaped(THEME)) }
            }
            body {
                main {
                    @if !is_alone { (contents(sections)) }
                    @for (index, it) in sections.iter().enumerate() {
                        section id={ "record-" (index + 1) } { (section(it)?) }
                    }
                }
            }
        }
    };
    // HTML escapes markup, and has no way to write a control character.
    Ok(printable_lines(&page.into_string()) + "\n")
}

fn contents(sections: &[Section]) -> Markup {
    html! {
        nav {
            h1 { "Findings" }
            ol {
                @for (index, it) in sections.iter().enumerate() {
                    li {
                        a href={ "#record-" (index + 1) } { (it.title) }
                        p { (finding(it)) (warnings(it)) }
                    }
                }
            }
        }
    }
}

fn warnings(section: &Section) -> Markup {
    html! { @for warning in section.warnings() { " " strong.warning { (warning) } } }
}

fn finding(section: &Section) -> Markup {
    html! {
        @for line in section.finding.split_inclusive('\n') {
            @if line.starts_with(' ') { code { (line) } } @else { (line) }
        }
    }
}

fn table(grid: &Grid) -> Markup {
    html! {
        @if !grid.caption.is_empty() { h3 { (grid.caption) } }
        div.scrolls tabindex="0" {
            table {
                thead { tr { @for column in &grid.columns { th { (column.heading) } } } }
                tbody { @for row in &grid.rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}

fn section(section: &Section) -> Result<Markup> {
    Ok(html! {
        header {
            h1.subject { (section.title) }
            p.finding { (finding(section)) }
            p.remarks { (section.remarks.join(" ")) (warnings(section)) }
        }
        @for chart in &section.charts { (figure(chart, section)?) }
        @if !section.samples.is_empty() {
            h2 { "Samples" }
            div.samples { @for it in &section.samples { (sample(it, section)) } }
        }
        h2 { "Figures" }
        @for grid in &section.tables { (table(grid)) }
        @if !section.problems.is_empty() {
            h2 { "Problems" }
            ul.problems { @for problem in &section.problems { li { (problem) } } }
        }
        h2 { "What ran" }
        (list(&section.facts))
    })
}

fn figure(chart: &Chart, section: &Section) -> Result<Markup> {
    let has_random_weights = section.saved.has_random_weights();
    let drawn =
        |width| chart.svg(&Frame { width, has_random_weights, origin: None }).map(PreEscaped);
    Ok(html! { figure { div.wide { (drawn(WIDE)?) } div.narrow { (drawn(NARROW)?) } } })
}

fn sample(sample: &Sample, section: &Section) -> Markup {
    html! {
        article {
            h3 { (sample.id) }
            @if section.saved.has_random_weights() { p.warning { "Made with random weights" } }
            @for media in &sample.media {
                @match media {
                    Media::Spectrogram(url, caption) => {
                        img.spectrogram src=(url) alt="Spectrogram";
                        p.caption { (caption) }
                    },
                    Media::Audio(url) => { audio controls src=(url) {} },
                    Media::Picture(url) => { img.picture src=(url) alt="The row's picture"; },
                    Media::Video(url) => { video.picture controls loop muted playsinline src=(url) {} },
                    Media::Note(note) => { p.caption { (note) } },
                }
            }
            (list(&sample.fields))
        }
    }
}

fn list(pairs: &[(String, String)]) -> Markup {
    html! { dl { @for (name, value) in pairs { dt { (name) } dd.command[name == "command"] { (value) } } } }
}
