//! Gives rows that go back to the client the columns that a job would write.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, StructArray};
use arrow::compute::{cast, filter_record_batch, is_null, nullif};
use arrow::datatypes::{DataType, Field, Int64Type, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::StreamExt;
use pipeline_datasets::column;
use pipeline_datasets::input::unique_name;
use pipeline_datasets::output::Media;
use pipeline_datasets::output::table::{ERROR, OUTPUT_FRAMES};
use serde::{Deserialize, Serialize};

use super::table::after_decoding;
use crate::columns::{BatchStream, Named, batch, named};
use crate::layout::{FEATURES, LENGTH};
use crate::row_columns::{DROPPED, OUTPUT_PREFIX, POSITION};
use crate::row_error::with_named_errors;
use crate::step::{Rows, Step, StepContext};
use crate::steps::infer::{FIRST_CHUNK_AT, GENERATED, MEDIA};

/// Its last column is each row's position, by which the client tells how far a piece has got.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Tabulate {
    /// The columns that a user sees.
    Table,
    /// Those that a later step or a sink would get, so that the flow can go on from them.
    Held,
}

impl Tabulate {
    fn apply(self, rows: &RecordBatch) -> Result<RecordBatch> {
        let rows = with_named_errors(&without_dropped(rows)?)?;
        let mut columns = match self {
            Self::Table => table_of(&rows)?,
            Self::Held => held(&rows),
        };
        columns.push((POSITION.into(), Arc::clone(&rows[POSITION])));
        batch(columns)
    }
}

impl Step for Tabulate {
    const NAME: &'static str = "TabulateExec";

    fn rows(&self) -> Rows {
        Rows::Fewer
    }

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(self.apply(&RecordBatch::new_empty(input))?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        _: StepContext,
    ) -> Result<BatchStream> {
        Ok(input.map(move |rows| self.apply(&rows?)).boxed())
    }
}

impl fmt::Display for Tabulate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "as={self:?}")
    }
}

fn without_dropped(rows: &RecordBatch) -> Result<RecordBatch> {
    let errors = rows[column::ERROR].as_string::<i64>();
    if errors.null_count() == errors.len() {
        return Ok(rows.clone());
    }
    let keeps = BooleanArray::from_iter(errors.iter().map(|error| Some(error != Some(DROPPED))));
    Ok(filter_record_batch(rows, &keeps)?)
}

/// What a model made is in the row, as `--embed-media` has it.
fn table_of(rows: &RecordBatch) -> Result<Named> {
    let mut columns = after_decoding(rows)?;
    let mut embed = |media: Media, files: &ArrayRef, extensions: Vec<&str>| -> Result<()> {
        let ours = media.column();
        let names = Vec::from_iter(columns.iter().map(|(name, _)| name.clone()));
        let taken = Vec::from_iter(names.iter().map(String::as_str));
        for (name, _) in columns.iter_mut().filter(|(name, _)| name.eq_ignore_ascii_case(ours)) {
            *name = unique_name(name, &taken, |name| format!("input_{name}"));
        }
        let place = names.iter().position(|name| name == ERROR).unwrap_or(names.len());
        columns.insert(place, (ours.into(), embedded(rows, media, files, &extensions)?));
        Ok(())
    };
    if let Some(files) = rows.column_by_name(GENERATED) {
        embed(Media::Audio, files, vec!["wav"; rows.num_rows()])?;
    }
    if let Some(files) = rows.column_by_name(MEDIA) {
        let frames = rows[&format!("{OUTPUT_PREFIX}{OUTPUT_FRAMES}")].as_primitive::<Int64Type>();
        let extension = |&count: &i64| pipeline_video::extension(count as usize);
        for media in [Media::Image, Media::Video] {
            embed(media, files, frames.values().iter().map(extension).collect())?;
        }
    }
    Ok(columns)
}

/// A struct of `bytes` and `path`. It is null in rows that failed, or whose file is another kind.
fn embedded(
    rows: &RecordBatch,
    media: Media,
    files: &ArrayRef,
    extensions: &[&str],
) -> Result<ArrayRef> {
    let ids = rows[column::ID].as_string::<i64>();
    let name = |(row, extension): (usize, &&str)| {
        let has_file = rows[column::ERROR].is_null(row) && Media::of(extension) == media;
        has_file.then(|| format!("{}.{extension}", ids.value(row)))
    };
    let names = StringArray::from_iter(extensions.iter().enumerate().map(name));
    let files = nullif(&cast(files, &DataType::Binary)?, &is_null(&names)?)?;
    let fields = [("bytes", DataType::Binary), ("path", DataType::Utf8)];
    let fields = fields.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect();
    let nulls = names.nulls().cloned();
    Ok(Arc::new(StructArray::try_new(fields, vec![files, Arc::new(names)], nulls)?))
}

/// What was decoded or numbered for one piece is left out.
fn held(rows: &RecordBatch) -> Named {
    let mut columns = named(rows);
    columns.retain(|(name, _)| ![FEATURES, LENGTH, FIRST_CHUNK_AT, POSITION].contains(&&**name));
    columns
}
