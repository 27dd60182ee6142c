//! What a job's folder holds already, as far as its shards' footers tell.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_datasets::output::{Condition, Found, JobFile, Receipt, Tally};

use super::prepare::Prepared;
use crate::error::Result;
use crate::shard::order::MayFail;
use crate::summary::Summary;
use crate::threads::map_on_threads;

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
        let read = |&index: &u64| match folder.find_shard(file, index)? {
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

    /// For each shard that was written once and is lost, which of its rows may fail when it is made again.
    pub(super) fn lost_shards(&self, prepared: &Prepared) -> Result<BTreeMap<u64, MayFail>> {
        let folder = &prepared.folder;
        let counted = self.summary.iter().flat_map(|summary| 0..summary.shards);
        let tars = BTreeSet::from_iter(folder.tar_indices()?);
        let written = counted.chain(self.unreadable.iter().chain(&tars).copied());
        let lost = BTreeSet::from_iter(written.filter(|index| !self.done.contains_key(index)));
        if lost.is_empty() {
            return Ok(BTreeMap::new());
        }
        let failed = folder.failed_rows()?;
        let errors = self
            .summary
            .as_ref()
            .map(|summary| summary.errors.saturating_sub(self.totals().errors));
        let may_fail = |index: u64| -> Result<MayFail> {
            Ok(match (&failed, errors) {
                (Some(failed), _) => MayFail::Rows(failed.get(&index).cloned().unwrap_or_default()),
                (None, Some(errors)) => MayFail::Count(errors),
                // This is also what a run leaves that is killed between a tar and its index.
                (None, None) if tars.contains(&index) => {
                    MayFail::AllBut(folder.positions_in_tar(index)?)
                }
                (None, None) => MayFail::Present,
            })
        };
        lost.into_iter().map(|index| Ok((index, may_fail(index)?))).collect()
    }

    /// Whether a finished job's manifest for other tools is as it was written.
    ///
    /// # Errors
    /// If it was edited.
    pub(super) fn is_export_sound(&self, prepared: &Prepared) -> Result<bool> {
        Ok(self.damaged_export(prepared)?.is_none())
    }

    /// The location of that manifest, or of a subtitle file, if it must be made again.
    ///
    /// # Errors
    /// If it was edited.
    pub(super) fn damaged_export(&self, prepared: &Prepared) -> Result<Option<String>> {
        let (Some(export), Some(summary)) = (prepared.settings.format.export(), &self.summary)
        else {
            return Ok(None);
        };
        let Summary { shards, rows, errors, .. } = *summary;
        let totals = Tally { shards, rows, errors, ..Tally::default() };
        match prepared.folder.condition_of_export(export, summary.export, &totals)? {
            Condition::Sound => Ok(None),
            Condition::Damaged(file) => Ok(Some(file)),
            Condition::Edited(file) => Err(prepared.edited(&file)),
        }
    }
}
