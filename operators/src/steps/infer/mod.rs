//! Adds a model's outputs to rows, and keeps their order. A Python stage may also split them.
//!
//! The model has its own queue, so its batches are not the plan's, and mix the rows of all plans.
//! A row that fails gets its cause in `error`. The model's input features are dropped.

mod columns;
mod live;
mod load;
mod submission;
mod wav;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pipeline_datasets::column::ERROR;
use pipeline_runtime::models::spool::SpoolOrder;
use pipeline_runtime::models::{Route, ServedModel, check_code};
use pipeline_stage::protocol::ModelInfo;
use pipeline_stage::{ModelSpec, Role};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

pub(crate) use self::columns::{ENCODE_S, FIRST_CHUNK_AT, MEDIA, SERVICE_S, SPOOLED, file_of};
pub(crate) use self::live::{IS_LAST, LiveInfer, REQUEST, SAMPLES};
pub(crate) use self::load::{LoadReply, Loaded, load_here};
pub(crate) use self::submission::Submission;
pub(crate) use self::wav::WAV_HEADER_BYTES;
use crate::columns::{BatchStream, slice_bytes};
use crate::layout::{FEATURES, FeatureView};
pub(crate) use crate::row_columns::GENERATED;
use crate::row_columns::visible;
use crate::step::{Rows, Step, StepContext};

/// So many finished batches may wait behind a slow one.
const MAX_PENDING_BATCHES: usize = 1024;
/// How long a plan keeps its turn to start while its first rows have not come.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// After this long, a batch's first rows go on without the rest, so that progress shows them.
const LONGEST_HOLD: Duration = Duration::from_millis(250);
/// Audio is large, so a model that makes it stays within this many rows of its consumer, or within
/// four times what keeps it busy. Videos are larger still, and get only the latter.
const MAX_PENDING_CLIPS: usize = 128;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Infer {
    pub(crate) spec: ModelSpec,
    /// What the model said of itself when the plan was made.
    pub(crate) info: ModelInfo,
    /// Each row's seed is made from this and the row's id.
    pub(crate) seed: u64,
    /// Where its long clips wait for a job's writer. With none, they are held in memory.
    pub(crate) spool: Option<SpoolOrder>,
    /// The location of the voice for rows that name none.
    pub(crate) usual_voice: Option<String>,
    /// Whether a benchmark or a listener wants each row as soon as the model says that it is done.
    pub(crate) is_timed: bool,
    /// A request's turn, which the model gives up as it ends the row, before any file is encoded.
    #[serde(skip)]
    pub(crate) turn: Turn,
}

pub(crate) type Turn = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

impl Infer {
    pub(crate) fn new(
        spec: ModelSpec,
        info: ModelInfo,
        seed: u64,
        usual_voice: Option<String>,
    ) -> Self {
        Self { spec, info, seed, spool: None, usual_voice, is_timed: false, turn: Turn::default() }
    }

    /// Whether its audio is a voice to speak in, which a row may lack.
    pub(crate) fn takes_voice(&self) -> bool {
        self.info.takes_audio.as_ref().is_some_and(|input| input.voice_samples.is_some())
    }

    /// No other built-in model has this output.
    pub(crate) fn is_built_in_whisper(&self) -> bool {
        !self.spec.is_python() && self.info.outputs.iter().any(|(name, _)| name == "no_speech_prob")
    }

    /// Waits until the model has loaded. Also returns the number of replicas.
    async fn ready(&self, served: &ServedModel) -> Result<(Arc<ModelInfo>, usize)> {
        let (info, replicas) = served.ready().await?;
        let planned = &self.info;
        if let Err(cause) = check_code(&info, &planned.code) {
            return exec_err!("{}: {cause}", self.spec.name);
        }
        if (&info.takes_audio, &info.outputs, info.makes_audio, &info.revision)
            != (&planned.takes_audio, &planned.outputs, planned.makes_audio, &planned.revision)
            || info.makes_rows != planned.makes_rows
        {
            return exec_err!(
                "{} is not the same model here as where the job began",
                self.spec.name
            );
        }
        Ok((info, replicas))
    }
}

/// Enough rows to fill every stream, with a batch on its way and another to choose from. Many
/// streams end their batches close together, so there is then a next batch for each.
fn rows_wanted(info: &ModelInfo, replicas: usize) -> usize {
    replicas * (info.streams + info.streams.max(2)) * info.batch_size
}

