//! A training loop's view of a flow: one rank's batches, epoch after epoch, from any place.
//!
//! ```text
//! Dataset ─ plan an epoch (order, augment) ─ a flow, with those batches listed ─ Feed
//! ```

mod augment;
mod dataset;
mod feed;
mod order;
mod random;
mod seconds;
mod verdict;

use std::sync::Arc;

use tokio::task::JoinHandle;

pub use self::augment::Augment;
pub use self::dataset::{Dataset, Settings};
use self::feed::Feed;
pub use self::feed::{Delivery, Notice, Position};
pub use self::order::Batching;
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result};
use pipeline_flow::{Decoding, Placement};

/// The next epoch starts when this one has so few batches left, which are then made already.
const BATCHES_LEFT_AT_HANDOVER: usize = 2;

/// The threads, workers and cache that serve a dataset. It needs a tokio runtime.
pub struct Loader {
    dataset: Arc<Dataset>,
    engine: Engine,
    feed: Option<Feed>,
    ahead: Option<Ahead>,
}

struct Ahead {
    epoch: u64,
    feed: JoinHandle<Result<Feed>>,
}

impl Drop for Ahead {
    fn drop(&mut self) {
        self.feed.abort();
    }
}

impl Loader {
    /// Reaches the workers and, if eager, fills the cache. `on_notice` hears of lost workers.
    pub async fn start(
        dataset: Arc<Dataset>,
        on_notice: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Self> {
        let settings = dataset.settings();
        let mut placement = Placement::new(settings.workers.clone());
        placement.cache_limit = settings.cache_limit;
        placement.mode.decoding = if settings.is_eager { Decoding::Eager } else { Decoding::Lazy };
        let options = EngineOptions { on_notice: Arc::new(on_notice), ..EngineOptions::default() };
        let engine = Engine::with_options(placement, options)?;
        engine.connect().await?;
        if settings.is_eager {
            engine.fill(&dataset.flow(&[], None)).await?;
        }
        Ok(Self { dataset, engine, feed: None, ahead: None })
    }

    /// Leaves the epoch under way, and goes to `position`. Nothing before it is decoded.
    pub async fn seek(&mut self, position: Position) -> Result<()> {
        self.feed = None;
        let is_wanted = |ahead: &Ahead| position == Position::start_of(ahead.epoch);
        self.feed = Some(match self.ahead.take().filter(is_wanted) {
            Some(mut ahead) => (&mut ahead.feed).await.map_err(lost)??,
            None => self.open(position).await?,
        });
        Ok(())
    }

    /// The epoch's next batch, and what its user should hear of the rows up to there.
    pub async fn next(&mut self) -> Result<(Option<Delivery>, Vec<Notice>)> {
        let Some(feed) = &mut self.feed else { return Ok((None, Vec::new())) };
        let delivery = feed.next().await?;
        let (notices, epoch) = (feed.take_notices(), feed.epoch().wrapping_add(1));
        if feed.batches_left() <= BATCHES_LEFT_AT_HANDOVER && self.ahead.is_none() {
            let feed = tokio::spawn(self.open(Position::start_of(epoch)));
            self.ahead = Some(Ahead { epoch, feed });
        }
        Ok((delivery, notices))
    }

    /// Cancels all work. An eager cache stays.
    pub fn stop(&mut self) {
        (self.feed, self.ahead) = (None, None);
    }

    fn open(&self, position: Position) -> impl Future<Output = Result<Feed>> + Send + use<> {
        Feed::open(Arc::clone(&self.dataset), self.engine.clone(), position)
    }
}

/// Runs work that blocks or is long, where it holds up no other.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(lost)?
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::Execution(cause.to_string())
}
