//! The cluster. This is the only module that knows `datafusion-distributed`.

mod access;
mod channels;
mod children;
mod codec;
mod owner;
mod planning;
mod worker;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion_distributed::DistributedExt;
use pipeline_datasets::storage::Storage;
use url::Url;

use self::channels::Channels;
pub use self::channels::Credentials;
pub(crate) use self::channels::Unusable;
pub(crate) use self::children::Children;
pub use self::worker::{Worker, WorkerOptions};
use crate::error::{Error, Result};
use crate::nodes::Node;
use crate::nodes::control::Command;
use crate::placement::Placement;
use crate::runtime::Resources;

/// Plans are not a stable format, so a client and its workers must be the same release.
/// The last number goes up whenever a node's settings or replies change.
const VERSION: &str = concat!("pipeline ", env!("CARGO_PKG_VERSION"), ", protocol 7");

/// Running `pipeline worker` processes. Clones share their connections.
#[derive(Clone)]
pub struct Cluster(Arc<Inner>);

struct Inner {
    /// Each task's worker.
    tasks: Vec<Url>,
    session: SessionState,
    channels: Channels,
    children: Option<Arc<Children>>,
}

impl Cluster {
    /// Connects to running workers, given as `http://host:port` or `host:port`.
    /// `token` is the secret that they were started with. One that has none serves only the user
    /// who started it.
    ///
    /// # Errors
    /// Names a worker that can't be reached, refuses the token or is another version.
    pub async fn connect(urls: &[impl AsRef<str>], token: Option<&str>) -> Result<Self> {
        Self::connect_with(urls, &Credentials { token: token.map(String::from), authority: None })
            .await
    }

    /// [`Cluster::connect`], for workers whose `https://` certificates need an authority of your own.
    ///
    /// # Errors
    /// Also if a certificate is not valid.
    pub async fn connect_with(urls: &[impl AsRef<str>], credentials: &Credentials) -> Result<Self> {
        Ok(Self::open(urls, credentials, None).await?)
    }

    /// Starts `workers` copies of `program`, the `pipeline` command, on loopback.
    /// They stop when the last clone is dropped, or when this process dies in any way.
    ///
    /// # Errors
    /// If a worker fails to start.
    pub async fn spawn(program: &Path, workers: usize, threads_each: usize) -> Result<Self> {
        let (children, urls, credentials) = Children::start(program, workers, threads_each).await?;
        Ok(Self::open(&urls, &credentials, Some(children)).await?)
    }

    /// Makes each worker's present memory its peak, so that earlier jobs don't count toward it.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn reset_peak_memory(&self) -> Result<()> {
        let placement =
            Placement::new(Some(self.clone()), Resources::new(Some(1), Storage::default())?);
        let reset = async {
            placement
                .ask::<()>(Node::<Command>::plan(Command::ResetPeakMemory, None)?)
                .await?
                .finish()
                .await
        };
        reset.await.map(drop).map_err(Error::from_engine)
    }

    pub(crate) async fn open(
        urls: &[impl AsRef<str>],
        credentials: &Credentials,
        children: Option<Children>,
    ) -> std::result::Result<Self, Unusable> {
        let tasks = urls.iter().map(|url| channels::parse_url(url.as_ref()));
        let tasks = tasks.collect::<Result<Vec<_>>>()?;
        let channels = Channels::connect(&tasks, credentials).await?;
        Ok(Self::over(tasks, channels, children.map(Arc::new))?)
    }

    #[doc(hidden)]
    pub fn worker_count(&self) -> usize {
        self.0.tasks.chunk_by(|a, b| a == b).count()
    }

    /// Some of its workers, by index.
    #[doc(hidden)]
    pub fn only(&self, workers: &[usize]) -> Result<Self> {
        let all: Vec<&Url> = self.0.tasks.chunk_by(|a, b| a == b).map(|same| &same[0]).collect();
        let tasks = workers.iter().filter_map(|&index| all.get(index).copied().cloned());
        Self::over(tasks.collect(), self.0.channels.clone(), self.0.children.clone())
    }

    fn over(
        mut tasks: Vec<Url>,
        channels: Channels,
        children: Option<Arc<Children>>,
    ) -> Result<Self> {
        match &tasks[..] {
            [] => return Err(Error::Settings("a cluster needs at least one worker".into())),
            // The planner would run a stage of one task on the client.
            [only] => tasks.push(only.clone()),
            _ => {}
        }
        let config = planning::client_config(tasks.clone()).map_err(Error::from_engine)?;
        let session = SessionStateBuilder::new()
            .with_config(config.with_distributed_channel_resolver(channels.clone()))
            .build();
        Ok(Self(Arc::new(Inner { tasks, session, channels, children })))
    }

    pub(crate) fn task_workers(&self) -> Vec<String> {
        self.0.tasks.iter().map(channels::address).collect()
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.task_workers()).finish()
    }
}
