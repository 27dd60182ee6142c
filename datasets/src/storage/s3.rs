//! S3 requests: credentials, retries, and a runtime of their own so that callers can block.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    BackoffConfig, ClientConfigKey, Error as StoreError, GetOptions, ObjectStore, ObjectStoreExt,
    PutMode, PutPayload, RetryConfig, UpdateVersion,
};
use parking_lot::Mutex;
use pipeline_audio::forks::PerProcess;
use pipeline_stage::secrets::hide_urls;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::faults::{
    ACCESS_DENIED, NO_SUCH_BUCKET, NO_SUCH_OBJECT, NOT_SET_UP, OBJECT_ARCHIVED, OUTAGE,
    REQUEST_REFUSED, REQUESTS_FAILING, RETRY_PAUSES,
};
use super::{S3_SCHEME, check_no_login};

const CREDENTIALS_VARIABLE: &str = "PIPELINE_S3_CREDENTIALS";
/// Keeps a process under the usual limit of 1,024 open files.
const MAX_REQUESTS: usize = 256;
/// The library retries refusals, and we add rounds for what it gives up on, such as a cut reply.
const LIBRARY_RETRIES: usize = 3;
/// Allows one more try after a request has timed out.
const LAST_ROUND_BY: Duration = Duration::from_secs(90);
/// Refusals that every other object would get too.
const CREDENTIAL_FAULTS: [&str; 5] = [
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "RequestTimeTooSkewed",
];
/// These come with status 400, though they say nothing about the object.
const GENERAL_400S: [&str; 5] = [
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "SlowDown",
    "AuthorizationHeaderMalformed",
];

static RUNTIME: PerProcess<io::Result<Runtime>> = PerProcess::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(4))
        .thread_name("s3")
        .enable_all()
        .build()
});
static REQUESTS: PerProcess<Semaphore> = PerProcess::new(|| Semaphore::new(MAX_REQUESTS));

/// A request that is under way. Dropping it cancels the request.
pub struct Pending<T> {
    result: mpsc::Receiver<io::Result<T>>,
    task: Option<AbortHandle>,
}

impl<T: Send + 'static> Pending<T> {
    fn start(work: impl Future<Output = io::Result<T>> + Send + 'static) -> Self {
        let (sender, result) = mpsc::sync_channel(1);
        let work = async move { _ = sender.send(work.await) };
        Self { result, task: RUNTIME.as_ref().ok().map(|it| it.spawn(work).abort_handle()) }
    }

    pub(crate) fn wait(self) -> io::Result<T> {
        self.result.recv().unwrap_or_else(|_| Err(outage("the S3 client has stopped")))
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

#[derive(Default)]
pub(super) struct Buckets(Mutex<HashMap<String, Arc<AmazonS3>>>);

impl Buckets {
    pub(super) fn object(&self, url: &str) -> io::Result<Object> {
        let rest = url.strip_prefix(S3_SCHEME).unwrap_or(url);
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        check_no_login(url).map_err(io::Error::other)?;
        // The name becomes part of a URL, where anything else could lead to another host.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if !bucket.starts_with(char::is_alphanumeric) || !bucket.bytes().all(is_plain) {
            return Err(io::Error::other(format!("{bucket:?} is not a bucket's name")));
        }
        let key = Path::parse(key).map_err(io::Error::other)?;
        let mut clients = self.0.lock();
        let store = match clients.get(bucket) {
            Some(store) => Arc::clone(store),
            None => Arc::clone(clients.entry(bucket.into()).or_insert(connect(bucket)?.into())),
        };
        Ok(Object { store, key })
    }
}

fn connect(bucket: &str) -> io::Result<AmazonS3> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_allow_http(true);
    let has_keys = variable("AWS_ACCESS_KEY_ID").and(variable("AWS_SECRET_ACCESS_KEY")).is_some();
    match variable(CREDENTIALS_VARIABLE).as_deref() {
        Some("anonymous") => builder = builder.with_skip_signature(true),
        Some("instance") => {}
        None if has_keys => {}
        // Left to itself, the library would ask the cloud's metadata service.
        _ => {
            return Err(not_set_up(format!(
                "there are no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set \
                 {CREDENTIALS_VARIABLE} to `anonymous` for a public bucket or `instance` for this machine's role"
            )));
        }
    }
    if let Some(endpoint) = variable("AWS_ENDPOINT_URL_S3").or(variable("AWS_ENDPOINT_URL")) {
        if !url::Url::parse(&endpoint).is_ok_and(|url| url.scheme().starts_with("http")) {
            return Err(not_set_up(format!(
                "the S3 endpoint {endpoint:?} is not an http(s):// URL"
            )));
        }
        builder = builder.with_endpoint(endpoint);
    }
    if variable("AWS_TIMEOUT").is_none() {
        builder = builder.with_config(Key::Client(ClientConfigKey::Timeout), "60s");
    }
    let backoff = BackoffConfig { init_backoff: Duration::from_millis(20), ..Default::default() };
    let retry_timeout = Duration::from_secs(10);
    let retry = RetryConfig { backoff, max_retries: LIBRARY_RETRIES, retry_timeout };
    builder.with_retry(retry).build().map_err(not_set_up)
}

