//! The columns that say where a part of a row came from, whether `--segment` or a step cuts it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::datatypes::{Field, FieldRef};

use super::column::{INPUT_COLUMNS, TYPED_ID};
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
        let kept = own.fields().iter().cloned().zip(own.columns().iter().cloned()).collect();
        let ids = parents.column_by_name(TYPED_ID).unwrap_or(&parents[ID]);
        joined(kept, [(Self::SOURCE_ID, Arc::clone(ids))])
    }

    /// The input's columns, less those that each part's own offset and duration replace.
    fn kept_columns(&self, own: &StructArray) -> Vec<(FieldRef, ArrayRef)> {
        // With no offset, a duration is only the file's length, which its parts add up to.
        let has_offset = own.column_names().iter().any(|name| name.eq_ignore_ascii_case(OFFSET));
        let is_kept = |(field, _): &(&FieldRef, _)| {
            has_offset || !field.name().eq_ignore_ascii_case(DURATION)
        };
        let kept = Vec::from_iter(own.fields().iter().zip(own.columns()).filter(is_kept));
        let names = Vec::from_iter(kept.iter().map(|(field, _)| field.name().as_str()));
        let new_names = match self.names_other_audio {
            true => names_beside_new_audio(&names),
            false => names.iter().map(|name| name.to_string()).collect(),
        };
        let mut columns = Vec::new();
        for ((field, values), new_name) in kept.into_iter().zip(new_names) {
            let is_audio = Some(field.name()) == self.audio_column.as_ref();
            let name = if is_audio { field.name() } else { &new_name };
            if ![OFFSET, DURATION].iter().any(|ours| ours.eq_ignore_ascii_case(name)) {
                columns.push((Field::clone(field).with_name(name).into(), Arc::clone(values)));
            }
        }
        columns
    }
}

fn joined<'a>(
    mut columns: Vec<(FieldRef, ArrayRef)>,
    added: impl IntoIterator<Item = (&'a str, ArrayRef)>,
) -> StructArray {
    for (name, values) in added {
        let taken = Vec::from_iter(columns.iter().map(|(field, _)| field.name().as_str()));
        let name = unique_name(name, &taken, |name| format!("segment_{name}"));
        columns.push((Field::new(name, values.data_type().clone(), true).into(), values));
    }
    StructArray::from(columns)
}
