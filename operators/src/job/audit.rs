//! Looks over what earlier runs wrote: have their sources changed, are their files still sound, and
//! might any failed row succeed now?
//!
//! It opens every file that finished rows were made from, so on a large job it runs beside new work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{Array, AsArray, RecordBatch};
use pipeline_datasets::column;
use pipeline_datasets::input::{Piece, files_of};
use pipeline_datasets::output::table::ERROR;
use pipeline_datasets::output::{Condition, Depth, Receipt, Shard};
use pipeline_datasets::storage::{Stamp, tells_of_outage, tells_of_unreachable};

use super::prepare::Prepared;
use super::versions::present_stamps;
use super::witnesses::KnownFiles;
use crate::error::Result;
use crate::shard::blame::a_few_of;
use crate::threads::map_on_threads;

const SHARDS_AT_ONCE: usize = 16;
const NAMED_FILES: usize = 3;

/// A row whose error has one of these may succeed in another run, though its files are the same.
const PASSING_CAUSES: [&str; 10] = [
    ": out of memory",
    "changed while it was",
    "it made no progress for",
    "BrokenPipeError",
    "TimeoutError",
    "ConnectionError",
    "ConnectionRefusedError",
    "ConnectionResetError",
    "FileNotFoundError",
    "PermissionError",
];

/// Whether a row that failed with that `error` may succeed, now that its files have those stamps.
pub(super) fn may_pass(error: &str, was: Stamp, is: Stamp) -> bool {
    let file_differs = match was {
        Stamp::NONE => tells_of_unreachable(error) || tells_of_outage(error),
        was => was != is,
    };
    is.is_version() && file_differs || PASSING_CAUSES.iter().any(|cause| error.contains(cause))
}

/// What is left to do about the shards that exist.
#[derive(Default)]
pub(super) struct Findings {
    /// The shards to make again.
    pub(super) damaged: BTreeSet<u64>,
    /// For each shard, the positions of the failed rows to try again.
    pub(super) retries: BTreeMap<u64, Vec<u32>>,
    /// The present versions of the sources of each shard in which some have changed.
    pub(super) restamped: BTreeMap<u64, Vec<Stamp>>,
    changed: ChangedFiles,
}

impl Findings {
    pub(super) fn is_empty(&self) -> bool {
        self.damaged.is_empty() && self.retries.is_empty() && self.restamped.is_empty()
    }

    /// Names the sources that have changed, if any have.
    pub(super) fn change(&self) -> Option<String> {
        let ChangedFiles { count, first } = &self.changed;
        let names = first.join(", ");
        match count - first.len() {
            _ if *count == 0 => None,
            0 if *count == 1 => Some(format!("{names} has changed since it was read")),
            0 => Some(format!("each of {names} has changed since it was read")),
            more => Some(format!("each of {names} and {more} more has changed since it was read")),
        }
    }
}

#[derive(Default)]
struct ChangedFiles {
    count: usize,
    first: Vec<String>,
}

#[derive(Default)]
struct ShardFindings {
    is_damaged: bool,
    retries: Vec<u32>,
    changed: BTreeSet<String>,
    stamps: Vec<Stamp>,
}

