//! One window's way to its text: what it is prompted with, and whether to try it again.

use super::Whisper;
use super::quality::{self, Compressor, Flaw, Opening, Scores};
use super::window::{Origin, Window};
use crate::generate::{CHOSEN, Prompt, Sequence};

/// This much text shows whether a doubtful window holds speech.
const DOUBTFUL_TOKENS: usize = 24;

/// What one attempt wrote.
#[derive(Clone)]
pub(super) struct Attempt {
    pub(super) prompt: Vec<i64>,
    /// What it added, without the token that ends it.
    pub(super) tokens: Vec<i64>,
    pub(super) logprobs: Vec<f32>,
    /// Whether it stopped before the limit.
    pub(super) has_ended: bool,
    pub(super) scores: Scores,
    pub(super) flaw: Option<Flaw>,
}

/// What became of a window.
pub(super) struct Outcome {
    pub(super) window: Window,
    pub(super) opening: Opening,
    pub(super) has_timestamps: bool,
    /// What the detector says, if there is one.
    pub(super) has_voice: Option<bool>,
    /// The attempt that stands, unless the window holds no speech.
    pub(super) text: Option<Attempt>,
    /// If words are timed, the frame at which each of that attempt's tokens ends.
    pub(super) token_ends: Vec<i64>,
}

/// A window that is being decoded.
pub(super) struct Attempts {
    pub(super) window: Window,
    seed: u32,
    /// `None` is for the model to choose.
    language: Option<i64>,
    opening: Option<Opening>,
    failed: usize,
    /// The least bad of the attempts that failed.
    best: Option<Attempt>,
}

impl Attempts {
    pub(super) fn new(window: Window, seed: u32, language: Option<i64>) -> Self {
        Self { window, seed, language, opening: None, failed: 0, best: None }
    }

    fn is_doubtful(&self) -> bool {
        self.window.origin == Origin::Doubtful
    }

    /// Long audio needs them to show how much of a window has been heard.
    fn has_timestamps(&self, model: &Whisper) -> bool {
        let settings = &model.settings;
        !self.is_doubtful()
            && (settings.timestamps || self.window.sound.is_long() && settings.may_end)
    }

    /// The opening is read at a sequence's first token. That takes a short sequence of its own if
    /// an initial prompt would come first, or if the rules for text would apply there already.
    fn is_only_opening(&self, model: &Whisper) -> bool {
        let starts_at_once = model.settings.task.is_none() && self.has_timestamps(model);
        let has_context = !model.settings.context.is_empty() && !self.is_doubtful();
        self.opening.is_none() && (has_context || starts_at_once)
    }

    /// That of its next sequence.
    pub(super) fn prompt(&self, model: &Whisper) -> Prompt {
        let Whisper { vocabulary, settings, .. } = model;
        let is_only_opening = self.is_only_opening(model);
        let is_bare = is_only_opening || self.is_doubtful();
        let has_timestamps = self.has_timestamps(model) && !is_bare;
        let mut tokens = if is_bare { Vec::new() } else { settings.context.clone() };
        tokens.push(vocabulary.start_of_transcript);
        tokens
            .extend(settings.task.iter().flat_map(|&task| [self.language.unwrap_or(CHOSEN), task]));
        tokens.extend((!has_timestamps).then_some(vocabulary.no_timestamps));
        let limit = match self.window.origin {
            _ if is_only_opening => 1,
            Origin::Doubtful => DOUBTFUL_TOKENS,
            _ => settings.limit,
        };
        let draw = (self.failed as u64) << 56 ^ (self.window.first_frame() as u64) << 32;
        Prompt {
            limit: limit.min(model.capacity() as usize - tokens.len()),
            tokens,
            seed: draw ^ u64::from(self.seed),
            temperature: if is_bare { 0.0 } else { settings.temperatures[self.failed] },
            is_special: has_timestamps,
        }
    }

    /// Takes a sequence that has ended, with the log probabilities of the special tokens at its
    /// start. Unless that settles the window, it needs another.
    pub(super) fn take(
        &mut self,
        model: &Whisper,
        compressor: &mut Compressor,
        sequence: Sequence,
        special_logprobs: &[f32],
    ) -> Option<Outcome> {
        let is_only_opening = self.is_only_opening(model);
        let prompt_len = self.prompt(model).tokens.len();
        let opening =
            *self.opening.get_or_insert_with(|| opening(model, &sequence, special_logprobs));
        self.language = opening.language;
        if is_only_opening {
            return None;
        }
        let attempt = attempt(model, compressor, sequence, prompt_len);
        let has_voice = self.window.has_voice(model.detector.as_ref());
        let is_silent = self.failed == 0
            && match has_voice {
                Some(false) => !quality::is_convincing(&opening, &attempt.scores),
                _ => model.settings.thresholds.is_silent(&opening, &attempt.scores),
            };
        let is_better = |best: &Attempt| {
            (attempt.flaw, -attempt.scores.avg_logprob) < (best.flaw, -best.scores.avg_logprob)
        };
        let may_retry = !self.is_doubtful() && self.failed + 1 < model.settings.temperatures.len();
        let is_settled = is_silent || attempt.flaw.is_none() || !may_retry;
        if !is_silent && self.best.as_ref().is_none_or(is_better) {
            self.best = Some(attempt);
        }
        self.failed += usize::from(!is_settled);
        is_settled.then(|| Outcome {
            window: self.window.clone(),
            opening,
            has_timestamps: self.has_timestamps(model),
            has_voice,
            text: self.best.take(),
            token_ends: Vec::new(),
        })
    }
}

/// `special_logprobs` start with the first language's, and end with that of no speech.
fn opening(model: &Whisper, sequence: &Sequence, special_logprobs: &[f32]) -> Opening {
    let probs = Vec::from_iter(special_logprobs.iter().map(|&it| f64::from(it).exp()));
    let tokens = model.vocabulary.language_tokens();
    let of_languages = &probs[..(tokens.end - tokens.start) as usize];
    let total: f64 = of_languages.iter().sum();
    let language = model.settings.task.map(|_| sequence.tokens[1]);
    Opening {
        no_speech_prob: probs[probs.len() - 1],
        language,
        language_prob: language.map(|token| of_languages[(token - tokens.start) as usize] / total),
        top_language_prob: language
            .map(|_| of_languages.iter().copied().fold(0.0, f64::max) / total),
    }
}

fn attempt(
    model: &Whisper,
    compressor: &mut Compressor,
    sequence: Sequence,
    prompt_len: usize,
) -> Attempt {
    let Whisper { vocabulary, settings, .. } = model;
    let Sequence { tokens: mut prompt, mut logprobs } = sequence;
    let mut tokens = prompt.split_off(prompt_len);
    logprobs.drain(..prompt_len);
    let id_bytes = || Vec::from_iter(tokens.iter().flat_map(|&id| (id as u16).to_le_bytes()));
    let scores = Scores {
        avg_logprob: logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64,
        compression_ratio: compressor.ratio(vocabulary.text(&tokens).trim().as_bytes()),
        token_ratio: settings.thresholds.compresses_tokens.then(|| compressor.ratio(&id_bytes())),
        text_tokens: tokens.iter().filter(|&&token| token < vocabulary.end_of_text).count(),
    };
    let has_ended = tokens.pop_if(|token| *token == vocabulary.end_of_text).is_some();
    Attempt { prompt, tokens, logprobs, has_ended, scores, flaw: settings.thresholds.flaw(&scores) }
}
