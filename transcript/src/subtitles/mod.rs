//! Subtitles: timed text as SRT or WebVTT.

mod grouping;
mod text;

use std::fmt::Write;

pub use grouping::cues_of_words;

/// No recording is this long, so a later time is in another unit or is a slip.
const LAST_SECOND: f64 = 1e8;

/// A format of subtitle files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SubtitleFormat {
    /// SubRip.
    Srt,
    /// WebVTT.
    Vtt,
}

/// A text, and when it is said.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cue {
    start_ms: u64,
    end_ms: u64,
    /// It is one line, with single spaces.
    text: String,
}

/// Times that no [`Cue`] can have.
#[derive(Debug, thiserror::Error)]
#[error("nothing can be said from {start} s to {end} s")]
pub struct BadTimes {
    start: f64,
    end: f64,
}

impl Cue {
    /// `start` and `end` are seconds after `offset`, which is seconds into the recording.
    ///
    /// # Errors
    /// If a time is negative or not finite, or the end is before the start.
    pub fn new(offset: f64, start: f64, end: f64, text: &str) -> Result<Self, BadTimes> {
        if !(0.0 <= start && start <= end && offset + end <= LAST_SECOND) {
            return Err(BadTimes { start, end });
        }
        let milliseconds = |seconds: f64| ((offset + seconds) * 1000.0).round() as u64;
        Ok(Self {
            start_ms: milliseconds(start),
            end_ms: milliseconds(end),
            text: text::one_line(text),
        })
    }
}

impl SubtitleFormat {
    /// That of its files.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Srt => "srt",
            Self::Vtt => "vtt",
        }
    }

    /// Puts the cues in order, and leaves out those that are repeated or have no text. Returns their file.
    pub fn render(self, cues: &mut Vec<Cue>) -> String {
        cues.retain(|cue| !cue.text.is_empty());
        // The sort is stable, so cues that start together stay in the order in which they were said.
        cues.sort_by_key(|cue| cue.start_ms);
        cues.dedup();
        let mut file = String::from(if self == Self::Vtt { "WEBVTT\n\n" } else { "" });
        for (number, cue) in (1..).zip(cues) {
            let start = self.time(cue.start_ms);
            // A cue must end after it starts.
            let end = self.time(cue.end_ms.max(cue.start_ms + 1));
            let text = match self {
                Self::Srt => text::for_srt(&cue.text),
                Self::Vtt => text::for_vtt(&cue.text),
            };
            _ = writeln!(file, "{number}\n{start} --> {end}\n{text}\n");
        }
        file
    }

    fn time(self, milliseconds: u64) -> String {
        let point = if self == Self::Srt { ',' } else { '.' };
        let seconds = milliseconds / 1000;
        let minutes = seconds / 60;
        let hours = minutes / 60;
        format!(
            "{hours:02}:{:02}:{:02}{point}{:03}",
            minutes % 60,
            seconds % 60,
            milliseconds % 1000
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn times_are_rounded_as_a_whole_and_go_past_a_day() {
        let mut cues = vec![
            Cue::new(360_000.0, 0.0, 0.0, "late").unwrap(),
            Cue::new(59.0, 0.9996, 2.5, " a\n\nb ").unwrap(),
            Cue::new(0.0, 0.0, 1.0, " ").unwrap(),
        ];
        assert_eq!(
            SubtitleFormat::Srt.render(&mut cues),
            "1\n00:01:00,000 --> 00:01:01,500\na b\n\n2\n100:00:00,000 --> 100:00:00,001\nlate\n\n"
        );
        for (start, end) in [(-1.0, 1.0), (2.0, 1.0), (f64::NAN, 1.0), (0.0, f64::INFINITY)] {
            assert!(Cue::new(0.0, start, end, "a").is_err());
        }
    }

    #[test]
    fn no_text_makes_a_line_a_cue_or_a_tag() {
        let pieces = ["\n", "\r", "\u{2028}", "\0", "-", "--", ">", "<", "i", "{", "\\", "&", " "];
        let mut random = Random::new(6);
        for _ in 0..2000 {
            let text = random.text(&pieces, 12) + "x";
            for (format, lines) in [(SubtitleFormat::Srt, 4), (SubtitleFormat::Vtt, 6)] {
                let file = format.render(&mut vec![Cue::new(0.0, 0.0, 1.0, &text).unwrap()]);
                assert_eq!(file.matches(['\n', '\r', '\u{2028}', '\0']).count(), lines, "{text:?}");
                assert_eq!(file.matches("-->").count(), 1, "{text:?}");
                assert!(!file.contains("<i"), "{text:?}");
            }
        }
    }
}
