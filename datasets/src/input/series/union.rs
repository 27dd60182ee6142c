//! The columns of several files together, and how each file's rows are given them.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, StructArray, new_null_array,
};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};

use crate::column::{ERROR, ID, PATH};
use crate::error::Cause;
use crate::input::column::{INPUT_COLUMNS, TYPED_ID, WARNING};
use crate::input::types::{as_text, converted, declared_type, holds_bytes, own_field};
use crate::input::widening::{common_type, widened};
use crate::input::written::{Table, TableBuilder};

#[derive(Default)]
pub(super) struct Union {
    /// The columns of pieces. The type of [`INPUT_COLUMNS`] is made from `own` at the end.
    fields: Vec<FieldRef>,
    own: Vec<OwnColumn>,
    /// Whether some file's ids are text, so that all must be.
    has_text_ids: bool,
    pub(super) warnings: Vec<String>,
}

struct OwnColumn {
    name: String,
    kind: DataType,
    /// The file that first gave it a type. With none, no file has shown a value in it.
    typed_by: Option<String>,
}

impl Union {
    /// `empty` names the file's columns in which no value was seen, so that their types say nothing.
    pub(super) fn add(
        &mut self,
        file: &str,
        schema: &Schema,
        empty: &[String],
    ) -> Result<(), Cause> {
        self.has_text_ids |= schema.index_of(TYPED_ID).is_err();
        for field in schema.fields() {
            match self.fields.iter_mut().find(|known| known.name() == field.name()) {
                None => self.fields.push(Arc::clone(field)),
                Some(ids) if ids.name() == TYPED_ID => {
                    match common_type(ids.data_type(), field.data_type()) {
                        Some(kind) => *ids = Field::new(TYPED_ID, kind, true).into(),
                        None => self.has_text_ids = true,
                    }
                }
                Some(_) => {}
            }
        }
        let DataType::Struct(own) = schema.field_with_name(INPUT_COLUMNS)?.data_type() else {
            return Ok(());
        };
        for field in own {
            let is_typed = !empty.contains(field.name()) && !field.data_type().is_null();
            self.add_own(OwnColumn {
                name: field.name().clone(),
                kind: declared_type(field),
                typed_by: is_typed.then(|| file.into()),
            })?;
        }
        Ok(())
    }

    fn add_own(&mut self, new: OwnColumn) -> Result<(), String> {
        let is_same = |known: &&mut OwnColumn| known.name.eq_ignore_ascii_case(&new.name);
        let Some(known) = self.own.iter_mut().find(is_same) else {
            self.own.push(new);
            return Ok(());
        };
        let Some(file) = &new.typed_by else { return Ok(()) };
        let Some(earlier) = &known.typed_by else {
            *known = OwnColumn { name: known.name.clone(), ..new };
            return Ok(());
        };
        if let Some(kind) = common_type(&known.kind, &new.kind) {
            // Each file has its own dictionary, and together they may need wider keys.
            known.kind = match kind {
                DataType::Dictionary(keys, values) if keys.primitive_width() < Some(4) => {
                    DataType::Dictionary(DataType::Int32.into(), values)
                }
                kind => kind,
            };
            return Ok(());
        }
        let OwnColumn { name, kind, .. } = &new;
        let conflict =
            format!("the column {name:?} is {kind} in {file}, and {} in {earlier}", known.kind);
        if holds_bytes(kind) || holds_bytes(&known.kind) {
            return Err(format!("{conflict}; give it one type, or read the files apart"));
        }
        let opening = format!("the column {name:?} ");
        if !self.warnings.iter().any(|warning| warning.starts_with(&opening)) {
            self.warnings.push(format!("{conflict}, so it is read as text"));
        }
        known.kind = DataType::Utf8;
        Ok(())
    }

    pub(super) fn schema(&self) -> Result<SchemaRef, Cause> {
        if self.own.len() > Table::MAX_COLUMNS {
            return Err(format!("the files have over {} columns", Table::MAX_COLUMNS).into());
        }
        let own = self.own.iter().map(|column| own_field(&column.name, &column.kind));
        let own = Fields::from(own.collect::<Result<Vec<_>, _>>()?);
        let fields = self.fields.iter().filter_map(|field| match field.name().as_str() {
            INPUT_COLUMNS => Some(Field::new_struct(INPUT_COLUMNS, own.clone(), true).into()),
            TYPED_ID if self.has_text_ids => None,
            _ => Some(Arc::clone(field)),
        });
        Ok(Arc::new(Schema::new(Vec::from_iter(fields))))
    }
}

