//! JSON's arrays and objects as Arrow's lists and structs, where their values agree on a type.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, StringArray, StructArray,
    new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use serde_json::value::RawValue;

use super::objects::entries;
use super::types::{holds, rewritten};
use super::widening::common_type;

/// Arrow's messages can't describe a schema that is much deeper.
const MAX_DEPTH: usize = 16;
/// Objects with more keys than this among them use their keys as data, so they stay text.
const MAX_KEYS: usize = 256;

/// What the values of one column have shown so far.
#[derive(Clone, Default)]
pub(super) enum Shape {
    Unseen,
    Of(DataType),
    /// They are not nested, or no one type holds them all.
    #[default]
    Other,
}

impl Shape {
    /// Takes in a value that is not null. A string is given as `None`.
    pub(super) fn learn(&mut self, json: Option<&str>) {
        let own = || type_of(json.filter(|json| json.starts_with(['[', '{']))?, 0);
        let common = match &*self {
            Self::Unseen => own(),
            Self::Of(known) => own().and_then(|own| common_type(known, &own)),
            Self::Other => return,
        };
        let is_too_wide =
            |kind: &DataType| matches!(kind, DataType::Struct(keys) if keys.len() > MAX_KEYS);
        *self = common.filter(|kind| !holds(kind, is_too_wide)).map_or(Self::Other, Self::Of);
    }

    /// The column's type, if it is nested. Where only nulls were seen, it expects text.
    pub(super) fn data_type(&self) -> Option<DataType> {
        let Self::Of(kind) = self else { return None };
        let has_no_keys =
            |kind: &DataType| matches!(kind, DataType::Struct(keys) if keys.is_empty());
        let or_text = |kind: DataType| if kind.is_null() { DataType::Utf8 } else { kind };
        (!holds(kind, has_no_keys)).then(|| rewritten(kind, or_text))
    }
}

fn items(json: &str) -> Option<Vec<&str>> {
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(items.into_iter().map(RawValue::get).collect())
}

fn type_of(json: &str, depth: usize) -> Option<DataType> {
    Some(match json.as_bytes().first()? {
        _ if depth > MAX_DEPTH => return None,
        b'[' => {
            let widen = |known, item: &&str| common_type(&known, &type_of(item, depth + 1)?);
            DataType::new_list(items(json)?.iter().try_fold(DataType::Null, widen)?, true)
        }
        b'{' => {
            let mut fields: Vec<Field> = Vec::new();
            for (key, value) in entries(json).ok().filter(|all| all.len() <= MAX_KEYS)? {
                if fields.iter().any(|field| *field.name() == key) {
                    return None;
                }
                fields.push(Field::new(key, type_of(value, depth + 1)?, true));
            }
            DataType::Struct(fields.into())
        }
        b'"' => text_of(json).map(|_| DataType::Utf8)?,
        _ if json == "null" => DataType::Null,
        _ if json.parse::<bool>().is_ok() => DataType::Boolean,
        _ if json.contains(['.', 'e', 'E']) => float_of(json).map(|_| DataType::Float64)?,
        // A longer whole number would lose digits.
        _ => json.parse::<i64>().map(|_| DataType::Int64).ok()?,
    })
}

fn text_of(json: &str) -> Option<String> {
    serde_json::from_str(json).ok()
}

fn float_of(json: &str) -> Option<f64> {
    json.parse().ok().filter(|number: &f64| number.is_finite())
}

/// Whether a column of this type holds all of the value.
pub(super) fn fits(json: &str, kind: &DataType) -> bool {
    type_of(json, 0).and_then(|own| common_type(kind, &own)).as_ref() == Some(kind)
}

