//! An input's own columns, which are carried to the output.
//!
//! A column is numeric only if every value in the manifest's head is plainly a number or
//! missing, so `007` keeps its column text. A later value that doesn't fit goes to `warning`.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanBuilder, Float64Builder, Int64Builder, LargeStringBuilder, StructArray,
};
use arrow::datatypes::{DataType, Field};

use super::header::{Header, simplified};
use super::nested;
use super::source::{Description, Roles};
use crate::column::{ID, OFFSET, TEXT};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    /// No value was seen, or only such as `NA`.
    #[default]
    Empty,
    Integer,
    Float,
    Boolean,
    Text,
}

impl Kind {
    /// Of a value that is not in quotes.
    pub(super) fn of(value: &str, decimal_comma: bool) -> Self {
        match value {
            _ if is_missing(value) => Self::Empty,
            _ if integer(value).is_some() => Self::Integer,
            _ if float(value, decimal_comma).is_some() => Self::Float,
            _ if boolean(value).is_some() => Self::Boolean,
            _ => Self::Text,
        }
    }

    fn data_type(self) -> DataType {
        match self {
            Self::Integer => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Empty | Self::Text => DataType::LargeUtf8,
        }
    }

    /// Becomes a kind that holds `other` too.
    pub(super) fn widen(&mut self, other: Self) {
        *self = match (*self, other) {
            (kind, Self::Empty) | (Self::Empty, kind) => kind,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            (kind, other) if kind == other => kind,
            _ => Self::Text,
        };
    }
}

/// In a column of numbers. In one of text, these stay as they are.
pub(super) fn is_missing(value: &str) -> bool {
    ["", "NA", "N/A", "#N/A", "NaN", "null", "None"]
        .iter()
        .any(|word| value.eq_ignore_ascii_case(word))
}

fn is_plain_whole(digits: &str) -> bool {
    digits.bytes().all(|byte| byte.is_ascii_digit()) && (digits == "0" || digits >= "1")
}

pub(super) fn integer(value: &str) -> Option<i64> {
    value.parse().ok().filter(|_| is_plain_whole(value.strip_prefix('-').unwrap_or(value)))
}

fn float(value: &str, decimal_comma: bool) -> Option<f64> {
    /// A longer whole number would lose digits.
    const EXACT_DIGITS: usize = 15;
    // Where commas are decimal, `1.200` may be twelve hundred.
    if decimal_comma
        && value.split_once('.').is_some_and(|(whole, rest)| rest.len() == 3 && whole != "0")
    {
        return None;
    }
    let value: Cow<'_, str> =
        if decimal_comma { value.replace(',', ".").into() } else { value.into() };
    let unsigned = value.strip_prefix('-').unwrap_or(&value);
    // `1e5` is likelier an id than a number: programs write `1e+05`.
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "+"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
    let is_plain = is_plain_whole(whole)
        && whole.len() <= EXACT_DIGITS
        && !fraction.is_empty()
        && (exponent.starts_with(['+', '-']) || mantissa.contains('.'));
    value.parse().ok().filter(|number: &f64| is_plain && number.is_finite())
}

fn boolean(value: &str) -> Option<bool> {
    [false, true]
        .into_iter()
        .zip(["false", "true"])
        .find_map(|(boolean, name)| value.eq_ignore_ascii_case(name).then_some(boolean))
}

/// How the warning starts if a row's value in that column is null because it doesn't fit.
pub fn misfit_opening(column: &str) -> String {
    format!("{column} is ")
}

/// `name`, changed by `rename` until none of `taken` has it. Some readers ignore case.
pub fn unique_name(name: &str, taken: &[&str], rename: impl Fn(&str) -> String) -> String {
    let mut name = name.to_string();
    while taken.iter().any(|other| other.eq_ignore_ascii_case(&name)) {
        name = rename(&name);
    }
    name
}

struct Column {
    /// Among the input's columns.
    position: usize,
    name: String,
    kind: Kind,
    /// If set, its cells are JSON, and become lists or structs of this type.
    nested: Option<DataType>,
}

