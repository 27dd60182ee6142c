//! Reads back the rows of a committed shard, with their features or files.

use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
use bytes::Bytes;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_datasets::output::table::{ERROR, OUTPUT_KEY};
use pipeline_datasets::output::{Folder, Origin, Shard, TarReader, npy_header};
use pipeline_datasets::storage::verify_bytes;

use super::settings::Settings;
use crate::error::engine;

type Files = Box<dyn Iterator<Item = std::result::Result<Option<Bytes>, pipeline_datasets::Error>>>;

pub(super) struct ShardReader {
    pub(super) folder: Folder,
    pub(super) shard: Shard,
    pub(super) table: RecordBatch,
    pub(super) origins: Vec<Option<Origin>>,
    feature_ranges: Vec<Range<u64>>,
    tar: Option<TarReader>,
    /// A row, and the embedded files from that one on.
    files: Option<(usize, Files)>,
}

impl ShardReader {
    pub(super) fn open(folder: &Folder, index: u64, settings: &Settings) -> Result<Self> {
        let shard = folder.required_shard(index).map_err(engine)?;
        let table = shard.rows().map_err(engine)?;
        let has_tar = settings.has_tars() && shard.receipt.tally.bytes > 0;
        Ok(Self {
            folder: folder.clone(),
            origins: shard.origins().map_err(engine)?,
            feature_ranges: shard.feature_ranges(&table).map_err(engine)?,
            tar: has_tar.then(|| TarReader::open(folder, index)).transpose().map_err(engine)?,
            files: None,
            shard,
            table,
        })
    }

    /// `None` for a failed row, and for a loose media file. It is fastest if rows are read in order.
    pub(super) fn payload(&mut self, row: usize, settings: &Settings) -> Result<Option<Bytes>> {
        let payload = match &mut self.tar {
            _ if self.shard.embeds_media() => self.embedded_file(row)?,
            _ if self.table[ERROR].is_valid(row) => None,
            Some(tar) => {
                let key = self.table[OUTPUT_KEY].as_string::<i32>().value(row);
                let (extension, header_bytes) = match settings.extension(&self.table, row) {
                    Some(extension) => (extension, 0),
                    None => ("npy", npy_header(0, 0).len()),
                };
                let file = tar.find(&format!("{key}.{extension}")).map_err(engine)?;
                Some(file.slice(header_bytes.min(file.len())..))
            }
            None => {
                let range = self.feature_ranges.get(row).cloned();
                range.map(|range| self.shard.read(range).map_err(engine)).transpose()?
            }
        };
        // The copy gets a new checksum, which would hide any damage for good.
        let written = self.shard.inventory().unwrap_or_default().payload(row);
        if let Some((payload, written)) = payload.as_ref().zip(written) {
            verify_bytes(payload, written.hash)
                .map_err(|error| exec_datafusion_err!("{}: {error}", self.shard.location()))?;
        }
        Ok(payload)
    }

    fn embedded_file(&mut self, row: usize) -> Result<Option<Bytes>> {
        let mut files = match self.files.take() {
            Some((next, files)) if next == row => files,
            _ => Box::new(self.shard.embedded_files(row).map_err(engine)?),
        };
        let file = files.next().transpose().map_err(engine)?;
        self.files = Some((row + 1, files));
        Ok(file.flatten())
    }
}
