//! Whether this is the job that its folder holds, and what has changed if it is not quite.

use std::collections::BTreeMap;

use arrow::array::{Array, RecordBatch};
use pipeline_datasets::column::ERROR;
use pipeline_datasets::input::{Identity, files_of};
use pipeline_datasets::output::{JobFile, Receipt};
use pipeline_datasets::storage::{FILES_GONE, Stamp};
use serde::Deserialize;

use super::prepare::Prepared;
use super::versions::present_stamps;
use crate::error::{Error, Result};
use crate::shard::settings::Settings;

const SOME_MAY_BE_AWAY: &str = " (if some are only away, as on a mount, bring them back)";

/// The folder's job, and how this one differs from it in ways that a user may accept.
pub(super) struct Resumable {
    pub(super) file: JobFile,
    pub(super) changes: Vec<String>,
}

impl Prepared {
    /// The digests of each model's source files, or nothing if no model has any.
    pub(super) fn code(&self) -> Vec<BTreeMap<String, String>> {
        let code = Vec::from_iter(self.chain.models().map(|infer| infer.info.code.clone()));
        if code.iter().all(BTreeMap::is_empty) { Vec::new() } else { code }
    }

    /// The folder's job if it is this one, or `None` if this one may start afresh.
    pub(super) fn resumable(&self) -> Result<Option<Resumable>> {
        if !self.folder.has_job()? {
            let Some(file) = self.folder.own_files()?.into_iter().next() else { return Ok(None) };
            // A job that has just begun may have written that.
            if !self.folder.has_job()? {
                return Err(Error::Storage(format!(
                    "{file} is in the way, and no job of ours wrote it; move it, or choose another folder"
                )));
            }
        }
        if self.options.overwrite {
            return Ok(None);
        }
        let Some(file) = self.folder.job()? else { return Ok(None) };
        let stored = self.settings_of(&file)?;
        let are_filters_in_place =
            stored.conditions_since(&self.settings, self.chain.stages.len()).is_some();
        let earlier = stored.with_filter_from(&self.settings);
        let mut differences = self.settings.changes_from(&earlier);
        // These are the differences that no update can follow.
        let mut fixed = match are_filters_in_place {
            true => self.settings.without_conditions().changes_from(&earlier.without_conditions()),
            false => differences.clone(),
        };
        if let Some(rows) = self.output.shard_rows.filter(|&rows| rows != file.shard_rows) {
            fixed.push(format!("--shard-rows was {}, and is now {rows}", file.shard_rows));
            differences.extend(fixed.last().cloned());
        }
        differences.extend(self.change_of_input(&file));
        match (fixed.is_empty(), self.options.update) {
            (false, true) => return Err(self.another_job(&fixed.join("; "))),
            (false, false) => return Err(self.another_job(&differences.join("; "))),
            (true, false) if !differences.is_empty() => {
                return Err(self.outdated(&differences.join("; ")));
            }
            (true, _) => {}
        }
        let changes = self.acceptable_changes(&file, &earlier);
        if !changes.is_empty() && !self.options.accept_changes {
            return Err(self.unaccepted(&changes.join("; ")));
        }
        Ok(Some(Resumable { file, changes }))
    }

    /// Those that are stored in a job's `file`.
    pub(super) fn settings_of(&self, file: &JobFile) -> Result<Settings> {
        let settings = Settings::deserialize(&file.settings).map_err(|error| {
            Error::Storage(format!(
                "{}: its job's settings are unknown: {error}",
                self.folder.root()
            ))
        })?;
        // Whisper has gained columns since the first release. A job of that release stays finished
        // if it is, and is otherwise refused for its revision.
        let grown = self
            .chain
            .models()
            .enumerate()
            .filter(|(_, it)| file.revision == 0 && it.is_built_in_whisper());
        let grown = Vec::from_iter(grown.map(|(place, _)| place));
        Ok(settings.with_encoding_from(&self.settings).with_outputs_from(&self.settings, &grown))
    }

    /// Whether the input has the content that it had for that job, as far as its identity tells.
    pub(super) fn has_input_of(&self, file: &JobFile) -> bool {
        (file.input.size, &file.input.digest) == (self.identity.size, &self.identity.digest)
    }

