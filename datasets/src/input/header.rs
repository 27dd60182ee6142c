//! Which of a manifest's columns hold the audio, the text, the id and the span.

use std::path::Path;

use super::folder::has_audio_extension;
use super::rows::Row;
use super::written::is_missing;
use crate::manifest::Columns;

/// Usual names, best first, as [`simplified`] spells them.
const AUDIO_NAMES: [&str; 13] = [
    "audiofilepath",
    "audiopath",
    "audio",
    "path",
    "filepath",
    "audiofile",
    "wavpath",
    "wavfilename",
    "wavfile",
    "wav",
    "filename",
    "file",
    "audiofilename",
];
const VOICE_NAMES: [&str; 9] = [
    "refaudio",
    "refwav",
    "referenceaudio",
    "referencewav",
    "speakerwav",
    "promptaudio",
    "promptwav",
    "voice",
    "reference",
];
/// A name that starts or ends with one of these is of voices only if its column holds audio files.
const VOICE_WORDS: [&str; 4] = ["ref", "voice", "speaker", "prompt"];
/// As `--audio-column`, it says that prompts name no voices.
const NO_COLUMN: &str = "none";
const TEXT_NAMES: [&str; 6] =
    ["text", "sentence", "transcript", "transcription", "normalizedtext", "caption"];
const PROMPT_NAMES: [&str; 2] = ["prompt", "prompts"];
const ID_NAMES: [&str; 4] = ["id", "uttid", "utteranceid", "key"];

fn simplified(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(super) fn is_audio_path(value: &str) -> bool {
    has_audio_extension(Path::new(value.trim()))
}

/// Numbers in such a column are labels.
pub(super) fn names_an_id(name: &str) -> bool {
    name.split(|c: char| !c.is_alphanumeric()).any(|word| word.eq_ignore_ascii_case("id"))
}

/// Whether a row of cells would do as a header.
pub(super) fn names_main_column<'a>(
    mut cells: impl Iterator<Item = &'a str>,
    columns: &Columns,
) -> bool {
    let (named, usual) = match columns.are_prompts {
        true => (&columns.text, [&PROMPT_NAMES[..], &TEXT_NAMES].concat()),
        false => (&columns.audio, AUDIO_NAMES.into()),
    };
    match named.as_deref().map(simplified) {
        Some(wanted) => cells.any(|cell| simplified(cell) == wanted),
        None => cells.any(|cell| usual.contains(&simplified(cell).as_str())),
    }
}

/// The position of each column that we use.
#[derive(Clone, Copy)]
pub(super) struct Header {
    /// Among prompts it is the voices, if there are any.
    pub(super) audio: Option<usize>,
    pub(super) are_prompts: bool,
    /// The column is named like one of voices, but was not seen to hold files.
    may_hold_labels: bool,
    text: Option<usize>,
    id: Option<usize>,
    offset: Option<usize>,
    duration: Option<usize>,
}

