//! Groups a segment's tokens into words.

use std::ops::Range;

use super::vocabulary::Vocabulary;

/// The languages that are written without spaces. There, a word is a token of whole characters.
const UNSPACED: [&str; 6] = ["zh", "yue", "ja", "th", "lo", "my"];
/// Tokens may split characters, but a longer run that ends in a broken one is simply broken.
const MAX_UNIT_TOKENS: usize = 16;

/// Each word of some text tokens in `language`, with its punctuation, and its places among them.
pub(super) fn words(
    vocabulary: &Vocabulary,
    tokens: &[i64],
    language: &str,
) -> Vec<(String, Range<usize>)> {
    let is_unspaced = UNSPACED.contains(&language);
    let mut words: Vec<(String, Range<usize>)> = Vec::new();
    let mut start = 0;
    for end in 1..=tokens.len() {
        let text = vocabulary.text(&tokens[start..end]);
        let may_grow = end < tokens.len() && end - start < MAX_UNIT_TOKENS;
        if may_grow && text.ends_with(char::REPLACEMENT_CHARACTER) {
            continue;
        }
        match words.last_mut().filter(|(word, _)| !is_boundary(word, &text, is_unspaced)) {
            Some((word, places)) => {
                *word += &text;
                places.end = end;
            }
            None => words.push((text, start..end)),
        }
        start = end;
    }
    words.retain(|(word, _)| !word.trim().is_empty());
    words.into_iter().map(|(word, places)| (word.trim().into(), places)).collect()
}

fn is_boundary(before: &str, after: &str, is_unspaced: bool) -> bool {
    let is_latin = |letter: char| letter.is_ascii_alphanumeric();
    let are_both_words =
        before.contains(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric);
    after.starts_with(char::is_whitespace)
        || is_unspaced
            && are_both_words
            && !(before.ends_with(is_latin) && after.starts_with(is_latin))
}
