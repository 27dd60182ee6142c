//! Passes over a text from left to right, in which replacements never overlap.
//!
//! A regular expression would say each rule more briefly, but those of Rust end words at other
//! characters than Python's do.

use std::borrow::Cow;

use crate::characters::is_in_word;

/// What a rule puts in, and the text that follows what it has replaced.
pub(super) type Replacement<'a> = Option<(Cow<'a, str>, &'a str)>;

/// Tries `rule` at each character. It is given the text before that place, and the text from it on.
pub(super) fn rewrite<'a>(
    text: &'a str,
    rule: impl Fn(&'a str, &'a str) -> Replacement<'a>,
) -> String {
    let mut rewritten = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((first, others)) = split_first(rest) {
        match rule(&text[..text.len() - rest.len()], rest) {
            Some((replacement, after)) => {
                rewritten += &replacement;
                rest = after;
            }
            None => {
                rewritten.push(first);
                rest = others;
            }
        }
    }
    rewritten
}

/// Replaces each whole word for which `replacement` has something.
pub(super) fn rewrite_words(
    text: &str,
    replacement: impl Fn(&str) -> Option<&'static str>,
) -> String {
    rewrite(text, |before, rest| {
        if before.ends_with(is_in_word) {
            return None;
        }
        let (word, after) = split_while(rest, is_in_word);
        Some((replacement(word)?.into(), after))
    })
}

pub(super) fn split_first(text: &str) -> Option<(char, &str)> {
    let mut characters = text.chars();
    Some((characters.next()?, characters.as_str()))
}

pub(super) fn split_while(text: &str, belongs: fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

/// What follows `start`, if the text begins with that and a word ends there.
pub(super) fn after_word<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    text.strip_prefix(start).filter(|after| !after.starts_with(is_in_word))
}
