//! LibriSpeech: beside each chapter's audio, a `.trans.txt` has a line for each file.

use std::collections::{BTreeMap, HashSet};

use super::folder::Found;
use super::kaldi::entries;
use super::records::{self, Field, Parts, Record, with_own_names};
use super::source::Source;
use super::text::read_whole;
use crate::column::{ID, PATH, TEXT};
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::Storage;
use crate::threads::map_on_threads;

pub(super) const TRANSCRIPTS: &str = ".trans.txt";
const FILES_AT_ONCE: usize = 16;

/// Its text, and its files.
type Utterance<'a> = (Option<&'a str>, Vec<&'a Found>);

pub(super) fn open(
    storage: &Storage,
    root: &str,
    files: &[Found],
    columns: &Columns,
) -> Result<Source, Cause> {
    let chapters: Vec<&str> =
        files.iter().map(|file| &*file.name).filter(|name| name.ends_with(TRANSCRIPTS)).collect();
    let texts = map_on_threads(&chapters, FILES_AT_ONCE, |name| {
        let file = storage.start_opening(&format!("{root}/{name}"), 1 << 20).wait();
        file.and_then(|file| read_whole(file, columns)).map_err(|error| format!("{name}: {error}"))
    })?;
    // By folder and id.
    let mut utterances: BTreeMap<(&str, &str), Utterance<'_>> = BTreeMap::new();
    let mut disputed = HashSet::new();
    for (chapter, text) in chapters.iter().zip(&texts) {
        for (_, id, text) in entries(text) {
            let key = (split(chapter).0, id);
            if *utterances.entry(key).or_default().0.get_or_insert(text) != text {
                disputed.insert(key);
            }
        }
    }
    for file in files.iter().filter(|file| file.is_audio()) {
        utterances.entry(split(&file.name)).or_default().1.push(file);
    }
    let records = || {
        utterances.iter().flat_map(|(key, (text, files))| {
            let (id, is_disputed) = (key.1, disputed.contains(key));
            (0..files.len().max(1)).map(move |index| {
                let mut record = record(id, *text, files.get(index).copied(), index);
                if is_disputed {
                    record.error =
                        Some(format!("{id} has two different lines in its {TRANSCRIPTS}"));
                }
                record
            })
        })
    };
    let (rows, description) = records::read_all(
        "LibriSpeech",
        records,
        root,
        &with_own_names(columns),
        Parts::default(),
    )?;
    Ok(Source::held(rows, description))
}

/// A file's folder, and its name without the extension.
fn split(name: &str) -> (&str, &str) {
    let (folder, name) = name.rsplit_once('/').unwrap_or(("", name));
    (folder, name.rsplit_once('.').map_or(name, |(stem, _)| stem))
}

/// `copy` counts the files of one utterance, as when its FLAC was converted in place.
fn record<'a>(
    id: &'a str,
    text: Option<&'a str>,
    file: Option<&'a Found>,
    copy: usize,
) -> Record<'a> {
    let name = file.map(|file| &*file.name);
    let mut numbers = id.split('-').filter(|_| text.is_some());
    let fields = vec![
        Field::text(ID, name.filter(|_| text.is_none() || copy > 0).or(Some(id))),
        Field::text(PATH, name),
        Field::text(TEXT, text),
        Field::text("speaker_id", numbers.next()),
        Field::text("chapter_id", numbers.next()),
    ];
    let error =
        file.map_or(Some(format!("the audio file of {id} is missing")), |it| it.error.clone());
    let warning = match (text, copy) {
        (None, _) => Some(format!("no {TRANSCRIPTS} has a line for it")),
        (_, 1..) => Some(format!("another file has the id {id}")),
        _ => None,
    };
    Record { fields, error, warnings: warning.into_iter().collect(), ..Record::default() }
}
