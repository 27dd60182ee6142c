//! Several manifests or shards, one after another, with the columns of the first.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::error::ArrowError;

use super::column::{CHANNEL, INPUT_COLUMNS, WARNING};
use super::folder::Found;
use super::records::{self, Field, Parts, Record, with_own_names};
use super::source::{Fingerprint, Pieces, Source, in_pieces};
use super::written::{Table, TableBuilder};
use super::{detect, digest};
use crate::column;
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::{Reader, Storage, parent};
use crate::threads::map_on_threads;

/// Opening a tar reads all its headers, and a gzipped one is decompressed for that.
const OPENED_AT_ONCE: usize = 4;
const BATCH_ROWS: usize = 8192;

pub(super) struct Series {
    storage: Storage,
    root: String,
    files: Vec<Found>,
    columns: Columns,
    /// The first file with rows that can be read, and its place.
    model: (usize, Source),
}

impl Series {
    /// `files` must not be empty.
    pub(super) fn open(
        storage: &Storage,
        root: &str,
        mut files: Vec<Found>,
        columns: &Columns,
    ) -> Result<Source, Cause> {
        files.iter_mut().for_each(|file| file.measure(root));
        let has_good_row = |source: &Source| {
            let first = (source.pieces)(BATCH_ROWS).next().and_then(Result::ok);
            first.is_some_and(|piece| piece.rows()[column::ERROR].null_count() > 0)
        };
        let mut place = 0;
        let mut model = open(storage, root, &files, place, columns)?;
        while place + 1 < files.len().min(OPENED_AT_ONCE) && !has_good_row(&model) {
            place += 1;
            model = open(storage, root, &files, place, columns)?;
        }
        let mut source = model.clone();
        source.description.files = Some(files.len()).filter(|count| *count > 1);
        let note = match &files[..] {
            [first, .., last] => format!("the files are {} to {}", first.name, last.name),
            _ => format!("the rows are those of {}", files[0].name),
        };
        source.description.notes.insert(0, note);
        let bytes: u64 = files.iter().map(|file| file.size).sum();
        let share = files[place].size.max(1) as f64 / bytes.max(1) as f64;
        source.estimated_rows = (model.estimated_rows as f64 / share).round() as u64;
        let series = Arc::new(Self {
            storage: storage.clone(),
            root: root.into(),
            files,
            columns: columns.clone(),
            model: (place, model),
        });
        let digested = Arc::clone(&series);
        source.fingerprint = Arc::new(move || digested.fingerprint());
        source.pieces = Arc::new(move |rows| Arc::clone(&series).pieces(rows));
        Ok(source)
    }

    fn part(&self, place: usize) -> Result<Source, Cause> {
        match &self.model {
            (known, source) if *known == place => Ok(source.clone()),
            _ => open(&self.storage, &self.root, &self.files, place, &self.columns),
        }
    }

    fn fingerprint(&self) -> Fingerprint {
        let files = self.files.iter().map(|file| format!("{} {}", file.name, file.size));
        Ok((
            self.files.len() as u64,
            "files",
            digest(files.chain([(self.model.1.fingerprint)()?.2])),
        ))
    }

    fn pieces(self: Arc<Self>, rows: usize) -> Pieces {
        let (series, count) = (Arc::clone(&self), self.files.len());
        // The first comes alone, since often no more is wanted.
        let starts = [0].into_iter().chain((1..count).step_by(OPENED_AT_ONCE));
        let parts = starts.flat_map(move |start| {
            let end = if start == 0 { 1 } else { count.min(start + OPENED_AT_ONCE) };
            let places: Vec<usize> = (start..end).collect();
            let open = |&place: &usize| Ok::<_, ()>((place, series.part(place)));
            map_on_threads(&places, OPENED_AT_ONCE, open).unwrap_or_default()
        });
        let batches = parts.flat_map(move |(place, part)| {
            let (schema, name) = (Arc::clone(&self.model.1.schema), self.files[place].name.clone());
            let pieces: Pieces = match part {
                Ok(part) => {
                    let name = name.clone();
                    Box::new(
                        (part.pieces)(BATCH_ROWS)
                            .map(move |it| it.map_err(|cause| format!("{name}: {cause}").into())),
                    )
                }
                Err(cause) => Box::new([Err(cause)].into_iter()),
            };
            pieces.map(move |piece| {
                let rows = piece?.rows();
                if rows.column_by_name(CHANNEL).is_some() && schema.index_of(CHANNEL).is_err() {
                    return Err(
                        format!("{name} is of another kind than the files before it").into()
                    );
                }
                conform(&rows, &schema, &name).map_err(|error| format!("{name}: {error}").into())
            })
        });
        in_pieces(batches, rows)
    }
}

