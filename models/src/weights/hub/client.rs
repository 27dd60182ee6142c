//! Single requests to the Hub: their redirects, the token, and what each answer means.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::is_plain_name;
use super::retry::Failure;
use super::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// A file on the Hub.
pub(super) struct Remote {
    pub(super) commit: String,
    pub(super) etag: String,
    pub(super) size: u64,
}

pub(super) enum Answer {
    Found(Remote),
    /// The Hub says that this commit has no such file.
    Absent {
        commit: String,
    },
    /// A 404 that names no cause, as a mirror, a proxy or a wrong endpoint gives.
    Unexplained {
        commit: Option<String>,
    },
}

pub(super) struct Client {
    settings: Settings,
    agent: Agent,
}

impl Client {
    pub(super) fn new(settings: Settings) -> Self {
        #[expect(
            deprecated,
            reason = "the other provider needs CMake, and the rest of pipeline uses this"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .tls_config(tls.build());
        Self { settings, agent: config.build().into() }
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The endpoint as messages name it, with no password.
    pub(super) fn host(&self) -> String {
        self.url("").map_or("HF_ENDPOINT".into(), |url| origin(&url))
    }

    /// Asks about the file at `path`, which is below the endpoint.
    pub(super) fn look_up(&self, path: &str) -> Result<Answer, Failure> {
        let mut commit = None;
        let mut linked_etag = None;
        let mut linked_size = None;
        // The Hub describes a large file in its redirect, so its store need not be asked.
        let response = self.follow(path, None, |response| {
            let own = |name| header(response, name).map(String::from);
            commit = commit.take().or(own("x-repo-commit"));
            linked_etag = linked_etag.take().or(own("x-linked-etag"));
            linked_size = linked_size.take().or(own("x-linked-size"));
            commit.is_some() && linked_etag.is_some() && linked_size.is_some()
        })?;
        let commit = commit.filter(|commit| is_plain_name(commit));
        match (response.status().as_u16(), header(&response, "x-error-code"), commit) {
            (404, Some("EntryNotFound"), Some(commit)) => Ok(Answer::Absent { commit }),
            (404, Some("EntryNotFound") | None, commit) => Ok(Answer::Unexplained { commit }),
            (200..=399, _, commit) => {
                let etag = linked_etag.as_deref().or(header(&response, "etag"));
                let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
                let size = linked_size.as_deref().or(header(&response, "content-length"));
                let remote = || {
                    let etag = etag.filter(|etag| is_plain_name(etag))?.into();
                    Some(Remote { commit: commit?, etag, size: size?.parse().ok()? })
                };
                remote().map(Answer::Found).ok_or_else(|| {
                    Failure::permanent(anyhow!("{} gave no commit, ETag or size", self.host()))
                })
            }
            _ => Err(self.refusal(&response)),
        }
    }

    /// Asks for some bytes of a file. Returns where those that come start: at the range's start,
    /// or at 0 if the server serves no ranges.
    pub(super) fn read(&self, path: &str, range: Range<u64>) -> Result<(u64, impl Read), Failure> {
        let response = self.follow(path, Some(&range), |_| false)?;
        let expected = format!("bytes {}-", range.start);
        let is_as_asked = |sent: &str| sent.starts_with(&expected);
        let start = match response.status().as_u16() {
            200 => 0,
            206 if header(&response, "content-range").is_none_or(is_as_asked) => range.start,
            206 => return Err(Failure::transient(anyhow!("{} sent other bytes", self.host()))),
            _ => return Err(self.refusal(&response)),
        };
        Ok((start, response.into_body().into_reader()))
    }

    fn url(&self, path: &str) -> Result<Uri, Failure> {
        let url = format!("{}/{path}", self.settings.endpoint).parse::<Uri>().ok();
        let url = url.filter(|url| url.scheme().is_some());
        url.context("HF_ENDPOINT is no URL such as https://huggingface.co")
            .map_err(Failure::Permanent)
    }

    /// Follows redirects until there are no more, or a response `is_enough`.
    fn follow(
        &self,
        path: &str,
        range: Option<&Range<u64>>,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = self.url(path)?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&url, range)?;
            let is_last = is_enough(&response) || !response.status().is_redirection();
            if is_last {
                return Ok(response);
            }
            url = header(&response, "location")
                .and_then(|location| redirected(&url, location))
                .with_context(|| format!("{} redirected to no valid address", origin(&url)))
                .map_err(Failure::Permanent)?;
        }
        Err(Failure::permanent(anyhow!("{} redirected over {MAX_REDIRECTS} times", self.host())))
    }

    /// Sends a GET for a `range`, or else a HEAD. Only the endpoint itself is shown the token.
    fn send(&self, url: &Uri, range: Option<&Range<u64>>) -> Result<Response<Body>, Failure> {
        let mut request = Request::head(url).header("accept-encoding", "identity");
        let mut timeout = self.settings.lookup_timeout;
        if let Some(range) = range {
            let bytes = format!("bytes={}-{}", range.start, range.end - 1);
            request = request.method(Method::GET).header("range", bytes);
            timeout = self.settings.download_timeout;
        }
        if let Some(token) = self.settings.token.as_ref().filter(|_| origin(url) == self.host()) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).context("the token has a character that no token has");
        let request = self.agent.configure_request(request.map_err(Failure::Permanent)?);
        self.agent.run(request.timeout_per_read(Some(timeout)).build()).map_err(|error| {
            let is_untrusted = match &error {
                ureq::Error::Io(error) => error.get_ref().is_some_and(|inner| {
                    matches!(inner.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
                }),
                other => matches!(other, ureq::Error::Rustls(_)),
            };
            let cause = anyhow!("can't reach {}: {error}", origin(url));
            if is_untrusted { Failure::Permanent(cause) } else { Failure::transient(cause) }
        })
    }

    fn refusal(&self, response: &Response<Body>) -> Failure {
        let status = response.status().as_u16();
        let mut message = format!("{} answered {status}", self.host());
        if let Some(own_words) = header(response, "x-error-message") {
            message += &format!(" ({own_words})");
        }
        let advice = match (status, header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => {
                return Failure::Transient { cause: anyhow!(message), wait: asked_wait(response) };
            }
            (_, Some("GatedRepo")) => {
                "the model is gated, so accept its terms on its page, and set HF_TOKEN"
            }
            (_, Some("RevisionNotFound")) => "the model has no such revision",
            (401, None) if self.settings.token.is_some() => {
                "the token is wrong or has expired, so set HF_TOKEN to a new one"
            }
            (401 | 403 | 404, _) => {
                "there is no such folder or model, or it is private and needs HF_TOKEN"
            }
            _ => return Failure::permanent(anyhow!(message)),
        };
        Failure::permanent(anyhow!("{message}: {advice}"))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Retry-After`, or from the `t` of a spent `RateLimit`, such as `"resolvers";r=0;t=55`.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(response, "retry-after").or_else(until_reset)?.parse().ok().map(Duration::from_secs)
}

/// The scheme, host and port. The rest of a URL may hold a password or a signature.
fn origin(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    let host = url.host().unwrap_or_default().to_lowercase();
    match (scheme, url.port_u16()) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    }
}

/// Where a `Location` header leads from the URL that was asked for.
fn redirected(from: &Uri, location: &str) -> Option<Uri> {
    let scheme = from.scheme_str()?;
    let authority = from.authority()?;
    let url = if location.starts_with("http://") || location.starts_with("https://") {
        location.into()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/')?.0)
    };
    url.parse().ok()
}
