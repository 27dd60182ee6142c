//! `--update`: makes a job's folder that of the job as it is now, keeping all the work that still stands.
//!
//! 1. It looks over the input and the shards, and refuses if that would lose rows by mistake.
//! 2. It sets aside each shard that a fresh job would not write just so, and marks the job unfinished.
//! 3. It deletes those shards from their places, and stores the job as it is now.
//!
//! From then on the job is resumed like any other. Each missing shard copies the rows that it can
//! from those set aside, which are deleted when the job ends. Before step 3 is over the folder holds
//! the earlier job, perhaps with some shards missing, so no kill leaves a mix.

mod filters;
mod index;
mod losses;
mod refilter;
mod reuse;
mod untouched;

use std::collections::BTreeSet;

use pipeline_datasets::input::files_of;
use pipeline_datasets::output::{
    Condition, Depth, Found, JobFile, Ownership, UpdateStart, WriteLease,
};
use uuid::Uuid;

pub(super) use self::index::Index;
use self::losses::Losses;
pub(super) use self::reuse::Reuse;
use self::untouched::untouched;
use super::prepare::{Prepared, all_files, refuse_own};
use super::revision;
use super::survey::Survey;
use crate::error::Result;
use crate::threads::map_on_threads;

const SHARDS_AT_ONCE: usize = 16;

/// An update that has been planned, and has changed nothing yet.
pub(super) struct Update {
    shard_rows: usize,
    untouched: BTreeSet<u64>,
    /// The other shards whose rows can be copied.
    reusable: Vec<u64>,
    counts: UpdateStart,
    /// Names a file whose rows are kept though it has changed.
    pub(super) accepted: Option<String>,
}

/// Whether the job differs from the folder's in more than the work that is left.
pub(super) fn is_needed(prepared: &Prepared, file: &JobFile, survey: &Survey) -> Result<bool> {
    Ok(!is_as_stored(prepared, file)?
        || untouched(prepared, file, survey)?.len() < survey.done.len())
}

fn is_as_stored(prepared: &Prepared, file: &JobFile) -> Result<bool> {
    Ok(file.input == prepared.identity
        && has_same_filters(prepared, file)?
        && !prepared.folder.is_half_updated(file)?)
}

fn has_same_filters(prepared: &Prepared, file: &JobFile) -> Result<bool> {
    let steps = prepared.chain.stages.len();
    let changed = prepared.settings_of(file)?.conditions_since(&prepared.settings, steps);
    Ok(changed.is_some_and(|changed| changed.is_empty()))
}

impl Update {
    /// `None` if the job only needs to be resumed.
    pub(super) fn plan(
        prepared: &Prepared,
        file: &JobFile,
        survey: &Survey,
        retries_all: bool,
    ) -> Result<Option<Self>> {
        let shard_rows =
            if prepared.has_input_of(file) { file.shard_rows } else { prepared.shard_rows() };
        let has_usable_rows = match revision::difference(prepared, file, &survey.done)? {
            Some(difference) if file.revision > revision::REVISION => {
                return Err(prepared.another_job(&difference));
            }
            difference => difference.is_none(),
        };
        // Shards name their input's files, in errors and for later jobs.
        let is_in_place =
            file.input.location == prepared.identity.location || prepared.options.accept_changes;
        let may_stay = has_usable_rows
            && is_in_place
            && shard_rows == file.shard_rows
            && has_same_filters(prepared, file)?;
        let untouched = if may_stay { untouched(prepared, file, survey)? } else { BTreeSet::new() };
        if untouched.len() == survey.done.len() && is_as_stored(prepared, file)? {
            return Ok(None);
        }
        let others =
            Vec::from_iter(survey.done.keys().copied().filter(|shard| !untouched.contains(shard)));
        let sound = sound_shards(prepared, &others)?;
        let reusable = if has_usable_rows { sound } else { Vec::new() };
        let counts = UpdateStart { kept: 0, removed: 0 };
        let mut update = Self { shard_rows, untouched, reusable, counts, accepted: None };
        update.count(prepared, file, survey, retries_all)?;
        Ok(Some(update))
    }

