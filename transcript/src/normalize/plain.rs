//! The default normalizer: no case and no punctuation, in any language.

use icu_normalizer::ComposingNormalizerBorrowed;
use icu_properties::props::{GeneralCategory, GeneralCategoryGroup};

use crate::characters::{category, is_unspaced};

pub(super) fn normalize(text: &str) -> String {
    let kept = GeneralCategoryGroup::Letter
        .union(GeneralCategoryGroup::Mark)
        .union(GeneralCategoryGroup::Number);
    // An acute accent that stands for an apostrophe would be normalised to a space and a mark.
    let text = text.replace(['\'', '’', '‘', 'ʼ', '`', '´'], "");
    let mut spaced = String::new();
    for c in ComposingNormalizerBorrowed::new_nfkc().normalize(&text).to_lowercase().chars() {
        match category(c) {
            GeneralCategory::Format => {}
            // These are what lower case leaves of the differences between İ and i, and SS and ß.
            _ if c == '\u{307}' => {}
            _ if c == 'ß' => spaced += "ss",
            category if !kept.contains(category) => spaced.push(' '),
            _ => spaced.push(c),
        }
    }
    // In a script without spaces, a comma that became one would count as a character.
    let mut joined = String::with_capacity(spaced.len());
    for word in spaced.split_whitespace() {
        if !joined.is_empty() && !joined.ends_with(is_unspaced) && !word.starts_with(is_unspaced) {
            joined.push(' ');
        }
        joined += word;
    }
    joined
}

/// Each character of a script without spaces counts as a word.
pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(' ').flat_map(|word| word.split_inclusive(is_unspaced));
    let halves = pieces.flat_map(|piece| {
        let (start, last) = piece.split_at(piece.find(is_unspaced).unwrap_or(piece.len()));
        [start, last]
    });
    halves.filter(|word| !word.is_empty())
}
