//! What a job's folder holds already, as far as its shards' footers tell.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_datasets::output::{Condition, Found, JobFile, Receipt, Tally};

use super::prepare::Prepared;
use super::summary::Summary;
use crate::error::Result;
use crate::runtime::threads::map_on_threads;

const FOOTERS_AT_ONCE: usize = 16;

pub(super) struct Survey {
    /// Each receipt's `bytes` count its Parquet file too.
    pub(super) done: Arc<BTreeMap<u64, Receipt>>,
    /// The files that have a shard's name, and are no whole shard of that number.
    pub(super) unreadable: Vec<u64>,
    /// `None` unless a run has finished the job. One that is damaged is as good as missing.
    pub(super) summary: Option<Summary>,
}

impl Survey {
    /// # Errors
    /// If a shard was edited or added.
    pub(super) fn take(prepared: &Prepared, file: &JobFile) -> Result<Self> {
        let folder = &prepared.folder;
        let summary = match folder.summary() {
            Err(error) if error.outage().is_some() => return Err(error.into()),
            summary => summary.ok().flatten(),
        };
        let read = |&index: &u64| match folder.find_shard(&file.id, index)? {
            Found::Own(mut shard) => {
                shard.receipt.tally.bytes += shard.size();
                Ok((index, Some(shard.receipt)))
            }
            Found::Foreign => Err(prepared.edited(&folder.shard_location(index))),
            Found::Missing | Found::Damaged => Ok((index, None)),
        };
        let mut done = BTreeMap::new();
        let mut unreadable = Vec::new();
        for (index, receipt) in map_on_threads(&folder.shard_indices()?, FOOTERS_AT_ONCE, read)? {
            match receipt {
                Some(receipt) => _ = done.insert(index, receipt),
                None => unreadable.push(index),
            }
        }
        // A tar with no index would be written over.
        for index in folder.tar_indices()?.into_iter().filter(|index| !done.contains_key(index)) {
            if let Some(tar) = folder.foreign_tar(index)? {
                return Err(prepared.edited(&tar));
            }
        }
        Ok(Self { done: Arc::new(done), unreadable, summary })
    }

    pub(super) fn totals(&self) -> Tally {
        let mut totals = Tally::default();
        self.done.values().for_each(|receipt| totals += receipt.tally);
        totals
    }

    /// The summary, if all its shards are there and are the ones that it counted.
    pub(super) fn true_summary(&self) -> Option<&Summary> {
        let totals = self.totals();
        self.summary.as_ref().filter(|summary| {
            self.done.keys().copied().eq(0..summary.shards)
                && self.unreadable.is_empty()
                && (totals.rows, totals.bytes) == (summary.rows, summary.bytes)
        })
    }

    /// The first shard that was written once, and is no longer whole.
    pub(super) fn first_lost_shard(&self) -> Option<u64> {
        match &self.summary {
            Some(summary) => (0..summary.shards).find(|index| !self.done.contains_key(index)),
            None => self.unreadable.iter().copied().min(),
        }
    }

    /// How many rows had failed in the shards that a finished job has lost.
    pub(super) fn errors_in_lost_shards(&self) -> Option<u64> {
        Some(self.summary.as_ref()?.errors.saturating_sub(self.totals().errors))
    }

    /// Whether a finished job's manifest for other tools is as it was written.
    ///
    /// # Errors
    /// If it was edited.
    pub(super) fn is_export_sound(&self, prepared: &Prepared) -> Result<bool> {
        let (Some(export), Some(summary)) = (prepared.settings.format.export(), &self.summary)
        else {
            return Ok(true);
        };
        let lines = summary.rows - summary.errors;
        match prepared.folder.condition_of_export(export, summary.export, lines)? {
            Condition::Sound => Ok(true),
            Condition::Damaged(_) => Ok(false),
            Condition::Edited(file) => Err(prepared.edited(&file)),
        }
    }
}
