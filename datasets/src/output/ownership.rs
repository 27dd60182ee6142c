//! Whether clearing a job's folder could delete a file, by whatever path that file is named.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::export::Export;
use super::folder::{Folder, INDEX, MEDIA, SUMMARY};
use crate::storage::is_s3;

/// The same for a folder under any name: through a link, or through another mount of it.
#[derive(Clone, PartialEq, Eq, Hash)]
enum FolderId {
    Local {
        device: u64,
        inode: u64,
    },
    /// A prefix in a bucket, or a folder that does not exist yet.
    Named(PathBuf),
}

impl FolderId {
    fn of(path: &Path) -> Self {
        let is_local = !path.to_str().is_some_and(is_s3);
        match is_local.then(|| fs::metadata(path).ok()).flatten() {
            Some(metadata) => Self::Local { device: metadata.dev(), inode: metadata.ino() },
            None => Self::Named(path.into()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    /// Where all that there is may be the job's.
    Subfolder,
    Outside,
}

pub struct Ownership {
    root: FolderId,
    subfolders: HashSet<FolderId>,
    /// Many files share a folder.
    places: Mutex<HashMap<PathBuf, Place>>,
}

impl Ownership {
    pub fn of(folder: &Folder) -> Self {
        let root = Path::new(folder.root());
        let of_shards = fs::read_dir(root.join(MEDIA)).into_iter().flatten().flatten();
        let subfolders = [root.join(MEDIA), root.join(INDEX)].into_iter();
        let subfolders = subfolders.chain(of_shards.map(|entry| entry.path()));
        Self {
            root: FolderId::of(root),
            subfolders: subfolders.map(|path| FolderId::of(&path)).collect(),
            places: Mutex::default(),
        }
    }

    /// Whether that is the job's folder, or a file or a folder that clearing it could empty or delete.
    pub fn includes(&self, location: &str) -> bool {
        let path = Path::new(location);
        let metadata = fs::symlink_metadata(path).ok().filter(|_| !is_s3(location));
        if metadata.as_ref().is_some_and(fs::Metadata::is_file) {
            return self.includes_entry(path);
        }
        // The name may be a link from outside to one of ours, or one of ours that is a link.
        let target = metadata.and_then(|_| fs::canonicalize(path).ok());
        let id = FolderId::of(path);
        id == self.root
            || self.subfolders.contains(&id)
            || self.includes_entry(path)
            || target.is_some_and(|target| self.includes_entry(&target))
    }

    fn includes_entry(&self, path: &Path) -> bool {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { return false };
        let name = name.to_string_lossy();
        let is_part =
            name.starts_with("part-") && (name.ends_with(".parquet") || name.ends_with(".tar"));
        let is_export = Export::ALL.iter().any(|export| export.file_name() == name);
        match self.place_of(folder) {
            Place::Root => is_part || is_export || name == SUMMARY,
            place => place == Place::Subfolder,
        }
    }

    fn place_of(&self, folder: &Path) -> Place {
        if let Some(&place) = self.places.lock().get(folder) {
            return place;
        }
        // With `..` in it, a path may only pass through one of ours.
        let real = fs::canonicalize(folder).unwrap_or(folder.into());
        let place = if FolderId::of(&real) == self.root {
            Place::Root
        } else if real.ancestors().any(|it| self.subfolders.contains(&FolderId::of(it))) {
            Place::Subfolder
        } else {
            Place::Outside
        };
        self.places.lock().insert(folder.into(), place);
        place
    }
}
