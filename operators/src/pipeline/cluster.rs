//! Workers that several pipelines can share.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use pipeline_flow::{Credentials, Placement, Workers};

use crate::cluster::Children;
use crate::engine::Engine;
use crate::error::Result;

/// Running `pipeline worker` processes, all of which have been reached.
#[derive(Clone)]
pub struct Cluster {
    urls: Vec<String>,
    credentials: Credentials,
    _children: Option<Arc<Children>>,
}

impl Cluster {
    /// Connects to running workers, given as `http://host:port` or `host:port`.
    /// `token` is the secret that they were started with. One that has none serves only the user
    /// who started it.
    ///
    /// # Errors
    /// Names a worker that can't be reached, refuses the token or is another version.
    pub async fn connect(urls: &[impl AsRef<str>], token: Option<&str>) -> Result<Self> {
        Self::connect_with(urls, &Credentials::with_token(token.map(String::from))).await
    }

    /// [`Cluster::connect`], for workers whose `https://` certificates need an authority of your own.
    ///
    /// # Errors
    /// Also if a certificate is not valid.
    pub async fn connect_with(urls: &[impl AsRef<str>], credentials: &Credentials) -> Result<Self> {
        let urls = urls.iter().map(|url| url.as_ref().into()).collect();
        let cluster = Self { urls, credentials: credentials.clone(), _children: None };
        cluster.engine()?.connect().await?;
        Ok(cluster)
    }

    /// Starts `workers` copies of `program`, the `pipeline` command, on loopback.
    /// They stop when the last clone is dropped, or when this process dies in any way.
    ///
    /// # Errors
    /// If a worker fails to start.
    pub async fn spawn(program: &Path, workers: usize, threads_each: usize) -> Result<Self> {
        let (children, urls, credentials) = Children::start(program, workers, threads_each).await?;
        Ok(Self {
            _children: Some(Arc::new(children)),
            ..Self::connect_with(&urls, &credentials).await?
        })
    }

    /// Makes each worker's present memory its peak, so that earlier jobs don't count toward it.
    ///
    /// # Errors
    /// If a worker fails.
    pub async fn reset_peak_memory(&self) -> Result<()> {
        self.engine()?.reset_peak_memory().await
    }

    /// These workers, for a [`Placement`] or a [`Job`](crate::Job). Keep the cluster while they are used.
    pub fn workers(&self) -> Workers {
        Workers::Running { urls: self.urls.clone(), credentials: self.credentials.clone() }
    }

    fn engine(&self) -> Result<Engine> {
        Engine::new(Placement {
            client_threads: Some(1),
            fails_fast: true,
            ..Placement::new(self.workers())
        })
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.urls).finish()
    }
}
