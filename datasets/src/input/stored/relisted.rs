//! A job's own input, read again to find the audio of rows whose shards don't say where it is.

use std::collections::HashMap;
use std::path::Path;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::util::display::array_value_to_string;
use serde::Deserialize;

use crate::Columns;
use crate::column::{DURATION, ID, OFFSET, TEXT};
use crate::error::{Error, Result};
use crate::input::column::INPUT_COLUMNS;
use crate::input::{Input, PartColumns, ReadOptions};
use crate::output::{FinishedJob, Folder, Origin};
use crate::storage::Storage;

const PIECE_ROWS: usize = 8192;

/// A table's values, one at a time.
pub(super) struct Cells<'a>(&'a RecordBatch);

impl<'a> Cells<'a> {
    pub(super) fn new(table: &'a RecordBatch) -> Self {
        Self(table)
    }

    /// `None` for a null, a list or a struct, and where there is no such column.
    pub(super) fn text(&self, name: &str, row: usize) -> Option<String> {
        let values = self.0.column_by_name(name)?;
        let is_plain = values.is_valid(row) && !values.data_type().is_nested();
        is_plain.then(|| array_value_to_string(values, row).ok())?
    }

    /// `origin` with the span in the row's `offset` and `duration`, if the table has offsets.
    pub(super) fn with_span(&self, origin: Origin, row: usize) -> Origin {
        let spelt = |wanted: &str| self.names().find(|name| name.eq_ignore_ascii_case(wanted));
        let seconds = |name: &str| self.text(spelt(name)?, row)?.parse().ok();
        match spelt(OFFSET) {
            Some(_) => Origin { offset: seconds(OFFSET), duration: seconds(DURATION), ..origin },
            None => origin,
        }
    }

    fn names(&self) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
        self.0.schema_ref().fields().iter().map(|field| field.name().as_str())
    }

    /// The id of the input's row that a part was cut from. Earlier cuts have the shorter names.
    fn source_id(&self, row: usize) -> Option<String> {
        let is_source_id =
            |name: &&str| name.trim_start_matches("segment_") == PartColumns::SOURCE_ID;
        self.text(self.names().rfind(is_source_id)?, row)
    }
}

/// One row of the input.
struct Listed {
    /// What its audio column holds.
    written: Option<String>,
    text: Option<String>,
    origin: Origin,
}

pub(super) struct Relisted {
    location: String,
    audio_column: Option<String>,
    /// Whether the job cut its input's rows into parts.
    is_cut: bool,
    rows: Vec<Listed>,
    /// The places of the rows with each id, and of those that name each file. A job that read
    /// prompts gave its rows other ids.
    by_id: HashMap<String, Vec<usize>>,
    by_file: HashMap<String, Vec<usize>>,
}

impl Relisted {
    /// `location` is where the job's input is now.
    pub(super) fn open(storage: &Storage, job: &FinishedJob, location: &str) -> Result<Self> {
        // Another job's rows may have the same ids and other audio. This also rules out a circle.
        if let Some((folder, file)) = Folder::existing(storage, location).ok().flatten()
            && FinishedJob::open(folder, file)?
                .is_some_and(|now| now.digest() != job.job.input.digest)
        {
            return Err(Error::new(location, "it has been written again since"));
        }
        let settings = &job.job.settings;
        let named = |flag: &str| settings[flag].as_str().map(String::from);
        let mut columns = Columns {
            audio: named("audio_column"),
            text: named("text_column"),
            id: named("id_column"),
            options: ReadOptions::deserialize(&settings["reading"]).unwrap_or_default(),
            ..Columns::default()
        };
        columns.needs.files = true;
        let has_segments = columns.options.segment.take().is_some();
        let first = job.first_with_good_rows()?;
        let has_parts = first.inventory().is_some_and(|inventory| !inventory.positions.is_empty());
        let input = Input::open(storage, Path::new(location), &columns)?;
        let mut relisted = Self {
            location: location.into(),
            audio_column: input.audio_column().map(String::from),
            is_cut: has_segments || has_parts,
            rows: Vec::new(),
            by_id: HashMap::new(),
            by_file: HashMap::new(),
        };
        for piece in input.pieces(PIECE_ROWS) {
            relisted.add(&piece?.rows());
        }
        Ok(relisted)
    }

    fn add(&mut self, rows: &RecordBatch) {
        let own = RecordBatch::from(rows[INPUT_COLUMNS].as_struct());
        for (row, origin) in Origin::of_rows(rows).into_iter().enumerate() {
            let Some(origin) = origin else { continue };
            let place = self.rows.len();
            let id = Cells(rows).text(ID, row).unwrap_or_default();
            self.by_id.entry(id).or_default().push(place);
            let written = self.written(&Cells(&own), row);
            if let Some(file) = &written {
                self.by_file.entry(file.clone()).or_default().push(place);
            }
            self.rows.push(Listed { written, text: Cells(rows).text(TEXT, row), origin });
        }
    }

    fn written(&self, cells: &Cells<'_>, row: usize) -> Option<String> {
        cells.text(self.audio_column.as_deref()?, row)
    }

    /// The audio of a row of the job's table. It never guesses between two recordings.
    pub(super) fn find(
        &self,
        cells: &Cells<'_>,
        row: usize,
    ) -> std::result::Result<Origin, String> {
        let id = self.is_cut.then(|| cells.source_id(row)).flatten();
        let id = id.or_else(|| cells.text(ID, row)).unwrap_or_default();
        let mut found = self.candidates(&id, self.written(cells, row));
        let text = cells.text(TEXT, row);
        prefer(&mut found, |listed| listed.text == text);
        let placed = |listed: &Listed| cells.with_span(listed.origin.clone(), row);
        if !self.is_cut {
            prefer(&mut found, |listed| placed(listed) == listed.origin);
        }
        let mut origins = found.into_iter().map(|listed| match self.is_cut {
            true => placed(listed),
            false => listed.origin.clone(),
        });
        let input = &self.location;
        match origins.next() {
            Some(first) if origins.all(|other| other == first) => Ok(first),
            Some(_) => Err(format!(
                "several rows of {input} have the id {id:?}; run it again with --overwrite"
            )),
            None => Err(format!("{input} names none for the id {id:?}")),
        }
    }

    /// The rows with this id that name the same file, or else all those that name it.
    fn candidates(&self, id: &str, written: Option<String>) -> Vec<&Listed> {
        let at = |places: Option<&Vec<usize>>| {
            Vec::from_iter(places.into_iter().flatten().map(|&place| &self.rows[place]))
        };
        let mut found = at(self.by_id.get(id));
        let Some(written) = written else { return found };
        found.retain(|listed| listed.written.as_ref().is_none_or(|file| *file == written));
        if found.is_empty() { at(self.by_file.get(&written)) } else { found }
    }
}

/// Keeps only the rows that `fits` accepts, if there are any.
fn prefer(rows: &mut Vec<&Listed>, fits: impl Fn(&Listed) -> bool) {
    if rows.iter().any(|listed| fits(listed)) {
        rows.retain(|listed| fits(listed));
    }
}
