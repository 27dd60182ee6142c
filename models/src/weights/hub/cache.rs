//! One repository's folder in the cache that the Hub's own clients use.
//!
//! `hf-hub` knows the folder's name, its snapshots and its refs. The rest is here. What only
//! this program needs to remember is under `.pipeline`, which other clients ignore.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{CacheRepo, Repo};
use pipeline_stage::protocol::cache_folder;

use super::{checksum, is_plain_name};
use crate::weights::Heartbeat;

/// The text of a marker that the Hub itself vouched for. Other clients leave markers empty, and
/// some write one after any 404.
const CONFIRMED: &str = "EntryNotFound";

/// What is remembered of a file that a commit lacks.
#[derive(PartialEq)]
pub(super) enum Absence {
    Certain,
    /// It is believed only while the Hub can't be asked.
    Likely,
}

pub(super) struct Cache {
    layout: CacheRepo,
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
    /// The stamps of files that failed their hash, so that each is read only once.
    damaged: RefCell<HashSet<String>>,
    heartbeat: Heartbeat,
}

impl Cache {
    pub(super) fn new(root: &Path, repo: &Repo, heartbeat: Heartbeat) -> Self {
        Self {
            layout: hf_hub::Cache::new(root.into()).repo(repo.clone()),
            folder: root.join(repo.folder_name()),
            locks: root.join(".locks").join(repo.folder_name()),
            revision: repo.revision().into(),
            damaged: RefCell::default(),
            heartbeat,
        }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    /// The commit that the revision stood for when the Hub was first asked.
    pub(super) fn commit(&self) -> Option<String> {
        if checksum::is_hex(&self.revision, 40) {
            return Some(self.revision.clone());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(&self.revision)).ok()?;
        Some(commit.trim().to_string()).filter(|commit| is_plain_name(commit))
    }

    pub(super) fn set_commit(&self, commit: &str) {
        // `doctor` works with a cache that can't be written, and a download reports that itself.
        _ = self.layout.create_ref(commit);
    }

    pub(super) fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.layout.pointer_path(commit).join(name)
    }

    /// The file, unless it is missing or damaged. Only large files are held to their hashes here,
    /// since people edit a cached config on purpose.
    pub(super) fn get(&self, commit: &str, name: &str) -> Option<PathBuf> {
        let path = Some(self.snapshot(commit, name)).filter(|path| path.exists())?;
        let target = fs::read_link(&path).unwrap_or_default();
        let etag = target.file_name().and_then(|etag| etag.to_str()).unwrap_or_default();
        (!checksum::is_sha256(etag) || self.is_sound(&path, etag)).then_some(path)
    }

    /// Hashes the file, unless it has passed since it was last written.
    pub(super) fn is_sound(&self, path: &Path, etag: &str) -> bool {
        let Some(stamp) = stamp(path, etag) else { return false };
        if self.stamp_paths(&stamp).any(|path| path.exists()) {
            return true;
        }
        if self.damaged.borrow().contains(&stamp) {
            return false;
        }
        let is_sound = checksum::matches(path, etag, &self.heartbeat).unwrap_or(false);
        if is_sound {
            self.write_stamp(&stamp);
        } else {
            self.damaged.borrow_mut().insert(stamp);
        }
        is_sound
    }

    /// Records that a blob has just passed its hash.
    pub(super) fn set_sound(&self, etag: &str) {
        stamp(&self.blobs().join(etag), etag).inspect(|stamp| self.write_stamp(stamp));
    }

    /// The second place serves a cache that this user can't write.
    fn stamp_paths(&self, stamp: &str) -> impl Iterator<Item = PathBuf> {
        let own = cache_folder().map(|folder| folder.join("pipeline/checked-weights"));
        let folders = [self.folder.join(".pipeline/checked")].into_iter().chain(own);
        folders.map(move |folder| folder.join(stamp))
    }

    fn write_stamp(&self, stamp: &str) {
        _ = self.stamp_paths(stamp).find(|path| write(path, "").is_ok());
    }

    pub(super) fn absence(&self, commit: &str, name: &str) -> Option<Absence> {
        match fs::read_to_string(self.marker(&Absence::Certain, commit, name)) {
            Ok(text) if text == CONFIRMED => Some(Absence::Certain),
            Ok(_) => Some(Absence::Likely),
            Err(_) => {
                self.marker(&Absence::Likely, commit, name).exists().then_some(Absence::Likely)
            }
        }
    }

    pub(super) fn set_absent(&self, absence: &Absence, commit: &str, name: &str) {
        let text = if *absence == Absence::Certain { CONFIRMED } else { "" };
        _ = write(&self.marker(absence, commit, name), text);
    }

    pub(super) fn clear_absent(&self, commit: &str, name: &str) {
        for absence in [Absence::Certain, Absence::Likely] {
            _ = fs::remove_file(self.marker(&absence, commit, name));
        }
    }

    /// Other clients believe `.no_exist` for ever, so only what is certain goes there.
    fn marker(&self, absence: &Absence, commit: &str, name: &str) -> PathBuf {
        let part = if *absence == Absence::Certain { ".no_exist" } else { ".pipeline/absent" };
        self.folder.join(part).join(commit).join(name)
    }

    /// Waits for any other process that is downloading this blob. It only saves work, so a file
    /// system with no locks is no fault.
    pub(super) fn lock(&self, etag: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file = File::create(self.locks.join(format!("{etag}.lock"))).ok()?;
        while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            (self.heartbeat)();
            std::thread::sleep(Duration::from_millis(200));
        }
        Some(file)
    }

    /// Makes a blob the snapshot's file of this name, in place of any that is there.
    pub(super) fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<PathBuf> {
        let link = self.snapshot(commit, name);
        make_parent(&link)?;
        let up = "../".repeat(2 + name.matches('/').count());
        let new = self.blobs().join(format!("{:016x}.link", fastrand::u64(..)));
        match symlink(Path::new(&up).join("blobs").join(etag), &new) {
            Ok(()) => fs::rename(new, &link)?,
            // Where there are no links, the Hub's clients keep the file itself in the snapshot.
            Err(_) => fs::rename(self.blobs().join(etag), &link)?,
        }
        Ok(link)
    }
}

/// A name that changes whenever the file is written.
fn stamp(path: &Path, etag: &str) -> Option<String> {
    let file = fs::metadata(path).ok()?;
    Some(format!("{etag}-{}-{}.{}", file.len(), file.mtime(), file.mtime_nsec()))
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    make_parent(path).and_then(|()| fs::write(path, text))
}
