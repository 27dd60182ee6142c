//! A finished job, for those who read it: its shards are all there, and are its own.

use super::folder::{Folder, JobFile};
use super::receipt::Tally;
use super::shard::{Found, Shard};
use crate::error::{Error, Result};
use crate::input::digest;

#[derive(Debug, Clone)]
pub struct FinishedJob {
    pub folder: Folder,
    pub job: JobFile,
    pub totals: Tally,
}

impl FinishedJob {
    /// `None` if the job has not finished.
    ///
    /// # Errors
    /// If a shard is missing, or one has been added.
    pub fn open(folder: Folder, job: JobFile) -> Result<Option<Self>> {
        let Some(totals) = folder.summary::<Tally>()? else { return Ok(None) };
        let mut indices = folder.shard_indices()?;
        indices.sort_unstable();
        if let Some(lost) = (0..totals.shards).find(|index| indices.binary_search(index).is_err()) {
            return Err(folder.lost_shard(lost));
        }
        if let Some(&added) = indices.get(totals.shards as usize) {
            return Err(folder.foreign_shard(added));
        }
        Ok(Some(Self { folder, job, totals }))
    }

    /// It changes whenever the job's rows do.
    pub(crate) fn digest(&self) -> String {
        digest([self.job.id.clone(), self.totals.errors.to_string()])
    }

    /// The first shard in which some row succeeded, or with no such row, the first of all.
    pub(crate) fn first_with_good_rows(&self) -> Result<Shard> {
        let candidates = if self.totals.rows > self.totals.errors { self.totals.shards } else { 0 };
        for index in 0..candidates {
            let shard = self.shard(index)?;
            if shard.receipt.tally.rows > shard.receipt.tally.errors {
                return Ok(shard);
            }
        }
        self.shard(0)
    }

    pub fn shard(&self, index: u64) -> Result<Shard> {
        match self.folder.find_shard(&self.job, index)? {
            Found::Own(shard) => Ok(*shard),
            Found::Foreign | Found::Missing if self.has_been_updated()? => Err(Error::new(
                self.folder.root(),
                "its job was updated or begun again while it was being read",
            )),
            Found::Foreign => Err(self.folder.foreign_shard(index)),
            Found::Missing | Found::Damaged => Err(self.folder.lost_shard(index)),
        }
    }

    fn has_been_updated(&self) -> Result<bool> {
        Ok(self.folder.job()?.is_some_and(|job| job.id != self.job.id))
    }
}

impl Folder {
    pub(super) fn lost_shard(&self, index: u64) -> Error {
        Error::new(self.shard_location(index), "the shard is missing or damaged; run its job again")
    }

    fn foreign_shard(&self, index: u64) -> Error {
        let cause = format!(
            "the shard was edited or added, and is not the job's own; to read the files as they are, name '{}/*.parquet'",
            self.tables()
        );
        Error::new(self.shard_location(index), cause)
    }
}
