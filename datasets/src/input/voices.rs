//! Which columns of a file of prompts name voices, and which voices a row's cells name.

use std::sync::Arc;

use arrow::array::{ArrayRef, LargeStringBuilder, ListBuilder};
use serde_json::Value;

use super::header::{AUDIO_NAMES, is_audio_path, simplified};
use super::json::audio_path;
use super::written::is_missing;
use crate::manifest::Columns;

/// Usual names, best first, as [`simplified`] spells them. These can only be of recordings,
const RECORDING_NAMES: [&str; 7] = [
    "refaudio",
    "refwav",
    "referenceaudio",
    "referencewav",
    "speakerwav",
    "promptaudio",
    "promptwav",
];
/// and these may be of labels.
const VOICE_NAMES: [&str; 3] = ["voices", "voice", "reference"];
/// A name that starts or ends with one of these is of voices only if its column holds audio files,
const VOICE_WORDS: [&str; 4] = ["ref", "voice", "speaker", "prompt"];
/// and never if it ends with one of these.
const TRANSCRIPT_WORDS: [&str; 2] = ["text", "transcript"];
const MAX_NUMBERED: usize = 9;

#[derive(Clone, Copy, Default)]
pub(super) struct VoiceColumns {
    /// In the order of the speakers.
    numbered: [Option<usize>; MAX_NUMBERED],
    /// The column is named like one of voices, but was not seen to hold files.
    may_hold_labels: bool,
    /// A column of audio files that is not used, though rows have no other voice.
    passed_over: Option<usize>,
    /// Whether `offset` and `duration` are theirs, and not those of the row's own recording.
    pub(super) own_the_span: bool,
}

impl VoiceColumns {
    pub(super) fn only(column: Option<usize>) -> Self {
        let mut voices = Self { own_the_span: true, ..Self::default() };
        voices.numbered[0] = column;
        voices
    }

