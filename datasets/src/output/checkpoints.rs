//! Files that hold a shard's rows as they were before a filter, so that the filter can be changed.
//!
//! They lie among the job's state, since they have rows that the job's user chose not to publish.
//! A shard names its own by their checksums, so they are committed with it, whichever attempt wins.
//! They only save work: without one, an update makes its rows again.

use std::collections::{BTreeSet, HashSet};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::error::ArrowError;
use arrow::ipc::CompressionType;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::lease::WriteLease;
use crate::error::{Error, Result};
use crate::storage::Checksum;

const CHECKPOINTS: &str = "__job/checkpoints";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckpointFile {
    /// Where in the job's plan the rows were.
    pub point: String,
    /// It has the file's checksum in it, and a fixed width, so that a shard's size does not vary.
    pub(super) name: String,
    /// The positions whose rows a retry has made again, and which this file no longer speaks for.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub retried: BTreeSet<u32>,
}

fn ending_of(bytes: &[u8]) -> String {
    format!("-{:012x}{:08x}.ipc", bytes.len(), Checksum::of(bytes).hash)
}

/// Batches with one schema, of which there must be some, as a compressed Arrow stream.
pub fn pack_rows(batches: &[RecordBatch]) -> std::result::Result<Vec<u8>, ArrowError> {
    let schema = batches[0].schema_ref();
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD))?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), schema, options)?;
    writer.write(&concat_batches(schema, batches)?)?;
    writer.into_inner()
}

/// The rows that [`pack_rows`] was given.
pub fn unpack_rows(bytes: &[u8]) -> std::result::Result<RecordBatch, ArrowError> {
    let reader = StreamReader::try_new(bytes, None)?;
    let schema = reader.schema();
    concat_batches(&schema, &reader.collect::<std::result::Result<Vec<_>, _>>()?)
}

impl Folder {
    /// `None` if the file is missing or damaged.
    pub fn checkpoint(&self, file: &CheckpointFile) -> Result<Option<RecordBatch>> {
        let location = self.location(&format!("{CHECKPOINTS}/{}", file.name));
        let bytes = self.storage.read(&location).map_err(Error::at(&location))?;
        let bytes = bytes.filter(|bytes| file.name.ends_with(&ending_of(bytes)));
        Ok(bytes.and_then(|bytes| unpack_rows(&bytes).ok()))
    }

    /// The locations of all the checkpoints' files that there are.
    pub fn checkpoint_files(&self) -> Result<Vec<String>> {
        let folder = self.location(CHECKPOINTS);
        Ok(self.names_in(&folder)?.iter().map(|name| format!("{folder}/{name}")).collect())
    }
}

impl WriteLease {
    /// Stores rows that [`pack_rows`] has packed.
    pub fn write_checkpoint(
        &self,
        shard: u64,
        point: &str,
        packed: &[u8],
    ) -> Result<CheckpointFile> {
        let name = format!("{shard:06}{}", ending_of(packed));
        self.make_folder(CHECKPOINTS)?;
        self.write_media(&format!("{CHECKPOINTS}/{name}"), packed)?;
        Ok(CheckpointFile { point: point.into(), name, retried: BTreeSet::new() })
    }

    pub fn keep_only_checkpoints(&self, kept: &[CheckpointFile]) -> Result<()> {
        let kept: HashSet<String> = kept
            .iter()
            .map(|file| self.folder.location(&format!("{CHECKPOINTS}/{}", file.name)))
            .collect();
        let mut files = self.folder.checkpoint_files()?;
        files.retain(|file| !kept.contains(file));
        self.delete(&files)
    }
}
