//! Keeps a cue's text from being read as markup, or as another cue.

/// It has no width, and allows no line break.
const WORD_JOINER: char = '\u{2060}';

/// A blank line would end the cue, and some readers stop at a control character.
pub(super) fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ")
}

pub(super) fn for_vtt(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// SRT has no escapes, yet players act on HTML's tags and entities and on SubStation's codes. So an
/// invisible character goes into each of those, and into any arrow.
pub(super) fn for_srt(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for (place, c) in text.char_indices() {
        let rest = &text[place + c.len_utf8()..];
        let after_name =
            || rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '#');
        let opens_markup = match c {
            '<' | '{' | '\\' => true,
            '&' => after_name().starts_with(';'),
            '-' => rest.starts_with("->"),
            _ => false,
        };
        safe.push(c);
        safe.extend(opens_markup.then_some(WORD_JOINER));
    }
    safe
}
