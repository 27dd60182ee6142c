//! A finished job's table. Each shard is checked as it is read, so damage never becomes a result.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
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
use pipeline_datasets::output::{FinishedJob, Folder, JobFile};
use pipeline_datasets::storage::{Storage, locate};

use crate::error::engine;
use crate::threads::map_on_threads;

/// Reading a shard's small columns is mostly waiting, in a bucket.
const SHARDS_AT_ONCE: usize = 8;
const PAYLOAD_BATCH_BYTES: u64 = 8 << 20;

/// The job in the folder at `path`, if there is one.
pub(super) fn find_job(storage: &Storage, path: &str) -> Option<(Folder, JobFile)> {
    Folder::existing(storage, &locate(Path::new(path)).ok()?).ok()?
}

#[derive(Debug)]
pub(super) struct JobTable {
    job: FinishedJob,
    schema: SchemaRef,
    /// The places of the features, or of embedded files.
    payload_columns: Vec<usize>,
}

impl JobTable {
    pub(super) fn open(folder: Folder, file: JobFile) -> Result<Self> {
        let Some(job) = FinishedJob::open(folder.clone(), file).map_err(engine)? else {
            return plan_err!(
                "the job in {} has not finished; for what it has, read FROM '{}/*.parquet'",
                folder.root(),
                folder.tables()
            );
        };
        let first = job.shard(0).map_err(engine)?;
        let schema = Arc::new(Schema::new(first.schema().fields().clone()));
        let payload_columns =
            (0..schema.fields().len()).filter(|&column| first.is_payload(column)).collect();
        Ok(Self { job, schema, payload_columns })
    }

    fn has_payload(&self, projection: Option<&Vec<usize>>) -> bool {
        let is_read = |column| projection.is_none_or(|read| read.contains(column));
        self.payload_columns.iter().any(is_read)
    }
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
        let reads_payload = self.has_payload(projection);
        let scan =
            Scan { job: self.job.clone(), schema: Arc::clone(&schema), columns, reads_payload };
        let partitions = vec![Arc::new(scan) as _];
        Ok(Arc::new(StreamingTableExec::try_new(schema, partitions, None, [], false, limit)?))
    }
}

#[derive(Debug, Clone)]
struct Scan {
    job: FinishedJob,
    schema: SchemaRef,
    columns: Vec<usize>,
    reads_payload: bool,
}

impl Scan {
    /// Passes on every shard's rows, until `send` says that no more are wanted.
    fn read(&self, send: impl Fn(RecordBatch) -> bool) -> Result<()> {
        let indices = Vec::from_iter(0..self.job.totals.shards);
        if self.reads_payload {
            for index in indices {
                let shard = self.job.shard(index).map_err(engine)?;
                let payloads = &shard.inventory().unwrap_or_default().payloads;
                let largest = payloads.iter().flatten().map(|payload| payload.bytes).max();
                let row_bytes = largest.unwrap_or(shard.size() / shard.receipt.tally.rows.max(1));
                let batch_rows = (PAYLOAD_BATCH_BYTES / row_bytes.max(1)).clamp(1, 8192);
                let batches = shard.checked_batches(&self.columns, batch_rows as usize);
                for rows in batches.map_err(engine)? {
                    if !send(self.chosen_columns(&rows?)?) {
                        return Ok(());
                    }
                }
            }
            return Ok(());
        }
        for some in indices.chunks(SHARDS_AT_ONCE) {
            let read = |&index: &u64| self.job.shard(index)?.rows();
            for rows in map_on_threads(some, SHARDS_AT_ONCE, read).map_err(engine)? {
                if !send(self.chosen_columns(&rows)?) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn chosen_columns(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let places = self.schema.fields().iter().map(|field| rows.schema().index_of(field.name()));
        let chosen = rows.project(&places.collect::<Result<Vec<_>, _>>()?)?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        let columns = chosen.columns().to_vec();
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
