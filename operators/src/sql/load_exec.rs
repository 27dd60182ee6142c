//! Runs a SQL call with the same operators as every other plan.
//!
//! On a cluster it sends them only the rows' paths, a batch at a time, so workers never see SQL.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::compute::{cast, is_null};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{exec_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pipeline_datasets::column;

use super::call::Work;
use super::load::LoadPlanner;
use super::{clip, models};
use crate::columns::{BatchStream, slices};
use crate::engine::{Assignment, Ending, Piece};
use crate::error::Error;
use crate::layout::Destination;
use crate::layout::FEATURES;
use crate::step::{Step, StepContext};
use crate::steps::decode::Decode;
use crate::steps::info::AudioInfo;
use datafusion::execution::SendableRecordBatchStream;
use pipeline_flow::StepSpec;
use pipeline_runtime::scheduler::Demand;

pub(super) const BATCH_ROWS: usize = 32;
const QUOTED_FAILURES: usize = 10;

#[derive(Debug, serde::Serialize)]
pub(super) struct LoadColumns {
    #[serde(skip)]
    pub(super) work: Work,
    #[serde(skip)]
    pub(super) source: Arc<dyn PhysicalExpr>,
    #[serde(skip)]
    pub(super) added: [Field; 2],
    #[serde(skip)]
    pub(super) place: LoadPlanner,
}

impl Step for LoadColumns {
    const NAME: &'static str = "LoadExec";
    const APPENDS_COLUMNS: bool = true;

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let fields = input.fields().iter().cloned().chain(self.added.clone().map(Arc::new));
        Ok(Arc::new(Schema::new_with_metadata(
            fields.collect::<Vec<_>>(),
            input.metadata().clone(),
        )))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        run: StepContext,
    ) -> Result<BatchStream> {
        // The input's batches wait here for their results, which may come in parts.
        let waiting = Arc::new(Mutex::new(VecDeque::new()));
        let (schema, sent, node) =
            (Arc::clone(&run.schema), Arc::clone(&waiting), Arc::clone(&self));
        let batches =
            input.map_ok(|rows| stream::iter(slices(rows, BATCH_ROWS).map(Ok))).try_flatten();
        let clips = batches.map(move |rows: Result<RecordBatch>| {
            let rows = rows?;
            let source = node.source.evaluate(&rows)?.into_array(rows.num_rows())?;
            let clips = match &node.work {
                Work::Infer(chain) => models::rows(chain, &source),
                _ => clip::rows(&source),
            };
            sent.lock().push_back(rows);
            clips
        });
        let clips = Box::pin(RecordBatchStreamAdapter::new(clip::schema(), clips));
        let results = match (self.place.engine.has_workers(), &self.work) {
            (false, Work::Info) => run.nest(AudioInfo, clips)?,
            (false, Work::Decode(features)) => {
                run.nest(Decode::for_table(features, None), clips)?
            }
            _ => {
                stream::once(Arc::clone(&self).on_workers(clips.boxed(), run)).try_flatten().boxed()
            }
        };
        let join = move |results: Result<RecordBatch>| {
            let (results, mut waiting) = (results?, waiting.lock());
            let len = results.num_rows();
            let Some(rows) = waiting.pop_front().filter(|rows| rows.num_rows() >= len) else {
                return internal_err!("there are more results than rows");
            };
            if rows.num_rows() > len {
                waiting.push_front(rows.slice(len, rows.num_rows() - len));
            }
            let columns = [rows.slice(0, len).columns(), &self.columns(&results)?].concat();
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
        };
        Ok(results.map(join).boxed())
    }
}

impl LoadColumns {
    async fn on_workers(
        self: Arc<Self>,
        clips: BatchStream,
        run: StepContext,
    ) -> Result<BatchStream> {
        let engine = self.place.engine.clone();
        let load = async |step| {
            engine.load_chain(&[step], 0, pipeline_audio::Channel::Mean, None).await.map(Arc::new)
        };
        let chain = match &self.work {
            Work::Infer(chain) => Ok(Arc::clone(chain)),
            Work::Info => {
                load(StepSpec::Use { name: AudioInfo::NAME.into(), settings: ().into() }).await
            }
            Work::Decode(features) => load(StepSpec::Decode(features.clone())).await,
        };
        let chain = chain.map_err(Error::through_plan)?;
        let demand = Demand { rows: BATCH_ROWS, writes_to_bucket: false };
        // Twice over, so that workers go on while the next batch in order is awaited.
        let ahead = 2 * engine.capacity(&chain, demand).await.map_err(Error::through_plan)?;
        let run = Arc::new(run);
        let send = move |clips: RecordBatch| {
            let engine = engine.clone();
            let run = Arc::clone(&run);
            let piece = Piece::new(&chain, clips, BATCH_ROWS, Ending::Rows(Destination::Table));
            async move {
                let piece = &piece;
                let rows = piece.rows.num_rows();
                let attempt = |assignment: Assignment| async move {
                    let results: Vec<RecordBatch> =
                        assignment.start(piece)?.stream.try_collect().await?;
                    if results.iter().map(RecordBatch::num_rows).sum::<usize>() != rows {
                        return Err(exec_datafusion_err!("it sent the wrong number of rows"));
                    }
                    Ok((assignment.worker(), results))
                };
                let result =
                    engine.schedule(engine.task(&piece.chain, rows, demand), attempt).await;
                let (worker, results) = result.map_err(Error::through_plan)?;
                run.metric()
                    .counter(format!("rows_on_{}", worker.as_deref().unwrap_or("client")), 0)
                    .add(rows);
                Ok::<_, datafusion::error::DataFusionError>(stream::iter(results).map(Ok))
            }
        };
        Ok(clips.map_ok(send).try_buffered(ahead).try_flatten().boxed())
    }

    /// The results, null where they failed, and the errors.
    fn columns(&self, results: &RecordBatch) -> Result<[ArrayRef; 2]> {
        let (values, errors): (ArrayRef, ArrayRef) = match (&self.work, self.added[0].data_type()) {
            (Work::Infer(chain), _) => {
                (models::results(chain, results)?, cast(&results[column::ERROR], &DataType::Utf8)?)
            }
            (_, DataType::List(item)) => {
                let errors = cast(&results[column::ERROR], &DataType::Utf8)?;
                let (_, offsets, mut items, _) =
                    results[FEATURES].as_list::<i32>().clone().into_parts();
                if item.data_type() == &DataType::Float32 {
                    items = Arc::clone(items.as_fixed_size_list().values());
                }
                let valid = Some(is_null(&errors)?.values().clone().into());
                (Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, valid)?), errors)
            }
            _ => {
                let info = RecordBatch::from(results.column(0).as_struct());
                (Arc::clone(results.column(0)), Arc::clone(&info[column::ERROR]))
            }
        };
        let mut failures = self.place.failures.lock();
        for error in errors.as_string::<i32>().iter().flatten() {
            failures.count += 1;
            if failures.first.len() < QUOTED_FAILURES {
                failures.first.push(error.into());
            }
        }
        Ok([values, errors])
    }
}

impl fmt::Display for LoadColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] of {}", self.work, self.source)?;
        if self.place.engine.has_workers() { f.write_str(", on workers") } else { Ok(()) }
    }
}
