//! The server that `pipeline worker` runs.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result as PlanResult;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion_distributed::{
    DistributedExt, DistributedTaskContext, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
    WorkerQueryContext,
};
use futures::channel::mpsc;
use pipeline_datasets::storage::Storage;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::codegen::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use super::VERSION;
use super::access::{Access, NOT_THE_OWNER};
use super::channels::{read_pem, root_cause};
use super::codec::{Codec, WORKER_NODES};
use crate::error::{Error, Result};
use crate::models::Models;
use crate::runtime::Resources;
use crate::schedule::Share;

/// A worker doesn't ping its clients, since one that is paused can't answer. It has the system
/// probe them instead, which finds a host that is gone after about a quarter of an hour.
const PROBE_INTERVAL: Duration = Duration::from_secs(90);

/// How a [`Worker`] runs, and for whom.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// Decode threads; one for each core if `None`.
    pub threads: Option<usize>,
    /// A secret that clients must present. Required off loopback, and on systems other than Linux.
    /// With none, it serves only the user who owns this process.
    pub token: Option<String>,
    /// The only folders and `s3://` prefixes that it reads and writes, if any are given.
    /// Required off loopback.
    pub allowed_paths: Vec<PathBuf>,
    /// The only models that it runs, if any are given or if there are `allowed_paths`.
    pub allowed_models: Vec<String>,
    /// PEM files with its certificate chain and its private key, to serve TLS.
    /// Required off loopback, unless it `trusts_network`.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Says that nobody else can read or change its traffic, so that it needs no TLS.
    pub trusts_network: bool,
}

impl WorkerOptions {
    /// The environment variable from which the `pipeline` command takes the token.
    pub const TOKEN_VARIABLE: &str = "PIPELINE_TOKEN";
}

/// A bound worker, which reads, decodes and writes files for the clients that it admits.
pub struct Worker {
    listener: TcpListener,
    address: SocketAddr,
    access: Access,
    resources: Arc<Resources>,
    server: Server,
    has_tls: bool,
}

impl Worker {
    /// Listens on `address`; port 0 picks a free one.
    ///
    /// # Errors
    /// If the address can't be bound, or the options would leave the worker open to others.
    pub async fn bind(address: SocketAddr, options: WorkerOptions) -> Result<Self> {
        let access = Access::new(address, &options)?;
        let storage = Storage::under(&options.allowed_paths).map_err(Error::Settings)?;
        // A model is code, or a folder or a download, and none of those keeps to the allowed paths.
        let is_confined = !options.allowed_paths.is_empty() || !options.allowed_models.is_empty();
        let models = Models::only(is_confined.then_some(options.allowed_models));
        let resources = Resources::with_models(options.threads, storage, models.into())?;
        let mut server = Server::builder();
        if let Some((certificate, key)) = &options.tls {
            let identity = Identity::from_pem(read_pem(certificate)?, read_pem(key)?);
            server =
                server.tls_config(ServerTlsConfig::new().identity(identity)).map_err(|error| {
                    let (certificate, key) = (certificate.display(), key.display());
                    Error::Settings(format!(
                        "{certificate} and {key} are not a certificate and its key: {}",
                        root_cause(&error)
                    ))
                })?;
        }
        let failed = |error| Error::Cluster(format!("can't listen on {address}: {error}"));
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let (address, has_tls) = (listener.local_addr().map_err(failed)?, options.tls.is_some());
        Ok(Self { address, listener, access, resources, server, has_tls })
    }

    /// Where clients reach it.
    pub fn url(&self) -> String {
        format!("http{}://{}", if self.has_tls { "s" } else { "" }, self.address)
    }

    /// Serves until the future is dropped.
    ///
    /// # Errors
    /// If the listener fails.
    pub async fn serve(self) -> Result<()> {
        let Self { listener, access, resources, server, .. } = self;
        let models = Arc::clone(&resources.models);
        let sessions = move |query| std::future::ready(Ok(session(query, Arc::clone(&resources))));
        let service =
            datafusion_distributed::Worker::from_session_builder(sessions).with_version(VERSION);
        let authority = access.clone();
        let service = InterceptedService::new(service.into_worker_server(), move |request| {
            authority.authorize(request)
        });
        // Strangers reach a server of their own, which only tells them why they are refused.
        let idle = datafusion_distributed::Worker::default().into_worker_server();
        let refusal =
            InterceptedService::new(idle, |_| Err(Status::permission_denied(NOT_THE_OWNER)));
        let incoming = TcpIncoming::from(listener)
            .with_nodelay(Some(true))
            .with_keepalive(Some(PROBE_INTERVAL))
            .with_keepalive_interval(Some(PROBE_INTERVAL));
        let (turn_away, strangers) = mpsc::unbounded();
        let refusing = server.clone().serve_with_incoming(refusal, strangers);
        let serving = server.serve_with_incoming(service, access.admit(incoming, turn_away));
        let ended = tokio::select! {
            ended = serving => ended,
            ended = refusing => ended,
            never = models.sweep() => match never {},
        };
        ended.map_err(|error| Error::Cluster(error.to_string()))
    }
}

/// One task's session. It leaves out DataFusion's functions, which take a while to register.
fn session(mut query: WorkerQueryContext, resources: Arc<Resources>) -> SessionState {
    let mut config = query.builder.config().take().unwrap_or_default().with_extension(resources);
    if let Some(task) = config.get_extension::<DistributedTaskContext>() {
        config.set_extension(Arc::new(Share {
            task: task.task_index as u32,
            tasks: task.task_count as u32,
        }));
    }
    SessionStateBuilder::new()
        .with_config(config)
        .with_distributed_user_codec(Codec)
        .with_distributed_worker_plan_rewrite_handler(only_our_nodes)
        .build()
}

/// DataFusion's own file scans and sinks would bypass the allowed paths.
fn only_our_nodes(event: WorkerPlanRewriteEvent<'_>) -> PlanResult<WorkerPlanRewriteEventResponse> {
    event.plan.apply(|node| match node.name() {
        name if WORKER_NODES.contains(&name) => Ok(TreeNodeRecursion::Continue),
        name => plan_err!("workers don't run {name}"),
    })?;
    Ok(WorkerPlanRewriteEventResponse::new(event.plan))
}
