//! What a typed column says of files, and its cells as the text that a manifest would have.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;

use crate::column::OFFSET;
use crate::input::json::audio_path;
use crate::input::types::{as_text, holds, holds_bytes, is_bytes};
use crate::input::widening::item_of;

/// The fields of a Hugging Face `Audio`.
pub(super) const BYTES: &str = "bytes";
pub(super) const PATH: &str = "path";

pub(super) fn child<'a>(kind: &'a DataType, name: &str) -> Option<&'a FieldRef> {
    let DataType::Struct(fields) = kind else { return None };
    Some(fields.find(name)?.1)
}

/// A struct's field, which is null wherever the struct is.
pub(super) fn child_values(values: &ArrayRef, name: &str) -> Option<ArrayRef> {
    let fields = values.as_struct_opt()?;
    let (place, _) = fields.fields().find(name)?;
    Some(fields.flatten().1.swap_remove(place))
}

pub(super) fn holds_files(field: &Field) -> bool {
    is_bytes(child(field.data_type(), BYTES).map_or(field.data_type(), |bytes| bytes.data_type()))
}

/// Whether it holds files, or lists of floats such as features. Those are read only if wanted.
pub(in crate::input) fn is_bulky(kind: &DataType) -> bool {
    holds(kind, |kind| {
        is_bytes(kind) || item_of(kind).is_some_and(|item| item.data_type().is_floating())
    })
}

/// Whether it is SQL's `audio`, as `COPY` writes it.
pub(super) fn holds_clips(field: &Field) -> bool {
    let kind = field.data_type();
    [PATH, OFFSET].iter().all(|name| child(kind, name).is_some()) && !is_bulky(kind)
}

/// A file's name stands for it, and anything else that is nested becomes JSON.
pub(super) fn as_cells(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let kind = values.data_type();
    let is_pcm =
        |kind: &DataType| item_of(kind).is_some_and(|item| *item.data_type() == DataType::Int16);
    let is_file =
        is_bulky(kind) || holds(kind, is_pcm) || child(kind, BYTES).is_some() || holds_bytes(kind);
    let is_only_name = values.as_struct_opt().is_some_and(|fields| fields.num_columns() == 1);
    match child_values(values, PATH).filter(|_| is_file || is_only_name) {
        Some(names) => as_text(&names),
        None if is_file => Ok(new_null_array(&DataType::LargeUtf8, values.len())),
        None => as_text(values),
    }
}

/// The paths in cells that are clips.
pub(super) fn paths_of_clips(cells: &ArrayRef) -> ArrayRef {
    let paths = cells.as_string::<i64>().iter().map(|cell| Some(audio_path(cell?.into())));
    let paths = paths.map(|path| path.filter(|path| !path.starts_with('{')));
    Arc::new(LargeStringArray::from_iter(paths))
}
