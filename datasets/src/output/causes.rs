//! Failed rows, counted by what their errors have in common.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_CAUSES: usize = 32;
const MAX_CHARACTERS: usize = 120;
const OTHERS: &str = "other causes";

/// Once there are many, new causes are counted together.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Causes(BTreeMap<String, u64>);

impl Causes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a row that has this error.
    pub fn count(&mut self, error: &str) {
        self.add(&cause_of(error), 1);
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(cause, &rows)| self.add(cause, rows));
    }

    /// The commonest first.
    pub fn ranked(self) -> Vec<(String, u64)> {
        let mut all: Vec<_> = self.0.into_iter().collect();
        all.sort_by_key(|(_, rows)| std::cmp::Reverse(*rows));
        all
    }

    fn add(&mut self, cause: &str, rows: u64) {
        let has_room = self.0.len() < MAX_CAUSES || self.0.contains_key(cause);
        *self.0.entry(if has_room { cause } else { OTHERS }.into()).or_default() += rows;
    }
}

/// An error without what is particular to its row: the line, paths, numbers and quoted values.
fn cause_of(error: &str) -> String {
    let error =
        error.strip_prefix("line ").and_then(|it| it.split_once(": ")).map_or(error, |it| it.1);
    let error = after_path(error).lines().next().unwrap_or_default();
    let error = error.split(" (os error ").next().unwrap_or_default();
    let unquoted: Vec<&str> = error.split('"').step_by(2).collect();
    let unquoted = unquoted.join("\"…\"");
    let words: Vec<String> =
        unquoted.split_whitespace().take(MAX_CHARACTERS).map(general).collect();
    words.join(" ").chars().take(MAX_CHARACTERS).collect()
}

fn is_path(text: &str) -> bool {
    text.starts_with('/') || text.starts_with("s3://")
}

/// A file's name may hold a colon too, so one that follows an extension is preferred.
fn after_path(error: &str) -> &str {
    let mut colons = error.match_indices(": ").map(|(at, _)| at).filter(|_| is_path(error));
    let ends_a_name = |&at: &usize| {
        let extension = error[..at].rsplit_once('.').map_or("", |it| it.1);
        (2..=4).contains(&extension.len()) && extension.starts_with(char::is_alphabetic)
    };
    colons.clone().find(ends_a_name).or(colons.next()).map_or(error, |at| &error[at + 2..])
}

fn general(word: &str) -> String {
    let core = word
        .trim_start_matches(['(', '[', '\''])
        .trim_end_matches([')', ']', '\'', ',', ':', ';', '.']);
    let is_number = core.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit());
    match word.strip_prefix("python:").and_then(|model| model.rsplit('/').next()) {
        Some(file_and_class) => file_and_class.into(),
        None if is_number => word.replacen(core, "N", 1),
        None if is_path(core) => word.replacen(core, "…", 1),
        None => word.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_particular_to_a_row_is_no_part_of_its_cause() {
        let cases = [
            ("line 3: /a/b: c.wav: No such file (os error 2)", "No such file"),
            ("s3://b/k: truncated: 1,200 of 3.5 bytes", "truncated: N of N bytes"),
            ("/a.mp3: corrupt audio: an MP3 frame (at 7)", "corrupt audio: an MP3 frame (at N)"),
            ("line 9: offset \"a b\" is no number", "offset \"…\" is no number"),
            ("python:/x/y.py:Z: KeyError: /v.wav\n  traceback", "y.py:Z: KeyError: …"),
            ("", ""),
        ];
        for (error, cause) in cases {
            assert_eq!(cause_of(error), cause);
        }
    }

    #[test]
    fn any_number_of_causes_is_counted_in_bounded_room() {
        let mut shard = Causes::default();
        let mut job = Causes::default();
        (0..1000).for_each(|row| shard.count(&format!("word{row}")));
        (0..2).for_each(|_| job.merge(&shard));
        let ranked = job.ranked();
        assert!(ranked.len() <= MAX_CAUSES + 1 && ranked[0].0 == OTHERS);
        assert_eq!(ranked.iter().map(|it| it.1).sum::<u64>(), 2000);
    }
}