fn outage(cause: impl ToString) -> io::Error {
    io::Error::new(OUTAGE, hide_urls(&cause.to_string()))
}

fn not_set_up(cause: impl ToString) -> io::Error {
    io::Error::new(NOT_SET_UP, hide_urls(&cause.to_string()))
}

/// The status of a refusal that is the request's own fault. The library gives it only as text.
fn client_fault(error: &StoreError) -> Option<u16> {
    let status = error.to_string().split_once("status code: ")?.1.get(..3)?.parse().ok()?;
    ((400..500).contains(&status) && ![408, 429].contains(&status)).then_some(status)
}

fn explain(error: StoreError) -> io::Error {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once('<')?.0));
    let (kind, cause) = match (&error, code) {
        (_, Some(code)) if CREDENTIAL_FAULTS.contains(&code) => {
            return outage(format!("S3 refused the credentials ({code})"));
        }
        (_, Some("NoSuchBucket")) => (ErrorKind::NotFound, NO_SUCH_BUCKET),
        (_, Some("InvalidObjectState")) => (ErrorKind::PermissionDenied, OBJECT_ARCHIVED),
        (StoreError::NotFound { .. }, _) => (ErrorKind::NotFound, NO_SUCH_OBJECT),
        (StoreError::PermissionDenied { .. }, _) => (ErrorKind::PermissionDenied, ACCESS_DENIED),
        (StoreError::Precondition { .. } | StoreError::AlreadyExists { .. }, _) => {
            (ErrorKind::AlreadyExists, "the object changed while it was in use")
        }
        _ if client_fault(&error) == Some(416) => (ErrorKind::UnexpectedEof, "it ends too soon"),
        // Such as a key that is too long, or an object that needs its owner's key.
        _ if client_fault(&error) == Some(400)
            && code.is_none_or(|code| !GENERAL_400S.contains(&code)) =>
        {
            let cause = format!("{REQUEST_REFUSED} ({:.100})", code.unwrap_or("status 400"));
            return io::Error::new(ErrorKind::PermissionDenied, cause);
        }
        _ => {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
                error.source()
            });
            let root = causes.last().map_or(String::new(), ToString::to_string);
            return outage(format!("{REQUESTS_FAILING}: {root:.300}"));
        }
    };
    io::Error::new(kind, cause)
}

/// Some bytes of an object, and what the reply said about all of it.
pub struct Part {
    pub(crate) bytes: Bytes,
    pub(crate) size: u64,
    pub(crate) version: Option<String>,
}

#[derive(Clone)]
pub struct Object {
    store: Arc<AmazonS3>,
    key: Path,
}

impl Object {
    pub(super) fn store(self) -> Arc<dyn ObjectStore> {
        self.store
    }

    pub(super) fn name(&self) -> String {
        format!("{}/{}", self.store, self.key)
    }

    async fn retrying<T, F: Future<Output = object_store::Result<T>>>(
        self,
        request: impl Fn(Self) -> F,
    ) -> io::Result<T> {
        let _turn = REQUESTS.acquire().await;
        let (mut pauses, start) = (RETRY_PAUSES.into_iter(), Instant::now());
        loop {
            match (request(self.clone()).await, pauses.next()) {
                (Err(error @ StoreError::Generic { .. }), Some(pause))
                    if client_fault(&error).is_none() && start.elapsed() < LAST_ROUND_BY =>
                {
                    tokio::time::sleep(pause).await;
                }
                (result, _) => return result.map_err(explain),
            }
        }
    }

