//! What a shard's writer keeps track of because an input row may come as several parts.

use std::collections::HashSet;

use arrow::array::AsArray;
use datafusion::common::exec_err;
use datafusion::error::Result;
use pipeline_datasets::output::WriteLease;
use pipeline_datasets::output::table::{ID, OUTPUT_KEY, OUTPUT_PATH};

use super::order::ShardOrder;
use super::payload::Rows;
use crate::error::engine;

/// Counts input rows by their positions. The parts of one come together.
#[derive(Default)]
pub(super) struct InputRows {
    pub(super) count: u64,
    last: Option<u32>,
}

impl InputRows {
    pub(super) fn add(&mut self, positions: &[u32]) {
        for &position in positions {
            self.count += u64::from(self.last.replace(position) != Some(position));
        }
    }
}

/// The paths of a shard's loose files so far, or the keys of its samples.
#[derive(Default)]
pub(super) struct PartFiles(HashSet<String>);

impl PartFiles {
    /// The parts of a row share its position, so only their ids keep their files apart.
    pub(super) fn add(&mut self, rows: &Rows) -> Result<()> {
        let names =
            rows.table.column_by_name(OUTPUT_KEY).or(rows.table.column_by_name(OUTPUT_PATH));
        for (row, name) in names.into_iter().flat_map(|names| names.as_string::<i32>()).enumerate()
        {
            if name.is_some_and(|name| !self.0.insert(name.into())) {
                let id = rows.texts(ID).value(row);
                return exec_err!(
                    "a step gave several parts of a row an id like {id:?}; each needs its own"
                );
            }
        }
        Ok(())
    }

    /// An earlier attempt may have cut a row into other parts, if its file has been mended since.
    /// This comes before the commit, so that no kill leaves such files beside a finished shard.
    pub(super) fn remove_all_others(&self, lease: &WriteLease, order: &ShardOrder) -> Result<()> {
        let shard = order.empty_receipt.shard;
        if order.settings.has_media() {
            lease.keep_only_media(shard, &self.0).map_err(engine)?;
        } else if order.settings.has_tars() && self.0.is_empty() {
            lease.remove_tar(shard).map_err(engine)?;
        }
        Ok(())
    }
}
