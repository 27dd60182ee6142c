//! One row on its way through Whisper: which of its windows may be decoded next.
//!
//! A short clip is one window. With the detector, a long one takes three rounds, and the windows of
//! a round are decoded together:
//!
//! 1. Whisper gives its own opinion of what the detector took for no speech.
//! 2. One full window of speech is transcribed, which settles the language.
//! 3. The others follow, and then any speech that Whisper passed over in them.
//!
//! Without the detector, each window starts at the last whole segment of the one before.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use pipeline_stage::protocol::Chunk;

use super::Whisper;
use super::attempts::{Attempt, Attempts, Outcome};
use super::segments::{self, Segment};
use super::speech::{MILLISECOND, Span, SpeechMap};
use super::transcript::Transcript;
use super::window::{Origin, Sound, Window};

/// A window with this much speech shows the language as well as any.
const ENOUGH_FOR_LANGUAGE: usize = 10_000 * MILLISECOND;
/// Bounds on the speech that a token stands for, timestamps included. In English it is about 250 ms.
const LEAST_PER_TOKEN: usize = 150 * MILLISECOND;
const MOST_PER_TOKEN: usize = 700 * MILLISECOND;
/// A segment may have this much more speech than a pace a quarter slower than the others' explains.
const LEEWAY: usize = 2000 * MILLISECOND;

pub(super) struct Recording {
    sound: Arc<Sound>,
    seed: u32,
    language: Option<i64>,
    /// Only a long row has one, once the detector has been through it.
    speech: Option<SpeechMap>,
    /// The windows that wait for their round.
    waiting: Vec<Window>,
    /// How many windows are being decoded.
    running: usize,
    transcript: Transcript,
}

impl Recording {
    pub(super) fn new(
        model: &Whisper,
        sound: Arc<Sound>,
        seed: u32,
        speech: Option<SpeechMap>,
    ) -> Self {
        let mut new = Self {
            sound,
            seed,
            language: model.settings.language,
            speech,
            waiting: Vec::new(),
            running: 0,
            transcript: Transcript::default(),
        };
        match new.speech.as_ref().map(SpeechMap::doubtful_windows) {
            None => new.waiting.push(Window::in_order(&new.sound, 0)),
            Some(doubtful) if doubtful.is_empty() => new.cut(),
            Some(doubtful) => {
                let window = |pieces| Window {
                    sound: Arc::clone(&new.sound),
                    pieces,
                    origin: Origin::Doubtful,
                };
                new.waiting = doubtful.into_iter().map(window).collect();
            }
        }
        new
    }

    /// The windows that may start now. If there are none and none is running, the row is done.
    pub(super) fn next_windows(&mut self, model: &Whisper) -> Vec<Attempts> {
        let are_doubtful = self.waiting.iter().all(|window| window.origin == Origin::Doubtful);
        let lacks_language = model.settings.detects_language() && self.language.is_none();
        let windows = match lacks_language && !are_doubtful {
            true if self.running > 0 => Vec::new(),
            true => Vec::from_iter(self.fullest().map(|index| self.waiting.remove(index))),
            false => std::mem::take(&mut self.waiting),
        };
        self.running += windows.len();
        windows.into_iter().map(|window| Attempts::new(window, self.seed, self.language)).collect()
    }