    fn start<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        request: impl Fn(Self) -> F + Send + 'static,
    ) -> Pending<T> {
        Pending::start(self.clone().retrying(request))
    }

    /// The range may pass the object's end. With a `version`, any other is an error.
    pub(crate) fn get(&self, range: Range<u64>, version: Option<String>) -> Pending<Part> {
        let options = GetOptions::new().with_range(Some(range)).with_if_match(version);
        self.start(move |Self { store, key }| {
            let options = options.clone();
            async move {
                let reply = store.get_opts(&key, options).await?;
                let (size, version) = (reply.meta.size, reply.meta.e_tag.clone());
                Ok(Part { bytes: reply.bytes().await?, size, version })
            }
        })
    }

    pub(crate) fn put(&self, bytes: Bytes) -> Pending<()> {
        self.put_as(PutMode::Overwrite, bytes)
    }

    /// Writes only over that `version`, or with none, only if there is no such object.
    pub(crate) fn replace(&self, version: Option<String>, bytes: Bytes) -> Pending<()> {
        let update = |e_tag| PutMode::Update(UpdateVersion { e_tag: Some(e_tag), version: None });
        self.put_as(version.map_or(PutMode::Create, update), bytes)
    }

    fn put_as(&self, mode: PutMode, bytes: Bytes) -> Pending<()> {
        self.start(move |Self { store, key }| {
            let (payload, mode) = (PutPayload::from(bytes.clone()), mode.clone());
            async move { store.put_opts(&key, payload, mode.into()).await.map(drop) }
        })
    }

    /// `copy` must be in the same bucket. S3 refuses this for an object over 5 GB.
    pub(super) fn copy_to(&self, copy: &Self) -> io::Result<()> {
        let target = copy.key.clone();
        let request = move |Self { store, key }| {
            let target = target.clone();
            async move { store.copy(&key, &target).await }
        };
        self.start(request).wait()
    }

    pub(super) fn begin_parts(&self) -> io::Result<String> {
        self.start(|Self { store, key }| async move { store.create_multipart(&key).await }).wait()
    }

    pub(super) fn put_part(&self, upload: &str, index: usize, bytes: Bytes) -> Pending<PartId> {
        let upload = upload.to_string();
        self.start(move |Self { store, key }| {
            let (upload, payload) = (upload.clone(), PutPayload::from(bytes.clone()));
            async move { store.put_part(&key, &upload, index, payload).await }
        })
    }

    pub(super) fn complete_parts(&self, upload: String, parts: Vec<PartId>) -> io::Result<()> {
        let completion = self.start(move |Self { store, key }| {
            let (upload, parts) = (upload.clone(), parts.clone());
            async move { store.complete_multipart(&key, &upload, parts).await.map(drop) }
        });
        // If a reply is lost, some servers no longer know the upload when it is repeated.
        completion.wait().map_err(|error| outage(format!("an upload did not complete: {error}")))
    }

    pub(super) fn abandon_parts(&self, upload: String) {
        let Self { store, key } = self.clone();
        let request = async move {
            let abort = store.abort_multipart(&key, &upload);
            Ok(_ = tokio::time::timeout(Duration::from_secs(2), abort).await)
        };
        _ = Pending::start(request).wait();
    }

    /// The names of the objects and prefixes directly below this one.
    pub(super) fn children(&self) -> io::Result<Vec<String>> {
        let list = |Self { store, key }| async move { store.list_with_delimiter(Some(&key)).await };
        let listing = self.start(list).wait()?;
        let objects = listing.objects.iter().map(|object| &object.location);
        let below = objects.chain(&listing.common_prefixes).filter(|path| **path != self.key);
        Ok(below.filter_map(Path::filename).map(String::from).collect())
    }

    /// Every object below this prefix: its key from there on, and its size.
    pub(crate) fn descendants(&self) -> io::Result<Vec<(String, u64)>> {
        let list = |Self { store, key }| {
            let skipped = if key.is_root() { 0 } else { key.as_ref().len() + 1 };
            let entry = move |object: object_store::ObjectMeta| {
                (object.location.as_ref().get(skipped..).unwrap_or_default().into(), object.size)
            };
            store.list(Some(&key)).map_ok(entry).try_collect()
        };
        self.start(list).wait()
    }
}

pub(super) fn delete_all(objects: Vec<Object>) -> io::Result<()> {
    let delete = |object: Object| async {
        let request = |Object { store, key }| async move { store.delete(&key).await };
        super::if_present(object.retrying(request).await).map(drop)
    };
    Pending::start(stream::iter(objects).map(delete).buffer_unordered(64).try_collect()).wait()
}
