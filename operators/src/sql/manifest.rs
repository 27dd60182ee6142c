//! `read_manifest(input [, audio_column [, text_column [, id_column]]])`, a table read as it is used.
//! The input's other flags may follow, as in `'--segment=30'`.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float64Type, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::PartitionStream;
use pipeline_datasets::input::Input;
use pipeline_datasets::input::column::{INPUT_COLUMNS, WARNING};
use pipeline_datasets::output::Folder;
use pipeline_datasets::storage::{Storage, locate};
use pipeline_datasets::{Columns, column};

use super::clip::{self, HAS_SPANS};
use super::job_table::JobTable;
use crate::columns::{batch, named, set};
use crate::error::engine;
use crate::shard::table::own_columns;
use pipeline_runtime::Notices;

const AUDIO: &str = "audio";
const RESERVED: [&str; 6] = [column::ID, column::PATH, column::TEXT, AUDIO, column::ERROR, WARNING];
const PIECE_ROWS: usize = 8192;

#[derive(Clone)]
pub(super) struct ReadManifest {
    pub(super) storage: Storage,
    pub(super) notices: Notices,
    pub(super) are_prompts: bool,
}

impl fmt::Debug for ReadManifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("read_manifest")
    }
}

impl TableFunctionImpl for ReadManifest {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let text = |argument: &Expr| match argument.as_literal()? {
            null if null.is_null() => Some(None),
            value => Some(value.try_as_str()?.map(String::from)),
        };
        let mut arguments: Option<Vec<_>> = call.exprs().iter().map(text).collect();
        let mut columns = Columns::default();
        let is_flag = |it: &mut Option<String>| it.as_ref().is_some_and(|it| it.starts_with("--"));
        while let Some(Some(flag)) = arguments.as_mut().and_then(|all| all.pop_if(is_flag)) {
            let (flag, value) = flag.split_once(['=', ' ']).unwrap_or((&flag, ""));
            columns.options.set(flag, value).map_err(|cause| plan_datafusion_err!("{cause}"))?;
        }
        let Some([Some(path), names @ ..]) = arguments.as_deref().filter(|all| all.len() <= 4)
        else {
            return plan_err!(
                "write it as read_manifest('input' [, 'audio column' [, 'text column' [, 'id column']]]), or read_prompts with no audio column"
            );
        };
        let name = |index: usize| names.get(index).cloned().flatten();
        columns.are_prompts = self.are_prompts;
        (columns.audio, columns.text, columns.id) = match self.are_prompts {
            true => (None, name(0), name(1)),
            false => (name(0), name(1), name(2)),
        };
        let job = locate(Path::new(path))
            .ok()
            .and_then(|root| Folder::existing(&self.storage, &root).ok()?);
        if let Some((folder, file)) = job.filter(|_| columns.options.is_default()) {
            return Ok(Arc::new(JobTable::open(folder, file)?));
        }
        let input = Input::open(&self.storage, Path::new(path), &columns).map_err(engine)?;
        let schema = shown(&input, &RecordBatch::new_empty(input.schema()))?.schema();
        Ok(Arc::new(StreamingTable::try_new(
            Arc::clone(&schema),
            vec![Arc::new(Rows { input, schema, reader: self.clone() })],
        )?))
    }
}

/// The table's columns. Paths are made whole, so that functions can open them.
fn shown(input: &Input, rows: &RecordBatch) -> Result<RecordBatch> {
    let rows = &with_explicit_offsets(rows)?;
    let text = |name: &str| {
        Ok::<_, arrow::error::ArrowError>((name.to_string(), cast(&rows[name], &DataType::Utf8)?))
    };
    let mut columns: Vec<(String, ArrayRef)> =
        vec![text(column::ID)?, text(column::PATH)?, text(column::TEXT)?];
    let (paths, DataType::Struct(written)) =
        (Arc::clone(&columns[1].1), rows[INPUT_COLUMNS].data_type())
    else {
        return plan_err!("the input has no columns");
    };
    let offset_column = input.description().columns.offset.as_ref();
    let offset_column = offset_column.filter(|_| input.description().segment.is_none());
    for (field, (name, array)) in written.iter().zip(own_columns(rows, &RESERVED)?) {
        match input.audio_column().filter(|audio| audio == field.name()) {
            Some(audio) if audio != name => {}
            Some(_) => columns.push((name, Arc::clone(&paths))),
            None if Some(field.name()) == offset_column && array.data_type().is_floating() => {
                columns.push((name, Arc::clone(&rows[column::OFFSET])));
            }
            None => columns.push((name, array)),
        }
    }
    columns.extend([(AUDIO.into(), clip::of_manifest(rows)), text(column::ERROR)?, text(WARNING)?]);
    let field = |(name, array): &(String, ArrayRef)| {
        let is_path =
            name == column::PATH || Some(name.as_str()) == input.audio_column() && name != AUDIO;
        let marks = (is_path && input.has_spans()).then(|| (HAS_SPANS.into(), "true".into()));
        Field::new(name, array.data_type().clone(), true).with_metadata(HashMap::from_iter(marks))
    };
    let schema = Schema::new(columns.iter().map(field).collect::<Vec<_>>());
    Ok(RecordBatch::try_new(
        Arc::new(schema),
        columns.into_iter().map(|(_, array)| array).collect(),
    )?)
}

/// Gives an offset of 0 to each span that has only a duration. JSON leaves nulls out, and a
/// `duration` with no `offset` would be read back as no span.
fn with_explicit_offsets(rows: &RecordBatch) -> Result<RecordBatch> {
    let seconds = |name: &str| rows[name].as_primitive::<Float64Type>().iter();
    let spans = seconds(column::OFFSET).zip(seconds(column::DURATION));
    let offsets = spans.map(|(offset, duration)| offset.or(duration.map(|_| 0.0)));
    let mut columns = named(rows);
    set(&mut columns, column::OFFSET, Arc::new(Float64Array::from_iter(offsets)));
    batch(columns)
}

#[derive(Debug)]
struct Rows {
    input: Input,
    schema: SchemaRef,
    reader: ReadManifest,
}

impl PartitionStream for Rows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut builder = RecordBatchReceiverStreamBuilder::new(Arc::clone(&self.schema), 1);
        let (input, batches) = (self.input.clone(), builder.tx());
        let mut notices = Some(Arc::clone(&self.reader.notices));
        builder.spawn_blocking(move || {
            for piece in input.pieces(PIECE_ROWS) {
                let rows = piece.map_err(engine)?.rows();
                let warnings = rows[WARNING].as_string::<i64>();
                if let Some(row) = (0..rows.num_rows()).find(|&row| warnings.is_valid(row))
                    && let Some(notify) = notices.take()
                {
                    let (id, warning) =
                        (rows[column::ID].as_string::<i64>().value(row), warnings.value(row));
                    notify(format!(
                        "{}: row {id:.100}: {warning:.300}; the `warning` column has any others",
                        input.location()
                    ));
                }
                if batches.blocking_send(shown(&input, &rows)).is_err() {
                    break;
                }
            }
            Ok(())
        });
        builder.build()
    }
}
