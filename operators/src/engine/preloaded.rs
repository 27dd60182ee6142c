//! A model's own rate: it is held until all its rows are in its process, and timed from then on.
//!
//! The rows go straight to the model's queue, since an Infer step lets only so many wait there.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::Result as PlanResult;
use futures::future::try_join_all;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use pipeline_flow::{Flow, Order};
use pipeline_runtime::models::Route;
use pipeline_runtime::process::now;
use pipeline_runtime::scheduler::Demand;

use super::pieces::Assignment;
use super::planner::{Ending, Piece};
use super::run::Run;
use super::{Engine, LoadedSteps, read_input};
use crate::error::{Error, Result};
use crate::layout::Destination;
use crate::steps::infer::{Infer, Submission};
use crate::steps::stamp::{ARRIVED_AT, RECEIVED_AT, stamped};

impl Engine {
    pub(super) async fn run_preloaded(&self, flow: &Flow, steps: &LoadedSteps) -> Result<Run> {
        let chain = &steps.chain;
        let is_lone_step = chain.stages.len() == 1 && chain.sites == [self.client_site()];
        let (Some(infer), Order::Epochs { epochs, .. }, true) = (
            chain.models().find(|infer| !infer.spec.is_function()),
            &flow.source.order,
            is_lone_step,
        ) else {
            return Err(Error::Settings(
                "rows are preloaded in whole passes, for one model on the client".into(),
            ));
        };
        let decoding = Arc::new(chain.with_only(chain.first_reading()));
        let rows = read_input(flow, steps).await?.rows().clone();
        let piece =
            &Piece::new(&decoding, rows, self.batch_size(chain), Ending::Rows(Destination::Table));
        let decode = |assignment: Assignment| async move {
            assignment.start(piece)?.stream.try_collect().await
        };
        let batches: Vec<RecordBatch> = self
            .schedule(self.task(&decoding, piece.rows.num_rows(), Demand::THREADS), decode)
            .await?;

        let infer = Arc::new(Infer { is_timed: true, ..infer.clone() });
        let resources = self.resources();
        let served = resources.models.get(&infer.spec, resources.threads());
        let served = served.map_err(|error| Error::from_engine(error.into()))?;
        served.hold(true);
        let submit = |rows: &RecordBatch| {
            Submission::new(&infer, &served, rows.clone(), Vec::new(), &Route::Memory)
        };
        let submissions: PlanResult<Vec<_>> =
            epochs.clone().flat_map(|_| &batches).map(submit).collect();
        // By the time that they answer, the model's processes have every row.
        served.usage(false).await;
        Run::start(self, |_| {
            let started_at = now();
            served.hold(false);
            let submissions = submissions.map_err(Error::from_engine)?;
            let results = finish_all(submissions, started_at).map_ok(stream::iter);
            Ok(results.try_flatten_stream().boxed())
        })
    }
}

/// The clock stops before any row is handed on, so that the consumer's work is no part of the time.
async fn finish_all(
    submissions: Vec<Submission>,
    started_at: u64,
) -> PlanResult<Vec<PlanResult<RecordBatch>>> {
    let results = try_join_all(submissions.into_iter().map(Submission::finish)).await?;
    let ended_at = now();
    let stamp = |rows: PlanResult<RecordBatch>| {
        stamped(&stamped(&rows?, ARRIVED_AT, started_at)?, RECEIVED_AT, ended_at)
    };
    Ok(results.into_iter().flatten().map(stamp).collect())
}
