//! A connection to one worker, from its client or from another worker.

use std::time::Duration;

use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{GetWorkerInfoRequest, WorkerChannel};
use pipeline_stage::secrets::hide_urls;
use tonic::body::Body;
use tonic::codegen::http::header::AUTHORIZATION;
use tonic::codegen::http::{HeaderValue, Request};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tower::ServiceExt;
use url::{Host, Url};

use super::{VERSION, WRONG_TOKEN};
use crate::error::{Error, LOST_WORKER, Result, plain};
use pipeline_flow::Credentials;
use pipeline_runtime::awake;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The client pings its workers, so that a hung or vanished one fails a query instead of hanging it.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Far above the streams' windows, so that a task which is ahead can't starve one which is behind.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// The default, 16 KB, costs a system call for each.
const FRAME_BYTES: u32 = 1 << 20;

/// Why there is no connection.
pub(crate) enum Unusable {
    /// It may be there later.
    Unreachable(Error),
    /// Something is wrongly set up.
    Refused(Error),
}

impl From<Error> for Unusable {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<Unusable> for Error {
    fn from(unusable: Unusable) -> Self {
        let (Unusable::Unreachable(error) | Unusable::Refused(error)) = unusable;
        error
    }
}

pub(super) fn parse_url(text: &str) -> Result<Url> {
    let full =
        if text.contains("://") { text.trim().into() } else { format!("http://{}", text.trim()) };
    if full.contains(['@', '?', '#']) {
        return Err(Error::Settings(format!(
            "{:?}: a worker's address takes no password or query; its secret goes in PIPELINE_TOKEN",
            hide_urls(&full)
        )));
    }
    let is_plain = |url: &Url| ["http", "https"].contains(&url.scheme()) && url.path() == "/";
    let has_port = full
        .trim_end_matches('/')
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    Url::parse(&full).ok().filter(|url| is_plain(url) && has_port).ok_or_else(|| {
        Error::Settings(format!(
            "{text:?} is not a worker's address; write it as http://HOST:PORT or https://HOST:PORT"
        ))
    })
}

/// A worker's address as messages show it, however its user wrote it.
pub(crate) fn address_of(text: &str) -> Result<String> {
    parse_url(text).map(|url| address(&url))
}

fn address(url: &Url) -> String {
    url.as_str().trim_end_matches('/').into()
}

pub(super) fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::Settings("the token must be printable text on one line".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub(super) url: Url,
    /// The authority of its certificate, in PEM, unless it is one of the system's.
    pub(super) authority: Option<String>,
    channel: BoxCloneSyncChannel,
}

impl Connection {
    pub(crate) async fn open(
        address: &str,
        credentials: &Credentials,
    ) -> std::result::Result<Self, Unusable> {
        let url = parse_url(address)?;
        let authority = credentials.authority.as_deref().map(read_pem).transpose()?;
        Self::dial(url, credentials.token.as_deref(), authority).await
    }

    pub(super) async fn dial(
        url: Url,
        token: Option<&str>,
        authority: Option<String>,
    ) -> std::result::Result<Self, Unusable> {
        let attempt =
            awake::timeout(CONNECT_TIMEOUT, connect(&url, token, authority.as_deref())).await;
        let silent =
            || Unusable::Unreachable(fault(&url, format!("no answer in {CONNECT_TIMEOUT:?}")));
        let channel = attempt.ok_or_else(silent)??;
        Ok(Self { url, authority, channel })
    }

    pub(crate) fn address(&self) -> String {
        address(&self.url)
    }

