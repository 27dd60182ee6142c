//! Finishing with a job's folder: does it all add up, and what can be deleted?

use std::collections::BTreeSet;
use std::time::Instant;

use pipeline_datasets::output::{Condition, Depth, Receipt};

use super::prepare::Prepared;
use super::resume::Started;
use super::survey::Survey;
use crate::error::{Error, Result};
use crate::summary::{RunSummary, Summary, UpdateSummary};
use crate::threads::map_on_threads;

const FOOTERS_AT_ONCE: usize = 16;

impl Started {
    /// Stops all earlier attempts, and returns those of the `raced` shards in which a loser's tar or
    /// media file has replaced the winner's with other bytes.
    pub(super) fn spoilt_by_races(&mut self, raced: &BTreeSet<u64>) -> Result<Vec<Receipt>> {
        self.lock.fence()?;
        let folder = &self.prepared.folder;
        let mut spoilt = Vec::new();
        for &index in raced {
            let shard = folder.required_shard(index)?;
            if shard.receipt.tally.bytes > 0
                && folder.condition_of(&shard, Depth::Checksums)? != Condition::Sound
            {
                spoilt.push(shard.receipt);
            }
        }
        Ok(spoilt)
    }

    /// Counts what is really in the folder, and marks the job finished if all `shards` are there.
    pub(super) fn conclude(
        &self,
        shards: u64,
        run: &RunSummary,
        start: Instant,
    ) -> Result<Summary> {
        let lease = self.lock.lease();
        let folder = &self.prepared.folder;
        let survey = Survey::take(&self.prepared, &self.file)?;
        if let Some(&added) = survey.unreadable.iter().find(|&&index| index >= shards) {
            return Err(Error::Changed(format!(
                "{} is none of the job's {shards} shards, and would be read as one. It was left as it is; \
                 move it out of the folder, and run the job again",
                folder.shard_location(added)
            )));
        }
        if !survey.done.keys().copied().eq(0..shards) {
            return Err(Error::Storage(format!(
                "{} has {} of the job's {shards} shards, though all were written; run the job again",
                folder.root(),
                survey.done.len()
            )));
        }
        lease.record_failed_rows(survey.done.values())?;
        let titles = self.prepared.chain.titles();
        let mut summary = Summary::new(&self.file, &titles, folder.tables(), survey.done.values());
        if let Some(export) = self.prepared.settings.format.export() {
            self.keep_unchecked_export()?;
            export.write(lease, shards)?;
            summary.export = lease.checksum_of(export.file_name());
        }
        let Prepared { options, chain, .. } = &*self.prepared;
        let mut run =
            run.clone().closed(&options.command, chain.models().next().is_some(), start.elapsed());
        let update = self.file.update.filter(|_| self.was_unfinished);
        run.update = update.map(|update| UpdateSummary::new(update, summary.rows));
        summary.run = Some(run);
        self.delete_leftovers(shards)?;
        lease.conclude(&summary)?;
        Ok(summary)
    }

    /// Deletes what was kept for an update, and that none of the job's `shards` needs any more.
    fn delete_leftovers(&self, shards: u64) -> Result<()> {
        let lease = self.lock.lease();
        lease.delete_set_aside()?;
        if lease.folder.checkpoint_files()?.is_empty() {
            return Ok(());
        }
        let files_of = |&index: &u64| -> Result<_> {
            let shard = lease.folder.required_shard(index)?;
            Ok(shard.lineage().map(|lineage| lineage.checkpoints().to_vec()).unwrap_or_default())
        };
        let files = map_on_threads(&Vec::from_iter(0..shards), FOOTERS_AT_ONCE, files_of)?;
        Ok(lease.keep_only_checkpoints(&files.concat())?)
    }
}
