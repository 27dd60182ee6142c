//! Padded batches in the source's order, which are the same wherever they are decoded.
//!
//! ```text
//! here         Scan ─ Decode
//! on workers   Scan ─ Decode ═╗
//!              Scan ─ Decode ═╩═ Gather        one share of the rows for each worker
//! ```
//!
//! A share whose worker is lost goes on from its next row on another worker.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::StreamExt;
use parking_lot::Mutex;
use pipeline_flow::{Decoding, Flow};
use pipeline_runtime::scheduler::{Demand, Policy};

use super::delivery::{Delivery, FinishedPlans};
use super::outline::Outline;
use super::planner::{Allowance, Blueprint, Ending, Piece};
use super::run::{Run, spawn};
use super::{Engine, LoadedSteps, read_input};
use crate::chain::{Stage, Work};
use crate::cluster::start_plan;
use crate::error::{Error, Result};
use crate::layout::{Destination, Layout};
use crate::schedule::{Schedule, Share, check_order};
use crate::step::AnyStep;
use crate::steps::gather::Gather;

impl Engine {
    pub(super) async fn run_epochs(
        &self,
        flow: &Flow,
        steps: &LoadedSteps,
        batch_size: usize,
    ) -> Result<Run> {
        let chain = &steps.chain;
        let features = match chain.stages.last() {
            _ if batch_size == 0 => {
                return Err(Error::Settings("the batch size must be at least 1".into()));
            }
            Some(Stage { features: Some(features), work: Work::Decode, .. })
                if chain.keeps_rows() =>
            {
                features
            }
            _ => {
                let cause =
                    "a flow that ends in batches must keep its rows, and its last step must decode";
                return Err(Error::Settings(cause.into()));
            }
        };
        let rows = read_input(flow, steps).await?.rows().clone();
        check_order(&flow.source.order, rows.num_rows())?;
        let cache = match self.placement().mode.decoding {
            Decoding::Eager => Some(self.filled_cache(flow, steps, &rows).await?),
            Decoding::Lazy => None,
        };
        let workers = match &cache {
            Some(cache) => cache.parts.iter().map(|part| part.worker).collect(),
            None => self.share_workers(chain).await?,
        };
        let cached = |index: usize| cache.as_ref().map(|cache| cache.parts[index].clone());
        let schedule = Schedule::new(rows.num_rows(), batch_size, flow.source.order.clone());
        let prefetch_bytes = self.placement().prefetch_bytes;
        let allowance = Allowance {
            prefetch_bytes: vec![prefetch_bytes; chain.sites.len()],
            ahead_bytes: None,
        };
        let mut whole =
            Piece::new(chain, rows.clone(), batch_size, Ending::Rows(Destination::Consumer));
        whole.schedule = schedule.clone();
        whole.cached = cached(0).map(|part| part.key);
        let blueprint = Blueprint::of(&whole, &allowance).map_err(Error::from_engine)?;

        let mut head = None;
        let mut run = Run::start(self, |plans| {
            // With no worker to lose, the consumer reads the plan itself, and no thread stands between.
            let (rows, steps) = if chain.sites == [self.client_site()] {
                (blueprint.rows, Vec::from_iter(blueprint.steps.into_iter().map(|(_, step)| step)))
            } else {
                let share = |(index, &worker): (usize, &usize)| {
                    let share = Share { index: index as u32, count: workers.len() as u32 };
                    let mut piece =
                        Piece::new(chain, share.of(&rows)?, 1, Ending::Rows(Destination::Network));
                    piece.schedule = schedule.for_share(share);
                    Ok(self.start_share(
                        Delivery { piece, policy: Policy::Pinned(worker), cached: cached(index) },
                        plans,
                    ))
                };
                let shares =
                    workers.iter().enumerate().map(share).collect::<datafusion::error::Result<_>>();
                let gather: AnyStep = Arc::new(Gather {
                    shares: Mutex::new(shares.map_err(Error::from_engine)?),
                    schedule: schedule.clone(),
                    layout: Layout {
                        features: features.clone(),
                        destination: Destination::Consumer,
                    },
                    prefetch_bytes,
                });
                (RecordBatch::new_empty(Outline::of(&whole)?.schema), vec![gather])
            };
            let here = steps.into_iter().map(|step| (None, step));
            let running = start_plan(self.resources(), rows, here).map_err(Error::from_engine)?;
            head = Some(running.plan);
            Ok(running.stream.boxed())
        })?;
        run.head = head;
        Ok(run)
    }

    fn start_share(
        &self,
        delivery: Delivery,
        plans: &FinishedPlans,
    ) -> crate::columns::BatchStream {
        let engine = self.clone();
        spawn(1, plans, async move |outlet| {
            engine.deliver(delivery, Demand::THREADS, &outlet).await
        })
    }
}
