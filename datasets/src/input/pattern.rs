//! Patterns of file names: `*`, `?`, `[a-z]`, `**`, `{a,b}` and `{000..127}`.

use std::collections::HashSet;
use std::path::Path;

use glob::{MatchOptions, Pattern};

use super::folder::{Found, list, list_jobs};
use crate::error::Cause;
use crate::storage::{Storage, is_s3, parent};

const MAX_EXPANSIONS: usize = 1 << 20;
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// Whether a location that doesn't exist may be a pattern.
pub fn is_pattern(location: &str) -> bool {
    location.contains(WILDCARDS) || location.contains('{')
}

/// The folder that the pattern starts from, and the files that it matches, or whose folders it does.
pub(super) fn expand(storage: &Storage, location: &str) -> Result<(String, Vec<Found>), Cause> {
    matching(location, |root, is_wanted| list(storage, root, is_wanted))
}

/// The locations of the jobs' folders that the pattern matches. There must be some.
pub(super) fn expand_to_jobs(storage: &Storage, location: &str) -> Result<Vec<String>, Cause> {
    let (root, jobs) = matching(location, |root, is_wanted| list_jobs(storage, root, is_wanted))?;
    Ok(jobs.iter().map(|job| format!("{}/{}", root.trim_end_matches('/'), job.name)).collect())
}

/// Whether a job's folder at `folder` would be among those of [`expand_to_jobs`].
pub(super) fn would_match_job(location: &str, folder: &str) -> bool {
    let as_found = |root: &str, _: &dyn Fn(&str) -> bool| {
        let name =
            folder.strip_prefix(root.trim_end_matches('/')).and_then(|rest| rest.strip_prefix('/'));
        Ok(Vec::from_iter(name.map(Found::folder)))
    };
    matching(location, as_found).is_ok()
}

/// The folder that the pattern starts from, and what matches of all that `list` finds below it.
fn matching(
    location: &str,
    list: impl Fn(&str, &dyn Fn(&str) -> bool) -> Result<Vec<Found>, Cause>,
) -> Result<(String, Vec<Found>), Cause> {
    // The names of folders that exist are not patterns, whatever they hold.
    let mut root = parent(location);
    while is_pattern(root) && (is_s3(root) || !Path::new(root).is_dir()) {
        root = parent(root);
    }
    let alternatives = expand_braces(location[root.len()..].trim_start_matches('/'))?;
    let (patterns, names): (Vec<&String>, Vec<&String>) =
        alternatives.iter().partition(|it| it.contains(WILDCARDS));
    let compile = |text: &str| {
        Pattern::new(text).map_err(|error| format!("the pattern is bad: {}", error.msg))
    };
    let mut compiled = Vec::new();
    for pattern in patterns {
        let leading = pattern.split('/').take_while(|part| *part != "**").map(compile);
        compiled.push((compile(pattern)?, leading.collect::<Result<Vec<_>, _>>()?));
    }
    fn folders(name: &str) -> impl Iterator<Item = &str> {
        name.match_indices('/').map(|(end, _)| &name[..end]).chain([name])
    }
    let on_the_way: HashSet<&str> = names.iter().flat_map(|name| folders(name)).collect();
    let named: HashSet<&str> = names.iter().map(|name| name.as_str()).collect();
    let may_lead_to_match = |name: &str| {
        on_the_way.contains(name)
            || folders(name).any(|it| named.contains(it))
            || compiled.iter().any(|(_, leading)| {
                leading.iter().zip(name.split('/')).all(|(pattern, part)| pattern.matches(part))
            })
    };
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let matches = |name: &str| {
        named.contains(name) || compiled.iter().any(|(it, _)| it.matches_with(name, options))
    };
    let mut files = list(root, &may_lead_to_match)?;
    files.retain(|file| folders(&file.name).any(matches));
    let found: HashSet<&str> = files.iter().flat_map(|file| folders(&file.name)).collect();
    if let Some(name) = names.iter().find(|name| !found.contains(name.as_str())) {
        return Err(format!("{name}: no such file").into());
    }
    if files.is_empty() {
        return Err("no such file, and none matches it as a pattern".into());
    }
    Ok((root.into(), files))
}

fn expand_braces(pattern: &str) -> Result<Vec<String>, String> {
    let too_many = || format!("the pattern's braces give over {MAX_EXPANSIONS} names");
    let (mut all, mut rest) = (vec![String::new()], pattern);
    while let Some((before, after)) = rest.split_once('{')
        && let Some((inside, after)) = after.split_once('}')
    {
        let range = inside.split_once("..").and_then(|(first, last)| {
            let width = if first.starts_with('0') { first.len() } else { 0 };
            Some((first.parse::<u64>().ok()?, last.parse::<u64>().ok()?, width))
        });
        let choices: Vec<String> = match range {
            Some((a, b, _)) if a.abs_diff(b) >= MAX_EXPANSIONS as u64 => return Err(too_many()),
            Some((a, b, width)) => {
                (a.min(b)..=a.max(b)).map(|it| format!("{it:0width$}")).collect()
            }
            None if inside.contains(',') => inside.split(',').map(String::from).collect(),
            None => vec![format!("{{{inside}}}")],
        };
        if all.len() * choices.len() > MAX_EXPANSIONS {
            return Err(too_many());
        }
        let longer = all
            .iter()
            .flat_map(|start| choices.iter().map(move |it| format!("{start}{before}{it}")));
        (all, rest) = (longer.collect(), after);
    }
    Ok(all.into_iter().map(|start| start + rest).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_expand_as_in_a_shell() {
        let expand = |pattern| expand_braces(pattern).map(|all| all.join(" "));
        assert_eq!(
            expand("{a,b}-{08..10}.tar").unwrap(),
            "a-08.tar a-09.tar a-10.tar b-08.tar b-09.tar b-10.tar"
        );
        assert_eq!(expand("{9..10}{x}{").unwrap(), "9{x}{ 10{x}{");
        assert!(expand("{0..99999999999}").is_err() && expand("{0..9999}{0..9999}").is_err());
    }
}
