//! Taking a job's folder: what have earlier runs left, and what is left to do?

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use pipeline_datasets::output::{AcceptedChange, Export, JobFile, Lock, WriteLease};
use uuid::Uuid;

use super::audit::{Audit, Findings};
use super::changes::Resumable;
use super::prepare::Prepared;
use super::revision;
use super::survey::Survey;
use super::update::{self, Index, Update};
use super::witnesses::KnownFiles;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::shard::order::MayFail;
use crate::summary::Summary;

/// What a look at the folder shows, before it is locked.
pub(super) enum Standing {
    Finished(Box<Summary>),
    /// With the audit of a job that had seemed finished.
    Unfinished(Option<Audited>),
}

/// An audit that need not be repeated while the folder holds the same job.
pub(super) struct Audited {
    job_id: String,
    findings: Findings,
}

/// A job that has its folder.
pub(super) struct Started {
    pub(super) prepared: Arc<Prepared>,
    pub(super) lock: Lock,
    pub(super) file: JobFile,
    /// What earlier runs left.
    pub(super) survey: Survey,
    /// The shards that they wrote and that are lost, with the rows that may fail in them.
    pub(super) lost: BTreeMap<u64, MayFail>,
    /// Whether a stage has other code or another secret than before, which may have mended failures.
    has_new_stage: bool,
    /// The rows that updates have set aside, which missing shards copy.
    pub(super) set_aside: Option<Arc<Index>>,
    /// Whether the job was unfinished when this run had taken it, or had updated it.
    pub(super) was_unfinished: bool,
}

impl Prepared {
    /// It writes nothing, not even a lock.
    pub(super) fn standing(self: &Arc<Self>) -> Result<Standing> {
        let Some(Resumable { file, changes }) = self.resumable()? else {
            return Ok(Standing::Unfinished(None));
        };
        // Segments depend on the audio. An outage must show here, where the input is opened anew.
        let has_segments = self.input.description().segment.is_some();
        if !has_segments && !self.folder.has_summary()? {
            return Ok(Standing::Unfinished(None));
        }
        let survey = Survey::take(self, &file)?;
        if self.options.update && update::is_needed(self, &file, &survey)? {
            return Ok(Standing::Unfinished(None));
        }
        // Such a job's digests are of those columns. It stays finished, and is refused if it is not.
        if !revision::has_other_columns(self, &file, &survey.done)? {
            self.check_pieces(&file, &survey.done)?;
        }
        let is_settled = changes.is_empty() && !self.folder.has_set_aside()?;
        let Some(summary) = survey.true_summary().filter(|_| is_settled) else {
            return Ok(Standing::Unfinished(None));
        };
        let findings = self.audit(&file, &survey, Arc::default()).run()?;
        // A cut set has whole paths, so it is made again if the folder has moved.
        let has_moved = self.settings.format.export() == Some(Export::Lhotse)
            && summary.tables != self.folder.tables();
        let is_recorded = summary.accepted_changes.len() == file.accepted_changes.len();
        if !survey.is_export_sound(self)? || has_moved || !is_recorded || !findings.is_empty() {
            return Ok(Standing::Unfinished(Some(Audited { job_id: file.id, findings })));
        }
        if let Some(limit) = self.options.max_errors {
            let progress = Progress {
                rows: summary.input_rows,
                total_rows: summary.input_rows,
                written_rows: summary.rows,
                errors: summary.errors,
                ..Progress::default()
            };
            limit.check(&progress, &summary.failures)?;
        }
        let summary = summary.as_found(self.folder.tables(), survey.done.values());
        Ok(Standing::Finished(summary.into()))
    }

    pub(super) fn audit(
        self: &Arc<Self>,
        file: &JobFile,
        survey: &Survey,
        known: Arc<KnownFiles>,
    ) -> Audit {
        Audit {
            prepared: Arc::clone(self),
            shard_rows: file.shard_rows,
            done: Arc::clone(&survey.done),
            known,
            retries_all: self.options.retry_errors,
            is_cancelled: Arc::default(),
        }
    }

