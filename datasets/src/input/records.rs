//! Rows that come as keys and values, whose columns are found by looking at them.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::array::RecordBatch;

use super::NO_ROWS;
use super::clip::Clip;
use super::header::Header;
use super::json::audio_path;
use super::nested::Shape;
use super::rows::RowsBuilder;
use super::source::Description;
use super::voices::names_audio;
use super::written::{Kind, Table};
use crate::column::{ID, PATH, TEXT};
use crate::error::Cause;
use crate::manifest::Columns;

#[derive(Clone)]
pub(super) struct Field<'a> {
    pub(super) key: Cow<'a, str>,
    /// `None` for null. Anything but a string stays as written, so a long id keeps its digits.
    pub(super) text: Option<Cow<'a, str>>,
    pub(super) is_quoted: bool,
}

impl<'a> Field<'a> {
    pub(super) fn text(key: &'a str, text: Option<impl Into<Cow<'a, str>>>) -> Self {
        Self { key: key.into(), text: text.map(Into::into), is_quoted: true }
    }

    pub(super) fn number(key: &'a str, number: Option<impl ToString>) -> Self {
        Self { is_quoted: false, ..Self::text(key, number.map(|it| it.to_string())) }
    }

    pub(super) fn into_owned(self) -> Field<'static> {
        let text = self.text.map(|text| text.into_owned().into());
        Field { key: self.key.into_owned().into(), text, is_quoted: self.is_quoted }
    }
}

#[derive(Clone, Default)]
pub(super) struct Record<'a> {
    pub(super) line: Option<u64>,
    pub(super) fields: Vec<Field<'a>>,
    /// Where the audio is, if no field says so.
    pub(super) location: Option<String>,
    pub(super) channel: Option<u32>,
    pub(super) error: Option<String>,
    pub(super) warnings: Vec<String>,
}

impl<'a> Record<'a> {
    /// Adds a field. If its key is taken, it gets `prefix` before it.
    pub(super) fn add(&mut self, mut field: Field<'a>, prefix: &str) {
        while self.fields.iter().any(|known| known.key.eq_ignore_ascii_case(&field.key)) {
            field.key = format!("{prefix}_{}", field.key).into();
        }
        // More would be refused in any case.
        if self.fields.len() <= Table::MAX_COLUMNS + 2 {
            self.fields.push(field);
        }
    }
}

/// The keys that were seen, in their order.
#[derive(Default)]
pub(super) struct Keys {
    positions: HashMap<String, usize>,
    names: Vec<String>,
    kinds: Vec<Kind>,
    holds_paths: Vec<bool>,
    holds_clips: Vec<bool>,
    shapes: Vec<Shape>,
    /// What a new key starts as. A layout's nested values stay text.
    first_shape: Shape,
}

impl Keys {
    /// Keys whose arrays and objects become lists and structs.
    pub(super) fn with_nesting() -> Self {
        Self { first_shape: Shape::Unseen, ..Self::default() }
    }

    pub(super) fn learn(&mut self, fields: Vec<Field<'_>>, columns: &Columns) {
        for Field { key, text, is_quoted } in fields {
            let column = self.positions.get(&*key).copied().unwrap_or_else(|| {
                self.positions.insert(key.to_string(), self.names.len());
                self.names.push(key.into_owned());
                self.kinds.push(Kind::Empty);
                self.holds_paths.push(false);
                self.holds_clips.push(false);
                self.shapes.push(self.first_shape.clone());
                self.names.len() - 1
            });
            let Some(text) = text else { continue };
            self.kinds[column].widen(if is_quoted { Kind::Text } else { Kind::of(&text, false) });
            self.shapes[column].learn((!is_quoted).then_some(&*text));
            self.holds_clips[column] = self.holds_clips[column] || Clip::parse(&text).is_some();
            self.holds_paths[column] =
                self.holds_paths[column] || names_audio(&audio_path(text), columns);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub(super) fn columns(
        &self,
        columns: &Columns,
        has_spans: bool,
    ) -> Result<(Header, Table), String> {
        let names: Vec<&str> = self.names.iter().map(String::as_str).collect();
        let header = Header::find(&names, |column| self.holds_paths[column], columns)?;
        let header = if has_spans { header } else { header.without_spans() };
        let mut table = Table::new(&names, &self.kinds, &header, false)?;
        table.nest(|position| {
            // A `prompt` may be a list of messages, which no step needs as text.
            let is_read = header.is_text(position)
                && !(columns.text_is_optional && header.text == Some(position));
            self.shapes[position].data_type().filter(|_| !is_read)
        });
        table.has_integer_ids =
            header.typed_id(&names).is_some_and(|id| self.kinds[id] == Kind::Integer);
        if header.audio.is_some_and(|audio| self.holds_clips[audio]) {
            table.expect_clips();
        }
        Ok((header, table))
    }

    pub(super) fn push(&self, record: Record<'_>, header: &Header, rows: &mut RowsBuilder) {
        let Record { line, fields, location, channel, error, mut warnings } = record;
        let (mut cells, mut header) = (vec![None; self.names.len()], *header);
        let mut clip = None;
        for Field { key, text, .. } in fields {
            match (self.positions.get(&*key), text) {
                (_, None) => {}
                (Some(&at), Some(text)) if Some(at) == header.audio => {
                    clip = Clip::parse(&text).map(|clip| (clip, text.clone()));
                    cells[at] = Some(audio_path(text));
                }
                (Some(&at), text) => cells[at] = text,
                (None, Some(text)) => {
                    if !header.adopt(&key, cells.len()) {
                        warnings
                            .push(format!("{key} is {text:?}, and earlier rows have no such key"));
                    }
                    cells.push(Some(text));
                }
            }
        }
        let cell = |column: usize| cells[column].as_deref();
        let mut row = header.row(0, cell, false);
        (row.line, row.location, row.channel) = (line, location, channel);
        row.error = error.or(row.error);
        row.warnings.extend(warnings);
        let Some((clip, written)) = &clip else { return rows.push(row, cell) };
        clip.apply(&mut row);
        // The column keeps the whole clip, since its path alone would name another sound.
        let is_audio = |column: usize| Some(column) == header.audio;
        rows.push(row, |column| if is_audio(column) { Some(written) } else { cell(column) });
    }
}

/// For a layout whose records we make: their `id`, `path` and `text`, unless others are named.
pub(super) fn with_own_names(columns: &Columns) -> Columns {
    let mut columns = columns.clone();
    columns.audio.get_or_insert(PATH.into());
    columns.id.get_or_insert(ID.into());
    columns.text.get_or_insert(TEXT.into());
    columns
}

/// What a layout's records may say, besides which file they are.
#[derive(Clone, Copy, Default)]
pub(super) struct Parts {
    pub(super) has_spans: bool,
    pub(super) has_channels: bool,
}

/// Reads all the rows at once. `records` is called twice, so that they need not all be in memory.
pub(super) fn read_all<'a, I: Iterator<Item = Record<'a>>>(
    kind: &'static str,
    records: impl Fn() -> I,
    base: &str,
    columns: &Columns,
    parts: Parts,
) -> Result<(RecordBatch, Description), Cause> {
    let mut keys = Keys::default();
    records().for_each(|record| keys.learn(record.fields, columns));
    if keys.is_empty() {
        return Err(NO_ROWS[0].into());
    }
    let (header, mut table) = keys.columns(columns, parts.has_spans)?;
    table.has_channels = parts.has_channels;
    let mut rows = RowsBuilder::new(base, &table);
    records().for_each(|record| keys.push(record, &header, &mut rows));
    Ok((rows.finish(), table.description(kind, base)))
}
