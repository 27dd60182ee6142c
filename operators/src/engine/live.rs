//! Live speech for an input of any size. Rows go through the earlier steps as a table's do, and then
//! to the last model a batch at a time, so that a slow listener holds the input back.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_flow::{Arrivals, Flow, Input, Order};
use pipeline_runtime::scheduler::{Demand, Policy};

use super::delivery::Delivery;
use super::planner::{Ending, Piece};
use super::run::{Run, spawn};
use super::{Engine, LoadedSteps};
use crate::chain::Chain;
use crate::columns::{slices, with_column};
use crate::error::{Error, Result};
use crate::steps::infer::{Infer, REQUEST};

/// Whether the source is read once as its rows are wanted, and so its rows are no requests.
pub(super) fn is_streamed(flow: &Flow) -> bool {
    flow.source.order == Order::default()
        && flow.source.arrivals == Arrivals::AsNeeded
        && !matches!(flow.source.input, Input::Prompts(_))
}

/// The model whose audio comes in chunks.
pub(super) fn speaker(chain: &Chain) -> Result<&Infer> {
    let last = chain.stages[chain.done..].last().filter(|stage| stage.makes_audio());
    last.and_then(|stage| stage.model()).ok_or_else(|| {
        Error::Settings("a flow that ends in chunks must end in a model that makes audio".into())
    })
}

impl Engine {
    pub(super) async fn run_live(&self, flow: &Flow, steps: &LoadedSteps) -> Result<Run> {
        let group_rows = speaker(&steps.chain)?.info.batch_size.min(self.placement().batch_size);
        let done = steps.chain.stages.len() - 1;
        let chain = Arc::new(Chain { done, ..Chain::clone(&steps.chain) });
        let demand = Demand { most_for_models: usize::MAX, ..Demand::of(group_rows) };
        let capacity = self.capacity(&chain, demand).await?;
        let (mut prompts, _) = self.run_first_steps(flow, steps, done, None).await?;
        let engine = self.clone();
        let work = async move |outlet| {
            let mut sent = 0;
            let mut numbered = |rows: RecordBatch| {
                let first = sent;
                sent += rows.num_rows() as u32;
                let numbers = Arc::new(UInt32Array::from_iter_values(first..sent));
                with_column(&rows, REQUEST, numbers).map_err(Error::from_engine)
            };
            let speak = async |rows: RecordBatch| {
                let piece = Piece::new(&chain, rows, group_rows, Ending::Chunks);
                let delivery = Delivery { piece, policy: Policy::Balanced, cached: None };
                engine.deliver(delivery, demand, &outlet).await
            };
            let groups = stream::poll_fn(|context| prompts.poll_batch(context))
                .map_ok(|rows| stream::iter(slices(rows, group_rows)).map(Ok))
                .try_flatten();
            let groups = groups.map(|rows: Result<RecordBatch>| numbered(rows?));
            groups.try_for_each_concurrent(capacity, &speak).await
        };
        Run::start(self, |plans| Ok(spawn(1, plans, work)))
    }
}
