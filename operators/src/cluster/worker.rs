//! The server that `pipeline worker` runs.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result as PlanResult;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion_distributed::{
    DistributedExt, DistributedTaskContext, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
    WorkerQueryContext,
};
use pipeline_datasets::storage::Storage;
use tokio::net::TcpListener;
use tonic::codegen::InterceptedService;
use tonic::codegen::http::HeaderValue;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};

use super::channels::{bearer, read_pem, root_cause};
use super::codec::{Codec, WORKER_NODES};
use super::{PING_INTERVAL, PING_TIMEOUT, VERSION};
use crate::error::{Error, Result};
use crate::models::Models;
use crate::runtime::Resources;
use crate::schedule::Share;

/// How a [`Worker`] runs, and for whom.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// Decode threads; one for each core if `None`.
    pub threads: Option<usize>,
    /// A secret that clients must present. Required off loopback.
    pub token: Option<String>,
    /// The only folders and `s3://` prefixes that it reads and writes, if any are given.
    /// Required off loopback.
    pub allowed_paths: Vec<PathBuf>,
    /// The only models that it runs, if any are given or if there are `allowed_paths`.
    pub allowed_models: Vec<String>,
    /// PEM files with its certificate chain and its private key, to serve TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
}

impl WorkerOptions {
    /// The environment variable from which the `pipeline` command takes the token.
    pub const TOKEN_VARIABLE: &str = "PIPELINE_TOKEN";
}

/// A bound worker, which reads, decodes and writes files for the clients that reach it.
pub struct Worker {
    listener: TcpListener,
    address: SocketAddr,
    token: Option<HeaderValue>,
    resources: Arc<Resources>,
    server: Server,
    has_tls: bool,
}

impl Worker {
    /// Listens on `address`; port 0 picks a free one.
    ///
    /// # Errors
    /// If the address can't be bound, or is not loopback and the options leave the worker open.
    pub async fn bind(address: SocketAddr, options: WorkerOptions) -> Result<Self> {
        if !address.ip().is_loopback()
            && (options.token.is_none() || options.allowed_paths.is_empty())
        {
            return Err(Error::Settings(format!(
                "a worker reads and writes files for whoever reaches it, so on {address} it needs a secret in {} and at least one --allow-path",
                WorkerOptions::TOKEN_VARIABLE
            )));
        }
        let storage = Storage::under(&options.allowed_paths).map_err(Error::Settings)?;
        // A model is code, or a folder or a download, and none of those keeps to the allowed paths.
        let is_confined = !options.allowed_paths.is_empty() || !options.allowed_models.is_empty();
        let models = Models::only(is_confined.then_some(options.allowed_models));
        let resources = Resources::with_models(options.threads, storage, models.into())?;
        let mut server = Server::builder()
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT));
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
        let token = options.token.as_deref().map(bearer).transpose()?;
        let failed = |error| Error::Cluster(format!("can't listen on {address}: {error}"));
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let (address, has_tls) = (listener.local_addr().map_err(failed)?, options.tls.is_some());
        Ok(Self { address, listener, token, resources, server, has_tls })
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
        let Self { listener, token, resources, server, .. } = self;
        let models = Arc::clone(&resources.models);
        let sessions = move |query| std::future::ready(Ok(session(query, Arc::clone(&resources))));
        let service =
            datafusion_distributed::Worker::from_session_builder(sessions).with_version(VERSION);
        let service = InterceptedService::new(service.into_worker_server(), move |request| {
            authorize(request, token.as_ref())
        });
        let serving = server
            .serve_with_incoming(service, TcpIncoming::from(listener).with_nodelay(Some(true)));
        tokio::select! {
            served = serving => served.map_err(|error| Error::Cluster(error.to_string())),
            never = models.sweep() => match never {},
        }
    }
}

fn authorize(
    request: Request<()>,
    token: Option<&HeaderValue>,
) -> std::result::Result<Request<()>, Status> {
    let Some(expected) = token.map(HeaderValue::as_bytes) else { return Ok(request) };
    let given = request.metadata().get("authorization").map_or(&[][..], |value| value.as_bytes());
    // No early exit, so that timing says nothing about the token.
    let difference = given.iter().zip(expected).fold(0, |bits, (a, b)| bits | (a ^ b));
    if given.len() == expected.len() && difference == 0 {
        return Ok(request);
    }
    Err(Status::unauthenticated(format!(
        "the token in {} is missing or wrong",
        WorkerOptions::TOKEN_VARIABLE
    )))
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
