//! Finds an input row among the shards that earlier runs wrote, by its key and its files' stamp.

use pipeline_datasets::input::RowKey;
use pipeline_datasets::output::{Condition, Depth, Fate, Folder, Found, JobFile};
use pipeline_datasets::storage::Stamp;

use super::filters::FilterChanges;
use crate::error::Result;
use crate::job::prepare::Prepared;
use crate::threads::map_on_threads;

const SHARDS_AT_ONCE: usize = 16;

/// Some shards of a job, all made under the same filters.
pub(super) struct Generation {
    pub(super) folder: Folder,
    pub(super) changes: FilterChanges,
}

/// One input row that an earlier run has done.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    key: RowKey,
    pub(super) stamp: Stamp,
    /// An index of [`Index::shards`].
    pub(super) shard: u32,
    pub(super) position: u32,
    pub(super) has_failed: bool,
}

/// It takes 28 bytes for each row.
#[derive(Default)]
pub(crate) struct Index {
    pub(super) generations: Vec<Generation>,
    /// Each one's generation, and its number there. Later generations come first.
    pub(super) shards: Vec<(usize, u64)>,
    /// In the order of their keys.
    entries: Vec<Entry>,
}

impl Index {
    /// The shards that updates have set aside, or `None` if there are none.
    pub(in crate::job) fn of_set_aside(
        prepared: &Prepared,
        file: &JobFile,
    ) -> Result<Option<Self>> {
        let mut index = Self::default();
        index.add_set_aside(prepared, file)?;
        Ok((!index.shards.is_empty()).then_some(index))
    }

    pub(super) fn add_set_aside(&mut self, prepared: &Prepared, file: &JobFile) -> Result<()> {
        for (folder, earlier) in prepared.folder.set_aside()? {
            if file.has_had_id(&earlier.id) {
                let shards = folder.shard_indices()?;
                self.add(prepared, folder, &earlier, &shards)?;
            }
        }
        Ok(())
    }

    /// Adds those of these shards of `job` that are sound, and say what they were made from.
    pub(super) fn add(
        &mut self,
        prepared: &Prepared,
        folder: Folder,
        job: &JobFile,
        shards: &[u64],
    ) -> Result<()> {
        let depth = if prepared.options.verify { Depth::Checksums } else { Depth::Sizes };
        let read = |&shard: &u64| entries_of(&folder, job, shard, depth);
        for (&shard, entries) in shards.iter().zip(map_on_threads(shards, SHARDS_AT_ONCE, read)?) {
            let place = self.shards.len() as u32;
            self.entries.extend(entries.into_iter().map(|entry| Entry { shard: place, ..entry }));
            self.shards.push((self.generations.len(), shard));
        }
        self.generations.push(Generation { folder, changes: FilterChanges::since(prepared, job)? });
        self.entries
            .sort_unstable_by_key(|entry| (entry.key, entry.stamp.0, entry.shard, entry.position));
        self.entries.dedup_by_key(|entry| (entry.key, entry.stamp.0));
        Ok(())
    }

    /// The rows with that key: one for each version of their files.
    pub(super) fn find(&self, key: RowKey) -> impl Iterator<Item = &Entry> + Clone {
        let start = self.entries.partition_point(|entry| entry.key < key);
        self.entries[start..].iter().take_while(move |entry| entry.key == key)
    }
}

fn entries_of(folder: &Folder, job: &JobFile, index: u64, depth: Depth) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let Found::Own(shard) = folder.find_shard(job, index)? else { return Ok(entries) };
    let (Some(inventory), Some(lineage)) = (shard.inventory(), shard.lineage()) else {
        return Ok(entries);
    };
    if shard.positions().is_none() || folder.condition_of(&shard, depth)? != Condition::Sound {
        return Ok(entries);
    }
    let accepted = folder.accepted_sources(index)?.unwrap_or_default();
    for ((position, key), fate) in (0..).zip(lineage.keys()).zip(lineage.fates()) {
        if fate == Fate::Skipped {
            continue;
        }
        let has_failed = shard.receipt.failed.binary_search(&position).is_ok();
        let stamp = inventory.source(position as usize);
        let entry = Entry { key, stamp, shard: 0, position, has_failed };
        let other =
            accepted.get(position as usize).filter(|other| other.is_version() && !has_failed);
        entries.push(entry);
        entries.extend(other.map(|&stamp| Entry { stamp, ..entry }));
    }
    Ok(entries)
}
