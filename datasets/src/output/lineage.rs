//! Which input rows a shard was made from, so that an update can keep what it holds of them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::checkpoints::CheckpointFile;
use crate::input::RowKey;

const VERSION: u32 = 1;

/// What became of an input row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    /// A filter dropped it by the input's columns alone, so no step saw it.
    Skipped,
    /// A step or a filter dropped it.
    Dropped,
    /// The table has it, or parts of it.
    Written,
}

impl Fate {
    const ALL: [Self; 3] = [Self::Skipped, Self::Dropped, Self::Written];

    fn letter(self) -> char {
        match self {
            Self::Skipped => 's',
            Self::Dropped => 'd',
            Self::Written => 'w',
        }
    }
}

/// It has an entry for each row of the shard's piece of the input. The entries are packed into
/// text, since every reader of the shard must pass over them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lineage {
    version: u32,
    keys: String,
    fates: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    checkpoints: Vec<CheckpointFile>,
}

impl Lineage {
    pub fn new(keys: &[RowKey], fates: impl IntoIterator<Item = Fate>) -> Self {
        Self {
            version: VERSION,
            keys: BASE64_STANDARD.encode(keys.as_flattened()),
            fates: fates.into_iter().map(Fate::letter).collect(),
            checkpoints: Vec::new(),
        }
    }

    /// Whether this release can read it.
    pub(super) fn is_known(&self) -> bool {
        self.version == VERSION
    }

    pub fn keys(&self) -> Vec<RowKey> {
        BASE64_STANDARD.decode(&self.keys).unwrap_or_default().as_chunks().0.to_vec()
    }

    pub fn fates(&self) -> impl Iterator<Item = Fate> {
        let fate = |letter| Fate::ALL.into_iter().find(|fate| fate.letter() == letter);
        self.fates.chars().map(move |letter| fate(letter).unwrap_or(Fate::Skipped))
    }

    pub fn checkpoints(&self) -> &[CheckpointFile] {
        &self.checkpoints
    }

    pub fn add_checkpoint(&mut self, file: CheckpointFile) {
        // A row that fails in every run would otherwise add the same file each time.
        self.checkpoints.retain(|other| other.name != file.name || other.point != file.point);
        self.checkpoints.push(file);
    }

    /// Notes that the checkpoints so far no longer speak for the rows at these positions.
    pub fn note_retries(&mut self, positions: &[u32]) {
        self.checkpoints.iter_mut().for_each(|file| file.retried.extend(positions));
    }

    /// Notes the positions of the table's rows.
    pub fn set_written(&mut self, positions: &[u32]) {
        let unwritten = |fate| if fate == Fate::Written { Fate::Dropped } else { fate };
        let mut fates = Vec::from_iter(self.fates().map(unwritten));
        for &position in positions {
            fates.get_mut(position as usize).into_iter().for_each(|fate| *fate = Fate::Written);
        }
        self.fates = fates.into_iter().map(Fate::letter).collect();
    }

    /// The positions of the input rows of which the table has something.
    pub fn written(&self) -> impl Iterator<Item = u32> {
        (0..).zip(self.fates()).filter(|(_, fate)| *fate == Fate::Written).map(|(row, _)| row)
    }
}
