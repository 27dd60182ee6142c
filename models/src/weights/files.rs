//! A model's files, in a folder or on the Hub.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

use super::Heartbeat;
use super::hub::Repository;

pub(crate) enum Files {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Files {
    /// The engine names a folder by its whole path.
    pub(crate) fn open(name: &str, heartbeat: Heartbeat) -> Result<Self> {
        match (Path::new(name), Repository::named(name, heartbeat)) {
            (_, Some(repository)) => Ok(Self::Hub(repository.into())),
            (path, _) if path.is_absolute() && path.is_dir() => Ok(Self::Folder(path.into())),
            _ => bail!(
                "this is no folder, no hub id such as openai/whisper-tiny, and no python:MODULE:CLASS"
            ),
        }
    }

    /// Where one of a model's other files is: among its `own`, or else in the repository `id`.
    /// Also returns what to call that in an error.
    pub(crate) fn companion(
        own: Option<Self>,
        file: &str,
        id: &str,
        heartbeat: &Heartbeat,
    ) -> Result<(Self, String)> {
        match own {
            Some(own) if id == "." || own.has(file)? => Ok((own, "in its own folder".into())),
            _ => Ok((
                Self::open(id, Arc::clone(heartbeat)).context(id.to_string())?,
                format!("in {id}"),
            )),
        }
    }

    /// With no download.
    pub(crate) fn at_hand(&self, name: &str) -> Option<PathBuf> {
        match self {
            Self::Folder(folder) => Some(folder.join(name)).filter(|path| path.exists()),
            Self::Hub(repository) => repository.cached(name),
        }
    }

    pub(crate) fn has(&self, name: &str) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(self.at_hand(name).is_some()),
            Self::Hub(repository) => repository.has(name),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(_) => Ok(self.at_hand(name)),
            Self::Hub(repository) => repository.get(name),
        }
    }

    /// A file's first bytes, and its size.
    pub(super) fn head(&self, name: &str, len: u64) -> Result<(Vec<u8>, u64)> {
        match (self.at_hand(name), self) {
            (Some(path), _) => {
                let (file, mut bytes) = (File::open(path)?, Vec::new());
                (&file).take(len).read_to_end(&mut bytes)?;
                Ok((bytes, file.metadata()?.len()))
            }
            (None, Self::Hub(repository)) => repository.head(name, len),
            (None, Self::Folder(_)) => bail!("there is no such file"),
        }
    }

    pub(crate) fn config(&self) -> Result<serde_json::Value> {
        self.json("config.json")?.context("it has no config.json")
    }

    /// For a file that most models lack. Offline, one that is not cached counts as absent, as it
    /// does for transformers, since a copy of a whole repository has no note of what it lacks.
    pub(crate) fn rare_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let is_offline = matches!(self, Self::Hub(repository) if repository.is_offline());
        if is_offline && self.at_hand(name).is_none() { Ok(None) } else { self.json(name) }
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let read = |path| -> Result<T> {
            Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?)
        };
        self.get(name)?.map(|path| read(path).context(name.to_string())).transpose()
    }
}
