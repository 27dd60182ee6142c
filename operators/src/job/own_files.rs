//! Refuses a job that would write over its own input.

use std::collections::BTreeSet;

use arrow::array::RecordBatch;
use pipeline_datasets::input::files_of;
use pipeline_datasets::output::Ownership;

use crate::error::{Error, Result};
use crate::threads::map_on_threads;

const PATHS_AT_ONCE: usize = 8;

pub(super) fn refuse_rows(owned: &Ownership, rows: &RecordBatch) -> Result<()> {
    let files = BTreeSet::from_iter((0..rows.num_rows()).flat_map(|row| files_of(rows, row)));
    refuse(owned, &Vec::from_iter(files))
}

pub(super) fn refuse(owned: &Ownership, files: &[String]) -> Result<()> {
    let check = |file: &String| match owned.includes(file) {
        true => Err(Error::Settings(format!(
            "the job would write over its own input, {file}; choose another --output"
        ))),
        false => Ok(()),
    };
    map_on_threads(files, PATHS_AT_ONCE.min(files.len().div_ceil(256)), check).map(drop)
}
