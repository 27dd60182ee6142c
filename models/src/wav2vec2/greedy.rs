//! Greedy CTC decoding: from each frame's likeliest token to text and timed words.

use super::vocabulary::Vocabulary;
use crate::words::Word;

/// A frame's likeliest token.
#[derive(Debug, Clone, Copy)]
pub(super) struct Choice {
    pub(super) token: u32,
    pub(super) probability: f32,
}

/// The frames in a row that chose one token, other than the blank.
struct Run<'a> {
    spelling: &'a str,
    first: usize,
    choices: &'a [Choice],
}

fn runs<'a>(vocabulary: &'a Vocabulary, path: &'a [Choice]) -> impl Iterator<Item = Run<'a>> {
    let mut end = 0;
    path.chunk_by(|one, next| vocabulary.are_same(one.token as usize, next.token as usize))
        .filter_map(move |choices| {
            end += choices.len();
            let spelling = vocabulary.spelling(choices[0].token as usize)?;
            Some(Run { spelling, first: end - choices.len(), choices })
        })
}

pub(super) fn transcript(vocabulary: &Vocabulary, path: &[Choice]) -> String {
    vocabulary.finish(&runs(vocabulary, path).map(|run| run.spelling).collect::<String>())
}

/// A word lasts from its first letter's first frame to the end of its last letter's last. Its score
/// is the mean probability of its letters' frames.
pub(super) fn words(vocabulary: &Vocabulary, path: &[Choice], frames_per_s: f64) -> Vec<Word> {
    let word = |letters: &[Run<'_>]| {
        let (first, last) = (letters.first()?, letters.last()?);
        let choices = || letters.iter().flat_map(|run| run.choices);
        let total: f64 = choices().map(|choice| f64::from(choice.probability)).sum();
        Some(Word {
            word: vocabulary.finish(&letters.iter().map(|run| run.spelling).collect::<String>()),
            start: first.first as f64 / frames_per_s,
            end: (last.first + last.choices.len()) as f64 / frames_per_s,
            score: total / choices().count() as f64,
        })
    };
    let runs: Vec<Run<'_>> = runs(vocabulary, path).collect();
    runs.split(|run| vocabulary.is_space(run.spelling)).filter_map(word).collect()
}
