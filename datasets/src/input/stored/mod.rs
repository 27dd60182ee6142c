//! A finished job as an input, with all its columns and its latest audio.
//!
//! That audio is what the job wrote, or else what its own input named. Stored features stand in for
//! it where they are just what the reader needs.

mod job_rows;
mod moves;
mod payload;
mod relisted;
mod sources;

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};

pub use self::job_rows::JobRows;
use super::header::NO_AUDIO_COLUMN;
use super::pattern::is_pattern;
use super::pieces::Pieces;
use super::slices;
use super::source::{Description, Roles, Source};
use crate::Columns;
use crate::column::PATH;
use crate::error::{Error, Result};
use crate::output::{FinishedJob, Folder, table};
use crate::storage::{Storage, parent};

/// `None` if `location` is not a job's folder.
pub(super) fn open(storage: &Storage, location: &str, columns: &Columns) -> Result<Option<Source>> {
    let Some((folder, file)) = Folder::existing(storage, location)? else { return Ok(None) };
    let Some(job) = FinishedJob::open(folder, file)? else {
        let cause = "the job that writes this folder has not finished; run it again to resume it";
        return Err(Error::new(location, cause));
    };
    let reader = Arc::new(JobRows::open(storage, job.clone(), columns)?);
    let first = reader.of_shard(&job.first_with_good_rows()?)?;
    if let Some(cause) = lack_of_audio(&first, &job).filter(|_| !columns.are_prompts) {
        let cause = format!("{NO_AUDIO_COLUMN}: {cause}; name one with --audio-column");
        return Err(Error::new(location, cause));
    }
    let fingerprint = (job.totals.rows, "rows", job.digest());
    Ok(Some(Source {
        description: describe(&reader, &job, columns),
        schema: first.schema(),
        estimated_rows: job.totals.rows,
        stored_features: reader.reads_features().then(|| job.job.settings["features"].clone()),
        fingerprint: Arc::new(move || Ok(fingerprint.clone())),
        pieces: Arc::new(move |rows| pieces(job.clone(), Arc::clone(&reader), rows)),
    }))
}

/// Why a job has no audio, going by the `first` shard in which some row succeeded.
fn lack_of_audio<'a>(first: &'a RecordBatch, job: &FinishedJob) -> Option<&'a str> {
    let has_good_rows = job.totals.rows > job.totals.errors;
    let mut errors = first[table::ERROR].as_string::<i64>().iter().flatten();
    let cause = errors.find(|error| error.starts_with(sources::NO_AUDIO))?;
    (has_good_rows && first[PATH].null_count() == first.num_rows()).then_some(cause)
}

fn describe(reader: &JobRows, job: &FinishedJob, columns: &Columns) -> Description {
    let named = |name: &Option<String>, usual: &str| Some(name.as_deref().unwrap_or(usual).into());
    let mut description = Description {
        kind: if reader.reads_features() { "job's features" } else { "job's output" },
        files: Some(job.totals.shards as usize),
        columns: Roles {
            id: columns.id.clone(),
            audio: columns.audio.clone(),
            text: named(&columns.text, table::TEXT),
            ..Roles::default()
        },
        ..Description::default()
    };
    reader.warnings().into_iter().for_each(|warning| description.warn(warning));
    description
}

/// No piece spans two shards, so that a resumed job finds the pieces that earlier releases cut.
fn pieces(job: FinishedJob, reader: Arc<JobRows>, rows: usize) -> Pieces {
    Box::new((0..job.totals.shards).flat_map(move |index| {
        match job.shard(index).and_then(|shard| reader.of_shard(&shard)) {
            Ok(all) => slices(all, Arc::default(), rows).map(Ok).collect(),
            Err(error) => vec![Err(error.into())],
        }
    }))
}

/// A warning, if `location` stands for the shards or the audio files of a job that has not finished.
pub fn unfinished_job_around(storage: &Storage, location: &str) -> Option<String> {
    let mut root = location;
    while is_pattern(root) {
        root = parent(root);
    }
    let root = Folder::root_around(root);
    let folder = Folder::new(storage, root, false);
    // Any fault of the storage shows when the files themselves are read.
    let is_unfinished = root != location && folder.has_job().ok()? && !folder.has_summary().ok()?;
    is_unfinished.then(|| {
        format!("the job in {root} has not finished, so these are only the rows that it has so far")
    })
}