    pub(super) fn find(
        names: &[&str],
        is_free: impl Fn(usize) -> bool,
        holds_paths: impl Fn(usize) -> bool,
        columns: &Columns,
    ) -> Result<Self, String> {
        let simple: Vec<String> = names.iter().map(|name| simplified(name)).collect();
        let is_transcript = |name: &str| TRANSCRIPT_WORDS.iter().any(|word| name.ends_with(word));
        let free = || (0..names.len()).filter(|&it| is_free(it) && !is_transcript(&simple[it]));
        let named = |usual: &[&str]| -> Vec<usize> {
            usual.iter().filter_map(|name| free().find(|&it| simple[it] == *name)).collect()
        };
        let has_voice_word = |&column: &usize| {
            let stem = split_number(&simple[column]).0;
            VOICE_WORDS.iter().any(|word| stem.starts_with(word) || stem.ends_with(word))
        };
        let (own_audio, mut likely) = (named(&AUDIO_NAMES), named(&RECORDING_NAMES));
        // The row's own recording is a voice only if nothing else is meant to be.
        let is_fallback = likely.is_empty() && columns.default_voices.is_empty();
        likely.extend(named(&VOICE_NAMES));
        let all = (likely.iter().copied().chain(free().filter(has_voice_word)))
            .chain(own_audio.iter().copied().filter(|_| is_fallback));
        let Some(found) = { all }.find(|&column| holds_paths(column)) else {
            let guess = likely.first().copied().or(named(&["audio"]).pop().filter(|_| is_fallback));
            let unused = free().filter(|_| is_fallback).find(|&column| holds_paths(column));
            let guessed = Self::only(guess);
            return Ok(Self {
                may_hold_labels: true,
                passed_over: unused,
                own_the_span: false,
                ..guessed
            });
        };
        let own_the_span = own_audio.iter().all(|&it| it == found || !holds_paths(it));
        let mut voices = Self { own_the_span, ..Self::only(Some(found)) };
        let (stem, number) = split_number(&simple[found]);
        let mut family: Vec<(usize, usize)> = free()
            .filter_map(|column| {
                let (its_stem, number) = split_number(&simple[column]);
                // A column with no number may be the first of them, or a label beside them.
                let number = number.or((column == found).then_some(1))?;
                (its_stem == stem && number <= MAX_NUMBERED).then_some((number, column))
            })
            .collect();
        family.sort_unstable();
        if family.len() > 1 && number.is_none_or(|number| number <= MAX_NUMBERED) {
            if family[0].0 > 1 || family.windows(2).any(|pair| pair[1].0 != pair[0].0 + 1) {
                let shown: Vec<&str> = family.iter().map(|&(_, column)| names[column]).collect();
                return Err(format!(
                    "the columns of voices ({}) are not numbered in a row from 1; rename them, or name one with --audio-column",
                    shown.join(", ")
                ));
            }
            voices.numbered.iter_mut().zip(family).for_each(|(it, (_, column))| *it = Some(column));
        }
        Ok(voices)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = usize> {
        self.numbered.into_iter().flatten()
    }

    /// A row's voices as written, in the order of its speakers.
    pub(super) fn read<'a>(
        &self,
        cell: impl Fn(usize) -> Option<&'a str>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<String>, String> {
        let mut voices = Vec::new();
        for column in self.all() {
            voices.extend(items(cell(column).unwrap_or_default())?);
        }
        let is_absent = |voice: &String| is_missing(voice.trim());
        while voices.pop_if(|voice| is_absent(voice)).is_some() {}
        if let Some(label) = voices.iter().find(|it| self.may_hold_labels && !is_audio_path(it)) {
            warnings.push(format!(
                "the voice {label:.60?} was ignored, as it is not the name of an audio file; if it is one, give --audio-column"
            ));
            voices.clear();
        }
        if let Some(file) = self.passed_over.and_then(&cell).filter(|it| is_audio_path(it))
            && voices.is_empty()
        {
            warnings.push(format!(
                "{file:.60?} was not taken as the voice; give --audio-column its column's name, or none"
            ));
        }
        match voices.iter().position(is_absent) {
            Some(gap) => Err(format!("voice {} is empty, and a later one is not", gap + 1)),
            None => Ok(voices),
        }
    }
}

/// A name without its digits, and the number that they make.
fn split_number(name: &str) -> (String, Option<usize>) {
    let (digits, stem): (String, String) = name.chars().partition(char::is_ascii_digit);
    (stem, digits.parse().ok())
}

/// A cell is one path, or a list of them as JSON or Python writes it.
fn items(cell: &str) -> Result<Vec<String>, String> {
    if !cell.trim().starts_with('[') || !cell.trim().ends_with(']') {
        return Ok(vec![audio_path(cell.into()).into()]);
    }
    let parse = |text: &str| serde_json::from_str::<Vec<Value>>(text).ok();
    let path = |item: &Value| match item {
        Value::Null => Some(String::new()),
        _ => item.as_str().or(item["path"].as_str()).map(String::from),
    };
    let list = parse(cell).or_else(|| parse(&cell.replace('\'', "\"")));
    list.and_then(|list| list.iter().map(path).collect())
        .ok_or_else(|| format!("the voices {cell:.60?} are not a list of paths"))
}

/// Whether a cell names an audio file, or among voices, a list with one.
pub(super) fn names_audio(cell: &str, columns: &Columns) -> bool {
    is_audio_path(cell)
        || columns.have_voices
            && items(cell).is_ok_and(|all| all.iter().any(|it| is_audio_path(it)))
}

/// [`MORE_VOICES`](super::column::MORE_VOICES), for so many rows that all have these voices.
pub(super) fn after_first(voices: &[String], rows: usize) -> ArrayRef {
    let mut lists = ListBuilder::new(LargeStringBuilder::new());
    (0..rows).for_each(|_| lists.append_value(voices.iter().skip(1).map(Some)));
    Arc::new(lists.finish())
}