impl Header {
    /// `holds_paths` says whether a column's first values look like audio files.
    pub(super) fn find(
        names: &[&str],
        holds_paths: impl Fn(usize) -> bool,
        columns: &Columns,
    ) -> Result<Self, String> {
        let simple: Vec<String> = names.iter().map(|name| simplified(name)).collect();
        let listed = || {
            let shown: Vec<String> =
                names.iter().take(30).map(|name| format!("{name:.40?}")).collect();
            format!("the columns are {}", shown.join(", "))
        };
        let position = |name: &str| simple.iter().position(|candidate| candidate == name);
        let named = |name: &Option<String>| match name {
            None => Ok(None),
            Some(name) => (names.iter().position(|exact| exact == name))
                .or_else(|| position(&simplified(name)))
                .map(Some)
                .ok_or_else(|| format!("there is no column {name:?}; {}", listed())),
        };
        let usual = |names: &[&str]| names.iter().find_map(|name| position(name));
        let is_unique = |column: usize| match names[column] {
            name if name.is_empty() || names.iter().filter(|it| **it == name).count() == 1 => {
                Ok(())
            }
            name => Err(format!("two columns are named {name:?}; rename one")),
        };
        if columns.are_prompts {
            let text = named(&columns.text)?
                .or(usual(&PROMPT_NAMES))
                .or(usual(&TEXT_NAMES))
                .ok_or_else(|| {
                    format!("no column of prompts found: {}; name one with --text-column", listed())
                })?;
            let id = named(&columns.id)?.or(usual(&ID_NAMES));
            let is_free = |column: &usize| *column != text && Some(*column) != id;
            let (audio, may_hold_labels) = match columns.audio.as_deref() {
                _ if !columns.have_voices => (None, false),
                Some(NO_COLUMN) if position(NO_COLUMN).is_none() => (None, false),
                Some(_) => (named(&columns.audio)?, false),
                None => {
                    let has_voice_word = |&column: &usize| {
                        VOICE_WORDS.iter().any(|word| {
                            simple[column].starts_with(word) || simple[column].ends_with(word)
                        })
                    };
                    let mut all = (VOICE_NAMES.iter().filter_map(|name| position(name)))
                        .chain((0..names.len()).filter(has_voice_word))
                        .chain(AUDIO_NAMES.iter().filter_map(|name| position(name)))
                        .filter(is_free);
                    match all.find(|&column| holds_paths(column)) {
                        None => (usual(&VOICE_NAMES).or(position("audio")).filter(is_free), true),
                        found => (found, false),
                    }
                }
            };
            audio.map_or(Ok(()), is_unique)?;
            let [offset, duration] = ["offset", "duration"]
                .map(|name| audio.and(position(name)).filter(|_| !may_hold_labels));
            return Ok(Self {
                audio,
                are_prompts: true,
                may_hold_labels,
                text: Some(text),
                id,
                offset,
                duration,
            });
        }
        let usual_audio = || AUDIO_NAMES.iter().filter_map(|name| position(name));
        let audio = named(&columns.audio)?
            .or_else(|| usual_audio().chain(0..names.len()).find(|&column| holds_paths(column)))
            .or_else(|| usual_audio().next())
            .ok_or_else(|| {
                format!("no audio column found: {}; name one with --audio-column", listed())
            })?;
        is_unique(audio)?;
        Ok(Self {
            audio: Some(audio),
            are_prompts: false,
            may_hold_labels: false,
            text: named(&columns.text)?.or(usual(&TEXT_NAMES)),
            id: named(&columns.id)?.or(usual(&ID_NAMES)),
            offset: position("offset"),
            duration: position("duration"),
        })
    }

    /// Uses a key that the manifest's head lacked, if it has a usual name. Says whether all of
    /// its value reaches the output.
    pub(super) fn adopt(&mut self, name: &str, position: usize) -> bool {
        let (role, is_carried) = match simplified(name).as_str() {
            name if TEXT_NAMES.contains(&name) => (&mut self.text, true),
            name if ID_NAMES.contains(&name) => (&mut self.id, true),
            "offset" => (&mut self.offset, false),
            "duration" => (&mut self.duration, false),
            _ => return false,
        };
        *role.get_or_insert(position) == position && is_carried
    }

    pub(super) fn has_spans(&self) -> bool {
        self.offset.is_some()
    }

    pub(super) fn is_seconds(&self, position: usize) -> bool {
        [self.offset, self.duration].contains(&Some(position))
    }

    pub(super) fn is_text(&self, position: usize) -> bool {
        [self.audio, self.text, self.id].contains(&Some(position))
    }

    /// Whether the column is the row's `id` or `text`, and is called so.
    pub(super) fn is_kept_under_own_name(&self, position: usize, name: &str) -> bool {
        let role = match simplified(name).as_str() {
            "id" => self.id,
            "text" => self.text,
            _ => None,
        };
        role == Some(position) && role != self.audio
    }

    /// Picks a row out of its cells.
    pub(super) fn row<'a>(
        &self,
        line: u64,
        cell: impl Fn(usize) -> Option<&'a str>,
        decimal_comma: bool,
    ) -> Row<'a> {
        let seconds = |name: &str, column: Option<usize>| {
            let Some(written) =
                column.and_then(&cell).map(str::trim).filter(|cell| !cell.is_empty())
            else {
                return Ok(None);
            };
            let number =
                if decimal_comma { written.replace(',', ".").parse() } else { written.parse() };
            number
                .map(Some)
                .map_err(|_| format!("the {name} {written:?} is not a number of seconds"))
        };

        // With no offsets, a duration only describes the file, and is often rounded.
        let duration = self.offset.and(self.duration);
        let span = seconds("offset", self.offset)
            .and_then(|offset| Ok((offset, seconds("duration", duration)?)));
        let (offset, duration) = span.as_ref().copied().unwrap_or_default();
        let audio =
            self.audio.and_then(&cell).filter(|it| !self.are_prompts || !is_missing(it.trim()));
        let label = audio.filter(|it| self.may_hold_labels && !is_audio_path(it));
        let ignored = |label| {
            format!(
                "the voice {label:.60?} was ignored, as it is not the name of an audio file; if it is one, give --audio-column"
            )
        };
        Row {
            line: Some(line),
            id: self.id.and_then(&cell),
            audio: audio.filter(|_| label.is_none()),
            text: self.text.and_then(&cell),
            offset,
            duration,
            error: span.err(),
            warnings: label.map(ignored).into_iter().collect(),
        }
    }
}
