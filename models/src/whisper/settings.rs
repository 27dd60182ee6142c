//! What the user asks of Whisper, checked against what the checkpoint can do.

use anyhow::{Context, Result, bail, ensure};

use super::config::Config;
use super::generation::Generation;
use super::languages;
use super::quality::Thresholds;
use super::vocabulary::Vocabulary;
use crate::generate::{Sampler, Search};
use crate::options::{Options, within};
use crate::tokenizer::Tokenizer;
use crate::words;

/// English-only models have one token fewer.
const MULTILINGUAL_SIZE: i64 = 51865;
/// The start, the language, the task and the token that turns timestamps off.
const CONTROL_TOKENS: usize = 4;
/// Random weights never choose to stop. A clip of 10 s has about this many tokens.
const RANDOM_LENGTH: usize = 32;
/// OpenAI's.
const TEMPERATURES: [f32; 6] = [0.0, 0.2, 0.4, 0.6, 0.8, 1.0];
const MAX_BEAMS: i64 = 32;

pub(super) struct Settings {
    /// `None` is detected for each row.
    pub(super) language: Option<i64>,
    /// `None` for an English-only model, whose prompt has neither.
    pub(super) task: Option<i64>,
    /// Whether rows get `segments`.
    pub(super) gives_segments: bool,
    /// If rows get `words`, the heads that time them, each as a layer and a head.
    pub(super) alignment_heads: Option<Vec<(usize, i64)>>,
    /// Whether even a short clip is decoded with timestamps.
    pub(super) timestamps: bool,
    /// The initial prompt, with the token that opens it. It may be empty.
    pub(super) context: Vec<i64>,
    /// The most tokens for one window.
    pub(super) limit: usize,
    /// Whether a window may take fewer.
    pub(super) may_end: bool,
    /// One for each attempt at a window.
    pub(super) temperatures: Vec<f32>,
    pub(super) sampler: Sampler,
    pub(super) search: Search,
    pub(super) thresholds: Thresholds,
    pub(super) uses_detector: bool,
}

/// What settings are checked against.
pub(super) struct Abilities<'a> {
    pub(super) config: &'a Config,
    pub(super) generation: &'a Generation,
    pub(super) vocabulary: &'a Vocabulary,
    /// It is called only if there is an initial prompt.
    pub(super) tokenizer: &'a dyn Fn() -> Result<Tokenizer>,
    pub(super) has_random_weights: bool,
}

impl Settings {
    pub(super) fn new(options: &Options, abilities: &Abilities<'_>) -> Result<Self> {
        let Abilities { config, generation, has_random_weights, .. } = *abilities;
        let (language, task) = language_and_task(options, abilities)?;
        let context = context(options, abilities)?;

        let most = config.max_target_positions as usize;
        let room = most - CONTROL_TOKENS - context.len();
        let forced = options.get("forced_length")?;
        let asked = forced.or(options.get("max_new_tokens")?);
        ensure!(
            asked.is_none_or(|limit| (1..=room).contains(&limit)),
            "it can make from 1 to {room} tokens"
        );
        let limit = asked.or(generation.max_new_tokens).or(generation.max_length).unwrap_or(most);
        let is_capped = has_random_weights && forced.is_none();
        let may_end = forced.is_none() && !has_random_weights;

        // Where the length is fixed for timing, nothing else may change the amount of work.
        let mut temperatures = temperatures(options, generation)?;
        let mut thresholds = Thresholds::new(options, generation)?;
        if !may_end {
            temperatures.truncate(1);
            thresholds = Thresholds::NONE;
        }
        let gives_segments = options.get("timestamps")?.unwrap_or(false);
        let gives_words = options.get(words::OPTION)?.unwrap_or(false);
        Ok(Self {
            language,
            task,
            gives_segments,
            alignment_heads: gives_words.then(|| alignment_heads(abilities)).transpose()?,
            timestamps: gives_segments || gives_words || generation.return_timestamps == Some(true),
            context,
            limit: limit.clamp(1, if is_capped { RANDOM_LENGTH.min(most) } else { most }),
            may_end,
            temperatures,
            sampler: Sampler::new(options)?,
            search: search(options, generation)?,
            thresholds,
            uses_detector: options.get("vad")?.unwrap_or(may_end),
        })
    }

