//! Fills the eager cache, from which later runs over the same rows replay their first decoding.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::exec_datafusion_err;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pipeline_audio::Features;
use pipeline_flow::{Flow, Sink};
use pipeline_runtime::scheduler::{Demand, Policy, Repeats, Task};
use uuid::Uuid;

use super::delivery::CachedPart;
use super::pieces::Assignment;
use super::planner::{Ending, Piece};
use super::report::Report;
use super::{Engine, LoadedSteps, read_input};
use crate::chain::Chain;
use crate::cluster::Running;
use crate::columns::slices;
use crate::error::{Error, Result};
use crate::schedule::{Schedule, Share};
use crate::step::node::Plan;
use crate::steps::cache::{CacheFill, CacheKey, CacheLimits};
use crate::steps::control::{Command, parse_reply};

/// One engine's eager cache, as its client knows it.
pub(super) struct Cache {
    rows: RecordBatch,
    features: Option<Features>,
    /// Whether the parts are the shares of an epoch, and not pieces.
    is_in_shares: bool,
    /// How the rows were cut, if the parts are pieces.
    pub(super) demand: Demand,
    pub(super) parts: Vec<CachedPart>,
    bytes: u64,
    plans: Vec<Plan>,
    /// The cache lives as long as these commands. The mutex only makes an engine `Sync`.
    _holds: Mutex<Vec<Running>>,
}

/// A filled eager cache.
#[derive(Clone)]
pub struct Fill(Arc<Cache>);

impl Fill {
    /// Its size over all workers.
    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// What filling it took.
    ///
    /// # Errors
    /// If a worker's metrics don't arrive.
    pub async fn report(&self) -> Result<Report> {
        Report::default().finish(None, &self.0.plans, &[]).await
    }
}

impl Engine {
    /// Decodes what a flow's first step needs, and keeps it where it was decoded. Later runs of the
    /// flow, over the same rows, replay it. An engine keeps one cache, until it is dropped.
    ///
    /// # Errors
    /// If there is nothing to decode, the cache would not fit, or a worker fails.
    pub async fn fill(&self, flow: &Flow) -> Result<Fill> {
        let steps = self.load(flow).await?;
        let manifest = read_input(flow, &steps).await?;
        self.filled_cache(flow, &steps, manifest.rows()).await.map(Fill)
    }

    /// The cache, if it was filled for this flow.
    pub(super) async fn cache_of(
        &self,
        flow: &Flow,
        steps: &LoadedSteps,
        rows: &RecordBatch,
    ) -> Option<Arc<Cache>> {
        self.0.cache.lock().await.clone().filter(|cache| {
            cache.features.as_ref() == steps.first_features()
                && cache.is_in_shares == matches!(flow.sink, Sink::Batches { .. })
                && cache.rows.schema_ref() == rows.schema_ref()
                && cache
                    .rows
                    .columns()
                    .iter()
                    .zip(rows.columns())
                    .all(|(a, b)| Arc::ptr_eq(a, b) || a == b)
        })
    }

    pub(super) async fn filled_cache(
        &self,
        flow: &Flow,
        steps: &LoadedSteps,
        rows: &RecordBatch,
    ) -> Result<Arc<Cache>> {
        if let Some(cache) = self.cache_of(flow, steps, rows).await {
            return Ok(cache);
        }
        let mut kept = self.0.cache.lock().await;
        *kept = None;
        Ok(Arc::clone(kept.insert(Arc::new(self.new_cache(flow, &steps.chain, rows).await?))))
    }

    async fn new_cache(&self, flow: &Flow, chain: &Chain, rows: &RecordBatch) -> Result<Cache> {
        let features = chain.first_features().cloned();
        if features.is_none() {
            return Err(Error::Settings(
                "the first step takes no audio, so there is nothing to cache".into(),
            ));
        }
        let decoding = Arc::new(chain.with_only(chain.first_reading()));
        let id = Uuid::new_v4().to_string();
        let workers = self.share_workers(chain).await?;
        let links = self.pool().await?.links(workers.iter().copied());
        let holds =
            links.iter().map(|(_, link)| link.start::<()>(Command::Hold { id: id.clone() }, None));
        let holds = try_join_all(holds).await.map_err(Error::from_engine)?;
        let room = self.room_for_each(&chain.sites[0]).await?;
        let asked = self.placement().cache_limit;
        let limits = CacheLimits {
            rows: rows.num_rows(),
            bytes: asked.unwrap_or(room * workers.len() as u64),
            bytes_each: asked.unwrap_or(room),
        };

        let mut demand = Demand::THREADS;
        let mut pieces = Vec::new();
        let mut add = |rows, batch_size, policy| {
            let key = CacheKey { id: id.clone(), part: pieces.len() as u32 };
            let ending = Ending::Cache(Arc::new(CacheFill { key: key.clone(), limits }));
            pieces.push((key, Piece::new(&decoding, rows, batch_size, ending), policy));
        };
        if let Sink::Batches { batch_size } = flow.sink {
            for (index, &worker) in workers.iter().enumerate() {
                let share = Share { index: index as u32, count: workers.len() as u32 };
                let batch_size =
                    Schedule::one_pass(rows.num_rows(), batch_size).for_share(share).batch_size;
                add(
                    share.of(rows).map_err(Error::from_engine)?,
                    batch_size,
                    Policy::Pinned(worker),
                );
            }
        } else {
            demand = self.demand_of(chain, rows.num_rows()).await?;
            for piece in slices(rows.clone(), demand.rows) {
                add(piece, self.batch_size(chain), Policy::Balanced);
            }
        }
        let fills = Vec::from_iter(
            pieces
                .into_iter()
                .map(|(key, piece, policy)| self.fill_part(key, piece, policy, demand)),
        );
        let at_once = self.capacity(&decoding, demand).await?;
        let filled: Vec<_> = stream::iter(fills).buffered(at_once).try_collect().await?;

        let bytes = filled.iter().map(|(_, bytes, _)| bytes).sum();
        if bytes > limits.bytes {
            return Err(Error::from_engine(limits.too_large(bytes, rows.num_rows())));
        }
        let (parts, plans) = filled.into_iter().map(|(part, _, plan)| (part, plan)).unzip();
        Ok(Cache {
            rows: rows.clone(),
            features,
            is_in_shares: matches!(flow.sink, Sink::Batches { .. }),
            demand,
            parts,
            bytes,
            plans,
            _holds: Mutex::new(holds.into_iter().map(|((), running)| running).collect()),
        })
    }

    /// Returns the part, its size, and the plan that filled it.
    async fn fill_part(
        &self,
        key: CacheKey,
        piece: Piece,
        policy: Policy,
        demand: Demand,
    ) -> Result<(CachedPart, u64, Plan)> {
        let key = &key;
        let piece = &piece;
        let attempt = |assignment: Assignment| async move {
            let Running { plan, stream } = assignment.start(piece)?;
            let replies: Vec<_> = stream.try_collect().await?;
            let reply =
                replies.first().ok_or_else(|| exec_datafusion_err!("a worker did not answer"))?;
            let (worker, holder) = assignment.first_slot();
            Ok((
                CachedPart { key: key.clone(), worker, holder: Arc::clone(holder) },
                parse_reply(reply)?,
                plan,
            ))
        };
        let usual = self.task(&piece.chain, piece.rows.num_rows(), demand);
        // A copy of a late piece would take room in the cache too.
        let repeats = usual.repeats.min(Repeats::AfterFailure);
        self.schedule(Task { policy, repeats, ..usual }, attempt).await
    }
}
