//! Collects rows from any kind of input into a piece's columns.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, AsArray, Float64Builder, Int64Builder, LargeStringBuilder, ListBuilder,
    RecordBatch, StructArray, UInt32Builder, UInt64Builder, new_null_array,
};
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use pipeline_stage::secrets::hide_urls;

use super::column::{CHANNEL, INPUT_COLUMNS, MORE_VOICES, TYPED_ID, WARNING};
use super::written::{Table, TableBuilder, integer, misfit_opening};
use crate::storage::{is_s3, is_url};
use crate::{Columns, column};

pub(super) const BLANK_TEXT: &str = "the text is empty or missing";

/// One row, as its input wrote it.
#[derive(Default)]
pub(super) struct Row<'a> {
    pub(super) line: Option<u64>,
    pub(super) id: Option<&'a str>,
    pub(super) audio: Option<&'a str>,
    /// Where the audio is, if that is not at the path `audio`.
    pub(super) location: Option<String>,
    /// Whether its audio travels with it, so that it needs no path.
    pub(super) holds_audio: bool,
    pub(super) channel: Option<u32>,
    /// A prompt's, in place of `audio`.
    pub(super) voices: Vec<String>,
    pub(super) text: Option<&'a str>,
    pub(super) offset: Option<f64>,
    pub(super) duration: Option<f64>,
    pub(super) error: Option<String>,
    pub(super) warnings: Vec<String>,
}

pub(super) struct RowsBuilder<'a> {
    /// What relative paths are relative to.
    base: &'a str,
    has_audio: bool,
    needs_text: bool,
    /// The file's name among several, for the ids of prompts that have none.
    label: Option<&'a str>,
    /// Only where prompts may have voices.
    voices: Option<(&'a Columns, ListBuilder<LargeStringBuilder>)>,
    /// The line of the last prompt, and how many have been on it.
    last_line: (u64, u64),
    ids: LargeStringBuilder,
    integer_ids: Option<Int64Builder>,
    paths: LargeStringBuilder,
    texts: LargeStringBuilder,
    lines: UInt64Builder,
    offsets: Float64Builder,
    durations: Float64Builder,
    channels: Option<UInt32Builder>,
    errors: LargeStringBuilder,
    warnings: LargeStringBuilder,
    written: TableBuilder<'a>,
}

impl<'a> RowsBuilder<'a> {
    pub(super) fn new(base: &'a str, table: &'a Table) -> Self {
        Self {
            base,
            has_audio: table.has_audio,
            needs_text: table.needs_text,
            label: None,
            voices: None,
            last_line: (0, 0),
            ids: Default::default(),
            integer_ids: table.has_integer_ids.then(Default::default),
            paths: Default::default(),
            texts: Default::default(),
            lines: Default::default(),
            offsets: Default::default(),
            durations: Default::default(),
            channels: table.has_channels.then(Default::default),
            errors: Default::default(),
            warnings: Default::default(),
            written: TableBuilder::new(table),
        }
    }

    /// `earlier` is the first line, and how many rows of the pieces before are on it.
    pub(super) fn for_prompts(self, columns: &'a Columns, earlier: (u64, u64)) -> Self {
        let voices = columns.have_voices.then(|| (columns, ListBuilder::default()));
        Self { voices, last_line: earlier, label: columns.label.as_deref(), ..self }
    }

    fn locate(&self, written: &str) -> Result<String, String> {
        locate(self.base, written)
    }

    /// The locations of a prompt's voices: its own, or else the default ones.
    fn locate_voices(&self, written: &[String]) -> Result<Vec<String>, String> {
        let Some((columns, _)) = &self.voices else { return Ok(Vec::new()) };
        match (written.len(), 1 + columns.extra_voices) {
            (0, _) => Ok(columns.default_voices.clone()),
            (count, most) if count > most => {
                Err(format!("it names {count} voices, and the model takes {most} at most"))
            }
            _ => written.iter().map(|voice| self.locate(voice)).collect(),
        }
    }