fn open(
    storage: &Storage,
    root: &str,
    files: &[Found],
    place: usize,
    columns: &Columns,
) -> Result<Source, Cause> {
    let file = &files[place];
    let is_shard = files.len() > 1
        && file.name.ends_with(".parquet")
        && !file.name.ends_with("metadata.parquet");
    let location = format!("{}/{}", root.trim_end_matches('/'), file.name);
    let open = || {
        let reader = storage.start_opening(&location, 64 << 10).wait()?;
        match is_shard && is_cut_parquet(&reader)? {
            true => failed_row(&file.name, &location),
            false => detect::file(storage, &location, reader, columns),
        }
    };
    open().map_err(|cause| format!("{}: {cause}", file.name).into())
}

/// A whole Parquet file ends as it starts.
fn is_cut_parquet(file: &Reader) -> std::io::Result<bool> {
    let (size, magic) = (file.size(), b"PAR1");
    Ok(size < 8
        || file.read_range(0..4)?[..] == *magic && file.read_range(size - 4..size)?[..] != *magic)
}

fn failed_row(name: &str, location: &str) -> Result<Source, Cause> {
    let records = || {
        let cells = [(column::ID, Some(name)), (column::PATH, None), (column::TEXT, None)];
        std::iter::once(Record {
            fields: cells.map(|(key, text)| Field::text(key, text)).into(),
            location: Some(location.into()),
            error: Some("the Parquet file is truncated, and its rows are lost".into()),
            ..Record::default()
        })
    };
    let columns = with_own_names(&Columns::default());
    let (rows, description) =
        records::read_all("Parquet", records, parent(location), &columns, Parts::default())?;
    Ok(Source::held(rows, description))
}

/// Gives rows the columns of `schema`. A value that has no place there is quoted in its row's warning.
fn conform(rows: &RecordBatch, schema: &SchemaRef, file: &str) -> Result<RecordBatch, ArrowError> {
    let (mut written, mut warnings) =
        (Arc::clone(&rows[INPUT_COLUMNS]), Arc::clone(&rows[WARNING]));
    if let DataType::Struct(wanted) = schema.field_with_name(INPUT_COLUMNS)?.data_type()
        && wanted != rows[INPUT_COLUMNS].as_struct().fields()
    {
        let own = rows[INPUT_COLUMNS].as_struct();
        let texts: Result<Vec<_>, _> =
            own.columns().iter().map(|it| cast(it, &DataType::LargeUtf8)).collect();
        let (texts, table) = (texts?, Table::of_fields(wanted));
        let cell = |column: usize, row: usize| {
            texts[column].is_valid(row).then(|| texts[column].as_string::<i64>().value(row))
        };
        let places: Vec<_> =
            wanted.iter().map(|it| Some(own.fields().find(it.name())?.0)).collect();
        let others: Vec<usize> =
            (0..texts.len()).filter(|it| !places.contains(&Some(*it))).collect();
        let mut builder = TableBuilder::new(&table);
        let notes = warnings.as_string::<i64>().iter().enumerate().map(|(row, earlier)| {
            let mut notes: Vec<String> = earlier.map(String::from).into_iter().collect();
            builder.push(|column| cell(places[column]?, row), &mut notes);
            notes.extend(others.iter().filter_map(|&column| {
                let (name, value) = (own.fields()[column].name(), cell(column, row)?);
                Some(format!("{name} is {value:?}, and earlier files have no such column"))
            }));
            (!notes.is_empty()).then(|| notes.join("; "))
        });
        warnings = Arc::new(LargeStringArray::from_iter(notes));
        written = Arc::new(builder.finish(rows.num_rows()));
    }
    // With no path, an error would name a line and no file.
    let errors = rows[column::ERROR].as_string::<i64>().iter().enumerate().map(|(row, error)| {
        let prefix =
            if rows[column::PATH].is_null(row) { format!("{file}: ") } else { String::new() };
        Some(prefix + error?)
    });
    let errors: ArrayRef = Arc::new(LargeStringArray::from_iter(errors));
    let columns = schema.fields().iter().map(|field| match field.name().as_str() {
        INPUT_COLUMNS => Arc::clone(&written),
        WARNING => Arc::clone(&warnings),
        column::ERROR => Arc::clone(&errors),
        name => rows
            .column_by_name(name)
            .cloned()
            .unwrap_or_else(|| new_null_array(field.data_type(), rows.num_rows())),
    });
    RecordBatch::try_new(Arc::clone(schema), columns.collect())
}
