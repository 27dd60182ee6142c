//! `set`: columns that are made of SQL. Each replaces any column of its name.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_not_null, is_null, nullif};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use pipeline_datasets::column::ERROR;
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::output::{Media, table};

use super::expression::Expression;
use super::outcome::fail_rows;
use super::syntax::{self, plain};
use super::view::{as_decoded, own_columns, position, put_text_first};
use crate::columns::{batch, named, set};
use crate::row_columns::OUTPUT_PREFIX;
use crate::shard::table::output_names;

/// Checks each name and its SQL, and returns the names that they read.
pub(super) fn check(columns: &[(String, String)]) -> Result<BTreeSet<String>> {
    if columns.is_empty() {
        return plan_err!("it sets no column");
    }
    let mut taken = Vec::from(table::NAMES);
    taken.extend(table::FRAME_COLUMNS);
    taken.extend(Media::ALL.map(Media::column));
    let mut seen = BTreeSet::new();
    let mut reads = BTreeSet::new();
    for (name, sql) in columns {
        if name.is_empty() {
            return plan_err!("a column needs a name");
        }
        if name != table::TEXT && taken.iter().any(|ours| ours.eq_ignore_ascii_case(name)) {
            return plan_err!("{name:?} is a column of the table's own, so choose another name");
        }
        if !seen.insert(name.to_lowercase()) {
            return plan_err!("it sets {name:?} twice");
        }
        reads.extend(syntax::check(sql).map_err(|error| in_column(name, &error))?);
    }
    Ok(reads)
}

fn in_column(name: &str, error: &DataFusionError) -> DataFusionError {
    plan_datafusion_err!("{name}: {}", plain(error))
}

pub(super) struct Assignments(Vec<Assignment>);

struct Assignment {
    name: String,
    expression: Expression,
    place: Place,
}

/// Where a column's values go.
enum Place {
    /// Among the outputs, in place of the one that has this name, if any has.
    Output(String),
    /// In place of the input's own column of this index.
    Own(usize),
}

impl Assignments {
    pub(super) fn plan(columns: &[(String, String)], no_rows: &RecordBatch) -> Result<Self> {
        let shown = as_decoded(no_rows)?;
        let plan = |name: &String, sql: &String| {
            let mut expression = Expression::of_sql(sql, &shown)?;
            expression.data_type = storable(&expression.data_type)?;
            if name == table::TEXT && expression.data_type != DataType::Utf8 {
                return plan_err!("it must be text, and this gives {}", expression.data_type);
            }
            Ok(Assignment { name: name.clone(), expression, place: place_of(name, no_rows)? })
        };
        let planned = columns
            .iter()
            .map(|(name, sql)| plan(name, sql).map_err(|error| in_column(name, &error)));
        planned.collect::<Result<_>>().map(Self)
    }

    /// Every expression sees the rows as they were before the step.
    pub(super) fn apply(&self, rows: &RecordBatch, label: &str) -> Result<RecordBatch> {
        let shown = as_decoded(rows)?;
        let mut rows = rows.clone();
        let mut made = Vec::new();
        for Assignment { name, expression, .. } in &self.0 {
            let (values, faults) =
                expression.evaluate(&shown, &is_null(&rows[ERROR])?, usize::MAX)?;
            rows = fail_rows(&rows, &format!("{label}: {name}"), &faults)?;
            made.push(values);
        }
        let has_failed = is_not_null(&rows[ERROR])?;
        let mut columns = named(&rows);
        let (fields, mut own, nulls) = rows[INPUT_COLUMNS].as_struct().clone().into_parts();
        let mut fields = fields.to_vec();
        for (Assignment { name, place, .. }, values) in self.0.iter().zip(made) {
            let mut values = nullif(&values, &has_failed)?;
            match place {
                Place::Output(replaced) => {
                    let replaced = format!("{OUTPUT_PREFIX}{replaced}");
                    let name = format!("{OUTPUT_PREFIX}{name}");
                    let earlier = columns.iter_mut().find(|(known, _)| *known == replaced);
                    earlier.into_iter().for_each(|(known, _)| known.clone_from(&name));
                    set(&mut columns, &name, values);
                }
                &Place::Own(index) => {
                    // A failed row keeps what its input said, where the column can still hold that.
                    let (_, earlier) = &own_columns(&rows)?[index];
                    if earlier.data_type() == values.data_type() {
                        values = zip(&has_failed, earlier, &values)?;
                    }
                    fields[index] = Arc::new(Field::new(name, values.data_type().clone(), true));
                    own[index] = values;
                }
            }
        }
        if self.0.iter().any(|assignment| assignment.name == table::TEXT) {
            put_text_first(&mut columns);
        }
        let own = StructArray::try_new_with_length(fields.into(), own, nulls, rows.num_rows())?;
        set(&mut columns, INPUT_COLUMNS, Arc::new(own) as ArrayRef);
        batch(columns)
    }
}

fn place_of(name: &str, rows: &RecordBatch) -> Result<Place> {
    let outputs = output_names(rows);
    if let Some(index) = position(&outputs, name) {
        return Ok(Place::Output(outputs[index].clone()));
    }
    let says_where_audio_is = PartColumns::NAMES.iter().any(|ours| ours.eq_ignore_ascii_case(name));
    if says_where_audio_is && rows.column_by_name(PartColumns::SOURCE_ID).is_some() {
        return plan_err!("where a step splits rows, this column is the part's own");
    }
    let own = Vec::from_iter(own_columns(rows)?.into_iter().map(|(name, _)| name));
    // What the input said of its audio is still what is decoded, so that stays, as `input_…`.
    Ok(match position(&own, name).filter(|_| !says_where_audio_is) {
        Some(index) => Place::Own(index),
        None => Place::Output(name.into()),
    })
}

/// The nearest type that reaches a job's table intact.
fn storable(kind: &DataType) -> Result<DataType> {
    let field = |field: &FieldRef| -> Result<FieldRef> {
        Ok(Arc::new(Field::new(field.name(), storable(field.data_type())?, true)))
    };
    Ok(match kind {
        DataType::Null | DataType::LargeUtf8 | DataType::Utf8View => DataType::Utf8,
        DataType::LargeBinary | DataType::BinaryView => DataType::Binary,
        DataType::Dictionary(_, values) => storable(values)?,
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item) => DataType::List(field(item)?),
        DataType::FixedSizeList(item, len) => DataType::FixedSizeList(field(item)?, *len),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(field).collect::<Result<_>>()?)
        }
        DataType::Interval(_) | DataType::Union(..) | DataType::RunEndEncoded(..) => {
            return plan_err!("it gives {kind}, which Parquet can't hold; cast it");
        }
        other => other.clone(),
    })
}
