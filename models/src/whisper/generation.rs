//! The settings that come with a checkpoint. Each that could change a transcript is read or refused.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::weights::Files;

const FILE: &str = "generation_config.json";
const FORCED: &str = "forced_decoder_ids";
/// The option that lists settings to leave unread.
pub(super) const IGNORE: &str = "ignore_settings";

/// `generation_config.json`, or the same keys in an older `config.json`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Generation {
    pub(super) suppress_tokens: Option<Vec<i64>>,
    pub(super) begin_suppress_tokens: Option<Vec<i64>>,
    pub(super) max_initial_timestamp_index: Option<i64>,
    pub(super) is_multilingual: Option<bool>,
    pub(super) language: Option<String>,
    pub(super) task: Option<String>,
    /// How older checkpoints give those two: positions in the prompt, with their tokens.
    pub(super) forced_decoder_ids: Option<Vec<(i64, Option<i64>)>>,
    pub(super) return_timestamps: Option<bool>,
    /// For Whisper, transformers doesn't count the prompt in this.
    pub(super) max_length: Option<usize>,
    pub(super) max_new_tokens: Option<usize>,
    pub(super) num_beams: Option<i64>,
    pub(super) length_penalty: Option<f64>,
    pub(super) early_stopping: Option<bool>,
    /// A list is followed. One number means nothing without `do_sample`.
    temperature: Value,
    pub(super) no_speech_threshold: Option<f64>,
    pub(super) logprob_threshold: Option<f64>,
    pub(super) compression_ratio_threshold: Option<f64>,
    /// The heads whose attention follows the speech, each as a layer and a head.
    pub(super) alignment_heads: Option<Vec<(usize, i64)>>,
}

/// The settings that can't be followed, each with the value at which it does nothing.
fn unsupported() -> [(&'static str, Value); 19] {
    [
        ("do_sample", json!(false)),
        ("condition_on_prev_tokens", json!(false)),
        ("repetition_penalty", json!(1)),
        ("encoder_repetition_penalty", json!(1)),
        ("no_repeat_ngram_size", json!(0)),
        ("encoder_no_repeat_ngram_size", json!(0)),
        ("min_length", json!(0)),
        ("min_new_tokens", json!(0)),
        ("num_beam_groups", json!(1)),
        ("num_return_sequences", json!(1)),
        ("penalty_alpha", json!(0)),
        ("guidance_scale", json!(1)),
        ("bad_words_ids", json!([])),
        ("force_words_ids", json!([])),
        ("sequence_bias", json!([])),
        ("stop_strings", json!([])),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("exponential_decay_length_penalty", Value::Null),
    ]
}

impl Generation {
    /// `ignored` names settings, with commas between them.
    pub(super) fn read(files: &Files, ignored: &str) -> Result<Self> {
        let config = files.config()?;
        let (name, json) = match files.json(FILE)? {
            Some(json) => (FILE, json),
            None => ("config.json", config.clone()),
        };
        let Value::Object(mut settings) = json else { bail!("{name} holds no object") };
        // Older fine-tunes name their language only there, where transformers also looks.
        if settings.get(FORCED).is_none_or(Value::is_null) {
            settings.insert(FORCED.into(), config[FORCED].clone());
        }
        for key in ignored.split(',').map(str::trim).filter(|key| !key.is_empty()) {
            ensure!(settings.remove(key).is_some(), "{IGNORE} names {key:?}, which {name} lacks");
        }
        let is_neutral = |value: &Value, neutral: &Value| {
            let is_same_number = value.is_number() && value.as_f64() == neutral.as_f64();
            value.is_null() || value == neutral || is_same_number
        };
        let mut refused = Vec::new();
        for (key, neutral) in unsupported() {
            refused.extend(settings.get(key).filter(|it| !is_neutral(it, &neutral)).map(|_| key));
        }
        // These two may also be the words "never" and "word".
        let switches = ["early_stopping", "return_timestamps"].into_iter();
        refused.extend(switches.filter(|&key| settings.get(key).is_some_and(Value::is_string)));
        ensure!(
            refused.is_empty(),
            "{name} sets {}, which can't be followed here; to go on without, give --option {IGNORE}={}",
            refused.join(" and "),
            refused.join(",")
        );
        serde_json::from_value(settings.into()).context(name)
    }

    /// The temperatures to try in turn, if it lists any.
    pub(super) fn temperatures(&self) -> Option<Vec<f32>> {
        Vec::deserialize(&self.temperature).ok()
    }
}