    pub(super) fn client(&self) -> Box<dyn WorkerChannel> {
        create_worker_client(self.channel.clone())
    }
}

fn fault(url: &Url, cause: impl std::fmt::Display) -> Error {
    Error::Cluster(format!("worker {}: {cause}", address(url)))
}

pub(super) fn read_pem(path: &std::path::Path) -> Result<String> {
    let fault =
        |cause: &dyn std::fmt::Display| Error::Settings(format!("{}: {cause}", path.display()));
    let pem = std::fs::read(path).map_err(|error| fault(&error))?;
    let pem = String::from_utf8_lossy(&pem).into_owned();
    pem.contains("-----BEGIN ").then_some(pem).ok_or_else(|| fault(&"this is not a PEM file"))
}

fn endpoint(url: &Url, authority: Option<&str>) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(url.to_string());
    let tls = match (url.scheme(), authority) {
        ("https", Some(pem)) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        ("https", None) => ClientTlsConfig::new().with_native_roots(),
        // Whoever names an authority doesn't want the token sent in the clear.
        (_, Some(_)) => {
            return Err(fault(url, "with a TLS authority, its address must start with https://"));
        }
        (_, None) => return endpoint.map_err(|error| fault(url, root_cause(&error))),
    };
    endpoint
        .and_then(|endpoint| endpoint.tls_config(tls))
        .map_err(|error| fault(url, root_cause(&error)))
}

async fn connect(
    url: &Url,
    token: Option<&str>,
    authority: Option<&str>,
) -> std::result::Result<BoxCloneSyncChannel, Unusable> {
    let token = token.map(bearer).transpose()?;
    let channel = endpoint(url, authority)?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect()
        .await
        .map_err(|error| match root_cause(&error) {
            cause if cause.contains("certificate") => Unusable::Refused(fault(url, cause)),
            cause if cause.contains("corrupt message") => {
                Unusable::Refused(fault(url, "it doesn't speak TLS; use http://"))
            }
            cause => Unusable::Unreachable(fault(url, format!("can't connect: {cause}"))),
        })?;
    // A mistyped address must not send the token over a network in the clear. A worker that asks
    // for it that way was started with --trusted-network.
    let is_exposed = url.scheme() == "http" && !is_loopback(url);
    let may_send_token = !is_exposed
        || token.is_none()
        || version_of(BoxCloneSyncChannel::new(channel.clone()))
            .await
            .is_err_and(|cause| cause.contains(WRONG_TOKEN));
    let token = token.filter(|_| may_send_token);
    let channel =
        BoxCloneSyncChannel::new(channel.map_request(move |mut request: Request<Body>| {
            request.headers_mut().extend(token.clone().map(|token| (AUTHORIZATION, token)));
            request
        }));
    match version_of(channel.clone()).await {
        Ok(version) if version == VERSION => Ok(channel),
        Ok(version) => Err(fault(
            url,
            format!("it runs {version:?}, and this is {VERSION:?}; they must be the same"),
        )
        .into()),
        Err(cause) if cause == LOST_WORKER => Err(Unusable::Unreachable(fault(
            url,
            "it hung up; if it is a worker with TLS, use https://",
        ))),
        // The first question was cut short, so nothing is known of the token yet.
        Err(cause) if !may_send_token && cause.contains(WRONG_TOKEN) => {
            Err(Unusable::Unreachable(fault(url, LOST_WORKER)))
        }
        Err(cause) => Err(fault(url, cause).into()),
    }
}

async fn version_of(channel: BoxCloneSyncChannel) -> std::result::Result<String, String> {
    let info = create_worker_client(channel).get_worker_info(GetWorkerInfoRequest {}).await;
    info.map(|info| info.version).map_err(|error| plain(&error))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(_)) | None => false,
    }
}

pub(super) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[cfg(test)]
mod tests {
    use tonic::transport::Server;
    use tonic::transport::server::TcpIncoming;

    use super::*;

    #[tokio::test]
    async fn a_worker_of_another_release_is_refused() {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = incoming.local_addr().unwrap().to_string();
        let worker = datafusion_distributed::Worker::default().with_version("pipeline 0.0.1");
        tokio::spawn(Server::builder().serve_with_incoming(worker.into_worker_server(), incoming));
        let Err(Unusable::Refused(error)) =
            Connection::open(&address, &Credentials::default()).await
        else {
            panic!("it was not refused");
        };
        let error = error.to_string();
        assert!(error.contains("\"pipeline 0.0.1\"") && error.contains(VERSION), "{error}");
    }
}
