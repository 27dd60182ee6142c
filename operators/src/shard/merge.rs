//! The rows that a shard keeps of earlier shards, in a retry or an update. They are read back as
//! the writer reaches their places among the rows that are made.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StringArray};
use datafusion::common::exec_err;
use datafusion::error::Result;
use pipeline_datasets::output::table::{ERROR, OUTPUT_PATH};
use pipeline_datasets::output::{Folder, Shard, WriteLease};
use pipeline_datasets::storage::{Checksum, is_s3};

use super::order::{KeptRow, ShardOrder};
use super::payload::Rows;
use super::reader::ShardReader;
use crate::columns::with_column;
use crate::error::engine;
use crate::row_error::on_line;
use crate::threads::map_on_threads;

/// A shuffled input draws on many shards, and each holds a file open and its table in memory.
const OPEN_SHARDS: usize = 32;
/// Rows are copied together until they are this many, or this large.
const BATCH_ROWS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
const LINKS_AT_ONCE: usize = 32;

pub(super) struct Merge<'a> {
    order: &'a ShardOrder,
    lease: WriteLease,
    /// Those that are yet to be written, in order.
    rows: VecDeque<KeptRow>,
    /// By their indices among the order's shards. The one that was last used is last.
    readers: Vec<(usize, ShardReader)>,
    /// The checksums of the loose media files of the rows so far, by their paths.
    pub(super) media: HashMap<String, Checksum>,
}

impl<'a> Merge<'a> {
    pub(super) fn new(order: &'a ShardOrder, lease: &WriteLease) -> Result<Self> {
        let mut rows = VecDeque::from(order.kept.rows.clone());
        let mut readers = Vec::new();
        if let Some(retried) = &order.retried {
            let reader =
                ShardReader::open(&lease.folder, order.empty_receipt.shard, &order.settings)?;
            rows = around_retries(&reader, retried)?;
            readers.push((0, reader));
        }
        Ok(Self { order, lease: lease.clone(), rows, readers, media: HashMap::new() })
    }

    /// The shard as it was, if some of its rows are being tried again.
    pub(super) fn retried_shard(&self) -> Option<&Shard> {
        self.order.retried.as_ref().and(self.readers.first()).map(|(_, reader)| &reader.shard)
    }

    /// Whether the rows that the plan makes of a position are wanted. A row that is tried again may
    /// have been mended meanwhile, by another attempt at this shard.
    pub(super) fn wants(&self, position: u32) -> bool {
        self.retried_shard()
            .is_none_or(|shard| shard.receipt.failed.binary_search(&position).is_ok())
    }

    /// That of the next row to keep.
    pub(super) fn next_position(&self) -> Option<u32> {
        self.rows.front().map(|row| row.position)
    }

    /// Some of the rows to keep whose positions are less than `end`, until there are none.
    pub(super) fn next_before(&mut self, end: u32) -> Result<Option<Rows>> {
        let Some(&KeptRow { shard, row: start, .. }) =
            self.rows.front().filter(|row| row.position < end)
        else {
            return Ok(None);
        };
        let mut reader = self.take_reader(shard)?;
        let mut kept = Vec::new();
        let mut payloads = Vec::new();
        let mut bytes = 0;
        while kept.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some(next) = self.rows.pop_front_if(|next| {
                next.position < end && next.shard == shard && next.row == start + kept.len()
            })
        {
            let payload = reader.payload(next.row, &self.order.settings)?;
            bytes += payload.as_ref().map_or(0, |payload| payload.len());
            payloads.push(payload);
            kept.push(next);
        }
        let range = start..start + kept.len();
        let mut rows = Rows {
            table: reader.table.slice(start, kept.len()),
            positions: kept.iter().map(|row| row.position).collect(),
            origins: reader.origins[range.clone()].to_vec(),
            payloads,
        };
        if self.order.retried.is_none() {
            self.move_here(&mut rows, &kept, &reader.folder)?;
        }
        self.note_media(&rows.table, &reader.shard, range);
        self.readers.push((shard, reader));
        Ok(Some(rows))
    }

