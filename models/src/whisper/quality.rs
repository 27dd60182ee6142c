//! How good a window's text looks, and whether to believe that the window holds speech.

use anyhow::Result;
use miniz_oxide::deflate::core::deflate_flags::TDEFL_FORCE_ALL_STATIC_BLOCKS;
use miniz_oxide::deflate::core::{
    CompressorOxide, TDEFLFlush, compress_to_output, create_comp_flags_from_zip_params,
};

use super::generation::Generation;
use crate::options::{Options, within};

/// What Whisper makes up for silence, noise and music is a stock phrase, and seldom this long.
const CONVINCING_TOKENS: usize = 7;
/// It is also unsure of the language then.
const CONVINCING_LANGUAGE_PROB: f64 = 0.7;

/// What Whisper makes of a window before it writes anything.
#[derive(Debug, Clone, Copy)]
pub(super) struct Opening {
    pub(super) no_speech_prob: f64,
    /// The language that the window is transcribed in, unless the model knows only English.
    pub(super) language: Option<i64>,
    pub(super) language_prob: Option<f64>,
    /// The probability of the likeliest language, which may be another.
    pub(super) top_language_prob: Option<f64>,
}

/// The scores of one attempt at a window.
#[derive(Debug, Clone, Copy)]
pub(super) struct Scores {
    pub(super) avg_logprob: f64,
    pub(super) compression_ratio: f64,
    /// The same for its tokens' ids, if a checkpoint's threshold needs that.
    pub(super) token_ratio: Option<f64>,
    pub(super) text_tokens: usize,
}

/// From the better to the worse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Flaw {
    Improbable,
    Repetitive,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Thresholds {
    no_speech: f64,
    logprob: f64,
    compression_ratio: f64,
    /// transformers compresses the tokens' ids, so a checkpoint's threshold is one for those.
    pub(super) compresses_tokens: bool,
}

impl Thresholds {
    const OPENAI: Self =
        Self { no_speech: 0.6, logprob: -1.0, compression_ratio: 2.4, compresses_tokens: false };
    /// Every attempt passes these.
    pub(super) const NONE: Self =
        Self { logprob: f64::NEG_INFINITY, compression_ratio: f64::INFINITY, ..Self::OPENAI };

    pub(super) fn new(options: &Options, generation: &Generation) -> Result<Self> {
        let read = |name, stored: Option<f64>, usual, range| {
            within(name, options.get(name)?.or(stored).unwrap_or(usual), range)
        };
        let Self { no_speech, logprob, compression_ratio, .. } = Self::OPENAI;
        let ratio = "compression_ratio_threshold";
        let stored_ratio = generation.compression_ratio_threshold;
        let stored_logprob = generation.logprob_threshold;
        let stored_no_speech = generation.no_speech_threshold;
        Ok(Self {
            no_speech: read("no_speech_threshold", stored_no_speech, no_speech, 0.0..=1.0)?,
            logprob: read("logprob_threshold", stored_logprob, logprob, f64::NEG_INFINITY..=0.0)?,
            compression_ratio: read(ratio, stored_ratio, compression_ratio, 0.0..=f64::INFINITY)?,
            compresses_tokens: stored_ratio.is_some() && options.get::<f64>(ratio)?.is_none(),
        })
    }

    pub(super) fn flaw(&self, scores: &Scores) -> Option<Flaw> {
        if scores.token_ratio.unwrap_or(scores.compression_ratio) > self.compression_ratio {
            return Some(Flaw::Repetitive);
        }
        (scores.avg_logprob < self.logprob).then_some(Flaw::Improbable)
    }

    /// OpenAI's test for silence. It misses what Whisper makes up with confidence.
    pub(super) fn is_silent(&self, opening: &Opening, scores: &Scores) -> bool {
        opening.no_speech_prob > self.no_speech && scores.avg_logprob < self.logprob
    }
}

/// Whether Whisper is sure enough of speech to overrule the detector, which misses much singing,
/// and speech under music. No one sign will do: large-v3-turbo's `no_speech_prob` is always near 0.
pub(super) fn is_convincing(opening: &Opening, scores: &Scores) -> bool {
    let Thresholds { no_speech, logprob, compression_ratio, .. } = Thresholds::OPENAI;
    opening.no_speech_prob <= no_speech
        && opening.top_language_prob.is_none_or(|prob| prob >= CONVINCING_LANGUAGE_PROB)
        && scores.avg_logprob >= logprob
        && scores.compression_ratio <= compression_ratio
        && scores.text_tokens >= CONVINCING_TOKENS
}

/// Measures how far zlib shrinks a text. Its tables are large, so it is kept between texts.
pub(super) struct Compressor([Box<CompressorOxide>; 2]);

impl Compressor {
    pub(super) fn new() -> Self {
        // zlib tries both fixed and fitted codes, and takes the shorter. This library takes one.
        let flags = create_comp_flags_from_zip_params(6, 15, 0);
        let both = [flags, flags | TDEFL_FORCE_ALL_STATIC_BLOCKS];
        Self(both.map(|flags| CompressorOxide::new(flags).into()))
    }

    pub(super) fn ratio(&mut self, bytes: &[u8]) -> f64 {
        let compressed_len = |compressor: &mut Box<CompressorOxide>| {
            let mut len = 0;
            compressor.reset();
            compress_to_output(compressor, bytes, TDEFLFlush::Finish, |part| {
                len += part.len();
                true
            });
            len
        };
        let [fitted, fixed] = self.0.each_mut().map(compressed_len);
        bytes.len() as f64 / fitted.min(fixed) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_that_passes_every_test_overrules_the_detector() {
        let convinces =
            |no_speech_prob, language: f64, avg_logprob, compression_ratio, text_tokens| {
                let probs = Some(language);
                let opening = Opening {
                    no_speech_prob,
                    language: None,
                    language_prob: None,
                    top_language_prob: probs,
                };
                let scores =
                    Scores { avg_logprob, compression_ratio, token_ratio: None, text_tokens };
                is_convincing(&opening, &scores)
            };
        assert!(convinces(0.26, 0.9, -0.7, 1.2, 24));
        assert!(!convinces(0.9, 0.9, -0.7, 1.2, 24));
        assert!(!convinces(0.0, 0.4, -0.7, 1.2, 24));
        assert!(!convinces(0.0, 0.9, -1.1, 1.2, 24));
        assert!(!convinces(0.0, 0.9, -0.2, 6.0, 24));
        // large-v3-turbo wrote "Bye." for a tune, with these scores.
        assert!(!convinces(0.0, 0.86, -0.62, 0.3, 2));
    }
}
