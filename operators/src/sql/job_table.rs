//! A finished job's table. Each shard is checked as it is read, so damage never becomes a result.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::plan_err;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use pipeline_datasets::Columns;
use pipeline_datasets::input::{JobRows, unique_name};
use pipeline_datasets::output::{FinishedJob, Folder, JobFile, Shard};
use pipeline_datasets::storage::{Storage, locate};

use super::clip::{self, AUDIO};
use crate::engine::Engine;
use crate::error::engine;
use crate::threads::map_on_threads;

/// Reading a shard's small columns is mostly waiting, in a bucket.
const SHARDS_AT_ONCE: usize = 8;
/// A table of pictures or documents has large columns too, so fewer of its shards are read together.
const BYTES_AT_ONCE: usize = 128 << 20;
const PAYLOAD_BATCH_BYTES: u64 = 8 << 20;

/// The job in the folder at `path`, if there is one.
pub(super) fn find_job(storage: &Storage, path: &str) -> Option<(Folder, JobFile)> {
    Folder::existing(storage, &locate(Path::new(path)).ok()?).ok()?
}

/// What a query does with a column named `audio`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AudioUse {
    None,
    /// It reads the column. A table that has none gets the job's latest audio as that.
    Named,
    /// It passes the column to an audio function. That must be the latest audio, so a column that
    /// the job's input named so becomes `input_audio`.
    Heard,
}

impl AudioUse {
    /// The argument of `read_manifest` that asks for it.
    pub(super) fn flag(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Named => Some("--with-audio=if-absent"),
            Self::Heard => Some("--with-audio"),
        }
    }

    pub(super) fn of_flag(flag: &str) -> Option<Self> {
        [Self::Named, Self::Heard].into_iter().find(|known| known.flag() == Some(flag))
    }
}

#[derive(Debug)]
pub(super) struct JobTable {
    engine: Engine,
    job: FinishedJob,
    schema: SchemaRef,
    /// The columns of its shards. Any further column of `schema` is the latest audio.
    stored: SchemaRef,
    /// The places of the features, or of embedded files.
    payload_columns: Vec<usize>,
}

impl JobTable {
    pub(super) fn open(
        runner: &Engine,
        folder: Folder,
        file: JobFile,
        audio_use: AudioUse,
    ) -> Result<Self> {
        let Some(job) = FinishedJob::open(folder.clone(), file).map_err(engine)? else {
            return plan_err!(
                "the job in {} has not finished; for what it has, read FROM '{}/*.parquet'",
                folder.root(),
                folder.tables()
            );
        };
        let first = job.shard(0).map_err(engine)?;
        let stored = Arc::new(Schema::new(first.schema().fields().clone()));
        let payload_columns: Vec<usize> =
            (0..stored.fields().len()).filter(|&column| first.is_payload(column)).collect();
        let gains_audio = match stored.index_of(AUDIO) {
            Ok(column) => audio_use == AudioUse::Heard && !payload_columns.contains(&column),
            Err(_) => audio_use != AudioUse::None,
        };
        let schema = if gains_audio { with_audio(&stored) } else { Arc::clone(&stored) };
        Ok(Self { engine: runner.clone(), job, schema, stored, payload_columns })
    }

    fn open_audio(&self) -> Result<Arc<JobRows>> {
        let mut columns = Columns::default();
        columns.needs.files = true;
        let storage = &self.engine.resources().storage;
        let reader = JobRows::open(storage, self.job.clone(), &columns).map_err(engine)?;
        reader.warnings().into_iter().for_each(&**self.engine.notices());
        Ok(Arc::new(reader))
    }

    fn has_payload(&self, projection: Option<&Vec<usize>>) -> bool {
        let is_read = |column| projection.is_none_or(|read| read.contains(column));
        self.payload_columns.iter().any(is_read)
    }
}

fn with_audio(stored: &Schema) -> SchemaRef {
    let names = Vec::from_iter(stored.fields().iter().map(|field| field.name().as_str()));
    let renamed = |field: &FieldRef| match field.name().as_str() {
        AUDIO => Field::clone(field)
            .with_name(unique_name(AUDIO, &names, |name| format!("input_{name}"))),
        _ => Field::clone(field),
    };
    let audio = Field::new_struct(AUDIO, clip::fields(), true);
    Arc::new(Schema::new(Vec::from_iter(stored.fields().iter().map(renamed).chain([audio]))))
}

