//! The versions of rows' files, as the client sees them now.

use std::collections::{BTreeSet, HashMap};

use arrow::array::RecordBatch;
use pipeline_datasets::input::files_of;
use pipeline_datasets::storage::{NOT_SET_UP, Stamp, is_s3, outage_kind};

use super::prepare::Prepared;
use crate::error::{Error, Result};
use crate::threads::map_on_threads;
use pipeline_flow::Workers;

const OBJECTS_AT_ONCE: usize = 16;
/// Threads pay off on a network mount, and cost little beside so many opens on a local disk.
const LOCAL_FILES_FOR_A_THREAD: usize = 128;

/// One stamp for each row. The files of those that are not wanted stay unopened.
pub(super) fn present_stamps(
    prepared: &Prepared,
    rows: &RecordBatch,
    is_wanted: impl Fn(usize) -> bool,
) -> Result<Vec<Stamp>> {
    let of_rows: Vec<Vec<String>> = (0..rows.num_rows())
        .map(|row| if is_wanted(row) { files_of(rows, row) } else { Vec::new() })
        .collect();
    let files = Vec::from_iter(BTreeSet::from_iter(of_rows.iter().flatten()));
    let stamp = |file: &&String| match prepared.storage.stamp(file) {
        // Only running workers need have credentials for the audio's bucket.
        Err(error)
            if outage_kind(&error) == Some(NOT_SET_UP)
                && matches!(prepared.engine.placement().workers, Workers::Running { .. }) =>
        {
            Ok(Stamp::NONE)
        }
        stamp => stamp.map_err(|error| Error::Storage(format!("{file}: {error}"))),
    };
    let threads = match files.iter().any(|file| is_s3(file)) {
        true => OBJECTS_AT_ONCE,
        false => OBJECTS_AT_ONCE.min(files.len().div_ceil(LOCAL_FILES_FOR_A_THREAD)),
    };
    let stamps = map_on_threads(&files, threads, stamp)?;
    let stamps: HashMap<&String, Stamp> = files.into_iter().zip(stamps).collect();
    let of_row = |files: &Vec<String>| Stamp::combine(files.iter().map(|file| stamps[file]));
    Ok(of_rows.iter().map(of_row).collect())
}

/// What workers on other hosts should find under the rows' paths. All hosts see one bucket alike.
pub(super) fn expected_of_workers(prepared: &Prepared, rows: &RecordBatch) -> Result<Vec<Stamp>> {
    if !matches!(prepared.engine.placement().workers, Workers::Running { .. }) {
        return Ok(Vec::new());
    }
    let is_local = |row| files_of(rows, row).iter().all(|file| !is_s3(file));
    prepared.retrier.run(|| present_stamps(prepared, rows, is_local))
}
