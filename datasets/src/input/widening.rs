//! The type that holds the values of two others, and how values are given it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use arrow::error::ArrowError;

use super::types::{converted, is_bytes, trimmed};

/// `None` if there is no such type. Where names and orders differ, those of `first` are kept.
pub(super) fn common_type(first: &DataType, second: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (first, second) {
        _ if first == second => first.clone(),
        (Null, kind) | (kind, Null) => kind.clone(),
        (Dictionary(_, left), Dictionary(_, right)) => {
            Dictionary(Int32.into(), common_type(left, right)?.into())
        }
        (Dictionary(_, values), kind) | (kind, Dictionary(_, values)) => common_type(values, kind)?,
        _ if first.is_string() && second.is_string() => LargeUtf8,
        _ if is_bytes(first) && is_bytes(second) => LargeBinary,
        (UInt64, kind) | (kind, UInt64) if kind.is_integer() => {
            return kind.is_unsigned_integer().then_some(UInt64);
        }
        _ if first.is_integer() && second.is_integer() => Int64,
        _ if is_number(first) && is_number(second) => Float64,
        (Timestamp(left, zone), Timestamp(right, other)) if zone.is_some() == other.is_some() => {
            Timestamp(*left.max(right), zone.clone())
        }
        (Duration(left), Duration(right)) => Duration(*left.max(right)),
        (Struct(left), Struct(right)) => Struct(common_fields(left, right)?),
        (FixedSizeList(left, len), FixedSizeList(right, other)) if len == other => {
            FixedSizeList(common_field(left, right)?, *len)
        }
        _ => List(common_field(item_of(first)?, item_of(second)?)?),
    })
}

fn is_number(kind: &DataType) -> bool {
    kind.is_integer() || kind.is_floating()
}

/// The field of a list's items.
pub(super) fn item_of(kind: &DataType) -> Option<&FieldRef> {
    match kind {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Some(item)
        }
        _ => None,
    }
}

fn common_field(first: &Field, second: &Field) -> Option<FieldRef> {
    let kind = common_type(first.data_type(), second.data_type())?;
    Some(Field::new(first.name(), kind, first.is_nullable() || second.is_nullable()).into())
}

fn common_fields(first: &Fields, second: &Fields) -> Option<Fields> {
    let optional = |field: &FieldRef| Some(Arc::new(Field::clone(field).with_nullable(true)));
    let shared = first.iter().map(|field| match second.find(field.name()) {
        Some((_, other)) => common_field(field, other),
        None => optional(field),
    });
    let added = second.iter().filter(|field| first.find(field.name()).is_none());
    shared.chain(added.map(optional)).collect::<Option<Vec<_>>>().map(Fields::from)
}

/// Values in a [`common_type`] of their own and another. The fields that a struct lacks are null.
pub(super) fn widened(values: &ArrayRef, kind: &DataType) -> Result<ArrayRef, ArrowError> {
    match (values.data_type(), kind) {
        (own, _) if own == kind => Ok(Arc::clone(values)),
        (DataType::Null, _) => Ok(new_null_array(kind, values.len())),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let own = values.as_struct();
            let column = |field: &FieldRef| match own.column_by_name(field.name()) {
                Some(column) => widened(column, field.data_type()),
                None => Ok(new_null_array(field.data_type(), own.len())),
            };
            let columns = fields.iter().map(column).collect::<Result<_, _>>()?;
            Ok(Arc::new(StructArray::try_new(fields.clone(), columns, own.nulls().cloned())?))
        }
        (DataType::List(_), DataType::List(item)) => {
            let (_, offsets, items, nulls) = trimmed(values)?.as_list::<i32>().clone().into_parts();
            let items = widened(&items, item.data_type())?;
            Ok(Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, nulls)?))
        }
        _ => converted(values, kind),
    }
}
