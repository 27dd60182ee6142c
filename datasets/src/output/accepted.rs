//! Changes that a user has told a job to accept.

use serde::{Deserialize, Serialize};

use super::folder::{Folder, STATE};
use super::lease::WriteLease;
use crate::error::{Error, Result};
use crate::storage::Stamp;

pub(super) const PREFIX: &str = "accepted-";
const VERSION: u32 = 1;

/// One change, as the job's file and its summary record it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AcceptedChange {
    pub unix_s: u64,
    pub change: String,
}

/// The versions of a shard's input files that count as unchanged, besides those in its inventory.
#[derive(Serialize, Deserialize)]
struct AcceptedSources {
    version: u32,
    sources: Vec<Stamp>,
}

pub(super) fn file_name(shard: u64) -> String {
    format!("{STATE}/{PREFIX}{shard:06}.json")
}

impl Folder {
    /// `None` if no change to the shard's input files was accepted.
    pub fn accepted_sources(&self, shard: u64) -> Result<Option<Vec<Stamp>>> {
        let location = self.location(&file_name(shard));
        let bytes = self.storage.read(&location).map_err(Error::at(&location))?;
        // These are not synced. If a power cut spoils one, the user is only asked again.
        let accepted = bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Ok(accepted.map(|accepted: AcceptedSources| accepted.sources))
    }

    pub(super) fn accepted_files(&self) -> Result<Vec<String>> {
        let state = self.location(STATE);
        let names = self.names_in(&state)?.into_iter().filter(|name| name.starts_with(PREFIX));
        Ok(names.map(|name| format!("{state}/{name}")).collect())
    }
}

impl WriteLease {
    pub fn accept_sources(&self, shard: u64, sources: Vec<Stamp>) -> Result<()> {
        let text = serde_json::json!(AcceptedSources { version: VERSION, sources }).to_string();
        self.write_media(&file_name(shard), text.as_bytes())
    }
}
