//! Rows that come back to the client. They are spread over the workers just as a job's are.

use futures::{StreamExt, TryStreamExt, stream};
use pipeline_flow::{Flow, Order};
use pipeline_runtime::scheduler::Policy;

use super::delivery::Delivery;
use super::planner::{Ending, Piece};
use super::run::{Run, spawn};
use super::{Engine, LoadedSteps, read_input};
use crate::error::{Error, Result};
use crate::schedule::{Schedule, check_order};

impl Engine {
    pub(super) async fn run_rows(&self, flow: &Flow, steps: &LoadedSteps) -> Result<Run> {
        let chain = steps.chain.clone();
        let rows = read_input(flow, steps).await?.rows().clone();
        let is_in_order = matches!(flow.source.order, Order::Epochs { shuffle_seed: None, .. });
        let cache = self.cache_of(flow, steps, &rows).await.filter(|_| is_in_order);
        let demand = match &cache {
            Some(cache) => cache.demand,
            None => self.demand_of(&chain, rows.num_rows()).await?,
        };
        check_order(&flow.source.order, rows.num_rows())?;
        let capacity = self.capacity(&chain, demand).await?;
        // Each of this schedule's batches is one piece.
        let pieces = Schedule::new(rows.num_rows(), demand.rows, flow.source.order.clone());
        let engine = self.clone();
        let work = async move |outlet| {
            let deliver = async |positions: Vec<u32>| {
                let cached = cache
                    .as_ref()
                    .map(|cache| cache.parts[positions[0] as usize / demand.rows].clone());
                let rows = pieces.take(&rows, positions).map_err(Error::from_engine)?;
                let mut piece =
                    Piece::new(&chain, rows, engine.batch_size(&chain), Ending::Results(None));
                piece.is_stamped = true;
                engine
                    .deliver(Delivery { piece, policy: Policy::Balanced, cached }, demand, &outlet)
                    .await
            };
            stream::iter(pieces.batches()).map(Ok).try_for_each_concurrent(capacity, &deliver).await
        };
        Run::start(self, |plans| Ok(spawn(capacity, plans, work)))
    }
}
