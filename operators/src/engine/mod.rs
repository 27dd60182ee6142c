//! The engine: it runs any flow under one placement, and is the only place where plans are made.
//!
//! A run is cut into *pieces*: some rows, and one plan that takes them through the flow's steps.
//! The scheduler gives each piece its workers, and gives it others if one of those is lost.
//!
//! | Sink | A piece is | In |
//! |---|---|---|
//! | Shards | The input rows of one shard | `job` |
//! | Batches | One worker's share of the epochs | [`epochs`] |
//! | Table | About a second's work | [`table`] |
//! | Rows | As many rows as a shard would have | [`rows`] |
//! | Chunks | One batch of the last model | [`live`] |
//! | Rows or chunks, of requests | One request, or a group that starts together | [`requests`] |
//! | A SQL call's results | One batch of the query's rows | [`streams`] |

mod chains;
mod checkpoints;
mod delivery;
mod eager;
mod epochs;
mod explain;
mod held;
mod link;
mod live;
mod loading;
mod outline;
mod pace;
mod pieces;
mod planner;
mod pool;
mod preloaded;
mod quota;
mod report;
mod request_rows;
mod requests;
mod results;
mod rows;
mod run;
mod sites;
mod status;
mod streams;
mod table;
#[cfg(test)]
mod tests;
mod trial;
mod warm;

use std::sync::Arc;

use pipeline_datasets::Manifest;
use pipeline_datasets::storage::Storage;
use pipeline_flow::{Arrivals, Flow, Input, Placement, Sink, Workers};
use pipeline_runtime::Notices;
use tokio::sync::{Mutex, OnceCell};

pub use self::chains::LoadedSteps;
pub(crate) use self::checkpoints::Point;
pub use self::eager::Fill;
use self::outline::Outline;
pub(crate) use self::outline::{shard_outline, shard_points};
pub(crate) use self::pieces::{
    Assignment, MOST_PIECES, default_piece_rows, rows_by_length, rows_of_long_recordings,
};
pub(crate) use self::planner::{Ending, Piece};
use self::pool::{Addresses, Pool};
pub use self::report::{Report, Stage, StageTimes};
pub use self::results::{AudioChunk, RowResult};
pub use self::run::Run;
pub use self::status::Processes;
pub(crate) use self::streams::{Answered, StreamPlan};
pub use self::warm::WarmPool;
use crate::built_in::with_built_in;
use crate::error::{Error, Result};
use crate::resources::Resources;
use crate::source::read_rows;
use crate::step::Steps;
use crate::steps::info::AudioInfo;
use crate::steps::vad::SpeechSpans;
use crate::threads::blocking;

/// What an [`Engine`] is given besides its placement.
#[derive(Clone)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The steps of your own that flows may name.
    pub steps: Steps,
    /// Hears of whatever the work survived, such as a lost worker, and of models' warnings.
    pub on_notice: Arc<dyn Fn(String) + Send + Sync>,
    /// Where its models and new workers stay when it has gone. By default they go with it.
    pub warm: Arc<WarmPool>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { steps: Steps::default(), on_notice: Arc::new(drop), warm: Arc::default() }
    }
}

/// Workers, loaded models and caches, on which flows run. Clones share them all.
///
/// ```
/// use pipeline_operators::flow::{Flow, Input, Placement, Sink, Source, StepSpec};
/// use pipeline_operators::{Engine, Features};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let clips = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/inputs/manifests/folder");
/// let source = Source::new(Input::Path(clips.into()));
/// let flow = Flow::new(source, [StepSpec::Decode(Features::kaldi())], Sink::Rows);
/// let mut run = Engine::new(Placement::default())?.run(&flow).await?;
/// while let Some(rows) = run.next_batch().await? {
///     assert!(rows.column_by_name("features").is_some());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    placement: Placement,
    steps: Steps,
    notices: Notices,
    /// The client's own threads, buffers and models.
    resources: Arc<Resources>,
    addresses: Addresses,
    warm: Arc<WarmPool>,
    /// Workers are reached when they are first needed, so a finished job needs none.
    pool: OnceCell<Arc<Pool>>,
    loaded: Mutex<Vec<chains::Loaded>>,
    cache: Mutex<Option<Arc<eager::Cache>>>,
    /// The memory that each worker had for eager decoding when that began.
    eager_room: OnceCell<u64>,
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.0.placement).finish()
    }
}

