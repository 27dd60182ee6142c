//! A row's columns, put together from windows that end in any order.

use std::collections::BTreeMap;

use pipeline_stage::protocol::{Chunk, ValueKind};
use serde_json::json;

use super::attempts::{Attempt, Outcome};
use super::log_mel::RATE;
use super::quality::Flaw;
use super::segments::Segment;
use super::settings::Settings;
use super::speech::Span;
use super::window::Origin;
use super::{Whisper, grouping};
use crate::words::{self, Word};

const TRANSCRIPT: &str = "transcript";
const LANGUAGE: &str = "language";
const SEGMENTS: &str = "segments";
const SCORES: [&str; 4] = ["avg_logprob", "no_speech_prob", "compression_ratio", "language_prob"];
/// A word that seems longer has taken in a pause. OpenAI's code allows no more either.
const MAX_WORD_S: f64 = 1.4;

pub(super) fn outputs(settings: &Settings) -> Vec<(String, ValueKind)> {
    let texts =
        [TRANSCRIPT, LANGUAGE].into_iter().chain(settings.gives_segments.then_some(SEGMENTS));
    let mut outputs = Vec::from_iter(texts.map(|name| (name.into(), ValueKind::Text)));
    outputs.extend(settings.alignment_heads.as_ref().map(|_| words::output()));
    outputs.extend(SCORES.map(|name| (name.into(), ValueKind::Float)));
    outputs
}

/// To the 10 ms of a frame.
fn seconds(samples: usize) -> f64 {
    (samples * 100 / RATE as usize) as f64 / 100.0
}

/// What a row's warning may say of some of its windows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Doubt {
    CutOff(usize),
    Flawed(Flaw),
    OnlyWhisperHeard,
    OnlyDetectorHeard,
}

struct Part {
    place: Span,
    text: String,
    words: Vec<Word>,
}

/// What a window that has text adds to the row's scores.
struct Share {
    tokens: f64,
    avg_logprob: f64,
    compression_ratio: f64,
    language_prob: Option<f64>,
}

/// Everything is kept by its place, so that no result depends on which window ended first.
#[derive(Default)]
pub(super) struct Transcript {
    /// By where each starts, where its window starts, and its first token.
    parts: BTreeMap<[usize; 3], Part>,
    /// By where each window starts, and its length.
    shares: BTreeMap<[usize; 2], Share>,
    no_speech_prob: Option<f64>,
    /// Where the windows start that each is about.
    doubts: BTreeMap<Doubt, Vec<usize>>,
}

impl Transcript {
    /// Takes a window's scores, and what is doubtful about it.
    pub(super) fn add_window(&mut self, model: &Whisper, outcome: &Outcome) {
        let Outcome { window, opening, has_voice, text, .. } = outcome;
        let earlier = self.no_speech_prob.unwrap_or(f64::NAN);
        self.no_speech_prob = Some(earlier.min(opening.no_speech_prob));
        if window.origin == Origin::Doubtful {
            return;
        }
        let mut doubt = |doubt| self.doubts.entry(doubt).or_default().push(window.start());
        let Some(Attempt { tokens, logprobs, has_ended, scores, flaw, .. }) = text else {
            return if *has_voice == Some(true) {
                doubt(Doubt::OnlyDetectorHeard)
            };
        };
        let doubts = [
            (!has_ended && model.settings.may_end).then_some(Doubt::CutOff(tokens.len())),
            flaw.map(Doubt::Flawed),
            (*has_voice == Some(false)).then_some(Doubt::OnlyWhisperHeard),
        ];
        doubts.into_iter().flatten().for_each(doubt);
        let share = Share {
            tokens: logprobs.len() as f64,
            avg_logprob: scores.avg_logprob,
            compression_ratio: scores.compression_ratio,
            language_prob: opening.language_prob,
        };
        self.shares.insert([window.start(), window.len()], share);
    }

    /// Takes one segment of a window's text, which lies at `place` in the row.
    pub(super) fn add_segment(
        &mut self,
        model: &Whisper,
        outcome: &Outcome,
        segment: &Segment,
        place: Span,
    ) {
        let Some(attempt) = &outcome.text else { return };
        let text = model.vocabulary.text(&attempt.tokens[segment.tokens.clone()]);
        let mut words = Vec::new();
        if !outcome.token_ends.is_empty() {
            words = timed_words(model, outcome, attempt, segment);
        }
        // The first word of a window is always timed from the window's start.
        if let Some(first) = words.first_mut().filter(|_| outcome.window.origin != Origin::InOrder)
        {
            first.start = first.start.max(seconds(place.start)).min(first.end);
        }
        let key = [
            outcome.window.place(segment.frames.start),
            outcome.window.start(),
            segment.tokens.start,
        ];
        self.parts.insert(key, Part { place, text, words });
    }

