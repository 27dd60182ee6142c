//! Which of a job's shards are just what a fresh job would write in their places.

use std::collections::BTreeSet;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use pipeline_datasets::column::LINE;
use pipeline_datasets::input::Piece;
use pipeline_datasets::output::table::ERROR;
use pipeline_datasets::output::{Fate, JobFile, Origin, Shard};
use pipeline_datasets::storage::Stamp;

use super::reuse::Freshness;
use crate::error::{Error, Result};
use crate::job::prepare::Prepared;
use crate::job::survey::Survey;
use crate::job::versions::present_stamps;
use crate::row_error::on_line;
use crate::shard::table::before_decoding;

/// The job's filters and the size of its shards must be unchanged.
pub(super) fn untouched(
    prepared: &Prepared,
    file: &JobFile,
    survey: &Survey,
) -> Result<BTreeSet<u64>> {
    let mut shards = BTreeSet::new();
    for finished in prepared.finished_pieces(file.shard_rows, &survey.done) {
        let (receipt, Some(piece)) = finished? else { break };
        let check = || {
            is_untouched(prepared, file, &prepared.folder.required_shard(receipt.shard)?, &piece)
        };
        if prepared.retrier.run(check)? {
            shards.insert(receipt.shard);
        }
    }
    Ok(shards)
}

fn is_untouched(prepared: &Prepared, file: &JobFile, shard: &Shard, piece: &Piece) -> Result<bool> {
    let may_differ_in_sizes = piece.digest_covers_audio() && shard.inventory().is_some();
    if piece.digest() != shard.receipt.piece && !may_differ_in_sizes {
        return Ok(false);
    }
    let planned = prepared.rows_of(piece)?;
    let has_same_rows = match shard.lineage() {
        Some(lineage) => {
            let were_wanted = lineage.fates().map(|fate| fate != Fate::Skipped);
            lineage.keys() == planned.keys
                && were_wanted.eq(planned.are_wanted.iter().copied())
                && has_same_lines(shard, &planned.rows)?
                && has_same_origins(shard, &planned.rows)?
        }
        None => prepared.has_input_of(file) || shows_rows(prepared, shard, &planned.rows)?,
    };
    Ok(has_same_rows && has_same_files(prepared, shard, &planned.rows)?)
}

/// Only a failed row tells its line.
fn has_same_lines(shard: &Shard, rows: &RecordBatch) -> Result<bool> {
    if shard.receipt.failed.is_empty() {
        return Ok(true);
    }
    // The audit deals with a shard that is damaged.
    let Ok(table) = shard.rows() else { return Ok(false) };
    let lines = Vec::from_iter(rows[LINE].as_primitive::<UInt64Type>());
    let mut errors = table[ERROR].as_string::<i32>().iter().flatten().zip(&shard.receipt.failed);
    Ok(errors.all(|(error, &row)| {
        lines.get(row as usize).is_some_and(|&line| on_line(error, line) == error)
    }))
}

/// An update of the job that wrote the audio may have renamed its files, and changed nothing else.
fn has_same_origins(shard: &Shard, rows: &RecordBatch) -> Result<bool> {
    let origins = Origin::of_rows(rows);
    let is_same = |(origin, position): (Option<Origin>, u32)| {
        let present = origins.get(position as usize).and_then(Option::as_ref);
        origin.zip(present).is_none_or(|(was, is)| was.path == is.path)
    };
    Ok(shard.origins()?.into_iter().zip(shard.positions().unwrap_or_default()).all(is_same))
}

/// For a shard of an earlier release: whether its table has each of `rows`, with all its columns.
fn shows_rows(prepared: &Prepared, shard: &Shard, rows: &RecordBatch) -> Result<bool> {
    let tally = shard.receipt.tally;
    if tally.filtered > 0 || prepared.chain.splits_rows() {
        return Ok(false);
    }
    let Ok(table) = shard.rows() else { return Ok(false) };
    let columns = before_decoding(rows, &[]).map_err(Error::from_engine)?;
    let own = table.schema_ref().fields().iter().zip(table.columns());
    let is_same = columns.len() < table.num_columns()
        && columns.iter().zip(own).all(|((name, is), (field, was))| {
            name == field.name() && is.to_data() == was.to_data()
        });
    Ok(is_same && has_same_lines(shard, rows)?)
}

fn has_same_files(prepared: &Prepared, shard: &Shard, rows: &RecordBatch) -> Result<bool> {
    let inventory = shard.inventory();
    let was_read = |row| inventory.is_none_or(|inventory| inventory.source(row) != Stamp::NONE);
    let stamps = present_stamps(prepared, rows, was_read)?;
    let accepted = prepared.folder.accepted_sources(shard.receipt.shard)?.unwrap_or_default();
    let is_fresh = |(row, &stamp): (usize, &Stamp)| {
        let has_failed = shard.receipt.failed.binary_search(&(row as u32)).is_ok();
        let was_accepted = stamp.is_version() && accepted.get(row) == Some(&stamp);
        match inventory {
            Some(inventory) => {
                Freshness::of(prepared, inventory.source(row), stamp, has_failed)
                    != Freshness::Changed
                    || was_accepted && !has_failed
            }
            // The shard may have been made from any version of its files.
            None => stamp == Stamp::NONE || was_accepted || prepared.options.accept_changes,
        }
    };
    Ok(stamps.iter().enumerate().all(is_fresh))
}