/// Gives one file's rows the columns of `schema`.
///
/// A file that was not surveyed may have values with no place there. Each is quoted in its row's
/// warning.
pub(super) fn conformed(
    rows: &RecordBatch,
    schema: &SchemaRef,
    file: &str,
) -> Result<RecordBatch, Cause> {
    let is_lost =
        |field: &FieldRef| field.name() != TYPED_ID && schema.index_of(field.name()).is_err();
    if rows.schema_ref().fields().iter().any(is_lost) {
        return Err("it is of another kind than the files before it".into());
    }
    let mut notes = Notes::default();
    let own = match schema.field_with_name(INPUT_COLUMNS)?.data_type() {
        DataType::Struct(wanted) => {
            own_columns(rows[INPUT_COLUMNS].as_struct(), wanted, &mut notes)?
        }
        _ => Arc::clone(&rows[INPUT_COLUMNS]),
    };
    let column = |field: &FieldRef| -> Result<ArrayRef, Cause> {
        Ok(match (field.name().as_str(), rows.column_by_name(field.name())) {
            (INPUT_COLUMNS, _) => Arc::clone(&own),
            (WARNING, Some(earlier)) => notes.after(earlier),
            (ERROR, _) => errors_in(rows, file),
            (TYPED_ID, Some(ids)) => converted(ids, field.data_type())?,
            (TYPED_ID, None) if rows[ERROR].null_count() > 0 => {
                return Err(format!("its `{ID}` is not a number, as in the other files").into());
            }
            (_, Some(values)) => Arc::clone(values),
            (_, None) => new_null_array(field.data_type(), rows.num_rows()),
        })
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(Arc::clone(schema), columns)?)
}

/// With no path, an error would name a line and no file.
fn errors_in(rows: &RecordBatch, file: &str) -> ArrayRef {
    if rows[ERROR].null_count() == rows.num_rows() {
        return Arc::clone(&rows[ERROR]);
    }
    let named = |(row, error): (usize, Option<&str>)| match rows[PATH].is_null(row) {
        true => Some(format!("{file}: {}", error?)),
        false => error.map(String::from),
    };
    Arc::new(LargeStringArray::from_iter(
        rows[ERROR].as_string::<i64>().iter().enumerate().map(named),
    ))
}

/// New warnings, for each of the first rows.
#[derive(Default)]
struct Notes(Vec<Vec<String>>);

impl Notes {
    fn of_row(&mut self, row: usize) -> &mut Vec<String> {
        self.0.resize(self.0.len().max(row + 1), Vec::new());
        &mut self.0[row]
    }

    fn after(&self, earlier: &ArrayRef) -> ArrayRef {
        if self.0.is_empty() {
            return Arc::clone(earlier);
        }
        let joined = |(row, earlier): (usize, Option<&str>)| {
            let new = self.0.get(row).into_iter().flatten().map(String::as_str);
            let all = Vec::from_iter(earlier.into_iter().chain(new));
            (!all.is_empty()).then(|| all.join("; "))
        };
        let earlier = earlier.as_string::<i64>().iter().enumerate();
        Arc::new(LargeStringArray::from_iter(earlier.map(joined)))
    }
}

fn own_columns(own: &StructArray, wanted: &Fields, notes: &mut Notes) -> Result<ArrayRef, Cause> {
    if own.fields() == wanted {
        return Ok(Arc::new(own.clone()));
    }
    let mut columns =
        Vec::from_iter(wanted.iter().map(|field| new_null_array(field.data_type(), own.len())));
    for (name, values) in own.column_names().into_iter().zip(own.columns()) {
        let named = |cause: Cause| format!("the column {name:?}: {cause}");
        match wanted.iter().position(|field| field.name().eq_ignore_ascii_case(name)) {
            _ if values.logical_null_count() == values.len() => {}
            Some(place) => columns[place] = fitted(values, &wanted[place], notes).map_err(named)?,
            None if holds_bytes(values.data_type()) => {
                return Err(named("earlier files have no such column".into()).into());
            }
            None => {
                for (row, value) in as_text(values)?.as_string::<i64>().iter().enumerate() {
                    let Some(value) = value else { continue };
                    let note =
                        format!("{name} is {value:?}, and earlier files have no such column");
                    notes.of_row(row).push(note);
                }
            }
        }
    }
    Ok(Arc::new(StructArray::try_new_with_length(wanted.clone(), columns, None, own.len())?))
}

fn fitted(values: &ArrayRef, field: &FieldRef, notes: &mut Notes) -> Result<ArrayRef, Cause> {
    let own = values.data_type();
    let wanted = field.data_type();
    if common_type(wanted, own).as_ref() == Some(wanted) {
        return Ok(widened(values, wanted)?);
    }
    let conflict = || format!("it is {own}, and in the other files {}", declared_type(field));
    if holds_bytes(own) {
        return Err(conflict().into());
    }
    let texts = as_text(values)?;
    if wanted.is_string() {
        return Ok(texts);
    }
    let table = Table::of_field(field).ok_or_else(conflict)?;
    let mut builder = TableBuilder::new(&table);
    for (row, text) in texts.as_string::<i64>().iter().enumerate() {
        builder.push(|_| text, notes.of_row(row));
    }
    Ok(Arc::clone(builder.finish(values.len()).column(0)))
}
