//! Before and after the shards: is this the folder's job, what is done, and does it all add up?

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::AsArray;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::column;
use pipeline_datasets::input::{Identity, Input, container};
use pipeline_datasets::output::{Export, Folder, JobFile, Lock, Receipt};
use pipeline_datasets::storage::{Storage, locate};
use serde::Deserialize;
use uuid::Uuid;

use super::filter::Filter;
use super::progress::Progress;
use super::settings::Settings;
use super::summary::{RunSummary, Summary};
use super::{Job, Source, rate, revision, stages};
use crate::error::{Error, Result};
use crate::nodes::infer::Chain;
use crate::runtime::threads::map_on_threads;
use crate::voice::Voices;

const FOOTERS_AT_ONCE: usize = 16;
const FIRST_ROWS: usize = 64;

/// Enough shards to share among workers, each a few seconds' work, and not too many files. A
/// video takes far longer than a clip, and a job that is stopped loses its unfinished shards.
pub(super) fn default_shard_rows(rows: u64, writes_frames: bool) -> usize {
    (rows / 32).clamp(if writes_frames { 8 } else { 64 }, 1024).max(rows / 10_000) as usize
}

/// A job that began on a corpus as on a plain folder goes on that way.
fn open_input(storage: &Storage, path: &Path, job: &Job, output: &str) -> Result<Input> {
    let input = Input::open(storage, path, &job.columns);
    let earlier = Folder::existing(storage, output).ok().flatten().filter(|_| !job.overwrite);
    let Some((_, file)) = earlier.filter(|(_, file)| file.input.unit == "files") else {
        return Ok(input?);
    };
    let is_same = |input: &Input| input.identity().is_ok_and(|it| it == file.input);
    if input.as_ref().is_ok_and(is_same) {
        return Ok(input?);
    }
    let mut plain = job.columns.clone();
    plain.options = plain.options.as_plain();
    Ok(Input::open(storage, path, &plain).ok().filter(is_same).map_or(input, Ok)?)
}

/// A job whose input and settings are sound. Nothing has been written.
pub(super) struct Prepared {
    pub(super) job: Job,
    pub(super) chain: Chain,
    pub(super) input: Input,
    pub(super) settings: Arc<Settings>,
    pub(super) filter: Filter,
    identity: Identity,
    folder: Folder,
}

/// A job that has its folder.
pub(super) struct Started {
    pub(super) prepared: Arc<Prepared>,
    pub(super) lock: Lock,
    pub(super) file: JobFile,
    /// The shards of earlier runs.
    pub(super) done: Arc<BTreeMap<u64, Receipt>>,
}

impl Prepared {
    pub(super) fn open(mut job: Job, chain: Chain, voices: Voices) -> Result<Self> {
        if job.batch_size == 0 || job.shard_rows == Some(0) {
            return Err(Error::Settings("a batch and a shard must have at least 1 row".into()));
        }
        let storage = Storage::default();
        let output = locate(&job.output)
            .map_err(|cause| Error::Settings(format!("{}: {cause}", job.output.display())))?;
        job.columns = chain.columns(&job.columns, &voices)?;
        let input = match &job.input {
            Source::Path(path) => open_input(&storage, path, &job, &output)?,
            Source::Rows(rows) => Input::from_manifest(rows)?,
        };
        let mut settings = Settings::of(&job, &chain, voices, input.stored_features())?;
        rate::keep_chosen_rate(&mut settings, &job, &chain, &input, &output)?;
        let settings = Arc::new(settings);
        let plan_filter = || -> PlanResult<Filter> {
            let decoded = stages::schema(input.schema(), &chain, &settings)?;
            Filter::plan(settings.filter.as_deref(), decoded)
        };
        let filter = plan_filter()
            .map_err(|error| Error::Settings(format!("--where: {}", Error::from_engine(error))))?;
        let folder = Folder::new(&storage, &output, settings.has_tars());
        // Trying the first rows finds most mistakes before --overwrite deletes anything.
        let first = input.pieces(FIRST_ROWS).next().transpose()?.map(|piece| piece.rows());
        let paths = first.iter().flat_map(|rows| rows[column::PATH].as_string::<i64>()).flatten();
        if let Some(own) =
            [input.location()].into_iter().chain(paths.map(container)).find(|it| folder.owns(it))
        {
            return Err(Error::Settings(format!(
                "the job would write over its own input, {own}; choose another --output"
            )));
        }
        first
            .iter()
            .try_for_each(|rows| filter.keeps_before_decoding(rows).map(drop))
            .map_err(Error::from_engine)?;
        Ok(Self { identity: input.identity()?, job, chain, input, settings, filter, folder })
    }

