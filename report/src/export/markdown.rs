//! A report without its plots, for a pull request or a wiki.

use crate::chart::RANDOM_WEIGHTS;
use crate::section::Section;
use crate::units::{count, printable};

pub(super) const OPENING: &str = "<!-- pipeline report -->";

pub(super) fn render(sections: &[Section]) -> String {
    let blocks: Vec<String> =
        [OPENING.into()].into_iter().chain(sections.iter().flat_map(blocks)).collect();
    blocks.join("\n\n") + "\n"
}

fn blocks(section: &Section) -> Vec<String> {
    let (headings, rows) = section.table.cells();
    let causes = section.causes.iter().map(|(cause, rows)| vec![cause.clone(), count(*rows)]);
    let facts = section.facts.iter().map(|(name, fact)| vec![name.clone(), fact.clone()]);
    let problems = section.problems.iter().map(|problem| format!("- {}", escape(problem)));
    let blocks = [
        format!("## {}", escape(&section.title)),
        format!("**{}**", escape(section.finding.trim())),
        if section.record.has_random_weights {
            format!("**{RANDOM_WEIGHTS}.**")
        } else {
            String::new()
        },
        escape(&section.remarks.join(" ")),
        table(&headings, "--:", rows),
        table(&["cause".into(), "failed rows".into()], "--:", causes.collect()),
        problems.collect::<Vec<_>>().join("\n"),
        table(&["what ran".into(), String::new()], "---", facts.collect()),
    ];
    blocks.into_iter().filter(|block| !block.is_empty()).collect()
}

/// `rule` sets the columns after the first. A table with no rows is nothing.
fn table(headings: &[String], rule: &str, rows: Vec<Vec<String>>) -> String {
    let line = |cells: &[String]| {
        format!("| {} |", cells.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
    };
    let head =
        format!("{}\n|---|{}", line(headings), format!("{rule}|").repeat(headings.len() - 1));
    let body: String = rows.iter().map(|row| format!("\n{}", line(row))).collect();
    if rows.is_empty() { String::new() } else { head + &body }
}

/// So that it is no markup, no link and, pasted into a spreadsheet, no formula.
fn escape(text: &str) -> String {
    let characters: Vec<char> = printable(text.trim()).chars().collect();
    let mut escaped = String::new();
    for (at, &character) in characters.iter().enumerate() {
        let (before, after) = (&characters[..at], characters.get(at + 1));
        let is_special = match character {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' | '#' | '@' => true,
            '=' | '+' | '-' => at == 0,
            '_' => {
                ![before.last(), after].iter().all(|it| it.is_some_and(|it| it.is_alphanumeric()))
            }
            ':' => after == Some(&'/'),
            '.' => before.ends_with(&['w'; 3]),
            _ => false,
        };
        escaped.extend(is_special.then_some('\\').into_iter().chain([character]));
    }
    escaped
}
