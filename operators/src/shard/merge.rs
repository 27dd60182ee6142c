//! Reads a shard's rows back, so that they can be written again around those that were retried.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
use bytes::Bytes;
use datafusion::common::exec_err;
use datafusion::error::Result;
use pipeline_datasets::output::table::{ERROR, OUTPUT_KEY, OUTPUT_PATH};
use pipeline_datasets::output::{Folder, Origin, Shard, TarReader, npy_header};
use pipeline_datasets::storage::Checksum;

use super::order::ShardOrder;
use super::payload::Rows;
use super::settings::Settings;
use crate::error::engine;

type Files = Box<dyn Iterator<Item = std::result::Result<Option<Bytes>, pipeline_datasets::Error>>>;

pub(super) struct Earlier {
    pub(super) shard: Shard,
    table: RecordBatch,
    /// Each row's position. Where no step splits rows, only those of the failed rows are recorded.
    positions: Vec<Option<u32>>,
    /// The checksums of its loose media files, by their paths.
    pub(super) media: HashMap<String, Checksum>,
    origins: Vec<Option<Origin>>,
    feature_ranges: Vec<Range<u64>>,
    tar: Option<TarReader>,
    /// The embedded files from `next_row` on.
    files: Option<Files>,
    next_row: usize,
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
            positions: positions(&shard, &table, &order.settings)?,
            files: files.map(|files| Box::new(files) as Files),
            origins: shard.origins().map_err(engine)?,
            feature_ranges: shard.feature_ranges(&table).map_err(engine)?,
            tar: tar.transpose().map_err(engine)?,
            next_row: 0,
            shard,
            table,
        })
    }

    /// It may have been mended meanwhile, by another attempt at this shard.
    pub(super) fn has_failed(&self, position: u32) -> bool {
        self.shard.receipt.failed.binary_search(&position).is_ok()
    }

    /// The next row to keep before those at `until`. All the rows of a position that was retried are
    /// passed over: its new rows replace them, and if none came back, it was dropped.
    pub(super) fn next_before(
        &mut self,
        until: Option<u32>,
        order: &ShardOrder,
    ) -> Result<Option<Rows>> {
        let retried = order.retried.as_deref().unwrap_or_default();
        while let Some(&position) = self.positions.get(self.next_row)
            && (until.is_none() || position != until)
        {
            let row = self.next_row;
            self.next_row += 1;
            let file = self.files.as_mut().and_then(Iterator::next).transpose().map_err(engine)?;
            let is_replaced = |position: u32| {
                self.has_failed(position) && retried.binary_search(&position).is_ok()
            };
            if position.is_some_and(is_replaced) {
                continue;
            }
            let payload = match file {
                _ if self.table[ERROR].is_valid(row) => None,
                Some(file) => file,
                None => self.payload(row, &order.settings)?,
            };
            let table = self.table.slice(row, 1);
            let origins = vec![self.origins[row].take()];
            let positions = vec![position.unwrap_or_default()];
            return Ok(Some(Rows { table, positions, origins, payloads: vec![payload] }));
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

fn positions(shard: &Shard, table: &RecordBatch, settings: &Settings) -> Result<Vec<Option<u32>>> {
    let errors = table[ERROR].as_string::<i32>();
    let mut failed = shard.receipt.failed.iter().copied();
    let positions: Vec<_> = match settings.splits_rows() {
        true => shard.inventory().unwrap_or_default().positions.iter().copied().map(Some).collect(),
        false => errors.iter().map(|error| error.and_then(|_| failed.next())).collect(),
    };
    let failed_rows = errors.len() - errors.null_count();
    if positions.len() != errors.len() || failed_rows > shard.receipt.failed.len() {
        return exec_err!("{} has other rows than it says", shard.location());
    }
    Ok(positions)
}