pub(super) struct Audit {
    pub(super) prepared: Arc<Prepared>,
    pub(super) shard_rows: usize,
    pub(super) done: Arc<BTreeMap<u64, Receipt>>,
    pub(super) known: Arc<KnownFiles>,
    /// Whether every failed row is worth another try.
    pub(super) retries_all: bool,
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl Audit {
    /// # Errors
    /// If a source has changed and the user has not accepted that, or if a file was edited.
    pub(super) fn run(&self) -> Result<Findings> {
        let mut findings = Findings::default();
        let mut pieces = self.prepared.finished_pieces(self.shard_rows, &self.done);
        loop {
            let mut some = Vec::new();
            while some.len() < SHARDS_AT_ONCE
                && let Some((receipt, Some(piece))) = pieces.next().transpose()?
            {
                some.push((receipt.shard, piece));
            }
            if some.is_empty() || self.is_cancelled.load(Ordering::Relaxed) {
                return Ok(findings);
            }
            let check = |(index, piece): &(u64, Piece)| {
                self.prepared.retrier.run(|| self.check_shard(*index, piece))
            };
            for ((index, _), found) in
                some.iter().zip(map_on_threads(&some, SHARDS_AT_ONCE, check)?)
            {
                findings.add(*index, found);
            }
            if let Some(change) =
                findings.change().filter(|_| !self.prepared.options.accept_changes)
            {
                return Err(self.prepared.changed_sources(&change));
            }
        }
    }

    fn check_shard(&self, index: u64, piece: &Piece) -> Result<ShardFindings> {
        let Prepared { options, folder, settings, .. } = &*self.prepared;
        let shard = folder.required_shard(index)?;
        let rows = piece.rows();
        let mut found = ShardFindings { stamps: self.stamps(&rows, &shard)?, ..Default::default() };
        found.changed = self.changed_files(&shard, piece, &rows, &found.stamps)?;

        let damaged_file = |depth| match folder.condition_of(&shard, depth)? {
            Condition::Sound => Ok(None),
            Condition::Damaged(file) => Ok(Some(file)),
            Condition::Edited(file) => Err(self.prepared.edited(&file)),
        };
        let inventory = shard.inventory().unwrap_or_default();
        // The rows are read back here, and for an export. If they can't be, checksums will say why.
        let table = (!shard.receipt.failed.is_empty() || settings.format.export().is_some())
            .then(|| shard.rows());
        if let Some(Ok(table)) = &table {
            found.retries = self.worth_retrying(&shard, table, &rows, &found.stamps);
        }
        // Before any file of a shard is replaced or copied, all must be known to be as written.
        let needs_checksums = options.verify
            || !found.retries.is_empty()
            || matches!(table, Some(Err(_)))
            || damaged_file(Depth::Sizes)?.is_some();
        if needs_checksums && let Some(file) = damaged_file(Depth::Checksums)? {
            self.prepared.note_damage(&file);
            found.is_damaged = true;
        }

        // Files that are gone for good must not pass for an outage, once the user has said so.
        if !options.accept_changes {
            let read = (0..rows.num_rows()).filter(|&row| inventory.source(row).is_version());
            let files = Vec::from_iter(read.flat_map(|row| files_of(&rows, row)));
            self.known.add_from_earlier_run(a_few_of(&files));
        }
        Ok(found)
    }

    /// The present version of each row's files. Rows that the shard never opened are passed over.
    fn stamps(&self, rows: &RecordBatch, shard: &Shard) -> Result<Vec<Stamp>> {
        let options = &self.prepared.options;
        let is_wanted = |row: usize| match shard.inventory() {
            Some(inventory) if inventory.source(row) != Stamp::NONE => true,
            None if options.accept_changes => true,
            _ => shard.receipt.failed.binary_search(&(row as u32)).is_ok(),
        };
        present_stamps(&self.prepared, rows, is_wanted)
    }

    /// The sources of rows that did not fail. One that is gone is no change: nothing new can come of it.
    fn changed_files(
        &self,
        shard: &Shard,
        piece: &Piece,
        rows: &RecordBatch,
        stamps: &[Stamp],
    ) -> Result<BTreeSet<String>> {
        let receipt = &shard.receipt;
        let accepted = || self.prepared.folder.accepted_sources(receipt.shard);
        let differs = |row: usize, was: Stamp| {
            was.is_version()
                && stamps[row].is_version()
                && stamps[row] != was
                && receipt.failed.binary_search(&(row as u32)).is_err()
        };
        let Some(inventory) = shard.inventory() else {
            // A shard with no inventory knows only the sizes of a folder's files, all together.
            let is_changed = piece.digest() != receipt.piece
                && receipt.tally.errors == 0
                && accepted()?.is_none();
            let name = || format!("a file among the rows of {}", shard.location());
            return Ok(is_changed.then(name).into_iter().collect());
        };
        let mut changed: Vec<usize> =
            (0..stamps.len()).filter(|&row| differs(row, inventory.source(row))).collect();
        if !changed.is_empty()
            && let Some(accepted) = accepted()?
        {
            changed.retain(|&row| accepted.get(row) != Some(&stamps[row]));
        }
        Ok(changed.into_iter().map(|row| files_of(rows, row).join(" or ")).collect())
    }

    fn worth_retrying(
        &self,
        shard: &Shard,
        table: &RecordBatch,
        rows: &RecordBatch,
        stamps: &[Stamp],
    ) -> Vec<u32> {
        let inventory = shard.inventory().unwrap_or_default();
        let may_succeed = |position: u32, error: &str| {
            let row = position as usize;
            let Some(now) = stamps.get(row).filter(|_| rows[column::ERROR].is_null(row)) else {
                return false;
            };
            may_pass(error, inventory.source(row), *now)
        };
        let errors = table[ERROR].as_string::<i32>().iter().flatten();
        let failed = shard.receipt.failed.iter().copied().zip(errors);
        // A retry replaces all of a row's parts, so it would lose the good ones if their file is gone.
        let would_lose_parts = |position: u32| {
            self.prepared.settings.splits_rows()
                && inventory.source(position as usize).is_version()
                && stamps.get(position as usize) == Some(&Stamp::UNREACHABLE)
        };
        let is_wanted = |&(position, error): &(u32, &str)| {
            (self.retries_all || may_succeed(position, error)) && !would_lose_parts(position)
        };
        let mut positions = Vec::from_iter(failed.filter(is_wanted).map(|(position, _)| position));
        positions.dedup();
        positions
    }
}

impl Findings {
    fn add(&mut self, shard: u64, found: ShardFindings) {
        if found.is_damaged {
            self.damaged.insert(shard);
        } else if !found.retries.is_empty() {
            self.retries.insert(shard, found.retries);
        }
        if !found.changed.is_empty() {
            self.restamped.insert(shard, found.stamps);
        }
        for file in found.changed {
            // The rows of one tar may lie in several shards.
            if !self.changed.first.contains(&file) {
                self.changed.count += 1;
                self.changed.first.extend((self.changed.first.len() < NAMED_FILES).then_some(file));
            }
        }
    }
}