    /// The job's summary if there is nothing left to do. It writes nothing, not even a lock.
    pub(super) fn finished(&self) -> Result<Option<Summary>> {
        let Some(file) = self.resumable()? else { return Ok(None) };
        // A summary that is damaged is made again, like one that is missing.
        let Ok(Some(mut summary)) = self.folder.summary::<Summary>() else { return Ok(None) };
        let (done, strays) = self.survey(&file)?;
        let export = self.settings.format.export();
        let is_whole = done.keys().copied().eq(0..summary.shards)
            && strays.is_empty()
// A cut set has whole paths, so it is made again if the folder has moved.
&& (export != Some(Export::Lhotse) || summary.tables == self.folder.tables())
            && export.map_or(Ok(true), |export| self.folder.has(export.file_name()))?;
        if !is_whole || self.job.retry_errors && summary.errors > 0 {
            return Ok(None);
        }
        self.check_pieces(&file, &done)?;
        if let Some(limit) = self.job.max_errors {
            let (rows, errors) = (summary.input_rows, summary.errors);
            limit.check(
                &Progress { rows, total_rows: rows, errors, ..Progress::default() },
                &summary.failures,
            )?;
        }
        (summary.run, summary.tables) = (None, self.folder.tables());
        Ok(Some(summary.without_secrets()))
    }

    pub(super) fn start(self: Arc<Self>) -> Result<Started> {
        let lock = Lock::acquire(&self.folder)?;
        let claim = lock.claim();
        // Asked again, since another job may have come and gone.
        let file = match self.resumable()? {
            Some(file) => file,
            None => {
                let file = JobFile {
                    version: JobFile::VERSION,
                    id: Uuid::new_v4().to_string(),
                    input: self.identity.clone(),
                    settings: serde_json::json!(*self.settings),
                    shard_rows: (self.job.shard_rows).unwrap_or(default_shard_rows(
                        self.input.estimated_rows(),
                        self.settings.writes_frames,
                    )),
                    has_tars: self.settings.has_tars(),
                    revision: revision::REVISION,
                };
                claim.clear()?;
                claim.begin(&file)?;
                file
            }
        };
        let (done, strays) = self.survey(&file)?;
        if let Some(difference) = revision::difference(&self, &self.folder, &file, &done)? {
            return Err(self.refusal(&difference));
        }
        self.check_pieces(&file, &done)?;
        claim.reopen()?;
        claim.delete(&strays)?;
        Ok(Started { prepared: self, lock, file, done: Arc::new(done) })
    }

    /// The folder's job if it is this one, or `None` if this one may start afresh.
    fn resumable(&self) -> Result<Option<JobFile>> {
        let root = self.folder.root();
        if !self.folder.has_job()? {
            let Some(file) = self.folder.own_files()?.into_iter().next() else { return Ok(None) };
            // A job that has just begun may have written that.
            if !self.folder.has_job()? {
                return Err(Error::Storage(format!(
                    "{file} is in the way, and no job of ours wrote it; move it, or choose another folder"
                )));
            }
        }
        if self.job.overwrite {
            return Ok(None);
        }
        let Some(file) = self.folder.job()? else { return Ok(None) };
        let earlier = Settings::deserialize(&file.settings).map_err(|error| {
            Error::Storage(format!("{root}: its job's settings are unknown: {error}"))
        })?;
        let mut changes = self.settings.changes_from(&earlier);
        let secrets = self.settings.changed_secrets(&earlier);
        changes.extend(secrets.iter().map(|name| format!("--option {name} has another value")));
        if let Some(rows) = self.job.shard_rows.filter(|&rows| rows != file.shard_rows) {
            changes.push(format!("--shard-rows was {}, and is now {rows}", file.shard_rows));
        }
        let (was, is) = (&file.input, &self.identity);
        if was.location != is.location {
            changes.push(format!("the input was {}, and is now {}", was.location, is.location));
        } else if was.size != is.size {
            let Identity { location, size, unit, .. } = is;
            changes.push(format!(
                "the input {location} has changed: it had {} {unit}, and now has {size}",
                was.size
            ));
        } else if was.digest != is.digest {
            changes.push(format!("the input {} has changed", is.location));
        }
        if changes.is_empty() { Ok(Some(file)) } else { Err(self.refusal(&changes.join("; "))) }
    }

