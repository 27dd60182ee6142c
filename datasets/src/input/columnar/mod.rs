//! A Parquet or Arrow file as a manifest. Its audio is named by paths, or is inside its rows as
//! Hugging Face datasets writes it. A row's number is its line.

mod ipc;
mod parquet;
mod prompts;
mod table;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, FieldRef};
use arrow::json::writer::{EncoderOptions, make_encoder};

pub(super) use self::prompts::as_text;
pub use self::table::catches_panics;
pub(crate) use self::table::guarded;
use self::table::{Batch, is_bulky, is_bytes};
pub(super) use self::table::{Result as TableResult, TableFile, is_table};
use super::clip::Clip;
use super::column::INPUT_COLUMNS;
use super::gzip::is_gzip;
use super::header::{Header, is_audio_path, simplified};
use super::json::audio_path;
use super::rows::{RowsBuilder, with_columns};
use super::source::{Pieces, Source, fingerprint_of_ends, in_pieces};
use super::written::{Kind, Table};
use crate::column::OFFSET;
use crate::manifest::Columns;
use crate::storage::{Reader, parent};

/// The fields of a Hugging Face `Audio`.
const BYTES: &str = "bytes";
const PATH: &str = "path";
/// A column of files whose name has one of these comes before any column of paths.
const AUDIO_WORDS: [&str; 7] = ["audio", "wav", "speech", "flac", "mp3", "opus", "sound"];

pub(super) struct Columnar {
    name: String,
    table_file: TableFile,
    base: String,
    header: Header,
    table: Table,
    /// No columns: they are taken over whole, and not cell by cell.
    no_table: Table,
    embedded: Option<String>,
}

fn child<'a>(field: &'a FieldRef, name: &str) -> Option<&'a FieldRef> {
    let DataType::Struct(fields) = field.data_type() else { return None };
    Some(fields.find(name)?.1)
}

fn holds_files(field: &FieldRef) -> bool {
    is_bytes(child(field, BYTES).unwrap_or(field).data_type())
}

fn kind_of(field: &FieldRef) -> Kind {
    match field.data_type() {
        DataType::Boolean => Kind::Boolean,
        // Hashes fill all 64 bits.
        DataType::UInt64
            if simplified(field.name()).ends_with("id") || field.name().contains("hash") =>
        {
            Kind::Text
        }
        kind if kind.is_integer() => Kind::Integer,
        kind if kind.is_floating() => Kind::Float,
        _ => Kind::Text,
    }
}

/// Whether it is SQL's `audio`, as `COPY` writes it.
fn holds_clips(field: &FieldRef) -> bool {
    [PATH, OFFSET].iter().all(|name| child(field, name).is_some()) && !is_bulky(field.data_type())
}

/// The text that may name a row's audio: a clip's path, or else as for [`as_texts`].
fn as_paths(rows: &RecordBatch, field: &FieldRef) -> TableResult<ArrayRef> {
    let texts = as_texts(rows, field)?;
    if !holds_clips(field) {
        return Ok(texts);
    }
    let paths = texts.as_string::<i64>().iter().map(|text| Some(audio_path(text?.into())));
    let paths = paths.map(|path| path.filter(|path| !path.starts_with('{')));
    Ok(Arc::new(LargeStringArray::from_iter(paths)))
}

/// A file's name stands for it, and anything else that is nested becomes JSON.
fn as_texts(rows: &RecordBatch, field: &FieldRef) -> TableResult<ArrayRef> {
    let none = || Ok(new_null_array(&DataType::LargeUtf8, rows.num_rows()));
    let Some(mut values) = rows.column_by_name(field.name()).cloned() else { return none() };
    let is_file = is_bulky(field.data_type()) || child(field, BYTES).is_some();
    if let Some(fields) = values.as_struct_opt().filter(|it| is_file || it.num_columns() == 1)
        && let Some((place, _)) = fields.fields().find(PATH)
    {
        values = fields.flatten().1.swap_remove(place);
    } else if is_file {
        return none();
    }
    if !values.data_type().is_nested() {
        return convert(&values, &DataType::LargeUtf8);
    }
    let options = EncoderOptions::default();
    let mut encoder = make_encoder(field, &values, &options)?;
    let texts = (0..values.len()).map(|row| {
        let mut text = Vec::new();
        values.is_valid(row).then(|| encoder.encode(row, &mut text))?;
        String::from_utf8(text).ok()
    });
    Ok(Arc::new(LargeStringArray::from_iter(texts)))
}

