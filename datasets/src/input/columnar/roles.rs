//! Which of a typed table's columns are its audio, its text and its id, and how it holds its audio.

use std::cell::LazyCell;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{FieldRef, Fields};
use bytes::Bytes;
use pipeline_audio::Info;

use super::cells::{PATH, as_cells, child, holds_clips, holds_files, paths_of_clips};
use super::held::{Held, Rate, Samples};
use super::table::{Projection, Result, TableFile, column_at};
use crate::input::clip::Clip;
use crate::input::header::{Header, simplified};
use crate::input::types::{holds, holds_bytes};
use crate::input::voices::names_audio;
use crate::input::widening::item_of;
use crate::manifest::Columns;
use crate::storage::{Reader, Recording};

/// A column of files whose name has one of these comes before any column of paths.
const AUDIO_WORDS: [&str; 7] = ["audio", "wav", "speech", "flac", "mp3", "opus", "sound"];
/// Bare lists of numbers could be anything, so only these names make them the audio.
const SAMPLE_COLUMNS: [&str; 6] = ["audio", "wav", "array", "samples", "waveform", "speech"];
const FILES_TRIED: usize = 16;

pub(super) enum Audio {
    /// The rows name their files, or have no audio.
    Named,
    /// The rows are SQL's clips, and choose parts of their files.
    Clips,
    /// It is in the file's column of this name, and is fetched by whoever decodes it.
    Embedded(String),
    /// It travels with the rows.
    Held(Option<Samples>),
}

pub(super) fn find(table: &TableFile, columns: &Columns) -> Result<(Header, Audio)> {
    let fields = table.schema().fields();
    let names = Vec::from_iter(fields.iter().map(|field| field.name().as_str()));
    let first = LazyCell::new(|| table.batches(Projection::default()).next()?.ok());
    let first_cells = |position: usize| {
        let values = column_at(&first.as_ref()?.0, fields, position);
        // A list of numbers names no file, and may be too long to turn into text.
        let may_name_files = holds(values.data_type(), |kind| kind.is_string());
        as_cells(&values).ok().filter(|_| may_name_files)
    };
    let any = |cells: Option<ArrayRef>, is_wanted: &dyn Fn(&str) -> bool| {
        cells.is_some_and(|cells| cells.as_string::<i64>().iter().flatten().any(is_wanted))
    };
    let holds_paths = |position: usize| {
        let is_clip = holds_clips(&fields[position]);
        let paths = |cells| if is_clip { paths_of_clips(&cells) } else { cells };
        any(first_cells(position).map(paths), &|cell| names_audio(cell, columns))
    };
    if columns.are_prompts && !columns.text_is_optional {
        let header = Header::find(&names, holds_paths, columns)?;
        return refuse_bytes(&header, fields).map(|()| (header, Audio::Named));
    }
    let find = |audio: Option<&FieldRef>| {
        let audio = columns.audio.clone().or(audio.map(|field| field.name().clone()));
        Header::find(&names, holds_paths, &Columns { audio, ..columns.clone() })
    };
    let is_recording = |field: &&FieldRef| {
        let rate = Samples::of(field, fields).map(|samples| samples.rate);
        holds_files(field) || matches!(rate, Some(Rate::Field(_)))
    };
    let recordings = || fields.iter().filter(is_recording);
    let has_word =
        |field: &&FieldRef| AUDIO_WORDS.iter().any(|word| simplified(field.name()).contains(word));
    let is_samples = |field: &&FieldRef| {
        SAMPLE_COLUMNS.contains(&&*simplified(field.name())) && Samples::of(field, fields).is_some()
    };
    let likeliest = recordings().find(|field| field.name() == "audio");
    let mut header = find(likeliest.or(recordings().find(has_word)));
    let other = match &header {
        Ok(header) if header.audio.is_some() => None,
        // Where no audio is needed, other bytes are likelier pictures or documents.
        Ok(_) => fields.iter().find(is_samples),
        Err(_) => {
            let is_audio =
                |field: &&FieldRef| !holds_files(field) || starts_with_audio(table, field);
            recordings().find(is_audio).or(fields.iter().find(is_samples))
        }
    };
    if other.is_some() {
        header = find(other);
    }
    let mut header = header?;
    let is_no_text = |position: usize| {
        fields[position].data_type().is_nested() || holds_bytes(fields[position].data_type())
    };
    if header.is_any_table() && header.text.is_some_and(is_no_text) {
        header = header.without_text();
    }
    let Some(position) = header.audio else { return Ok((header, Audio::Named)) };
    let chooses_parts = || any(first_cells(position), &|cell| Clip::parse(cell).is_some());
    let audio = match holding(table, &fields[position], columns)? {
        Audio::Named if holds_clips(&fields[position]) && chooses_parts() => Audio::Clips,
        audio => audio,
    };
    // Beside a job's own files, `offset` and `duration` are the span that a file was cut from.
    let is_from_job = holds_files(&fields[position])
        && ["num_frames", "num_samples", "warning"].iter().all(|name| names.contains(name));
    Ok((if is_from_job { header.without_spans() } else { header }, audio))
}

/// Whether any of a column's first files is audio, or there are none to tell by.
fn starts_with_audio(table: &TableFile, field: &FieldRef) -> bool {
    let first_files = || {
        let projection = Projection { embedded: None, bulky: vec![field.name().clone()] };
        let (rows, _) = table.batches(projection).next()?.ok()?;
        Some(Held::of(rows.column_by_name(field.name())?, None).ok()?.files)
    };
    let is_audio = |file: &[u8]| {
        let file = Reader::of_bytes(Bytes::copy_from_slice(file));
        Info::probe(Recording::new(file).source()).is_ok()
    };
    let files = first_files().filter(|files| files.null_count() < files.len());
    files.is_none_or(|files| files.iter().flatten().take(FILES_TRIED).any(is_audio))
}

fn holding(table: &TableFile, audio: &FieldRef, columns: &Columns) -> Result<Audio> {
    let samples = Samples::of(audio, table.schema().fields());
    let kind = audio.data_type();
    let holds_numbers =
        holds(kind, |kind| item_of(kind).is_some_and(|item| item.data_type().is_numeric()));
    let is_named_for_its_paths = columns.audio.is_some() && child(kind, PATH).is_some();
    Ok(match table {
        TableFile::Parquet(_) | TableFile::Ipc(_) if holds_files(audio) => {
            Audio::Embedded(audio.name().clone())
        }
        _ if holds_files(audio) || samples.is_some() => Audio::Held(samples),
        _ if holds_numbers && !is_named_for_its_paths && !columns.text_is_optional => {
            return Err(format!(
                "the column {:?} holds lists. To be audio, they must be floats or 16-bit integers, with a `sampling_rate` beside them",
                audio.name()
            )
            .into());
        }
        _ => Audio::Named,
    })
}

fn refuse_bytes(header: &Header, fields: &Fields) -> Result<()> {
    let with_bytes = |position: usize| {
        holds_bytes(fields[position].data_type()).then(|| fields[position].name())
    };
    if let Some(name) = header.voices().find_map(with_bytes) {
        Err(format!("the column {name:?} holds bytes; voices must be named by their paths").into())
    } else if let Some(name) = header.text.and_then(with_bytes) {
        Err(format!("the column {name:?} holds bytes, and not text").into())
    } else {
        Ok(())
    }
}
