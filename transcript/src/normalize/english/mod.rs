//! The normalizer for English, which gives what Whisper's gives.
//!
//! Published error rates depend on that one's oddities, so they are kept. Each is noted where it arises.

mod amounts;
mod contractions;
mod numbers;
mod numeral;
mod spelling;
mod vocabulary;

use icu_normalizer::DecomposingNormalizerBorrowed;
use icu_properties::props::GeneralCategory;

use super::markup::{is_symbol, without_asides};
use super::rewrite::{rewrite, split_first};
use crate::characters::{category, is_digit, tokens};

/// These stay only where they are before a digit.
const LEADING_SYMBOLS: [char; 5] = ['.', '$', '¢', '€', '£'];

pub(super) fn normalize(text: &str) -> String {
    let text = contractions::expand(&without_asides(&text.to_lowercase()));
    // The space shows that a full stop at the very end is before no digit.
    let text = without_digit_commas(&text) + " ";
    let text = unaccented(&without_lone_symbols(&text, &['.']));
    let text = amounts::tidy(&numbers::to_digits(&amounts::prepare(&text)));
    let text = Vec::from_iter(tokens(&text).map(spelling::american)).join(" ");
    without_lone_percents(&without_lone_symbols(&text, &LEADING_SYMBOLS))
}

fn without_digit_commas(text: &str) -> String {
    rewrite(text, |_, rest| {
        let (left, rest) = split_first(rest)?;
        let (right, rest) = split_first(rest.strip_prefix(',')?)?;
        (is_digit(left) && is_digit(right)).then(|| (format!("{left}{right}").into(), rest))
    })
}

/// Makes a space of each of the `symbols` that is before anything but a digit.
fn without_lone_symbols(text: &str, symbols: &[char]) -> String {
    rewrite(text, |_, rest| {
        let (next, rest) = split_first(rest.strip_prefix(symbols)?)?;
        (!next.is_ascii_digit()).then(|| (format!(" {next}").into(), rest))
    })
}

fn without_lone_percents(text: &str) -> String {
    rewrite(text, |_, rest| {
        let (previous, rest) = split_first(rest)?;
        let rest = rest.strip_prefix('%')?;
        (!previous.is_ascii_digit()).then(|| (format!("{previous} ").into(), rest))
    })
}

/// Drops accents, and makes spaces of all symbols that no number could have.
fn unaccented(text: &str) -> String {
    let mut bare = String::with_capacity(text.len());
    for c in DecomposingNormalizerBorrowed::new_nfkd().normalize(text).chars() {
        match latin_letters(c) {
            Some(letters) => bare += letters,
            None if c == '%' || LEADING_SYMBOLS.contains(&c) => bare.push(c),
            None if category(c) == GeneralCategory::NonspacingMark => {}
            None if is_symbol(c) => bare.push(' '),
            None => bare.push(c),
        }
    }
    bare
}

/// How English writes the letters that Unicode doesn't take apart. Only raised letters still give capitals.
fn latin_letters(c: char) -> Option<&'static str> {
    Some(match c {
        'æ' => "ae",
        'Æ' => "AE",
        'ð' | 'đ' => "d",
        'ł' => "l",
        'ø' => "o",
        'œ' => "oe",
        'ß' => "ss",
        'þ' => "th",
        _ => return None,
    })
}