    fn change_of_input(&self, file: &JobFile) -> Option<String> {
        if self.has_input_of(file) {
            return None;
        }
        let was = &file.input;
        let Identity { location, size, unit, .. } = &self.identity;
        Some(if was.location != *location {
            format!("the input was {}, and is now {location}", was.location)
        } else if was.size != *size {
            format!(
                "the input {location} has changed: it had {} {unit}, and now has {size}{}",
                was.size,
                if *size < was.size && unit == "files" { SOME_MAY_BE_AWAY } else { "" }
            )
        } else {
            format!("the input {location} has changed")
        })
    }

    /// What may or may not change the results, which only the user can know.
    fn acceptable_changes(&self, file: &JobFile, earlier: &Settings) -> Vec<String> {
        let mut changes = Vec::new();
        let was = &file.input.location;
        let is = &self.identity.location;
        if was != is && !self.options.update {
            changes.push(format!("the input was {was}, and is now {is}"));
        }
        let secrets = self.settings.changed_secrets(earlier);
        changes.extend(secrets.iter().map(|name| format!("--option {name} has another value")));
        for (infer, code) in self.chain.models().zip(&file.code) {
            let names = infer.info.changed_code(code);
            if !names.is_empty() {
                changes.push(format!("the stage's code has changed, in {}", names.join(", ")));
            }
        }
        changes
    }

    /// Finds what the input's identity misses, such as an edit deep in a long manifest.
    pub(super) fn check_pieces(&self, file: &JobFile, done: &BTreeMap<u64, Receipt>) -> Result<()> {
        for finished in self.finished_pieces(file.shard_rows, done) {
            let (receipt, piece) = finished?;
            let index = receipt.shard;
            // The audit looks at audio files, and can name the one that has changed.
            let rows = match piece {
                Some(it) if it.digest_covers_audio() || it.digest() == receipt.piece => continue,
                piece => piece.map(|piece| piece.rows()),
            };
            let input = self.input.location();
            let shard = self.folder.shard_location(index);
            let mut change = format!("the input {input} has changed, in the rows of {shard}");
            if let Some(rows) = rows
                && let Some(file) = self.first_changed_file(index, &rows)?
            {
                change.push_str(&format!(", from {file} on"));
            }
            return Err(self.outdated(&change));
        }
        Ok(())
    }

    /// The first file of a shard's rows that is not the one which the shard has in that place.
    ///
    /// # Errors
    /// An outage, if that file can't be opened. The rows may then be the same once it can.
    fn first_changed_file(&self, shard: u64, rows: &RecordBatch) -> Result<Option<String>> {
        let shard = self.folder.required_shard(shard)?;
        let inventory = shard.inventory().unwrap_or_default();
        let stamps = present_stamps(self, rows, |_| true)?;
        let differs = |&row: &usize| match (inventory.source(row), stamps[row]) {
            (Stamp::NONE, Stamp::UNREACHABLE) => !shard.receipt.failed.contains(&(row as u32)),
            (Stamp::NONE, _) => {
                shard.receipt.failed.contains(&(row as u32)) && rows[ERROR].is_null(row)
            }
            (was, is) => was != is,
        };
        let Some(row) = (0..rows.num_rows()).find(differs) else { return Ok(None) };
        let file = files_of(rows, row).join(" or ");
        if stamps[row] == Stamp::UNREACHABLE && self.input.description().segment.is_some() {
            return Err(Error::Storage(format!(
                "{FILES_GONE}: {file} can't be opened, and --segment needs its length to find the job's rows"
            )));
        }
        Ok(Some(file))
    }

    pub(super) fn another_job(&self, differences: &str) -> Error {
        Error::Storage(format!(
            "{} holds another job: {differences}. Add --overwrite to delete its files and start again, or choose another folder",
            self.folder.root()
        ))
    }

    /// The same, where an update can follow the `differences`.
    pub(super) fn outdated(&self, differences: &str) -> Error {
        Error::Storage(format!(
            "{} holds another job: {differences}. Add --update to make only the rows that need it and remove \
             those that are gone, or --overwrite to delete its files and start again, or choose another folder",
            self.folder.root()
        ))
    }

    /// [`Prepared::unaccepted`], for a change to rows' files.
    pub(super) fn changed_sources(&self, change: &str) -> Error {
        Error::Changed(format!(
            "{}, or --update to make only the changed files' rows again",
            self.unaccepted(change)
        ))
    }

    pub(super) fn unaccepted(&self, change: &str) -> Error {
        Error::Changed(format!(
            "{} was begun before a change: {change}. If its finished rows are still right, as after \
             copying files or mending a bug that only failed rows, add --accept-changes, which keeps \
             them and records this. Otherwise add --overwrite to start again",
            self.folder.root()
        ))
    }
}
