//! Word and character error rates, and the counts that they come from.

mod alignment;
mod distance;

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::AddAssign;

use crate::characters::is_space;
use crate::normalize::Normalizer;

/// What is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Unit {
    /// The stretches between spaces.
    Word,
    /// Code points, with the spaces between words.
    Character,
}

/// How hypotheses differ from their references. Those of several pairs add up to the corpus's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ErrorCounts {
    /// The units that are right.
    pub hits: u64,
    /// The references' units that have another in their place.
    pub substitutions: u64,
    /// The references' units that are missing.
    pub deletions: u64,
    /// The hypotheses' units that stand for none of the references'.
    pub insertions: u64,
    /// The pairs of texts.
    pub rows: u64,
}

impl ErrorCounts {
    /// The counts of one pair. Of the alignments with the fewest errors, it takes the one that jiwer does.
    pub fn of(reference: &str, hypothesis: &str, unit: Unit, normalizer: Normalizer) -> Self {
        let [reference, hypothesis] = symbols([reference, hypothesis], unit, normalizer);
        let edits = alignment::edits(&reference, &hypothesis);
        // The lengths tell how the other errors divide.
        let deletions = (edits.all + reference.len() - edits.substitutions - hypothesis.len()) / 2;
        Self {
            hits: (reference.len() - edits.substitutions - deletions) as u64,
            substitutions: edits.substitutions as u64,
            deletions: deletions as u64,
            insertions: (edits.all - edits.substitutions - deletions) as u64,
            rows: 1,
        }
    }

    /// The errors for each unit of the references. If those are empty, it is the number of insertions.
    pub fn rate(&self) -> f64 {
        let errors = self.substitutions + self.deletions + self.insertions;
        errors as f64 / (self.hits + self.substitutions + self.deletions).max(1) as f64
    }
}

impl AddAssign for ErrorCounts {
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.substitutions += other.substitutions;
        self.deletions += other.deletions;
        self.insertions += other.insertions;
        self.rows += other.rows;
    }
}

/// The [`ErrorCounts::rate`] of one pair, which takes less work than its counts.
pub fn error_rate(reference: &str, hypothesis: &str, unit: Unit, normalizer: Normalizer) -> f64 {
    let [reference, hypothesis] = symbols([reference, hypothesis], unit, normalizer);
    distance::distance(&reference, &hypothesis) as f64 / reference.len().max(1) as f64
}

/// Each text's units, as numbers from 0 that are equal where the units are.
fn symbols(texts: [&str; 2], unit: Unit, normalizer: Normalizer) -> [Vec<u32>; 2] {
    let texts = texts.map(|text| normalizer.apply(text));
    let texts = texts.each_ref();
    match unit {
        Unit::Word => numbered(texts.map(|text| normalizer.words(text))),
        Unit::Character => numbered(texts.map(|text| text.trim_matches(is_space).chars())),
    }
}

fn numbered<T: Hash + Eq>(texts: [impl IntoIterator<Item = T>; 2]) -> [Vec<u32>; 2] {
    let mut numbers = HashMap::new();
    let mut number = |unit| {
        let next = numbers.len() as u32;
        *numbers.entry(unit).or_insert(next)
    };
    texts.map(|units| units.into_iter().map(&mut number).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn wer(reference: &str, hypothesis: &str) -> f64 {
        error_rate(reference, hypothesis, Unit::Word, Normalizer::Plain)
    }

    #[test]
    fn only_differences_of_words_count() {
        assert_eq!(
            wer("DON'T STOP THE WELL KNOWN CAFÉ", " Don’t stop—the well-known cafe\u{301}!"),
            0.0
        );
        assert_eq!(wer("İyi STRASSE", "iyi straße"), 0.0);
        assert_eq!(wer("a b c d", "a x c"), 0.5);
        assert_eq!(wer("a", "x a y z"), 3.0);
        assert_eq!([wer("", ""), wer("...", "a b"), wer("a b", "")], [0.0, 2.0, 1.0]);
        assert_eq!(wer("雨の音だ", "雨の声だ。"), 0.25);
        assert_eq!(wer("新しいiPhoneだ", "新しい iPad だ"), 0.2);
        assert_eq!(wer("नमस्ते दुनिया।", "नमस्ते दुनिय"), 0.5);
    }

    #[test]
    fn punctuation_leaves_no_space_in_a_script_without_them() {
        let cer = |a, b| error_rate(a, b, Unit::Character, Normalizer::Plain);
        assert_eq!(cer("雨の音だ", "雨の、声だ。"), 0.25);
        assert_eq!(cer("a bc", "a, b c"), 0.25);
    }

    #[test]
    fn the_counts_account_for_both_texts_and_give_the_rate() {
        let mut random = Random::new(3);
        for _ in 0..500 {
            let [reference, hypothesis] = [(); 2].map(|()| random.text(&["a", "b", "c"], 90));
            let counts =
                ErrorCounts::of(&reference, &hypothesis, Unit::Character, Normalizer::None);
            let paired = counts.hits + counts.substitutions;
            assert_eq!(paired + counts.deletions, reference.len() as u64);
            assert_eq!(paired + counts.insertions, hypothesis.len() as u64);
            let rate = error_rate(&reference, &hypothesis, Unit::Character, Normalizer::None);
            assert_eq!(counts.rate(), rate);
        }
    }
}
