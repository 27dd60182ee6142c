//! The server that `pipeline worker` runs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result as PlanResult;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion_distributed::{
    DistributedExt, NetworkBoundaryExt, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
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
use super::codec::Codec;
use super::collect::Collect;
use super::connection::{read_pem, root_cause};
use super::options::WorkerOptions;
use super::peers::{PeerResolver, Peers};
use crate::error::{Error, Result};
use crate::resources::Resources;
use crate::step::node::Node;
use pipeline_runtime::models::Models;

/// A worker doesn't ping its clients, since one that is paused can't answer. It has the system
/// probe them instead, which finds a host that is gone after about a quarter of an hour.
const PROBE_INTERVAL: Duration = Duration::from_secs(90);

/// A bound worker, which reads, decodes and writes files for the clients that it admits.
pub struct Worker {
    listener: TcpListener,
    address: SocketAddr,
    access: Access,
    sessions: Sessions,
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
        let models = if options.allows_code { models } else { models.refusing_code() };
        let sessions = Sessions {
            resources: Resources::new(options.threads, storage, models)?,
            codec: Codec::new(options.steps),
            peers: Arc::new(Peers::new(options.token)),
        };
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
        Ok(Self { address, listener, access, sessions, server, has_tls })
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
        let Self { listener, access, sessions, server, .. } = self;
        let models = Arc::clone(&sessions.resources.models);
        let sessions = move |query| std::future::ready(Ok(sessions.for_plan(query)));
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

/// What the sessions of all a worker's plans share.
struct Sessions {
    resources: Arc<Resources>,
    codec: Codec,
    peers: Arc<Peers>,
}

impl Sessions {
    /// It leaves out DataFusion's functions, which take a while to register.
    fn for_plan(&self, mut query: WorkerQueryContext) -> SessionState {
        let config = query.builder.config().take().unwrap_or_default();
        let resolver = PeerResolver::new(Arc::clone(&self.peers));
        SessionStateBuilder::new()
            .with_config(config.with_extension(Arc::clone(&self.resources)))
            .with_distributed_user_codec(self.codec.clone())
            .with_distributed_channel_resolver(resolver.clone())
            .with_distributed_worker_plan_rewrite_handler(
                move |event: WorkerPlanRewriteEvent<'_>| admit(event, &resolver),
            )
            .build()
    }
}

/// Admits only our own nodes, since DataFusion's file scans and sinks would bypass the allowed paths.
/// It also learns which other worker the plan reads from, if any.
fn admit(
    event: WorkerPlanRewriteEvent<'_>,
    resolver: &PeerResolver,
) -> PlanResult<WorkerPlanRewriteEventResponse> {
    event.plan.apply(|plan| {
        match plan.downcast_ref::<Node>() {
            Some(node) => {
                let step: &dyn std::any::Any = &*node.step;
                step.downcast_ref::<Collect>()
                    .into_iter()
                    .for_each(|collect| resolver.allow(collect));
            }
            None if plan.is_network_boundary() => {}
            None => return plan_err!("workers don't run {}", plan.name()),
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(WorkerPlanRewriteEventResponse::new(event.plan))
}