    fn take_reader(&mut self, shard: usize) -> Result<ShardReader> {
        if let Some(index) = self.readers.iter().position(|(known, _)| *known == shard) {
            return Ok(self.readers.remove(index).1);
        }
        if self.readers.len() == OPEN_SHARDS {
            self.readers.remove(0);
        }
        let (root, index) = &self.order.kept.shards[shard];
        ShardReader::open(&self.lease.folder.at(root), *index, &self.order.settings)
    }

    /// Changes all that tells of the places which `rows` had in their input, and in `folder`.
    fn move_here(&self, rows: &mut Rows, kept: &[KeptRow], folder: &Folder) -> Result<()> {
        for (origin, row) in rows.origins.iter_mut().zip(kept) {
            if let Some((origin, path)) = origin.as_mut().zip(row.path.as_ref()) {
                origin.path.clone_from(path);
            }
        }
        let errors = rows.texts(ERROR).iter().zip(kept);
        let errors =
            StringArray::from_iter(errors.map(|(error, row)| Some(on_line(error?, row.line))));
        let earlier = rows.table.clone();
        rows.table = with_column(&earlier, ERROR, Arc::new(errors))?;
        rows.readdress(&self.order.settings, self.order.empty_receipt.shard)?;
        if self.order.settings.has_media() {
            let paths = earlier[OUTPUT_PATH].as_string::<i32>().iter().zip(rows.texts(OUTPUT_PATH));
            let paths = Vec::from_iter(paths.filter_map(|(was, is)| was.zip(is)));
            let threads = if is_s3(folder.root()) { LINKS_AT_ONCE } else { 1 };
            let lease = &self.lease;
            let link = |&(was, is): &(&str, &str)| lease.link(&folder.location(was), is);
            map_on_threads(&paths, threads, link).map_err(engine)?;
        }
        Ok(())
    }

    /// `table` holds these `rows` of `shard`.
    fn note_media(&mut self, table: &RecordBatch, shard: &Shard, rows: Range<usize>) {
        if self.order.settings.has_media() {
            let inventory = shard.inventory().unwrap_or_default();
            let paths = table[OUTPUT_PATH].as_string::<i32>().iter().zip(rows);
            self.media.extend(
                paths.filter_map(|(path, row)| Some((path?.into(), inventory.payload(row)?))),
            );
        }
    }
}

/// All of a shard's rows but those of the positions that are `retried`. New rows replace those, and
/// if none comes back, the position was dropped.
fn around_retries(reader: &ShardReader, retried: &[u32]) -> Result<VecDeque<KeptRow>> {
    let shard = &reader.shard;
    let errors = &reader.table[ERROR];
    if errors.len() - errors.null_count() > shard.receipt.failed.len() {
        return exec_err!("{} has other rows than it says", shard.location());
    }
    // An earlier release noted only the failed rows' positions. Any other row then takes that of
    // the last one before it, which is enough to keep the order.
    let positions = shard.positions().unwrap_or_else(|| {
        let mut failed = shard.receipt.failed.iter().copied();
        let latest = |last: &mut u32, row: usize| {
            *last = errors.is_valid(row).then(|| failed.next()).flatten().unwrap_or(*last);
            Some(*last)
        };
        (0..errors.len()).scan(0, latest).collect()
    });
    let are_exact = shard.positions().is_some();
    let is_replaced = |&(row, position): &(usize, u32)| {
        (are_exact || errors.is_valid(row))
            && shard.receipt.failed.binary_search(&position).is_ok()
            && retried.binary_search(&position).is_ok()
    };
    let kept = positions.into_iter().enumerate().filter(|row| !is_replaced(row));
    Ok(kept.map(|(row, position)| KeptRow { position, row, ..KeptRow::default() }).collect())
}
