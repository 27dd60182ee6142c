//! Classes of characters. Spaces, digits and words are Python's, in which Whisper's rules are defined.

use icu_properties::CodePointMapData;
use icu_properties::props::{GeneralCategory, GeneralCategoryGroup, Script};

const UNSPACED: [Script; 7] = [
    Script::Han,
    Script::Hiragana,
    Script::Katakana,
    Script::Thai,
    Script::Lao,
    Script::Khmer,
    Script::Myanmar,
];

pub(crate) fn category(c: char) -> GeneralCategory {
    CodePointMapData::<GeneralCategory>::new().get(c)
}

/// Whether its script is written with no spaces between words.
pub(crate) fn is_unspaced(c: char) -> bool {
    !c.is_ascii() && UNSPACED.contains(&CodePointMapData::<Script>::new().get(c))
}

pub(crate) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

/// Whether it is a decimal digit, of any script.
pub(crate) fn is_digit(c: char) -> bool {
    category(c) == GeneralCategory::DecimalNumber
}

/// The ASCII digit of the same value as a decimal digit.
pub(crate) fn ascii_digit(digit: char) -> char {
    // Unicode lays out every script's digits from 0 to 9, and some of those runs touch.
    let below = ('\0'..digit).rev().take_while(|&c| is_digit(c)).count();
    char::from(b'0' + (below % 10) as u8)
}

/// Whether it belongs to a word, as `\w` has it. A combining mark does not.
pub(crate) fn is_in_word(c: char) -> bool {
    c == '_'
        || GeneralCategoryGroup::Letter.union(GeneralCategoryGroup::Number).contains(category(c))
}

/// The stretches between spaces.
pub(crate) fn tokens(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(is_space).filter(|token| !token.is_empty())
}
