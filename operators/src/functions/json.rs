//! Functions over JSON text, under the names that DuckDB and `datafusion-functions-json` give them.
//!
//! A struct or a list is taken as its JSON, so a query reads a nested column alike from any input.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, LargeStringArray,
    ListBuilder, StringArray, StringBuilder,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type};
use arrow::json::writer::{EncoderOptions, make_encoder};
use datafusion::error::{DataFusionError, Result};

use super::json_path::{self, Key, items, members};
use super::scalar::{Parameters, Scalar, holds_integers};

const JSON_AND_PATH: Parameters = Parameters {
    usage: "(json [, key or index, …]), or with a path such as '$.words[0].start'",
    accepts: |kinds| {
        let is_key = |kind: &&DataType| kind.is_string() || kind.is_integer() || kind.is_null();
        let is_json = |kind: &DataType| kind.is_string() || kind.is_nested() || kind.is_null();
        kinds.split_first().is_some_and(|(json, keys)| is_json(json) && keys.iter().all(is_key))
    },
};
const ANY_VALUE: Parameters = Parameters { usage: "(value)", accepts: |kinds| kinds.len() == 1 };

pub(super) fn all() -> Vec<Scalar> {
    let getter = |name, result_type, work| Scalar::new(name, JSON_AND_PATH, result_type, work);
    vec![
        getter("json_as_text", DataType::Utf8, get_text)
            .also_named(&["json_get", "json_extract_string"]),
        getter("json_get_json", DataType::Utf8, |arguments| {
            read::<StringArray, _>(arguments, |value| value.map(String::from))
        })
        .also_named(&["json_extract"]),
        getter("json_get_str", DataType::Utf8, |arguments| {
            read::<StringArray, String>(arguments, |value| serde_json::from_str(value?).ok())
        }),
        getter("json_get_int", DataType::Int64, |arguments| {
            read::<Int64Array, i64>(arguments, |value| value?.parse().ok())
        }),
        getter("json_get_float", DataType::Float64, |arguments| {
            read::<Float64Array, f64>(arguments, |value| value?.parse().ok())
        }),
        getter("json_get_bool", DataType::Boolean, |arguments| {
            read::<BooleanArray, bool>(arguments, |value| value?.parse().ok())
        }),
        getter("json_contains", DataType::Boolean, |arguments| {
            read::<BooleanArray, _>(arguments, |value| Some(value.is_some()))
        })
        .also_named(&["json_exists", "json_valid"]),
        getter("json_length", DataType::Int64, |arguments| {
            read::<Int64Array, _>(arguments, |value| length(value?))
        }),
        getter("json_array_length", DataType::Int64, |arguments| {
            read::<Int64Array, _>(arguments, |value| Some(items(value?)?.len() as i64))
        }),
        getter("json_keys", DataType::new_list(DataType::Utf8, true), keys)
            .also_named(&["json_object_keys"]),
        Scalar::new("to_json", ANY_VALUE, DataType::Utf8, |arguments| {
            Ok(cast(&to_json(&arguments[0])?, &DataType::Utf8)?)
        }),
    ]
}

/// A string loses its quotes, and any other value stays as written.
fn get_text(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    read::<StringArray, String>(arguments, |value| match value? {
        "null" => None,
        quoted if quoted.starts_with('"') => serde_json::from_str(quoted).ok(),
        other => Some(other.into()),
    })
}

fn length(value: &str) -> Option<i64> {
    let count = if value.starts_with('[') { items(value)?.len() } else { members(value)?.len() };
    Some(count as i64)
}

fn keys(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let names = |value: Option<&str>| {
        Some(Vec::from_iter(members(value?)?.into_iter().map(|(name, _)| Some(name))))
    };
    let mut lists = ListBuilder::new(StringBuilder::new());
    lists.extend(map_found(arguments, names)?);
    Ok(Arc::new(lists.finish()))
}

/// [`map_found`], as an array.
fn read<A, T>(arguments: &[ArrayRef], convert: fn(Option<&str>) -> Option<T>) -> Result<ArrayRef>
where
    A: Array + FromIterator<Option<T>> + 'static,
{
    Ok(Arc::new(A::from_iter(map_found(arguments, convert)?)))
}

/// Converts what each row's JSON has at its path, if anything. A null argument gives null.
fn map_found<T>(
    arguments: &[ArrayRef],
    convert: impl Fn(Option<&str>) -> Option<T>,
) -> Result<Vec<Option<T>>> {
    let texts = match arguments[0].data_type().is_nested() {
        true => to_json(&arguments[0])?,
        false => cast(&arguments[0], &DataType::LargeUtf8)?.as_string().clone(),
    };
    let key_column = |keys: &ArrayRef| match holds_integers(keys.data_type()) {
        true => cast(keys, &DataType::Int64),
        false => cast(keys, &DataType::LargeUtf8),
    };
    let key_columns = arguments[1..].iter().map(key_column).collect::<Result<Vec<_>, _>>()?;
    let of_row = |(row, json): (usize, Option<&str>)| {
        let has_null_key = key_columns.iter().any(|keys| keys.is_null(row));
        let Some(json) = json.filter(|_| !has_null_key) else { return Ok(None) };
        Ok(convert(json_path::find(json, &path_of(&key_columns, row)?)))
    };
    texts.iter().enumerate().map(of_row).collect()
}

fn path_of(key_columns: &[ArrayRef], row: usize) -> Result<Vec<Key<'_>>> {
    let mut path = Vec::new();
    for keys in key_columns {
        match keys.as_string_opt::<i64>() {
            Some(texts) => {
                path.extend(json_path::parse(texts.value(row)).map_err(DataFusionError::Execution)?)
            }
            None => path.push(Key::Index(keys.as_primitive::<Int64Type>().value(row))),
        }
    }
    Ok(path)
}

fn to_json(values: &ArrayRef) -> Result<LargeStringArray> {
    let field = Arc::new(Field::new("value", values.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(&field, values, &options)?;
    let nulls = values.logical_nulls();
    let text = |row: usize| {
        nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| {
            let mut bytes = Vec::new();
            encoder.encode(row, &mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        })
    };
    Ok((0..values.len()).map(text).collect())
}
