//! Tells an input that has been edited from one whose storage is away. An update would wipe the job.

use std::collections::BTreeSet;

use arrow::array::AsArray;
use pipeline_datasets::column::ERROR;
use pipeline_datasets::input::{Identity, files_of, hides_rows};
use pipeline_datasets::output::JobFile;
use pipeline_datasets::storage::{Stamp, Witnesses};
use pipeline_flow::Input;

use super::index::Index;
use super::reuse::Reuse;
use crate::error::{Error, Result};
use crate::job::piece_rows::PieceRows;
use crate::job::prepare::Prepared;
use crate::shard::blame::a_few_of;

/// What the input's pieces have shown so far.
#[derive(Default)]
pub(super) struct Losses {
    input_rows: u64,
    /// How many input rows were good and still are, and how many were good and have lost their files.
    good_rows: u64,
    lost_rows: u64,
    /// The files that can't be opened, but for those of rows that are kept.
    absent: BTreeSet<String>,
    /// How many rows' files can, and some of those.
    readable_rows: u64,
    opened: Vec<String>,
    /// The error of a new row that stands for an unknown number of others.
    gap: Option<String>,
}

impl Losses {
    /// Takes in a piece whose shard stays as it is.
    pub(super) fn add_untouched(&mut self, input_rows: u64, failed_rows: u64) {
        self.input_rows += input_rows;
        self.good_rows += input_rows.saturating_sub(failed_rows);
        self.readable_rows += input_rows.saturating_sub(failed_rows);
    }

    pub(super) fn add(&mut self, piece: &PieceRows, index: &Index, reuse: &Reuse) {
        let rows = &piece.rows;
        self.input_rows += rows.num_rows() as u64;
        let mut opened = Vec::new();
        for (row, error) in rows[ERROR].as_string::<i64>().iter().enumerate() {
            let was_good = index.find(piece.keys[row]).any(|entry| !entry.has_failed);
            let is_absent = reuse.stamps[row] == Stamp::UNREACHABLE && !reuse.are_begun[row];
            self.lost_rows += u64::from(was_good && is_absent);
            self.good_rows += u64::from(was_good && !is_absent);
            if is_absent {
                self.absent.extend(files_of(rows, row).into_iter().take(1));
            } else if reuse.stamps[row].is_version() {
                self.readable_rows += 1;
                opened.extend(files_of(rows, row));
            }
            if let Some(error) = error.filter(|error| hides_rows(error) && !reuse.are_begun[row]) {
                self.gap.get_or_insert_with(|| error.into());
            }
        }
        self.opened.extend(a_few_of(&opened));
    }

    /// Fails if it is likelier that storage is away than that rows are meant to be removed.
    pub(super) fn check(self, prepared: &Prepared, file: &JobFile) -> Result<()> {
        let refusal = |cause: String| {
            Err(Error::Storage(format!(
                "--update left {} as it was, because {cause}. To start again from the input as it is, add --overwrite",
                prepared.folder.root()
            )))
        };
        if self.input_rows == 0 {
            return refusal(format!("the input {} has no rows", prepared.input.location()));
        }
        if let Some(gap) = self.gap {
            return refusal(format!(
                "damage to the input hides an unknown number of rows ({gap:.500})"
            ));
        }
        if has_lost_most_files(prepared, &file.input) && !prepared.options.accept_changes {
            return refusal(format!(
                "the input had {} files, and now has {}. If the others are only away, as on a mount, \
                 bring them back. If you have deleted them, add --accept-changes to remove their rows",
                file.input.size, prepared.identity.size
            ));
        }
        let absent = Vec::from_iter(self.absent);
        let Some(first) = absent.first() else { return Ok(()) };
        let witnesses =
            Witnesses { opened: self.opened, sampled: Vec::new(), waits_for_mounts: true };
        if absent.len() as u64 > self.readable_rows
            || self.lost_rows > self.good_rows
            || witnesses.confirm_absence(&prepared.storage, &absent).is_err()
        {
            return refusal(format!(
                "{} of the input's files can't be opened, such as {first}. If they are only away, as on \
                 a mount, bring them back. If you have deleted them, take their rows out of the input, \
                 or add --accept-changes to keep what was made of them",
                absent.len()
            ));
        }
        Ok(())
    }
}

/// The files that a folder or a pattern has lost are in none of its rows, so only a count shows them.
fn has_lost_most_files(prepared: &Prepared, was: &Identity) -> bool {
    let is = &prepared.identity;
    matches!(prepared.source.input, Input::Path(_))
        && was.location == is.location
        && [&was.unit, &is.unit] == ["files"; 2]
        && 2 * is.size < was.size
}
