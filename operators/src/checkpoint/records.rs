//! The form in which a checkpoint's rows are stored: without audio, and without what the input has.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, StructArray, new_null_array,
};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, UInt32Type, UInt64Type};
use datafusion::error::Result;
use pipeline_datasets::column::{DURATION, ERROR, ID, LINE, OFFSET, TEXT};
use pipeline_datasets::input::column::{INPUT_COLUMNS, WARNING};
use pipeline_flow::StepSpec;
use serde::{Deserialize, Serialize};

use crate::chain::Chain;
use crate::columns::{batch, named, set, with_column};
use crate::layout::{ENCODED_FILE, FEATURES, LENGTH, NUM_SAMPLES};
use crate::row_columns::POSITION;
use crate::row_error::on_line;
use crate::steps::infer::{ENCODE_S, FIRST_CHUNK_AT, GENERATED, MEDIA, SERVICE_S, SPOOLED};

/// These columns are too large to store, or refer to what lasts only as long as their plan.
pub(super) const PAYLOADS: [&str; 5] = [FEATURES, GENERATED, MEDIA, SPOOLED, ENCODED_FILE];
/// These would make a checkpoint differ from run to run.
const TIMES: [&str; 3] = [FIRST_CHUNK_AT, ENCODE_S, SERVICE_S];

/// Whether rows with these columns lose something that later steps need when they are stored.
pub(crate) fn holds_payloads(schema: &Schema) -> bool {
    PAYLOADS.iter().any(|name| schema.column_with_name(name).is_some())
}

/// The input's columns that no step changes. An update reads them from the input again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Unchanged {
    columns: Vec<String>,
    /// Those among [`INPUT_COLUMNS`].
    own: Vec<String>,
}

impl Unchanged {
    pub(crate) fn of(input: &Schema, chain: &Chain) -> Self {
        let of_parts: &[&str] =
            if chain.splits_rows() { &[ID, TEXT, OFFSET, DURATION] } else { &[] };
        let mut changed_own = of_parts.to_vec();
        for sql in chain.stages.iter().filter_map(|stage| stage.sql()) {
            if let StepSpec::Set(columns) = &sql.spec {
                changed_own.extend(columns.iter().map(|(name, _)| name.as_str()));
            }
        }
        let names_but = |fields: &[FieldRef], changed: &[&str]| {
            let names = fields.iter().map(|field| field.name().clone());
            names
                .filter(|name| !changed.iter().any(|other| other.eq_ignore_ascii_case(name)))
                .collect()
        };
        let own = match input.field_with_name(INPUT_COLUMNS).map(Field::data_type) {
            Ok(DataType::Struct(fields)) => names_but(fields, &changed_own),
            _ => Vec::new(),
        };
        let changed = [&[POSITION, ERROR, WARNING, INPUT_COLUMNS], of_parts].concat();
        Self { columns: names_but(input.fields(), &changed), own }
    }

    /// What is stored of `rows`.
    pub(crate) fn strip(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = named(rows);
        // Spooled clips pass Decode by, and each of their samples is a frame.
        if [SPOOLED, LENGTH].iter().all(|name| rows.column_by_name(name).is_some()) {
            set(&mut columns, LENGTH, Arc::clone(&rows[NUM_SAMPLES]));
        }
        columns.retain(|(name, _)| {
            let is_left_out = PAYLOADS.iter().chain(&TIMES).any(|other| other == name);
            !is_left_out && name != INPUT_COLUMNS && !self.columns.contains(name)
        });
        let mut own = Vec::new();
        if let Some(all) = rows.column_by_name(INPUT_COLUMNS).map(AsArray::as_struct) {
            own.extend(all.fields().iter().cloned().zip(all.columns().iter().cloned()));
        }
        own.retain(|(field, _)| !self.own.contains(field.name()));
        if !own.is_empty() {
            columns.push((INPUT_COLUMNS.into(), Arc::new(StructArray::from(own))));
        }
        batch(columns)
    }
}

/// Gives `stored` rows all the columns of `schema` again. Their positions are places in `input`.
pub(crate) fn rejoin(
    stored: &RecordBatch,
    input: &RecordBatch,
    schema: &Schema,
) -> Result<RecordBatch> {
    let input = take_record_batch(input, stored[POSITION].as_primitive::<UInt32Type>())?;
    let len = stored.num_rows();
    let mut columns = Vec::new();
    for field in schema.fields() {
        let [kept, given] = [stored, &input].map(|rows| rows.column_by_name(field.name()));
        let values = match field.data_type() {
            DataType::Struct(fields) if field.name() == INPUT_COLUMNS => {
                let of_field = |field: &FieldRef| {
                    let mut both = kept.into_iter().chain(given);
                    as_field(
                        both.find_map(|own| own.as_struct().column_by_name(field.name())),
                        field,
                        len,
                    )
                };
                let own = fields.iter().map(of_field).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new_with_length(fields.clone(), own, None, len)?)
            }
            _ => as_field(kept.or(given), field, len)?,
        };
        columns.push((field.name().clone(), values));
    }
    let rows = batch(columns)?;
    let lines = input[LINE].as_primitive::<UInt64Type>();
    let errors = rows[ERROR].as_string::<i64>().iter().zip(lines);
    let errors =
        LargeStringArray::from_iter(errors.map(|(error, line)| Some(on_line(error?, line))));
    with_column(&rows, ERROR, Arc::new(errors))
}

/// `values` with the type of `field`, or `len` nulls if there are none.
pub(super) fn as_field(values: Option<&ArrayRef>, field: &Field, len: usize) -> Result<ArrayRef> {
    Ok(match values {
        Some(values) if values.data_type() == field.data_type() => Arc::clone(values),
        Some(values) => cast(values, field.data_type())?,
        None => new_null_array(field.data_type(), len),
    })
}
