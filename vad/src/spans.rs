//! Probabilities to spans of speech, by the rules of Silero's `get_speech_timestamps`.

use std::ops::Range;

use crate::activity::{Activity, SAMPLE_RATE, STEP};

const MILLISECOND: usize = SAMPLE_RATE / 1000;

/// What counts as speech. The defaults are Silero's, and lengths are in samples.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rules {
    /// Speech starts at this probability, and silence at 0.15 less.
    pub threshold: f64,
    /// Speech must last longer than this.
    pub min_speech: usize,
    /// Silence must last this long to end a span.
    pub min_silence: usize,
    /// Each span grows by this at both ends, but not beyond the middle of a pause.
    pub pad: usize,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            threshold: 0.5,
            min_speech: 250 * MILLISECOND,
            min_silence: 100 * MILLISECOND,
            pad: 30 * MILLISECOND,
        }
    }
}

impl Activity {
    /// The spans of speech, in order. They may touch, but never overlap.
    pub fn spans(&self, rules: &Rules) -> Vec<Range<usize>> {
        let bare = self.bare_spans(rules);
        let padded = |(index, span): (usize, &Range<usize>)| {
            let before = index.checked_sub(1).map(|previous| bare[previous].end);
            let after = bare.get(index + 1).map(|next| next.start);
            let room_before = before.map_or(span.start, |end| (span.start - end) / 2);
            let room_after = after.map_or(self.samples - span.end, |start| (start - span.end) / 2);
            span.start - rules.pad.min(room_before)..span.end + rules.pad.min(room_after)
        };
        bare.iter().enumerate().map(padded).collect()
    }

    fn bare_spans(&self, rules: &Rules) -> Vec<Range<usize>> {
        let silence_threshold = (rules.threshold - 0.15).max(0.01);
        let mut spans = Vec::new();
        let mut speech_since = None;
        let mut silence_since = None;
        for (now, &probability) in (0..self.samples).step_by(STEP).zip(&self.probabilities) {
            if f64::from(probability) >= rules.threshold {
                speech_since.get_or_insert(now);
                silence_since = None;
            } else if let Some(start) = speech_since
                && f64::from(probability) < silence_threshold
            {
                let end = *silence_since.get_or_insert(now);
                if now - end >= rules.min_silence {
                    spans.push(start..end);
                    speech_since = None;
                }
            }
        }
        spans.extend(speech_since.map(|start| start..self.samples));
        spans.retain(|span| span.len() > rules.min_speech);
        spans
    }
}
