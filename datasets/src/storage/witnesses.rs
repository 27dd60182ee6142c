//! Tells files that are missing from storage that is away.
//!
//! A mount that has vanished answers "no such file" for everything, and a bucket whose policy is
//! wrong answers "access denied". So a file is blamed only while other files near it can be opened.

use std::collections::{BTreeMap, HashMap};
use std::io;

use serde::{Deserialize, Serialize};

use super::faults::{FILES_GONE, OUTAGE, is_unreachable};
use super::{S3_SCHEME, Storage, is_s3, parent};
use crate::threads::map_on_threads;

/// So many witnesses are asked about one folder, since a user may have deleted one or two.
const WITNESSES_ASKED: usize = 4;
const FOLDERS_JUDGED: usize = 64;
/// Fewer absent files than this, among rows that work, say nothing about their whole bucket or mount.
const FILES_THAT_SUGGEST_AN_OUTAGE: usize = 8;
const OBJECTS_AT_ONCE: usize = 32;
const SAMPLED_OBJECTS_TRIED: usize = 64;

/// In the error of an outage that may as well be a folder whose files were deleted.
pub const MAY_BE_A_MOUNT_POINT: &str = "is empty, as a mount point is";

/// Files that can show whether storage is there.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Witnesses {
    /// Files that were opened earlier. Those that were seen most recently come first.
    pub opened: Vec<String>,
    /// Files from all over the input, which may not exist. They are tried if nothing was opened.
    pub sampled: Vec<String>,
    /// Whether an empty folder that should hold many files is taken for a mount that is yet to come.
    pub waits_for_mounts: bool,
}

impl Witnesses {
    /// Checks that `absent` files, which were missing or forbidden, are themselves to blame.
    ///
    /// # Errors
    /// An outage, if the storage is away or was a moment ago.
    pub fn confirm_absence(&self, storage: &Storage, absent: &[String]) -> io::Result<()> {
        let mut opener = Opener { storage, faults: HashMap::new() };
        let by_folder: BTreeMap<&str, &String> =
            absent.iter().map(|file| (parent(file), file)).collect();
        for file in by_folder.values().step_by(by_folder.len().div_ceil(FOLDERS_JUDGED).max(1)) {
            self.confirm_storage_of(file, absent, &mut opener)?;
        }
        if self.waits_for_mounts && absent.len() >= FILES_THAT_SUGGEST_AN_OUTAGE {
            let empty = by_folder.keys().find_map(|folder| storage.empty_ancestor(folder));
            empty.map_or(Ok(()), |folder| Err(away(format!("{folder} {MAY_BE_A_MOUNT_POINT}"))))?;
        }
        // The storage may have come back since these were tried, and before the witnesses were.
        let still_absent = |file: &String| match storage.open(file) {
            Err(error) if is_unreachable(&error) => Ok(()),
            _ => Err(away(format!("{file} could not be opened a moment ago"))),
        };
        let threads = if absent.iter().any(|file| is_s3(file)) { OBJECTS_AT_ONCE } else { 1 };
        map_on_threads(absent, threads, still_absent).map(drop)
    }

    fn confirm_storage_of(
        &self,
        file: &str,
        absent: &[String],
        opener: &mut Opener<'_>,
    ) -> io::Result<()> {
        let is_in_same_store = |other: &&String| store(other) == store(file);
        let known = self.opened.iter().filter(is_in_same_store);
        if let Some(depth) = known.clone().map(|other| shared_depth(file, other)).max() {
            let nearest = known.filter(|other| shared_depth(file, other) == depth);
            return match opener.fault_of_all(nearest.take(WITNESSES_ASKED)) {
                Some(fault) => {
                    Err(away(format!("files that were read earlier are gone ({fault})")))
                }
                None => Ok(()),
            };
        }
        let is_stray = !self.opened.is_empty()
            && absent.iter().filter(is_in_same_store).count() < FILES_THAT_SUGGEST_AN_OUTAGE;
        let Err(error) = opener.storage.open(file) else { return Ok(()) };
        let is_merely_missing = error.kind() == io::ErrorKind::NotFound
            && (is_s3(file) || opener.storage.has_entries(parent(file)));
        if is_stray || is_merely_missing {
            return Ok(());
        }
        let most = if is_s3(file) { SAMPLED_OBJECTS_TRIED } else { usize::MAX };
        let mut sampled = self.sampled.iter().filter(is_in_same_store).take(most);
        match sampled.any(|other| opener.storage.open(other).is_ok()) {
            true => Ok(()),
            false => Err(away(format!("it sees none of the input's files ({file}: {error})"))),
        }
    }
}

fn away(evidence: String) -> io::Error {
    io::Error::new(OUTAGE, format!("{FILES_GONE}: {evidence}"))
}

/// Opens each witness once, however many folders it speaks for.
struct Opener<'a> {
    storage: &'a Storage,
    faults: HashMap<String, Option<String>>,
}

impl Opener<'_> {
    /// Why the first of `files` can't be opened, if none of them can.
    fn fault_of_all<'f>(&mut self, files: impl Iterator<Item = &'f String>) -> Option<String> {
        let mut first = None;
        for file in files {
            let open = || self.storage.open(file).err().map(|error| format!("{file}: {error}"));
            let fault = self.faults.entry(file.clone()).or_insert_with(open).clone()?;
            first.get_or_insert(fault);
        }
        first
    }
}

/// A location's bucket, or `None` for a local file.
fn store(location: &str) -> Option<&str> {
    location.strip_prefix(S3_SCHEME)?.split('/').next()
}

/// How many folders the paths of two files have in common.
fn shared_depth(first: &str, second: &str) -> usize {
    let pairs = parent(first).split('/').zip(parent(second).split('/'));
    pairs.take_while(|(one, other)| one == other).count()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_is_blamed_only_while_its_nearest_witnesses_are_there() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", root.path().display());
        for name in ["one/a/1.wav", "two/a/1.wav"] {
            fs::create_dir_all(parent(&path(name))).unwrap();
            fs::write(path(name), "").unwrap();
        }
        let opened = vec![path("one/a/1.wav"), path("two/a/1.wav")];
        let witnesses = Witnesses { opened, ..Witnesses::default() };
        let is_blamed =
            |name| witnesses.confirm_absence(&Storage::default(), &[path(name)]).is_ok();
        assert!(is_blamed("two/a/2.wav") && is_blamed("two/b/1.wav"));
        assert!(!is_blamed("two/a/1.wav"), "it has come back");
        fs::remove_dir_all(path("two/a")).unwrap();
        assert!(!is_blamed("two/a/2.wav") && !is_blamed("two/b/1.wav"));
        assert!(is_blamed("one/b/1.wav"));
    }

    #[test]
    fn with_no_witness_an_empty_folder_needs_a_sampled_file_that_opens() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", root.path().display());
        fs::create_dir(path("mount")).unwrap();
        fs::write(path("here.wav"), "").unwrap();
        let is_blamed = |name, sampled| {
            let witnesses = Witnesses { sampled: vec![path(sampled)], ..Witnesses::default() };
            witnesses.confirm_absence(&Storage::default(), &[path(name)]).is_ok()
        };
        assert!(is_blamed("gone.wav", "gone.wav"));
        assert!(is_blamed("mount/1.wav", "here.wav"));
        assert!(!is_blamed("mount/1.wav", "mount/2.wav"));
    }
}