    /// `language` is the row's, unless it was to be detected and there was no speech.
    pub(super) fn into_chunk(self, model: &Whisper, language: Option<i64>, is_long: bool) -> Chunk {
        let Whisper { vocabulary, settings, .. } = model;
        let mut chunk = Chunk { is_last: true, warning: self.warning(is_long), ..Chunk::default() };
        let mut set = |name: &str, value| chunk.values.insert(name.into(), value);
        let text = String::from_iter(self.parts.values().map(|part| part.text.as_str()));
        set(TRANSCRIPT, text.trim().into());
        let code = language.and_then(|token| vocabulary.language_code(token));
        set(LANGUAGE, json!(code.or(settings.task.is_none().then_some("en"))));
        if settings.gives_segments {
            let segment = |Part { place, text, .. }: &Part| json!({"start": seconds(place.start), "end": seconds(place.end), "text": text.trim()});
            set(
                SEGMENTS,
                json!(Vec::from_iter(self.parts.values().map(segment))).to_string().into(),
            );
        }
        if settings.alignment_heads.is_some() {
            set(words::COLUMN, json!(Vec::from_iter(self.parts.values().flat_map(|it| &it.words))));
        }
        let shares = || self.shares.values();
        let mean = |of_share: fn(&Share) -> Option<f64>| {
            let weighted = shares().map(|share| Some(of_share(share)? * share.tokens));
            let tokens = shares().map(|share| share.tokens).reduce(|sum, more| sum + more)?;
            Some(weighted.sum::<Option<f64>>()? / tokens)
        };
        let scores = [
            mean(|share| Some(share.avg_logprob)),
            self.no_speech_prob,
            shares().map(|share| share.compression_ratio).reduce(f64::max),
            mean(|share| share.language_prob),
        ];
        for (name, score) in SCORES.into_iter().zip(scores) {
            set(name, json!(score));
        }
        chunk
    }

    fn warning(&self, is_long: bool) -> Option<String> {
        let sentence = |(doubt, starts): (&Doubt, &Vec<usize>)| {
            let what = match doubt {
                Doubt::CutOff(limit) => {
                    format!("the transcript was cut off at the limit of {limit} tokens")
                }
                Doubt::Flawed(Flaw::Repetitive) => "the transcript repeats itself".into(),
                Doubt::Flawed(Flaw::Improbable) => "the transcript is improbable".into(),
                Doubt::OnlyWhisperHeard => {
                    "the voice detector heard no speech, so the text is sung, masked or made up"
                        .into()
                }
                Doubt::OnlyDetectorHeard => {
                    "the voice detector heard speech, and Whisper could make out none".into()
                }
            };
            let first = starts.iter().min().map_or(0, |start| start / RATE as usize);
            match starts.len() {
                _ if !is_long => what,
                1 => format!("{what}, in the window from {first} s"),
                count => format!("{what}, in {count} windows, the first from {first} s"),
            }
        };
        self.doubts.iter().map(sentence).reduce(|one, other| format!("{one}; {other}"))
    }
}

fn timed_words(
    model: &Whisper,
    outcome: &Outcome,
    attempt: &Attempt,
    segment: &Segment,
) -> Vec<Word> {
    let Whisper { vocabulary, settings, .. } = model;
    let is_text = |&index: &usize| attempt.tokens[index] < vocabulary.end_of_text;
    let indices = Vec::from_iter(segment.tokens.clone().filter(is_text));
    let tokens = Vec::from_iter(indices.iter().map(|&index| attempt.tokens[index]));
    let written = outcome.opening.language.filter(|_| settings.task != Some(vocabulary.translate));
    let language = written.and_then(|token| vocabulary.language_code(token)).unwrap_or("en");
    let end_of = |index: usize| seconds(outcome.window.place(outcome.token_ends[index]));
    let timed = |(word, places): (String, Span)| {
        let is_first = places.start == 0;
        let own = &indices[places];
        let (mut start, mut end) = (end_of(own[0].saturating_sub(1)), end_of(own[own.len() - 1]));
        // The pause before a segment falls to its first word, and others to the word before them.
        let rounded = |time: f64| (time * 100.0).round() / 100.0;
        match is_first {
            true => start = start.max(rounded(end - MAX_WORD_S)),
            false => end = end.min(rounded(start + MAX_WORD_S)),
        }
        let probs = own.iter().map(|&index| f64::from(attempt.logprobs[index]).exp());
        Word { word, start, end, score: probs.sum::<f64>() / own.len() as f64 }
    };
    grouping::words(vocabulary, &tokens, language).into_iter().map(timed).collect()
}
