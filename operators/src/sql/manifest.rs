//! `read_manifest(input [, audio_column [, text_column [, id_column]]])`, a table read as it is used.
//! The input's other flags may follow, as in `'--segment=30'`.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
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
use pipeline_datasets::{Columns, column};

use super::clip::{self, AUDIO, HAS_SPANS};
use super::job_table::{AudioUse, JobTable, find_job};
use crate::engine::Engine;
use crate::error::engine;
use crate::row_columns::typed_ids;
use crate::shard::table::own_columns;

pub(super) const READ_MANIFEST: &str = "read_manifest";
pub(super) const READ_PROMPTS: &str = "read_prompts";
const RESERVED: [&str; 6] = [column::ID, column::PATH, column::TEXT, AUDIO, column::ERROR, WARNING];
const PIECE_ROWS: usize = 8192;

#[derive(Debug)]
pub(super) struct ReadManifest {
    pub(super) engine: Engine,
    pub(super) are_prompts: bool,
}

impl TableFunctionImpl for ReadManifest {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let text = |argument: &Expr| match argument.as_literal()? {
            null if null.is_null() => Some(None),
            value => Some(value.try_as_str()?.map(String::from)),
        };
        let mut arguments: Option<Vec<_>> = call.exprs().iter().map(text).collect();
        let mut columns = Columns::default();
        let mut audio_use = AudioUse::None;
        let is_flag = |word: &mut Option<String>| word.iter().any(|word| word.starts_with("--"));
        while let Some(Some(flag)) = arguments.as_mut().and_then(|all| all.pop_if(is_flag)) {
            if let Some(asked) = AudioUse::of_flag(&flag) {
                audio_use = audio_use.max(asked);
                continue;
            }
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
        let storage = &self.engine.resources().storage;
        let job = find_job(storage, path);
        let is_as_written = columns.options.is_default() && names.iter().all(Option::is_none);
        if let Some((folder, file)) = job.filter(|_| is_as_written) {
            return Ok(Arc::new(JobTable::open(&self.engine, folder, file, audio_use)?));
        }
        // A clip can't name stored features.
        columns.needs.files = true;
        let input = Input::open_or_as_table(storage, Path::new(path), &columns).map_err(engine)?;
        let schema = shown(&input, &RecordBatch::new_empty(input.schema()))?.schema();
        let rows = Rows { input, schema: Arc::clone(&schema), engine: self.engine.clone() };
        Ok(Arc::new(StreamingTable::try_new(schema, vec![Arc::new(rows)])?))
    }
}

/// The table's columns. Paths are made whole, so that functions can open them.
fn shown(input: &Input, rows: &RecordBatch) -> Result<RecordBatch> {
    let rows = &clip::with_explicit_offsets(rows)?;
    let text = |name: &str| cast(&rows[name], &DataType::Utf8).map(|text| (name.to_string(), text));
    let mut columns: Vec<(String, ArrayRef)> =
        vec![text(column::ID)?, text(column::PATH)?, text(column::TEXT)?];
    if let Some(ids) = typed_ids(rows) {
        columns[0].1 = Arc::clone(ids);
    }
    let paths = Arc::clone(&columns[1].1);
    let written = rows[INPUT_COLUMNS].as_struct().fields();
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
    let schema = Arc::new(Schema::new(Vec::from_iter(columns.iter().map(field))));
    Ok(RecordBatch::try_new(schema, columns.into_iter().map(|(_, array)| array).collect())?)
}

#[derive(Debug)]
struct Rows {
    input: Input,
    schema: SchemaRef,
    engine: Engine,
}

impl PartitionStream for Rows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut builder = RecordBatchReceiverStreamBuilder::new(Arc::clone(&self.schema), 1);
        let input = self.input.clone();
        let batches = builder.tx();
        let mut notices = Some(Arc::clone(self.engine.notices()));
        builder.spawn_blocking(move || {
            for piece in input.pieces(PIECE_ROWS) {
                let rows = piece.map_err(engine)?.rows();
                let warnings = rows[WARNING].as_string::<i64>();
                if let Some(row) = (0..rows.num_rows()).find(|&row| warnings.is_valid(row))
                    && let Some(notify) = notices.take()
                {
                    let id = rows[column::ID].as_string::<i64>().value(row);
                    let warning = warnings.value(row);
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
