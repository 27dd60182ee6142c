//! Drops hesitations, and writes contractions and titles in full.

use crate::characters::{is_in_word, is_space};
use crate::normalize::rewrite::{after_word, rewrite, rewrite_words, split_while};

/// Contractions that the endings below would get wrong.
const IRREGULAR: [(&str, &str); 7] = [
    ("won't", "will not"),
    ("can't", "can not"),
    ("let's", "let us"),
    ("ain't", "aint"),
    ("y'all", "you all"),
    ("i'ma", "i am going to"),
    ("ma'am", "madam"),
];

/// They are replaced in this order, since a participle shows what `'s` and `'d` stand for.
const ENDINGS: [(&str, &str); 14] = [
    ("'d been", " had been"),
    ("'s been", " has been"),
    ("'d gone", " had gone"),
    ("'s gone", " has gone"),
    ("'d done", " had done"),
    ("'s got", " has got"),
    ("n't", " not"),
    ("'re", " are"),
    ("'s", " is"),
    ("'d", " would"),
    ("'ll", " will"),
    ("'t", " not"),
    ("'ve", " have"),
    ("'m", " am"),
];

/// The text must be in lower case. Only the ASCII apostrophe makes a contraction.
pub(super) fn expand(text: &str) -> String {
    let text = rewrite_words(text, |word| is_hesitation(word).then_some(""));
    let mut text = with_apostrophes_joined(&text);
    for (short, long) in IRREGULAR {
        text = replace(text, short, long, |before| !before.ends_with(is_in_word));
    }
    text = rewrite_words(&text, in_full);
    for (short, long) in ENDINGS {
        text = replace(text, short, long, |_| true);
    }
    text
}

fn is_hesitation(word: &str) -> bool {
    matches!(word, "hmm" | "mhm" | "mm" | "mmm" | "uh" | "um")
}

fn with_apostrophes_joined(text: &str) -> String {
    rewrite(text, |before, rest| {
        if before.ends_with(is_space) {
            return None;
        }
        let (_, rest) = split_while(rest, is_space);
        Some(("'".into(), rest.strip_prefix('\'')?))
    })
}

/// Replaces `short` wherever a word ends with it, and it `may_follow` the text before.
fn replace(text: String, short: &str, long: &'static str, may_follow: fn(&str) -> bool) -> String {
    if !text.contains(short) {
        return text;
    }
    rewrite(&text, |before, rest| {
        let rest = after_word(rest, short)?;
        may_follow(before).then_some((long.into(), rest))
    })
}

/// A title ends with a space, which parts it from an apostrophe or a full stop.
fn in_full(word: &str) -> Option<&'static str> {
    Some(match word {
        "coulda" => "could have",
        "gonna" => "going to",
        "gotta" => "got to",
        "imma" => "i am going to",
        "shoulda" => "should have",
        "wanna" => "want to",
        "woulda" => "would have",

        "ald" => "alderman ",
        "assoc" => "associate ",
        "asst" => "assistant ",
        "capt" => "captain ",
        "col" => "colonel ",
        "dr" => "doctor ",
        "esq" => "esquire ",
        "gen" => "general ",
        "gov" => "governor ",
        "hon" => "honorable ",
        "jr" => "junior ",
        "lt" => "lieutenant ",
        "mr" => "mister ",
        "mrs" => "missus ",
        "pres" => "president ",
        "prof" => "professor ",
        "rep" => "representative ",
        "rev" => "reverend ",
        "sen" => "senator ",
        "sr" => "senior ",
        "st" => "saint ",
        _ => return None,
    })
}
