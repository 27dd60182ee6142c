//! Which rows of a finished job failed, kept apart from its shards.
//!
//! If a shard is lost, its receipt is too. This is then all that can say which of its rows were good.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::lease::WriteLease;
use super::receipt::Receipt;
use crate::error::{Error, Result};

/// A job in which no row failed has none.
pub(super) const FAILED_FILE: &str = "__job/failed.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct FailedRows {
    version: u32,
    /// For each shard that has any, their positions in its piece of the input.
    shards: BTreeMap<u64, Vec<u32>>,
}

impl Folder {
    /// `None` if there is no such record, or it is damaged.
    pub fn failed_rows(&self) -> Result<Option<BTreeMap<u64, Vec<u32>>>> {
        let location = self.location(FAILED_FILE);
        let bytes = self.storage.read(&location).map_err(Error::at(&location))?;
        let failed = bytes.and_then(|bytes| serde_json::from_slice::<FailedRows>(&bytes).ok());
        Ok(failed.map(|failed| failed.shards))
    }
}

impl WriteLease {
    pub fn record_failed_rows<'a>(
        &self,
        receipts: impl Iterator<Item = &'a Receipt>,
    ) -> Result<()> {
        let with_failures = receipts.filter(|receipt| !receipt.failed.is_empty());
        let shards = BTreeMap::from_iter(
            with_failures.map(|receipt| (receipt.shard, receipt.failed.clone())),
        );
        if shards.is_empty() && !self.folder.has(FAILED_FILE)? {
            return Ok(());
        }
        let text = serde_json::json!(FailedRows { version: VERSION, shards }).to_string();
        self.write_media(FAILED_FILE, text.as_bytes())
    }
}
