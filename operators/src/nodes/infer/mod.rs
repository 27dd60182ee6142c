//! Adds a model's outputs to rows: one row out for each row in, in the same order.
//!
//! The model has its own queue, so its batches are not the plan's, and mix the rows of all plans.
//! A row that fails gets its cause in `error`. The model's input features are dropped.

mod chain;
mod columns;
mod submission;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::{FutureExt, StreamExt, TryStreamExt};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::Card;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub(crate) use self::chain::{Chain, Loaded, load_here};
pub(crate) use self::columns::{FIRST_CHUNK_AT, GENERATED, data_type, outputs_of};
pub(crate) use self::submission::Submission;
use super::{BatchStream, Operator, Run, required_input};
use crate::layout::{FEATURES, FeatureView};

/// The most features that one node keeps waiting for its model.
const MAX_WAITING_BYTES: usize = 1 << 30;
/// Batches that have finished, and wait behind a slow one.
const MAX_PENDING_BATCHES: usize = 256;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Infer {
    pub(crate) spec: ModelSpec,
    /// What the model said of itself when the plan was made.
    pub(crate) card: Card,
    /// With a row's id, it gives that row's seed.
    pub(crate) seed: u64,
}

/// Enough rows to fill every stream, with a batch on its way and another to choose from.
fn rows_wanted(card: &Card, replicas: usize) -> usize {
    replicas * (card.streams + 2) * card.batch_size
}

impl Operator for Infer {
    const NAME: &'static str = "InferExec";

    fn schema(&self, input: Option<SchemaRef>) -> Result<SchemaRef> {
        let no_rows = RecordBatch::new_empty(required_input(input)?);
        Ok(columns::with_results(self, &no_rows, Vec::new())?.schema())
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        let input = run.only_input()?;
        let served = run.resources.models.get(&self.spec, run.resources.threads())?;
        let mut builder = RecordBatchReceiverStreamBuilder::new(run.schema, 2);
        let sender = builder.tx();
        builder.spawn(async move {
            let (card, replicas) = served.ready().await?;
            let (planned, name) = (&self.card, &self.spec.name);
            if (&card.takes_audio, &card.outputs, card.makes_audio, &card.revision)
                != (&planned.takes_audio, &planned.outputs, planned.makes_audio, &planned.revision)
            {
                return exec_err!("{name} is not the same model here as where the job began");
            }
            let wanted = rows_wanted(&card, replicas).min(u32::MAX as usize >> 4);
            let room = Arc::new(Semaphore::new(wanted));
            let submit = move |rows: RecordBatch| {
                let (infer, served, room) =
                    (Arc::clone(&self), Arc::clone(&served), Arc::clone(&room));
                async move {
                    let has_features = rows.column_by_name(FEATURES).is_some();
                    let bytes =
                        if has_features { FeatureView::new(rows.clone()).used_bytes() } else { 0 };
                    let cost =
                        rows.num_rows().max(bytes / MAX_WAITING_BYTES.div_ceil(wanted)).min(wanted);
                    let place = room.acquire_many_owned(cost as u32).await;
                    let place = place.map_err(|error| exec_datafusion_err!("{error}"))?;
                    Ok(Submission::new(&infer, &served, rows)?.finish(Some(place)).boxed())
                }
                .boxed()
            };
            let mut batches = input.and_then(submit).try_buffered(MAX_PENDING_BATCHES).boxed();
            while let Some(batch) = batches.next().await
                && sender.send(batch).await.is_ok()
            {}
            Ok(())
        });
        Ok(builder.build().boxed())
    }
}

impl fmt::Display for Infer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Card { device, batch_size, streams, .. } = self.card;
        write!(
            f,
            "model={}, device={device}, batch_size={batch_size}, streams={streams}",
            self.spec.name
        )
    }
}