    pub(super) fn start(self: &Arc<Self>) -> Result<Started> {
        let lock = Lock::acquire(&self.folder)?;
        // Asked again, since another job may have come and gone.
        let Resumable { mut file, mut changes } = match self.resumable()? {
            Some(resumable) => resumable,
            None => {
                let file = self.new_job_file();
                lock.lease().clear()?;
                lock.lease().write_job(&file)?;
                Resumable { file, changes: Vec::new() }
            }
        };
        let has_moved = file.input.location != self.identity.location && !self.options.update;
        let has_new_stage = changes.len() > usize::from(has_moved);
        let mut survey = Survey::take(self, &file)?;
        if self.options.update {
            let retries_all = self.options.retry_errors || has_new_stage;
            if let Some(update) = Update::plan(self, &file, &survey, retries_all)? {
                self.keep_doubtful_export(lock.lease(), &survey)?;
                changes.extend(update.accepted.clone());
                update.apply(self, lock.lease(), &mut file)?;
                survey = Survey::take(self, &file)?;
            }
        } else if survey.summary.is_none() && self.folder.is_half_updated(&file)? {
            return Err(self.outdated("an update of it was stopped"));
        }
        if let Some(difference) = revision::difference(self, &file, &survey.done)? {
            return Err(self.another_job(&difference));
        }
        self.check_pieces(&file, &survey.done)?;
        if let Some(export) = self.settings.format.export()
            && let Some(file) = survey.damaged_export(self)?
        {
            self.note_damage(&file);
            // It may be an edit with a slip in it.
            self.keep_export(lock.lease(), export)?;
        }
        let lost = survey.lost_shards(self)?;
        if let Some(&index) = lost.keys().next() {
            self.note_damage(&self.folder.shard_location(index));
        }
        let mut started = Started {
            prepared: Arc::clone(self),
            set_aside: Index::of_set_aside(self, &file)?.map(Arc::new),
            was_unfinished: survey.summary.is_none(),
            lock,
            file,
            survey,
            lost,
            has_new_stage,
        };
        // A job that an earlier release began is held to today's rules and code from now on.
        let is_older = started.file.revision != revision::REVISION;
        if !changes.is_empty() || is_older {
            started.accept(changes)?;
        }
        started.lock.lease().make_index_folder()?;
        // A finished job stays so while its lost files are made again, in case they can't be.
        if started.survey.summary.is_none() {
            started.reopen()?;
        }
        Ok(started)
    }

    fn new_job_file(&self) -> JobFile {
        JobFile {
            version: JobFile::VERSION,
            id: Uuid::new_v4().to_string(),
            earlier_ids: Vec::new(),
            input: self.identity.clone(),
            settings: self.settings.stored(),
            shard_rows: self.shard_rows(),
            has_tars: self.settings.has_tars(),
            revision: revision::REVISION,
            code: self.code(),
            accepted_changes: Vec::new(),
            update: None,
        }
    }

    pub(super) fn note_damage(&self, file: &str) {
        (self.retrier.notices)(format!("{file} is missing or damaged, and will be made again"));
    }

    /// Copies a manifest for other tools that is about to be deleted, unless it is known to be ours.
    fn keep_doubtful_export(&self, lease: &WriteLease, survey: &Survey) -> Result<()> {
        let has_checksum = survey.summary.as_ref().is_some_and(|summary| summary.export.is_some());
        match self.settings.format.export() {
            Some(export) if !(survey.is_export_sound(self)? && has_checksum) => {
                self.keep_export(lease, export)
            }
            _ => Ok(()),
        }
    }

    fn keep_export(&self, lease: &WriteLease, export: Export) -> Result<()> {
        // A list of subtitle files holds no one's work, and the files themselves are never replaced.
        if export.lists_audio()
            && let Some(copy) = lease.keep_copy(export.file_name())?
        {
            (self.retrier.notices)(format!("the old {} is kept as {copy}", export.file_name()));
        }
        Ok(())
    }

    pub(super) fn edited(&self, file: &str) -> Error {
        Error::Changed(format!(
            "{file} is whole, but is not what the job wrote, so someone has edited or added it. It was \
             left as it is. Move it out of the folder and run the job again, which makes its own; or \
             add --overwrite to delete everything and start again"
        ))
    }
}

impl Audited {
    pub(super) fn findings_for(self, started: &Started) -> Option<Findings> {
        (self.job_id == started.file.id).then_some(self.findings)
    }
}

impl Started {
    /// Whether every failed row is worth another try.
    pub(super) fn retries_all(&self) -> bool {
        self.prepared.options.retry_errors || self.has_new_stage
    }

    /// Records `changes`, and makes the job's file describe this run's job.
    pub(super) fn accept(&mut self, changes: Vec<String>) -> Result<()> {
        let unix_s = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let records = changes.into_iter().map(|change| AcceptedChange { unix_s, change });
        self.file.accepted_changes.extend(records);
        self.file.input = self.prepared.identity.clone();
        self.file.settings = self.prepared.settings.stored();
        self.file.revision = revision::REVISION;
        self.file.code = self.prepared.code();
        Ok(self.lock.lease().write_job(&self.file)?)
    }

    /// Takes the present versions of changed sources as those of the finished rows.
    pub(super) fn accept_sources(&mut self, findings: &Findings) -> Result<()> {
        let Some(change) = findings.change() else { return Ok(()) };
        // The record comes first, so that no change is ever accepted without one.
        self.accept(vec![change])?;
        for (&shard, stamps) in &findings.restamped {
            self.lock.lease().accept_sources(shard, stamps.clone())?;
        }
        Ok(())
    }

    /// Marks the job unfinished, before the rows of any shard change.
    pub(super) fn reopen(&mut self) -> Result<()> {
        self.keep_unchecked_export()?;
        self.survey.summary = None;
        Ok(self.lock.lease().reopen()?)
    }

    /// With no checksum of an export, there is no telling whether someone has edited it.
    pub(super) fn keep_unchecked_export(&self) -> Result<()> {
        let has_checksum =
            self.survey.summary.as_ref().is_some_and(|summary| summary.export.is_some());
        let export = self.prepared.settings.format.export().filter(|_| !has_checksum);
        export.map_or(Ok(()), |export| self.prepared.keep_export(self.lock.lease(), export))
    }
}