    /// The longest sequence that these call for.
    pub(super) fn longest(&self) -> usize {
        self.context.len() + CONTROL_TOKENS + self.limit
    }

    pub(super) fn detects_language(&self) -> bool {
        self.task.is_some() && self.language.is_none()
    }

    pub(super) fn gives_times(&self) -> bool {
        self.gives_segments || self.alignment_heads.is_some()
    }
}

fn language_and_task(
    options: &Options,
    abilities: &Abilities<'_>,
) -> Result<(Option<i64>, Option<i64>)> {
    let Abilities { config, generation, vocabulary, .. } = *abilities;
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
    let is_english = language.is_none_or(|&token| vocabulary.language_code(token) == Some("en"));
    ensure!(
        is_multilingual || is_english && task == vocabulary.transcribe,
        "it only transcribes English"
    );
    Ok((language.copied(), is_multilingual.then_some(task)))
}

fn context(options: &Options, abilities: &Abilities<'_>) -> Result<Vec<i64>> {
    let text = options.get::<String>("initial_prompt")?.unwrap_or_default();
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let tokens = (abilities.tokenizer)()?.encode(&format!(" {}", text.trim()));
    let tokens = tokens.map_err(anyhow::Error::msg)?;
    // Whisper was trained with at most half of its positions taken by earlier text.
    let positions = abilities.config.max_target_positions as usize;
    let most = (positions / 2 - 1).min(positions - CONTROL_TOKENS - 2);
    ensure!(tokens.len() <= most, "initial_prompt has {} tokens, and {most} fit", tokens.len());
    Ok([abilities.vocabulary.start_of_previous()].into_iter().chain(tokens).collect())
}

fn temperatures(options: &Options, generation: &Generation) -> Result<Vec<f32>> {
    let parse = |text: String| {
        let numbers = text.split(',').map(|number| number.trim().parse::<f32>());
        let numbers = numbers.collect::<Result<Vec<_>, _>>();
        numbers.with_context(|| format!("temperature can't be {text:?}"))
    };
    let asked = options.get("temperature")?.map(parse).transpose()?;
    let all = asked.or_else(|| generation.temperatures()).unwrap_or(TEMPERATURES.into());
    ensure!(
        !all.is_empty() && all.iter().all(|it| (0.0..=100.0).contains(it)),
        "the temperature must be from 0 to 100"
    );
    Ok(all.into_iter().map(|it| if it < 1e-4 { 0.0 } else { it }).collect())
}

fn search(options: &Options, generation: &Generation) -> Result<Search> {
    let beams = options.get("num_beams")?.or(generation.num_beams).unwrap_or(1);
    let penalty = options.get("length_penalty")?.or(generation.length_penalty).unwrap_or(1.0);
    Ok(Search {
        beams: within("num_beams", beams, 1..=MAX_BEAMS)?,
        length_penalty: within("length_penalty", penalty, -2.0..=4.0)?,
        stops_early: generation.early_stopping == Some(true),
    })
}

/// A checkpoint that names none gets all those of its later layers, as in OpenAI's code.
fn alignment_heads(abilities: &Abilities<'_>) -> Result<Vec<(usize, i64)>> {
    let layers = abilities.config.decoder_layers as usize;
    let heads = 0..abilities.config.decoder_attention_heads;
    let Some(named) = abilities.generation.alignment_heads.clone().filter(|it| !it.is_empty())
    else {
        let of_layer = |layer| heads.clone().map(move |head| (layer, head));
        return Ok((layers / 2..layers).flat_map(of_layer).collect());
    };
    ensure!(
        named.iter().all(|(layer, head)| *layer < layers && heads.contains(head)),
        "its alignment_heads are another model's; to time words with all heads of its later \
         layers, give --option {}=alignment_heads",
        super::generation::IGNORE
    );
    Ok(named)
}
