//! Turns a typed table's batches into the columns of pieces.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, LargeStringBuilder, RecordBatch, StructArray,
    UInt64Array, new_null_array,
};
use arrow::datatypes::{DataType, FieldRef, Fields};

use super::cells::{as_cells, child_values, holds_clips, is_bulky, paths_of_clips};
use super::held::{Held, Rate};
use super::roles::{self, Audio};
use super::table::{Batch, Projection, Result, TableFile, column_at};
use crate::column::{DURATION, ERROR, ID, LINE, OFFSET, PATH, TEXT};
use crate::input::clip::Clip;
use crate::input::column::{AUDIO_FILE, INPUT_COLUMNS, TYPED_ID, WARNING};
use crate::input::header::Header;
use crate::input::rows::{BLANK_TEXT, RowsBuilder, batch, with_columns};
use crate::input::source::Description;
use crate::input::types::{converted, own_field};
use crate::input::written::{Kind, Table};
use crate::manifest::Columns;

pub(super) struct Columnar {
    pub(super) file: TableFile,
    base: String,
    columns: Columns,
    /// What comes before its line in the id of a row that has none.
    id_prefix: String,
    header: Header,
    audio: Audio,
    /// The position of the audio's column, if only its files' names are carried along.
    named_audio: Option<usize>,
    /// It has no columns, since those are taken over whole and not cell by cell.
    table: Table,
    description: Description,
    /// The columns that are carried along, and their positions in the file.
    own_fields: Fields,
    own_positions: Vec<usize>,
    /// The type of the ids, if they keep one that is not text.
    id_type: Option<DataType>,
}

impl Columnar {
    /// `name` is that of the table's file.
    pub(super) fn new(
        file: TableFile,
        base: String,
        name: Option<&str>,
        columns: &Columns,
    ) -> Result<Self> {
        let (header, audio) = roles::find(&file, columns)?;
        let fields = file.schema().fields();
        let names = Vec::from_iter(fields.iter().map(|field| field.name().as_str()));
        let mut table = Table::new(&names, &vec![Kind::Text; names.len()], &header, false)?;
        if matches!(audio, Audio::Clips) {
            table.expect_clips();
        }
        let named_audio = header.audio.filter(|_| !header.are_prompts);
        let is_unwanted = |field: &FieldRef| {
            let wanted = columns.bulky_columns.as_ref();
            is_bulky(field.data_type()) && wanted.is_some_and(|names| !names.contains(field.name()))
        };
        table.retain(|position| Some(position) == header.audio || !is_unwanted(&fields[position]));
        let field_of = |(position, name): (usize, &str)| match Some(position) == named_audio {
            true => own_field(name, &DataType::Utf8),
            false => own_field(name, fields[position].data_type()),
        };
        let own_fields = table.names().map(field_of).collect::<std::result::Result<Vec<_>, _>>()?;
        let own_positions = table.names().map(|(position, _)| position).collect();
        let id = header.typed_id(&names).map(|position| fields[position].data_type());
        let id = id.map(|kind| own_field(ID, kind)).transpose()?;
        let id_type = id.map(|field| field.data_type().clone());
        let name = columns.label.as_deref().or(name.filter(|_| !columns.are_prompts));
        let description = table.description(file.kind(), &base);
        table.retain(|_| false);
        Ok(Self {
            id_prefix: name.map_or(String::new(), |name| format!("{name}#")),
            id_type: id_type.filter(|kind| !kind.is_string() && !kind.is_null()),
            own_fields: own_fields.into(),
            columns: columns.clone(),
            own_positions,
            description,
            file,
            base,
            header,
            audio,
            named_audio,
            table,
        })
    }

    fn fields(&self) -> &Fields {
        self.file.schema().fields()
    }

    pub(super) fn description(&self) -> Description {
        let mut description = self.description.clone();
        if let (Audio::Embedded(_) | Audio::Held(_), Some(name)) =
            (&self.audio, &description.columns.audio)
        {
            description.notes.push(format!("the audio is inside the rows, in {name}"));
        }
        description
    }

    pub(super) fn projection(&self) -> Projection {
        let is_held = matches!(self.audio, Audio::Held(_));
        let own = self.own_positions.iter().copied();
        let own = own.filter(|position| is_held || Some(*position) != self.named_audio);
        let whole = own.chain(self.header.id).chain(self.header.text);
        Projection {
            embedded: if let Audio::Embedded(name) = &self.audio {
                Some(name.clone())
            } else {
                None
            },
            bulky: whole.map(|position| self.fields()[position].name().clone()).collect(),
        }
    }

    /// One of the table's columns, after `change`. Its name is put before any error.
    fn column<T, E: std::fmt::Display>(
        &self,
        rows: &RecordBatch,
        position: usize,
        change: impl FnOnce(&ArrayRef) -> std::result::Result<T, E>,
    ) -> Result<T> {
        let name = self.fields()[position].name();
        let changed = change(&column_at(rows, self.fields(), position));
        Ok(changed.map_err(|cause| format!("the column {name:?}: {cause}"))?)
    }

