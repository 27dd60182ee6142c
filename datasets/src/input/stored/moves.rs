//! Finds a job's recordings again after they have been moved.

use serde::Deserialize;

use crate::error::Result;
use crate::output::FinishedJob;
use crate::storage::{Storage, is_s3};

/// What was in one folder is now in another.
#[derive(Debug, PartialEq)]
pub(super) struct Move {
    from: String,
    to: String,
}

impl Move {
    /// The move that took `files` along with the job's folder, as when a whole project is copied.
    /// There is none if the folder is where it was written, or some of the files still are.
    pub(super) fn with_job(
        storage: &Storage,
        job: &FinishedJob,
        files: &[&str],
    ) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Summary {
            tables: String,
        }
        let tables = job.folder.tables();
        let summary = job.folder.summary::<Summary>()?;
        let Some(summary) = summary.filter(|summary| summary.tables != tables) else {
            return Ok(None);
        };
        if files.iter().any(|file| exists(storage, file)) {
            return Ok(None);
        }
        let folders = folders_above(&summary.tables).zip(folders_above(&tables));
        let moves = folders.map(|(from, to)| Self { from: from.into(), to: to.into() });
        Ok(Self::first_to_find(moves, storage, files))
    }

    /// Each move that would put `file` somewhere below `root`. The one that keeps most of its path
    /// comes first, so that a namesake in another folder is not taken for it.
    pub(super) fn into_folder(file: &str, root: &str) -> Vec<Self> {
        let to_root = |from: &str| Self { from: from.into(), to: root.into() };
        let mut moves = Vec::from_iter(folders_above(file).map(to_root));
        moves.reverse();
        moves
    }

    /// The first of `moves` that leads to any of `files`.
    pub(super) fn first_to_find(
        moves: impl IntoIterator<Item = Self>,
        storage: &Storage,
        files: &[&str],
    ) -> Option<Self> {
        moves.into_iter().find(|moved| {
            files.iter().filter_map(|file| moved.apply(file)).any(|file| exists(storage, &file))
        })
    }

    /// `None` if `location` was not in the folder that moved.
    pub(super) fn apply(&self, location: &str) -> Option<String> {
        let inside = location.strip_prefix(&self.from)?.strip_prefix('/')?;
        Some(format!("{}/{inside}", self.to.trim_end_matches('/')))
    }
}

fn exists(storage: &Storage, location: &str) -> bool {
    if is_s3(location) { storage.open(location).is_ok() } else { !storage.is_missing(location) }
}

/// From the nearest to a bucket, or to the file system's root, which is the empty text.
fn folders_above(location: &str) -> impl Iterator<Item = &str> {
    let folders = location.rmatch_indices('/').map(|(end, _)| &location[..end]);
    folders.take_while(|folder| *folder != "s3:/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_looked_for_under_its_longest_path_first() {
        let places = |file: &str| {
            let moves = Move::into_folder(file, "/new");
            Vec::from_iter(moves.iter().filter_map(|moved| moved.apply(file)))
        };
        assert_eq!(places("/a/b/1.wav"), ["/new/a/b/1.wav", "/new/b/1.wav", "/new/1.wav"]);
        assert_eq!(places("s3://bucket/b/1.wav"), ["/new/b/1.wav", "/new/1.wav"]);
        let moved = Move { from: "/data".into(), to: "/new".into() };
        assert_eq!(moved.apply("/data2/1.wav"), None);
    }
}