    pub(super) fn is_done(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    pub(super) fn into_chunk(self, model: &Whisper) -> Chunk {
        self.transcript.into_chunk(model, self.language, self.sound.is_long())
    }

    /// Takes what became of one of its windows.
    pub(super) fn take(&mut self, model: &Whisper, outcome: &Outcome) {
        self.running -= 1;
        self.transcript.add_window(model, outcome);
        let window = &outcome.window;
        if window.origin == Origin::Doubtful {
            if let Some(speech) = self.speech.as_mut().filter(|_| outcome.text.is_some()) {
                speech.admit(&window.pieces);
            }
            if self.running == 0 {
                self.cut();
            }
            return;
        }
        let Some(attempt) = &outcome.text else { return self.go_on(window, window.frames()) };
        self.language = outcome.opening.language;
        let whole = Segment { frames: 0..window.frames(), tokens: 0..attempt.tokens.len() };
        let (mut segments, heard) = match outcome.has_timestamps {
            true => segments::split(
                &attempt.tokens,
                model.vocabulary.first_timestamp(),
                window.frames(),
            ),
            false => (vec![whole], window.frames()),
        };
        if self.speech.is_some() {
            // Those were made up for the silence that fills the window.
            segments.retain(|segment| segment.frames.start < window.frames());
        }
        for segment in &segments {
            let halves = self.halves_if_sparse(window, segment, &segments);
            if let Some(halves) = halves.filter(|_| model.settings.may_end) {
                halves.into_iter().for_each(|pieces| self.add_cut(pieces));
                continue;
            }
            let place = window.place(segment.frames.start)..window.place(segment.frames.end);
            let tightened = self.speech.as_ref().map(|speech| speech.tightened(place.clone()));
            self.transcript.add_segment(model, outcome, segment, tightened.unwrap_or(place));
        }
        if model.settings.may_end {
            self.hear_again(model, window, attempt, &segments);
        }
        self.go_on(window, if model.settings.may_end { heard } else { window.frames() });
    }

    /// The first of the waiting windows that have enough speech, or else the one with the most.
    fn fullest(&self) -> Option<usize> {
        let voiced =
            |window: &Window| self.speech.as_ref().map_or(0, |it| it.voiced_len(&window.pieces));
        let rank = |&index: &usize| Reverse(voiced(&self.waiting[index]).min(ENOUGH_FOR_LANGUAGE));
        (0..self.waiting.len()).min_by_key(rank)
    }

    fn cut(&mut self) {
        for pieces in self.speech.as_ref().map(SpeechMap::windows).unwrap_or_default() {
            self.add_cut(pieces);
        }
    }

    fn add_cut(&mut self, pieces: Vec<Span>) {
        let has_voice = self.speech.as_ref().is_some_and(|speech| speech.voiced_len(&pieces) > 0);
        let origin = Origin::Cut { has_voice };
        self.waiting.push(Window { sound: Arc::clone(&self.sound), pieces, origin });
    }

    /// Where windows come in order, the next starts after the frames that have been `heard`.
    fn go_on(&mut self, window: &Window, heard: i64) {
        let next = window.first_frame() + heard;
        if window.origin == Origin::InOrder && next < self.sound.frames() {
            self.waiting.push(Window::in_order(&self.sound, next));
        }
    }

    /// Whisper may stretch a segment over speech that it leaves out. Such a segment has too few
    /// tokens for its speech, at any pace or at that of the window's others. It is heard again in two parts.
    fn halves_if_sparse(
        &self,
        window: &Window,
        segment: &Segment,
        all: &[Segment],
    ) -> Option<[Vec<Span>; 2]> {
        let speech = self.speech.as_ref()?;
        let voiced = |segment: &Segment| speech.voiced_len(&window.part(segment.frames.clone()));
        let others = || all.iter().filter(|other| *other != segment);
        let their_speech: usize = others().map(voiced).sum();
        let their_pace = their_speech.checked_div(others().map(|it| it.tokens.len()).sum());
        let tokens = segment.tokens.len();
        let at_their_pace =
            their_pace.map(|pace| tokens * pace.max(LEAST_PER_TOKEN) * 5 / 4 + LEEWAY);
        let most = at_their_pace.unwrap_or(usize::MAX).min(tokens * MOST_PER_TOKEN);
        (voiced(segment) > most).then(|| speech.halves(&window.part(segment.frames.clone())))?
    }

    /// Where windows were cut, what lies after a segment gets a window of its own if it has speech.
    fn hear_again(
        &mut self,
        model: &Whisper,
        window: &Window,
        attempt: &Attempt,
        segments: &[Segment],
    ) {
        let Some(speech) = &self.speech else { return };
        let mut again = Vec::new();
        for (index, segment) in segments.iter().enumerate() {
            let next = segments.get(index + 1);
            let hole: Range<i64> =
                segment.frames.end..next.map_or(window.frames(), |it| it.frames.start);
            let pieces = window.part(hole);
            // The last segment may be followed by text that Whisper began, and never closed.
            let after = &attempt.tokens[segment.tokens.end..];
            let is_begun =
                next.is_none() && after.iter().any(|&it| it < model.vocabulary.end_of_text);
            let has_speech = speech.has_more_speech(&pieces);
            // A hole from the window's very start would be the same window again.
            if (is_begun || has_speech) && segment.frames.end > 0 && !pieces.is_empty() {
                again.push(pieces);
            }
        }
        again.into_iter().for_each(|pieces| self.add_cut(pieces));
    }
}
