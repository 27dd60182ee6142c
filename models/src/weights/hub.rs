//! A repository on the Hugging Face Hub, kept in the cache that its own clients use.
//! What is in the cache is used without asking the Hub whether there is something newer.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use pipeline_stage::protocol::cache_folder;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Beat;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));
const ATTEMPTS: usize = 3;
const MAX_REDIRECTS: u32 = 10;
/// Smaller files come with no word of it.
const ANNOUNCED_BYTES: u64 = 8 << 20;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Safe in a URL and as a file's name.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain)
}

struct Remote {
    url: String,
    etag: String,
    size: u64,
}

pub(crate) struct Repository {
    id: String,
    revision: String,
    commit: OnceCell<String>,
    folder: PathBuf,
    endpoint: String,
    token: Option<String>,
    agent: Agent,
    beat: Beat,
}

impl Repository {
    /// `None` unless `name` is `owner/model` or `owner/model@revision`.
    pub(super) fn named(name: &str, beat: Beat) -> Option<Self> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let (owner, model) = id.split_once('/')?;
        [owner, model, revision].into_iter().all(is_plain_name).then_some(())?;
        let home = variable("HF_HOME").map(PathBuf::from);
        let home = home.unwrap_or_else(|| cache_folder().unwrap_or_default().join("huggingface"));
        let cache = variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
        let folder = cache.join(format!("models--{owner}--{model}"));
        let is_commit = revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit());
        let known = fs::read_to_string(folder.join("refs").join(revision)).ok();
        let known = is_commit.then(|| revision.into()).or(known).filter(|it| is_plain_name(it));
        #[expect(
            deprecated,
            reason = "the other provider needs CMake, and the rest of pipeline uses this"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder().http_status_as_error(false).tls_config(tls.build());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Some(Self {
            id: id.into(),
            revision: revision.into(),
            commit: known.map_or_else(OnceCell::new, OnceCell::from),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok()),
            agent: config.timeout_connect(TIMEOUT).timeout_recv_response(TIMEOUT).build().into(),
            folder,
            beat,
        })
    }

    fn place(&self, part: &str, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(part).join(self.commit.get()?).join(name))
    }

    pub(super) fn cached(&self, name: &str) -> Option<PathBuf> {
        self.place("snapshots", name).filter(|path| path.exists())
    }

    /// The file, downloaded if need be. `None` if the repository has none of that name.
    pub(super) fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        let Some(remote) = self.find(name)? else { return Ok(None) };
        let (blobs, link) = (self.folder.join("blobs"), self.place("snapshots", name));
        let link = link.context("the Hub named no commit")?;
        let store = || -> Result<()> {
            fs::create_dir_all(&blobs)?;
            let (blob, partial) =
                (blobs.join(&remote.etag), blobs.join(format!("{}.part", remote.etag)));
            // Several workers on a host may want it at once.
            let mut file = File::options().create(true).append(true).open(&partial)?;
            while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
                (self.beat)();
                std::thread::sleep(Duration::from_millis(200));
            }
            if blob.exists() {
                _ = fs::remove_file(&partial);
            } else {
                let mut result = self.download(name, &remote, &mut file);
                for _ in 1..ATTEMPTS {
                    result = result.or_else(|_| self.download(name, &remote, &mut file));
                }
                result?;
                file.sync_all()?;
                fs::rename(&partial, &blob)?;
            }
            make_parent(&link)?;
            let up = "../".repeat(2 + name.matches('/').count());
            let target = Path::new(&up).join("blobs").join(&remote.etag);
            Ok(std::os::unix::fs::symlink(target, &link)
                .or_else(|error| link.exists().then_some(()).ok_or(error))?)
        };
        store().with_context(|| format!("can't download {name} into {}", self.folder.display()))?;
        Ok(Some(link))
    }

    pub(super) fn has(&self, name: &str) -> Result<bool> {
        Ok(self.cached(name).is_some() || self.find(name)?.is_some())
    }

    /// A file's first bytes and its size, with no more downloaded.
    pub(super) fn head(&self, name: &str, len: u64) -> Result<(Vec<u8>, u64)> {
        let remote = self.find(name)?.context("there is no such file")?;
        let (response, mut bytes) = (self.read(&remote, &format!("0-{}", len - 1))?, Vec::new());
        response.into_body().into_reader().take(len).read_to_end(&mut bytes)?;
        Ok((bytes, remote.size))
    }

    fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }

    fn find(&self, name: &str) -> Result<Option<Remote>> {
        let Self { id, endpoint, .. } = self;
        if self.place(".no_exist", name).is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        if variable("HF_HUB_OFFLINE")
            .is_some_and(|value| !["0", "false"].contains(&&*value.to_lowercase()))
        {
            bail!("{name} is not in {}, and HF_HUB_OFFLINE is set", self.folder.display());
        }
        let revision = self.commit.get().unwrap_or(&self.revision);
        let mut url = format!("{endpoint}/{id}/resolve/{revision}/{name}");
        // The Hub's own answer describes the file. Only redirects within the Hub are followed.
        let mut redirects = 0..MAX_REDIRECTS;
        let response = loop {
            let request = self.authorized(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().with_context(|| format!("can't reach {endpoint}"))?;
            match header(&response, "location").filter(|to| to.starts_with('/')) {
                Some(path) if redirects.next().is_some() => url = format!("{endpoint}{path}"),
                _ => break response,
            }
        };
        if let Some(commit) = header(&response, "x-repo-commit").filter(|it| is_plain_name(it))
            && self.commit.set(commit.into()).is_ok()
        {
            _ = write(&self.folder.join("refs").join(&self.revision), commit);
        }
        match response.status().as_u16() {
            404 if self.commit.get().is_some() => {
                self.place(".no_exist", name).map(|marker| write(&marker, ""));
                Ok(None)
            }
            status @ (401 | 403 | 404) => bail!(
                "there is no such folder, and {endpoint} has no such model for us ({status}); a private or gated one needs HF_TOKEN"
            ),
            200..=399 => {
                let either =
                    |names: [&str; 2]| names.into_iter().find_map(|it| header(&response, it));
                let etag = either(["x-linked-etag", "etag"])
                    .map(|it| it.trim_start_matches("W/").trim_matches('"'));
                let size =
                    either(["x-linked-size", "content-length"]).and_then(|it| it.parse().ok());
                let (etag, size) = (etag.filter(|it| is_plain_name(it)).zip(size))
                    .with_context(|| format!("{endpoint} gave no size or version for {name}"))?;
                Ok(Some(Remote { url, etag: etag.into(), size }))
            }
            status => bail!("{endpoint} answered {status} for {name}"),
        }
    }

    fn read(&self, remote: &Remote, range: &str) -> Result<Response<Body>> {
        let request = self.authorized(self.agent.get(&remote.url));
        let response = request.header("range", format!("bytes={range}")).call()?;
        ensure!(response.status().is_success(), "{} answered {}", self.endpoint, response.status());
        Ok(response)
    }

    /// Goes on from wherever `file` ends.
    fn download(&self, name: &str, remote: &Remote, file: &mut File) -> Result<()> {
        let held = Some(file.metadata()?.len()).filter(|&held| held < remote.size).unwrap_or(0);
        let response = self.read(remote, &format!("{held}-"))?;
        let held = if response.status() == 206 { held } else { 0 };
        file.set_len(held)?;
        let (label, bar) = (format!("Downloading {name} of {}", self.id), ProgressBar::hidden());
        bar.set_length(remote.size);
        bar.set_position(held);
        if remote.size >= ANNOUNCED_BYTES && io::stderr().is_terminal() {
            bar.set_style(ProgressStyle::with_template(
                "{msg} {bar:20} {bytes}/{total_bytes}, {eta} left",
            )?);
            bar.set_message(label);
            bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        } else if remote.size >= ANNOUNCED_BYTES {
            _ = writeln!(io::stderr(), "{label} ({})", HumanBytes(remote.size));
        }
        let mut body = bar.wrap_read(response.into_body().into_reader());
        while io::copy(&mut body.by_ref().take(1 << 20), file)? > 0 {
            (self.beat)();
        }
        bar.finish_and_clear();
        ensure!(
            bar.position() == remote.size,
            "{} of its {} bytes came",
            bar.position(),
            remote.size
        );
        Ok(())
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    make_parent(path).and_then(|()| fs::write(path, text))
}
