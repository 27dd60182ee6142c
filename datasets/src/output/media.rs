//! Media files inside the rows, as Hugging Face datasets stores them: a struct of `bytes` and `path`.
//!
//! In memory, a table's struct has only the path, and the bytes travel beside it as features do.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow::error::ArrowError;
use serde_json::json;

const BYTES: &str = "bytes";
const PATH: &str = "path";
/// The key under which a schema describes its columns to that library.
const HUGGING_FACE: &str = "huggingface";
/// A key in the metadata of the `path` field in memory. It tells our media from an input's own struct.
const MARK: &str = "pipeline.media";

/// What a job's media files are.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Media {
    Audio,
    Image,
    Video,
}

impl Media {
    pub const ALL: [Self; 3] = [Self::Audio, Self::Image, Self::Video];

    pub fn column(self) -> &'static str {
        match self {
            Self::Audio => "audio",
            Self::Image => "image",
            Self::Video => "video",
        }
    }

    fn feature(self) -> &'static str {
        match self {
            Self::Audio => "Audio",
            Self::Image => "Image",
            Self::Video => "Video",
        }
    }

    /// That of a file with this extension.
    pub fn of(extension: &str) -> Self {
        match extension {
            "png" => Self::Image,
            "mp4" => Self::Video,
            _ => Self::Audio,
        }
    }

    /// The column in memory. A row with no name has no file.
    pub fn names(names: StringArray) -> ArrayRef {
        let mark = HashMap::from([(MARK.into(), String::new())]);
        let fields = vec![Field::new(PATH, DataType::Utf8, true).with_metadata(mark)].into();
        let nulls = names.nulls().cloned();
        Arc::new(StructArray::new(fields, vec![Arc::new(names)], nulls))
    }

    /// A table's media with their columns' places, in order. A row has a file in one at most.
    ///
    /// In a stored table, they are the columns that its schema describes to Hugging Face datasets.
    pub(crate) fn find(schema: &Schema) -> Vec<(Self, usize)> {
        let described = schema.metadata().get(HUGGING_FACE);
        let found = Self::ALL.into_iter().filter_map(|media| {
            let (index, field) = schema.column_with_name(media.column())?;
            let DataType::Struct(fields) = field.data_type() else { return None };
            let is_marked = fields.iter().any(|field| field.metadata().contains_key(MARK));
            let is_described = described.is_some_and(|info| info.contains(media.feature()));
            (is_marked || is_described).then_some((media, index))
        });
        found.collect()
    }
}

fn stored_fields() -> Fields {
    [(BYTES, DataType::Binary), (PATH, DataType::Utf8)]
        .map(|(name, kind)| Field::new(name, kind, true))
        .into_iter()
        .collect()
}

/// A table's schema as its file has it. The library works out the other columns by itself.
pub(super) fn stored_schema(table: &Schema) -> Schema {
    let mut fields = table.fields().to_vec();
    let mut features = serde_json::Map::new();
    for (media, index) in Media::find(table) {
        fields[index] = Field::new_struct(media.column(), stored_fields(), true).into();
        features.insert(media.column().into(), json!({"_type": media.feature()}));
    }
    if features.is_empty() {
        return table.clone();
    }
    let info = json!({"info": {"features": features}});
    Schema::new_with_metadata(fields, HashMap::from([(HUGGING_FACE.into(), info.to_string())]))
}

/// [`Media::names`] with the type that it is stored as. The files are left out, since their pages are
/// written apart.
pub(super) fn as_stored(name: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let columns: Vec<ArrayRef> =
        vec![Arc::new(BinaryArray::new_null(name.len())), Arc::clone(name.as_struct().column(0))];
    Ok(Arc::new(StructArray::try_new(stored_fields(), columns, name.nulls().cloned())?))
}