#[derive(Default)]
pub(super) struct Table {
    columns: Vec<Column>,
    decimal_comma: bool,
    pub(super) has_audio: bool,
    /// Whether a row with no text fails.
    pub(super) needs_text: bool,
    pub(super) has_integer_ids: bool,
    pub(super) has_channels: bool,
    pub(super) has_revised_spans: bool,
    audio: Option<usize>,
    roles: Roles,
}

impl Table {
    pub(super) const MAX_COLUMNS: usize = 1000;

    /// One column of paths.
    pub(super) fn of_paths() -> Self {
        let path = Column {
            position: 0,
            name: crate::column::PATH.into(),
            kind: Kind::Text,
            nested: None,
        };
        Self { columns: vec![path], has_audio: true, ..Self::default() }
    }

    /// The one that makes this field, if a text manifest could have it.
    pub(super) fn of_field(field: &Field) -> Option<Self> {
        let nested = Some(field.data_type().clone()).filter(DataType::is_nested);
        let mut kinds = [Kind::Integer, Kind::Float, Kind::Boolean].into_iter();
        let kind = kinds.find(|kind| kind.data_type() == *field.data_type());
        let kind = kind.or(nested.as_ref().map(|_| Kind::Text))?;
        let column = Column { position: 0, name: field.name().clone(), kind, nested };
        Some(Self { columns: vec![column], ..Self::default() })
    }

    pub(super) fn new(
        names: &[&str],
        kinds: &[Kind],
        header: &Header,
        decimal_comma: bool,
    ) -> Result<Self, String> {
        let mut columns: Vec<Column> = Vec::new();
        let roles = header.roles(names);
        // Beside a path, an `offset` is always a place in that file, so any other is renamed.
        let is_idle_offset = |name: &str| {
            !header.are_prompts && roles.offset.is_none() && simplified(name) == OFFSET
        };
        let has_revised_spans = names.iter().any(|name| is_idle_offset(name));
        // Steps see the row's id and text under these names, and would not see another column.
        let is_hidden = |name: &str| header.is_any_table() && [ID, TEXT].contains(&name);
        for (position, (name, &kind)) in names.iter().zip(kinds).enumerate() {
            let name = match name.trim() {
                "" if Some(position) == header.audio => crate::column::PATH.into(),
                // Spreadsheets leave such columns at the right.
                "" if kind == Kind::Empty => continue,
                "" => format!("column_{}", position + 1),
                name if header.is_kept_under_own_name(position, name) => continue,
                name if is_idle_offset(name) || is_hidden(name) => {
                    unique_name(name, names, |name| format!("input_{name}"))
                }
                name => name.into(),
            };
            if columns.len() == Self::MAX_COLUMNS {
                return Err(format!("there are over {} columns", Self::MAX_COLUMNS));
            }
            let taken: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
            let name = unique_name(&name, &taken, |name| format!("{name}_{}", position + 1));
            let kind = match kind {
                _ if header.is_text(position) => Kind::Text,
                Kind::Integer if header.is_seconds(position) => Kind::Float,
                kind => kind,
            };
            columns.push(Column { position, name, kind, nested: None });
        }
        Ok(Self {
            columns,
            decimal_comma,
            has_audio: !header.are_prompts,
            needs_text: header.needs_text,
            has_revised_spans,
            audio: header.audio,
            roles,
            ..Self::default()
        })
    }

    /// Makes room for what the clips in the audio column choose.
    pub(super) fn expect_clips(&mut self) {
        self.has_channels = true;
        self.has_revised_spans = true;
    }

    /// Keeps the columns whose positions in the input `is_kept` accepts.
    pub(super) fn retain(&mut self, is_kept: impl Fn(usize) -> bool) {
        self.columns.retain(|column| is_kept(column.position));
    }

    /// Gives each column the nested type that `type_at` has for its position in the input, if any.
    pub(super) fn nest(&mut self, type_at: impl Fn(usize) -> Option<DataType>) {
        self.columns.iter_mut().for_each(|column| column.nested = type_at(column.position));
    }

    /// Each column's position in the input, and its name.
    pub(super) fn names(&self) -> impl Iterator<Item = (usize, &str)> {
        self.columns.iter().map(|column| (column.position, column.name.as_str()))
    }