/// Whether `plan` is a scan of a job's features or embedded files.
pub(super) fn reads_payload(plan: &LogicalPlan) -> bool {
    let LogicalPlan::TableScan(scan) = plan else { return false };
    let Ok(table) = source_as_provider(&scan.source) else { return false };
    table.downcast_ref::<JobTable>().is_some_and(|job| job.has_payload(scan.projection.as_ref()))
}

#[async_trait]
impl TableProvider for JobTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or((0..self.schema.fields().len()).collect());
        let schema = Arc::new(self.schema.project(&columns)?);
        let reads_audio = columns.contains(&self.stored.fields().len());
        let scan = Scan {
            job: self.job.clone(),
            schema: Arc::clone(&schema),
            stored: Arc::clone(&self.stored),
            columns,
            reads_payload: self.has_payload(projection),
            audio: reads_audio.then(|| self.open_audio()).transpose()?,
        };
        let partitions = vec![Arc::new(scan) as _];
        Ok(Arc::new(StreamingTableExec::try_new(schema, partitions, None, [], false, limit)?))
    }
}

#[derive(Debug, Clone)]
struct Scan {
    job: FinishedJob,
    schema: SchemaRef,
    stored: SchemaRef,
    columns: Vec<usize>,
    reads_payload: bool,
    /// Only if the latest audio is among the columns.
    audio: Option<Arc<JobRows>>,
}

impl Scan {
    /// Passes on every shard's rows, until `send` says that no more are wanted.
    fn read(&self, send: impl Fn(RecordBatch) -> bool) -> Result<()> {
        if self.reads_payload {
            return self.read_with_payloads(send);
        }
        let read = |&index: &u64| -> Result<_> {
            let shard = self.job.shard(index).map_err(engine)?;
            let table = shard.rows().map_err(engine)?;
            Ok((table.get_array_memory_size(), self.chosen_columns(&table, self.clips(&shard)?)?))
        };
        let mut indices = 0..self.job.totals.shards;
        let mut at_once = 1;
        while !indices.is_empty() {
            let some = Vec::from_iter(indices.by_ref().take(at_once));
            let tables = map_on_threads(&some, at_once, read)?;
            let largest = tables.iter().map(|(bytes, _)| *bytes).fold(1, usize::max);
            at_once = (BYTES_AT_ONCE / largest).clamp(1, SHARDS_AT_ONCE);
            if !tables.into_iter().all(|(_, rows)| send(rows)) {
                break;
            }
        }
        Ok(())
    }

    fn read_with_payloads(&self, send: impl Fn(RecordBatch) -> bool) -> Result<()> {
        let mut stored_columns = self.columns.clone();
        stored_columns.retain(|&column| column < self.stored.fields().len());
        for index in 0..self.job.totals.shards {
            let shard = self.job.shard(index).map_err(engine)?;
            let payloads = &shard.inventory().unwrap_or_default().payloads;
            let largest = payloads.iter().flatten().map(|payload| payload.bytes).max();
            let row_bytes = largest.unwrap_or(shard.size() / shard.receipt.tally.rows.max(1));
            let batch_rows = (PAYLOAD_BATCH_BYTES / row_bytes.max(1)).clamp(1, 8192);
            let batches = shard.checked_batches(&stored_columns, batch_rows as usize);
            let clips = self.clips(&shard)?;
            let mut first_row = 0;
            for rows in batches.map_err(engine)? {
                let rows = rows?;
                let clips = clips.as_ref().map(|clips| clips.slice(first_row, rows.num_rows()));
                first_row += rows.num_rows();
                if !send(self.chosen_columns(&rows, clips)?) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn clips(&self, shard: &Shard) -> Result<Option<ArrayRef>> {
        let Some(audio) = &self.audio else { return Ok(None) };
        let rows = clip::with_explicit_offsets(&audio.of_shard(shard).map_err(engine)?)?;
        Ok(Some(clip::of_manifest(&rows)))
    }

    fn chosen_columns(&self, rows: &RecordBatch, clips: Option<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = Vec::new();
        for &column in &self.columns {
            columns.extend(match self.stored.fields().get(column) {
                Some(field) => Some(Arc::clone(rows.column(rows.schema().index_of(field.name())?))),
                None => clips.clone(),
            });
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)?)
    }
}

impl PartitionStream for Scan {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut builder = RecordBatchReceiverStreamBuilder::new(Arc::clone(&self.schema), 1);
        let batches = builder.tx();
        let scan = self.clone();
        builder.spawn_blocking(move || scan.read(|rows| batches.blocking_send(Ok(rows)).is_ok()));
        builder.build()
    }
}
