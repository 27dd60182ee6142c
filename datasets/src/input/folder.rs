//! A folder or an S3 prefix as a manifest: every audio file below it, sorted by name.
//! Jobs' folders are left out, or their copies would double the rows.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use walkdir::{DirEntry, WalkDir};

use super::rows::{Row, RowsBuilder, ids};
use super::source::{Description, Source};
use super::tars::has_tar_extension;
use super::written::Table;
use super::{ROWS_LOST, digest, slices};
use crate::column::PATH;
use crate::error::Cause;
use crate::output::JOB_FILE;
use crate::storage::{Reader, Storage, if_present, is_outage, is_s3, parent};
use crate::text::BLOCK_BYTES;

/// Some of these can't be decoded. They are listed so that they fail aloud instead of going unseen.
const AUDIO_EXTENSIONS: [&str; 33] = [
    "wav", "flac", "mp3", "ogg", "oga", "m4a", "m4b", "mp4", "aac", "wave", "rf64", "mka", "webm",
    "opus", "aif", "aiff", "aifc", "caf", "au", "sph", "w64", "wma", "amr", "mp2", "mov", "mkv",
    "m4v", "3gp", "ogv", "weba", "nist", "avi", "flv",
];

const TABLE_EXTENSIONS: [&str; 4] = [".parquet", ".arrow", ".arrows", ".feather"];
const MANIFEST_EXTENSIONS: [&str; 7] =
    [".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".scp"];

pub(super) fn has_audio_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    AUDIO_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The file at `location`, or `None` if that is a folder.
pub(super) fn open_file(storage: &Storage, location: &str) -> Result<Option<Reader>, Cause> {
    let open = || storage.start_opening(location, BLOCK_BYTES).wait();
    let opened = if is_s3(location) {
        let is_bucket = parent(location) == "s3:/";
        // Some servers answer for a prefix as if it were an empty object.
        let object = if is_bucket { Ok(None) } else { if_present(open()) };
        object.map(|object| object.filter(|object| object.size() > 0))
    } else {
        match fs::metadata(location) {
            Ok(metadata) if metadata.is_dir() => Ok(None),
            Ok(metadata) if metadata.is_file() => open().map(Some),
            Ok(_) => return Err("an input must be a regular file, not a pipe or a device".into()),
            Err(error) => Err(error),
        }
    };
    Ok(opened?)
}

#[derive(Clone)]
pub(super) struct Found {
    /// Relative to the folder.
    pub(super) name: String,
    /// Of a local file that is not audio, 0 until it is measured.
    pub(super) size: u64,
    pub(super) error: Option<String>,
}

impl Found {
    pub(super) fn folder(name: &str) -> Self {
        Self { name: name.into(), size: 0, error: None }
    }

    /// What can't be read may be a folder of audio.
    pub(super) fn is_audio(&self) -> bool {
        self.error.is_some() || has_audio_extension(Path::new(&self.name))
    }

    /// Whether it is named as audio, a shard or a manifest is.
    pub(super) fn may_hold_rows(&self) -> bool {
        let name = self.name.trim_end_matches(".gz").to_ascii_lowercase();
        self.is_audio()
            || self.is_shard()
            || MANIFEST_EXTENSIONS.iter().any(|end| name.ends_with(end))
    }

    pub(super) fn is_shard(&self) -> bool {
        let name = self.name.rsplit('/').next().unwrap_or_default();
        let is_table = TABLE_EXTENSIONS.iter().any(|it| name.trim_end_matches(".gz").ends_with(it));
        // Hugging Face datasets leaves its caches beside the shards.
        (is_table || has_tar_extension(name)) && !name.starts_with("cache-")
    }

    pub(super) fn measure(&mut self, root: &str) {
        if !is_s3(root) {
            self.size = fs::metadata(Path::new(root).join(&self.name)).map_or(0, |it| it.len());
        }
    }
}

/// A row for each of these audio files, which are below `base`. A `label` comes before their ids.
pub(super) fn of_files(
    kind: &'static str,
    base: &str,
    files: Vec<Found>,
    label: Option<&str>,
) -> Source {
    let table = Table::of_paths();
    let sizes = files.iter().map(|file| file.size).collect();
    let mut rows = RowsBuilder::new(base, &table);
    for Found { name, error, .. } in files {
        let path = match base {
            "" => name.clone(),
            base => format!("{}/{name}", base.trim_end_matches('/')),
        };
        let id = label.map(|label| format!("{label}/{name}")).unwrap_or(name);
        let row = Row { id: Some(&id), audio: Some(&path), error, ..Row::default() };
        rows.push(row, |_| Some(&path));
    }
    of_rows(kind, rows.finish(), sizes)
}

/// Rows that their ids identify, with their files' sizes if those are known.
pub(super) fn of_rows(kind: &'static str, rows: RecordBatch, sizes: Arc<[u64]>) -> Source {
    let description =
        Description { kind, carried_audio: Some(PATH.into()), ..Description::default() };
    let held = Source::held(rows.clone(), description);
    let named = rows.clone();
    Source {
        fingerprint: Arc::new(move || Ok((named.num_rows() as u64, "files", digest(ids(&named))))),
        pieces: Arc::new(move |len| {
            Box::new(slices(rows.clone(), Arc::clone(&sizes), len).map(Ok))
        }),
        ..held
    }
}

/// Every file below `root`, sorted. `is_wanted` is asked of each name, and of each folder on the way.
pub(super) fn list(
    storage: &Storage,
    root: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Vec<Found>, Cause> {
    let mut found = Vec::new();
    match is_s3(root) {
        true => found.extend(objects(storage, root)?.into_iter().filter(|it| is_wanted(&it.name))),
        false => files(Path::new(root), is_wanted, |file| found.push(file))?,
    }
    Ok(found)
}

/// The jobs' folders below `root`, which [`list`] leaves out.
pub(super) fn list_jobs(
    storage: &Storage,
    root: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Vec<Found>, Cause> {
    if is_s3(root) {
        let objects = storage.object(root)?.descendants()?;
        let jobs =
            objects.iter().filter_map(|(name, _)| name.strip_suffix(JOB_FILE)?.strip_suffix('/'));
        let mut jobs = Vec::from_iter(jobs.filter(|name| is_wanted(name)));
        jobs.sort_unstable_by(|a, b| a.split('/').cmp(b.split('/')));
        return Ok(jobs.into_iter().map(Found::folder).collect());
    }
    let mut jobs = Vec::new();
    let mut walk =
        WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next() {
        let entry = match entry {
            Ok(entry) if entry.file_type().is_dir() => entry,
            Err(error) if error.io_error().is_some_and(is_outage) => return Err(error.into()),
            _ => continue,
        };
        let name = entry.path().strip_prefix(root)?.to_string_lossy();
        let is_listed = !entry.file_name().as_encoded_bytes().starts_with(b".") && is_wanted(&name);
        let is_job = is_listed && entry.path().join(JOB_FILE).exists();
        jobs.extend(is_job.then(|| Found::folder(&name)));
        if is_job || !is_listed {
            walk.skip_current_dir();
        }
    }
    Ok(jobs)
}

fn objects(storage: &Storage, root: &str) -> Result<Vec<Found>, Cause> {
    let mut objects = storage.object(root)?.descendants()?;
    let jobs = objects.iter().filter_map(|(name, _)| name.strip_suffix(JOB_FILE));
    let jobs: Vec<String> = jobs.filter(|job| !job.is_empty()).map(String::from).collect();
    objects.retain(|(name, _)| {
        !name.split('/').any(|part| part.starts_with('.'))
            && !jobs.iter().any(|job| name.starts_with(job))
    });
    // As a folder is walked, so that a copy in a bucket has the same order.
    objects.sort_unstable_by(|(a, _), (b, _)| a.split('/').cmp(b.split('/')));
    Ok(objects.into_iter().map(|(name, size)| Found { name, size, error: None }).collect())
}

fn files(
    root: &Path,
    is_wanted: &dyn Fn(&str) -> bool,
    mut push: impl FnMut(Found),
) -> Result<(), Cause> {
    let is_listed = |entry: &DirEntry| {
        // This also leaves out the `._` twins that macOS adds to archives.
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_job = entry.file_type().is_dir() && entry.path().join(JOB_FILE).exists();
        // The walk joins names to the root as it was given.
        let name = &entry.path().as_os_str().as_encoded_bytes()[root.as_os_str().len()..];
        let is_wanted = || is_wanted(String::from_utf8_lossy(name).trim_start_matches('/'));
        entry.depth() == 0 || !(is_hidden || is_job) && is_wanted()
    };
    let mut push = |path: &Path, size, error: Option<String>| {
        let name = path.strip_prefix(root).unwrap_or(path);
        let unreadable_name =
            name.to_str().is_none().then(|| "the file name is not valid UTF-8".into());
        push(Found { name: name.to_string_lossy().into(), size, error: error.or(unreadable_name) });
    };
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_listed) {
        match entry {
            Ok(entry) if !entry.file_type().is_dir() && has_audio_extension(entry.path()) => {
                push(entry.path(), entry.metadata().map_or(0, |file| file.len()), None);
            }
            Ok(entry) if entry.file_type().is_file() && entry.path().to_str().is_some() => {
                push(entry.path(), 0, None)
            }
            Ok(_) => {}
            Err(error) => match (error.path(), error.io_error()) {
                (_, Some(cause)) if error.depth() == 0 => return Err(cause.to_string().into()),
                (_, Some(cause)) if is_outage(cause) => return Err(error.into()),
                (Some(path), Some(cause)) if path.is_dir() => {
                    push(path, 0, Some(format!("the folder's {ROWS_LOST}: {cause}")));
                }
                (Some(path), Some(cause)) if has_audio_extension(path) => {
                    push(path, 0, Some(cause.to_string()));
                }
                // A link back to a folder above, or a dead link to something that isn't audio.
                _ => {}
            },
        }
    }
    Ok(())
}
