//! Puts a function's outputs in the place of the input's columns that have their names.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, is_not_null};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::Result;
use pipeline_datasets::column::{ERROR, TEXT};
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::input::column::INPUT_COLUMNS;

use crate::columns::{batch, named, set};
use crate::row_columns::{OUTPUT_PREFIX, outputs_of};

/// `made` is what the function gave for rows like `input`.
pub(super) fn with_replacements(input: &Schema, made: RecordBatch) -> Result<RecordBatch> {
    let Some(own) = made.column_by_name(INPUT_COLUMNS) else { return Ok(made) };
    let (fields, mut own, nulls) = own.as_struct().clone().into_parts();
    let mut fields = fields.to_vec();
    let mut columns = named(&made);
    for (name, values) in outputs_of(&made) {
        let output = format!("{OUTPUT_PREFIX}{name}");
        // What the input said of its audio is still what is decoded, so that stays.
        if input.index_of(&output).is_ok() || PartColumns::NAMES.contains(&name.as_str()) {
            continue;
        }
        if name == TEXT && made.column_by_name(TEXT).is_some() {
            set(&mut columns, TEXT, unless_failed(&made, &made[TEXT], values)?);
        } else if let Some(index) = fields.iter().position(|field| *field.name() == name) {
            own[index] = unless_failed(&made, &own[index], values)?;
            fields[index] = Arc::new(Field::new(name, own[index].data_type().clone(), true));
        } else {
            continue;
        }
        columns.retain(|(known, _)| *known != output);
    }
    if columns.len() == made.num_columns() {
        return Ok(made);
    }
    let own = StructArray::try_new_with_length(fields.into(), own, nulls, made.num_rows())?;
    set(&mut columns, INPUT_COLUMNS, Arc::new(own));
    batch(columns)
}

/// A failed row keeps its `earlier` value, where the column can still hold that.
fn unless_failed(rows: &RecordBatch, earlier: &ArrayRef, values: ArrayRef) -> Result<ArrayRef> {
    let values = match (earlier.data_type(), values.data_type()) {
        (kind @ DataType::LargeUtf8, DataType::Utf8)
        | (kind @ DataType::LargeBinary, DataType::Binary) => cast(&values, kind)?,
        _ => values,
    };
    if earlier.data_type() != values.data_type() || rows[ERROR].null_count() == rows.num_rows() {
        return Ok(values);
    }
    Ok(zip(&is_not_null(&rows[ERROR])?, earlier, &values)?)
}