fn convert(values: &ArrayRef, kind: &DataType) -> TableResult<ArrayRef> {
    Ok(cast_with_options(values, kind, &CastOptions { safe: false, ..Default::default() })?)
}

impl Columnar {
    pub(super) fn open(
        file: Arc<Reader>,
        location: &str,
        columns: &Columns,
    ) -> TableResult<Source> {
        guarded(|| Self::try_open(file, location, columns))
    }

    fn try_open(file: Arc<Reader>, location: &str, columns: &Columns) -> TableResult<Source> {
        let table_file = TableFile::open(Arc::clone(&file), location)?;
        let fields = table_file.schema().fields();
        let names: Vec<&str> = fields.iter().map(|field| field.name().as_str()).collect();
        let first =
            std::cell::LazyCell::new(|| table_file.batches(None).next().and_then(Result::ok));
        let holds_paths = |column: usize| {
            let texts = first.as_ref().and_then(|(rows, _)| as_paths(rows, &fields[column]).ok());
            texts.is_some_and(|it| it.as_string::<i64>().iter().flatten().any(is_audio_path))
        };
        let find = |audio: Option<&FieldRef>| {
            let audio = columns.audio.clone().or(audio.map(|field| field.name().clone()));
            Header::find(&names, holds_paths, &Columns { audio, ..columns.clone() })
        };
        let with_files = || fields.iter().filter(|field| holds_files(field));
        let has_word =
            |field: &&FieldRef| AUDIO_WORDS.iter().any(|it| simplified(field.name()).contains(it));
        let likeliest =
            with_files().find(|it| it.name() == "audio").or(with_files().find(has_word));
        let mut header = find(likeliest).or_else(|cause| match with_files().next() {
            Some(field) => find(Some(field)),
            None => Err(cause),
        })?;
        let audio = &fields[header.audio.unwrap_or_default()];
        if !holds_files(audio)
            && is_bulky(audio.data_type())
            && (columns.audio.is_none() || child(audio, PATH).is_none())
        {
            let name = audio.name();
            return Err(format!(
                "the column {name:?} holds decoded samples or lists, not audio files"
            )
            .into());
        }
        // Beside a job's own files, these are the span that a file was cut from.
        if holds_files(audio)
            && ["num_frames", "num_samples", "warning"].iter().all(|it| names.contains(it))
        {
            header = header.without_spans();
        }
        let is_dropped = |field: &FieldRef| {
            field != audio && is_bulky(field.data_type()) && child(field, PATH).is_none()
        };
        let kinds: Vec<Kind> = fields.iter().map(kind_of).collect();
        let mut table = Table::new(&names, &kinds, &header, false)?;
        let mut no_table = Table::of_fields(&Default::default());
        let chooses_parts = |(rows, _): &Batch| {
            let Ok(cells) = as_texts(rows, audio) else { return false };
            cells.as_string::<i64>().iter().flatten().any(|cell| Clip::parse(cell).is_some())
        };
        if holds_clips(audio) && first.as_ref().is_some_and(chooses_parts) {
            table.expect_clips();
            no_table.expect_clips();
        }
        table.retain(|position| !is_dropped(&fields[position]));
        let dropped: Vec<&str> =
            fields.iter().filter(|it| is_dropped(it)).map(|it| it.name().as_str()).collect();
        if !dropped.is_empty() {
            table.notes.push(format!(
                "not carried along, being bytes or lists of floats: {}",
                dropped.join(", ")
            ));
        }
        let base = columns.options.base(parent(location));
        let embedded = holds_files(audio).then(|| audio.name().clone());
        let mut description = table.description(table_file.kind(), &base);
        description.is_gzipped = is_gzip(&file).unwrap_or_default();
        description
            .notes
            .extend(embedded.iter().map(|name| format!("the audio is inside the rows, in {name}")));
        let schema = RowsBuilder::new(&base, &table).finish().schema();
        let name = location.rsplit('/').next().unwrap_or_default().into();
        let columnar = Arc::new(Self {
            name,
            table_file: table_file.clone(),
            base,
            header,
            table,
            no_table,
            embedded,
        });
        Ok(Source {
            description,
            schema,
            estimated_rows: table_file.estimated_rows()?,
            stored_features: None,
            fingerprint: Arc::new(move || fingerprint_of_ends(&file)),
            pieces: Arc::new(move |rows| Arc::clone(&columnar).pieces(rows)),
        })
    }

