//! A folder as a manifest: every audio file below it, sorted by name.

use std::path::Path;

use arrow::array::RecordBatch;
use walkdir::{DirEntry, WalkDir};

use super::rows::{Row, RowsBuilder};

/// Some of these can't be decoded. They are listed so that they fail aloud instead of going unseen.
const AUDIO_EXTENSIONS: [&str; 26] = [
    "wav", "flac", "mp3", "ogg", "oga", "m4a", "m4b", "mp4", "aac", "wave", "rf64", "mka", "webm",
    "opus", "aif", "aiff", "aifc", "caf", "au", "sph", "w64", "wma", "amr", "mp2", "mov", "mkv",
];

pub(super) fn has_audio_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    AUDIO_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Lists `root`, which may be a single file, with ids relative to `base`.
pub(super) fn read(root: &Path, base: &Path) -> Result<RecordBatch, String> {
    // This also leaves out the `._` twins that macOS adds to archives.
    let is_visible = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut rows = RowsBuilder::new(base);
    let mut push = |path: &Path, error: Option<String>| {
        let name = path.strip_prefix(base).unwrap_or(path);
        let unreadable_name =
            name.to_str().is_none().then(|| "the file name is not valid UTF-8".into());
        rows.push(Row {
            audio: Some(&name.to_string_lossy()),
            error: error.or(unreadable_name),
            ..Row::default()
        });
    };
    for entry in WalkDir::new(root)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_visible)
    {
        match entry {
            Ok(entry) if !entry.file_type().is_dir() && has_audio_extension(entry.path()) => {
                push(entry.path(), None)
            }
            Ok(_) => {}
            Err(error) => match (error.path(), error.io_error()) {
                (_, Some(cause)) if error.depth() == 0 => return Err(cause.to_string()),
                (Some(path), Some(cause)) if path.is_dir() || has_audio_extension(path) => {
                    push(path, Some(cause.to_string()));
                }
                // A link back to a folder above, or a dead link to something that isn't audio.
                _ => {}
            },
        }
    }
    rows.finish(
        "the folder holds no audio files (.wav, .flac, .mp3, .ogg, .m4a, .aac and the like)",
    )
}
