//! Finds a place in JSON text. Values are left as written, so a long number keeps its digits.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// One step into an object or an array.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Key<'a> {
    Name(&'a str),
    /// It counts from 0, or if negative, from the end.
    Index(i64),
}

/// The steps of a path such as `$.words[0]."a.b"`. Any other text is the name of one key.
pub(super) fn parse(text: &str) -> Result<Vec<Key<'_>>, String> {
    let is_path = |rest: &&str| rest.is_empty() || rest.starts_with(['.', '[']);
    let Some(mut rest) = text.strip_prefix('$').filter(is_path) else {
        return Ok(vec![Key::Name(text)]);
    };
    let mut keys = Vec::new();
    while !rest.is_empty() {
        let Some((key, after)) = first_key(rest) else {
            return Err(format!(
                "the JSON path {text:?} is wrong from {rest:?} on; write it as $.name[0].\"other name\", with no wildcard"
            ));
        };
        keys.push(key);
        rest = after;
    }
    Ok(keys)
}

/// A path's first step, and what follows it.
fn first_key(path: &str) -> Option<(Key<'_>, &str)> {
    if let Some(inside) = path.strip_prefix('[') {
        let (number, rest) = inside.split_once(']')?;
        // DuckDB writes the last item as `[#-1]`.
        let number = if number.starts_with("#-") { &number[1..] } else { number };
        return Some((Key::Index(number.parse().ok()?), rest));
    }
    let path = path.strip_prefix('.')?;
    if let Some(quoted) = path.strip_prefix('"') {
        return quoted.split_once('"').map(|(name, rest)| (Key::Name(name), rest));
    }
    let (name, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
    (!name.is_empty() && name != "*").then_some((Key::Name(name), rest))
}

/// The value at `keys`. There is none if `json` lacks it, or is not JSON.
pub(super) fn find<'a>(json: &'a str, keys: &[Key<'_>]) -> Option<&'a str> {
    let whole: &RawValue = serde_json::from_str(json).ok()?;
    keys.iter().try_fold(whole.get(), |value, key| match *key {
        // Of two members with one name the last counts, as in Python.
        Key::Name(wanted) => Some(members(value)?.into_iter().rfind(|(name, _)| name == wanted)?.1),
        Key::Index(index) => {
            let items = items(value)?;
            let place = if index < 0 { index + items.len() as i64 } else { index };
            Some(items.get(usize::try_from(place).ok()?)?.get())
        }
    })
}

/// The items of `json`, if it is an array.
pub(super) fn items(json: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(json).ok()
}

/// The names and values of `json` in their order, if it is an object.
pub(super) fn members(json: &str) -> Option<Vec<(String, &str)>> {
    serde_json::Deserializer::from_str(json).deserialize_map(Members).ok()
}

/// It keeps the order of an object's members, which `serde_json`'s own map does not.
struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(String, &'a str)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((name, value)) = object.next_entry::<String, &'a RawValue>()? {
            members.push((name, value.get()));
        }
        Ok(members)
    }
}

#[cfg(test)]
mod tests {
    use super::Key::{Index, Name};
    use super::*;

    #[test]
    fn a_path_starts_with_a_dollar_and_anything_else_is_a_name() {
        let keys = [Name("a"), Index(0), Name("b.c[1]"), Index(-1), Index(-2)];
        assert_eq!(parse(r#"$.a[0]."b.c[1]"[#-1][-2]"#).unwrap(), keys);
        assert_eq!(parse("$").unwrap(), []);
        for name in ["a.b", "$ref", ""] {
            assert_eq!(parse(name).unwrap(), [Name(name)]);
        }
        for wrong in ["$.", "$..a", "$.*", "$[*]", "$[1", "$[0]a", "$.\"a"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn every_short_path_is_refused_or_finds_what_serde_does() {
        let json = r#" {"é": [7, {"é": null, "0": [[], "x"]}], "0": {"é": 1, "é": 2}} "#;
        let tree: serde_json::Value = serde_json::from_str(json).unwrap();
        let pieces = [".é", ".0", "[0]", "[1]", "[", "\"", "é"];
        let mut found = 0;
        for number in 0..pieces.len().pow(4) {
            for len in 1..=4 {
                let piece = |place| pieces[number / pieces.len().pow(place) % pieces.len()];
                let path = format!("${}", String::from_iter((0..len).map(piece)));
                let Ok(keys) = parse(&path) else { continue };
                let expected = keys.iter().try_fold(&tree, |value, key| match *key {
                    Name(name) => value.get(name),
                    Index(index) => value.get(index as usize),
                });
                let value = find(json, &keys).map(|text| serde_json::from_str(text).unwrap());
                assert_eq!(value, expected.cloned(), "{path}");
                found += usize::from(expected.is_some());
            }
        }
        assert!(found > 100);
    }
}
