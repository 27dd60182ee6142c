//! Requests that come a batch at a time. The next batch arrives as the model ends the last, so none
//! waits in a queue, and files are made and written while the model goes on.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, LargeStringArray, RecordBatch, StructArray,
    UInt64Array, new_null_array,
};
use arrow::datatypes::DataType;
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::common::{exec_datafusion_err, internal_datafusion_err};
use datafusion::error::Result as PlanResult;
use futures::TryStreamExt;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::{Manifest, column};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Finished, Inference, Values, finished};
use crate::columns::{batch, named, set};
use crate::error::{Error, Result};
use crate::models::{Burst, Route, Served, shape_of};
use crate::nodes::Node;
use crate::nodes::decode::Decode;
use crate::nodes::infer::{Chain, Submission};
use crate::nodes::stamp::{ARRIVED_AT, now};
use crate::placement::Placement;

/// No more arrive while the files of so many batches are yet to be written.
const UNWRITTEN_BATCHES: usize = 8;

/// A row that is made for the occasion.
#[derive(Debug, Clone)]
pub struct Prompt {
    pub id: String,
    pub text: String,
    /// Each keeps its own type, so that one row's bad value is that row's alone.
    pub columns: Values,
}

impl Prompt {
    /// `template`'s first row has the rest, such as the voice.
    fn row(&self, template: &Manifest) -> PlanResult<RecordBatch> {
        let text = |text: &str| Arc::new(LargeStringArray::from(vec![text])) as ArrayRef;
        let cell = |value: &Value| match value {
            Value::Null => new_null_array(&DataType::LargeUtf8, 1),
            Value::Bool(flag) => Arc::new(BooleanArray::from(vec![*flag])),
            Value::String(words) => text(words),
            _ if value.is_i64() => Arc::new(Int64Array::from(vec![value.as_i64()])),
            _ if value.is_f64() => Arc::new(Float64Array::from(vec![value.as_f64()])),
            other => text(&other.to_string()),
        };
        let mut columns = named(&template.rows().slice(0, 1));
        set(&mut columns, column::ID, text(&self.id));
        set(&mut columns, column::TEXT, text(&self.text));
        set(&mut columns, column::LINE, new_null_array(&DataType::UInt64, 1));
        set(&mut columns, ARRIVED_AT, Arc::new(UInt64Array::from_value(now(), 1)));
        if !self.columns.is_empty() {
            let own = self.columns.iter().map(|(name, value)| (name.clone(), cell(value)));
            set(&mut columns, INPUT_COLUMNS, Arc::new(StructArray::from(batch(own.collect())?)));
        }
        batch(columns)
    }
}

/// `slot` is given up when the model has ended the row.
async fn answer(
    placement: &Placement,
    chain: &Chain,
    served: &Arc<Served>,
    mut row: RecordBatch,
    slot: Option<OwnedSemaphorePermit>,
) -> PlanResult<Finished> {
    let ((voice, infer), lost) = (&chain.0[0], || internal_datafusion_err!("a row was lost"));
    if let Some(features) = voice {
        let decode = Decode { is_voice: true, ..Decode::for_table(features, None) };
        let plan = |scan| Node::<Decode>::plan(decode, Some(scan));
        row = placement.run_piece(&row, 1, plan).await?.try_next().await?.ok_or_else(lost)?;
    }
    let submission = Submission::new(infer, served, row, Vec::from_iter(slot), &Route::Memory)?;
    finished(&submission.finish().await?)?.pop().ok_or_else(lost)
}

impl Inference {
    /// Equal for prompts that the first model wants in one batch.
    pub fn shape(&self, prompt: &Prompt) -> u64 {
        shape_of(&self.chain.0[0].1.info, &prompt.columns)
    }

    /// Gives a lone model on this host these `batches`, each a list of places among `prompts`.
    ///
    /// `write` runs on a thread that may block. It gets a request's place, its arrival and its
    /// result, and `consume` gets what it returns.
    pub async fn request_in_turn<T: Send + 'static>(
        &self,
        template: &Manifest,
        prompts: &[Prompt],
        batches: &[Vec<usize>],
        write: impl Fn(usize, Instant, Finished) -> T + Send + Sync + 'static,
        mut consume: impl FnMut(T),
    ) -> Result<()> {
        let run = async {
            let (resources, write) = (&self.site.resources, Arc::new(write));
            let served = resources.models.get(&self.specs[0], resources.threads())?;
            let most = batches.iter().map(Vec::len).max().unwrap_or(0);
            let (slots, mut tasks) = (Arc::new(Semaphore::new(most)), JoinSet::new());
            let mut batches = batches.iter();
            while batches.len() + tasks.len() > 0 {
                let may_arrive = batches.len() > 0 && tasks.len() <= UNWRITTEN_BATCHES * most;
                let mut all = tokio::select! {
                    biased;
                    Ok(all) = Arc::clone(&slots).acquire_many_owned(most as u32), if may_arrive => all,
                    Some(joined) = tasks.join_next() => {
                        consume(joined.map_err(|error| exec_datafusion_err!("{error}"))??);
                        continue;
                    }
                };
                let (places, arrival) = (batches.next().map_or(&[][..], |it| it), Instant::now());
                served.expect(Some(Burst { submissions: places.len(), even_batch: None }));
                for &place in places {
                    let (placement, chain) = (Arc::clone(&self.site.placement), self.chain.clone());
                    let (served, write) = (Arc::clone(&served), Arc::clone(&write));
                    let (row, slot) = (prompts[place].row(template)?, all.split(1));
                    tasks.spawn(async move {
                        let row = answer(&placement, &chain, &served, row, slot).await?;
                        let written =
                            SpawnedTask::spawn_blocking(move || write(place, arrival, row));
                        written.join_unwind().await.map_err(|error| exec_datafusion_err!("{error}"))
                    });
                }
            }
            Ok(())
        };
        run.await.map_err(Error::from_engine)
    }
}