    /// Goes through the whole input, to be sure that it is fit for an update.
    fn count(
        &mut self,
        prepared: &Prepared,
        file: &JobFile,
        survey: &Survey,
        retries_all: bool,
    ) -> Result<()> {
        let mut index = Index::default();
        index.add(prepared, prepared.folder.clone(), file, &self.reusable)?;
        index.add_set_aside(prepared, file)?;
        let owned = Ownership::of(&prepared.folder);
        let mut losses = Losses::default();
        for (shard, piece) in (0..).zip(prepared.pieces(self.shard_rows)) {
            if self.untouched.contains(&shard) {
                let tally = survey.done[&shard].tally;
                self.counts.kept += tally.rows;
                losses.add_untouched(tally.input_rows(), tally.errors);
                continue;
            }
            let piece = prepared.rows_of(&piece?)?;
            refuse_own(&owned, all_files(&piece.rows))?;
            let reuse = prepared.retrier.run(|| index.reuse(prepared, &piece, retries_all))?;
            self.counts.kept += reuse.kept.rows.len() as u64;
            losses.add(&piece, &index, &reuse);
            if let Some(&row) = reuse.accepted.first().filter(|_| self.accepted.is_none()) {
                let name = files_of(&piece.rows, row).join(" or ");
                self.accepted =
                    Some(format!("files such as {name} have changed since they were read"));
            }
        }
        let earlier_rows = survey.totals().rows + rows_only_set_aside(prepared, file, survey)?;
        self.counts.removed = earlier_rows.saturating_sub(self.counts.kept);
        if self.counts.removed > 0 { losses.check(prepared, file) } else { Ok(()) }
    }

    /// Makes `file` and the folder those of the job as it is now, with shards missing.
    pub(super) fn apply(
        self,
        prepared: &Prepared,
        lease: &WriteLease,
        file: &mut JobFile,
    ) -> Result<()> {
        lease.set_aside(file, &self.reusable)?;
        lease.reopen()?;
        lease.keep_only_shards(&self.untouched)?;
        file.earlier_ids.push(std::mem::replace(&mut file.id, Uuid::new_v4().to_string()));
        file.input = prepared.identity.clone();
        file.settings = prepared.settings.stored();
        file.shard_rows = self.shard_rows;
        file.update = Some(self.counts);
        Ok(lease.write_job(file)?)
    }
}

/// Those of the shards whose rows can be copied.
///
/// # Errors
/// If one was edited, since it is about to be deleted.
fn sound_shards(prepared: &Prepared, shards: &[u64]) -> Result<Vec<u64>> {
    let folder = &prepared.folder;
    let judge = |&index: &u64| {
        let shard = folder.required_shard(index)?;
        match folder.condition_of(&shard, Depth::Checksums)? {
            Condition::Edited(file) => Err(prepared.edited(&file)),
            Condition::Damaged(file) => {
                prepared.note_damage(&file);
                Ok((index, None))
            }
            Condition::Sound => Ok((index, Some(shard.lineage().is_some()))),
        }
    };
    let judged =
        map_on_threads(shards, SHARDS_AT_ONCE, |index| prepared.retrier.run(|| judge(index)))?;
    if judged.iter().any(|(_, has_lineage)| *has_lineage == Some(false)) {
        (prepared.retrier.notices)(
            "an earlier release kept no record of what some shards were made from, so their rows will be made again".into(),
        );
    }
    Ok(judged
        .into_iter()
        .filter(|(_, has_lineage)| *has_lineage == Some(true))
        .map(|(index, _)| index)
        .collect())
}

/// The rows of the shards that an update took out of this job just before it was killed.
fn rows_only_set_aside(prepared: &Prepared, file: &JobFile, survey: &Survey) -> Result<u64> {
    let mut rows = 0;
    for (folder, job) in
        prepared.folder.set_aside()?.into_iter().filter(|(_, job)| job.id == file.id)
    {
        for index in
            folder.shard_indices()?.into_iter().filter(|index| !survey.done.contains_key(index))
        {
            if let Found::Own(shard) = folder.find_shard(&job, index)? {
                rows += shard.receipt.tally.rows;
            }
        }
    }
    Ok(rows)
}
