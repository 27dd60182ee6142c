//! A repository on the Hugging Face Hub, kept in the cache that its own clients use.
//! What is in the cache is used without asking the Hub whether there is something newer.
//!
//! `hf-hub` 0.5 gives the cache's layout. The requests and downloads are ours, because its client:
//! - has no timeouts, and takes no settings for TLS, so it can't be given the system's certificates;
//! - stores a file without checking its hash, and has all processes append to one partial file;
//! - reports no progress while it waits to retry, so the engine would take the model for hung;
//! - knows neither `HF_HUB_OFFLINE` nor `Retry-After`, and remembers no file as absent;
//! - can't read a file's header alone, as `doctor` does.
//!
//! `hf-hub` 1.0 can't be built without Xet's client and an async runtime.

mod cache;
mod checksum;
mod client;
mod download;
mod retry;
mod settings;

use std::cell::{Cell, OnceCell};
use std::fs;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use hf_hub::{Repo, RepoType};

use self::cache::{Absence, Cache};
use self::client::{Answer, Client, Remote};
use self::download::Download;
use self::retry::{Backoff, Failure};
use self::settings::Settings;
use super::Heartbeat;

/// Safe in a URL and as a file's name.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain)
}

pub(crate) struct Repository {
    id: String,
    revision: String,
    /// Once it is known, every file comes from this commit.
    commit: OnceCell<String>,
    /// The name of a file that the repository is known to have.
    known_file: OnceCell<String>,
    /// Whether the Hub has failed to say if a file that is likely absent is so.
    is_unreachable: Cell<bool>,
    cache: Cache,
    client: Client,
    heartbeat: Heartbeat,
}

