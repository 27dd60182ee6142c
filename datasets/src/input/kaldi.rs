//! A Kaldi data folder: `wav.scp`, joined by id with `segments`, `text` and the `utt2…` files.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;

use super::command::converted_file;
use super::records::{self, Field, Parts, Record, with_own_names};
use super::source::Source;
use super::text::{Text, read_whole};
use crate::column::{DURATION, ID, OFFSET, PATH, TEXT};
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::{Storage, if_present, parent};

pub(super) const WAV_SCP: &str = "wav.scp";
/// Given one of these, the whole folder is read.
pub(super) const COMPANIONS: [&str; 4] = ["segments", "text", "utt2spk", "utt2lang"];

/// Each line's number, its first word, and the rest.
pub(super) fn entries(text: &str) -> impl Iterator<Item = (u64, &str, &str)> {
    crate::text::lines(text, 1).map(|(number, line)| {
        let line = line.trim_ascii();
        let (key, value) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        (number, key, value.trim_ascii_start())
    })
}

/// A file's values by key. A key with two different ones has neither.
struct Lookup<'a> {
    name: &'a str,
    values: HashMap<&'a str, Option<&'a str>>,
}

impl<'a> Lookup<'a> {
    fn new(name: &'a str, text: &'a str) -> Self {
        let mut values = HashMap::new();
        for (_, key, value) in entries(text) {
            match values.entry(key) {
                Entry::Vacant(entry) => _ = entry.insert(Some(value)),
                Entry::Occupied(mut entry) => _ = entry.get_mut().take_if(|first| *first != value),
            }
        }
        Self { name, values }
    }

    fn get(&self, key: &str, record: &mut Record<'_>) -> Option<&'a str> {
        let value = *self.values.get(key)?;
        if value.is_none() {
            record.error = Some(format!("{} has two different lines for {key:?}", self.name));
        }
        value
    }
}

/// Only a script that is named `wav.scp` has companions.
pub(super) fn open(storage: &Storage, script: &str, columns: &Columns) -> Result<Source, Cause> {
    let folder = parent(script);
    let text = Text::open(storage.open(script)?.into(), columns)?;
    let has_companions = script.trim_end_matches(".gz").ends_with(&format!("/{WAV_SCP}"));
    let read = |name: &str| -> io::Result<String> {
        for suffix in ["", ".gz"].into_iter().filter(|_| has_companions) {
            if let Some(file) = if_present(storage.open(&format!("{folder}/{name}{suffix}")))? {
                return read_whole(file, columns);
            }
        }
        Ok(String::new())
    };
    let script = text.read_all()?;
    let [segments, texts, speakers, languages] =
        COMPANIONS.map(|name| read(name).map_err(|error| format!("{name}: {error}")));
    let [segments, texts, speakers, languages] = [segments?, texts?, speakers?, languages?];
    let recordings = Lookup::new(WAV_SCP, &script);
    let texts = Lookup::new("text", &texts);
    let labels = [
        ("speaker", Lookup::new("utt2spk", &speakers)),
        ("language", Lookup::new("utt2lang", &languages)),
    ];
    let has_spans = entries(&segments).next().is_some();
    let utterances = if has_spans { &segments } else { &script };
    let records = || {
        entries(utterances).map(|(line, id, value)| {
            let mut record = Record { line: Some(line), ..Record::default() };
            record.fields.push(Field::text(ID, Some(id)));
            match has_spans {
                true => add_segment(&mut record, value, &recordings),
                false => add_file(&mut record, Some(value)),
            }
            let text = texts.get(id, &mut record);
            if text.is_none() && !texts.values.is_empty() {
                record.warnings.push("the file `text` has no line for it".into());
            }
            record.fields.push(Field::text(TEXT, text));
            for (name, lookup) in labels.iter().filter(|(_, lookup)| !lookup.values.is_empty()) {
                let label = lookup.get(id, &mut record);
                record.fields.push(Field::text(name, label));
            }
            record
        })
    };
    let has_channels = script.contains("sph2pipe")
        || entries(&segments).any(|(_, _, value)| value.split_whitespace().count() > 3);
    let base = columns.options.base(folder);
    let parts = Parts { has_spans, has_channels };
    let (rows, mut description) =
        records::read_all("Kaldi", records, &base, &with_own_names(columns), parts)?;
    text.describe(&mut description);
    let mut unused = texts.values;
    entries(utterances).for_each(|(_, id, _)| _ = unused.remove(id));
    if let Some(first) = unused.keys().min() {
        let count = unused.len();
        description.warn(format!("lines of `text` with no audio: {count}, such as {first:?}"));
    }
    Ok(Source::held(rows, description))
}

fn add_file<'a>(record: &mut Record<'a>, entry: Option<&'a str>) {
    let is_in_archive = |entry: &str| {
        entry.rsplit_once(".ark:").is_some_and(|(_, offset)| offset.parse::<u64>().is_ok())
    };
    let mut path = entry;
    match entry.map(|entry| (entry, entry.strip_suffix('|'))) {
        Some((_, Some(command))) => match converted_file(command.trim()) {
            Ok((file, channel)) => (path, record.channel) = (Some(file), channel),
            Err(cause) => (path, record.error) = (None, Some(cause)),
        },
        Some((entry, _)) if is_in_archive(entry) => {
            record.error =
                Some("audio in a Kaldi archive can't be read; list the audio files".into());
        }
        _ => {}
    }
    record.fields.push(Field::text(PATH, path));
}

/// `value` is a recording's id, a start, an end or -1, and perhaps a channel.
fn add_segment<'a>(record: &mut Record<'a>, value: &'a str, recordings: &Lookup<'a>) {
    let words: Vec<&str> = value.split_whitespace().collect();
    let recording = words.first().copied().unwrap_or_default();
    let entry = recordings.get(recording, record);
    add_file(record, entry);
    let seconds = |word: &str| word.parse().ok().filter(|it: &f64| it.is_finite());
    let parsed = match words[..] {
        [_, start, end] => seconds(start).zip(seconds(end)).zip(Some(None)),
        [_, start, end, channel] => {
            seconds(start).zip(seconds(end)).zip(channel.parse().ok().map(Some))
        }
        _ => None,
    };
    let (mut offset, mut duration) = (None, None);
    let fault = match parsed {
        None => Some(format!("in segments, {value:.100?} is not a recording, a start and an end")),
        Some(_) if entry.is_none() => {
            Some(format!("the recording {recording:?} is missing from {WAV_SCP}"))
        }
        Some(((start, end), _)) if end <= start && end != -1.0 => {
            Some(format!("the segment ends at {end} s, and starts at {start} s"))
        }
        Some(((start, end), channel)) => {
            // To a nanosecond, so that 0.65 - 0.4 is 0.25.
            (offset, duration) =
                (Some(start), (end > 0.0).then(|| ((end - start) * 1e9).round() / 1e9));
            record.channel = record.channel.or(channel);
            None
        }
    };
    record.error = record.error.take().or(fault);
    record.fields.extend([
        Field::text("recording_id", Some(recording)),
        Field::number(OFFSET, offset),
        Field::number(DURATION, duration),
    ]);
}
