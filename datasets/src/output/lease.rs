//! The right to write in a job's folder, which lasts as long as one run holds its lock.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::export::Export;
use super::failed::FAILED_FILE;
use super::folder::{
    Folder, INDEX, JOB_FILE, JobFile, MEDIA, STATE, SUMMARY, is_media_name, media_folder, tar_name,
};
use super::lock::{is_held, staging};
use super::shard::Cursor;
use crate::error::{Error, Result};
use crate::storage::{Checksum, Draft, Storage, if_present, is_s3};

const COPY_BYTES: usize = 8 << 20;

/// A [`WriteLease`] on its way to a worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaseToken {
    pub root: String,
    has_tars: bool,
    token: String,
}

impl LeaseToken {
    /// A file with no name, which is gone once it is closed, however the process ends. It is on the
    /// job's own disk if there is one, since the system's temporary folder may be in memory.
    pub fn scratch_file(&self, storage: &Storage) -> Result<File> {
        let folder = match is_s3(&self.root) {
            true => std::env::temp_dir().display().to_string(),
            false => staging(&WriteLease::from_token(storage, self)?),
        };
        tempfile::tempfile_in(&folder).map_err(Error::at(&folder))
    }
}

#[derive(Debug, Clone)]
pub struct WriteLease {
    pub folder: Folder,
    pub(super) token: String,
    /// The checksums of the files that it and its clones have published, by location.
    published: Arc<Mutex<HashMap<String, Checksum>>>,
}

impl WriteLease {
    pub(super) fn new(folder: Folder, token: String) -> Self {
        Self { folder, token, published: Arc::default() }
    }

    pub fn token(&self) -> LeaseToken {
        let Folder { root, has_tars, .. } = self.folder.clone();
        LeaseToken { root, has_tars, token: self.token.clone() }
    }

    /// Fails unless this process sees the very folder that the token was made for.
    pub fn from_token(storage: &Storage, token: &LeaseToken) -> Result<Self> {
        let lease =
            Self::new(Folder::new(storage, &token.root, token.has_tars), token.token.clone());
        match is_held(&lease).map_err(Error::at(&token.root))? {
            true => Ok(lease),
            false => Err(Error::new(
                &token.root,
                "the job's folder is not there, or another job has taken it; \
                 a worker must see it at the same path, and under its --allow-path",
            )),
        }
    }

    fn check(&self) -> io::Result<()> {
        is_held(self)?.then_some(()).ok_or(io::Error::other("another job has taken the folder"))
    }

    pub(super) fn create(&self, location: &str) -> Result<Draft> {
        self.explain(self.folder.storage.create(location, &staging(self)), location)
    }

    pub(super) fn publish(&self, draft: Draft, location: &str) -> Result<()> {
        self.published.lock().insert(location.into(), draft.checksum());
        self.explain(draft.publish(|| self.check()), location)
    }

    /// A write may have failed because the whole folder is gone, which is then the better message.
    fn explain<T>(&self, result: io::Result<T>, location: &str) -> Result<T> {
        result.or_else(|error| self.check().and(Err(error))).map_err(Error::at(location))
    }

    /// The checksum of a file that was published. `name` is relative to the folder.
    pub fn checksum_of(&self, name: &str) -> Option<Checksum> {
        self.published.lock().get(&self.folder.location(name)).copied()
    }

    /// Stores what the job is: before any shard is written, and when a change is accepted.
    pub fn write_job(&self, job: &JobFile) -> Result<()> {
        self.write_json(JOB_FILE, job)
    }

    /// Marks the job finished.
    pub fn conclude(&self, summary: &impl Serialize) -> Result<()> {
        self.write_json(SUMMARY, summary)
    }

    /// Marks the job unfinished, before any shard is changed.
    pub fn reopen(&self) -> Result<()> {
        self.delete(&[self.folder.location(SUMMARY)])?;
        let subtitles = self.folder.checked_subtitles()?.into_iter();
        let unedited = subtitles.filter_map(|(path, is_as_written)| is_as_written.then_some(path));
        self.delete_subtitles(&Vec::from_iter(unedited))?;
        self.delete(&Export::ALL.map(|export| self.folder.location(export.file_name())))
    }

    /// Makes the folder of the Parquet files that go with tars.
    pub fn make_index_folder(&self) -> Result<()> {
        self.folder.has_tars.then(|| self.make_folder(INDEX)).transpose().map(drop)
    }

