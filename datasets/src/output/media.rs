//! Media files inside the rows, as Hugging Face datasets stores them: a struct of `bytes` and `path`.
//!
//! In memory, a table's struct has only the path, and the bytes travel beside it as features do.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow::error::ArrowError;
use serde_json::json;

pub(super) const BYTES: &str = "bytes";
const PATH: &str = "path";
/// The key under which a schema describes its columns to that library.
const HUGGING_FACE: &str = "huggingface";

/// What a job's media files are.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Media {
    Audio,
}

impl Media {
    const ALL: [Self; 1] = [Self::Audio];

    pub fn column(self) -> &'static str {
        match self {
            Self::Audio => "audio",
        }
    }

    fn feature(self) -> &'static str {
        match self {
            Self::Audio => "Audio",
        }
    }

    /// The column in memory. A row with no name has no file.
    pub fn names(names: StringArray) -> ArrayRef {
        let (fields, nulls) = (stored_fields()[1..].into(), names.nulls().cloned());
        Arc::new(StructArray::new(fields, vec![Arc::new(names)], nulls))
    }

    /// A table's media, and the place of its column. An input's own columns are never structs.
    pub(super) fn find(schema: &Schema) -> Option<(Self, usize)> {
        Self::ALL.into_iter().find_map(|media| {
            let (index, field) = schema.column_with_name(media.column())?;
            matches!(field.data_type(), DataType::Struct(_)).then_some((media, index))
        })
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
    let Some((media, index)) = Media::find(table) else { return table.clone() };
    let mut fields = table.fields().to_vec();
    fields[index] = Field::new_struct(media.column(), stored_fields(), true).into();
    let info = json!({"info": {"features": {media.column(): {"_type": media.feature()}}}});
    Schema::new_with_metadata(fields, HashMap::from([(HUGGING_FACE.into(), info.to_string())]))
}

/// One row of [`Media::names`] as it is stored.
pub(super) fn with_bytes(name: &ArrayRef, file: Option<&[u8]>) -> Result<ArrayRef, ArrowError> {
    let columns: Vec<ArrayRef> =
        vec![Arc::new(BinaryArray::from(vec![file])), Arc::clone(name.as_struct().column(0))];
    Ok(Arc::new(StructArray::try_new(stored_fields(), columns, name.nulls().cloned())?))
}
