//! Keeps text from becoming a formula when a spreadsheet opens a CSV file that a query wrote.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::{ArrayRef, AsArray, LargeStringArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::file_format::csv::CsvSink;
use datafusion::datasource::physical_plan::FileSink;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::StreamExt;

use crate::engine::Engine;
use crate::step::node::Plan;

/// Puts a `'` before each cell that a spreadsheet would run, and counts those cells.
#[derive(Default)]
pub struct Guard {
    guarded_cells: AtomicU64,
}

impl Guard {
    /// The cell as it is to be written.
    pub fn cell(&self, cell: &str) -> String {
        if !is_formula(cell) {
            return cell.into();
        }
        self.guarded_cells.fetch_add(1, Relaxed);
        format!("'{cell}")
    }

    /// What the user must be told, if any cell was changed.
    pub fn warning(&self) -> Option<String> {
        let cells = match self.guarded_cells.load(Relaxed) {
            0 => return None,
            1 => "1 cell".into(),
            count => format!("{count} cells"),
        };
        Some(format!(
            "{cells} that a spreadsheet would run as a formula got a ' in front; JSONL and Parquet keep text exactly"
        ))
    }

    fn column(&self, column: &ArrayRef) -> Result<ArrayRef> {
        if !is_text(column.data_type()) {
            return Ok(Arc::clone(column));
        }
        let texts = cast(column, &DataType::LargeUtf8)?;
        let texts = texts.as_string::<i64>();
        if !texts.iter().flatten().any(is_formula) {
            return Ok(Arc::clone(column));
        }
        let guarded: LargeStringArray = texts.iter().map(|text| Some(self.cell(text?))).collect();
        Ok(cast(&guarded, column.data_type())?)
    }
}

/// A dash that opens a line of dialogue, or a negative number, is left alone.
fn is_formula(cell: &str) -> bool {
    let cell = cell.trim_start();
    cell.starts_with('=') || cell.starts_with(['+', '-', '@']) && cell.contains(['(', '|'])
}

fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        DataType::RunEndEncoded(_, values) => is_text(values.data_type()),
        other => other.is_string(),
    }
}

/// Guards the CSV files that `COPY` and `INSERT INTO` write, and warns in the engine's notices.
#[derive(Debug)]
pub(super) struct GuardCsv(pub(super) Engine);

impl GuardCsv {
    fn guarded(&self, plan: &Plan) -> Option<Plan> {
        let writer = plan.downcast_ref::<DataSinkExec>()?;
        let csv = writer.sink().downcast_ref::<CsvSink>()?;
        let csv = CsvSink::new(csv.config().clone(), csv.writer_options().clone());
        let sink = Arc::new(GuardedSink { csv, engine: self.0.clone() });
        let input = Arc::clone(writer.input());
        Some(Arc::new(DataSinkExec::new(input, sink, writer.sort_order().clone())))
    }
}

impl PhysicalOptimizerRule for GuardCsv {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let guard = |plan| Ok(self.guarded(&plan).map_or(Transformed::no(plan), Transformed::yes));
        Ok(plan.transform_up(guard)?.data)
    }

    fn name(&self) -> &str {
        "guard_csv"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct GuardedSink {
    csv: CsvSink,
    engine: Engine,
}

impl GuardedSink {
    /// The schema, with the names that the header is to have.
    fn header(&self, guard: &Guard) -> SchemaRef {
        let has_header = self.csv.writer_options().writer_options.header();
        let partitions = &self.csv.config().table_partition_cols;
        let guard_name = |field: &FieldRef| {
            // The writer finds the columns that name its folders by their names.
            let is_partition = partitions.iter().any(|(name, _)| name == field.name());
            let name = field.name();
            let name = if has_header && !is_partition { guard.cell(name) } else { name.clone() };
            field.as_ref().clone().with_name(name)
        };
        Arc::new(Schema::new(self.schema().fields().iter().map(guard_name).collect::<Vec<_>>()))
    }
}

#[async_trait]
impl DataSink for GuardedSink {
    fn schema(&self) -> &SchemaRef {
        self.csv.schema()
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let guard = Arc::new(Guard::default());
        let header = self.header(&guard);
        let mut config = self.csv.config().clone();
        config.output_schema = Arc::clone(&header);
        let csv = CsvSink::new(config, self.csv.writer_options().clone());
        let shared = Arc::clone(&guard);
        let schema = Arc::clone(&header);
        let guard_batch = move |batch: Result<RecordBatch>| {
            let columns =
                Result::from_iter(batch?.columns().iter().map(|cells| shared.column(cells)));
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns?)?)
        };
        let rows = Box::pin(RecordBatchStreamAdapter::new(header, rows.map(guard_batch)));
        let written = DataSink::write_all(&csv, rows, context).await?;
        if let Some(warning) = guard.warning() {
            self.engine.notices()(warning);
        }
        Ok(written)
    }
}

impl DisplayAs for GuardedSink {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.csv.fmt_as(format, f)
    }
}
