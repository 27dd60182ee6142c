//! What is done to a text before and after its numbers are read: halves, suffixes, cents and "one".

use super::vocabulary::meaning_of;
use crate::characters::{is_in_word, is_space, tokens};
use crate::normalize::rewrite::{after_word, rewrite, rewrite_words, split_first, split_while};

const CURRENCIES_WITH_CENTS: [char; 3] = ['$', '€', '£'];
const SUFFIXES: [&str; 5] = ["st", "nd", "rd", "th", "s"];

pub(super) fn prepare(text: &str) -> String {
    with_suffixes_joined(&with_digits_apart(&with_decimal_halves(text)))
}

pub(super) fn tidy(text: &str) -> String {
    // A point ends a word here too, so 1.5 becomes `one.5`.
    rewrite_words(&with_lone_cents(&with_cents_joined(text)), |word| match word {
        "1" => Some("one"),
        "1s" => Some("ones"),
        _ => None,
    })
}

/// After a number, "and a half" is "point five". It is lost at the start of the text, or after itself.
fn with_decimal_halves(text: &str) -> String {
    let mut rewritten = String::with_capacity(text.len());
    let mut done = 0;
    for (start, and) in text.match_indices("and") {
        let rest = after_spaces(&text[start + and.len()..]).and_then(|rest| rest.strip_prefix('a'));
        let rest = rest.and_then(after_spaces).and_then(|rest| after_word(rest, "half"));
        let Some(rest) = rest.filter(|_| !text[..start].ends_with(is_in_word)) else { continue };
        let stretch = &text[done..start];
        if let Some(last) = tokens(stretch).next_back() {
            let is_number = meaning_of(last).is_some_and(|it| it.is_decimal() || it.is_scale());
            rewritten += stretch;
            rewritten += if is_number { " point five " } else { " and a half " };
        }
        done = text.len() - rest.len();
    }
    rewritten + &text[done..]
}

/// What follows one or more spaces.
fn after_spaces(text: &str) -> Option<&str> {
    Some(text.strip_prefix(is_space)?.trim_start_matches(is_space))
}

fn with_digits_apart(text: &str) -> String {
    rewrite(text, |before, rest| {
        let left = before.chars().next_back()?;
        let (right, rest) = split_first(rest)?;
        let is_border = left.is_ascii_lowercase() && right.is_ascii_digit()
            || left.is_ascii_digit() && right.is_ascii_lowercase();
        is_border.then(|| (format!(" {right}").into(), rest))
    })
}

fn with_suffixes_joined(text: &str) -> String {
    rewrite(text, |before, rest| {
        if !before.ends_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let rest = after_spaces(rest)?;
        SUFFIXES
            .iter()
            .any(|suffix| after_word(rest, suffix).is_some())
            .then_some(("".into(), rest))
    })
}

/// Makes `$2.07` of `$2 and ¢7`.
fn with_cents_joined(text: &str) -> String {
    rewrite(text, |_, start| {
        let rest = start.strip_prefix(CURRENCIES_WITH_CENTS)?;
        let (whole, rest) = split_while(rest, |c| c.is_ascii_digit());
        let amount = &start[..start.len() - rest.len()];
        let (cents, rest) = split_cents(rest.strip_prefix(" ¢").or(rest.strip_prefix(" and ¢"))?)?;
        (!whole.is_empty()).then(|| (format!("{amount}.{cents:02}").into(), rest))
    })
}

/// Makes `¢7` of `$0.07`. Any character passes for the point, and `$0.7` is `¢7` too.
fn with_lone_cents(text: &str) -> String {
    rewrite(text, |_, rest| {
        let (_, rest) = split_first(rest.strip_prefix(CURRENCIES_WITH_CENTS)?.strip_prefix('0')?)?;
        let (cents, rest) = split_cents(rest)?;
        Some((format!("¢{cents}").into(), rest))
    })
}

/// The one or two digits that are the text's first word, and what follows them.
fn split_cents(text: &str) -> Option<(u8, &str)> {
    let (word, rest) = split_while(text, is_in_word);
    Some((word.parse().ok().filter(|_| word.len() <= 2)?, rest))
}
