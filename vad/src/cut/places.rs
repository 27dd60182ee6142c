//! The places where speech may be cut, and what a cut costs at each.

use std::ops::Range;

use crate::activity::{Activity, SAMPLE_RATE, STEP};

/// Inside a span, only the best step of so many is a place, which saves memory.
const STEPS_PER_PLACE: usize = 4;
/// A step is judged with its neighbours, so that a pause beats the brief closure of a consonant.
const SMOOTHING: [f64; 5] = [0.1, 0.25, 0.3, 0.25, 0.1];
/// A step this far below its span's mean power is as quiet as can be.
const SILENT_DB: f64 = 40.0;
/// A longer pause, in seconds, is no better a place to cut.
const LONGEST_PAUSE: f64 = 5.0;
/// It keeps the gain from any pause below the cost of the least loss of speech.
const PAUSE_WEIGHT: f64 = 1e-4;

/// A place where one piece may end, and the next may start.
pub(super) struct Place {
    pub(super) end: usize,
    pub(super) start: usize,
    /// In seconds of lost speech. It is below 0 at a pause, so spans are joined only for need.
    pub(super) cost: f64,
}

/// The places in a run of spans, from its start to its end, for pieces of `max` samples at most.
pub(super) fn places(activity: &Activity, spans: &[Range<usize>], max: usize) -> Vec<Place> {
    // A cut in mid-word must cost less than a piece holds, or leaving it all out would be cheaper.
    let worst_cost = seconds(max / 4).min(1.0);
    // A span's own ends are quiet too, but a cut there would only make a sliver.
    let margin = (max / 4).min(SAMPLE_RATE / 2);
    let mut places = vec![Place { end: spans[0].start, start: spans[0].start, cost: 0.0 }];
    for (index, span) in spans.iter().enumerate() {
        let steps = (span.start + margin).div_ceil(STEP)..span.end.saturating_sub(margin) / STEP;
        let mean_power = mean_power(activity, span);
        for first in steps.clone().step_by(STEPS_PER_PLACE) {
            let group = first..steps.end.min(first + STEPS_PER_PLACE);
            let harms = group.map(|step| (step, harm(activity, step, mean_power)));
            places.extend(harms.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(step, harm)| {
                let middle = step * STEP + STEP / 2;
                Place { end: middle, start: middle, cost: worst_cost * harm }
            }));
        }
        let start = spans.get(index + 1).map_or(span.end, |next| next.start);
        // Squaring makes one long pause worth more than several short ones.
        let pause = seconds(start - span.end + STEP).min(LONGEST_PAUSE);
        places.push(Place { end: span.end, start, cost: -PAUSE_WEIGHT * pause * pause });
    }
    places
}

fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}

fn mean_power(activity: &Activity, span: &Range<usize>) -> f64 {
    let powers = activity.powers.get(span.start / STEP..span.end / STEP).unwrap_or_default();
    powers.iter().map(|&power| f64::from(power)).sum::<f64>() / powers.len().max(1) as f64
}

/// How likely a cut in this step is to break a word, from 0.1 to 1.
///
/// The detector stays sure of speech through the gaps between words, so loudness counts too.
fn harm(activity: &Activity, step: usize, mean_power: f64) -> f64 {
    let smoothed = |values: &[f32]| -> f64 {
        let around = values.iter().skip(step.saturating_sub(SMOOTHING.len() / 2));
        around.zip(SMOOTHING).map(|(&value, weight)| f64::from(value) * weight).sum()
    };
    let ratio = smoothed(&activity.powers) / mean_power.max(f64::MIN_POSITIVE);
    let loudness = (1.0 + 10.0 * ratio.log10() / SILENT_DB).clamp(0.0, 1.0);
    0.1 + 0.3 * smoothed(&activity.probabilities) + 0.6 * loudness
}
