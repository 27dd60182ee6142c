//! Takes a stream of rows through a chain, in order. This is how SQL's calls run.
//!
//! Steps that only decode on the client read the stream itself. Otherwise each batch is a piece, so
//! that an outage or a lost worker does not waste what a model has done. Workers are sent only what
//! the chain needs of a row, so they never see the rest of it.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::{exec_err, internal_err};
use datafusion::error::Result;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use pipeline_runtime::scheduler::Demand;
use tokio::sync::mpsc;

use super::Engine;
use super::pieces::Assignment;
use super::planner::{Allowance, Blueprint, Ending, Piece};
use crate::chain::Chain;
use crate::cluster::Running;
use crate::columns::{BatchStream, slices};
use crate::error::Error;
use crate::layout::Destination;
use crate::step::node::Node;
use crate::step::{AnyStep, StepContext};

/// A chain that keeps its rows, planned for a stream. Its `Display` lists the steps that run.
#[derive(Debug, Clone)]
pub(crate) struct StreamPlan {
    engine: Engine,
    chain: Arc<Chain>,
    steps: Vec<AnyStep>,
}

/// Some of a stream's rows, and what the chain gave for them.
pub(crate) struct Answered {
    pub(crate) rows: RecordBatch,
    pub(crate) results: RecordBatch,
}

impl Engine {
    pub(crate) fn plan_stream(&self, chain: Arc<Chain>) -> Result<StreamPlan> {
        let piece = piece_of(&chain, RecordBatch::new_empty(Arc::new(Schema::empty())));
        let blueprint = Blueprint::of(&piece, &Allowance::default())?;
        // The stream takes the place of the first step, which is the piece's scan.
        let steps = blueprint.steps.into_iter().skip(1).map(|(_, step)| step).collect();
        Ok(StreamPlan { engine: self.clone(), chain, steps })
    }
}

fn piece_of(chain: &Arc<Chain>, rows: RecordBatch) -> Piece {
    let batch_size = rows.num_rows().max(1);
    Piece::new(chain, rows, batch_size, Ending::Rows(Destination::Table))
}

impl StreamPlan {
    /// The chain is given what `select` makes of each batch. Its steps add to `context`'s metrics.
    pub(crate) async fn start(
        self,
        input: BatchStream,
        select: impl Fn(&RecordBatch) -> Result<RecordBatch> + Send + 'static,
        context: StepContext,
    ) -> Result<BoxStream<'static, Result<Answered>>> {
        let batch_size = self.engine.batch_size(&self.chain);
        let demand = Demand::of(batch_size);
        let capacity = self.engine.capacity(&self.chain, demand).await;
        // Twice the capacity lets the work go on while the next batch in order is awaited.
        let ahead = 2 * capacity.map_err(Error::through_plan)?;
        // Rows wait here for their results. They may hold audio, so only so many are let in.
        let (sender, waiting) = mpsc::channel(ahead + context.prefetch_batches());
        let batches = input.map_ok(move |rows| stream::iter(slices(rows, batch_size)).map(Ok));
        let selected = batches.try_flatten().and_then(move |rows: RecordBatch| {
            let selected = select(&rows);
            let sender = sender.clone();
            async move {
                _ = sender.send(rows).await;
                selected
            }
        });
        let results = if self.is_on_client() && self.chain.models().next().is_none() {
            self.start_here(selected.boxed(), context).await?
        } else {
            let run = move |rows| self.clone().run_piece(rows, demand, context.clone());
            selected.map_ok(run).try_buffered(ahead).try_flatten().boxed()
        };
        Ok(paired(waiting, results))
    }

    fn is_on_client(&self) -> bool {
        self.chain.sites == [self.engine.client_site()]
    }

    async fn start_here(self, mut rows: BatchStream, context: StepContext) -> Result<BatchStream> {
        // Only the first rows tell what columns they have.
        let Some(first) = rows.try_next().await? else { return Ok(stream::empty().boxed()) };
        let mut schema = first.schema();
        rows = stream::iter([Ok(first)]).chain(rows).boxed();
        for step in self.steps {
            let input = Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&schema), rows));
            schema = step.output_schema(schema)?;
            rows =
                step.start(input, StepContext { schema: Arc::clone(&schema), ..context.clone() })?;
        }
        Ok(rows)
    }

    async fn run_piece(
        self,
        rows: RecordBatch,
        demand: Demand,
        context: StepContext,
    ) -> Result<BatchStream> {
        let count = rows.num_rows();
        let piece = &piece_of(&self.chain, rows);
        let attempt = |assignment: Assignment| async move {
            let Running { plan, stream } = assignment.start(piece)?;
            let results: Vec<RecordBatch> = stream.try_collect().await?;
            if results.iter().map(RecordBatch::num_rows).sum::<usize>() != count {
                return exec_err!("it sent the wrong number of rows");
            }
            Ok((assignment.worker(), plan, results))
        };
        let task = self.engine.task(&self.chain, count, demand);
        let (worker, plan, results) =
            self.engine.schedule(task, attempt).await.map_err(Error::through_plan)?;
        let name = format!("rows_on_{}", worker.as_deref().unwrap_or("client"));
        context.metric().counter(name, 0).add(count);
        // The steps that ran here add their metrics too, but for their counts of rows.
        for node in std::iter::successors(Some(&plan), |node| node.children().pop()) {
            let metrics =
                node.downcast_ref::<Node>().and_then(|_| node.metrics()).unwrap_or_default();
            let own = metrics.iter().filter(|metric| metric.labels().is_empty());
            own.for_each(|metric| context.metrics.register(Arc::clone(metric)));
        }
        Ok(stream::iter(results).map(Ok).boxed())
    }
}

/// Gives each batch of `results` its rows. The results of one waiting batch may come in parts.
fn paired(
    mut waiting: mpsc::Receiver<RecordBatch>,
    results: BatchStream,
) -> BoxStream<'static, Result<Answered>> {
    let mut rest: Option<RecordBatch> = None;
    let pair = move |results: Result<RecordBatch>| {
        let results = results?;
        let count = results.num_rows();
        let next = rest.take().or_else(|| waiting.try_recv().ok());
        let Some(rows) = next.filter(|rows| rows.num_rows() >= count) else {
            return internal_err!("there are more results than rows");
        };
        rest = (rows.num_rows() > count).then(|| rows.slice(count, rows.num_rows() - count));
        Ok(Answered { rows: rows.slice(0, count), results })
    };
    results.map(pair).boxed()
}

impl fmt::Display for StreamPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps =
            Vec::from_iter(self.steps.iter().map(|step| format!("{}: {step}", step.name())));
        let place = if self.is_on_client() { "" } else { ", on workers" };
        write!(f, "steps=[{}]{place}", steps.join(" -> "))
    }
}
