//! A subtitle file for each recording, made from a job's shards once all are written.
//!
//! A recording's rows may lie in any shards, so the files are an export, and no shard's media. Their
//! list is written before them and deleted after them, so no kill leaves a file that it doesn't name.
//! People correct subtitles, so a file that differs from the job's is never replaced.

mod cues;
mod names;
mod recordings;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use pipeline_transcript::subtitles::SubtitleFormat;
use serde::{Deserialize, Serialize};

pub use self::cues::TimedColumn;
use self::recordings::{SubtitleFile, each_file};
use super::folder::{Folder, SUBTITLE_LIST, SUBTITLES};
use super::lease::WriteLease;
use crate::error::{Error, Result};
use crate::storage::{Checksum, is_s3};
use crate::threads::map_on_threads;

const FILES_AT_ONCE: usize = 16;

/// A line of the list.
#[derive(Serialize, Deserialize)]
struct Entry {
    /// Relative to the job's folder.
    path: String,
    recording: String,
    cues: usize,
    checksum: Checksum,
}

pub(super) fn write_list(
    folder: &Folder,
    format: SubtitleFormat,
    shards: u64,
    out: &mut dyn Write,
) -> Result<()> {
    let location = folder.location(SUBTITLE_LIST);
    each_file(folder, format, shards, |files| {
        for SubtitleFile { path, recording, cues, text } in files {
            let entry = Entry { path, recording, cues, checksum: Checksum::of(text.as_bytes()) };
            writeln!(out, "{}", serde_json::json!(entry)).map_err(Error::at(&location))?;
        }
        Ok(())
    })
}

/// Writes those of the files that are missing or cut short.
pub(super) fn write_files(lease: &WriteLease, format: SubtitleFormat, shards: u64) -> Result<()> {
    let folder = &lease.folder;
    let write = |file: &SubtitleFile| match state_of(folder, file)? {
        State::Written => Ok(()),
        State::Incomplete => lease.write_media(&file.path, file.text.as_bytes()),
        State::Other => Err(Error::new(
            folder.location(&file.path),
            "someone has edited or added it, so it was left as it is; move it out of the folder, and run the job again",
        )),
    };
    each_file(folder, format, shards, |files| {
        for name in folders_of(files.iter().map(|file| file.path.as_str())) {
            lease.make_folder(name)?;
        }
        map_on_threads(&files, FILES_AT_ONCE, write).map(drop)
    })?;
    let list = folder.location(SUBTITLE_LIST);
    lease.create(&list)?.sync_file_system().map_err(Error::at(&list))
}

enum State {
    Written,
    /// It is missing, or has only the start of its text.
    Incomplete,
    Other,
}

fn state_of(folder: &Folder, file: &SubtitleFile) -> Result<State> {
    Ok(match folder.read_subtitles(&file.path)? {
        Some(found) if found == file.text.as_bytes() => State::Written,
        Some(found) if !file.text.as_bytes().starts_with(&found) => State::Other,
        _ => State::Incomplete,
    })
}

/// The folders that hold these files, each before those within it.
fn folders_of<'a>(paths: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
    paths.flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end])).collect()
}

impl Folder {
    fn read_subtitles(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let location = self.location(path);
        self.storage.read(&location).map_err(Error::at(&location))
    }

    /// The list may have been edited, so only lines that name a file among the subtitles count.
    fn subtitle_list(&self) -> Result<Vec<Entry>> {
        if !self.has(SUBTITLE_LIST)? {
            return Ok(Vec::new());
        }
        let list = self.read_subtitles(SUBTITLE_LIST)?.unwrap_or_default();
        let lines = list.split(|&byte| byte == b'\n');
        let entries = lines.filter_map(|line| serde_json::from_slice::<Entry>(line).ok());
        let is_inside = |entry: &Entry| {
            Path::new(&entry.path).starts_with(SUBTITLES)
                && entry.path.split('/').all(|name| name != "..")
        };
        Ok(entries.filter(is_inside).collect())
    }

    /// The paths of all the files that are listed.
    pub(super) fn listed_subtitles(&self) -> Result<Vec<String>> {
        Ok(self.subtitle_list()?.into_iter().map(|entry| entry.path).collect())
    }

    /// The path of each file that is listed, and whether it is as it was written.
    pub(super) fn checked_subtitles(&self) -> Result<Vec<(String, bool)>> {
        map_on_threads(&self.subtitle_list()?, FILES_AT_ONCE, |entry| {
            let found = self.read_subtitles(&entry.path)?.map(|bytes| Checksum::of(&bytes));
            Ok((entry.path.clone(), found == Some(entry.checksum)))
        })
    }

    /// The location of a file that has something else than the job's subtitles, or than their start.
    pub(super) fn edited_subtitles(
        &self,
        format: SubtitleFormat,
        shards: u64,
    ) -> Result<Option<String>> {
        let mut edited = None;
        each_file(self, format, shards, |files| {
            let states = map_on_threads(&files, FILES_AT_ONCE, |file| state_of(self, file))?;
            let found = files.iter().zip(states).find(|(_, state)| matches!(state, State::Other));
            edited = edited.take().or(found.map(|(file, _)| self.location(&file.path)));
            Ok(())
        })?;
        Ok(edited)
    }
}

impl WriteLease {
    /// Deletes subtitle files by their paths, and the folders that this empties.
    pub(super) fn delete_subtitles(&self, paths: &[String]) -> Result<()> {
        let folder = &self.folder;
        self.delete(&Vec::from_iter(paths.iter().map(|path| folder.location(path))))?;
        if !is_s3(&folder.root) {
            for name in folders_of(paths.iter().map(String::as_str)).into_iter().rev() {
                _ = std::fs::remove_dir(folder.location(name));
            }
        }
        Ok(())
    }
}