    pub(super) fn description(&self, kind: &'static str, base: &str) -> Description {
        let audio = self.columns.iter().find(|column| Some(column.position) == self.audio);
        let empty = self.columns.iter().filter(|column| column.kind == Kind::Empty);
        Description {
            empty_columns: empty.map(|column| column.name.clone()).collect(),
            kind,
            audio_root: self.roles.audio.as_ref().map(|_| base.into()),
            columns: self.roles.clone(),
            carried_audio: audio.map(|column| column.name.clone()),
            has_revised_spans: self.has_revised_spans,
            ..Description::default()
        }
    }
}

enum Values {
    Integer(Int64Builder),
    Float(Float64Builder),
    Boolean(BooleanBuilder),
    Text(LargeStringBuilder),
}

pub(super) struct TableBuilder<'a> {
    table: &'a Table,
    columns: Vec<Values>,
}

impl<'a> TableBuilder<'a> {
    pub(super) fn new(table: &'a Table) -> Self {
        let values = |column: &Column| match column.kind {
            Kind::Integer => Values::Integer(Default::default()),
            Kind::Float => Values::Float(Default::default()),
            Kind::Boolean => Values::Boolean(Default::default()),
            Kind::Empty | Kind::Text => Values::Text(Default::default()),
        };
        Self { table, columns: table.columns.iter().map(values).collect() }
    }

    pub(super) fn push<'c>(
        &mut self,
        cell: impl Fn(usize) -> Option<&'c str>,
        warnings: &mut Vec<String>,
    ) {
        for (column, values) in self.table.columns.iter().zip(&mut self.columns) {
            let written = cell(column.position);
            let value = written.unwrap_or_default().trim();
            let type_mismatch = match values {
                Values::Text(texts) => {
                    texts.append_option(written);
                    let nested = column.nested.as_ref().filter(|_| written.is_some());
                    nested.filter(|kind| !nested::fits(value, kind)).map(|_| "of another shape")
                }
                Values::Integer(numbers) => {
                    numbers.append_option(integer(value));
                    integer(value).is_none().then_some("a whole number")
                }
                Values::Float(numbers) => {
                    let number = float(value, self.table.decimal_comma);
                    numbers.append_option(number);
                    number.is_none().then_some("a number")
                }
                Values::Boolean(flags) => {
                    flags.append_option(boolean(value));
                    boolean(value).is_none().then_some("true or false")
                }
            };
            if let Some(expected) = type_mismatch.filter(|_| !is_missing(value)) {
                warnings.push(format!(
                    "{}{value:?}, and in earlier rows {expected}",
                    misfit_opening(&column.name)
                ));
            }
        }
    }

    pub(super) fn finish(mut self, rows: usize) -> StructArray {
        if self.columns.is_empty() {
            return StructArray::new_empty_fields(rows, None);
        }
        let finish = |(column, values): (&Column, &mut Values)| {
            let array: ArrayRef = match values {
                Values::Integer(values) => Arc::new(values.finish()),
                Values::Float(values) => Arc::new(values.finish()),
                Values::Boolean(values) => Arc::new(values.finish()),
                Values::Text(values) => match &column.nested {
                    Some(kind) => nested::column(&Vec::from_iter(&values.finish()), kind),
                    None => Arc::new(values.finish()),
                },
            };
            (Arc::new(Field::new(&column.name, array.data_type().clone(), true)), array)
        };
        self.table.columns.iter().zip(&mut self.columns).map(finish).collect::<Vec<_>>().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_reads_back_the_same_is_a_number() {
        let are = |kind, values: &[&str]| values.iter().all(|value| Kind::of(value, false) == kind);
        assert!(are(Kind::Integer, &["0", "-12", "9007199254740993"]));
        assert!(are(Kind::Float, &["0.5", "-3.25", "1e-05", "1.5e3"]));
        let texts = ["007", "+1", "1e5", "1.", ".5", "-", "inf", "1,5", "01.5", "1e+999"];
        assert!(are(Kind::Text, &texts) && are(Kind::Text, &["12345678901234567890123"]));
        assert!(are(Kind::Empty, &["", "NA", "nan"]));
        assert_eq!(["1,5", "1.200"].map(|value| Kind::of(value, true)), [Kind::Float, Kind::Text]);
    }
}