impl Step for Infer {
    const NAME: &'static str = "InferExec";

    fn rows(&self) -> Rows {
        match self.spec.role() {
            Some(Role::Filter) => Rows::Fewer,
            _ if self.info.makes_rows => Rows::Many,
            _ => Rows::Same,
        }
    }

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        columns::schema(self, input)
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let served = context.resources.models.get(&self.spec, context.resources.threads())?;
        let spool = self.spool.as_ref().map(|order| context.resources.spools.open(order));
        let held_spool = spool.clone();
        let busy_time = context.busy_time();
        let storage = context.resources.storage.clone();
        let mut builder = RecordBatchReceiverStreamBuilder::new(context.schema, 2);
        let sender = builder.tx();
        builder.spawn(async move {
            let (info, replicas) = self.ready(&served).await?;
            let wanted = rows_wanted(&info, replicas).min(u32::MAX as usize >> 4);
            let room = Arc::new(Semaphore::new(wanted));
            let most_clips =
                (4 * wanted).max(if info.makes_frames { 0 } else { MAX_PENDING_CLIPS });
            let makes_media = info.makes_frames || info.makes_audio.is_some();
            let clips = Arc::new(Semaphore::new(most_clips));
            // A later model's plan has started already, and may be waiting on this same model.
            let is_first = input.schema().index_of(FIRST_CHUNK_AT).is_err();
            let submit = async |rows: RecordBatch| {
                let features =
                    rows.column_by_name(FEATURES).map(|_| FeatureView::new(rows.clone()));
                let mut bytes = features.map_or(0, |features| features.used_bytes());
                if self.spec.is_python() {
                    bytes += slice_bytes(&visible(&rows)?)?;
                }
                // Rows that have failed or were dropped take no place in the model's batches.
                let live_rows = rows[ERROR].null_count();
                let count =
                    Arc::clone(&room).acquire_many_owned(live_rows.min(wanted) as u32).await;
                let memory = served.room_for(bytes, replicas).await;
                let route = match &spool {
                    Some(spool) => Route::Spool(Arc::clone(spool), spool.scratch(&storage)),
                    None => Route::Memory,
                };
                let turn = self.turn.lock().take();
                let permits = count.into_iter().chain(memory).chain(turn).collect();
                Submission::new(&self, &served, rows, permits, &route)
            };
            let (submitted, pending) = mpsc::channel(MAX_PENDING_BATCHES);
            let feed = async {
                // The channel must close when the feeding ends.
                let submitted = submitted;
                let mut turn = if is_first { served.turn_to_start().await } else { None };
                // Rows that are stuck on another worker must not keep every other plan from starting.
                let mut input = input.peekable();
                if timeout(LONGEST_TURN, Pin::new(&mut input).peek()).await.is_err() {
                    turn.take();
                }
                while let Some(rows) = input.try_next().await? {
                    let count = if makes_media { rows.num_rows().min(most_clips) } else { 0 };
                    let lead = Arc::clone(&clips).acquire_many_owned(count as u32).await.ok();
                    let submission = submit(rows).await?;
                    turn.take();
                    if submitted.send((submission, lead)).await.is_err() {
                        break;
                    }
                }
                Ok::<_, DataFusionError>(())
            };
            tokio::try_join!(feed, deliver(pending, &sender))?;
            busy_time.add_duration(served.take_busy_time());
            Ok(())
        });
        // The spool must last until the writer has opened it too.
        Ok(builder.build().inspect(move |_| _ = held_spool.is_some()).boxed())
    }
}

/// Passes on rows once they have finished, in the order in which they were submitted.
async fn deliver(
    mut pending: mpsc::Receiver<(Submission, Option<OwnedSemaphorePermit>)>,
    out: &mpsc::Sender<Result<RecordBatch>>,
) -> Result<()> {
    while let Some((mut submission, _lead)) = pending.recv().await {
        while let Some(batches) = submission.next_ended(LONGEST_HOLD).await? {
            for rows in batches {
                if out.send(Ok(rows?)).await.is_err() {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

impl fmt::Display for Infer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ModelInfo { device, batch_size, streams, .. } = self.info;
        write!(
            f,
            "model={}, device={device}, batch_size={batch_size}, streams={streams}",
            self.spec.name
        )
    }
}