    fn rows(&self, (batch, mut locations): Batch, first_line: u64) -> TableResult<RecordBatch> {
        let fields = self.table_file.schema().fields();
        let named =
            |position: usize, cause| format!("the column {:?}: {cause}", fields[position].name());
        let mut texts = vec![None; fields.len()];
        for position in
            (0..fields.len()).filter(|&it| self.header.is_text(it) || self.header.is_seconds(it))
        {
            texts[position] =
                Some(as_paths(&batch, &fields[position]).map_err(|it| named(position, it))?);
        }
        let audio = self.header.audio.map(|position| &fields[position]);
        let clips = audio.filter(|field| holds_clips(field)).map(|field| as_texts(&batch, field));
        let clips = clips.transpose()?;
        let mut rows = RowsBuilder::new(&self.base, &self.no_table);
        for (index, line) in (0..batch.num_rows()).zip(first_line..) {
            let cell = |column: usize| {
                let texts = texts[column].as_ref()?.as_string::<i64>();
                // pandas writes a missing number as NaN.
                let is_absent = |text: &&str| self.header.is_seconds(column) && *text == "NaN";
                texts.is_valid(index).then(|| texts.value(index)).filter(|it| !is_absent(it))
            };
            let mut row = self.header.row(line, cell, false);
            let id = (row.id.or(row.audio))
                .is_none_or(str::is_empty)
                .then(|| format!("{}#{line}", self.name));
            row.id = id.as_deref().or(row.id);
            row.location = locations.get_mut(index).and_then(Option::take);
            let clip = clips.as_ref().map(|clips| clips.as_string::<i64>().value(index));
            clip.and_then(Clip::parse).inspect(|clip| clip.apply(&mut row));
            rows.push(row, |_| None);
        }
        let mut written = Vec::new();
        for (position, field) in self.table.fields() {
            let values = match (field.data_type(), batch.column_by_name(fields[position].name())) {
                (DataType::LargeUtf8, _) | (_, None) => as_texts(&batch, &fields[position]),
                // Widened through its digits, 0.1 stays 0.1.
                (kind, Some(values)) if *values.data_type() == DataType::Float32 => {
                    convert(values, &DataType::Utf8).and_then(|digits| convert(&digits, kind))
                }
                (kind, Some(values)) => convert(values, kind),
            };
            written.push((field, values.map_err(|cause| named(position, cause))?));
        }
        Ok(with_columns(
            &rows.finish(),
            [(INPUT_COLUMNS, Arc::new(StructArray::from(written)) as ArrayRef)],
        ))
    }

    fn pieces(self: Arc<Self>, rows: usize) -> Pieces {
        let mut line = 1;
        let batches = self.table_file.batches(self.embedded.clone()).map(move |batch| {
            let rows = guarded(|| self.rows(batch?, line));
            let rows = rows.map_err(|error| format!("at or after row {line}: {error}"))?;
            line += rows.num_rows() as u64;
            Ok(rows)
        });
        in_pieces(batches, rows)
    }
}
