//! The types of an input's own columns: as declared, and as they travel through the engine.
//!
//! Rows are sliced, joined and sent between processes. A slice of views or of a dictionary holds on
//! to the whole, and joined dictionaries can overflow their keys. So that steps meet few types too,
//! columns travel in plainer types, and a column's field remembers the type to give it back.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, LargeStringArray, RecordBatch, StructArray, UInt32Array};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, make_encoder};

/// The key in a field's metadata.
const DECLARED_TYPE: &str = "pipeline.type";

/// Whether a type, or any inside it, is wanted.
pub(super) fn holds(kind: &DataType, is_wanted: fn(&DataType) -> bool) -> bool {
    is_wanted(kind)
        || match kind {
            DataType::List(item)
            | DataType::LargeList(item)
            | DataType::FixedSizeList(item, _)
            | DataType::Map(item, _) => holds(item.data_type(), is_wanted),
            DataType::Dictionary(_, values) => holds(values, is_wanted),
            DataType::Struct(fields) => {
                fields.iter().any(|field| holds(field.data_type(), is_wanted))
            }
            _ => false,
        }
}

pub(super) fn is_bytes(kind: &DataType) -> bool {
    matches!(kind, DataType::Binary | DataType::LargeBinary | DataType::BinaryView)
}

pub(super) fn holds_bytes(kind: &DataType) -> bool {
    holds(kind, |kind| is_bytes(kind) || matches!(kind, DataType::FixedSizeBinary(_)))
}

/// A type with `change` applied to each type inside it, and then to itself.
pub(super) fn rewritten(kind: &DataType, change: fn(DataType) -> DataType) -> DataType {
    let inner = |field: &FieldRef| {
        let kind = rewritten(field.data_type(), change);
        Arc::new(Field::new(field.name(), kind, field.is_nullable()))
    };
    change(match kind {
        DataType::List(item) | DataType::ListView(item) => DataType::List(inner(item)),
        DataType::LargeList(item) | DataType::LargeListView(item) => {
            DataType::LargeList(inner(item))
        }
        DataType::FixedSizeList(item, len) => DataType::FixedSizeList(inner(item), *len),
        DataType::Map(entries, is_sorted) => DataType::Map(inner(entries), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        DataType::Dictionary(keys, values) => {
            DataType::Dictionary(keys.clone(), rewritten(values, change).into())
        }
        DataType::RunEndEncoded(_, values) => rewritten(values.data_type(), change),
        other => other.clone(),
    })
}

/// The nearest type that Parquet has. Other tools would read times in seconds back as integers.
fn storable(kind: DataType) -> DataType {
    match kind {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone)
        }
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        DataType::Dictionary(keys, values) => match *values {
            DataType::Utf8View => DataType::Dictionary(keys, DataType::Utf8.into()),
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary => {
                DataType::Dictionary(keys, values)
            }
            other => other,
        },
        other => other,
    }
}

fn is_unstorable(kind: &DataType) -> bool {
    match kind {
        DataType::Union(..) | DataType::Interval(IntervalUnit::MonthDayNano) => true,
        DataType::Struct(fields) => fields.is_empty(),
        _ => false,
    }
}

fn plain(kind: DataType) -> DataType {
    match kind {
        DataType::Utf8View => DataType::LargeUtf8,
        DataType::BinaryView => DataType::LargeBinary,
        DataType::LargeList(item) => DataType::List(item),
        DataType::Dictionary(_, values) => *values,
        other => other,
    }
}

/// The field in which an own column of this type travels. [`converted`] gives it its values.
pub(super) fn own_field(name: &str, kind: &DataType) -> Result<FieldRef, String> {
    let declared = rewritten(kind, storable);
    if holds(&declared, is_unstorable) {
        return Err(format!(
            "the column {name:?} is of type {kind}, which Parquet can't hold; convert it or leave it out"
        ));
    }
    // All of an input's rows may be joined into one batch, which small offsets could not span.
    let travelling = match rewritten(&declared, plain) {
        DataType::Utf8 => DataType::LargeUtf8,
        DataType::Binary => DataType::LargeBinary,
        other => other,
    };
    let field = Field::new(name, travelling, true);
    let note = (declared_type(&field) != declared).then(|| declared.to_string());
    let metadata = HashMap::from_iter(note.map(|note| (DECLARED_TYPE.into(), note)));
    Ok(field.with_metadata(metadata).into())
}

/// A table's columns as the struct in which an input's own columns travel.
pub fn as_own_columns(table: &RecordBatch) -> Result<StructArray, ArrowError> {
    let mut fields = Vec::new();
    let mut columns = Vec::new();
    for (field, values) in table.schema_ref().fields().iter().zip(table.columns()) {
        let field = own_field(field.name(), field.data_type()).map_err(ArrowError::SchemaError)?;
        columns.push(converted(values, field.data_type())?);
        fields.push(field);
    }
    StructArray::try_new_with_length(fields.into(), columns, None, table.num_rows())
}

/// One of those columns, in the type that its user gave it.
pub fn as_declared(field: &Field, values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    converted(values, &declared_type(field))
}

/// The type that a user sees an own column in.
pub(super) fn declared_type(field: &Field) -> DataType {
    let noted = field.metadata().get(DECLARED_TYPE).and_then(|note| note.parse().ok());
    noted.unwrap_or_else(|| match field.data_type() {
        DataType::LargeUtf8 => DataType::Utf8,
        other => other.clone(),
    })
}

/// The same values in another type. One that doesn't fit is an error, and never a null.
pub fn converted(values: &ArrayRef, kind: &DataType) -> Result<ArrayRef, ArrowError> {
    if values.data_type() == kind {
        return Ok(Arc::clone(values));
    }
    let is_huge = || values.get_buffer_memory_size() > i32::MAX as usize;
    let needs_trimming = values.data_type().is_nested() || is_huge();
    let values = if needs_trimming { trimmed(values)? } else { Arc::clone(values) };
    cast_with_options(&values, kind, &CastOptions { safe: false, ..CastOptions::default() })
}

/// A slice without the rest of its array, all of whose items a cast would convert.
pub(super) fn trimmed(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    take(values, &UInt32Array::from_iter_values(0..values.len() as u32), None)
}

/// Values as `LargeUtf8`. Nested ones become JSON.
pub(super) fn as_text(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    if !values.data_type().is_nested() {
        return converted(values, &DataType::LargeUtf8);
    }
    let field = Arc::new(Field::new("", values.data_type().clone(), true));
    let options = EncoderOptions::default();
    let mut encoder = make_encoder(&field, values, &options)?;
    let texts = (0..values.len()).map(|row| {
        let mut text = Vec::new();
        values.is_valid(row).then(|| encoder.encode(row, &mut text))?;
        String::from_utf8(text).ok()
    });
    Ok(Arc::new(LargeStringArray::from_iter(texts)))
}
