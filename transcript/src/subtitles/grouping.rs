//! Joins timed words into cues that can be read at a glance.

use super::Cue;
use crate::characters::is_unspaced;

/// Players show this as two lines. A character of a script without spaces counts twice.
const MOST_COLUMNS: usize = 84;
const LONGEST_MS: u64 = 7000;
const LONGEST_PAUSE_MS: u64 = 1000;
/// A full stop ends only a cue of this width, so that "Mr." and "Yes." don't flash by alone.
const LEAST_SENTENCE_COLUMNS: usize = 20;
const SENTENCE_ENDS: [char; 8] = ['.', '?', '!', '。', '？', '！', '।', '؟'];

/// The words must be in the order in which they were said.
pub fn cues_of_words(words: impl IntoIterator<Item = Cue>) -> Vec<Cue> {
    let mut cues: Vec<Cue> = Vec::new();
    for word in words.into_iter().filter(|word| !word.text.is_empty()) {
        match cues.last_mut().filter(|cue| has_room(cue, &word)) {
            Some(cue) => {
                if !cue.text.ends_with(needs_no_space) && !word.text.starts_with(needs_no_space) {
                    cue.text.push(' ');
                }
                cue.text += &word.text;
                cue.end_ms = cue.end_ms.max(word.end_ms);
            }
            None => cues.push(word),
        }
    }
    cues
}

fn has_room(cue: &Cue, word: &Cue) -> bool {
    let width = columns(&cue.text);
    let ends_sentence = width >= LEAST_SENTENCE_COLUMNS && cue.text.ends_with(SENTENCE_ENDS);
    !ends_sentence
        && width + 1 + columns(&word.text) <= MOST_COLUMNS
        && (cue.start_ms..=cue.end_ms + LONGEST_PAUSE_MS).contains(&word.start_ms)
        && word.end_ms <= cue.start_ms + LONGEST_MS
}

/// The punctuation of Chinese and Japanese, and the long vowel mark, belong to no one script.
fn needs_no_space(c: char) -> bool {
    is_unspaced(c) || matches!(c, '\u{3001}'..='\u{30ff}' | '\u{ff01}'..='\u{ff65}')
}

fn columns(text: &str) -> usize {
    text.chars().map(|c| 1 + usize::from(needs_no_space(c))).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn scripts_without_spaces_get_none() {
        let words = ["コ", "ー", "ヒー", "、", "OK", "then"];
        let cues = cues_of_words(words.map(|word| Cue::new(0.0, 0.0, 1.0, word).unwrap()));
        assert_eq!(cues, [Cue::new(0.0, 0.0, 1.0, "コーヒー、OK then").unwrap()]);
    }

    #[test]
    fn every_word_is_shown_while_it_is_said_in_a_cue_within_the_limits() {
        let mut random = Random::new(7);
        let mut end_ms = 0;
        let mut word = |_| {
            let start_ms = end_ms + (random.below(1500) >> random.below(12)) as u64;
            end_ms = start_ms + random.below(900) as u64;
            Cue { start_ms, end_ms, text: format!("w{}", random.text(&["a", "bc", "def", "."], 5)) }
        };
        let words = Vec::from_iter((0..3000).map(&mut word));
        let cues = cues_of_words(words.clone());
        assert!(cues.len() < words.len() / 3);
        let mut rest = &words[..];
        for cue in cues {
            let own;
            (own, rest) = rest.split_at(cue.text.split(' ').count());
            assert!(cue.text.split(' ').eq(own.iter().map(|word| &word.text)));
            assert_eq!((cue.start_ms, cue.end_ms), (own[0].start_ms, own[own.len() - 1].end_ms));
            assert!(cue.text.len() <= MOST_COLUMNS && cue.end_ms - cue.start_ms <= LONGEST_MS);
            assert!(own.windows(2).all(|two| two[1].start_ms - two[0].end_ms <= LONGEST_PAUSE_MS));
        }
        assert!(rest.is_empty());
    }
}
