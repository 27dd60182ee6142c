//! Keeps loaded models and started workers from one engine to the next.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use pipeline_flow::Credentials;
use pipeline_runtime::models::Models;

use crate::cluster::Children;
use crate::error::Result;

/// The processes that engines leave running for later ones, through [`EngineOptions::warm`].
///
/// It keeps the client's models and the new workers of the latest placement that had any. Dropping
/// it stops them, once no engine is using them. It needs no runtime, and has no thread of its own.
///
/// [`EngineOptions::warm`]: crate::EngineOptions::warm
#[derive(Default)]
pub struct WarmPool {
    models: Mutex<Option<(Setup, Arc<Models>)>>,
    workers: Mutex<Option<(Setup, Arc<StartedWorkers>)>>,
}

/// What processes were started with. They are used again only where new ones would be the same.
#[derive(PartialEq)]
struct Setup {
    workers: usize,
    threads: Option<usize>,
    folder: Option<PathBuf>,
    environment: Vec<(OsString, OsString)>,
}

impl Setup {
    fn now(workers: usize, threads: Option<usize>) -> Self {
        let mut environment = Vec::from_iter(std::env::vars_os());
        environment.sort();
        Self { workers, threads, folder: std::env::current_dir().ok(), environment }
    }
}

/// Workers on this machine, and the way to them.
pub(super) struct StartedWorkers {
    children: Mutex<Children>,
    pub(super) addresses: Vec<String>,
    pub(super) credentials: Credentials,
}

impl WarmPool {
    /// The models of a client that has so many threads.
    pub(super) fn models(&self, threads: Option<usize>) -> Arc<Models> {
        let setup = Setup::now(0, threads);
        let mut kept = self.models.lock();
        kept.take_if(|(known, _)| *known != setup);
        Arc::clone(&kept.get_or_insert_with(|| (setup, Arc::default())).1)
    }

    /// Starts the workers, unless they are all running.
    pub(super) async fn workers(
        &self,
        program: &Path,
        count: usize,
        threads_each: usize,
    ) -> Result<Arc<StartedWorkers>> {
        let setup = Setup::now(count, Some(threads_each));
        if let Some(workers) = self.running_workers(&setup) {
            return Ok(workers);
        }
        let (children, addresses, credentials) =
            Children::start(program, count, threads_each).await?;
        let workers =
            Arc::new(StartedWorkers { children: children.into(), addresses, credentials });
        *self.workers.lock() = Some((setup, Arc::clone(&workers)));
        Ok(workers)
    }

    /// Any others are stopped, so that their memory is free before new ones ask for it.
    fn running_workers(&self, setup: &Setup) -> Option<Arc<StartedWorkers>> {
        let mut kept = self.workers.lock();
        kept.take_if(|(known, workers)| known != setup || !workers.children.lock().are_running());
        kept.as_ref().map(|(_, workers)| Arc::clone(workers))
    }
}
