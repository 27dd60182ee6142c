//! Reads a row's cues from the column of a job's table that has timed text.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use pipeline_transcript::subtitles::{Cue, cues_of_words};
use serde::Deserialize;
use serde_json::Value;

use crate::error::Cause;
use crate::output::table;
use crate::output::tars::json_rows;

const WORDS: &str = "words";
const SEGMENTS: &str = "segments";

/// The column of a job's table that subtitles are made from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimedColumn {
    pub name: &'static str,
    /// Otherwise a step of the job makes it.
    pub is_from_input: bool,
}

#[derive(Deserialize)]
struct Word {
    word: String,
    start: f64,
    end: f64,
}

#[derive(Deserialize)]
struct Segment {
    text: String,
    start: f64,
    end: f64,
}

impl TimedColumn {
    /// A step's output comes before the input's columns, and words come before segments.
    pub fn find(schema: &SchemaRef) -> Option<Self> {
        let own_names = table::own_names(schema);
        // Words as text may be JSON, but are more likely a transcript, so they are the last resort.
        let choices = [(WORDS, false), (SEGMENTS, false), (SEGMENTS, true), (WORDS, true)];
        let found = choices.into_iter().filter_map(|(name, is_text)| {
            let kind = schema.field_with_name(name).ok()?.data_type();
            let fits = if is_text { kind.is_string() } else { is_list_of_structs(kind) };
            fits.then(|| Self { name, is_from_input: own_names.contains(&name) })
        });
        found.min_by_key(|column| column.is_from_input)
    }

    /// The cues of a row that starts `offset` seconds into its recording. A null has none.
    ///
    /// # Errors
    /// If the row's value is not a list of timed texts.
    pub fn cues(self, table: &RecordBatch, row: usize, offset: f64) -> Result<Vec<Cue>, String> {
        self.read(table, row, offset).map_err(|cause| {
            format!("no subtitles can be made of `{}`: {:.300}", self.name, cause.to_string())
        })
    }

    fn read(self, table: &RecordBatch, row: usize, offset: f64) -> Result<Vec<Cue>, Cause> {
        let value = table[self.name].slice(row, 1);
        if value.is_null(0) {
            return Ok(Vec::new());
        }
        let list: Value = if value.data_type().is_string() {
            serde_json::from_str(cast(&value, &DataType::Utf8)?.as_string::<i32>().value(0))?
        } else {
            let object = json_rows(&RecordBatch::try_from_iter([(self.name, value)])?)?.concat();
            serde_json::from_str::<Value>(&object)?[self.name].take()
        };
        if self.name == WORDS {
            let words = Vec::<Word>::deserialize(list)?.into_iter();
            let words = words.map(|Word { word, start, end }| Cue::new(offset, start, end, &word));
            return Ok(cues_of_words(words.collect::<Result<Vec<_>, _>>()?));
        }
        let segments = Vec::<Segment>::deserialize(list)?.into_iter();
        let cues = segments.map(|Segment { text, start, end }| Cue::new(offset, start, end, &text));
        Ok(cues.collect::<Result<_, _>>()?)
    }
}

fn is_list_of_structs(kind: &DataType) -> bool {
    let (DataType::List(item) | DataType::LargeList(item)) = kind else { return false };
    matches!(item.data_type(), DataType::Struct(_))
}
