//! The workers that a benchmark of models is to use.

use std::path::Path;

use anyhow::Result;
use pipeline_operators::{Cluster, Credentials};

/// Running ones if there are `urls`, and otherwise `count` new ones on this machine.
pub struct Workers {
    /// How many to start.
    pub count: usize,
    /// Where the running ones are.
    pub urls: Vec<String>,
    /// What those are reached with.
    pub credentials: Credentials,
}

impl Workers {
    /// `program` is the `pipeline` command. New workers divide the `threads` among them.
    pub(crate) async fn start(
        &self,
        program: &Path,
        threads: Option<usize>,
    ) -> Result<Option<Cluster>> {
        let threads = threads.unwrap_or(std::thread::available_parallelism()?.get());
        Ok(match self.count {
            _ if !self.urls.is_empty() => {
                Some(Cluster::connect_with(&self.urls, &self.credentials).await?)
            }
            0 => None,
            count => Some(Cluster::spawn(program, count, threads.div_ceil(count)).await?),
        })
    }
}
