//! Rows as separate requests. Each is a plan of its own, so none waits for another's result, and
//! they meet only in the model's queue.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, LargeStringArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::take_record_batch;
use datafusion::common::runtime::JoinSet;
use datafusion::common::{exec_datafusion_err, internal_datafusion_err};
use datafusion::error::Result as PlanResult;
use futures::TryStreamExt;
use pipeline_datasets::{Manifest, column};
use tokio::time::{Instant, sleep_until};

use super::{Finished, Inference, finished};
use crate::columns::{batch, named, set};
use crate::error::{Error, Result};
use crate::models::Burst;
use crate::nodes::infer::Chain;
use crate::nodes::stamp::{ARRIVED_AT, now};
use crate::placement::Placement;

/// How requests come.
#[derive(Debug, Clone, Copy)]
pub enum Arrivals<'a> {
    /// All at once. Batches are as full as they can be, whatever the model's `max_wait`.
    Burst,
    /// The same, but dealt out evenly over every process and stream, in batches of this size.
    WarmUp(usize),
    /// Each at its own time from the start.
    At(&'a [Duration]),
}

/// Request `number`. Past the last row they repeat, with new ids and so new seeds.
pub(super) fn request(prompts: &Manifest, number: usize) -> PlanResult<RecordBatch> {
    let (round, row) = (number / prompts.len(), number % prompts.len());
    let row = take_record_batch(prompts.rows(), &UInt32Array::from(vec![row as u32]))?;
    if round == 0 {
        return Ok(row);
    }
    let id = format!("{}#{}", row[column::ID].as_string::<i64>().value(0), round + 1);
    let mut columns = named(&row);
    set(&mut columns, column::ID, Arc::new(LargeStringArray::from(vec![id])));
    batch(columns)
}

async fn answer(
    placement: &Placement,
    chain: &Chain,
    row: &RecordBatch,
    arrived_at: u64,
) -> PlanResult<Finished> {
    let mut columns = named(row);
    set(&mut columns, ARRIVED_AT, Arc::new(UInt64Array::from_value(arrived_at, 1)));
    let plan = |scan| chain.plan(scan, false, None);
    let result = placement.run_piece(&batch(columns)?, 1, plan).await?.try_next().await?;
    let result = result.as_ref().map(finished).transpose()?.and_then(|mut rows| rows.pop());
    result.ok_or_else(|| internal_datafusion_err!("a request gave no row"))
}

impl Inference {
    /// Makes the requests with these `numbers` of models on this host. `consume` gets each one's
    /// place among them, after its clock has stopped. Latency runs from when it was due to arrive.
    pub async fn request(
        &self,
        prompts: &Manifest,
        numbers: &[usize],
        arrivals: Arrivals<'_>,
        mut consume: impl FnMut(usize, Finished),
    ) -> Result<()> {
        let run = async {
            let rows = numbers.iter().map(|&number| request(prompts, number));
            let rows = rows.collect::<PlanResult<Vec<_>>>()?;
            let burst = |even_batch| Some(Burst { submissions: rows.len(), even_batch });
            let (burst, times) = match arrivals {
                Arrivals::Burst => (burst(None), &[][..]),
                Arrivals::WarmUp(batch_size) => (burst(Some(batch_size)), &[][..]),
                Arrivals::At(times) => (None, times),
            };
            let resources = &self.site.resources;
            resources.models.get(&self.specs[0], resources.threads())?.expect(burst);

            let (start, start_ns, mut tasks) = (Instant::now(), now(), JoinSet::new());
            for (place, row) in rows.into_iter().enumerate() {
                let (placement, chain) = (Arc::clone(&self.site.placement), self.chain.clone());
                let due = times.get(place).copied().unwrap_or_default();
                tasks.spawn(async move {
                    // A timer would round even no wait up to a millisecond.
                    if !due.is_zero() {
                        sleep_until(start + due).await;
                    }
                    let arrived_at = start_ns + due.as_nanos() as u64;
                    answer(&placement, &chain, &row, arrived_at).await.map(|row| (place, row))
                });
            }
            while let Some(joined) = tasks.join_next().await {
                let (place, row) = joined.map_err(|error| exec_datafusion_err!("{error}"))??;
                consume(place, row);
            }
            Ok(())
        };
        run.await.map_err(Error::from_engine)
    }
}
