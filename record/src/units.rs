//! Numbers and text as people read them.

/// With thousands separators, and a decimal where a small number needs one.
pub fn number(value: f64) -> String {
    if value.abs() < 99.95 {
        return format!("{value:.1}");
    }
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{}", count(value.abs().round() as u64))
}

/// With thousands separators.
pub fn count(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

/// `1 row`, `2 rows`.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// In the unit that suits the value, such as `250 ms`.
pub fn seconds(value: f64) -> String {
    match value {
        ..1e-3 => format!("{} µs", number(value * 1e6)),
        ..1.0 => format!("{} ms", number(value * 1e3)),
        _ => format!("{} s", number(value)),
    }
}

/// In decimal units, such as `64 MB`.
pub fn bytes(value: u64) -> String {
    match value {
        0..1_000_000 => format!("{:.0} kB", value as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.0} MB", value as f64 / 1e6),
        _ => format!("{:.1} GB", value as f64 / 1e9),
    }
}

/// Escapes control characters, so that a file's name can't drive the terminal.
pub fn printable(text: &str) -> String {
    escaped(text, is_unprintable)
}

/// The same, for text that keeps its tabs and line breaks. A lone carriage return is no line break.
pub fn printable_lines(text: &str) -> String {
    let needs_escape = |character| !matches!(character, '\t' | '\n') && is_unprintable(character);
    let parts: Vec<String> = text.split("\r\n").map(|part| escaped(part, needs_escape)).collect();
    parts.join("\r\n")
}

/// Beside the control characters, these are the marks that break a line or reverse what follows.
fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaped(text: &str, needs_escape: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match needs_escape(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_get_units_and_separators() {
        assert_eq!(
            [9.96, 99.96, 1_002_003.4, -1234.0].map(number),
            ["10.0", "100", "1,002,003", "-1,234"]
        );
        assert_eq!([2e-5, 0.25, 3.0].map(seconds), ["20.0 µs", "250 ms", "3.0 s"]);
        assert_eq!([147_200, 64_000_000, 2_500_000_000].map(bytes), ["147 kB", "64 MB", "2.5 GB"]);
        assert_eq!(printable("é\u{1b}[2J\n"), "é\\u{1b}[2J\\n");
        assert_eq!(printable_lines("a\tb\r\nc\rd\n\0"), "a\tb\r\nc\\rd\n\\u{0}");
    }
}
