//! Names subtitle files after their recordings, in the same folders, so that players find them.

use std::collections::{HashMap, HashSet};
use std::fmt;

use crate::input::packed::{container, member_name};

/// File systems allow 255, and a name gains a number and an extension.
const MOST_NAME_BYTES: usize = 230;
const MOST_FOLDERS: usize = 16;

/// What has one subtitle file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Recording {
    /// A file or a member of an archive, by its location.
    File(String),
    /// Audio in a table, which is named by its row's id. It has no location if the table was in memory.
    Cell { location: Option<String>, id: String },
}

impl Recording {
    pub(super) fn new(location: Option<String>, id: &str) -> Self {
        match location {
            Some(file) if container(&file) == file || member_name(&file).is_some() => {
                Self::File(file)
            }
            location => Self::Cell { location, id: id.into() },
        }
    }

    /// Its folders, and last its own name. An archive counts as a folder.
    fn names(&self) -> Vec<&str> {
        let (outer, inner) = match self {
            Self::File(location) => (container(location), member_name(location)),
            Self::Cell { id, .. } => (id.as_str(), None),
        };
        outer.split('/').chain(inner.into_iter().flat_map(|name| name.split('/'))).collect()
    }
}

impl fmt::Display for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(location) | Self::Cell { location: Some(location), .. } => location.fmt(f),
            Self::Cell { location: None, id } => id.fmt(f),
        }
    }
}

/// A relative path for each recording, from the folder that they all share. No two differ only in case.
pub(super) fn file_names(recordings: &[&Recording], extension: &str) -> Vec<String> {
    let shared = shared_folders(recordings);
    let paths =
        recordings.iter().map(|recording| safe_path(&recording.names()[shared..], extension));
    let paths = Vec::from_iter(paths);
    let mut stem_counts: HashMap<String, usize> = HashMap::new();
    for path in &paths {
        *stem_counts.entry(without_extension(path).to_lowercase()).or_default() += 1;
    }
    let mut taken = HashSet::new();
    let mut repeats: HashMap<String, usize> = HashMap::new();
    let unique_name = |path: &String| {
        let stem = without_extension(path);
        let stem = if stem_counts[&stem.to_lowercase()] == 1 { stem } else { path };
        let mut name = format!("{stem}.{extension}");
        while !taken.insert(name.to_lowercase()) {
            let number = repeats.entry(stem.to_lowercase()).or_insert(1);
            *number += 1;
            name = format!("{stem}~{number}.{extension}");
        }
        name
    };
    paths.iter().map(unique_name).collect()
}

fn shared_folders(recordings: &[&Recording]) -> usize {
    let Some(first) = recordings.first().map(|first| first.names()) else { return 0 };
    let shared_with_first = |recording: &&Recording| {
        let names = recording.names();
        names[..names.len() - 1].iter().zip(&first).take_while(|(a, b)| a == b).count()
    };
    recordings.iter().map(shared_with_first).min().unwrap_or(0)
}

/// Ids and the names in archives can be anything, and must not lead out of the folder.
fn safe_path(names: &[&str], extension: &str) -> String {
    let names = names.iter().filter(|name| !matches!(**name, "" | "."));
    let mut names = Vec::from_iter(names.map(|name| safe_name(name)));
    let file = names.pop().unwrap_or("_".into());
    names.drain(..names.len().saturating_sub(MOST_FOLDERS));
    for folder in &mut names {
        // It could otherwise have the name of a subtitle file beside it.
        if folder.to_lowercase().ends_with(&format!(".{extension}")) {
            folder.push('_');
        }
    }
    names.push(file);
    names.join("/")
}

fn safe_name(name: &str) -> String {
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(MOST_NAME_BYTES))..];
    match name {
        ".." => "_".into(),
        name => name.replace(|c: char| c.is_control() || c == '\\', "_"),
    }
}

/// An id such as `1.2` has none.
fn without_extension(path: &str) -> &str {
    let is_extension = |end: &str| {
        end.len() <= 4
            && end.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && end.bytes().any(|byte| byte.is_ascii_alphabetic())
    };
    match path.rsplit_once('.') {
        Some((stem, end)) if is_extension(end) && !stem.is_empty() && !stem.ends_with('/') => stem,
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    fn names(locations: &[&str]) -> Vec<String> {
        let recordings = locations.iter().map(|&path| Recording::new(Some(path.into()), "id"));
        file_names(&Vec::from_iter(&Vec::from_iter(recordings)), "srt")
    }

    #[test]
    fn names_follow_the_recordings_and_keep_an_extension_only_to_differ() {
        assert_eq!(names(&["/data/a/talk.v2.mp4"]), ["talk.v2.srt"]);
        assert_eq!(
            names(&["/d/a/x.wav", "/d/a/X.mp3", "/d/b/x.wav", "/d/t.tar#bytes=0+9/./s/y.flac"]),
            ["a/x.wav.srt", "a/X.mp3.srt", "b/x.srt", "t.tar/s/y.srt"]
        );
        assert_eq!(
            names(&["/t.parquet#row=1/audio", "/t.parquet#row=2/audio"]),
            ["id.srt", "id~2.srt"]
        );
    }

    #[test]
    fn any_ids_give_files_that_can_all_be_in_the_folder() {
        let long = "é".repeat(100);
        let pieces = ["/", "/", ".", "..", "a", "A", ".srt", ".wav", "~2", "\0", "\\", &long];
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut below = |end: usize| random.next_u32() as usize % end;
        let mut id = || String::from_iter((0..below(7)).map(|_| pieces[below(pieces.len())]));
        let recordings = Vec::from_iter((0..3000).map(|_| Recording::new(None, &id())));
        let paths = file_names(&Vec::from_iter(&recordings), "srt");
        let files: HashSet<String> = paths.iter().map(|path| path.to_lowercase()).collect();
        assert_eq!(files.len(), recordings.len());
        for path in &paths {
            let is_plain = |name: &str| !matches!(name, "" | "." | "..") && name.len() <= 255;
            assert!(path.split('/').all(is_plain) && !path.contains(['\0', '\\']), "{path:?}");
            let mut folders = path.match_indices('/').map(|(end, _)| path[..end].to_lowercase());
            assert!(!folders.any(|folder| files.contains(&folder)), "{path:?}");
        }
    }
}
