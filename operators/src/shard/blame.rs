//! Before a shard is committed: were its files the right ones, and are its failed rows their own fault?

use std::collections::BTreeSet;
use std::io;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use datafusion::common::exec_err;
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::files_of;
use pipeline_datasets::storage::{OUTAGE, Stamp, Storage, Witnesses, tells_of_unreachable};
use serde::{Deserialize, Serialize};

use super::order::{MayFail, ShardOrder};
use crate::row_columns::{DROPPED, POSITION};
use crate::steps::seen_files::stamps_of;

/// Enough of a shard's files to speak for its folders.
const MAX_OPENED: usize = 1024;
const KEPT_OF_A_SHARD: usize = 4;

/// How a worker's error starts if it has another version of a file than the client.
pub(crate) const OTHER_VERSION: &str = "it sees another version of";

/// What an attempt at a shard tells the client about the files that it read.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sources {
    /// A few of them, with their versions.
    pub(crate) opened: Vec<(String, Stamp)>,
    /// The first that was not the version which the client expected.
    pub(crate) unexpected: Option<String>,
}

/// What the rows of one attempt at a shard have shown about their files.
#[derive(Default)]
pub(crate) struct Evidence {
    opened: Vec<(String, Stamp)>,
    unexpected: Option<String>,
    absent: BTreeSet<String>,
    errors: u64,
}

impl Evidence {
    /// Takes in decoded rows, and fails if one that was good in an earlier run has failed.
    pub(crate) fn add(&mut self, rows: &RecordBatch, order: &ShardOrder) -> Result<()> {
        let errors = rows[column::ERROR].as_string::<i64>();
        let positions = rows[POSITION].as_primitive::<UInt32Type>();
        for (row, stamp) in stamps_of(rows).enumerate() {
            if stamp.is_version() {
                let expected = order.expected.get(positions.value(row) as usize).copied();
                self.add_opened(files_of(rows, row), stamp, expected, order)?;
            }
            if errors.is_null(row) || errors.value(row) == DROPPED {
                continue;
            }
            let error = errors.value(row);
            // The client may have tried the file already, to cut it into segments.
            let is_absent =
                stamp == Stamp::UNREACHABLE || stamp == Stamp::NONE && tells_of_unreachable(error);
            if is_absent {
                self.absent.insert(culprit(files_of(rows, row), error));
            }
            self.errors += 1;
            let was_good = match &order.may_fail {
                Some(MayFail::Rows(failed)) => failed.binary_search(&positions.value(row)).is_err(),
                // A row that had good parts may have had failed ones too.
                Some(MayFail::AllBut(_)) if order.settings.splits_rows() && !is_absent => false,
                Some(MayFail::AllBut(good)) => good.contains(&positions.value(row)),
                Some(MayFail::Count(most)) => self.errors > *most,
                Some(MayFail::Present) => is_absent,
                None => false,
            };
            if was_good {
                let kind = if is_absent { OUTAGE } else { io::ErrorKind::Other };
                return Err(io::Error::new(kind, lost_source(order, error)).into());
            }
        }
        self.absent.remove("");
        Ok(())
    }

    fn add_opened(
        &mut self,
        files: Vec<String>,
        stamp: Stamp,
        expected: Option<Stamp>,
        order: &ShardOrder,
    ) -> Result<()> {
        let expected = expected.filter(|expected| expected.is_version()).unwrap_or(stamp);
        if expected != stamp {
            let names = self.unexpected.get_or_insert_with(|| files.join(" or "));
            if !order.accepts_changes {
                return exec_err!(
                    "{OTHER_VERSION} {names} than the client does, by its size or time. Give every \
                     host the same files; or, if they are copies of one another, add --accept-changes"
                );
            }
        }
        // The stamp of several voices is no one file's.
        let stamp = if files.len() == 1 { expected } else { Stamp::NONE };
        let room = MAX_OPENED.saturating_sub(self.opened.len());
        self.opened.extend(files.into_iter().take(room).map(|file| (file, stamp)));
        Ok(())
    }

    /// Fails with an outage if files were missing or forbidden through no fault of their own.
    pub(crate) fn confirm(&self, storage: &Storage, order: &ShardOrder) -> Result<()> {
        // Rows that are tried again lose nothing by failing again.
        if self.absent.is_empty() || order.retried.is_some() {
            return Ok(());
        }
        let fault =
            |path: &String| storage.open(path).err().map(|error| format!("{path}: {error}"));
        let faults: Option<Vec<_>> = order.probes.iter().map(fault).collect();
        if let Some(first) = faults.unwrap_or_default().first() {
            let cause = format!("it sees none of a shard's files ({first})");
            return Err(io::Error::new(OUTAGE, cause).into());
        }
        let Witnesses { opened, sampled, waits_for_mounts } = &order.witnesses;
        let witnesses = Witnesses {
            opened: self.opened.iter().rev().map(|(file, _)| file).chain(opened).cloned().collect(),
            sampled: order.probes.iter().chain(sampled).cloned().collect(),
            waits_for_mounts: *waits_for_mounts,
        };
        Ok(witnesses.confirm_absence(storage, &Vec::from_iter(self.absent.iter().cloned()))?)
    }

    pub(crate) fn sources(&self) -> Sources {
        Sources { opened: a_few_of(&self.opened), unexpected: self.unexpected.clone() }
    }
}

/// Some files from all over a shard, for the client to remember.
pub(crate) fn a_few_of<T: Clone>(files: &[T]) -> Vec<T> {
    files.iter().step_by(files.len().div_ceil(KEPT_OF_A_SHARD).max(1)).cloned().collect()
}

/// Which of a row's files its error is about. It is empty if the error is about none of them.
fn culprit(files: Vec<String>, error: &str) -> String {
    files.into_iter().rfind(|file| error.contains(file.as_str())).unwrap_or_default()
}

fn lost_source(order: &ShardOrder, error: &str) -> String {
    format!(
        "shard {} of {} must be made again, but a row that was good now fails ({error:.500}). \
         Nothing was replaced. Bring its source back; or, to give such rows up, delete that shard's \
         Parquet file, any tar of it, and _summary.json",
        order.empty_receipt.shard, order.lease.root
    )
}