/// A column of JSON values. Any part of a value that has no place in the type is left out.
pub(super) fn column(cells: &[Option<&str>], kind: &DataType) -> ArrayRef {
    let values = cells.iter().copied();
    let built: Option<ArrayRef> = match kind {
        DataType::Boolean => {
            Some(Arc::new(BooleanArray::from_iter(values.map(|json| json?.parse::<bool>().ok()))))
        }
        DataType::Int64 => {
            Some(Arc::new(Int64Array::from_iter(values.map(|json| json?.parse::<i64>().ok()))))
        }
        DataType::Float64 => {
            Some(Arc::new(Float64Array::from_iter(values.map(|json| float_of(json?)))))
        }
        DataType::List(item) => {
            let lists = Vec::from_iter(values.map(|json| items(json?)));
            let lengths = lists.iter().map(|list| list.as_ref().map_or(0, Vec::len));
            let all = Vec::from_iter(lists.iter().flatten().flatten().copied().map(Some));
            let built = ListArray::try_new(
                Arc::clone(item),
                OffsetBuffer::from_lengths(lengths),
                column(&all, item.data_type()),
                Some(presence(&lists)),
            );
            built.ok().map(|lists| Arc::new(lists) as ArrayRef)
        }
        DataType::Struct(fields) => {
            let objects = Vec::from_iter(values.map(|json| entries(json?).ok()));
            let of_field = |field: &FieldRef| {
                let cells = objects.iter().map(|entries| {
                    Some(entries.as_ref()?.iter().find(|(key, _)| key == field.name())?.1)
                });
                column(&Vec::from_iter(cells), field.data_type())
            };
            let columns = fields.iter().map(of_field).collect();
            let built = StructArray::try_new(fields.clone(), columns, Some(presence(&objects)));
            built.ok().map(|objects| Arc::new(objects) as ArrayRef)
        }
        _ => cast(&StringArray::from_iter(values.map(|json| text_of(json?))), kind).ok(),
    };
    built.unwrap_or_else(|| new_null_array(kind, cells.len()))
}

fn presence<T>(values: &[Option<T>]) -> NullBuffer {
    values.iter().map(Option::is_some).collect()
}

#[cfg(test)]
mod tests {
    use arrow::array::AsArray;
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};
    use serde_json::{Value, json};

    use super::*;
    use crate::input::types::as_text;

    fn type_of_all(values: &[&str]) -> Option<DataType> {
        let mut shape = Shape::Unseen;
        values.iter().for_each(|json| shape.learn(Some(json)));
        shape.data_type()
    }

    #[test]
    fn values_that_disagree_have_no_type() {
        let floats = DataType::new_list(DataType::Float64, true);
        assert_eq!(type_of_all(&["[]", "[1, null]", "[2.5]"]), Some(floats));
        let deep = format!("{}{}", "[".repeat(10_000), "]".repeat(10_000));
        let ambiguous: [&[&str]; 7] = [
            &["[1]", r#"["a"]"#],
            &["[1]", "2"],
            &["[1]", r#"{"a": 1}"#],
            &["{}"],
            &[r#"{"a": 1, "a": 2}"#],
            &["[123456789012345678901234567890]"],
            &[&deep],
        ];
        for values in ambiguous {
            assert_eq!(type_of_all(values), None, "{:.40}", values[0]);
        }
    }

    /// Values of one `form` share a type. Objects leave out their nulls, as Arrow's JSON does.
    fn random_value(form: u32, random: &mut ChaCha8Rng) -> Value {
        let number = random.next_u32();
        match form % 8 {
            _ if form == 0 => json!(number),
            0 => json!(format!("é\"{number}")),
            1 => json!(f64::from(number) + 0.5),
            2 => json!(number % 2 == 1),
            3..6 => (0..number % 4).map(|_| random_value(form / 8, random)).collect(),
            _ => {
                let keys = (0..3u32).filter(|key| *key == 0 || number >> key & 1 == 1);
                let entry =
                    |key: u32| (format!("k{key}"), random_value(form / 8 / (key + 1), random));
                Value::Object(keys.map(entry).collect())
            }
        }
    }

    #[test]
    fn values_of_one_type_read_back_the_same() {
        let mut random = ChaCha8Rng::seed_from_u64(21);
        for _ in 0..300 {
            let form = random.next_u32() % 4096 * 8 + 3 + random.next_u32() % 5;
            let values = Vec::from_iter((0..8).map(|_| random_value(form, &mut random)));
            let texts = Vec::from_iter(values.iter().map(Value::to_string));
            let texts = Vec::from_iter(texts.iter().map(String::as_str));
            let kind = type_of_all(&texts).unwrap();
            assert!(texts.iter().all(|json| fits(json, &kind)));
            let built = column(&Vec::from_iter(texts.into_iter().map(Some)), &kind);
            let read = as_text(&built).unwrap();
            let read = read.as_string::<i64>().iter().flatten().map(serde_json::from_str::<Value>);
            assert_eq!(Vec::from_iter(read.flatten()), values);
        }
    }
}
