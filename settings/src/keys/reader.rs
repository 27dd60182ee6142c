//! Deserialises a struct of settings from flat keys.
//!
//! A field that is itself a struct is a group, and is read from the same keys. A number may be
//! written as text, as it is in a flag, and a name may be written as a number.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::Value;

use super::error::KeyError;

/// Where a reader finds the fields of a group.
pub(super) trait Fields {
    /// The setting's name, as its user writes it, and its value, which is null if it has none.
    fn field(&self, id: &str) -> (String, Value);
}

pub(super) struct Reader<'a> {
    pub(super) fields: &'a dyn Fields,
    pub(super) value: Value,
}

/// A name or a number, as a flag would have it.
pub(crate) fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|real| real.to_string()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

impl Reader<'_> {
    fn text(&self) -> Result<String, KeyError> {
        text_of(&self.value).ok_or_else(|| {
            KeyError::custom(match self.value {
                Value::Null => "it must be given",
                Value::Array(_) => "expected one value, not a list",
                _ => "expected text or a number",
            })
        })
    }
}

macro_rules! parse_numbers {
    ($expected:literal: $($method:ident $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
            visitor.$visit(self.text()?.parse().map_err(|_| KeyError::custom($expected))?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = KeyError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        self.value.deserialize_any(visitor).map_err(KeyError::custom)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        ids: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, KeyError> {
        let fields = self.fields;
        let mut last_name = String::new();
        let entries = ids.iter().map(|&id| {
            let (name, value) = fields.field(id);
            last_name = name;
            (id, Reader { fields, value })
        });
        // The fields are read one at a time, so an error is that of the last one reached.
        let group = visitor.visit_map(MapDeserializer::new(entries));
        group.map_err(|error: KeyError| error.named(&last_name))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        let items = self.value.as_array().into_iter().flatten().cloned();
        let readers = items.map(|value| Reader { fields: self.fields, value });
        visitor.visit_seq(SeqDeserializer::new(readers))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        let truth = match &self.value {
            Value::Null => Some(false),
            Value::String(text) => text.parse().ok(),
            other => other.as_bool(),
        };
        visitor.visit_bool(truth.ok_or_else(|| KeyError::custom("expected true or false"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        visitor.visit_string(self.text()?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        self.deserialize_string(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, KeyError> {
        visitor.visit_enum(self.text()?.into_deserializer())
    }

    parse_numbers!("expected a whole number, 0 or more":
        deserialize_u8 visit_u64, deserialize_u16 visit_u64,
        deserialize_u32 visit_u64, deserialize_u64 visit_u64);
    parse_numbers!("expected a whole number": deserialize_i32 visit_i64, deserialize_i64 visit_i64);
    parse_numbers!("expected a number": deserialize_f32 visit_f32, deserialize_f64 visit_f64);

    forward_to_deserialize_any! {
        i8 i16 char bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct map
        identifier ignored_any
    }
}

impl IntoDeserializer<'_, KeyError> for Reader<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
