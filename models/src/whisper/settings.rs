//! What the user asks of Whisper, checked against what the checkpoint can do.

use anyhow::{Context, Result, bail, ensure};

use super::config::{Config, Generation};
use super::languages;
use super::vocabulary::Vocabulary;
use crate::options::Options;

/// English-only models have one token fewer.
const MULTILINGUAL_SIZE: i64 = 51865;
pub(super) const LONGEST_PROMPT: usize = 4;

pub(super) struct Settings {
    /// `None` is detected for each row.
    pub(super) language: Option<i64>,
    /// `None` for an English-only model, whose prompt has neither.
    pub(super) task: Option<i64>,
    pub(super) timestamps: bool,
    /// The most tokens for one window.
    pub(super) limit: usize,
    /// Whether a window may take fewer.
    pub(super) may_end: bool,
}

impl Settings {
    pub(super) fn new(
        options: &Options,
        config: &Config,
        generation: &Generation,
        vocabulary: &Vocabulary,
    ) -> Result<Self> {
        let token = |name: &String| vocabulary.languages.get(&languages::code(name));
        let (asked, task) = (options.get::<String>("language")?, options.get::<String>("task")?);
        let (named, task) =
            (asked.as_ref().or(generation.language.as_ref()), task.or(generation.task.clone()));
        let forced = generation.forced_decoder_ids.iter().flatten().filter_map(|(_, token)| *token);
        let forced: Vec<i64> = forced.filter(|_| named.is_none() && task.is_none()).collect();
        let language = match named {
            None => vocabulary.languages.values().find(|token| forced.contains(token)),
            Some(name) if name == "auto" => None,
            Some(name) => Some(token(name).with_context(|| {
                let codes: Vec<&str> = vocabulary.languages.keys().map(String::as_str).collect();
                format!(
                    "it knows no language {name:?}; --language takes auto or one of {}",
                    codes.join(" ")
                )
            })?),
        };
        let task = match task.as_deref() {
            None if forced.contains(&vocabulary.translate) => vocabulary.translate,
            None | Some("transcribe") => vocabulary.transcribe,
            Some("translate") => vocabulary.translate,
            Some(other) => bail!("the task must be transcribe or translate, not {other:?}"),
        };
        let is_multilingual =
            generation.is_multilingual.unwrap_or(config.vocab_size >= MULTILINGUAL_SIZE);
        let is_english =
            language.is_none_or(|&token| vocabulary.language_code(token) == Some("en"));
        ensure!(
            is_multilingual || is_english && task == vocabulary.transcribe,
            "it only transcribes English"
        );

        let (forced, most) = (options.get("forced_length")?, config.max_target_positions as usize);
        let limit = forced.or(options.get("max_new_tokens")?);
        let room = most - LONGEST_PROMPT;
        ensure!(
            limit.is_none_or(|limit| (1..=room).contains(&limit)),
            "it can make from 1 to {room} tokens"
        );
        Ok(Self {
            language: language.copied(),
            task: is_multilingual.then_some(task),
            timestamps: options.get("timestamps")?.unwrap_or(false),
            limit: limit.unwrap_or(most),
            may_end: forced.is_none(),
        })
    }
}