    /// A prompt with no id has its line's number. A JSON array may have many on one line.
    fn prompt_id(&mut self, row: &Row<'_>) -> String {
        let (line, (last, count)) = (row.line.unwrap_or_default(), self.last_line);
        self.last_line = (line, if line == last { count + 1 } else { 1 });
        let is_given = |id: &&str| !id.trim().is_empty();
        let place = match (row.id.filter(is_given).or(row.audio.filter(is_given)), self.last_line.1)
        {
            (Some(id), _) => return id.into(),
            (None, 1) => line.to_string(),
            (None, place) => format!("{line}.{place}"),
        };
        match self.label {
            Some(file) => format!("{file}#{place}"),
            None => place,
        }
    }

    /// `cell` gives the row's value in each of the input's columns.
    pub(super) fn push<'c>(&mut self, mut row: Row<'_>, cell: impl Fn(usize) -> Option<&'c str>) {
        let is_blank = row.text.is_none_or(|text| text.trim().is_empty());
        let mut more_voices = Vec::new().into_iter();
        let path = match row.audio.filter(|audio| !audio.trim().is_empty()) {
            _ if row.location.is_some() => Ok(row.location.take()),
            _ if row.holds_audio => Ok(None),
            _ if is_blank && self.needs_text => Err(BLANK_TEXT.into()),
            // Nothing will hear it, and a function may know how to fetch it.
            Some(written) if !self.has_audio => Ok(self.locate(written).ok()),
            Some(written) => self.locate(written).map(Some),
            None if self.has_audio => Err("the audio path is empty or missing".into()),
            None => {
                if row.voices.is_empty() {
                    (row.offset, row.duration) = (None, None);
                }
                self.locate_voices(&row.voices).map(|voices| {
                    more_voices = voices.into_iter();
                    more_voices.next()
                })
            }
        };
        if let Some((_, lists)) = &mut self.voices {
            lists.append_value(more_voices.map(Some));
        }
        if row.channel.is_some() && self.channels.is_none() {
            let cause = "it chooses a channel, and the first rows of its manifest are whole files";
            row.error.get_or_insert(cause.into());
        }
        self.written.push(cell, &mut row.warnings);
        if let Some(ids) = &mut self.integer_ids {
            ids.append_option(row.id.and_then(integer));
            if let Some(id) = row.id.filter(|id| integer(id).is_none()) {
                let opening = misfit_opening(column::ID);
                row.warnings.push(format!("{opening}{id:?}, and in earlier rows a whole number"));
            }
        }
        let prompt_id = (!self.has_audio).then(|| self.prompt_id(&row));
        self.ids.append_value(prompt_id.as_deref().or(row.id).or(row.audio).unwrap_or_default());
        self.paths.append_option(path.as_ref().ok().and_then(Option::as_ref));
        self.texts.append_option(row.text);
        self.lines.append_option(row.line);
        self.offsets.append_option(row.offset);
        self.durations.append_option(row.duration);
        self.channels.iter_mut().for_each(|channels| channels.append_option(row.channel));
        self.errors.append_option(row.error.or(path.err()));
        self.warnings.append_option((!row.warnings.is_empty()).then(|| row.warnings.join("; ")));
    }

    pub(super) fn finish(mut self) -> RecordBatch {
        let rows = self.ids.len();
        let voices =
            self.voices.map(|(_, mut lists)| (MORE_VOICES, Arc::new(lists.finish()) as ArrayRef));
        let columns = [
            (column::ID, Arc::new(self.ids.finish()) as ArrayRef),
            (column::PATH, Arc::new(self.paths.finish())),
            (column::TEXT, Arc::new(self.texts.finish())),
            (column::LINE, Arc::new(self.lines.finish())),
            (column::OFFSET, Arc::new(self.offsets.finish())),
            (column::DURATION, Arc::new(self.durations.finish())),
            (column::ERROR, Arc::new(self.errors.finish())),
            (WARNING, Arc::new(self.warnings.finish())),
            (INPUT_COLUMNS, Arc::new(self.written.finish(rows))),
        ];
        let channels = self.channels.map(|mut it| (CHANNEL, Arc::new(it.finish()) as ArrayRef));
        let ids = self.integer_ids.map(|mut ids| (TYPED_ID, Arc::new(ids.finish()) as ArrayRef));
        batch(columns.into_iter().chain(voices).chain(channels).chain(ids))
    }
}

