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
use crate::fleet::{Fleet, Lane};
use crate::layout::FEATURES;
use crate::nodes::decode::Decode;
use crate::nodes::infer::Infer;
use crate::nodes::info::AudioInfo;
use crate::nodes::piece::slices;
use crate::nodes::{BatchStream, Node, Operator, Run, required_input};

pub(super) const BATCH_ROWS: usize = 32;
const QUOTED_FAILURES: usize = 10;

#[derive(Debug)]
pub(super) struct LoadColumns {
    pub(super) work: Work,
    pub(super) source: Arc<dyn PhysicalExpr>,
    pub(super) added: [Field; 2],
    pub(super) place: LoadPlanner,
}

impl Operator for LoadColumns {
    const NAME: &'static str = "LoadExec";
    const ADDS_COLUMNS: bool = true;

    fn name(&self) -> &'static str {
        match self.work {
            Work::Info => AudioInfo::NAME,
            Work::Decode(_) => Decode::NAME,
            Work::Infer(_) => Infer::NAME,
        }
    }

    fn schema(&self, input: Option<SchemaRef>) -> Result<SchemaRef> {
        let input = required_input(input)?;
        let fields = input.fields().iter().cloned().chain(self.added.clone().map(Arc::new));
        Ok(Arc::new(Schema::new_with_metadata(
            fields.collect::<Vec<_>>(),
            input.metadata().clone(),
        )))
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        // The input's batches wait here for their results, which may come in parts.
        let waiting = Arc::new(Mutex::new(VecDeque::new()));
        let (schema, sent, node) =
            (Arc::clone(&run.schema), Arc::clone(&waiting), Arc::clone(&self));
        let batches = run
            .only_input()?
            .map_ok(|rows| stream::iter(slices(rows, BATCH_ROWS).map(Ok)))
            .try_flatten();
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
        let results = match (&self.place.fleet, &self.work) {
            (Some(fleet), _) => Arc::clone(&self).on_workers(fleet.clone(), clips.boxed(), run),
            (None, Work::Infer(_)) => return internal_err!("models run only on a fleet"),
            (None, Work::Info) => run.nest(AudioInfo, clips)?,
            (None, Work::Decode(features)) => run.nest(Decode::for_table(features, None), clips)?,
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
    fn on_workers(self: Arc<Self>, fleet: Fleet, clips: BatchStream, run: Run) -> BatchStream {
        // Twice over, so that workers go on while the next batch in order is awaited.
        let (ahead, run) = (2 * fleet.capacity(), Arc::new(Mutex::new(run)));
        let send = move |clips: RecordBatch| {
            let (node, fleet, run) = (Arc::clone(&self), fleet.clone(), Arc::clone(&run));
            async move {
                let attempt = |lane, _| node.attempt(&clips, lane);
                let result = fleet.run(clips.num_rows(), attempt).await;
                let (worker, results) = result.map_err(|error| exec_datafusion_err!("{error}"))?;
                let name =
                    format!("rows_on_{}", if worker.is_empty() { "client" } else { &worker });
                run.lock().metric().counter(name, 0).add(clips.num_rows());
                Ok::<_, datafusion::error::DataFusionError>(stream::iter(
                    results.into_iter().map(Ok),
                ))
            }
        };
        clips.map_ok(send).try_buffered(ahead).try_flatten().boxed()
    }

    async fn attempt(
        &self,
        clips: &RecordBatch,
        lane: Arc<Lane>,
    ) -> Result<(String, Vec<RecordBatch>)> {
        let stages = |scan| match &self.work {
            Work::Infer(chain) => chain.plan(scan, false, Some(lane.prefetch_bytes())),
            Work::Info => Node::<AudioInfo>::plan(AudioInfo, Some(scan)),
            Work::Decode(features) => Node::<Decode>::plan(
                Decode::for_table(features, Some(lane.prefetch_bytes())),
                Some(scan),
            ),
        };
        let results = lane.placement().run_piece(clips, BATCH_ROWS, stages).await?;
        let results: Vec<RecordBatch> = results.try_collect().await?;
        if results.iter().map(RecordBatch::num_rows).sum::<usize>() != clips.num_rows() {
            return Err(exec_datafusion_err!("it sent the wrong number of rows"));
        }
        Ok((lane.url.clone(), results))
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
        self.place
            .fleet
            .as_ref()
            .filter(|fleet| !fleet.is_local())
            .map_or(Ok(()), |_| f.write_str(", on workers"))
    }
}
