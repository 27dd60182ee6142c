//! Models run in child processes, which stay loaded and serve every plan in this process.
//!
//! ```text
//! Infer ─┐                              ┌─ replica: pipeline-models
//! Infer ─┼─ queue ─ batches ─ dispatch ─┼─ replica: …
//! Infer ─┘    ▲                         └─ or Python, with runner/
//!             └──── rows to try again ─────┘
//! ```

mod clock;
mod code;
mod columns;
mod dispatch;
mod encoders;
pub mod host;
mod output;
pub mod pickle;
mod process;
mod queue;
mod replica;
mod sent_code;
mod served;
mod sink;
pub mod spool;
mod state;
#[cfg(test)]
mod testing;
mod tracebacks;
mod trial;

use std::cmp::Reverse;
use std::io::{Error, Result};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pipeline_stage::ModelSpec;

pub use self::code::{check_code, is_code_change};
pub use self::columns::{OutputColumns, Unpacker, data_type};
pub use self::output::RowOutput;
pub use self::queue::{Burst, QueuedRow, is_shape_column, shape_of};
pub use self::replica::ModelUsage;
pub use self::sent_code::CodeBundle;
use self::sent_code::SentCode;
pub use self::served::ServedModel;
pub use self::sink::{Delivery, Route, Sink};
pub use self::tracebacks::Causes;
use self::tracebacks::Listeners;

/// An unused model is unloaded after this long.
const KEPT_IDLE: Duration = Duration::from_secs(600);
/// It goes after this long if another is to be loaded. Any sooner, it may be a part of the same job.
const KEPT_BESIDE_ANOTHER: Duration = Duration::from_secs(30);
/// However lately they were used, no more unused models than this stay when another is loaded.
const MOST_IDLE: usize = 8;

struct Entry {
    spec: ModelSpec,
    served: Arc<ServedModel>,
    last_used: Instant,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.served) > 1
    }
}

/// The loaded models of one process.
#[derive(Default)]
pub struct Models {
    loaded: Mutex<Vec<Entry>>,
    /// The only ones that may be loaded, if there is such a list.
    allowed: Option<Vec<String>>,
    /// Whether it refuses the functions and classes that clients send.
    refuses_code: bool,
    /// What clients have sent.
    pub sent_code: SentCode,
    /// The commands that hear of these models' tracebacks.
    pub listeners: Arc<Listeners>,
}

impl std::fmt::Debug for Models {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Models")
    }
}

impl Models {
    /// A pool that refuses any model but the `allowed` ones, if those are given.
    pub fn only(allowed: Option<Vec<String>>) -> Self {
        Self { allowed, ..Self::default() }
    }

    /// The same pool, but that it runs no code that a client sends.
    #[must_use]
    pub fn refusing_code(self) -> Self {
        Self { refuses_code: true, ..self }
    }

    fn check_allowed(&self, spec: &ModelSpec) -> Result<()> {
        let name = &spec.name;
        let cause = match (&spec.code, &self.allowed) {
            (Some(_), _) if self.refuses_code => {
                format!(
                    "it was not started with --allow-code, so it won't run {name} from a script"
                )
            }
            (None, Some(allowed)) if !allowed.contains(name) => {
                format!("it was not started with --allow-model {name}")
            }
            _ => return Ok(()),
        };
        Err(Error::other(cause))
    }

    /// The model, which starts loading if it has not. Its replicas share `threads`.
    pub fn get(&self, spec: &ModelSpec, threads: usize) -> Result<Arc<ServedModel>> {
        self.check_allowed(spec)?;
        let mut loaded = self.loaded.lock();
        loaded.retain(|entry| !entry.served.is_spent());
        if let Some(entry) = loaded.iter_mut().find(|entry| entry.spec == *spec) {
            entry.last_used = Instant::now();
            return Ok(Arc::clone(&entry.served));
        }
        unload(&mut loaded, KEPT_BESIDE_ANOTHER);
        unload_least_recent(&mut loaded);
        let spec = self.sent_code.complete(spec)?;
        let served =
            Arc::new(ServedModel::start(spec.clone(), threads, Arc::clone(&self.listeners))?);
        loaded.push(Entry { spec, served: Arc::clone(&served), last_used: Instant::now() });
        Ok(served)
    }

    /// The model, unless it has been unloaded.
    pub fn if_loaded(&self, spec: &ModelSpec) -> Option<Arc<ServedModel>> {
        let loaded = self.loaded.lock();
        loaded.iter().find(|entry| entry.spec == *spec).map(|entry| Arc::clone(&entry.served))
    }

    /// Forgets those of these models that would now load differently, and unloads the idle functions
    /// that they replace. A command calls this as it starts. Whoever is using a stale model keeps it
    /// until their piece is done.
    pub fn forget_stale(&self, specs: &[ModelSpec]) {
        let is_stale =
            |entry: &Entry| specs.contains(&entry.spec) && entry.served.is_stale(&entry.spec);
        let is_needless = |entry: &Entry| is_replaced(&entry.spec, specs) && !entry.is_in_use();
        self.loaded.lock().retain(|entry| !is_stale(entry) && !is_needless(entry));
    }

    /// Unloads these, unless something is using them.
    pub fn unload(&self, specs: &[ModelSpec]) {
        self.loaded.lock().retain(|entry| !specs.contains(&entry.spec) || entry.is_in_use());
    }

    /// Unloads models that have long been unused, until the future is dropped.
    pub async fn sweep(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(KEPT_BESIDE_ANOTHER / 2).await;
            unload(&mut self.loaded.lock(), KEPT_IDLE);
        }
    }
}

/// Whether `old` is code that has been defined anew among `specs`, as in a notebook's cell.
pub fn is_replaced(old: &ModelSpec, specs: &[ModelSpec]) -> bool {
    let is_namesake = |spec: &ModelSpec| spec.code.is_some() && spec.name == old.name;
    old.code.is_some() && specs.iter().any(is_namesake) && !specs.contains(old)
}

fn unload(loaded: &mut Vec<Entry>, idle_for: Duration) {
    loaded.retain_mut(|entry| {
        if entry.is_in_use() {
            entry.last_used = Instant::now();
        }
        entry.last_used.elapsed() < idle_for
    });
}

fn unload_least_recent(loaded: &mut Vec<Entry>) {
    loaded.sort_by_key(|entry| Reverse(entry.last_used));
    let mut idle = 0;
    loaded.retain(|entry| {
        idle += usize::from(!entry.is_in_use());
        entry.is_in_use() || idle <= MOST_IDLE
    });
}
