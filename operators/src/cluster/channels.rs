//! The client's connections to its workers.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::common::exec_datafusion_err;
use datafusion::error::DataFusionError;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, GetWorkerInfoRequest, WorkerChannel};
use tonic::body::Body;
use tonic::codegen::http::header::AUTHORIZATION;
use tonic::codegen::http::{HeaderValue, Request};
use tonic::transport::Endpoint;
use tower::ServiceExt;
use url::Url;

use super::{PING_INTERVAL, PING_TIMEOUT, VERSION};
use crate::error::{Error, Result, plain};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Far above the streams' windows, so that a task which is ahead can't starve one which is behind.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// The default, 16 KB, costs a system call for each.
const FRAME_BYTES: u32 = 1 << 20;

pub(super) fn parse_url(text: &str) -> Result<Url> {
    let full =
        if text.contains("://") { text.trim().into() } else { format!("http://{}", text.trim()) };
    let is_plain =
        |url: &Url| url.scheme() == "http" && url.path() == "/" && url.username().is_empty();
    let has_port = full
        .trim_end_matches('/')
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    Url::parse(&full).ok().filter(|url| is_plain(url) && has_port).ok_or_else(|| {
        Error::Settings(format!("{text:?} is not a worker's address; write it as http://HOST:PORT"))
    })
}

pub(super) fn address(url: &Url) -> String {
    url.as_str().trim_end_matches('/').into()
}

pub(super) fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::Settings("the token must be printable text on one line".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

pub(super) struct Channels(HashMap<Url, BoxCloneSyncChannel>);

impl Channels {
    pub(super) async fn connect(urls: &[Url], token: Option<&str>) -> Result<Self> {
        let token = token.map(bearer).transpose()?;
        let attempts = urls.iter().map(|url| async {
            let attempt = tokio::time::timeout(CONNECT_TIMEOUT, connect(url, token.clone())).await;
            let channel =
                attempt.unwrap_or_else(|_| Err(format!("no answer in {CONNECT_TIMEOUT:?}")));
            let failed = |cause| Error::Cluster(format!("worker {}: {cause}", address(url)));
            channel.map(|channel| (url.clone(), channel)).map_err(failed)
        });
        Ok(Self(futures::future::try_join_all(attempts).await?.into_iter().collect()))
    }
}

async fn connect(
    url: &Url,
    token: Option<HeaderValue>,
) -> std::result::Result<BoxCloneSyncChannel, String> {
    let channel = Endpoint::from_shared(url.to_string())
        .map_err(|error| root_cause(&error))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect()
        .await
        .map_err(|error| format!("can't connect: {}", root_cause(&error)))?;
    let channel =
        BoxCloneSyncChannel::new(channel.map_request(move |mut request: Request<Body>| {
            request.headers_mut().extend(token.clone().map(|token| (AUTHORIZATION, token)));
            request
        }));
    let info = create_worker_client(channel.clone()).get_worker_info(GetWorkerInfoRequest {}).await;
    match info.map_err(|error| plain(&error))?.version {
        version if version == VERSION => Ok(channel),
        version => Err(format!("it runs {version:?}, and this is {VERSION:?}")),
    }
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[async_trait]
impl ChannelResolver for Channels {
    async fn get_worker_client_for_url(
        &self,
        url: &Url,
    ) -> std::result::Result<Box<dyn WorkerChannel>, DataFusionError> {
        let channel =
            self.0.get(url).ok_or_else(|| exec_datafusion_err!("{url} is not in the cluster"))?;
        Ok(create_worker_client(channel.clone()))
    }
}
