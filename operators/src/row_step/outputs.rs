//! Rust values as Arrow columns, so that a step's types are checked when it is compiled.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryArray, BooleanArray, FixedSizeListArray, Float32Array, Float64Array,
    Int8Array, Int16Array, Int32Array, Int64Array, ListArray, StringArray, StructArray, UInt8Array,
    UInt16Array, UInt32Array, UInt64Array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef};
use bytes::Bytes;
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::output::{Media, table};

/// A struct whose fields are a step's columns. [`outputs!`](crate::outputs) declares one.
pub trait Outputs: Sized + Send + 'static {
    /// Each field's name and column. A row that is `None` is null in all of them.
    fn columns(rows: Vec<Option<Self>>) -> Vec<(&'static str, ArrayRef)>;
}

/// The type of one of a step's [`Outputs`]. Implement it for an Arrow type that is not listed here.
///
/// | Rust | Arrow |
/// |---|---|
/// | Integers, `f32`, `f64`, `bool` | The same |
/// | `String`, [`Bytes`] | `Utf8`, `Binary` |
/// | `Vec<T>`, `[T; N]` | `List`, `FixedSizeList` |
/// | A struct declared with [`outputs!`](crate::outputs) | `Struct` |
/// | `Option<T>` | That of `T`, with nulls |
pub trait OutputValue: Sized {
    /// The values as one array. Its type must not depend on them, even if there are none.
    fn column(values: Vec<Option<Self>>) -> ArrayRef;
}

/// Declares structs whose fields are a step's columns, or the fields of a struct column.
/// Each field's type is an [`OutputValue`].
#[macro_export]
macro_rules! outputs {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $kind:ty),+ $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $kind),+
        }

        impl $crate::Outputs for $name {
            fn columns(
                rows: Vec<Option<Self>>,
            ) -> Vec<(&'static str, $crate::arrow::array::ArrayRef)> {
                $(let mut $field = Vec::with_capacity(rows.len());)+
                for row in rows {
                    match row {
                        Some(row) => { $($field.push(Some(row.$field));)+ }
                        None => { $($field.push(None);)+ }
                    }
                }
                vec![$((
                    stringify!($field).trim_start_matches("r#"),
                    <$kind as $crate::OutputValue>::column($field),
                )),+]
            }
        }
    )+};
}

/// For a step that only drops or cuts rows.
impl Outputs for () {
    fn columns(_: Vec<Option<Self>>) -> Vec<(&'static str, ArrayRef)> {
        Vec::new()
    }
}

macro_rules! flat_values {
    ($($value:ty => $array:ty),+) => {$(
        impl OutputValue for $value {
            fn column(values: Vec<Option<Self>>) -> ArrayRef {
                Arc::new(<$array>::from_iter(values))
            }
        }
    )+};
}

flat_values!(i8 => Int8Array, i16 => Int16Array, i32 => Int32Array, i64 => Int64Array);
flat_values!(u8 => UInt8Array, u16 => UInt16Array, u32 => UInt32Array, u64 => UInt64Array);
flat_values!(f32 => Float32Array, f64 => Float64Array, bool => BooleanArray);
flat_values!(String => StringArray, Bytes => BinaryArray);

impl<T: OutputValue> OutputValue for Option<T> {
    fn column(values: Vec<Option<Self>>) -> ArrayRef {
        T::column(values.into_iter().map(Option::flatten).collect())
    }
}

impl<T: OutputValue> OutputValue for Vec<T> {
    fn column(lists: Vec<Option<Self>>) -> ArrayRef {
        let nulls = nulls_of(&lists);
        let lengths = lists.iter().map(|list| list.as_ref().map_or(0, Vec::len));
        let offsets = OffsetBuffer::from_lengths(lengths);
        let items = T::column(lists.into_iter().flatten().flatten().map(Some).collect());
        Arc::new(ListArray::new(item_field(&items), offsets, items, nulls))
    }
}

impl<T: OutputValue, const N: usize> OutputValue for [T; N] {
    fn column(lists: Vec<Option<Self>>) -> ArrayRef {
        let nulls = nulls_of(&lists);
        let mut items = Vec::with_capacity(N * lists.len());
        for list in lists {
            match list {
                Some(list) => items.extend(list.map(Some)),
                None => items.resize_with(items.len() + N, || None),
            }
        }
        let items = T::column(items);
        Arc::new(FixedSizeListArray::new(item_field(&items), N as i32, items, nulls))
    }
}

impl<T: Outputs> OutputValue for T {
    fn column(rows: Vec<Option<Self>>) -> ArrayRef {
        let len = rows.len();
        let nulls = nulls_of(&rows);
        let with_field = |(name, array): (&str, ArrayRef)| {
            (Field::new(name, array.data_type().clone(), true), array)
        };
        let (fields, arrays): (Vec<_>, Vec<_>) =
            T::columns(rows).into_iter().map(with_field).unzip();
        match fields.is_empty() {
            true => Arc::new(StructArray::new_empty_fields(len, nulls)),
            false => Arc::new(StructArray::new(fields.into(), arrays, nulls)),
        }
    }
}

fn nulls_of<T>(values: &[Option<T>]) -> Option<NullBuffer> {
    Some(NullBuffer::from_iter(values.iter().map(Option::is_some)))
}

fn item_field(items: &dyn Array) -> FieldRef {
    Arc::new(Field::new_list_field(items.data_type().clone(), true))
}

/// Refuses a column whose name is the table's own, or whose type would not reach the table intact.
pub(super) fn check<T: Outputs>() -> Result<(), String> {
    let mut taken = Vec::from(table::NAMES);
    taken.extend(table::FRAME_COLUMNS);
    taken.extend(PartColumns::NAMES);
    taken.extend(Media::ALL.map(Media::column));
    taken.push("");
    for (name, values) in T::columns(Vec::new()) {
        let kind = values.data_type();
        let is_text = name == table::TEXT && *kind == DataType::Utf8;
        if !is_text && taken.iter().any(|taken| taken.eq_ignore_ascii_case(name)) {
            return Err(format!("an output can't be named {name:?}"));
        }
        if !is_supported(kind) {
            return Err(format!(
                "the output {name} is {kind}; use numbers, times, Utf8, Binary, List, FixedSizeList or Struct"
            ));
        }
        taken.push(name);
    }
    Ok(())
}

/// arrow-flight 59 garbles `LargeList`, a dictionary may not stay one, and Parquet has no unions or
/// empty structs. So only the types that are known to come back as they were are taken.
fn is_supported(kind: &DataType) -> bool {
    match kind {
        DataType::List(item) | DataType::FixedSizeList(item, 1..) => is_supported(item.data_type()),
        DataType::Struct(fields) => {
            !fields.is_empty() && fields.iter().all(|field| is_supported(field.data_type()))
        }
        DataType::Boolean | DataType::Utf8 | DataType::Binary => true,
        DataType::Date32 | DataType::Timestamp(..) | DataType::Duration(_) => true,
        other => other.is_numeric(),
    }
}
