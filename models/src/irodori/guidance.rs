//! Which velocities a step needs, and how it adds them up.

use std::ops::Range;

use super::settings::{Mode, Settings};

/// Where a request's rows lie in the context: its text's, and then any of its speaker's.
#[derive(Debug, Clone, Copy)]
pub(super) struct Conditions {
    pub(super) start: i64,
    pub(super) text: i64,
    pub(super) speaker: i64,
}

impl Conditions {
    pub(super) fn rows(self, [has_text, has_speaker]: [bool; 2]) -> Range<i64> {
        let middle = self.start + self.text;
        let end = if has_speaker { middle + self.speaker } else { middle };
        (if has_text { self.start } else { middle })..end
    }
}

/// How far a step moves away from the velocities that lack the text, the speaker and both.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Guidance([f64; 3]);

impl Guidance {
    pub(super) fn at(settings: &Settings, step: usize, time: f32) -> Self {
        let [text, speaker] = settings.guidance;
        Self(match settings.mode {
            _ if !settings.guided.contains(&time) => [0.0; 3],
            Mode::Joint => [0.0, 0.0, text.max(speaker)],
            Mode::Alternating if text.min(speaker) > 0.0 => {
                [[text, 0.0, 0.0], [0.0, speaker, 0.0]][step % 2]
            }
            Mode::Independent | Mode::Alternating => [text, speaker, 0.0],
        })
    }

    /// The context of each velocity that a request needs, with its weight. The weights sum to 1.
    pub(super) fn terms(self, conditions: Conditions) -> Vec<(Range<i64>, f64)> {
        let mut terms = vec![(conditions.rows([true, true]), 1.0)];
        for (kept, scale) in [[false, true], [true, false], [false, false]].into_iter().zip(self.0)
        {
            // With no speaker, dropping it changes nothing.
            if scale > 0.0 && conditions.rows(kept) != terms[0].0 {
                terms[0].1 += scale;
                terms.push((conditions.rows(kept), -scale));
            }
        }
        terms
    }
}
