//! A job's folder for output that is thrown away, on the same storage as the real one.

use std::fs;
use std::path::Path;

use uuid::Uuid;

use super::folder::{Folder, STATE};
use crate::error::{Error, Result};
use crate::storage::{Storage, if_present, is_s3, locate};

/// Dropping it deletes the folder.
pub struct Scratch(String);

impl Scratch {
    /// On a disk it is beside `output`, which stays untouched. In a bucket it is below it, since
    /// that prefix may be all that the user can write.
    pub fn near(output: &Path) -> Result<Self> {
        let location = locate(output).map_err(|cause| Error::new(output.display(), cause))?;
        let id = Uuid::new_v4().simple();
        if is_s3(&location) {
            return Ok(Self(format!("{location}/__tune-{id}")));
        }
        let make = |parent: &Path| -> std::io::Result<Self> {
            let folder = parent.join(format!(".pipeline-tune-{id}"));
            fs::create_dir(&folder).map(|()| Self(folder.to_string_lossy().into()))
        };
        let parent = Path::new(&location).ancestors().skip(1).find(|it| it.is_dir());
        let beside = parent.and_then(|parent| make(parent).ok());
        beside.map_or_else(|| make(&std::env::temp_dir()), Ok).map_err(Error::at(&location))
    }

    pub fn location(&self) -> &str {
        &self.0
    }

    /// Deletes the scratch folder at `location`. A job may then make it again.
    pub fn clear(location: &str) -> Result<()> {
        if !is_s3(location) {
            // A process that was just stopped may still be adding a file.
            let remove = || if_present(fs::remove_dir_all(location)).map(drop);
            return remove().or_else(|_| remove()).map_err(Error::at(location));
        }
        let storage = Storage::default();
        let folder = Folder::new(&storage, location, false);
        let state = folder.location(STATE);
        let mut files: Vec<String> =
            folder.names_in(&state)?.iter().map(|name| format!("{state}/{name}")).collect();
        files.extend(folder.own_files()?);
        storage.delete(&files).map_err(Error::at(location))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = Self::clear(&self.0);
    }
}