impl Engine {
    /// Starts the client's threads. Workers are started or reached when they are first needed.
    ///
    /// # Errors
    /// If a setting is out of range, or there are too few workers for the placement's mode.
    pub fn new(placement: Placement) -> Result<Self> {
        Self::with_options(placement, EngineOptions::default())
    }

    /// [`Engine::new`], with steps of your own or an ear for notices.
    ///
    /// # Errors
    /// As for [`Engine::new`].
    pub fn with_options(placement: Placement, options: EngineOptions) -> Result<Self> {
        if placement.batch_size == 0 {
            return Err(Error::Settings("a batch and a shard must have at least 1 row".into()));
        }
        let threads = match placement.workers {
            Workers::Threads(threads) => threads,
            _ => placement.client_threads,
        };
        Ok(Self(Arc::new(Shared {
            addresses: Addresses::of(&placement)?,
            resources: Resources::new(threads, Storage::default(), options.warm.models(threads))?,
            warm: options.warm,
            steps: with_built_in(options.steps).with::<AudioInfo>().with::<SpeechSpans>(),
            notices: options.on_notice,
            placement,
            pool: OnceCell::new(),
            loaded: Mutex::default(),
            cache: Mutex::default(),
            eager_room: OnceCell::new(),
        })))
    }

    /// Where it runs flows.
    pub fn placement(&self) -> &Placement {
        &self.0.placement
    }

    /// Starts or reaches the workers now.
    ///
    /// # Errors
    /// If none is usable, or one refuses this client. If the placement
    /// [fails fast](Placement::fails_fast), also if any can't be reached.
    pub async fn connect(&self) -> Result<()> {
        self.pool().await.map(drop)
    }

    /// Starts a flow whose rows come back to this process. [`Engine::write`] runs one that ends in
    /// shards. Work starts at once, and stops when the run is dropped.
    ///
    /// # Errors
    /// If the input can't be read, a model can't be loaded, or no worker is usable.
    pub async fn run(&self, flow: &Flow) -> Result<Run> {
        let steps = self.load(flow).await?;
        self.connect().await?;
        let mut run = match (&flow.sink, &flow.source.arrivals) {
            (Sink::Shards(_), _) => {
                Err(Error::Settings("a flow that ends in shards is run by Engine::write".into()))
            }
            (&Sink::Batches { batch_size }, Arrivals::AsNeeded) => {
                self.run_epochs(flow, &steps, batch_size).await
            }
            (Sink::Batches { .. }, _) => {
                Err(Error::Settings("requests can't end in batches".into()))
            }
            (Sink::Table(sink), _) => self.run_table(flow, &steps, sink).await,
            (Sink::Rows, Arrivals::AsNeeded) => self.run_rows(flow, &steps).await,
            (Sink::Rows, Arrivals::Preloaded) => self.run_preloaded(flow, &steps).await,
            (Sink::Chunks, _) if live::is_streamed(flow) => self.run_live(flow, &steps).await,
            (Sink::Rows | Sink::Chunks, _) => self.run_requests(flow, &steps).await,
        }?;
        run.titles = steps.chain.titles();
        Ok(run)
    }

    pub(crate) fn notices(&self) -> &Notices {
        &self.0.notices
    }

    pub(crate) fn resources(&self) -> &Arc<Resources> {
        &self.0.resources
    }

    pub(crate) fn has_workers(&self) -> bool {
        self.0.addresses.count() > 0
    }

    async fn pool(&self) -> Result<&Arc<Pool>> {
        let Shared { placement, addresses, resources, notices, warm, pool, .. } = &*self.0;
        pool.get_or_try_init(|| Pool::start(placement, addresses, resources, notices, warm)).await
    }
}

/// Reads all of a flow's rows, and checks that its SQL fits them.
async fn read_input(flow: &Flow, steps: &LoadedSteps) -> Result<Manifest> {
    let manifest = input_rows(flow, steps).await?;
    if steps.chain.stages.iter().any(|stage| stage.sql().is_some()) {
        let no_rows = manifest.rows().slice(0, 0);
        Outline::of(&Piece::new(&steps.chain, no_rows, 1, Ending::Results(None)))?;
    }
    Ok(manifest)
}

async fn input_rows(flow: &Flow, steps: &LoadedSteps) -> Result<Manifest> {
    let most = flow.source.limit.map_or(usize::MAX, |rows| rows as usize);
    if let Input::Rows(rows) = &flow.source.input {
        return Ok(rows.head(most));
    }
    let input = flow.source.input.clone();
    let columns = steps.columns().clone();
    blocking(move || read_rows(&input, &columns, most)).await
}
