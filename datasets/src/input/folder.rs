//! A folder or an S3 prefix as a manifest: every audio file below it, sorted by name.
//! Jobs' folders are left out, or their copies would double the rows.

use std::fs;
use std::path::Path;

use arrow::array::RecordBatch;
use walkdir::{DirEntry, WalkDir};

use super::rows::{Row, RowsBuilder};
use super::text::BLOCK_BYTES;
use super::written::Table;
use crate::output::JOB_FILE;
use crate::storage::{Reader, Storage, if_present, is_s3, parent};

/// Some of these can't be decoded. They are listed so that they fail aloud instead of going unseen.
const AUDIO_EXTENSIONS: [&str; 26] = [
    "wav", "flac", "mp3", "ogg", "oga", "m4a", "m4b", "mp4", "aac", "wave", "rf64", "mka", "webm",
    "opus", "aif", "aiff", "aifc", "caf", "au", "sph", "w64", "wma", "amr", "mp2", "mov", "mkv",
];

pub(super) fn has_audio_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    AUDIO_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The file at `location`, or `None` if that is a folder.
pub(super) fn open_file(storage: &Storage, location: &str) -> Result<Option<Reader>, String> {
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
            Err(_) if location.contains('*') => {
                return Err("patterns are not expanded; give the folder".into());
            }
            Err(error) => Err(error),
        }
    };
    opened.map_err(|error| error.to_string())
}

struct Found {
    /// Relative to the folder.
    name: String,
    size: u64,
    error: Option<String>,
}

/// The rows and their files' sizes. With a `file_size`, `root` is a single file.
pub(super) fn read(
    storage: &Storage,
    root: &str,
    file_size: Option<u64>,
) -> Result<(RecordBatch, Vec<u64>), String> {
    let (table, mut sizes) = (Table::of_paths(), Vec::new());
    let base = if file_size.is_some() { parent(root) } else { root };
    let mut rows = RowsBuilder::new(base, &table);
    let mut push = |Found { name, size, error }| {
        let path = format!("{}/{name}", base.trim_end_matches('/'));
        let row = Row { id: Some(&name), audio: Some(&path), error, ..Row::default() };
        rows.push(row, |_| Some(&path));
        sizes.push(size);
    };
    match file_size {
        Some(size) => {
            let name = root.rsplit('/').next().unwrap_or(root).into();
            push(Found { name, size, error: None });
        }
        None if is_s3(root) => objects(storage, root)?.into_iter().for_each(push),
        None => files(Path::new(root), push)?,
    }
    if sizes.is_empty() {
        let what =
            if is_s3(root) { "no such object, and below it are" } else { "the folder holds" };
        return Err(format!(
            "{what} no audio files (.wav, .flac, .mp3, .ogg, .m4a, .aac and the like)"
        ));
    }
    Ok((rows.finish(), sizes))
}

fn objects(storage: &Storage, root: &str) -> Result<Vec<Found>, String> {
    let listing = storage.object(root).and_then(|prefix| prefix.descendants());
    let mut objects = listing.map_err(|error| error.to_string())?;
    let jobs = objects.iter().filter_map(|(name, _)| name.strip_suffix(JOB_FILE));
    let jobs: Vec<String> = jobs.map(String::from).collect();
    objects.retain(|(name, _)| {
        has_audio_extension(Path::new(name))
            && !name.split('/').any(|part| part.starts_with('.'))
            && !jobs.iter().any(|job| name.starts_with(job))
    });
    // As a folder is walked, so that a copy in a bucket has the same order.
    objects.sort_unstable_by(|(a, _), (b, _)| a.split('/').cmp(b.split('/')));
    Ok(objects.into_iter().map(|(name, size)| Found { name, size, error: None }).collect())
}

fn files(root: &Path, mut push: impl FnMut(Found)) -> Result<(), String> {
    let is_listed = |entry: &DirEntry| {
        // This also leaves out the `._` twins that macOS adds to archives.
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_job = entry.file_type().is_dir() && entry.path().join(JOB_FILE).exists();
        entry.depth() == 0 || !(is_hidden || is_job)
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
            Ok(_) => {}
            Err(error) => match (error.path(), error.io_error()) {
                (_, Some(cause)) if error.depth() == 0 => return Err(cause.to_string()),
                (Some(path), Some(cause)) if path.is_dir() || has_audio_extension(path) => {
                    push(path, 0, Some(cause.to_string()));
                }
                // A link back to a folder above, or a dead link to something that isn't audio.
                _ => {}
            },
        }
    }
    Ok(())
}