    pub(super) fn rows(&self, (table, locations): Batch, first_line: u64) -> Result<RecordBatch> {
        let own_column = |(&position, field): (&usize, &FieldRef)| {
            self.column(&table, position, |values| match Some(position) == self.named_audio {
                true => as_cells(values),
                false => converted(values, field.data_type()),
            })
        };
        let own = self.own_positions.iter().zip(&self.own_fields).map(own_column);
        let own = own.collect::<Result<_>>()?;
        let own =
            StructArray::try_new_with_length(self.own_fields.clone(), own, None, table.num_rows())?;
        let held = self.held_audio(&table)?;
        let rows = match self.header.audio.is_none() && !self.columns.have_voices {
            true => self.without_files(&table, first_line)?,
            false => self.with_files(&table, first_line, locations, held.as_ref())?,
        };
        let mut added: Vec<(&str, ArrayRef)> = vec![(INPUT_COLUMNS, Arc::new(own))];
        if let Some((position, kind)) = self.header.id.zip(self.id_type.as_ref()) {
            added.push((TYPED_ID, self.column(&table, position, |ids| converted(ids, kind))?));
        }
        added.extend(held.map(|held| (AUDIO_FILE, Arc::new(held.files) as ArrayRef)));
        Ok(with_columns(&rows, added))
    }

    fn held_audio(&self, table: &RecordBatch) -> Result<Option<Held>> {
        let (Audio::Held(samples), Some(position)) = (&self.audio, self.header.audio) else {
            return Ok(None);
        };
        let hold = |audio: &ArrayRef| {
            let samples = samples.as_ref().and_then(|samples| match &samples.rate {
                Rate::Field(name) => Some((samples, child_values(audio, name)?)),
                Rate::Column(rates) => Some((samples, column_at(table, self.fields(), *rates))),
            });
            Held::of(audio, samples)
        };
        self.column(table, position, hold).map(Some)
    }

    /// Rows that name no file need no work for each, so these columns are made whole.
    fn without_files(&self, table: &RecordBatch, first_line: u64) -> Result<RecordBatch> {
        let len = table.num_rows();
        let no_texts = new_null_array(&DataType::LargeUtf8, len);
        let no_seconds = new_null_array(&DataType::Float64, len);
        let cells = |position: Option<usize>| match position {
            Some(position) => self.column(table, position, as_cells),
            None => Ok(Arc::clone(&no_texts)),
        };
        let is_blank = |cell: Option<&str>| cell.is_none_or(|text| text.trim_start().is_empty());
        let mut ids = cells(self.header.id)?;
        if ids.as_string::<i64>().iter().any(is_blank) {
            let mut filled = LargeStringBuilder::with_capacity(len, len * 8);
            for (id, line) in ids.as_string::<i64>().iter().zip(first_line..) {
                let id = id.filter(|_| !is_blank(id));
                if id.is_none() {
                    write!(filled, "{}{line}", self.id_prefix)?;
                }
                filled.append_value(id.unwrap_or_default());
            }
            ids = Arc::new(filled.finish());
        }
        let texts = cells(self.header.text)?;
        let errors: ArrayRef = match self.header.needs_text {
            true => {
                let error = |text| is_blank(text).then_some(BLANK_TEXT);
                Arc::new(LargeStringArray::from_iter(texts.as_string::<i64>().iter().map(error)))
            }
            false => Arc::clone(&no_texts),
        };
        Ok(batch([
            (ID, ids),
            (PATH, Arc::clone(&no_texts)),
            (TEXT, texts),
            (LINE, Arc::new(UInt64Array::from_iter_values(first_line..first_line + len as u64))),
            (OFFSET, Arc::clone(&no_seconds)),
            (DURATION, no_seconds),
            (ERROR, errors),
            (WARNING, no_texts),
        ]))
    }

    fn with_files(
        &self,
        table: &RecordBatch,
        first_line: u64,
        mut locations: Vec<Option<String>>,
        held: Option<&Held>,
    ) -> Result<RecordBatch> {
        let header = &self.header;
        let mut cells = vec![None; self.fields().len()];
        let mut clips = None;
        for (position, field) in self.fields().iter().enumerate() {
            if header.is_text(position) || header.is_seconds(position) {
                let texts = self.column(table, position, as_cells)?;
                let is_clip = holds_clips(field);
                cells[position] =
                    Some(if is_clip { paths_of_clips(&texts) } else { texts.clone() });
                clips = clips.or((is_clip && Some(position) == header.audio).then_some(texts));
            }
        }
        let mut rows = RowsBuilder::new(&self.base, &self.table).for_prompts(&self.columns, (0, 0));
        for (index, line) in (0..table.num_rows()).zip(first_line..) {
            let cell = |column: usize| {
                let texts = cells[column].as_ref()?.as_string::<i64>();
                texts.is_valid(index).then(|| texts.value(index))
            };
            let mut row = header.row(line, cell, false);
            let has_no_id = row.id.or(row.audio).is_none_or(str::is_empty);
            let id = has_no_id.then(|| format!("{}{line}", self.id_prefix));
            row.id = id.as_deref().or(row.id);
            row.location = locations.get_mut(index).and_then(Option::take);
            if let Some(Held { files, faults }) = held {
                row.holds_audio = files.is_valid(index) || faults[index].is_some();
                row.error = row.error.or(faults[index].clone().filter(|_| !header.are_prompts));
            }
            let clip = clips.as_ref().map(|clips| clips.as_string::<i64>().value(index));
            clip.and_then(Clip::parse).inspect(|clip| clip.apply(&mut row));
            rows.push(row, |_| None);
        }
        Ok(rows.finish())
    }
}
