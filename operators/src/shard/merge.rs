//! Reads a shard's rows back, so that they can be written again around failed ones that were retried.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
use bytes::Bytes;
use datafusion::common::exec_err;
use datafusion::error::Result;
use pipeline_datasets::output::table::{ERROR, OUTPUT_KEY, OUTPUT_PATH};
use pipeline_datasets::output::{Folder, Shard, TarReader, npy_header};
use pipeline_datasets::storage::Checksum;

use super::order::ShardOrder;
use super::payload::Rows;
use super::settings::Settings;
use crate::error::engine;

type Files = Box<dyn Iterator<Item = std::result::Result<Option<Bytes>, pipeline_datasets::Error>>>;

pub(super) struct Earlier {
    pub(super) shard: Shard,
    table: RecordBatch,
    /// The checksums of its loose media files, by their paths.
    pub(super) media: HashMap<String, Checksum>,
    feature_ranges: Vec<Range<u64>>,
    tar: Option<TarReader>,
    /// The embedded files from `next_row` on.
    files: Option<Files>,
    next_row: usize,
    /// The positions of the failed rows from `next_row` on.
    failed: VecDeque<u32>,
}

impl Earlier {
    pub(super) fn open(folder: &Folder, order: &ShardOrder) -> Result<Self> {
        let shard = folder.required_shard(order.empty_receipt.shard).map_err(engine)?;
        if shard.receipt.job != order.empty_receipt.job {
            return exec_err!("{} belongs to another job", shard.location());
        }
        let table = shard.rows().map_err(engine)?;
        let has_tar = order.settings.has_tars() && shard.receipt.tally.bytes > 0;
        let tar = has_tar.then(|| TarReader::open(folder, order.empty_receipt.shard));
        let files =
            shard.embeds_media().then(|| shard.embedded_files()).transpose().map_err(engine)?;
        let inventory = shard.inventory().unwrap_or_default();
        let paths = table.column_by_name(OUTPUT_PATH).filter(|_| order.settings.has_media());
        let paths = paths.into_iter().flat_map(|paths| paths.as_string::<i32>()).enumerate();
        let media = paths.filter_map(|(row, path)| Some((path?.into(), inventory.payload(row)?)));
        Ok(Self {
            media: media.collect(),
            files: files.map(|files| Box::new(files) as Files),
            feature_ranges: shard.feature_ranges(&table).map_err(engine)?,
            tar: tar.transpose().map_err(engine)?,
            next_row: 0,
            failed: shard.receipt.failed.iter().copied().collect(),
            shard,
            table,
        })
    }

    /// It may have been mended meanwhile, by another attempt at this shard.
    pub(super) fn has_failed(&self, position: u32) -> bool {
        self.failed.binary_search(&position).is_ok()
    }

    /// The next row to keep before the failed one at `until`, which is then passed over. So is any
    /// other that was retried: having not come back, it was filtered out.
    pub(super) fn next_before(
        &mut self,
        until: Option<u32>,
        order: &ShardOrder,
    ) -> Result<Option<Rows>> {
        while self.next_row < self.table.num_rows() {
            let row = self.next_row;
            self.next_row += 1;
            let table = self.table.slice(row, 1);
            let file = self.files.as_mut().and_then(Iterator::next).transpose().map_err(engine)?;
            if table[ERROR].is_null(0) {
                let payloads = vec![file.map_or_else(|| self.payload(row, &order.settings), Ok)?];
                return Ok(Some(Rows { table, positions: vec![0], payloads }));
            }
            let Some(position) = self.failed.pop_front() else {
                return exec_err!("{} has more failed rows than it says", self.shard.location());
            };
            if Some(position) == until {
                break;
            }
            if order
                .retried
                .as_ref()
                .is_none_or(|retried| retried.binary_search(&position).is_err())
            {
                return Ok(Some(Rows { table, positions: vec![position], payloads: vec![None] }));
            }
        }
        Ok(None)
    }

    /// `None` for a loose media file, which stays where it is.
    fn payload(&mut self, row: usize, settings: &Settings) -> Result<Option<Bytes>> {
        let Some(tar) = &mut self.tar else {
            let range = self.feature_ranges.get(row).cloned();
            return range.map(|range| self.shard.read(range).map_err(engine)).transpose();
        };
        let key = self.table[OUTPUT_KEY].as_string::<i32>().value(row);
        let (extension, header_bytes) = match settings.extension(&self.table, row) {
            Some(extension) => (extension, 0),
            None => ("npy", npy_header(0, 0).len()),
        };
        let file = Bytes::from(tar.find(&format!("{key}.{extension}")).map_err(engine)?);
        Ok(Some(file.slice(header_bytes.min(file.len())..)))
    }
}
