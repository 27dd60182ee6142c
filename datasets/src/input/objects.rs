//! A JSON object's keys and values in their order, with each value as it was written.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

type Entries<'a> = Vec<(Cow<'a, str>, &'a str)>;

/// A string, which is copied only if it has escapes.
#[derive(Deserialize)]
pub(super) struct Borrowed<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

struct EntryVisitor;

impl<'a> Visitor<'a> for EntryVisitor {
    type Value = Entries<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((Borrowed(key), value)) = map.next_entry::<_, &RawValue>()? {
            entries.push((key, value.get()));
        }
        Ok(entries)
    }
}

pub(super) fn entries(object: &str) -> serde_json::Result<Entries<'_>> {
    let mut parser = serde_json::Deserializer::from_str(object);
    let entries = parser.deserialize_map(EntryVisitor)?;
    parser.end().map(|()| entries)
}
