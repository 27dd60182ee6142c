//! What steps use of the process that they run in.

use std::collections::HashMap;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use pipeline_datasets::storage::Storage;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};
use crate::layout::FeatureView;
use pipeline_runtime::budget::BUDGET;
use pipeline_runtime::buffers::Pool;
use pipeline_runtime::models::Models;
use pipeline_runtime::models::spool::Spools;

const MAX_THREADS: usize = 1024;
/// About one batch of 32 ten-second clips for each thread, with what it is made from.
pub(crate) const PREFETCH_BYTES_PER_THREAD: usize = 24 << 20;
/// The decode threads share this for files and samples that they hold whole.
const HELD_BYTES: usize = 32 << 20;
/// A thread's share is enough for a stream's blocks, and at most for 40 s at 48 kHz.
const HELD_BYTES_PER_THREAD: RangeInclusive<usize> = 512 << 10..=8 << 20;
/// What a pool keeps while the budget is full. That of batches keeps three times this: one part.
const IDLE_BYTES: usize = 8 << 20;

/// Shared by all the plans of one engine, or of one worker, as a session extension.
pub(crate) struct Resources {
    pub(crate) pool: ThreadPool,
    pub(crate) file_buffers: Arc<Pool<u8>>,
    pub(crate) row_buffers: Arc<Pool<f32>>,
    pub(crate) batch_buffers: Arc<Pool<f32>>,
    pub(crate) storage: Storage,
    pub(crate) models: Arc<Models>,
    pub(crate) spools: Spools,
    pub(crate) caches: Mutex<HashMap<String, Arc<CacheStore>>>,
}

/// What one process holds of one eager cache.
#[derive(Default)]
pub(crate) struct CacheStore {
    /// The rows of each part, in order. Every batch of a part but its last has the same number.
    pub(crate) parts: Mutex<HashMap<u32, Arc<[Arc<FeatureView>]>>>,
    pub(crate) bytes: AtomicU64,
}

impl Resources {
    /// With no `threads`, there is one for each core.
    pub(crate) fn new(
        threads: Option<usize>,
        storage: Storage,
        models: impl Into<Arc<Models>>,
    ) -> Result<Arc<Self>> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Settings(format!(
                "threads must be from 1 to {MAX_THREADS}, not {threads}"
            )));
        }
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("decode-{index}"))
            // By default a panic aborts the process. This way it drops its ticket, which fails the plan.
            .panic_handler(drop)
            .build()
            .map_err(|error| Error::Execution(format!("can't start {threads} threads: {error}")))?;
        let kept = threads * PREFETCH_BYTES_PER_THREAD;
        Ok(Arc::new(Self {
            pool,
            file_buffers: Pool::new(kept),
            row_buffers: Pool::new(kept),
            batch_buffers: Pool::new(2 * kept),
            storage,
            models: models.into(),
            caches: Mutex::default(),
            spools: Spools::default(),
        }))
    }

    pub(crate) fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// A clip whose file, samples or features are larger than this is streamed.
    pub(crate) fn short_clip_bytes(&self) -> usize {
        (HELD_BYTES / self.threads())
            .clamp(*HELD_BYTES_PER_THREAD.start(), *HELD_BYTES_PER_THREAD.end())
    }

    /// Frees the buffers that short clips left behind, if long ones have taken their room.
    pub(crate) fn free_idle_buffers_if_short(&self) {
        let idle = self.file_buffers.free_bytes()
            + self.row_buffers.free_bytes()
            + self.batch_buffers.free_bytes();
        if !BUDGET.has_room_for(idle) {
            self.file_buffers.trim(IDLE_BYTES);
            self.row_buffers.trim(IDLE_BYTES);
            self.batch_buffers.trim(3 * IDLE_BYTES);
        }
    }

    pub(crate) fn default_prefetch_bytes(&self) -> usize {
        self.threads() * PREFETCH_BYTES_PER_THREAD
    }
}
