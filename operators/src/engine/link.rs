//! The way to one process that work can be given to, and the commands that it answers.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result as PlanResult;
use futures::TryStreamExt;
use serde::de::DeserializeOwned;

use crate::cluster::{Connection, Running, start_plan};
use crate::error::{Error, Result};
use crate::resources::Resources;
use crate::step::AnyStep;
use crate::steps::control::{Command, parse_reply};

/// A worker that is reached again has a new link, since it may have lost its caches.
pub(crate) struct Link {
    /// `None` for the client itself.
    pub(super) connection: Option<Connection>,
    /// The client's.
    pub(super) resources: Arc<Resources>,
}

impl Link {
    pub(super) fn new(connection: Option<Connection>, resources: Arc<Resources>) -> Arc<Self> {
        Arc::new(Self { connection, resources })
    }

    /// `None` for the client itself.
    pub(super) fn address(&self) -> Option<String> {
        self.connection.as_ref().map(Connection::address)
    }

    /// Gives a command, and returns its first reply. The command lasts as long as the plan.
    pub(super) async fn start<T: DeserializeOwned>(
        &self,
        command: Command,
        rows: Option<RecordBatch>,
    ) -> PlanResult<(T, Running)> {
        let rows = rows.unwrap_or_else(|| RecordBatch::new_empty(Arc::new(Schema::empty())));
        let step: AnyStep = Arc::new(command);
        let mut running = start_plan(&self.resources, rows, [(self.connection.as_ref(), step)])?;
        let reply = running.stream.try_next().await?;
        let reply = reply.ok_or_else(|| exec_datafusion_err!("a worker did not answer"))?;
        Ok((parse_reply(&reply)?, running))
    }

    /// Gives a command that has one reply.
    pub(super) async fn ask<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        Ok(self.start(command, None).await.map_err(Error::from_engine)?.0)
    }
}
