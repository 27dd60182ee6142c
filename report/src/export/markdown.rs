//! A report without its plots, for a pull request or a wiki.

use pipeline_record::units::printable;

use crate::section::Section;

pub(super) const OPENING: &str = "<!-- pipeline report -->";

pub(super) fn render(sections: &[Section]) -> String {
    let blocks: Vec<String> =
        [OPENING.into()].into_iter().chain(sections.iter().flat_map(blocks)).collect();
    blocks.join("\n\n") + "\n"
}

fn blocks(section: &Section) -> Vec<String> {
    let finding = Vec::from_iter(section.finding.lines().map(str::trim)).join(" ");
    let warnings =
        section.warnings().into_iter().map(|warning| format!("**{}**", escape(&warning)));
    let problems = section.problems.iter().map(|problem| format!("- {}", escape(problem)));
    let facts =
        Vec::from_iter(section.facts.iter().map(|(name, fact)| vec![name.clone(), fact.clone()]));
    let mut blocks =
        vec![format!("## {}", escape(&section.title)), format!("**{}**", escape(&finding))];
    blocks.extend(warnings);
    blocks.push(escape(&section.remarks.join(" ")));
    for grid in &section.tables {
        let headings = Vec::from_iter(grid.columns.iter().map(|column| column.heading.clone()));
        blocks.extend([escape(&grid.caption), table(&headings, "--:", &grid.rows)]);
    }
    blocks.push(Vec::from_iter(problems).join("\n"));
    blocks.push(table(&["what ran".into(), String::new()], "---", &facts));
    blocks.retain(|block| !block.is_empty());
    blocks
}

/// `rule` sets the columns after the first. A table with no rows is nothing.
fn table(headings: &[String], rule: &str, rows: &[Vec<String>]) -> String {
    if rows.is_empty() || headings.is_empty() {
        return String::new();
    }
    let line = |cells: &[String]| {
        format!("| {} |", cells.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
    };
    let rules = format!("{rule}|").repeat(headings.len() - 1);
    let body: String = rows.iter().map(|row| format!("\n{}", line(row))).collect();
    format!("{}\n|---|{rules}{body}", line(headings))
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