impl Repository {
    /// `None` unless `name` is `owner/model` or `owner/model@revision`.
    pub(super) fn named(name: &str, heartbeat: Heartbeat) -> Option<Self> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let (owner, model) = id.split_once('/')?;
        [owner, model].into_iter().chain(revision.split('/')).all(is_plain_name).then_some(())?;
        let settings = Settings::from_environment();
        let repo = Repo::with_revision(id.into(), RepoType::Model, revision.into());
        let cache = Cache::new(&settings.cache, &repo, heartbeat.clone());
        Some(Self {
            id: id.into(),
            revision: revision.into(),
            commit: cache.commit().map_or_else(OnceCell::new, OnceCell::from),
            known_file: OnceCell::new(),
            is_unreachable: Cell::new(false),
            cache,
            client: Client::new(settings),
            heartbeat,
        })
    }

    pub(super) fn cached(&self, name: &str) -> Option<PathBuf> {
        let path = self.cache.get(self.commit.get()?, name)?;
        _ = self.known_file.set(name.into());
        Some(path)
    }

    pub(super) fn is_offline(&self) -> bool {
        self.client.settings().is_offline
    }

    pub(super) fn has(&self, name: &str) -> Result<bool> {
        Ok(self.cached(name).is_some() || self.find(name)?.is_some())
    }

    /// The file, downloaded if need be. `None` if the repository has none of that name.
    pub(super) fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        let Some(remote) = self.find(name)? else { return Ok(None) };
        let folder = self.cache.folder().display();
        let stored = self.store(name, &remote);
        stored.map(Some).with_context(|| format!("can't download {name} into {folder}"))
    }

    /// A file's first bytes and its size, with no more downloaded.
    pub(super) fn head(&self, name: &str, len: u64) -> Result<(Vec<u8>, u64)> {
        let size = self.find(name)?.context("there is no such file")?.size;
        let path = self.path(name);
        let mut bytes = vec![0; len.min(size) as usize];
        if !bytes.is_empty() {
            Backoff::new(&self.heartbeat).run(|| {
                let (_, mut body) = self.client.read(&path, 0..len.min(size))?;
                body.read_exact(&mut bytes).map_err(Failure::transient)
            })?;
        }
        Ok((bytes, size))
    }

    fn path(&self, name: &str) -> String {
        let revision = self.commit.get().unwrap_or(&self.revision).replace('/', "%2F");
        format!("{}/resolve/{revision}/{name}", self.id)
    }

    fn store(&self, name: &str, remote: &Remote) -> Result<PathBuf> {
        let blobs = self.cache.blobs();
        fs::create_dir_all(&blobs)?;
        let _lock = self.cache.lock(&remote.etag);
        if let Some(path) = self.cached(name) {
            return Ok(path);
        }
        let blob = blobs.join(&remote.etag);
        let is_whole = fs::metadata(&blob).is_ok_and(|file| file.len() == remote.size);
        if !(is_whole && self.cache.is_sound(&blob, &remote.etag)) {
            let download = Download {
                client: &self.client,
                path: &self.path(name),
                remote,
                label: &format!("{name} of {}", self.id),
                blobs: &blobs,
                heartbeat: &self.heartbeat,
            };
            download.run()?;
            self.cache.set_sound(&remote.etag);
        }
        Ok(self.cache.link(self.pin(&remote.commit), name, &remote.etag)?)
    }

    /// Takes `commit` for the revision's, unless that is known. Returns the one in use.
    fn pin(&self, commit: &str) -> &str {
        self.commit.get_or_init(|| {
            self.cache.set_commit(commit);
            commit.into()
        })
    }

    /// Describes a file that the cache lacks. `None` if the repository has none of that name.
    fn find(&self, name: &str) -> Result<Option<Remote>> {
        let commit = self.commit.get();
        let is_damaged = commit.is_some_and(|commit| self.cache.snapshot(commit, name).exists());
        let absence = commit.and_then(|commit| self.cache.absence(commit, name));
        let is_offline = self.is_offline();
        let folder = self.cache.folder().display();
        match absence.filter(|_| !is_damaged) {
            Some(Absence::Certain) => Ok(None),
            Some(Absence::Likely) if is_offline || self.is_unreachable.get() => Ok(None),
            // A model that is all in the cache must still load with no network.
            Some(Absence::Likely) => {
                Ok(self.ask(name).inspect_err(|_| self.is_unreachable.set(true)).unwrap_or(None))
            }
            None if is_offline && is_damaged => {
                bail!(
                    "{name} in {folder} fails its hash; unset HF_HUB_OFFLINE to download it again"
                )
            }
            None if is_offline => bail!("{name} is not in {folder}, and HF_HUB_OFFLINE is set"),
            None => Backoff::new(&self.heartbeat).run(|| self.ask(name)).with_context(|| {
                let damage = if is_damaged { ", whose cached copy fails its hash" } else { "" };
                format!("can't find {name} of {}{damage}", self.id)
            }),
        }
    }

    /// Asks the Hub once, and remembers what it says.
    fn ask(&self, name: &str) -> Result<Option<Remote>, Failure> {
        match self.client.look_up(&self.path(name))? {
            Answer::Found(remote) => {
                self.cache.clear_absent(self.pin(&remote.commit), name);
                _ = self.known_file.set(name.into());
                Ok(Some(remote))
            }
            Answer::Absent { commit } => {
                self.cache.set_absent(&Absence::Certain, self.pin(&commit), name);
                Ok(None)
            }
            Answer::Unexplained { commit } => {
                let commit = match commit {
                    Some(commit) => commit,
                    None => self.commit_of_known_file()?,
                };
                self.cache.set_absent(&Absence::Likely, self.pin(&commit), name);
                Ok(None)
            }
        }
    }

    /// A bare 404 means that a file is absent only if the same server has another of our files.
    fn commit_of_known_file(&self) -> Result<String, Failure> {
        let answer = self.known_file.get().map(|name| self.client.look_up(&self.path(name)));
        match answer.transpose()? {
            Some(Answer::Found(remote)) => Ok(remote.commit),
            _ => Err(Failure::permanent(anyhow!(
                "there is no such folder, and {} answered 404: check the model's name, HF_ENDPOINT and HF_TOKEN",
                self.client.host()
            ))),
        }
    }
}
