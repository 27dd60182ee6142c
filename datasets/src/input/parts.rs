//! The columns that say where a part of a row came from, whether `--segment` or a step cuts it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::datatypes::Field;

use super::column::INPUT_COLUMNS;
use super::header::{AUDIO_NAMES, simplified};
use super::origin::{is_audio_of_a_job, names_beside_new_audio};
use super::source::Description;
use super::written::unique_name;
use crate::column::{DURATION, ID, OFFSET, PATH, TEXT};

const SOURCE_TEXT: &str = "source_text";

/// How one input's own columns change when its rows are cut into parts.
pub struct PartColumns {
    has_texts: bool,
    /// The input's own column that names the files that are cut.
    audio_column: Option<String>,
    /// Whether its other columns name the audio that a job made those files from. A part's offset
    /// is no place in that audio, so they get `input_` before them.
    pub(super) names_other_audio: bool,
}

impl PartColumns {
    /// The id of the input's row that a part was cut from.
    pub const SOURCE_ID: &str = "source_id";
    /// All the columns that parts may gain.
    pub const NAMES: [&str; 5] = [PATH, OFFSET, DURATION, Self::SOURCE_ID, SOURCE_TEXT];

    /// `first` are the first rows of the input.
    pub fn new(description: &Description, first: &RecordBatch) -> Self {
        let audio_column = description.carried_audio.clone();
        let is_other_audio = |name: &&str| {
            Some(*name) != audio_column.as_deref() && AUDIO_NAMES.contains(&&*simplified(name))
        };
        let has_other_audio =
            first[INPUT_COLUMNS].as_struct().column_names().iter().any(is_other_audio);
        Self {
            has_texts: description.columns.text.is_some(),
            names_other_audio: audio_column.is_none()
                || has_other_audio && is_audio_of_a_job(first),
            audio_column,
        }
    }

    /// The own columns of parts that lie at these places in the files of their `parents`.
    pub fn of_audio(
        &self,
        parents: &RecordBatch,
        offsets: ArrayRef,
        durations: ArrayRef,
    ) -> StructArray {
        let added = [
            // No column of a job's folder names the files that are cut.
            self.audio_column.is_none().then(|| (PATH, Arc::clone(&parents[PATH]))),
            Some((OFFSET, offsets)),
            Some((DURATION, durations)),
            Some((Self::SOURCE_ID, Arc::clone(&parents[ID]))),
            self.has_texts.then(|| (SOURCE_TEXT, Arc::clone(&parents[TEXT]))),
        ];
        joined(self.kept_columns(parents[INPUT_COLUMNS].as_struct()), added.into_iter().flatten())
    }

    /// The own columns of parts of prompts, which have no place in a file.
    pub fn of_prompts(parents: &RecordBatch) -> StructArray {
        let own = parents[INPUT_COLUMNS].as_struct();
        let names = own.column_names().into_iter().map(String::from);
        let kept = names.zip(own.columns().iter().cloned()).collect();
        joined(kept, [(Self::SOURCE_ID, Arc::clone(&parents[ID]))])
    }

    /// The input's columns, less those that each part's own offset and duration replace.
    fn kept_columns(&self, own: &StructArray) -> Vec<(String, ArrayRef)> {
        // With no offset, a duration is only the file's length, which its parts add up to.
        let has_offset = own.column_names().iter().any(|name| name.eq_ignore_ascii_case(OFFSET));
        let is_kept = |(name, _): &(&str, _)| has_offset || !name.eq_ignore_ascii_case(DURATION);
        let kept = own.column_names().into_iter().zip(own.columns()).filter(is_kept);
        let (names, arrays): (Vec<&str>, Vec<&ArrayRef>) = kept.unzip();
        let new_names = match self.names_other_audio {
            true => names_beside_new_audio(&names),
            false => names.iter().map(|name| name.to_string()).collect(),
        };
        let mut columns = Vec::new();
        for ((name, new_name), values) in names.into_iter().zip(new_names).zip(arrays) {
            let name = if Some(name) == self.audio_column.as_deref() { name } else { &new_name };
            if ![OFFSET, DURATION].iter().any(|ours| ours.eq_ignore_ascii_case(name)) {
                columns.push((name.into(), Arc::clone(values)));
            }
        }
        columns
    }
}

fn joined<'a>(
    mut columns: Vec<(String, ArrayRef)>,
    added: impl IntoIterator<Item = (&'a str, ArrayRef)>,
) -> StructArray {
    for (name, values) in added {
        let taken = Vec::from_iter(columns.iter().map(|(name, _)| name.as_str()));
        columns.push((unique_name(name, &taken, |name| format!("segment_{name}")), values));
    }
    let with_field = |(name, values): (String, ArrayRef)| {
        (Arc::new(Field::new(name, values.data_type().clone(), true)), values)
    };
    StructArray::from(Vec::from_iter(columns.into_iter().map(with_field)))
}