/// Columns of one length, of which only `id` is never null.
pub(super) fn batch<'a>(columns: impl IntoIterator<Item = (&'a str, ArrayRef)>) -> RecordBatch {
    let with_field = |(name, array): (&str, ArrayRef)| {
        (Arc::new(Field::new(name, array.data_type().clone(), name != column::ID)), array)
    };
    StructArray::from(columns.into_iter().map(with_field).collect::<Vec<_>>()).into()
}

/// `rows`, with these columns in place of its own or after them.
pub(super) fn with_columns<'a>(
    rows: &'a RecordBatch,
    new: impl IntoIterator<Item = (&'a str, ArrayRef)>,
) -> RecordBatch {
    let names = rows.schema_ref().fields().iter().map(|field| field.name().as_str());
    let mut columns = Vec::from_iter(names.zip(rows.columns().iter().cloned()));
    for (name, values) in new {
        match columns.iter_mut().find(|(known, _)| *known == name) {
            Some((_, old)) => *old = values,
            None => columns.push((name, values)),
        }
    }
    batch(columns)
}

pub(super) fn ids(rows: &RecordBatch) -> impl Iterator<Item = &str> {
    rows[column::ID].as_string::<i64>().iter().flatten()
}

/// A manifest's rows as a piece, whose one column of its own is `path`.
pub(super) fn with_path_as_written(rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let written = StructArray::from(rows.project(&[rows.schema_ref().index_of(column::PATH)?])?);
    let names = rows.schema_ref().fields().iter().map(|field| field.name().as_str());
    Ok(batch(names.zip(rows.columns().iter().cloned()).chain([
        (WARNING, new_null_array(&DataType::LargeUtf8, rows.num_rows())),
        (INPUT_COLUMNS, Arc::new(written)),
    ])))
}

/// Where a path that a manifest wrote leads, from `base`.
pub(super) fn locate(base: &str, written: &str) -> Result<String, String> {
    match written {
        url if is_s3(url.trim()) => Ok(url.trim().into()),
        url if is_url(url) => Err(format!("{}: of URLs, only s3:// is supported", hide_urls(url))),
        key if is_s3(base) && !key.starts_with('/') => Ok(join_key(base, key)),
        _ => Ok(join_path(base, written)),
    }
}

/// Backslashes and outer spaces are legal in a name, so they are mended only if it isn't one.
fn join_path(base: &str, written: &str) -> String {
    let join = |relative: &str| -> PathBuf {
        let joined = Path::new(base).join(relative);
        joined.components().filter(|part| *part != Component::CurDir).collect()
    };
    let mut path = join(written);
    if (written.contains('\\') || written.trim() != written) && !path.exists() {
        path = join(&written.trim().replace('\\', "/"));
    }
    path.to_string_lossy().into()
}

/// A bucket has no folders to follow, so `.` and `..` are worked out here.
fn join_key(base: &str, written: &str) -> String {
    /// `s3:`, nothing, and the bucket.
    const FIXED_PARTS: usize = 3;
    let mut parts: Vec<&str> = base.split('/').collect();
    for part in written.trim().split(['/', '\\']) {
        match part {
            "" | "." => {}
            ".." if parts.len() > FIXED_PARTS && parts.last() != Some(&"..") => _ = parts.pop(),
            part => parts.push(part),
        }
    }
    parts.join("/")
}
