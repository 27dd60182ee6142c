//! The files that a job has read, which can later show whether their storage is still there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::path::Path;

use arrow::array::{AsArray, RecordBatch};
use parking_lot::Mutex;
use pipeline_datasets::column;
use pipeline_datasets::input::container;
use pipeline_datasets::storage::Stamp;

const PROBES: usize = 8;
const NEIGHBOURS_ON_EACH_SIDE: usize = 2;

/// Each has its version, if this run has read it.
#[derive(Default)]
pub(super) struct KnownFiles(Mutex<BTreeMap<String, Stamp>>);

impl KnownFiles {
    pub(super) fn add_from_earlier_run(&self, files: Vec<String>) {
        let mut known = self.0.lock();
        files.into_iter().for_each(|file| _ = known.entry(file).or_default());
    }

    /// Returns one of them that this run has read before in another version, such as a tar that
    /// was replaced between two of its shards.
    pub(super) fn add(&self, files: Vec<(String, Stamp)>) -> Option<String> {
        let mut known = self.0.lock();
        let mut changed = None;
        for (file, stamp) in files {
            let earlier = known.insert(file.clone(), stamp).unwrap_or_default();
            if earlier.is_version() && stamp.is_version() && earlier != stamp {
                changed = Some(file);
            }
        }
        changed
    }

    /// Those whose paths sort next to the paths of `rows`, and so are likely on the same storage.
    pub(super) fn near(&self, rows: &RecordBatch) -> Vec<String> {
        let known = self.0.lock();
        let mut near = BTreeSet::new();
        for path in spread_paths(rows) {
            let before = known.range::<str, _>((Unbounded, Excluded(path))).rev();
            let after = known.range::<str, _>((Included(path), Unbounded));
            let both =
                before.take(NEIGHBOURS_ON_EACH_SIDE).chain(after.take(NEIGHBOURS_ON_EACH_SIDE));
            near.extend(both.map(|(file, _)| file));
        }
        near.into_iter().cloned().collect()
    }
}

/// A few local files from all over the piece that this process can open, and so a worker should.
pub(super) fn probes(rows: &RecordBatch) -> Vec<String> {
    let is_there = |path: &&str| Path::new(path).is_file() && File::open(path).is_ok();
    spread_paths(rows).filter(is_there).map(String::from).collect()
}

fn spread_paths(rows: &RecordBatch) -> impl Iterator<Item = &str> {
    let paths = rows[column::PATH].as_string::<i64>().iter();
    paths.step_by(rows.num_rows().div_ceil(PROBES).max(1)).flatten().map(container)
}
