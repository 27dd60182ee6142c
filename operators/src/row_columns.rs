//! The columns that steps add to a row, and what a later step sees of it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::PartColumns;
use pipeline_datasets::input::column::{INPUT_COLUMNS, TYPED_ID};
use pipeline_datasets::output::table::SAMPLE_RATE;

use crate::columns::{Named, batch, named, set, with_column};

/// Comes before the name of each output of a model or a named step.
pub const OUTPUT_PREFIX: &str = "output.";

/// A job's rows have their place in their piece of the input (`UInt32`). Parts share their parent's.
pub(crate) const POSITION: &str = "position";

/// The `error` of a job's row for which a step gave nothing. Later steps pass such a row by, as they
/// do a failed one. The writer counts it and notes the version of its file, and does not write it.
pub(crate) const DROPPED: &str = "a step dropped the row";

/// Numbers a piece's rows.
pub(crate) fn with_positions(rows: &RecordBatch) -> Result<RecordBatch> {
    with_column(rows, POSITION, Arc::new(UInt32Array::from_iter_values(0..rows.num_rows() as u32)))
}

/// Audio that a model made, as a WAV file of floats. Later steps read it in place of the row's own.
pub(crate) const GENERATED: &str = "generated";

/// The outputs of every step so far, under their own names.
pub(crate) fn outputs_of(rows: &RecordBatch) -> Named {
    let output =
        |(name, array): (String, _)| Some((name.strip_prefix(OUTPUT_PREFIX)?.into(), array));
    named(rows).into_iter().filter_map(output).collect()
}

/// The rows' ids in their input's own type, if that is not text. A part's id is always text.
pub(crate) fn typed_ids(rows: &RecordBatch) -> Option<&ArrayRef> {
    rows.column_by_name(TYPED_ID).filter(|_| rows.column_by_name(PartColumns::SOURCE_ID).is_none())
}

/// The input's own columns, `id`, `text`, and earlier steps' outputs. The later of two names wins.
pub(crate) fn visible(rows: &RecordBatch) -> Result<RecordBatch> {
    let own = rows.column_by_name(INPUT_COLUMNS).map(|own| RecordBatch::from(own.as_struct()));
    let mut columns = own.as_ref().map(named).unwrap_or_default();
    set(&mut columns, column::ID, Arc::clone(typed_ids(rows).unwrap_or(&rows[column::ID])));
    set(&mut columns, column::TEXT, Arc::clone(&rows[column::TEXT]));
    for (name, array) in outputs_of(rows) {
        set(&mut columns, &name, array);
    }
    batch(columns)
}

/// The first step that reads the rows names each in its error, and every such step leaves this column.
pub(crate) fn errors_are_named(rows: &RecordBatch) -> bool {
    rows.column_by_name(SAMPLE_RATE).is_some()
}