    fn refusal(&self, changes: &str) -> Error {
        Error::Storage(format!(
            "{} holds another job: {changes}. Add --overwrite to delete its files and start again, or choose another folder",
            self.folder.root()
        ))
    }

    /// The receipts of the job's shards, and the files that have a shard's name but are not one.
    fn survey(&self, file: &JobFile) -> Result<(BTreeMap<u64, Receipt>, Vec<String>)> {
        let read = |&index: &u64| self.valid_receipt(file, index).map(|receipt| (index, receipt));
        let (mut done, mut strays) = (BTreeMap::new(), Vec::new());
        for (index, receipt) in
            map_on_threads(&self.folder.shard_indices()?, FOOTERS_AT_ONCE, read)?
        {
            match receipt {
                Some(receipt) => _ = done.insert(index, receipt),
                None => strays.push(self.folder.shard_location(index)),
            }
        }
        Ok((done, strays))
    }

    /// A shard's receipt, with its own file counted in `bytes`, if it is this job's and is whole.
    fn valid_receipt(&self, file: &JobFile, index: u64) -> Result<Option<Receipt>> {
        let Some(shard) = self.folder.shard(index)? else { return Ok(None) };
        let (size, mut receipt) = (shard.size(), shard.receipt);
        if receipt.job != file.id || receipt.shard != index || !self.folder.has_payload(&receipt)? {
            return Ok(None);
        }
        receipt.tally.bytes += size;
        Ok(Some(receipt))
    }

    /// Finds what the input's identity misses: an edit deep in a long manifest, or a replaced file.
    fn check_pieces(&self, file: &JobFile, done: &BTreeMap<u64, Receipt>) -> Result<()> {
        let mut pieces = self.input.pieces(file.shard_rows);
        for index in 0..done.last_key_value().map_or(0, |(last, _)| last + 1) {
            let piece = pieces.next().transpose()?;
            let Some(receipt) = done.get(&index) else { continue };
            let is_same = piece.is_some_and(|piece| {
                piece.digest() == receipt.piece
                    || piece.digest_covers_audio() && receipt.tally.errors > 0
            });
            if !is_same {
                let (input, shard) = (self.input.location(), self.folder.shard_location(index));
                return Err(
                    self.refusal(&format!("the input {input} has changed, in the rows of {shard}"))
                );
            }
        }
        Ok(())
    }
}

impl Started {
    /// Counts what is really in the folder, and marks the job finished if all `shards` are there.
    pub(super) fn conclude(
        mut self,
        shards: u64,
        mut run: RunSummary,
        start: Instant,
    ) -> Result<Summary> {
        self.lock.fence()?;
        let (claim, folder) = (self.lock.claim(), &self.prepared.folder);
        let (done, _) = self.prepared.survey(&self.file)?;
        if !done.keys().copied().eq(0..shards) {
            return Err(Error::Storage(format!(
                "{} has {} of the job's {shards} shards, though all were written; run the job again",
                folder.root(),
                done.len()
            )));
        }
        if let Some(export) = self.prepared.settings.format.export() {
            export.write(claim, shards)?;
        }
        run.close(&self.prepared.job, start.elapsed());
        let summary = Summary::new(&self.file, folder.tables(), done.values(), run);
        claim.conclude(&summary)?;
        Ok(summary)
    }
}
