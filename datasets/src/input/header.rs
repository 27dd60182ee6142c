//! Which of a manifest's columns hold the audio, the text, the id and the span.

use std::path::Path;

use super::folder::has_audio_extension;
use super::rows::Row;
use super::source::Roles;
use super::voices::VoiceColumns;
use super::written::is_missing;
use crate::manifest::Columns;
use crate::output::table::OUTPUT_PATH;

/// Usual names, best first, as [`simplified`] spells them.
pub(super) const AUDIO_NAMES: [&str; 13] = [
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
/// As `--audio-column`, it says that prompts name no voices.
const NO_COLUMN: &str = "none";
pub(crate) const NO_AUDIO_COLUMN: &str = "no audio column found";
pub(super) const NO_PROMPT_COLUMN: &str = "no column of prompts found";
pub(super) const TEXT_NAMES: [&str; 6] =
    ["text", "sentence", "transcript", "transcription", "normalizedtext", "caption"];
const PROMPT_NAMES: [&str; 2] = ["prompt", "prompts"];
/// Beside voices, a `prompt` may be the recording or its transcript, so these come before it.
const SPOKEN_NAMES: [&str; 2] = ["text", "script"];
const ID_NAMES: [&str; 4] = ["id", "uttid", "utteranceid", "key"];

pub(super) fn simplified(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(super) fn is_audio_path(value: &str) -> bool {
    has_audio_extension(Path::new(value.trim()))
}

/// Numbers in such a column are labels.
pub(super) fn names_an_id(name: &str) -> bool {
    name.split(|c: char| !c.is_alphanumeric()).any(|word| word.eq_ignore_ascii_case("id"))
}

/// A column with no name goes by its number.
fn shown_name(names: &[&str], position: usize) -> String {
    match names[position].trim() {
        "" => format!("column_{}", position + 1),
        name => name.into(),
    }
}

fn prompt_names(columns: &Columns) -> Vec<&'static str> {
    let first = match () {
        _ if columns.have_voices => &SPOKEN_NAMES[..],
        _ if columns.text_is_optional => &["text"],
        _ => &[],
    };
    [first, &PROMPT_NAMES, &TEXT_NAMES, &SPOKEN_NAMES].concat()
}

/// Whether a row of cells would do as a header.
pub(super) fn names_main_column<'a>(
    mut cells: impl Iterator<Item = &'a str>,
    columns: &Columns,
) -> bool {
    let (named, usual) = match columns.are_prompts {
        true => (&columns.text, prompt_names(columns)),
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
    /// Prompts have none, and a table whose audio is not needed may have none.
    pub(super) audio: Option<usize>,
    pub(super) are_prompts: bool,
    /// Whether a row with no text fails.
    pub(super) needs_text: bool,
    keeps_id_type: bool,
    voices: VoiceColumns,
    pub(super) text: Option<usize>,
    pub(super) id: Option<usize>,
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
        let position = |name: &str| {
            let exact = names.iter().position(|exact| columns.text_is_optional && *exact == name);
            exact.or_else(|| simple.iter().position(|candidate| candidate == name))
        };
        let named = |name: &Option<String>| match name {
            None => Ok(None),
            Some(name) => (names.iter().position(|exact| exact == name))
                .or_else(|| position(&simplified(name)))
                .or_else(|| (0..names.len()).find(|&it| shown_name(names, it) == *name))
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
        let usual_audio = || AUDIO_NAMES.iter().filter_map(|name| position(name));
        let evident_audio =
            || usual_audio().chain(0..names.len()).find(|&column| holds_paths(column));
        // In a job's table, the span is the one that the file in `output_path` was cut from.
        let span =
            |name: &str, audio: usize| position(name).filter(|_| names[audio] != OUTPUT_PATH);
        if columns.text_is_optional {
            // The rows keep any audio that they name, for a later job or loader to hear.
            let audio = named(&columns.audio)?.or_else(evident_audio);
            let is_free = |column: &usize| Some(*column) != audio;
            return Ok(Self {
                audio,
                are_prompts: true,
                needs_text: false,
                keeps_id_type: columns.keeps_id_type,
                voices: VoiceColumns::default(),
                text: named(&columns.text)?.or(usual(&prompt_names(columns)).filter(is_free)),
                id: named(&columns.id)?.or(usual(&ID_NAMES)),
                offset: audio.and_then(|audio| span("offset", audio)),
                duration: audio.and_then(|audio| span("duration", audio)),
            });
        }
        if columns.are_prompts {
            let text =
                named(&columns.text)?.or(usual(&prompt_names(columns))).ok_or_else(|| {
                    format!("{NO_PROMPT_COLUMN}: {}; name one with --text-column", listed())
                })?;
            let id = named(&columns.id)?.or(usual(&ID_NAMES));
            let is_free = |column: usize| column != text && Some(column) != id;
            let voices = match columns.audio.as_deref() {
                _ if !columns.have_voices => VoiceColumns::default(),
                Some(NO_COLUMN) if position(NO_COLUMN).is_none() => VoiceColumns::default(),
                Some(_) => VoiceColumns::only(named(&columns.audio)?),
                None => VoiceColumns::find(names, is_free, &holds_paths, columns)?,
            };
            voices.all().try_for_each(is_unique)?;
            let [offset, duration] =
                ["offset", "duration"].map(|name| position(name).filter(|_| voices.own_the_span));
            return Ok(Self {
                audio: None,
                are_prompts: true,
                needs_text: true,
                keeps_id_type: columns.keeps_id_type,
                voices,
                text: Some(text),
                id,
                offset,
                duration,
            });
        }
        let audio = named(&columns.audio)?
            .or_else(evident_audio)
            .or_else(|| usual_audio().next())
            .ok_or_else(|| {
                format!("{NO_AUDIO_COLUMN}: {}; name one with --audio-column", listed())
            })?;
        is_unique(audio)?;
        Ok(Self {
            audio: Some(audio),
            are_prompts: false,
            needs_text: false,
            keeps_id_type: false,
            voices: VoiceColumns::default(),
            text: named(&columns.text)?.or(usual(&TEXT_NAMES)),
            id: named(&columns.id)?.or(usual(&ID_NAMES)),
            offset: span("offset", audio),
            duration: span("duration", audio),
        })
    }

    /// Uses a key that the manifest's head lacked, if it has a usual name. Says whether all of
    /// its value reaches the output.
    pub(super) fn adopt(&mut self, name: &str, position: usize) -> bool {
        let has_spans = !self.is_any_table() || self.audio.is_some();
        let (role, is_carried) = match simplified(name).as_str() {
            name if TEXT_NAMES.contains(&name) => (&mut self.text, true),
            name if ID_NAMES.contains(&name) => (&mut self.id, true),
            "offset" if has_spans => (&mut self.offset, false),
            "duration" if has_spans => (&mut self.duration, false),
            _ => return false,
        };
        *role.get_or_insert(position) == position && is_carried
    }

    /// Whether its rows need neither audio nor text.
    pub(super) fn is_any_table(&self) -> bool {
        self.are_prompts && !self.needs_text
    }

    /// The column of ids, if it keeps its type. Under any other name, it is carried along too.
    pub(super) fn typed_id(&self, names: &[&str]) -> Option<usize> {
        self.id.filter(|&id| self.keeps_id_type && self.is_kept_under_own_name(id, names[id]))
    }

    pub(super) fn voices(&self) -> impl Iterator<Item = usize> {
        self.voices.all()
    }

    pub(super) fn without_text(self) -> Self {
        Self { text: None, ..self }
    }

    pub(super) fn without_spans(self) -> Self {
        Self { offset: None, duration: None, ..self }
    }

    /// For a file with no header, whose columns have no names to go by.
    pub(super) fn or_text(self, text: Option<usize>) -> Self {
        Self { text: self.text.or(text), ..self }
    }

    pub(super) fn roles(&self, names: &[&str]) -> Roles {
        let name = |position: usize| shown_name(names, position);
        Roles {
            id: self.id.map(name),
            audio: self.audio.or(self.voices.all().next()).map(name),
            text: self.text.map(name),
            offset: self.offset.map(name),
            duration: self.offset.and(self.duration).map(name),
            all: (0..names.len()).map(name).collect(),
        }
    }

    pub(super) fn is_seconds(&self, position: usize) -> bool {
        [self.offset, self.duration].contains(&Some(position))
    }

    pub(super) fn is_text(&self, position: usize) -> bool {
        [self.audio, self.text, self.id].contains(&Some(position))
            || self.voices.all().any(|it| it == position)
    }

    /// Whether the column is the row's `id` or `text`, and is called so.
    pub(super) fn is_kept_under_own_name(&self, position: usize, name: &str) -> bool {
        // A function asks for a column by its exact name, so `_id` and `Text` must stay too.
        let name = if self.is_any_table() { name.into() } else { simplified(name) };
        let role = match name.as_str() {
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
                column.and_then(&cell).map(str::trim).filter(|cell| !is_missing(cell))
            else {
                return Ok(None);
            };
            // Where commas part the cells too, `1,500` may be fifteen hundred.
            let is_decimal = decimal_comma
                || written
                    .split_once(',')
                    .is_some_and(|(whole, rest)| whole == "0" || rest.len() != 3);
            let number =
                if is_decimal { written.replace(',', ".").parse() } else { written.parse() };
            number
                .map(Some)
                .map_err(|_| format!("the {name} {written:?} is not a number of seconds"))
        };

        // With no offsets, a duration only describes the file, and is often rounded.
        let duration = self.offset.and(self.duration);
        let span = seconds("offset", self.offset)
            .and_then(|offset| Ok((offset, seconds("duration", duration)?)));
        let (offset, duration) = span.as_ref().copied().unwrap_or_default();
        // Where nothing hears the audio, a row with a bad span has none and does not fail.
        let has_no_audio = self.is_any_table() && span.is_err();
        let mut warnings = Vec::new();
        let voices = self.voices.read(&cell, &mut warnings);
        Row {
            line: Some(line),
            id: self.id.and_then(&cell),
            audio: self.audio.and_then(&cell).filter(|_| !has_no_audio),
            text: self.text.and_then(&cell),
            offset,
            duration,
            error: span.err().filter(|_| !has_no_audio).or(voices.as_ref().err().cloned()),
            voices: voices.unwrap_or_default(),
            warnings,
            ..Row::default()
        }
    }
}
