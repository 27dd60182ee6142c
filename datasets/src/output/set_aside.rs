//! The shards that an update has taken out of a job, and keeps until it has copied their rows.
//!
//! Each update's are laid out as a job's folder of their own, among the job's state. A shard is
//! linked there whole before it is deleted from its place, so a kill never loses one.

use std::collections::BTreeSet;

use super::accepted;
use super::failed::FAILED_FILE;
use super::folder::{
    Folder, INDEX, JOB_FILE, JobFile, MEDIA, STATE, is_media_name, media_folder, part_index,
    tar_name,
};
use super::lease::WriteLease;
use crate::error::{Error, Result};
use crate::threads::map_on_threads;

const PREFIX: &str = "earlier-";
const LINKS_AT_ONCE: usize = 16;

impl Folder {
    fn set_aside_roots(&self) -> Result<Vec<String>> {
        let state = self.location(STATE);
        let names = self.names_in(&state)?.into_iter().filter(|name| name.starts_with(PREFIX));
        Ok(names.map(|name| format!("{state}/{name}")).collect())
    }

    pub fn has_set_aside(&self) -> Result<bool> {
        Ok(!self.set_aside_roots()?.is_empty())
    }

    /// Whether an update of that job was stopped before it had stored the job as it was to be.
    pub fn is_half_updated(&self, job: &JobFile) -> Result<bool> {
        self.has(&format!("{STATE}/{PREFIX}{}/{JOB_FILE}", job.id))
    }

    /// Each folder of shards that were set aside, with the job as it was then. The latest is first.
    pub fn set_aside(&self) -> Result<Vec<(Self, JobFile)>> {
        let mut folders = Vec::new();
        for root in self.set_aside_roots()? {
            folders.extend(Self::existing(&self.storage, &root)?);
        }
        folders.sort_by_key(|(_, job)| std::cmp::Reverse(job.earlier_ids.len()));
        Ok(folders)
    }

    /// The names of the files that go with a shard's Parquet file.
    fn companions(&self, shard: u64) -> Result<Vec<String>> {
        let media = media_folder(shard);
        let files = self.names_in(&self.location(&media))?.into_iter();
        let mut names = Vec::from_iter(
            files.filter(|name| is_media_name(name)).map(|name| format!("{media}/{name}")),
        );
        for name in [tar_name(shard), accepted::file_name(shard)] {
            names.extend(self.has(&name)?.then_some(name));
        }
        Ok(names)
    }
}

impl WriteLease {
    /// Links the files of these shards of `job` into a folder of their own. The job stays whole.
    pub fn set_aside(&self, job: &JobFile, shards: &[u64]) -> Result<()> {
        let aside = format!("{STATE}/{PREFIX}{}", job.id);
        self.make_folder(&aside)?;
        for name in [STATE, INDEX, MEDIA] {
            self.make_folder(&format!("{aside}/{name}"))?;
        }
        let link =
            |name: &String| self.link(&self.folder.location(name), &format!("{aside}/{name}"));
        for &shard in shards {
            self.make_folder(&format!("{aside}/{}", media_folder(shard)))?;
            map_on_threads(&self.folder.companions(shard)?, LINKS_AT_ONCE, link)?;
            link(&self.folder.shard_name(shard))?;
        }
        // The links must last through a power cut before the files that they stand for are deleted.
        let name = format!("{aside}/{JOB_FILE}");
        let location = self.folder.location(&name);
        self.create(&location)?.sync_file_system().map_err(Error::at(&location))?;
        self.write_json(&name, job)
    }

    /// Deletes the files of every other shard, whole or not. The job must have been reopened.
    pub fn keep_only_shards(&self, kept: &BTreeSet<u64>) -> Result<()> {
        let folder = &self.folder;
        let mut tables = folder.shard_indices()?;
        tables.retain(|shard| !kept.contains(shard));
        self.delete(&[folder.location(FAILED_FILE)])?;
        self.delete(&Vec::from_iter(tables.iter().map(|&shard| folder.shard_location(shard))))?;
        let media = folder.names_in(&folder.location(MEDIA))?;
        let mut shards = BTreeSet::from_iter(media.iter().filter_map(|name| name.parse().ok()));
        shards.extend(folder.tar_indices()?);
        let state = folder.names_in(&folder.location(STATE))?;
        let accepted = |name: &String| part_index(name, accepted::PREFIX, ".json");
        shards.extend(state.iter().filter_map(accepted));
        for &shard in shards.difference(kept) {
            let names = folder.companions(shard)?;
            self.delete(&Vec::from_iter(names.iter().map(|name| folder.location(name))))?;
        }
        folder.remove_empty_folders()
    }

    pub fn delete_set_aside(&self) -> Result<()> {
        for root in self.folder.set_aside_roots()? {
            self.folder.storage.delete_folder(&root).map_err(Error::at(&root))?;
        }
        Ok(())
    }
}
