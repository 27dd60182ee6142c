//! Tells whether a Python stage's code is still the code that a job began with.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use pipeline_stage::protocol::ModelInfo;

/// A worker's error reaches the client as text, so these words are what marks it.
const CHANGED: &str = "its code has changed since the job began";

/// Checks a process's `info` against the `expected` digests, and names the files that differ.
pub fn check_code(info: &ModelInfo, expected: &BTreeMap<String, String>) -> Result<(), String> {
    match &info.changed_code(expected)[..] {
        [] => Ok(()),
        files => Err(code_changed(files)),
    }
}

pub(super) fn code_changed(files: &[String]) -> String {
    format!(
        "{CHANGED}, in {}; restore it, or run the job again with --accept-changes",
        files.join(", ")
    )
}

/// Whether an error's `text` is one from [`check_code`].
pub fn is_code_change(text: &str) -> bool {
    text.contains(CHANGED)
}

/// Tells one state of a file from another.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    /// The time of its last change of any kind, which copying and renaming can't keep.
    changed: SystemTime,
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    let changed = UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    Some(Stamp { inode: file.ino(), size: file.size(), changed })
}

/// The files that a loaded model was built from.
pub(super) struct SourceFiles {
    load_start: SystemTime,
    stamps: Mutex<HashMap<PathBuf, Option<Stamp>>>,
}

impl SourceFiles {
    pub(super) fn new() -> Self {
        Self { load_start: SystemTime::now(), stamps: Mutex::default() }
    }

    pub(super) fn watch(&self, path: PathBuf) {
        self.stamps.lock().entry(path).or_insert_with_key(|path| stamp(path));
    }

    /// Whether the file has changed since the model began to load.
    pub(super) fn is_newer(&self, path: &Path) -> bool {
        stamp(path).is_some_and(|stamp| stamp.changed > self.load_start)
    }

    /// Stamps also show a file that is gone, or that an older one has replaced.
    pub(super) fn have_changed(&self) -> bool {
        self.stamps.lock().iter().any(|(path, then)| stamp(path) != *then || self.is_newer(path))
    }
}
