//! Rewrites a text, so that two ways of writing the same speech compare equal.

mod english;
mod markup;
mod plain;
mod rewrite;

use std::borrow::Cow;
use std::str::FromStr;

use icu_normalizer::ComposingNormalizerBorrowed;

use crate::characters::tokens;

/// A way of normalizing text. `docs/scoring.md` has each one's rules.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Normalizer {
    /// Drops case and punctuation, in any language.
    #[default]
    Plain,
    /// Whisper's for English, which also settles numbers, contractions and spelling.
    English,
    /// Whisper's for other languages.
    Basic,
    /// Leaves the text as it is.
    None,
}

/// A name that is no [`Normalizer`]'s.
#[derive(Debug, thiserror::Error)]
#[error("there is no normalizer {0:?}; choose 'plain', 'english', 'basic' or 'none'")]
pub struct UnknownNormalizer(String);

impl FromStr for Normalizer {
    type Err = UnknownNormalizer;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "plain" => Ok(Self::Plain),
            "english" => Ok(Self::English),
            "basic" => Ok(Self::Basic),
            "none" => Ok(Self::None),
            _ => Err(UnknownNormalizer(name.chars().take(100).collect())),
        }
    }
}

impl Normalizer {
    /// The normalized text. Unless it is left as it is, it has single spaces, and none at its ends.
    pub fn apply(self, text: &str) -> Cow<'_, str> {
        match self {
            Self::Plain => plain::normalize(text).into(),
            Self::English => single_spaced(&english::normalize(text)).into(),
            Self::Basic => single_spaced(&basic(text)).into(),
            Self::None => text.into(),
        }
    }

    /// The words of a text that it has normalized.
    pub(crate) fn words(self, text: &str) -> Vec<&str> {
        match self {
            Self::Plain => plain::words(text).collect(),
            _ => tokens(text).collect(),
        }
    }
}

fn basic(text: &str) -> String {
    let text = markup::without_asides(&text.to_lowercase());
    let text = ComposingNormalizerBorrowed::new_nfkc().normalize(&text);
    // Normalizing can bring capitals back, as those of ™.
    text.replace(markup::is_symbol, " ").to_lowercase()
}

fn single_spaced(text: &str) -> String {
    Vec::from_iter(tokens(text)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn english_settles_numbers_contractions_and_spelling() {
        let cases = [
            ("Mr. Grey won't pay twenty-one dollars.", "mister gray will not pay $21"),
            ("Um, it's [noise] two and a half per cent (roughly)", "it is 2.5%"),
            ("nineteen eighty four, the thirty-second", "1984 the 32nd"),
            ("three million two hundred and five thousand", "3205000"),
            ("double oh seven; 1,200.50", "007 1200.50"),
            (
                "She'd been travelling to organise the cafés",
                "she had been traveling to organize the cafes",
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(Normalizer::English.apply(text), expected);
        }
    }

    #[test]
    fn any_text_comes_out_with_single_spaces_and_no_brackets() {
        let pieces = Vec::from_iter(
            " | | |\n|'|.|,|$|¢|%|(|)|[|>|0|1|٣|é|\u{301}|雨|s|st|one |oh |point |decillion |and a half|cents|minus "
                .split('|'),
        );
        let mut random = Random::new(1);
        for _ in 0..3000 {
            let text = random.text(&pieces, 20);
            for normalizer in [Normalizer::Plain, Normalizer::English, Normalizer::Basic] {
                let normalized = normalizer.apply(&text);
                assert_eq!(normalized, single_spaced(&normalized), "{text:?}");
                assert!(!normalized.contains(['(', ')', '[', '>', ',', '\'']), "{text:?}");
            }
        }
    }
}
