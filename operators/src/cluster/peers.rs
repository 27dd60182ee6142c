//! A worker's connections to the other workers whose rows it reads.
//!
//! It presents its own token, which is the one that their client gave to all of them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion_distributed::{ChannelResolver, WorkerChannel};
use parking_lot::Mutex;
use url::Url;

use super::collect::Collect;
use super::connection::{Connection, parse_url};
use crate::error::{Error, UNREACHABLE_PEER};

pub(super) struct Peers {
    token: Option<String>,
    /// A connection that breaks is made again when it is next used.
    open: Mutex<HashMap<Url, Connection>>,
}

impl Peers {
    pub(super) fn new(token: Option<String>) -> Self {
        Self { token, open: Mutex::default() }
    }

    async fn connection(&self, url: &Url, authority: &Option<String>) -> Result<Connection> {
        let known = self.open.lock().get(url).cloned();
        if let Some(known) = known.filter(|known| known.authority == *authority) {
            return Ok(known);
        }
        let dialled = Connection::dial(url.clone(), self.token.as_deref(), authority.clone()).await;
        let connection = dialled.map_err(|unusable| {
            exec_datafusion_err!("{UNREACHABLE_PEER} ({})", Error::from(unusable))
        })?;
        self.open.lock().insert(url.clone(), connection.clone());
        Ok(connection)
    }
}

/// Lets one plan reach the one worker that it names.
#[derive(Clone)]
pub(super) struct PeerResolver {
    peers: Arc<Peers>,
    allowed: Arc<OnceLock<Collect>>,
}

impl PeerResolver {
    pub(super) fn new(peers: Arc<Peers>) -> Self {
        Self { peers, allowed: Arc::default() }
    }

    pub(super) fn allow(&self, collect: &Collect) {
        _ = self.allowed.set(collect.clone());
    }
}

#[async_trait]
impl ChannelResolver for PeerResolver {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let is_named =
            |collect: &&Collect| parse_url(&collect.worker).is_ok_and(|named| named == *url);
        match self.allowed.get().filter(is_named) {
            Some(collect) => Ok(self.peers.connection(url, &collect.authority).await?.client()),
            None => exec_err!("{url} is no part of this plan"),
        }
    }
}
