//! Threads for work that waits on storage.

use datafusion::common::runtime::SpawnedTask;
pub(crate) use pipeline_datasets::threads::map_on_threads;

use crate::error::{Error, Result};

/// Runs `work` off the async runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let joined = SpawnedTask::spawn_blocking(work).join_unwind().await;
    joined.map_err(|error| Error::Execution(error.to_string()))?
}
