//! Works out a function's outputs from what `runner/observing.py` saw of its first results.

use pipeline_datasets::column::{DURATION, OFFSET};
use pipeline_datasets::input::column::WARNING;
use pipeline_runtime::models::data_type;
use pipeline_stage::protocol::ValueKind;
use serde::Deserialize;

/// What some values show of their type.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Seen {
    #[default]
    Null,
    /// Python's `0`, which often stands among floats.
    Zero,
    Kind(ValueKind),
    /// What was seen in its items.
    List(Vec<Seen>),
    Struct(Vec<(String, Seen)>),
}

/// How much more rows could change a type, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Doubt {
    None,
    OnlyZeros,
    NoValue,
}

impl Seen {
    /// Of two types that don't go together the first stands, and rows with the other will fail.
    fn and(self, later: Self) -> Self {
        let is_number = |kind: &ValueKind| data_type(kind).is_integer() || is_float(kind);
        match (self, later) {
            (Self::Null, seen) => seen,
            (Self::Zero, Self::Null | Self::Zero) => Self::Zero,
            (Self::Zero, Self::Kind(kind)) if is_number(&kind) => Self::Kind(kind),
            (Self::Zero, _) => Self::Kind(ValueKind::Integer),
            (Self::Kind(a), Self::Kind(b)) if a != b && is_number(&a) && is_number(&b) => {
                let has_float = is_float(&a) || is_float(&b);
                Self::Kind(if has_float { ValueKind::Float } else { ValueKind::Integer })
            }
            (Self::List(items), Self::List(more)) => {
                Self::List(vec![Self::of_all(&items).and(Self::of_all(&more))])
            }
            (Self::Struct(mut fields), Self::Struct(more)) => {
                for (name, seen) in more {
                    match fields.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, earlier)) => *earlier = std::mem::take(earlier).and(seen),
                        None => fields.push((name, seen)),
                    }
                }
                Self::Struct(fields)
            }
            (seen, _) => seen,
        }
    }

    fn of_all(items: &[Self]) -> Self {
        items.iter().cloned().fold(Self::Null, Self::and)
    }

    fn doubt(&self) -> Doubt {
        match self {
            Self::Null => Doubt::NoValue,
            Self::Zero => Doubt::OnlyZeros,
            Self::Kind(_) => Doubt::None,
            Self::List(items) => Self::of_all(items).doubt(),
            Self::Struct(fields) => {
                fields.iter().map(|(_, seen)| seen.doubt()).max().unwrap_or(Doubt::NoValue)
            }
        }
    }

    /// What has never had a value is taken for text.
    fn kind(&self) -> ValueKind {
        match self {
            Self::Null => ValueKind::Text,
            Self::Zero => ValueKind::Integer,
            Self::Kind(kind) => kind.clone(),
            Self::List(items) => ValueKind::List(Self::of_all(items).kind().into()),
            // Parquet has no struct without fields.
            Self::Struct(fields) if fields.is_empty() => ValueKind::Text,
            Self::Struct(fields) => ValueKind::Struct(
                fields.iter().map(|(name, seen)| (name.clone(), seen.kind())).collect(),
            ),
        }
    }
}

fn is_float(kind: &ValueKind) -> bool {
    data_type(kind).is_floating()
}

#[derive(Debug, Deserialize)]
struct Column {
    name: String,
    seen: Seen,
    /// Whether the function has only ever passed on the input's column of this name.
    is_copy: bool,
}

/// What a trial has found so far.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    columns: Vec<Column>,
    has_result: bool,
}

impl Findings {
    /// Adds the description of one row's results.
    pub(crate) fn add(&mut self, json: &str) -> serde_json::Result<()> {
        let results: Vec<Vec<Column>> = serde_json::from_str(json)?;
        self.has_result |= !results.is_empty();
        for column in results.into_iter().flatten() {
            match self.columns.iter_mut().find(|known| known.name == column.name) {
                Some(known) => {
                    known.seen = std::mem::take(&mut known.seen).and(column.seen);
                    known.is_copy &= column.is_copy;
                }
                None => self.columns.push(column),
            }
        }
        Ok(())
    }

    pub(crate) fn has_result(&self) -> bool {
        self.has_result
    }

    /// A part's span and its warning are no columns of the function's.
    fn made(&self, makes_rows: bool) -> impl Iterator<Item = &Column> {
        let has = |name| self.columns.iter().any(|column| column.name == name);
        let is_span = has(OFFSET) && has(DURATION);
        let is_of_part =
            move |name: &str| name == WARNING || is_span && [OFFSET, DURATION].contains(&name);
        let columns = self.columns.iter().filter(|column| !column.is_copy);
        columns.filter(move |column| !(makes_rows && is_of_part(&column.name)))
    }

    pub(crate) fn doubt(&self, makes_rows: bool) -> Doubt {
        let least = if self.columns.is_empty() { Doubt::NoValue } else { Doubt::None };
        self.made(makes_rows).map(|column| column.seen.doubt()).fold(least, Doubt::max)
    }

    pub(crate) fn outputs(&self, makes_rows: bool) -> Vec<(String, ValueKind)> {
        self.made(makes_rows).map(|column| (column.name.clone(), column.seen.kind())).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn found(values: &[Value]) -> (ValueKind, Doubt) {
        let mut findings = Findings::default();
        for seen in values {
            findings.add(&json!([[["x", seen, false], ["id", "null", true]]]).to_string()).unwrap();
        }
        let [(_, kind)] = &findings.outputs(false)[..] else { panic!("{findings:?}") };
        (kind.clone(), findings.doubt(false))
    }

    #[test]
    fn numbers_widen_in_any_order() {
        let all =
            [json!("null"), json!("zero"), json!({"kind": "integer"}), json!({"kind": "float"})];
        let expected = [
            (ValueKind::Text, Doubt::NoValue),
            (ValueKind::Integer, Doubt::OnlyZeros),
            (ValueKind::Integer, Doubt::None),
            (ValueKind::Float, Doubt::None),
        ];
        for picks in (0..64).map(|number| [number % 4, number / 4 % 4, number / 16]) {
            let widest = picks.into_iter().max().unwrap();
            assert_eq!(found(&picks.map(|pick| all[pick].clone())), expected[widest], "{picks:?}");
        }
    }

    #[test]
    fn lists_and_structs_gather_what_each_row_shows() {
        let empty = json!({"list": []});
        let start = json!({"list": [{"struct": [["start", "zero"]]}]});
        let more = json!({"list": [{"struct": [["word", {"kind": "text"}], ["start", {"kind": "float"}]]}]});
        assert_eq!(found(std::slice::from_ref(&empty)).1, Doubt::NoValue);
        let fields = vec![("start".into(), ValueKind::Float), ("word".into(), ValueKind::Text)];
        let words = ValueKind::List(ValueKind::Struct(fields).into());
        assert_eq!(found(&[empty, start, more, json!({"kind": "text"})]), (words, Doubt::None));
    }
}
