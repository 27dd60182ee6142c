//! Properties of the cutting, on seeded random recordings, and its choices on plain ones.

use std::ops::Range;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::Limits;
use crate::activity::{Activity, SAMPLE_RATE, STEP};
use crate::spans::Rules;

const SPEECH: (f32, f32) = (0.99, 1e-2);
/// The detector is still sure of speech, but it is quiet.
const BETWEEN_WORDS: (f32, f32) = (0.97, 1e-5);
const SILENCE: (f32, f32) = (0.01, 1e-7);

/// Each stretch has a probability and a power, and lasts so many steps.
fn recording(stretches: &[((f32, f32), usize)]) -> Activity {
    let steps = stretches.iter().flat_map(|&(values, steps)| std::iter::repeat_n(values, steps));
    let (probabilities, powers): (Vec<f32>, Vec<f32>) = steps.unzip();
    Activity { samples: probabilities.len() * STEP, probabilities, powers }
}

fn limits(min_seconds: usize, max_seconds: usize) -> Limits {
    let [min, max, max_pause] = [min_seconds, max_seconds, 2].map(|it| it * SAMPLE_RATE);
    Limits { min, max, max_pause }
}

/// The pieces, in steps, with no padding.
fn cut_in_steps(activity: &Activity, limits: Limits) -> Vec<(usize, usize)> {
    let spans = activity.spans(&Rules { pad: 0, ..Rules::default() });
    activity.cut(&spans, &limits).iter().map(|it| (it.start / STEP, it.end / STEP)).collect()
}

struct Case {
    activity: Activity,
    spans: Vec<Range<usize>>,
    limits: Limits,
}

fn cases() -> impl Iterator<Item = Case> {
    (0..600).map(|seed| {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut below = |end: usize| random.next_u32() as usize % end;
        let mut stretches = Vec::new();
        for _ in 0..below(60) {
            let values =
                [SPEECH, SPEECH, BETWEEN_WORDS, SILENCE, (0.4, 1e-3), (1.0, 0.0)][below(6)];
            let longest = [4, 30, 100, 900][below(4)];
            stretches.push((values, 1 + below(longest)));
        }
        let mut activity = recording(&stretches);
        activity.samples = activity.samples.saturating_sub(below(STEP));
        let rules = Rules { pad: below(4000), min_silence: below(8000), ..Rules::default() };
        let min = [0, below(SAMPLE_RATE), below(10 * SAMPLE_RATE)][below(3)];
        let max =
            min + Limits::NARROWEST + [0, below(SAMPLE_RATE), below(30 * SAMPLE_RATE)][below(3)];
        let limits = Limits { min, max, max_pause: below(3 * SAMPLE_RATE) };
        Case { spans: activity.spans(&rules), activity, limits }
    })
}

fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}

fn overlap(spans: &[Range<usize>], piece: &Range<usize>) -> usize {
    spans.iter().map(|span| (span.start.max(piece.start)..span.end.min(piece.end)).len()).sum()
}

#[test]
fn pieces_are_in_order_within_limits_and_start_and_end_on_speech() {
    let mut count = 0;
    for Case { activity, spans, limits } in cases() {
        let pieces = activity.cut(&spans, &limits);
        count += pieces.len();
        for ranges in [&spans, &pieces] {
            assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!(ranges.iter().all(|it| it.start < it.end && it.end <= activity.samples));
        }
        let is_speech = |sample| spans.iter().any(|span| span.contains(&sample));
        for piece in &pieces {
            assert!((limits.min..=limits.max).contains(&piece.len()), "{piece:?} in {limits:?}");
            assert!(is_speech(piece.start) && is_speech(piece.end - 1));
            let pauses = spans.windows(2).map(|pair| pair[0].end..pair[1].start);
            let mut inside = pauses.filter(|pause| piece.contains(&pause.start));
            assert!(inside.all(|pause| pause.len() <= limits.max_pause));
        }
    }
    assert!(count > 10_000);
}

#[test]
fn with_no_minimum_nothing_is_lost_or_joined_and_only_long_spans_are_split() {
    for Case { activity, spans, limits } in cases() {
        let max = limits.max - limits.min;
        let pieces = activity.cut(&spans, &Limits { min: 0, max, ..limits });
        assert_eq!(total(&pieces), total(&spans));
        assert!(pieces.iter().all(|piece| overlap(&spans, piece) == piece.len()));
        assert!(spans.iter().filter(|span| span.len() <= max).all(|span| pieces.contains(span)));
    }
}

#[test]
fn with_room_to_choose_little_is_lost_of_spans_that_are_long_enough() {
    for Case { activity, spans, limits } in cases() {
        let limits = Limits { max: limits.max + 2 * limits.min + SAMPLE_RATE, ..limits };
        let pieces = activity.cut(&spans, &limits);
        let long_enough = Vec::from_iter(spans.iter().filter(|it| it.len() >= limits.min).cloned());
        let kept: usize = pieces.iter().map(|piece| overlap(&spans, piece)).sum();
        // A second at most is given up to spare each cut inside a span.
        let most_cuts: usize = long_enough.iter().map(|it| 2 * ((it.len() - 1) / limits.max)).sum();
        assert!(kept + most_cuts * SAMPLE_RATE >= total(&long_enough), "{limits:?}");
    }
}

#[test]
fn windows_hold_all_the_speech_and_are_as_full_as_their_order_allows() {
    for Case { activity, spans, limits } in cases() {
        let windows = activity.pack(&spans, limits.max);
        assert_eq!(windows.concat(), activity.cut(&spans, &Limits::at_most(limits.max)));
        assert!(windows.iter().all(|window| (1..=limits.max).contains(&total(window))));
        assert!(windows.windows(2).all(|pair| total(&pair[0]) + pair[1][0].len() > limits.max));
    }
}

#[test]
fn a_short_span_is_joined_across_the_shorter_of_its_pauses() {
    let with_pauses = |first, second| {
        let stretches =
            [(SPEECH, 200), (SILENCE, first), (SPEECH, 30), (SILENCE, second), (SPEECH, 200)];
        cut_in_steps(&recording(&stretches), limits(3, 30))
    };
    assert_eq!(with_pauses(10, 20), [(0, 240), (260, 460)]);
    assert_eq!(with_pauses(20, 10), [(0, 200), (220, 460)]);
    assert_eq!(with_pauses(70, 70), [(0, 200), (370, 570)]);
}

#[test]
fn a_long_span_is_split_between_words_and_at_the_longest_gap() {
    let stretches = [
        (SPEECH, 100),
        (BETWEEN_WORDS, 2),
        (SPEECH, 100),
        (BETWEEN_WORDS, 5),
        (SPEECH, 60),
        (BETWEEN_WORDS, 1),
        (SPEECH, 100),
    ];
    assert_eq!(cut_in_steps(&recording(&stretches), limits(0, 10)), [(0, 204), (204, 368)]);
}

#[test]
fn a_word_is_not_broken_to_save_a_short_span() {
    let stretches = [(SPEECH, 25), (SILENCE, 10), (SPEECH, 140)];
    assert_eq!(cut_in_steps(&recording(&stretches), limits(3, 5)), [(35, 175)]);
}