    /// Deletes what any job wrote here but the job file, which says that the rest is ours.
    pub fn clear(&self) -> Result<()> {
        let subtitles = self.folder.listed_subtitles()?;
        if !subtitles.is_empty() {
            // The job must stop being finished first, and their list must go after them.
            self.delete(&[self.folder.location(SUMMARY)])?;
            self.delete_subtitles(&subtitles)?;
        }
        let files = self.folder.own_files()?;
        let (summary, rest) = files.split_at(files.len().min(1));
        self.delete(summary)?;
        self.delete(rest)?;
        self.delete(&self.folder.accepted_files()?)?;
        self.delete(&self.folder.checkpoint_files()?)?;
        self.delete_set_aside()?;
        if self.folder.has(FAILED_FILE)? {
            self.delete(&[self.folder.location(FAILED_FILE)])?;
        }
        self.folder.remove_empty_folders()
    }

    pub fn delete(&self, locations: &[String]) -> Result<()> {
        self.folder.storage.delete(locations).map_err(Error::at(&self.folder.root))
    }

    /// Deletes a shard's media files but those that are `kept`, which are relative to the folder.
    pub fn keep_only_media(&self, shard: u64, kept: &HashSet<String>) -> Result<()> {
        let folder = media_folder(shard);
        let names = self.folder.names_in(&self.folder.location(&folder))?.into_iter();
        let paths = names.filter(|name| is_media_name(name)).map(|name| format!("{folder}/{name}"));
        self.remove_while_held(paths.filter(|path| !kept.contains(path)).collect())
    }

    /// Deletes a shard's tar, if it has one.
    pub fn remove_tar(&self, shard: u64) -> Result<()> {
        let name = tar_name(shard);
        self.remove_while_held(Vec::from_iter(self.folder.has(&name)?.then_some(name)))
    }

    /// A worker of an earlier run must not delete what a later run wrote.
    fn remove_while_held(&self, names: Vec<String>) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.check().map_err(Error::at(&self.folder.root))?;
        self.delete(&Vec::from_iter(names.iter().map(|name| self.folder.location(name))))
    }

    pub fn make_media_folder(&self, shard: u64) -> Result<()> {
        self.make_folder(MEDIA)?;
        self.make_folder(&media_folder(shard))
    }

    /// Writes a file that lasts once its shard is published. `name` is relative to the folder.
    pub fn write_media(&self, name: &str, mut bytes: impl Read) -> Result<()> {
        let location = self.folder.location(name);
        let mut draft = self.create(&location)?;
        io::copy(&mut bytes, &mut draft).map_err(Error::at(&location))?;
        self.published.lock().insert(location.clone(), draft.checksum());
        self.explain(draft.publish_unsynced(), &location)
    }

    /// The same with the bytes of the file at `original`, which are not read if storage can link it.
    pub fn link(&self, original: &str, name: &str) -> Result<()> {
        let storage = &self.folder.storage;
        if storage.link(original, &self.folder.location(name), &staging(self)).is_ok() {
            return Ok(());
        }
        let file = storage.open(original).map_err(Error::at(original))?;
        self.write_media(name, BufReader::with_capacity(COPY_BYTES, Cursor::new(file)))
    }

    /// Copies one of the job's files among its state, and returns where. `None` if it is missing or empty.
    pub fn keep_copy(&self, name: &str) -> Result<Option<String>> {
        let original = self.folder.location(name);
        let file = if_present(self.folder.storage.open(&original)).map_err(Error::at(&original))?;
        let Some(file) = file.filter(|file| file.size() > 0) else { return Ok(None) };
        let stamp = file.stamp().0;
        let copy = self.folder.location(&format!("{STATE}/{name}.{stamp:08x}.old"));
        let mut draft = self.create(&copy)?;
        io::copy(&mut Cursor::new(file), &mut draft).map_err(Error::at(&copy))?;
        self.publish(draft, &copy).map(|()| Some(copy))
    }

    pub(super) fn make_folder(&self, name: &str) -> Result<()> {
        let location = self.folder.location(name);
        self.explain(self.folder.storage.make_folder(&location), &location)
    }

    pub(super) fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let location = self.folder.location(name);
        let mut draft = self.create(&location)?;
        let written = serde_json::to_writer_pretty(&mut draft, value).map_err(io::Error::from);
        written.and_then(|()| writeln!(draft)).map_err(Error::at(&location))?;
        self.publish(draft, &location)
    }
}
